"""Reads a launch's arguments as cuTile's launcher does."""

import ast
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from cuda.tile import ArrayAnnotation, int64

from ...errors import refusal
from ...symbolic.numbers import SYMBOLIC
from ..launches import Int
from ..recorder import Recorder
from . import internals


@dataclass(frozen=True, eq=False)
class Array:
    """Passed as a pointer, its sizes and its strides, whichever of them are also compiled in."""

    name: str
    tensor: torch.Tensor
    dtype: Any  # cuTile's
    index: torch.dtype
    sizes: Sequence[Int]
    strides: Sequence[Int]
    static_sizes: dict[int, int]  # by dimension, those that an annotation asks for
    static_strides: dict[int, int]


@dataclass(frozen=True, eq=False)
class TileScalar:
    name: str
    value: Any
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class TileConstant:
    value: object


@dataclass(frozen=True, eq=False)
class Group:
    kind: type  # tuple, or a dataclass
    items: Sequence["TileArgument"]


type TileArgument = Array | TileScalar | TileConstant | Group


def read(recorder: Recorder, kernel: Any, values: object) -> list[TileArgument]:
    """A dynamic number that the kernel is compiled for is fixed, which splits the trace."""
    function, annotations = internals.function_of(kernel), internals.annotations_of(kernel)
    if not isinstance(values, tuple):
        raise refusal(f"ct.launch takes its arguments as a tuple, not a {type(values).__name__}")
    if len(values) != len(annotations):
        raise refusal(
            f"{function.__name__} takes {len(annotations)} arguments, and {len(values)} were given"
        )
    named = dict(zip(annotations, values, strict=True))
    idle = recorder.settled(
        lambda: [
            name
            for name, value in named.items()
            if isinstance(value, SYMBOLIC)
            and getattr(annotations[name], "constant", False)
            and name in _unread(function.__code__)
        ]
    )
    return [
        TileConstant(1) if name in idle else _argument(name, value, annotations[name])
        for name, value in named.items()
    ]


def passed(arguments: Sequence[TileArgument]) -> Iterator[Array | TileScalar]:
    """Those that reach the cubin's parameters, in order."""
    for argument in arguments:
        if isinstance(argument, Group):
            yield from passed(argument.items)
        elif not isinstance(argument, TileConstant):
            yield argument


@functools.lru_cache(maxsize=256)
def _unread(code: CodeType) -> frozenset[str]:
    """cuTile compiles the source, which may hold statements that Python's bytecode has lost."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return frozenset()
    used = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return frozenset(code.co_varnames[: code.co_argcount]).difference(used)


def _argument(name: str, value: Any, annotation: Any) -> TileArgument:
    if type(value) is tuple:
        inner = internals.item_annotations(annotation, len(value))
        if len(inner) != len(value):
            raise refusal(f"{name} is annotated with {len(inner)} items, and has {len(value)}")
        names = (f"{name}[{index}]" for index in range(len(value)))
        return Group(tuple, [*map(_argument, names, value, inner)])
    if internals.is_for_tuple(annotation):
        raise refusal(f"{name} is annotated as a tuple, and is a {type(value).__name__}")
    if dataclasses.is_dataclass(type(value)) and not internals.is_constant(value):
        names = (field.name for field in dataclasses.fields(value))
        items = [_argument(f"{name}.{n}", getattr(value, n), annotation) for n in names]
        return Group(type(value), items)
    if annotation.constant:
        return TileConstant(_constant(name, value))
    if isinstance(value, torch.Tensor):
        return _array(name, value, annotation.array or ArrayAnnotation())
    if isinstance(value, bool | torch.SymBool):
        return TileScalar(name, value, torch.bool)
    if isinstance(value, int | torch.SymInt):
        width = _width(annotation.scalar.dtype) if annotation.scalar else torch.int32
        return TileScalar(name, value, width)
    if isinstance(value, float | torch.SymFloat):
        return TileScalar(name, value, torch.float32)
    if isinstance(value, list):
        raise refusal(
            f"{name} is a list, which cuTile passes as a table of addresses in GPU memory; "
            "that cannot be exported, so pass a tuple"
        )
    raise refusal(
        f"{name} is a {type(value).__name__}; unless it is annotated as a ct.Constant, it must be "
        "a PyTorch tensor, a bool, an int, a float, or a plain tuple or dataclass of those"
    )


def _constant(name: str, value: Any) -> object:
    if isinstance(value, bool | torch.SymBool):
        return bool(value)
    if isinstance(value, int | torch.SymInt):
        return int(value)
    if isinstance(value, float | torch.SymFloat):
        return float(value)
    if not internals.is_constant(value):
        raise refusal(f"{name} is annotated as a ct.Constant, and is a {type(value).__name__}")
    return internals.native_dtype(value) or value


def _width(dtype: Any) -> torch.dtype:
    return torch.int64 if dtype is int64 else torch.int32


def _array(name: str, tensor: torch.Tensor, annotation: Any) -> Array:
    dtype, sizes, strides = internals.native_dtype(tensor.dtype), tensor.shape, tensor.stride()
    if dtype is None:
        raise refusal(f"{name} is a tensor of {tensor.dtype}, which cuTile does not take")

    def static(numbers: Sequence[Int], dims: Sequence[int]) -> dict[int, int]:
        if any(not -len(numbers) <= dim < len(numbers) for dim in dims):
            raise refusal(f"{name} is annotated with dimensions {dims}, and has {len(numbers)}")
        return {dim % len(numbers): int(numbers[dim]) for dim in dims}

    return Array(
        name,
        tensor,
        dtype,
        _width(annotation.index_dtype),
        sizes,
        strides,
        static(sizes, annotation.static_shape_dims),
        static(strides, annotation.static_stride_dims),
    )
