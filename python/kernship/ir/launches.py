"""A kernel launch as plain data.

A launch refers to its tensors by *slot*: an index into the list of tensors that it is given. The
description is therefore independent of which tensors those are.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .._native import ParamKind
from ..errors import CompileError, Error
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import Expr, Sizes

# The files that a compilation depends on. Each path maps to the `_native.digest` of the file that
# the compiler read, or to None if the result relies on there being no file at that path.
type Files = Mapping[str, str | None]


def joined(parts: Iterable[Files | None]) -> Files | None:
    """Merge sets of files. A part of None means "not all known", and makes the result None."""
    files: dict[str, str | None] = {}
    for part in parts:
        if part is None:
            return None
        files |= part
    return files


# An op knows an address only modulo this many bytes, so it can check no larger alignment.
MAX_ALIGNMENT = 256


@dataclass(frozen=True)
class Aligned:
    """The condition that a slot's buffer address plus `offset` bytes is divisible by `multiple`."""

    slot: int
    offset: Expr
    multiple: int


@dataclass(frozen=True)
class Pointer:
    """An address within the buffer of a slot."""

    slot: int | None  # None is the launch's scratch memory
    offset: Expr  # in bytes


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first."""

    base: Pointer
    dtype: int
    sizes: Sizes
    strides: Sizes
    box: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    oob_fill: int
    element_strides: tuple[int, ...] = ()  # all 1 if empty
    interleave: int = 0


@dataclass(frozen=True)
class Param:
    """One kernel parameter, or one member of a struct parameter."""

    name: str
    kind: ParamKind
    bytes: int
    value: Expr | Pointer | TensorMap | None
    member_at: int = -1  # if >= 0, this is a member of the preceding struct, at this byte offset


@dataclass(frozen=True)
class Binary:
    """A kernel compiled for one architecture. `entry` is its function's name in the cubin."""

    entry: str
    arch: int
    cubin: bytes
    ptx: str  # empty unless the code can also run on later architectures
    source: str
    reads_smid: bool = False  # whether it asks which multiprocessor it is on


@dataclass(frozen=True)
class Limit:
    """A condition under which an alternative must refuse a call.

    Limits add to the runtime's own checks of every launch, such as the size of the grid.
    """

    beyond: Expr  # true for the calls to refuse
    reason: str
    on_floats: bool = False  # the solver cannot handle floats, so it is checked only at run time


@dataclass(frozen=True)
class Patch:
    """Elements of a buffer that are evenly spaced along some axes. All distances are in bytes."""

    offset: Expr
    bytes: int  # of one element
    axes: tuple[tuple[Expr, Expr], ...]  # each a count and a stride
    conditions: tuple[tuple[Expr, Expr], ...] = ()  # it is right only if a <= b for each (a, b)


@dataclass(frozen=True)
class Alternative:
    """One way to run a launch: a binary, its launch configuration and its parameters.

    A launch may have several alternatives, from the most specialised to the most general. At run
    time the first one whose `guard` and `aligned` conditions hold is used.
    """

    label: str
    guard: Region  # conditions on sizes; those on addresses are in `aligned`
    aligned: tuple[Aligned, ...]
    binary: Binary
    grid: Sizes
    block: Sizes
    cluster: Sizes
    shared_bytes: Expr
    scratch_bytes: Expr
    cooperative: bool
    pdl: bool  # programmatic dependent launch
    params: tuple[Param, ...]
    written: frozenset[int]  # the slots that the kernel may write
    limits: tuple[Limit, ...] = ()
    # Finds the pairs of slots (a, b) such that the kernel stores the address of b in a.
    saved_addresses: Callable[[], Iterable[tuple[int, int]]] = field(default=tuple, compare=False)
    # Finds the slots that the kernel cannot read, each with patches that it is sure to write.
    sole_stores: Callable[[], Mapping[int, Sequence[Patch]]] = field(default=dict, compare=False)


@dataclass(frozen=True)
class Failure:
    """Why the specialisation that an eager launch would use in `region` is not available.

    For example, it does not compile. A more general alternative may still serve those calls.
    """

    region: Region
    reason: str
    kind: type[Error] = CompileError  # what to raise if the example call is in `region`


@dataclass(frozen=True)
class Built:
    """The result of compiling a request for one architecture. Alternatives are best first."""

    alternatives: tuple[Alternative, ...]
    failures: tuple[Failure, ...]
    files: Files | None = field(default_factory=dict)


class Request(Hashable, Protocol):
    """A launch that a front end has recorded, and that can be compiled into alternatives."""

    @property
    def name(self) -> str: ...

    def build(self, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
        """Start compiling for every call in `region`.

        Returns a function that waits for the compilation and gives its result.
        """

    def operands(self) -> dict[str, object]:
        """The numbers, expressions and strings that the launch passes, by name."""

    def computed_with(self, if_unsure: bool) -> list[object]:
        """The operands that the kernel uses for more than stepping through memory.

        With `if_unsure`, these include all those of a kernel whose source cannot be followed.
        """
