"""The GPU architectures that an op can be built for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import ArgumentError, refusal


@dataclass(frozen=True)
class Arch:
    """The properties of one architecture, so that ops can be built without such a GPU."""

    shared_bytes: int  # the most shared memory that a block can opt in to
    multiprocessors: int  # the SM count of `card`
    card: str  # a typical GPU of this architecture


ARCHS = {
    80: Arch(166912, 108, "NVIDIA A100"),
    86: Arch(101376, 72, "NVIDIA A10"),
    87: Arch(166912, 16, "NVIDIA Orin"),
    89: Arch(101376, 142, "NVIDIA L40S"),
    90: Arch(232448, 132, "NVIDIA H100"),
    100: Arch(232448, 148, "NVIDIA B200"),
    103: Arch(232448, 148, "NVIDIA B300"),
    120: Arch(101376, 170, "NVIDIA GeForce RTX 5090"),
    121: Arch(101376, 48, "NVIDIA GB10"),
}


def parse_arch(name: object) -> int:
    """The number in a name such as "sm_90", "sm_90a" or 90. Refuses unknown architectures."""
    match = re.fullmatch(r"(?:sm_?)?(\d+)a?", str(name))
    if match is None or int(match[1]) not in ARCHS:
        known = ", ".join(f"sm_{arch}" for arch in ARCHS)
        raise refusal(f"unknown architecture {name!r}; choose from {known}", kind=ArgumentError)
    return int(match[1])


def parse_archs(names: str | int | Iterable[str | int]) -> tuple[int, ...]:
    archs = {parse_arch(name) for name in ([names] if isinstance(names, str | int) else names)}
    if not archs:
        raise refusal("archs is empty; name at least one, such as 'sm_90'", kind=ArgumentError)
    return tuple(sorted(archs))
