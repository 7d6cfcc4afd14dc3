"""The cases of a launch, which is how every front end describes one.

A launch is a list of cases, of which the first that applies runs. Most languages compile during the
trace, and give each case as a `Launch`. Triton and CUDA C++ give `Deferred` cases, which are
compiled after all traces, in parallel, and for exactly the sizes that reach them.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from ..ir.launches import Alternative, Failure, Files, Pointer
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import Expr
from .recorder import Recorder


class Slots:
    """Numbers the tensors of one launch. A tensor's number is its slot.

    What is compiled for the launch refers to slots, and so holds no tensor.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tensors: list[torch.Tensor] = []

    def add(self, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def pointer(self, tensor: torch.Tensor) -> Pointer:
        """A new slot for the tensor, with the offset of the tensor's first element."""
        return Pointer(self.add(tensor), self.recorder.offset(tensor))


class Assumption(NamedTuple):
    """A condition on sizes under which a case applies."""

    holds: Expr
    # Completes "it assumes that ...". Empty if the other cases take all the remaining calls.
    wording: str = ""


@dataclass(frozen=True)
class Pending:
    """Binaries that are being compiled for the calls in `region`."""

    region: Region
    # Waits for the compiler. The alternatives come best first, and each applies where both its own
    # guard and `region` hold.
    result: Callable[[], Sequence[Alternative | Failure]]
    files: Files | None = field(default_factory=dict)


class Case(Hashable, Protocol):
    """One way to do a launch. It holds no tensors, so equal launches are equal values."""

    @property
    def name(self) -> str: ...

    @property
    def assumptions(self) -> tuple[Assumption, ...]: ...

    def operands(self) -> dict[str, object]:
        """What the launch passes, by name. A rerun of the trace must pass the same."""

    def computed_with(self, if_unsure: bool) -> list[object]:
        """See `ir.launches.Request`."""

    def obstacle(self, arch: int) -> str | None:
        """Why the case can never run on this architecture, or None if it can."""

    def start(self, domain: Domain, region: Region, arch: int, aligned: bool) -> Iterable[Pending]:
        """Start compiling for every call in `region`. The results' regions do not overlap.

        With `aligned`, no call has a buffer that does not start at a multiple of 16 bytes.
        """


class Deferred(Protocol):
    """A launch as the traced code wrote it, whose kernel has not been compiled."""

    def case(self, slots: Slots) -> Case: ...
