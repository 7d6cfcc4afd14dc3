"""What a tensor holds, whatever its layout, in a form where equal values compare as equal.

Most tensors are a `Selection` from some operator's result. Masks and positions are followed element
by element, as a `Ramp` or a `Pattern`: formulas in the symbols that `indices` gives.
"""

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from ...symbolic.functions import ONE, ZERO, Expr, Sizes

type ElementValue = bool | int | float | None  # None for one that is not known
type PatternRow = tuple[frozenset[Expr], ElementValue]


@functools.cache
def indices(rank: int) -> Sizes:
    """A symbol for each dimension's index. They count from the last one, as broadcasting does."""
    return tuple(sympy.Symbol(f"i{n}", integer=True) for n in reversed(range(rank)))


@dataclass(frozen=True, eq=False)
class OpaqueTensor:
    """A tensor whose elements are not known: the result of `operator` for these arguments."""

    operator: Hashable
    arguments: Mapping[str, Any]
    dtype: torch.dtype
    sizes: Sizes


class Segment(NamedTuple):
    """`size` elements along a dimension of an `OpaqueTensor`, or one repeated if `dim` is None."""

    size: Expr
    dim: int | None
    step: Expr


@dataclass(frozen=True)
class Selection:
    """Elements of `base`, from `start` on.

    Each dimension has the segments that were merged into it, outermost first. None has size 1.
    """

    base: OpaqueTensor
    start: Sizes
    dims: tuple[tuple[Segment, ...], ...]
    sizes: Sizes

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def segments(self) -> list[Segment]:
        return [segment for dim in self.dims for segment in dim]


@dataclass(frozen=True)
class Ramp:
    """Integers that a formula gives, such as a sum of aranges."""

    formula: Expr
    sizes: Sizes
    dtype: torch.dtype = field(default=torch.int64, init=False)


@dataclass(frozen=True)
class Pattern:
    """A few different numbers. An element has a row's number if none of its tests is negative.

    Each row has every test of the pattern, or else its `opposite`.
    """

    rows: frozenset[PatternRow]
    sizes: Sizes
    dtype: torch.dtype


type TensorValue = Selection | Ramp | Pattern


def opposite(test: Expr) -> Expr:
    return -test - 1


def whole(base: OpaqueTensor) -> Selection:
    dims = (() if n == ONE else (Segment(n, dim, ONE),) for dim, n in enumerate(base.sizes))
    return Selection(base, (ZERO,) * len(base.sizes), tuple(dims), base.sizes)


def places_of(value: Selection) -> tuple[Sizes, Sizes]:
    """Where in the base each element is, and the sizes, with a dimension for each segment."""
    sizes, places = tuple(segment.size for segment in value.segments), [*value.start]
    for index, (_, dim, step) in zip(indices(len(sizes)), value.segments, strict=True):
        if dim is not None:
            places[dim] += index * step
    return (*places,), sizes


class _NegativeZero(float):
    """-0.0, which does not equal 0.0 here, since `atan2` and division tell them apart."""

    def __eq__(self, other: object) -> bool:
        return other is self

    def __ne__(self, other: object) -> bool:
        return other is not self

    __hash__ = float.__hash__


NEGATIVE_ZERO = _NegativeZero(-0.0)


def comparable(number: Any) -> Any:
    """Tuples and sets take NaN for equal to itself only if it is the same object."""
    if not isinstance(number, float):
        return number
    return math.nan if math.isnan(number) else NEGATIVE_ZERO if repr(number) == "-0.0" else number


def uniform(number: ElementValue, sizes: Sizes, dtype: torch.dtype) -> Pattern:
    return Pattern(frozenset({(frozenset(), comparable(number))}), sizes, dtype)


def only_number(value: Any) -> ElementValue:
    """The number in all of a value's elements, or None. An argument may be a number itself."""
    if isinstance(value, Pattern):
        return next((number for tests, number in value.rows if not tests), None)
    return value if isinstance(value, int | float) else None


def formula_of(value: Any) -> Expr | None:
    """That of a tensor of integers, or of an integer argument."""
    if isinstance(value, Ramp):
        return value.formula
    if isinstance(number := only_number(value), int):
        return sympy.Integer(int(number))
    return value if isinstance(value, sympy.Expr) and value.is_integer else None


def is_repeated(value: TensorValue, dim: int) -> bool:
    """Whether the elements are the same all along a dimension."""
    if isinstance(value, Selection):
        return all(segment.dim is None for segment in value.dims[dim])
    tests = [value.formula] if isinstance(value, Ramp) else (t for r, _ in value.rows for t in r)
    return not any(indices(len(value.sizes))[dim] in test.free_symbols for test in tests)
