"""Refuses code that depends on a tensor and a NumPy array being the same memory.

A trace runs NumPy for real and PyTorch on fake tensors, so neither sees the other's writes.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..errors import Site, refusal
from ..ir.events import Buffer, Copy, Event, Fill, View
from . import internals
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


def check_lasting_arrays(
    state: StateWatch,
    events: Sequence[Event],
    inputs: Sequence[torch.Tensor],
    constants: Sequence[torch.Tensor],
    site: Site,
) -> None:
    """Refuse a run that uses an array and a tensor that shared memory before it, and writes one."""
    arrays = [read for read in state.snapshot.objects.values() if type(read.value) is np.ndarray]
    if not arrays:
        return
    changed = {id(write.place.read.value): write.site for write in state.writes}
    written: dict[int, Site] = {}
    for event in events:
        if isinstance(event, Fill | Copy) and (source := event.target.buffer.source):
            tensor = (inputs if source.is_input else constants)[source.index]
            written.setdefault(id(tensor), event.site)
    for read in arrays:
        is_changed = id(read.value) in changed
        for tensor in (*inputs, *constants):
            if (is_changed or id(tensor) in written) and _overlap(read.value, tensor):
                raise refusal(
                    f"this changes memory that the array {read.label} shares with a tensor, and "
                    "the code uses both; keep the values in only one of them",
                    written.get(id(tensor)) or changed[id(read.value)] or site,
                )


def _overlap(array: np.ndarray, tensor: torch.Tensor) -> bool:
    low, high = np.lib.array_utils.byte_bounds(array)
    with internals.unobserved():
        storage = tensor.untyped_storage()
        return tensor.is_cpu and low - storage.nbytes() < storage.data_ptr() < high
