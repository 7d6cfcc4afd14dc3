"""One Triton launch, with tensors replaced by slots and sizes by expressions."""

import dataclasses
import enum
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import triton.language as tl

from ...errors import refusal
from ...support import trees
from ...symbolic.domain import is_condition
from ...symbolic.functions import ONE, Sizes
from ...symbolic.numbers import SYMBOLIC
from ..cases import Slots
from . import internals
from .internals import ArgumentPath


class Role(enum.Enum):
    """What kind of value a `TritonArgument` is."""

    CONSTANT = enum.auto()  # a constexpr whose value does not depend on a size, or None
    # A constexpr whose value is symbolic, such as a block size that is computed from a size.
    SIZED_CONSTANT = enum.auto()
    POINTER = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    BOOL = enum.auto()
    DESCRIPTOR = enum.auto()


@dataclass(frozen=True, eq=False)
class Constexpr:
    """Wraps a compile-time value. Two are equal only if Triton could not tell them apart."""

    value: Any

    def _key(self) -> tuple[type, object]:
        if isinstance(self.value, tuple):
            return type(self.value), tuple(map(Constexpr, self.value))
        plain = isinstance(self.value, numbers.Number | str | tl.dtype | enum.Enum | None)
        return type(self.value), repr(self.value) if plain else id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constexpr) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def fingerprint(self) -> str | None:
        """Text that identifies the value in every process, or None if there is no such text."""
        return internals.fingerprint(self.value)


@dataclass(frozen=True)
class TritonDescriptor:
    """The layout of a `TensorDescriptor` argument, with sizes and strides as expressions."""

    sizes: Sizes
    strides: Sizes  # in elements
    block: tuple[int, ...]
    nan_padding: bool
    itemsize: int


@dataclass(frozen=True)
class TritonArgument:
    """A parameter, an item of a tuple parameter, or (with an empty path) a compiler option."""

    name: str
    path: ArgumentPath
    role: Role
    value: Any  # a Constexpr or an expression; for a pointer or descriptor, its offset in bytes
    type: str = ""  # Triton's type name; empty for an integer whose width follows its value
    slot: int | None = None
    specialise: bool = True
    align: bool = True
    descriptor: TritonDescriptor | None = None


@dataclass(frozen=True)
class TritonCall:
    """A kernel with its grid and its flattened arguments. It holds no tensors."""

    kernel: Constexpr
    arguments: tuple[TritonArgument, ...]
    structure: tuple[Any, ...]  # per parameter, an index into `arguments` or a tuple of them
    grid: Sizes

    @property
    def name(self) -> str:
        return str(self.kernel.value.__name__)

    def operands(self) -> dict[str, object]:
        passed: dict[str, object] = {
            f"grid {axis}": n for axis, n in zip("xyz", self.grid, strict=True)
        }
        for argument in self.arguments:
            value, descriptor = argument.value, argument.descriptor
            if isinstance(value, Constexpr):
                value = value.value if isinstance(value.value, numbers.Real) else repr(value.value)
            extents = (
                (*descriptor.sizes, *descriptor.strides, *descriptor.block) if descriptor else ()
            )
            passed[argument.name] = value
            passed |= {f"extent {i} of {argument.name}": n for i, n in enumerate(extents)}
        return passed

    def nested[T](self, item: Callable[[int], T]) -> dict[str, Any]:
        """Map each parameter's name to `item(index)`, where `index` is into `arguments`.

        A tuple parameter gets a tuple of such results, nested as it was in the call.
        """
        values = trees.map_leaves(self.structure, item)
        return dict(zip(self.kernel.value.arg_names, values, strict=True))


def is_not_tuple(value: Any) -> bool:
    """The leaf test for walking a kernel's arguments, since Triton takes only tuples apart."""
    return not isinstance(value, tuple)


def bind(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A launch's arguments by parameter name, and its compiler options."""
    options = {k: v for k, v in kwargs.items() if k in internals.option_names()}
    named = {k: v for k, v in kwargs.items() if k in kernel.arg_names or k not in options}
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    return dict(bound.arguments), internals.default_options(kernel) | options


class CallBuilder:
    """Makes a `TritonCall` from the arguments that the traced code gave to a launch."""

    def __init__(self, slots: Slots, kernel: Any) -> None:
        self._slots, self._recorder, self._kernel = slots, slots.recorder, kernel
        self._arguments: list[TritonArgument] = []

    def build(self, bound: Mapping[str, Any], options: Mapping[str, Any], grid: Any) -> TritonCall:
        structure = tuple(self._parameter(p, bound[p.name]) for p in self._kernel.params)
        for name, value in sorted(options.items()):
            self._arguments.append(self._constant(name, (), value))
        extents = grid(bound) if callable(grid) else grid
        if not isinstance(extents, tuple | list) or not 1 <= len(extents) <= 3:
            raise refusal(f"a grid must be a tuple of one to three integers, got {extents!r}")
        if any(isinstance(extent, torch.Tensor) for extent in extents):
            raise refusal("the grid depends on the values in a tensor, which cannot be exported")
        if not all(isinstance(n, numbers.Integral | torch.SymInt) for n in extents):
            raise refusal(f"a grid must hold integers, got {extents!r}")
        sizes = (*map(self._recorder.expr, extents), ONE, ONE)[:3]
        return TritonCall(Constexpr(self._kernel), tuple(self._arguments), structure, sizes)

    def _parameter(self, param: Any, value: Any) -> Any:
        """The index of the parameter's argument, or a tuple with those of its items."""
        if not param.is_constexpr:
            return trees.fold(value, functools.partial(self._add, param), is_leaf=is_not_tuple)
        items = trees.leaves(value, is_not_tuple)
        if isinstance(value, tuple) and any(isinstance(item, SYMBOLIC) for item in items):
            raise refusal(f"the constexpr tuple {param.name} holds a dynamic size")
        return self._add(param, value, ())

    def _add(self, param: Any, value: Any, within: trees.KeyPath) -> int:
        name, path = trees.name_of((param.name, *within)), (param.num, *within)
        if param.is_constexpr or isinstance(value, tl.constexpr | internals.JITCallable | None):
            argument = self._constant(name, path, value)
        else:
            argument = dataclasses.replace(
                self._variable(param, name, path, value),
                specialise=not param.do_not_specialize,
                align=not (param.do_not_specialize or param.do_not_specialize_on_alignment),
            )
        self._arguments.append(argument)
        return len(self._arguments) - 1

    def _constant(self, name: str, path: ArgumentPath, value: Any) -> TritonArgument:
        value = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(value, torch.Tensor):
            raise refusal(f"{name} is a constexpr, and was given a tensor")
        if not isinstance(value, SYMBOLIC):
            return TritonArgument(name, path, Role.CONSTANT, Constexpr(value))
        expr = self._recorder.expr(value)
        if not path or self._kernel.arg_names[path[0]] in internals.names_read(self._kernel):
            self._recorder.compiled_in(expr)
        return TritonArgument(name, path, Role.SIZED_CONSTANT, expr)

    def _variable(self, param: Any, name: str, path: ArgumentPath, value: Any) -> TritonArgument:
        expr, declared = self._recorder.expr, param.annotation_type
        if isinstance(value, torch.Tensor | internals.TensorWrapper):
            tensor = value if isinstance(value, torch.Tensor) else value.base
            if declared and not declared.startswith("*"):
                raise refusal(f"{name} is declared {declared}, and was given a tensor")
            kind = declared or ("*k" if param.is_const else "*") + internals.element_type(
                value.dtype
            )
            pointer = self._slots.pointer(tensor)
            return TritonArgument(name, path, Role.POINTER, pointer.offset, kind, pointer.slot)
        if isinstance(value, internals.TensorDescriptor):
            if getattr(value, "round_f32_to_tf32", False):
                raise refusal(f"{name} rounds to tf32 as it loads, which cannot be exported")
            base, block = value.base, tuple(int(n) for n in value.block_shape)
            sizes, strides = tuple(map(expr, value.shape)), tuple(map(expr, value.strides))
            descriptor = TritonDescriptor(
                sizes, strides, block, value.padding == "nan", base.itemsize
            )
            kind = f"tensordesc<{internals.element_type(base.dtype)}{list(block)}>"
            pointer = self._slots.pointer(base)
            offset, slot = pointer.offset, pointer.slot
            return TritonArgument(
                name, path, Role.DESCRIPTOR, offset, kind, slot, descriptor=descriptor
            )
        if not isinstance(value, (numbers.Real, *SYMBOLIC)) or declared.startswith("*"):
            raise refusal(
                f"{name} has type {type(value).__name__}, which a captured kernel cannot take"
            )
        number = expr(value)
        is_float = self._recorder.domain.is_float(number)
        if declared[:2] in ("fp", "bf") or (is_float and not declared):
            return TritonArgument(name, path, Role.FLOAT, number, declared or "fp32")
        if is_float:
            raise refusal(f"{name} is declared {declared}, and was given a float")
        if is_condition(number) or declared in ("u1", "i1"):
            return TritonArgument(name, path, Role.BOOL, number, declared or "u1")
        return TritonArgument(name, path, Role.INT, sympy.sympify(number), declared)
