"""Knows which buffer each fake tensor of a trace looks at, and how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ..errors import Error, refusal
from ..symbolic.functions import ONE, ZERO, Expr, Sizes, contiguous_strides, equal
from ..tensors import dtype_code
from . import internals
from .events import Buffer, Derivation, Source, Trace, View
from .path import Path
from .signature import MAX_RANK, TensorSpec


class DivergenceError(Error):
    """A rerun with plain integers did something else than the trace."""


@dataclass
class Constants:
    """Tensors that the model holds, numbered alike in all traces."""

    tensors: list[torch.Tensor] = field(default_factory=list)
    inspected: set[int] = field(default_factory=set)  # Python code has read their values
    _indices: dict[object, int] = field(default_factory=dict)

    def index(self, tensor: torch.Tensor, key: object) -> int:
        if key not in self._indices:
            self._indices[key] = len(self.tensors)
            self.tensors.append(tensor)
        return self._indices[key]


def strides_in(order: Sequence[int], sizes: Sequence[Expr]) -> Sizes:
    by_position = contiguous_strides([sizes[dim] for dim in order])
    return tuple(by_position[order.index(dim)] for dim in range(len(sizes)))


def root_view(buffer: Buffer) -> View:
    return View(buffer, buffer.dtype, ZERO, buffer.sizes, strides_in(buffer.order, buffer.sizes))


def is_packed(sizes: Sizes, strides: Sizes, order: Sequence[int]) -> Expr:
    """The condition under which a view is dense in this order of dimensions."""
    wanted = strides_in(order, sizes)
    fits = (
        equal(size, ONE) | equal(_without_max(stride), _without_max(packed))
        for size, stride, packed in zip(sizes, strides, wanted, strict=True)
    )
    return sympy.Or(sympy.And(*fits), *(equal(size, ZERO) for size in sizes))


def _without_max(expr: Expr) -> Expr:
    """PyTorch writes max(1, size) in strides, which matters only for empty tensors."""
    if expr.is_Atom:
        return expr
    return expr.replace(
        lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and e.args[0] == 1,
        lambda e: e.args[1] if e.args[1].is_nonnegative else e,
    )


class Memory:
    """With a `reference`, this is a rerun: each new tensor must have the sizes of its counterpart,
    and is given its strides, which PyTorch may choose otherwise where a size is 0 or 1.
    """

    def __init__(
        self, path: Path, trace: Trace, constants: Constants, reference: Trace | None
    ) -> None:
        self._path, self._trace, self._constants, self._reference = (
            path,
            trace,
            constants,
            reference,
        )
        self.mode = internals.fake_mode(path.environment)
        self._views: dict[int, tuple[torch.Tensor, View]] = {}
        self._held: dict[int, torch.Tensor] = {}

    def fake(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with internals.faking(self.mode):
            return operator(*args, **kwargs)

    def _empty(self, dtype: torch.dtype, sizes: Sizes, strides: Sizes) -> Any:
        numbers = ([*map(self._path.number, exprs)] for exprs in (sizes, strides))
        with self._path.oblivious():
            return self.fake(torch.empty_strided, *numbers, dtype=dtype)

    def _source(self, buffer: Buffer, strides: Sizes) -> torch.Tensor:
        tensor: torch.Tensor = self._empty(buffer.dtype, buffer.sizes, strides)
        self._views[id(tensor)] = (tensor, self._measure(tensor, buffer, None))
        return tensor

    def input(self, index: int, spec: TensorSpec) -> torch.Tensor:
        sizes = tuple(self._path.expr(self._path.number(size)) for size in spec.sizes)
        return self._source(
            Buffer(spec.dtype, sizes, spec.order, Source(True, index)), spec.strides
        )

    def constant(self, tensor: torch.Tensor, key: object = None) -> torch.Tensor:
        """The fake that stands for a real tensor. With gaps or overlap, it becomes contiguous."""
        index = self._constants.index(tensor, key or id(tensor))
        if index not in self._held:
            with internals.unobserved():
                if internals.is_subclass_with_dispatch(tensor) or tensor.is_meta:
                    raise refusal(f"a {type(tensor).__name__} on {tensor.device} has no plain data")
                dtype_code(tensor.dtype)
                order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
                if tensor.is_contiguous() or not tensor.permute(order).is_contiguous():
                    order.sort()
                sizes = tuple(map(sympy.Integer, tensor.shape))
                buffer = Buffer(tensor.dtype, sizes, tuple(order), Source(False, index))
            self._held[index] = self._source(buffer, strides_in(order, sizes))
        return self._held[index]

    def own(self, value: Any) -> Any:
        """Real tensors become constants; anything else stays."""
        real = isinstance(value, torch.Tensor) and not isinstance(value, internals.FakeTensor)
        return self.constant(value) if real else value

    def view(self, tensor: torch.Tensor) -> View:
        if id(tensor := self.own(tensor)) not in self._views:
            raise refusal(
                "this uses a tensor that was kept from an earlier call or made unobserved"
            )
        return self._views[id(tensor)][1]

    def _measure(self, tensor: Any, buffer: Buffer, derivation: Derivation | None) -> View:
        expr = self._path.expr
        with internals.unobserved():
            dtype = tensor.dtype
            offset = expr(tensor.storage_offset()) * dtype.itemsize
            sizes, strides = tuple(map(expr, tensor.shape)), tuple(map(expr, tensor.stride()))
        return View(buffer, dtype, offset, sizes, strides, derivation)

    def new(self, tensor: Any) -> Any:
        """Register an operator's result as a buffer of its own. Returns the tensor to hand on."""
        view = self._measure(tensor, Buffer(torch.uint8, (), ()), None)
        dtype_code(view.dtype)
        if len(view.sizes) > MAX_RANK:
            raise refusal(f"a tensor has more than {MAX_RANK} dimensions")
        expected = self._counterpart(view)
        order = expected.buffer.order if expected else self._order(view)
        strides = strides_in(order, view.sizes)
        if strides != view.strides or view.offset != 0 or id(tensor) in self._views:
            tensor = self._empty(view.dtype, view.sizes, strides)
        return self._keep(tensor, root_view(Buffer(view.dtype, view.sizes, order)))

    def derived(self, tensor: Any, derivation: Derivation) -> Any:
        """Register a view. Returns the tensor to hand on."""
        view = self._measure(tensor, derivation.parent.buffer, derivation)
        dtype_code(view.dtype)
        if expected := self._counterpart(view):
            strides = [*map(self._path.number, expected.strides)]
            offset = self._path.number(expected.offset) // view.dtype.itemsize
            tensor = self.fake(torch.as_strided, tensor, [*map(int, view.sizes)], strides, offset)
            view = self._measure(tensor, view.buffer, derivation)
        return self._keep(tensor, view)

    def become(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """After an in-place change of shape."""
        with internals.faking(self.mode), self._path.oblivious():
            tensor.as_strided_(other.shape, other.stride(), other.storage_offset())
        self._views[id(tensor)] = (tensor, self.view(other))

    def _keep(self, tensor: torch.Tensor, view: View) -> torch.Tensor:
        self._views[id(tensor)] = (tensor, view)
        self._trace.views.append(view)
        return tensor

    def _counterpart(self, view: View) -> View | None:
        if self._reference is None:
            return None
        position = len(self._trace.views)
        expected = self._reference.views[position : position + 1]
        sizes = [[*map(self._path.number, other.sizes)] for other in expected]
        if sizes != [[*view.sizes]] or expected[0].dtype != view.dtype:
            traced = f"one of shape {sizes[0]}" if sizes else "none"
            made = f"makes a tensor of shape {[*view.sizes]} where the trace made {traced}"
            raise DivergenceError(str(refusal(f"this line {made}")))
        return expected[0]

    def _order(self, view: View) -> tuple[int, ...]:
        """The order in which a new tensor is dense; contiguous if there is none."""
        inner, packed = [], ONE
        left = [*reversed(range(len(view.sizes)))]
        strides = [*map(_without_max, view.strides)]
        while left:
            fits = [dim for dim in left if strides[dim] == _without_max(packed)]
            ones = [dim for dim in left if view.sizes[dim] == 1]
            if not fits and not ones:
                return tuple(range(len(view.sizes)))
            dim = next((dim for dim in fits if dim in ones), (fits or ones)[0])
            left.remove(dim)
            inner.append(dim)
            packed *= view.sizes[dim]
        return tuple(reversed(inner))
