"""How a front end reports the launch of a kernel that it has compiled.

Numbers and conditions are Python's, or PyTorch's symbolic ones, as the traced code has them. A
front end that compiles after the trace (see `cases.Deferred`) describes its launches with the
same classes, but gives sympy expressions for numbers and a `Pointer` for each tensor.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .. import _native, emulation
from ..ir.launches import Binary, Pointer
from ..runtime import listings
from .cases import Deferred
from .escapes import MemoryStore, stores
from .ptx import VECTOR, Span, Uses, is_portable, uses
from .recorder import Recorder, current_recorder

type Int = int | torch.SymInt
type Argument = Address | Number | Tiles | Struct | None


@dataclass(frozen=True, eq=False)
class Kernel:
    """One compiled kernel for one architecture. `entry` is its symbol in the cubin."""

    name: str
    entry: str
    arch: int
    cubin: bytes
    ptx: str = ""  # without it, a tensor counts as written unless its argument says otherwise
    source: str = ""

    @functools.cached_property
    def binary(self) -> Binary:
        """The kernel as an op stores it, with PTX only if later architectures can run that.

        Other PTX goes to the disk cache, for listings. The kernel is also made known to the
        emulator.
        """
        portable = self.ptx if is_portable(self.ptx) else ""
        if not portable:
            listings.keep_ptx(self.cubin, self.ptx)
        for image in filter(None, (self.cubin, portable.encode())):
            emulation.register_opaque(image, emulation.Opaque(self.name, self.cubin, self.ptx))
        reads_smid = "%smid" in self.ptx
        return Binary(self.entry, self.arch, self.cubin, portable, self.source, reads_smid)

    @functools.cached_property
    def widths(self) -> list[int]:
        """The size in bytes of each parameter, from the cubin's own table."""
        return _native.param_bytes(self.cubin, self.entry)

    @functools.cached_property
    def _uses(self) -> Uses | None:
        return uses(self.ptx, self.entry)

    @functools.cached_property
    def stores(self) -> set[MemoryStore]:
        return stores(self.ptx, self.entry)

    def may_write(self, position: int, start: int, stop: int) -> bool:
        """Whether the kernel may write through the pointer or descriptor in a parameter.

        `position` is the parameter's index, and `start` and `stop` are byte offsets within it.
        """
        place = Span(position, start, stop)
        return self._uses is None or any(map(place.overlaps, self._uses.written))

    def widest_access(self, position: int) -> int:
        """The widest access through a pointer parameter, in bytes: the alignment that it needs."""
        if self._uses is None:
            return VECTOR
        return max([1, *(n for span, n in self._uses.widest.items() if span.position == position)])


@dataclass(frozen=True, eq=False)
class Address:
    """A pointer argument, which points into a tensor."""

    tensor: torch.Tensor | Pointer
    alignment: int = 1  # what the kernel needs, in bytes
    offset: Int = 0  # in bytes, from the tensor's first element
    written: bool | None = None  # whether the kernel writes through it; None to infer from PTX


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar argument, passed to the kernel as `dtype`."""

    value: Int | float | torch.SymFloat | torch.SymBool
    dtype: torch.dtype


class Truncated(Number):
    """A bfloat16 argument that is truncated, as in Triton's launcher. A `Number` is rounded."""


@dataclass(frozen=True, eq=False)
class Tiles:
    """A TMA descriptor: the arguments of cuTensorMapEncodeTiled, in the driver's terms."""

    base: Address
    dtype: int
    sizes: Sequence[Int]
    strides: Sequence[Int]
    box: Sequence[int]
    element_strides: Sequence[int] = ()
    interleave: int = 0
    swizzle: int = 0
    l2_promotion: int = 0
    oob_fill: int = 0


@dataclass(frozen=True, eq=False)
class Struct:
    """A struct argument of `bytes` bytes, passed by value."""

    bytes: int
    members: Mapping[int, Address | Number | Tiles | None]  # by offset; other bytes are zero


@dataclass(frozen=True, eq=False)
class Launch:
    """A launch of a compiled kernel, with its arguments and its launch configuration."""

    kernel: Kernel
    arguments: Sequence[tuple[str, Argument]]  # named, in the cubin's order; None is a null pointer
    grid: Sequence[Int]
    block: Sequence[Int]
    cluster: Sequence[Int] = ()
    shared_bytes: Int = 0
    cooperative: bool = False
    pdl: bool = False
    # Conditions that the launch needs, each with text that completes "it assumes that ...".
    assume: Sequence[tuple[bool | torch.SymBool, str]] = ()


def record(recorder: Recorder, *cases: Launch | Deferred) -> None:
    """Add one launch to the trace. The first case whose assumptions and alignments hold runs."""
    recorder.launch(cases)


def may_copy_tensors() -> bool:
    """Whether the code is being exported to a host that may pass a kernel copies of its tensors.

    A kernel that must work on the caller's own memory, for example because other GPUs read that
    memory, should refuse to be exported when this is true.
    """
    recorder = current_recorder()
    return recorder is not None and recorder.copies_tensors
