"""What a binary may assume of its arrays: the things that cuTile's launcher specialises on."""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...symbolic.functions import Expr, divisible
from .. import host
from ..recorder import Recorder
from .arguments import Array

MULTIPLE = 16  # of bytes for an address or a stride, and of elements for a size
_MAX_RANK = 5  # beyond it, cuTile assumes nothing of single sizes and strides


class Kind(enum.Enum):
    ALIGNED = "{name} is aligned to 16 bytes"
    DISJOINT = "no two elements of {name} share memory"
    UNIT_SIZE = "{name}.shape[{dims[0]}] is 1"
    UNIT_STRIDE = "{name}.stride({dims[0]}) is 1"
    ROUND_SIZE = "{name}.shape[{dims[0]}] is a multiple of 16"
    ROUND_STRIDE = "{name}.stride({dims[0]}) is a multiple of 16 bytes"


@dataclass(frozen=True)
class Fact:
    array: int  # which of the launch's
    kind: Kind
    dims: tuple[int, ...] = ()  # for DISJOINT all of them, innermost first

    def wording(self, arrays: Sequence[Array]) -> str:
        return self.kind.value.format(name=arrays[self.array].name, dims=self.dims)

    def holds(self, arrays: Sequence[Array]) -> Any:
        """A bool, or a symbolic one. Alignment is left to the runtime, which sees the address."""
        array = arrays[self.array]
        pairs = [(array.sizes[dim], array.strides[dim]) for dim in self.dims]
        match self.kind, pairs:
            case Kind.UNIT_SIZE, [(size, _)]:
                return size == 1
            case Kind.UNIT_STRIDE, [(_, stride)]:
                return stride == 1
            case Kind.ROUND_SIZE, [(size, _)]:
                return size % MULTIPLE == 0
            case Kind.ROUND_STRIDE, [(_, stride)]:
                return stride % stride_multiple(array) == 0
            case Kind.DISJOINT, _:
                steps = itertools.pairwise([(1, 1), *pairs])
                clear = (outer - size * inner >= 0 for (size, inner), (_, outer) in steps)
                return functools.reduce(host.both, clear, True)
        return True

    def condition(self, recorder: Recorder, arrays: Sequence[Array]) -> Expr:
        """Over sizes, given that every buffer starts at an aligned address."""
        if self.kind is Kind.ALIGNED:
            return divisible(recorder.offset(arrays[self.array].tensor), MULTIPLE)
        return recorder.expr(self.holds(arrays))


def stride_multiple(array: Array) -> int:
    return int(MULTIPLE * 8 // array.dtype.bitwidth)


def candidates(recorder: Recorder, arrays: Sequence[Array]) -> Iterator[Fact]:
    typical = {symbol: max(value, 2) for symbol, value in recorder.example.items()}
    for index, array in enumerate(arrays):
        dims = range(len(array.sizes))
        # Any order is safe, since the fact is checked in that order.
        layout = [
            [recorder.domain.value(recorder.expr(number), typical) or 0 for number in pair]
            for pair in zip(array.strides, array.sizes, strict=True)
        ]
        yield Fact(index, Kind.DISJOINT, tuple(sorted(dims, key=layout.__getitem__)))
        yield Fact(index, Kind.ALIGNED)
        kinds = [Kind.ROUND_SIZE, Kind.ROUND_STRIDE]
        kinds += [] if array.static_sizes else [Kind.UNIT_SIZE]
        kinds += [] if array.static_strides else [Kind.UNIT_STRIDE]
        if len(dims) <= _MAX_RANK:
            yield from (Fact(index, kind, (dim,)) for dim in dims for kind in kinds)
