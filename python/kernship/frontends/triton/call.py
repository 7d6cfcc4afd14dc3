"""One Triton launch, with tensors replaced by slots and sizes by expressions."""

import dataclasses
import enum
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import triton.language as tl

from ...errors import refusal
from ...symbolic.domain import Domain, Region, is_condition
from ...symbolic.functions import ONE, Sizes
from .. import SYMBOLIC, Built, Recorder
from . import internals
from .internals import Path


class Role(enum.Enum):
    CONSTANT = enum.auto()  # a constexpr that no size feeds, or None
    SIZED_CONSTANT = enum.auto()
    POINTER = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    BOOL = enum.auto()
    DESCRIPTOR = enum.auto()


@dataclass(frozen=True, eq=False)
class Constant:
    """Any Python value, equal to another only if Triton could not tell them apart."""

    value: Any

    def _key(self) -> tuple[type, object]:
        if isinstance(self.value, tuple):
            return type(self.value), tuple(map(Constant, self.value))
        plain = isinstance(self.value, numbers.Number | str | tl.dtype | enum.Enum | None)
        return type(self.value), repr(self.value) if plain else id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def fingerprint(self) -> str | None:
        """The same in every process, or None if there is no such text."""
        return internals.fingerprint(self.value)


@dataclass(frozen=True)
class Descriptor:
    sizes: Sizes
    strides: Sizes  # in elements
    block: tuple[int, ...]
    nan_padding: bool
    itemsize: int


@dataclass(frozen=True)
class Argument:
    """A parameter, an item of a tuple parameter, or (with an empty path) a compiler option."""

    name: str
    path: Path
    role: Role
    value: Any  # a Constant or an expression; a pointer's or descriptor's offset in bytes
    type: str = ""  # Triton's name for it; empty for an integer whose width follows its value
    slot: int = -1
    specialise: bool = True
    align: bool = True
    descriptor: Descriptor | None = None


@dataclass(frozen=True)
class TritonRequest:
    kernel: Constant
    arguments: tuple[Argument, ...]
    structure: tuple[Any, ...]  # per parameter, an index into `arguments` or a tuple of them
    grid: Sizes

    @property
    def name(self) -> str:
        return str(self.kernel.value.__name__)

    def build(self, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
        from .alternatives import build

        return build(self, domain, region, arch)

    def operands(self) -> dict[str, object]:
        passed: dict[str, object] = {
            f"grid {axis}": n for axis, n in zip("xyz", self.grid, strict=True)
        }
        for argument in self.arguments:
            value, descriptor = argument.value, argument.descriptor
            if isinstance(value, Constant):
                value = value.value if isinstance(value.value, numbers.Real) else repr(value.value)
            extents = (
                (*descriptor.sizes, *descriptor.strides, *descriptor.block) if descriptor else ()
            )
            passed[argument.name] = value
            passed |= {f"extent {i} of {argument.name}": n for i, n in enumerate(extents)}
        return passed

    def nested[T](self, item: Callable[[int], T]) -> dict[str, Any]:
        """By parameter name, `item` of each argument's index, in tuples where the call had them."""

        def rebuild(node: Any) -> Any:
            if isinstance(node, int):
                return item(node)
            return like(node, [rebuild(child) for child in node])

        return dict(zip(self.kernel.value.arg_names, map(rebuild, self.structure), strict=True))


def like(model: Sequence[Any], items: list[Any]) -> tuple[Any, ...]:
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)  # type: ignore


def bind(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A launch's arguments by parameter name, and its compiler options."""
    options = {k: v for k, v in kwargs.items() if k in internals.option_names()}
    named = {k: v for k, v in kwargs.items() if k in kernel.arg_names or k not in options}
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    return dict(bound.arguments), internals.default_options(kernel) | options


class RequestBuilder:
    def __init__(self, recorder: Recorder, kernel: Any) -> None:
        self._recorder = recorder
        self._kernel = kernel
        self._arguments: list[Argument] = []
        self.tensors: list[torch.Tensor] = []

    def build(
        self, bound: Mapping[str, Any], options: Mapping[str, Any], grid: Any
    ) -> TritonRequest:
        structure = tuple(
            self._add(p, p.name, (p.num,), bound[p.name]) for p in self._kernel.params
        )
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
        return TritonRequest(Constant(self._kernel), tuple(self._arguments), structure, sizes)

    def _add(self, param: Any, name: str, path: Path, value: Any) -> Any:
        if isinstance(value, tuple) and not (param.is_constexpr and _is_plain(value)):
            if param.is_constexpr:
                raise refusal(f"the constexpr tuple {name} holds a dynamic size")
            items = [self._add(param, f"{name}.{i}", (*path, i), v) for i, v in enumerate(value)]
            return like(value, items)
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

    def _constant(self, name: str, path: Path, value: Any) -> Argument:
        value = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(value, torch.Tensor):
            raise refusal(f"{name} is a constexpr, and was given a tensor")
        if not isinstance(value, SYMBOLIC):
            return Argument(name, path, Role.CONSTANT, Constant(value))
        expr = self._recorder.expr(value)
        if not path or self._kernel.arg_names[path[0]] in internals.names_read(self._kernel):
            self._recorder.compiled_in(expr)
        return Argument(name, path, Role.SIZED_CONSTANT, expr)

    def _slot(self, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _variable(self, param: Any, name: str, path: Path, value: Any) -> Argument:
        expr, declared = self._recorder.expr, param.annotation_type
        if isinstance(value, torch.Tensor | internals.TensorWrapper):
            tensor = value if isinstance(value, torch.Tensor) else value.base
            if declared and not declared.startswith("*"):
                raise refusal(f"{name} is declared {declared}, and was given a tensor")
            kind = declared or ("*k" if param.is_const else "*") + internals.element_type(
                value.dtype
            )
            offset = self._recorder.offset(tensor)
            return Argument(name, path, Role.POINTER, offset, kind, self._slot(tensor))
        if isinstance(value, internals.TensorDescriptor):
            if getattr(value, "round_f32_to_tf32", False):
                raise refusal(f"{name} rounds to tf32 as it loads, which cannot be exported")
            base, block = value.base, tuple(int(n) for n in value.block_shape)
            sizes, strides = tuple(map(expr, value.shape)), tuple(map(expr, value.strides))
            descriptor = Descriptor(sizes, strides, block, value.padding == "nan", base.itemsize)
            kind = f"tensordesc<{internals.element_type(base.dtype)}{list(block)}>"
            offset = self._recorder.offset(base)
            slot = self._slot(base)
            return Argument(name, path, Role.DESCRIPTOR, offset, kind, slot, descriptor=descriptor)
        if not isinstance(value, (numbers.Real, *SYMBOLIC)) or declared.startswith("*"):
            raise refusal(
                f"{name} has type {type(value).__name__}, which a captured kernel cannot take"
            )
        number = expr(value)
        is_float = self._recorder.domain.is_float(number)
        if declared[:2] in ("fp", "bf") or (is_float and not declared):
            return Argument(name, path, Role.FLOAT, number, declared or "fp32")
        if is_float:
            raise refusal(f"{name} is declared {declared}, and was given a float")
        if is_condition(number) or declared in ("u1", "i1"):
            return Argument(name, path, Role.BOOL, number, declared or "u1")
        return Argument(name, path, Role.INT, sympy.sympify(number), declared)


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple) else not isinstance(value, SYMBOLIC)
    )
