"""The GPU architectures that an op can be built for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import ArgumentError, refusal
from . import spellings

type ArchName = str | int | float | tuple[int, int]
type ArchNames = ArchName | Iterable[ArchName]

# As nvcc, PyTorch and TORCH_CUDA_ARCH_LIST write them: sm_90a, compute_90, 90, 9.0 and 9.0+PTX.
_NAME = re.compile(r"(?:sm_?|compute_)?(?:(\d{1,2})\.(\d)|(\d{2,3})(?:\.0)?)(a?)(?:\+ptx)?")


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


def _is_capability(value: object) -> bool:
    """Whether this is a pair such as (9, 0), and not two architectures such as (80, 90)."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    major, minor = map(spellings.plain, value)
    return type(major) is int and type(minor) is int and minor < 10


def _parse(name: object) -> tuple[int, str]:
    """An architecture's number, and the suffix "a" if the name has it."""
    name = spellings.plain(name)
    if _is_capability(name):
        text = "{}.{}".format(*name)
    else:
        text = str(round(name, 4) if isinstance(name, float) else name)  # float32 has no exact 8.6
    match = _NAME.fullmatch(text.strip().lower())
    if match is None or (number := int(match[3] or match[1] + match[2])) not in ARCHS:
        known = ", ".join(f"sm_{arch}" for arch in ARCHS)
        raise refusal(f"unknown architecture {name!r}; choose from {known}", kind=ArgumentError)
    return number, match[4]


def parse_arch(name: object) -> int:
    """The number in a name such as "sm_90", "sm_90a", "9.0", (9, 0) or 90. Refuses unknown ones."""
    return _parse(name)[0]


def arch_names(names: object) -> tuple[str, ...]:
    """One architecture or several, such as "8.0,9.0a", each in the form "sm_80" or "sm_90a"."""
    found = map(_parse, [names] if _is_capability(names) else spellings.items(names))
    if not (spelled := tuple(f"sm_{number}{suffix}" for number, suffix in found)):
        raise refusal("archs is empty; name at least one, such as 'sm_90'", kind=ArgumentError)
    return spelled


def parse_archs(names: object) -> tuple[int, ...]:
    return tuple(sorted({*map(parse_arch, arch_names(names))}))
