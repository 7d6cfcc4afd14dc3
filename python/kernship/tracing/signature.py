"""Turns example inputs and `dynamic_shapes` into symbols with ranges."""

import copy
import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .._native import SymbolKind
from ..errors import ArgumentError, ArgumentTypeError, refusal
from ..ir.dtypes import dtype_code
from ..runtime import calling
from ..runtime.tensors import overlapping
from ..support import spellings, trees
from ..symbolic.domain import Domain, Variable
from ..symbolic.functions import (
    ONE,
    ZERO,
    Expr,
    Sizes,
    contiguous_strides,
    divisible,
    equal,
    floor_div,
)
from . import internals
from .arguments import rebuilt
from .around import Range
from .options import TraceOptions

_DEFAULT_MAX = 8192
_MAX_ARCH = 9999
_MAX_FREE_STRIDE = 2**40  # more elements than a GPU holds
_MAX_MULTIPROCESSORS = 1024
MAX_RANK = 12


@dataclass(frozen=True)
class TensorSpec:
    """One tensor input, with its sizes and strides as expressions."""

    name: str
    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes
    order: tuple[int, ...]  # of the dimensions in memory, outermost first
    # Inputs that overlap in the example, directly or through other inputs, form a group. This is
    # the index of the group's first input.
    storage: int
    same_as: int  # an earlier input that is the same object, or -1


class Signature:
    """The inputs of a capture, with a symbol for each size and number that may vary.

    `fixed` names the floats and sizes, such as those of Dim.AUTO, that an earlier attempt at
    tracing found must be constants.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        options: TraceOptions,
        archs: tuple[int, ...],
        fixed: Collection[str],
    ) -> None:
        self.inputs, self.archs = inputs, archs
        self.domain = Domain()
        self.tensors: list[TensorSpec] = []
        self.examples: list[torch.Tensor] = []
        self.scalars: list[sympy.Symbol] = []
        self.example: dict[sympy.Symbol, int | float] = {}
        # Symbols that a later attempt may make constant, each with the name to put in `fixed`.
        self.optional: dict[sympy.Symbol, str] = {}
        self.notes: list[str] = []
        self._sizes, self._dense, self._fixed = options.sizes, not options.layouts.strided, fixed
        self._roots: dict[str, tuple[Expr, tuple[Any, Any], int]] = {}
        self._addresses: dict[int, sympy.Symbol] = {}
        self._leading: dict[int, Expr] = {}
        self._leaves: list[TensorSpec | sympy.Symbol | None] = []

        self.arch = self._add(Variable("arch", SymbolKind.Arch, archs[0], archs[-1]), archs[-1])
        self.domain.constraints.append(
            sympy.Or(*(equal(self.arch, sympy.Integer(a)) for a in archs))
        )
        names = _parameter_names(function, inputs)
        arguments = dict(zip(names, inputs, strict=True))
        for name, value in arguments.items():
            calling.check_nesting(value, name)
        self._declared = self._sizes.declarations(function, arguments, fixed)
        self.trees = {
            n: calling.tree_of(v, n, self._leaf) for n, v in zip(names, inputs, strict=True)
        }

    def arguments(
        self,
        tensors: Sequence[Any],
        scalar: Callable[[sympy.Symbol], Any],
        classes: Mapping[trees.KeyPath, type] | None = None,
        numpy: Mapping[trees.KeyPath, type] | None = None,
    ) -> Any:
        """The example's arguments with its tensors and run-time scalars replaced.

        `classes` has other classes for some of its containers by their paths, and `numpy` for
        some of its scalars.
        """
        leaves, remaining = iter(self._leaves), iter(tensors)

        def replace(value: Any, path: trees.KeyPath) -> Any:
            leaf = next(leaves)
            if isinstance(leaf, TensorSpec):
                return next(remaining)
            value = spellings.plain(value) if leaf is None else scalar(leaf)
            return numpy[path](value) if numpy and path in numpy else value

        named = zip(self.trees, self.inputs, strict=True)
        return tuple(rebuilt(value, (name,), replace, classes or {}) for name, value in named)

    def with_own_symbols(self) -> "Signature":
        """A copy to which symbols can be added without changing this one."""
        other = copy.copy(self)
        other.domain, other.example, other._addresses = (
            Domain(),
            {**self.example},
            {**self._addresses},
        )
        for variable in self.domain.variables.values():
            other.domain.add(variable)
        other.domain.constraints += self.domain.constraints
        return other

    def with_integer_symbols(self) -> "Signature":
        """A copy in which each constant int is a symbol that has only that value."""
        other = self.with_own_symbols()
        values = map(spellings.plain, trees.leaves(self.inputs))
        other._leaves = [
            other._add(Variable("constant", SymbolKind.IntScalar, value, value), value)
            if leaf is None and type(value) is int and abs(value) < 2**63
            else leaf
            for leaf, value in zip(self._leaves, values, strict=True)
        ]
        return other

    def scalar_paths(self) -> dict[sympy.Symbol, trees.KeyPath]:
        """Where each run-time scalar is among the arguments."""
        paths = (path for path, x in self.parts(self.inputs).items() if trees.children(x) is None)
        placed = zip(self._leaves, paths, strict=True)
        return {leaf: path for leaf, path in placed if isinstance(leaf, sympy.Symbol)}

    def parts(self, arguments: Sequence[Any]) -> dict[trees.KeyPath, Any]:
        """Each container and leaf of a call's arguments, by a path that starts with a name."""
        return dict([*trees.walk(dict(zip(self.trees, arguments, strict=True)))][1:])

    def address(self, index: int) -> sympy.Symbol:
        """The symbol for a tensor input's address modulo 256, created on first use."""
        if index not in self._addresses:
            name = f"address({self.tensors[index].name})"
            with internals.unobserved():
                example = self.examples[index].data_ptr() % 256 if self._sizes.one_path else 0
            variable = Variable(name, SymbolKind.Address, 0, 255, index)
            self._addresses[index] = self._add(variable, example)
        return self._addresses[index]

    def multiprocessors(self, example: int) -> sympy.Symbol:
        """The symbol for the multiprocessor count of whichever GPU runs the op."""
        if not self.domain.of_kind(SymbolKind.Multiprocessors):
            count = Variable("multiprocessors", SymbolKind.Multiprocessors, 1, _MAX_MULTIPROCESSORS)
            self._add(count, example)
        return self.domain.of_kind(SymbolKind.Multiprocessors)[0]

    def device_arch(self) -> sympy.Symbol:
        """The symbol for the running GPU's own architecture, which is 0 while there is no GPU."""
        if not self.domain.of_kind(SymbolKind.DeviceArch):
            self._add(Variable("device_arch", SymbolKind.DeviceArch, 0, _MAX_ARCH), 0)
        return self.domain.of_kind(SymbolKind.DeviceArch)[0]

    def _add(self, variable: Variable, example: int | float) -> sympy.Symbol:
        taken = {other.name for other in self.domain.variables.values()}
        name = variable.name
        while name in taken:
            name += "_"
        symbol = self.domain.add(dataclasses.replace(variable, name=name))
        self.example[symbol] = example
        return symbol

    def _leaf(self, value: Any, name: str) -> calling.Tree:
        value, declared = spellings.plain(value), self._declared.get(name)
        if isinstance(value, torch.Tensor):
            self.tensors.append(self._tensor(value, name, declared))
            self.examples.append(value)
            self._leaves.append(self.tensors[-1])
            return {"tensor": len(self.tensors) - 1}
        if not isinstance(value, calling.CONSTANTS):
            raise refusal(
                f"input {name} has type {type(value).__name__}; inputs are tensors, numbers, "
                "strings, dtypes, None, and tuples, lists and dicts of those. Close over the rest",
                kind=ArgumentTypeError,
            )
        symbol = None
        if isinstance(value, float) and name not in self._fixed and self._sizes.floats_vary:
            symbol = self._add(Variable(_identifier(name), SymbolKind.FloatScalar), value)
            self.optional[symbol] = name
        elif type(value) is int and declared is not True:
            symbol = self._size(value, name, _identifier(name), declared, SymbolKind.IntScalar)
        elif declared is not None and declared is not True:
            raise refusal(
                f"dynamic_shapes describes {name}, which is neither a tensor nor an int",
                kind=ArgumentError,
            )
        if symbol is None or symbol.is_Integer:
            self._leaves.append(None)
            return calling.constant(value)
        self.scalars.append(symbol)
        self._leaves.append(symbol)
        return {"scalar": len(self.scalars) - 1}

    def _tensor(self, tensor: torch.Tensor, name: str, declared: Any) -> TensorSpec:
        dtype_code(tensor.dtype)
        if torch.nn.parameter.is_lazy(tensor):
            raise refusal(f"input {name} has no values until its lazy module has run once")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.dim() > MAX_RANK:
            raise refusal(f"input {name} must be a strided tensor of at most {MAX_RANK} dimensions")
        sizes = []
        for dim, (size, entry) in enumerate(
            zip(tensor.shape, _per_dim(tensor, name, declared), strict=True)
        ):
            label, where = f"{_identifier(name)}_{dim}", f"dimension {dim} of {name}"
            if entry is True and size not in self._leading:
                self._leading[size] = self._ranged(size, where, label, None, None, SymbolKind.Size)
            sizes.append(
                self._leading[size] if entry is True else self._size(size, where, label, entry)
            )
        earlier = [*enumerate(self.examples)]
        same_as = next((i for i, other in earlier if other is tensor), -1)
        joined = {
            self.tensors[i].storage
            for i, other in earlier
            if other is tensor or any(overlapping({0: other, 1: tensor}))
        }
        storage = min(joined, default=len(earlier))
        self.tensors[:] = [
            dataclasses.replace(spec, storage=storage) if spec.storage in joined else spec
            for spec in self.tensors
        ]
        if same_as >= 0 and self.tensors[same_as].sizes != tuple(sizes):
            raise refusal(
                f"{self.tensors[same_as].name} and {name} are one tensor in the example, but are "
                "declared with different sizes; pass separate tensors",
                kind=ArgumentError,
            )
        order, strides = self._layout(tensor, name, sizes)
        return TensorSpec(name, tensor.dtype, tuple(sizes), strides, order, storage, same_as)

    def _layout(
        self, tensor: torch.Tensor, name: str, sizes: Sequence[Expr]
    ) -> tuple[tuple[int, ...], Sizes]:
        """An input's order of dimensions in memory, outermost first, and its strides."""
        dims = range(tensor.dim())
        order = tuple(sorted(dims, key=lambda d: (-tensor.stride()[d], tensor.shape[d] == 1)))
        # No element is reached through these dimensions' strides, so they can have any value.
        exact = {0, 1}.intersection(self._sizes.exact_strides)
        free = {
            dim: self._stride(tensor, name, dim, _MAX_FREE_STRIDE)
            for dim in dims
            if (tensor.shape[dim] if tensor.numel() else 0) in exact
        }
        if tensor.is_contiguous() or (self._dense and not tensor.permute(order).is_contiguous()):
            return tuple(dims), tuple(map(free.get, dims, contiguous_strides(sizes)))
        strides, packed, packed_now = [free.get(dim, ZERO) for dim in dims], ONE, 1
        for dim in (dim for dim in reversed(order) if dim not in free):
            stride = tensor.stride(dim)
            if stride == packed_now or (self._dense and tensor.shape[dim] == 1):
                strides[dim], stride = packed, packed_now
            elif stride == 0 or packed.is_Integer:
                strides[dim] = sympy.Integer(stride)
            else:
                strides[dim] = self._stride(tensor, name, dim, self._sizes.max_stride(stride))
            if stride != 0:
                packed, packed_now = strides[dim] * sizes[dim], stride * tensor.shape[dim]
        return order, tuple(strides)

    def _stride(self, tensor: torch.Tensor, name: str, dim: int, high: int) -> sympy.Symbol:
        label = f"{_identifier(name)}_stride{dim}"
        is_free = tensor.shape[dim] == 1 or not tensor.numel()
        variable = Variable(label, SymbolKind.Size, 0, high, is_free_stride=is_free)
        return self._add(variable, tensor.stride(dim))

    def _size(
        self, size: int, where: str, label: str, dim: Any, kind: SymbolKind = SymbolKind.Size
    ) -> Expr:
        """The symbol or constant for a size declared as `dim`, whose example value is `size`.

        `where` describes the size in messages, and `label` names a new symbol.
        """
        if isinstance(dim, Range):
            if dim.key not in self._fixed and dim.key not in self.optional.values():
                self.optional[self._add(Variable(label, kind, dim.low, dim.high), size)] = dim.key
            symbols = (symbol for symbol, key in self.optional.items() if key == dim.key)
            return next(symbols, sympy.Integer(size))
        hint = internals.dim_kind(dim)
        if type(dim) is int and dim != size:
            raise refusal(
                f"{where} is declared to be {dim}, and is {size} in the example", kind=ArgumentError
            )
        if dim is None or type(dim) is int or hint == "STATIC" or where in self._fixed:
            return sympy.Integer(size)
        if hint:
            symbol = self._ranged(size, where, label, *_bounds(dim, where), kind)
            if hint == "AUTO":
                self.optional[symbol] = where
            return symbol
        if not isinstance(dim, torch.export.Dim):
            raise refusal(
                f"{where} must be declared as a torch.export.Dim, an int or None; got {dim!r}",
                kind=ArgumentTypeError,
            )
        return self._named(size, where, dim, kind)

    def _named(self, size: int, where: str, dim: Any, kind: SymbolKind) -> Expr:
        """The expression for a size declared with a named or derived Dim, such as 2 * n + 1."""
        root, scale, shift = internals.linear_form(dim)
        bounds = _bounds(root, where)
        if (size - shift) % scale:
            raise refusal(
                f"{where} is {size} in the example, which is no value of {dim.__name__}",
                kind=ArgumentError,
            )
        value, shared = (size - shift) // scale, None
        if root.__name__ in self._roots:
            expr, first_bounds, first_value = self._roots[root.__name__]
            if first_bounds != bounds:
                raise refusal(
                    f"two Dims named {root.__name__} have different ranges", kind=ArgumentError
                )
            if first_value != value:
                raise refusal(
                    f"{where} makes {root.__name__} = {value}, "
                    f"and an earlier input makes it {first_value}",
                    kind=ArgumentError,
                )
            shared = expr * scale + shift
            if kind == SymbolKind.Size and all(s not in self.scalars for s in expr.free_symbols):
                return shared
        # The symbol stands for the size that a call actually passes. The root Dim's value is
        # computed from it.
        low, high = (None if bound is None else bound * scale + shift for bound in bounds)
        symbol = self._ranged(size, where, _identifier(dim.__name__), max(low or 0, 0), high, kind)
        if shared is not None:
            self.domain.constraints.append(equal(symbol, shared))
            return symbol
        if scale != 1:
            self.domain.constraints.append(divisible(symbol - shift, scale))
        self._roots[root.__name__] = (floor_div(symbol - shift, scale), bounds, value)
        return symbol

    def _ranged(
        self, size: int, where: str, label: str, low: int | None, high: int | None, kind: SymbolKind
    ) -> Expr:
        """Add a symbol with these bounds. A missing bound gets a default, with a note."""
        assumed = low is None or high is None
        low = min(1, size) if low is None else low
        if high is None:
            high = self._sizes.default_max or max(_DEFAULT_MAX, 4 * size, low)
        high = min(high, 2**63 - 1)
        if not low <= size <= high:
            raise refusal(
                f"{where} is {size} in the example, outside its range {low} to {high}",
                kind=ArgumentError,
            )
        symbol = self._add(Variable(label, kind, low, high), size)
        if assumed:
            self.notes.append(f"{where} is taken to range from {low} to {high}")
        return symbol


def _bounds(dim: Any, where: str) -> tuple[int | None, int | None]:
    """The least and greatest value of a Dim. None stands for a bound that it does not declare."""
    low, high = (
        None
        if bound is None or float(bound) == math.inf
        else spellings.integer(bound, f"a bound of {where}", -(2**63))
        for bound in (dim.min, dim.max)
    )
    return low, high


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name)


def _parameter_names(function: Callable[..., Any], inputs: tuple[Any, ...]) -> list[str]:
    target = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return [f"input{i}" for i in range(len(inputs))]
    try:
        bound = signature.bind(*inputs)
    except TypeError as error:
        raise refusal(
            f"the inputs do not fit the parameters {signature}: {error}", kind=ArgumentTypeError
        ) from None
    names = []
    for name, value in bound.arguments.items():
        rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}{i}" for i in range(len(value))] if rest else [name]
    return names


def _per_dim(tensor: torch.Tensor, name: str, declared: Any) -> list[Any]:
    """Expand a tensor's declaration to one entry per dimension. True applies to the first only."""
    rank = tensor.dim()
    if declared is None or declared is True:
        return [declared if dim == 0 else None for dim in range(rank)]
    if isinstance(declared, tuple | list) and len(declared) == rank:
        return [*map(spellings.plain, declared)]
    if isinstance(declared, Mapping) and all(
        type(d) is int and -rank <= d < rank for d in map(spellings.plain, declared)
    ):
        return [spellings.plain(declared.get(d, declared.get(d - rank))) for d in range(rank)]
    raise refusal(
        f"{name} has {rank} dimensions, and dynamic_shapes describes it as {declared!r}",
        kind=ArgumentError,
    )
