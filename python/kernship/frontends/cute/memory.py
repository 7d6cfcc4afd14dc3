"""What the host function's pointers point to. Null is 0, and an undefined value is None."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ...errors import refusal
from ..host import as_integer
from . import reals
from .datatypes import Type, flattened


@dataclass(eq=False)
class Location:
    """A byte of a tensor."""

    tensor: torch.Tensor
    offset: Any = 0
    alignment: int = 1  # that the code has assumed so far
    parent: "Location | None" = None

    def moved(self, count: Any) -> "Location":
        if isinstance(count, int) and count == 0:
            return self
        return Location(self.tensor, self.offset + count, parent=self)

    def assume_aligned(self, alignment: int) -> None:
        self.alignment = max(self.alignment, alignment)


@dataclass(frozen=True, eq=False)
class Shifted:
    """An aligned place's address without its low bits, on its way into a TMA descriptor."""

    place: Location
    bits: int


@dataclass(frozen=True)
class Symbol:
    """A global or a function of the module."""

    name: str


@dataclass(frozen=True)
class Foreign:
    """An address that the trace knows nothing about, such as a stream's."""

    address: int


@dataclass(eq=False)
class Frame:
    """An allocation on the host."""

    size: int
    cells: dict[int, tuple[Type, Any]] = field(default_factory=dict)  # scalars, by offset

    def within(self, start: int, size: int) -> dict[int, tuple[Type, Any]]:
        if start < 0 or start + size > self.size:
            raise refusal("the host function reaches outside one of its variables")
        cells = self.cells.items()
        return {at: cell for at, cell in cells if start - cell[0].size < at < start + size}


@dataclass(frozen=True)
class MemorySlot:
    frame: Frame
    offset: int = 0

    def moved(self, count: Any) -> "MemorySlot":
        return MemorySlot(self.frame, self.offset + int(count))

    def store(self, kind: Type, value: Any) -> None:
        for (at, leaf), item in zip(kind.leaves(self.offset), flattened(value), strict=True):
            for start, (old, _) in self.frame.within(at, leaf.size).items():
                if start < at or start + old.size > at + leaf.size:
                    raise refusal("the host function overwrites a part of a number")
                del self.frame.cells[start]
            if item is not None:
                self.frame.cells[at] = (leaf, item)

    def load(self, kind: Type) -> Any:
        return kind.assembled(self._scalar(at, leaf) for at, leaf in kind.leaves(self.offset))

    def _scalar(self, at: int, kind: Type) -> Any:
        cells = self.frame.within(at, kind.size)
        if not cells:
            return None
        if at in cells and cells[at][0].size == kind.size:
            return reinterpreted(cells[at][1], cells[at][0], kind)
        data = {start + i: b for start, cell in cells.items() for i, b in enumerate(encoded(*cell))}
        return decoded(kind, bytes(data.get(at + i, 0) for i in range(kind.size)))


def holding(kind: Type, value: Any) -> MemorySlot:
    slot = MemorySlot(Frame(kind.size))
    slot.store(kind, value)
    return slot


def encoded(kind: Type, value: Any) -> bytes:
    """This fixes a symbolic number."""
    if kind.is_float:
        return reals.to_bytes(float(value), kind)
    if not isinstance(value := as_integer(value), int | torch.SymInt):
        raise refusal("the host function takes an address apart, which would freeze it in the op")
    return int(value).to_bytes(kind.size, "little", signed=True)


def decoded(kind: Type, data: bytes) -> Any:
    if kind.is_float:
        return reals.from_bytes(data, kind)
    number = int.from_bytes(data, "little", signed=True)
    if kind.name == "ptr":
        return number and Foreign(number)
    return bool(number & 1) if kind.bits == 1 else number


def reinterpreted(value: Any, old: Type, new: Type) -> Any:
    """The same bits as another type of the same size."""
    if old is new or (
        isinstance(value, Location | MemorySlot | Symbol | Foreign) and not new.is_float
    ):
        return value
    if new.name == "ptr" and isinstance(value, torch.SymInt | Shifted):
        raise refusal("the host function makes an address out of a number")
    return decoded(new, encoded(old, value))
