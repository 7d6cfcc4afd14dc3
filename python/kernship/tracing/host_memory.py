"""Refuses code that depends on a tensor and a NumPy array being the same memory.

A trace runs NumPy for real and PyTorch on fake tensors, so neither sees the other's writes.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from ..errors import Error, Site, refusal
from ..ir.events import Buffer, Copy, Event, Fill, View
from . import internals
from .state.places import Read
from .state.watch import StateWatch

_ADVICE = "make the tensor a copy, as with torch.tensor(array)"


def contents(tensor: torch.Tensor) -> bytes:
    """The bytes of a real tensor on the CPU."""
    with internals.unobserved():
        dense = tensor.clone(memory_format=torch.contiguous_format)
        return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


class BorrowedMemory:
    """The tensors that one run makes of an array's memory, as with `torch.from_numpy`."""

    def __init__(self) -> None:
        self._borrowed: dict[Buffer, tuple[torch.Tensor, bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._borrowed)

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._borrowed

    def add(self, buffer: Buffer, tensor: torch.Tensor) -> None:
        """`buffer` has just been given the values of the real `tensor`."""
        with internals.unobserved():
            is_own = tensor.untyped_storage().resizable()
        if not is_own:
            self._borrowed[buffer] = tensor, contents(tensor)

    def check_reads(self, views: Iterable[View], site: Site | None = None) -> None:
        for tensor, then in (self._borrowed[v.buffer] for v in views if v.buffer in self):
            if contents(tensor) != then:
                raise refusal(
                    "this uses a tensor whose memory is that of an array, which has changed since "
                    f"the tensor was made; {_ADVICE}",
                    site,
                )

    def check(self, event: Event) -> None:
        if isinstance(event, Fill | Copy) and event.target.buffer in self:
            raise refusal(f"this changes an array through a tensor that shares it; {_ADVICE}")
        self.check_reads(event.views)


class LastingArrays:
    """The arrays that shared their memory with `inputs` or `constants` before a run began."""

    def __init__(
        self, state: StateWatch, inputs: Sequence[torch.Tensor], constants: Sequence[torch.Tensor]
    ) -> None:
        self._state, self._inputs, self._constants = state, inputs, constants
        self._arrays: list[Read] = []
        self._looked_at = 0  # how many of the snapshot's objects
        self._written: dict[int, Site] = {}  # by the ids of tensors
        self._used: list[tuple[torch.Tensor, Read, bytes, Site]] = []  # each with its contents then

    def _sharing(self, tensor: torch.Tensor) -> Iterator[Read]:
        objects = self._state.snapshot.objects
        if len(objects) != self._looked_at:
            new = itertools.islice(objects.values(), self._looked_at, None)
            self._arrays += [read for read in new if type(read.value) is np.ndarray]
            self._looked_at = len(objects)
        return (read for read in self._arrays if _overlap(read.value, tensor))

    def note(self, event: Event) -> None:
        for view in event.views:
            if source := view.buffer.source:
                tensor = (self._inputs if source.is_input else self._constants)[source.index]
                if isinstance(event, Fill | Copy) and view is event.target:
                    self._written.setdefault(id(tensor), event.site)
                for read in self._sharing(tensor):
                    self._used.append((tensor, read, contents(tensor), event.site))

    def check(self, site: Site) -> None:
        """Once the run's writes are undone, refuse it if it has used both and written to either."""
        changed = {id(write.place.read.value): write.site or site for write in self._state.writes}
        for tensor in (*self._inputs, *self._constants):
            for read in self._sharing(tensor):
                if written_at := self._written.get(id(tensor)) or changed.get(id(read.value)):
                    raise _shared(read, written_at)
        # An array may end as it began, after holding other values.
        for tensor, read, then, used_at in self._used:
            if contents(tensor) != then:
                raise _shared(read, used_at)


def _shared(array: Read, site: Site) -> Error:
    return refusal(
        f"the array {array.label} shares its memory with a tensor, and the code changes one and "
        "uses the other; keep the values in only one of them",
        site,
    )


def _overlap(array: np.ndarray, tensor: torch.Tensor) -> bool:
    low, high = np.lib.array_utils.byte_bounds(array)
    with internals.unobserved():
        storage = tensor.untyped_storage()
        return tensor.is_cpu and low - storage.nbytes() < storage.data_ptr() < high
