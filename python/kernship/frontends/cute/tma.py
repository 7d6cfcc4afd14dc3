"""Guards the strides of TMA descriptors.

The DSL packs a descriptor itself, not through the driver, and drops the low four bits of each
stride unchecked. The descriptor's first word is the address. Counted in half words, 3 to 6 hold the
strides of dimensions 1 to 4 in units of 16 bytes, and 8 to 12 each dimension's size less one.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import host
from .datatypes import I64
from .facts import CuteFacts
from .memory import Frame, Location, MemorySlot
from .program import Function, Value

_BYTES = 128
_STRIDES, _SIZES = range(3, 7), range(9, 13)  # of dimensions 1 to 4


class Descriptors:
    def __init__(self, facts: CuteFacts) -> None:
        self._facts = facts
        self._intact: dict[tuple[Frame, int], Any] = {}  # whether a dimension's stride is

    def stored(
        self, slot: MemorySlot, word: Value, function: Function, values: Mapping[Value, Any]
    ) -> None:
        """The words are written in order, so the strides are known when their sizes come."""
        frame, (_, base) = slot.frame, slot.frame.cells.get(0, (None, None))
        if frame.size != _BYTES or word.type is not I64 or not isinstance(base, Location):
            return
        for high in (0, 1):
            half = slot.offset // 4 + high
            parts = [(part, side) for part, side in _fields(word, function) if side <= high]
            if half not in (*_STRIDES, *_SIZES) or not all(_is_number(values[p]) for p, _ in parts):
                continue
            # A constant may fill both halves.
            numbers = [
                (values[part] >> 32 * (high - side)) % 2**32 if constant else values[part]
                for part, side in parts
                if (constant := _is_constant(part, function)) or side == high
            ]
            if half in _STRIDES:
                makers = [function.makers.get(part) for part, side in parts if side == high]
                divided = [m.operands for m in makers if m and m.name == "udiv"]
                if divided and values[divided[0][1]] == 16:
                    intact = values[divided[0][0]] % 16 == 0
                else:
                    intact = _not_cut_from(base.tensor, sum(numbers))
                self._intact[frame, _STRIDES.index(half)] = intact
            elif not self._facts.proves(
                intact := self._intact.get((frame, half - _SIZES[0]), True)
            ):
                single = functools.reduce(host.both, (n == 0 for n in numbers), True)
                complaint = "TMA needs strides that are multiples of 16 bytes"
                self._facts.require(host.either(intact, single), complaint)


def _not_cut_from(tensor: torch.Tensor, units: Any) -> Any:
    """The compiler cuts a static stride itself, so only the tensor can tell what it was."""
    intact: Any = True
    for size, step in zip(tensor.shape, tensor.stride(), strict=True):
        stride = step * tensor.dtype.itemsize
        for_another = host.either(host.either(step == 1, size == 1), stride // 16 != units)
        intact = host.both(intact, host.either(stride % 16 == 0, for_another))
    return intact


def _is_number(value: object) -> bool:
    return isinstance(value, int | torch.SymInt)


def _is_constant(value: Value, function: Function) -> bool:
    return value in function.makers and function.makers[value].name == "mlir.constant"


def _fields(word: Value, function: Function, high: int = 0) -> Iterator[tuple[Value, int]]:
    """The values that are masked, shifted and joined into a word, each with its half."""
    maker = function.makers.get(word)
    if maker and maker.name == "or":
        for operand in maker.operands:
            yield from _fields(operand, function, high)
    elif maker and maker.name in ("and", "shl"):
        yield from _fields(maker.operands[0], function, high or maker.name == "shl")
    else:
        yield word, high
