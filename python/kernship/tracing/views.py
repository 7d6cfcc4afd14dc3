"""Records how the result of a view operator follows from the tensor that it views."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from ..ir.events import Derivation, View
from ..symbolic.functions import (
    ZERO,
    Expr,
    Sizes,
    at_most,
    contiguous_strides,
    equal,
    floor_div,
    product,
)
from . import internals
from .internals import Operator
from .memory import Memory, is_packed, root_view
from .path import TracePath

aten = torch.ops.aten

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "unsqueeze", "alias", "detach", "squeeze"}
_PIECES = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"}
_STRIDED = {"as_strided", "diagonal", "unfold"}
_LAZY = {"_conj", "_neg_view"}  # these flip one of the tensor's lazy bits
_RETYPES = {"view_as_real", "view_as_complex"}
VIEW_NAMES = {
    *_LAZY,
    *_RETYPES,
    *_RESHAPES,
    *_PIECES,
    *_STRIDED,
    "permute",
    "transpose",
    "t",
    "slice",
    "select",
    "expand",
}
# For these operators, the result's shape or the memory that it shares changes at sizes 0 and 1, so
# they must not run under `TracePath.oblivious`.
_SIZE_AWARE = {*_PIECES, *_STRIDED, "squeeze", "slice", "select"}

# Later stages follow a view back to its buffer by recursion, each time that it is used.
_MAX_CHAIN = 100


def _shortened(view: View) -> View:
    """`view`, described by its strides alone if it ends a very long chain of views."""
    step = view.derivation
    if step and step.kind == "complex":
        step = dataclasses.replace(step, parent=_shortened(step.parent))
        return dataclasses.replace(view, derivation=step)
    for _ in range(_MAX_CHAIN):
        if step is None:
            return view
        step = step.parent.derivation
    return dataclasses.replace(view, derivation=Derivation("strided", root_view(view.buffer)))


@functools.lru_cache(maxsize=4096)
def _have_count(sizes: Sizes, count: Expr) -> Expr:
    """The condition that these are the sizes of a tensor with `count` elements."""
    return sympy.And(equal(product(sizes), count), *(at_most(0, size) for size in sizes))


class Views:
    """Runs view operators on fake tensors, and registers each result with its `Derivation`."""

    def __init__(self, path: TracePath, memory: Memory) -> None:
        self._path, self._memory = path, memory

    def record(self, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        parent = _shortened(self._memory.view(args[0]))
        named = internals.named_arguments(operator, args, kwargs)
        self._check_arguments(name, parent, named)
        resizes = operator in (aten.view.default, aten._unsafe_view.default)
        if resizes and (layout := self._packed_view(parent, args[1])):
            result = self._memory.run(aten.as_strided.default, (args[0], *layout), {})
        elif name in _LAZY:
            result = self._memory.run(aten.alias.default, args, {})
        else:
            result = self._memory.run(operator, args, kwargs, name not in _SIZE_AWARE)
        if name == "as_strided":
            self._check_bounds(args[0], result)
        conjugate, negative = internals.lazy_bits(args[0])
        for tensor in result if name in _PIECES else [result]:
            bits = conjugate != (name == "_conj"), negative != (name == "_neg_view")
            internals.set_lazy_bits(tensor, *bits)
        if name in _PIECES:
            steps = self._pieces(name, parent, named["dim"] % len(parent.sizes), result)
            return [*map(self._memory.derived, result, steps)]
        return self._memory.derived(result, self._derivation(name, parent, named))

    def _check_arguments(self, name: str, parent: View, named: dict[str, Any]) -> None:
        """Raise as eager does for the bad arguments that PyTorch's fake tensors let through."""
        path, rank = self._path, len(parent.sizes)

        def require(condition: Expr, kind: type[Exception], message: str) -> None:
            with path.oblivious(False):
                if not path.decide(condition):
                    raise kind(f"{name}(): {message}")

        def at_least(low: int, numbers: Sequence[Any], what: str) -> None:
            for number in numbers:
                require(at_most(low, path.expr(number)), RuntimeError, f"{what} is below {low}")

        if name == "select" and -rank <= named["dim"] < rank:
            size, index = parent.sizes[named["dim"]], path.expr(named["index"])
            inside = at_most(-size, index) & at_most(index + 1, size)
            require(inside, IndexError, f"the index is out of range for dimension {named['dim']}")
        elif name == "unfold":
            at_least(0, [named["size"]], "the size")
        elif name == "as_strided":
            at_least(0, [*named["size"], *named["stride"]], "a size or a stride")
        elif name == "expand":
            at_least(-1, named["size"], "a size")
        elif "split_sizes" in named and -rank <= named["dim"] < rank:
            at_least(0, named["split_sizes"], "a size")
            total = sum(map(path.expr, named["split_sizes"]), ZERO)
            whole = equal(total, parent.sizes[named["dim"]])
            require(whole, RuntimeError, "the sizes do not add up to that of the dimension")
        elif "split_size" in named and -rank <= named["dim"] < rank:
            piece, size = path.expr(named["split_size"]), parent.sizes[named["dim"]]
            fits = at_most(1, piece) | (equal(piece, ZERO) & equal(size, ZERO))
            require(fits, RuntimeError, "the size of the pieces must be positive")

    def _check_bounds(self, tensor: Any, view: Any) -> None:
        """Raise if a view reaches outside its buffer. PyTorch checks that only for plain sizes."""
        expr = self._path.expr
        with internals.unobserved():
            sizes, strides = ([*map(expr, numbers)] for numbers in (view.shape, view.stride()))
            last = sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))
            end = (expr(view.storage_offset()) + last + 1) * view.itemsize
            fits = at_most(end, expr(tensor.untyped_storage().nbytes()))
        with self._path.oblivious(False):
            if not self._path.decide(fits | equal(product(sizes), ZERO)):
                raise RuntimeError("as_strided reaches outside the tensor that it views")

    def _packed_view(self, parent: View, wanted: Sequence[Any]) -> list[list[Any]] | None:
        """The sizes and strides of `parent.view(wanted)`, if `parent` is contiguous or empty.

        PyTorch computes them by dividing sizes, which adds needless branches and fails at size 0.
        Returns None to leave any other case, including invalid sizes, to PyTorch.
        """
        path, count = self._path, product(parent.sizes)
        packed = is_packed(parent.sizes, parent.strides, range(len(parent.sizes)))
        with path.oblivious(False):
            if not (path.domain.proves(packed) or path.decide(equal(count, ZERO))):
                return None
            sizes = [path.expr(size) for size in wanted]
            if sizes.count(-1) == 1:
                if path.decide(equal(product(sizes), ZERO)):
                    raise RuntimeError("view(): a size of -1 is ambiguous beside a size of 0")
                sizes[sizes.index(-1)] = floor_div(count, -product(sizes))
            if not path.decide(_have_count(tuple(sizes), count)):
                return None
        return [[*map(path.number, exprs)] for exprs in (sizes, contiguous_strides(sizes))]

    def _pieces(
        self, name: str, parent: View, dim: int, parts: Sequence[Any]
    ) -> Iterator[Derivation]:
        """Describe each result of a split or unbind as a slice or select of `parent`."""
        start = ZERO
        for part in parts:
            if name == "unbind":
                yield Derivation("select", parent, (dim,), (start,))
                start += 1
            else:
                yield Derivation("slice", parent, (dim,), (start, sympy.Integer(1)))
                start += self._path.expr(part.shape[dim])

    def _derivation(self, name: str, parent: View, named: dict[str, Any]) -> Derivation:
        rank, expr = len(parent.sizes), self._path.expr
        if name in _RETYPES or "dtype" in named:
            return Derivation("bitcast", parent)
        if name in _RESHAPES or name in _LAZY:
            return Derivation("reshape", parent)
        if name in _STRIDED or name == "expand":
            return Derivation("expand" if name == "expand" else "strided", parent)
        if name == "permute":
            return Derivation("permute", parent, tuple(dim % rank for dim in named["dims"]))
        if name in ("transpose", "t"):
            dims = [*range(rank)]
            if rank > 1:
                a, b = named.get("dim0", 0), named.get("dim1", 1)
                dims[a], dims[b] = dims[b], dims[a]
            return Derivation("permute", parent, tuple(dims))
        dim = named["dim"] % rank
        size = self._path.number(parent.sizes[dim])
        start = named["index" if name == "select" else "start"]
        start = 0 if start is None else start + size if start < 0 else start
        if name == "select":
            return Derivation("select", parent, (dim,), (expr(start),))
        start = 0 if start < 0 else size if start > size else start
        return Derivation("slice", parent, (dim,), (expr(start), expr(named["step"])))
