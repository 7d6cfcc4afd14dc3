"""How a front end reports the launch of a kernel that it has compiled.

Numbers and conditions are Python's, or PyTorch's symbolic ones, as the traced code has them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from .. import _native, emulation
from .._native import ParamKind
from ..errors import Error, refusal
from ..runtime import listings
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import ONE, TRUE, ZERO, Expr, Sizes, as_number
from . import (
    Aligned,
    Alternative,
    Binary,
    Built,
    Choice,
    Failure,
    Param,
    Pointer,
    Recorder,
    TensorMap,
    condition_of,
    floats,
)
from .ptx import VECTOR, Span, Uses, is_portable, uses

type Int = int | torch.SymInt
type Argument = Address | Number | Tiles | Struct | None


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    entry: str
    arch: int
    cubin: bytes
    ptx: str = ""  # without it, a tensor counts as written unless its argument says otherwise
    source: str = ""

    @functools.cached_property
    def binary(self) -> Binary:
        portable = self.ptx if is_portable(self.ptx) else ""
        if not portable:
            listings.keep_ptx(self.cubin, self.ptx)
        for image in filter(None, (self.cubin, portable.encode())):
            emulation.register_opaque(image, emulation.Opaque(self.name, self.cubin, self.ptx))
        return Binary(self.entry, self.arch, self.cubin, portable, self.source)

    @functools.cached_property
    def widths(self) -> list[int]:
        """Of the parameters, from the cubin's own table."""
        return _native.param_bytes(self.cubin, self.entry)

    @functools.cached_property
    def _uses(self) -> Uses | None:
        return uses(self.ptx, self.entry)

    def may_write(self, position: int, start: int, stop: int) -> bool:
        """Through the pointer or descriptor in these bytes of a parameter."""
        place = Span(position, start, stop)
        return self._uses is None or any(map(place.overlaps, self._uses.written))

    def widest_access(self, position: int) -> int:
        """In bytes, through a pointer parameter: the alignment that its instructions need."""
        if self._uses is None:
            return VECTOR
        return max([1, *(n for span, n in self._uses.widest.items() if span.position == position)])


@dataclass(frozen=True, eq=False)
class Address:
    tensor: torch.Tensor
    alignment: int = 1  # in bytes, that the kernel needs
    offset: Int = 0  # in bytes, from the tensor's first element
    written: bool | None = None  # None: as the kernel's PTX says


@dataclass(frozen=True, eq=False)
class Number:
    value: Int | float | torch.SymFloat | torch.SymBool
    dtype: torch.dtype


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
    bytes: int
    members: Mapping[int, Address | Number | Tiles | None]  # by offset; other bytes are zero


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    arguments: Sequence[tuple[str, Argument]]  # named, in the cubin's order; None is a null pointer
    grid: Sequence[Int]
    block: Sequence[Int]
    cluster: Sequence[Int] = ()
    shared_bytes: Int = 0
    cooperative: bool = False
    pdl: bool = False
    assume: Sequence[tuple[bool | torch.SymBool, str]] = ()  # each as in "it assumes that ..."


def record(recorder: Recorder, *cases: Launch) -> None:
    """Add one launch to the trace. The first case whose assumptions and alignments hold runs."""
    tensors: list[torch.Tensor] = []
    packed = tuple(_Packer(recorder, launch, tensors).case() for launch in cases)
    recorder.launch([Choice(TRUE, _Request(cases[0].kernel.name, packed), tensors)])


@dataclass(frozen=True)
class _Case:
    launch: Alternative
    assumptions: tuple[tuple[Expr, str], ...]


class _Packer:
    def __init__(self, recorder: Recorder, launch: Launch, tensors: list[torch.Tensor]) -> None:
        self._recorder, self._launch, self._tensors = recorder, launch, tensors
        self._aligned: dict[Aligned, None] = {}
        self._written: set[int] = set()
        fits = math.prod(launch.block) <= 1024
        self._assumed = [*launch.assume, (fits, "a block has at most 1024 threads, as CUDA needs")]

    def case(self) -> _Case:
        launch, kernel = self._launch, self._launch.kernel
        params = [
            param
            for position, (name, argument) in enumerate(launch.arguments)
            for param in self._params(name, argument, position)
        ]
        widths = [param.bytes for param in params if param.member_at < 0]
        if widths != kernel.widths:
            raise refusal(
                f"the launch of {kernel.name} has parameters of {widths} bytes, "
                f"and its cubin takes {kernel.widths}"
            )
        alternative = Alternative(
            label=kernel.name,
            guard=(),
            aligned=tuple(self._aligned),
            binary=kernel.binary,
            grid=self._extents(launch.grid),
            block=self._extents(launch.block),
            cluster=self._extents(launch.cluster),
            shared_bytes=self._recorder.expr(launch.shared_bytes),
            scratch_bytes=ZERO,
            cooperative=launch.cooperative,
            pdl=launch.pdl and kernel.arch >= 90,
            params=tuple(params),
            written=frozenset(self._written),
        )
        assumed = ((condition_of(self._recorder, holds), text) for holds, text in self._assumed)
        return _Case(alternative, tuple(dict.fromkeys(a for a in assumed if a[0] is not TRUE)))

    def _extents(self, extents: Sequence[Int]) -> Sizes:
        return (*map(self._recorder.expr, extents), *[ONE] * (3 - len(extents)))

    def _params(
        self, name: str, argument: Argument, position: int, at: int = -1
    ) -> Iterator[Param]:
        def pointer(address: Address, width: int, alignment: int) -> Pointer:
            start = max(at, 0)
            found = self._launch.kernel.may_write(position, start, start + width)
            return self._pointer(address, max(alignment, address.alignment), found)

        expr = self._recorder.expr
        match argument:
            case None:
                yield Param(name, ParamKind.Null, 8, None, at)
            case Address():
                yield Param(name, ParamKind.Pointer, 8, pointer(argument, 8, 1), at)
            case Number(value, dtype):
                kind, bits = (
                    ParamKind.Int if dtype.is_signed else ParamKind.UInt,
                    as_number(expr(value)),
                )
                if dtype.is_floating_point:
                    kind, bits = floats.packed(bits, dtype)
                yield Param(name, kind, dtype.itemsize, bits, at)
            case Tiles():
                wording = f"the strides of {name} are multiples of 16 bytes, as TMA needs"
                self._assumed += [(stride % 16 == 0, wording) for stride in argument.strides]
                tiles = TensorMap(
                    pointer(argument.base, 128, 16),
                    argument.dtype,
                    tuple(map(expr, argument.sizes)),
                    tuple(map(expr, argument.strides)),
                    tuple(argument.box),
                    argument.swizzle,
                    argument.l2_promotion,
                    argument.oob_fill,
                    tuple(argument.element_strides),
                    argument.interleave,
                )
                yield Param(name, ParamKind.TensorMap, 128, tiles, at)
            case Struct(size, members):
                yield Param(name, ParamKind.Struct, size, None, at)
                for offset in sorted(members):
                    yield from self._params(name, members[offset], position, offset)
            case _:
                raise refusal(f"a front end passed a {type(argument).__name__} as {name}")

    def _pointer(self, address: Address, alignment: int, found_written: bool) -> Pointer:
        recorder, tensor = self._recorder, address.tensor
        if 256 % alignment:
            raise refusal(
                f"{self._launch.kernel.name} needs an alignment of {alignment} bytes; "
                "only powers of two up to 256 can be checked"
            )
        if not any(tensor is known for known in self._tensors):
            self._tensors.append(tensor)
        slot = next(index for index, known in enumerate(self._tensors) if tensor is known)
        offset = recorder.offset(tensor) + recorder.expr(address.offset)
        if alignment > tensor.dtype.itemsize:
            self._aligned[Aligned(slot, offset, alignment)] = None
        if found_written if address.written is None else address.written:
            self._written.add(slot)
        return Pointer(slot, offset)


@dataclass(frozen=True)
class _Request:
    name: str
    cases: tuple[_Case, ...]

    def operands(self) -> dict[str, object]:
        return {
            f"{key} in case {index}" if index else key: value
            for index, case in enumerate(self.cases)
            for key, value in _operands(case)
        }

    def build(self, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
        cases = [case for case in self.cases if case.launch.binary.arch == arch]
        if not cases:
            raise Error(f"{self.name} was not compiled for sm_{arch}")
        alternatives, unserved = [], []
        for case in cases:
            assumed = [holds for holds, _ in case.assumptions]
            unserved.append(sympy.Not(sympy.And(*assumed)))
            if domain.possible(*region, *assumed):
                guard = sympy.And(*(c for c in assumed if not domain.proves(c, region)))
                alternatives.append(dataclasses.replace(case.launch, guard=(guard,)))
        failures = tuple(
            Failure((*unserved[:-1], sympy.Not(holds)), f"it assumes that {wording}")
            for holds, wording in cases[-1].assumptions
        )
        return lambda: Built(tuple(alternatives), failures)


def _operands(case: _Case) -> Iterator[tuple[str, object]]:
    launch = case.launch
    yield "the binary", _native.digest(launch.binary.cubin)
    yield "the grid", launch.grid
    yield "the block", launch.block
    yield "the cluster", launch.cluster
    yield "the shared memory", launch.shared_bytes
    yield "what it assumes", sympy.And(*(holds for holds, _ in case.assumptions))
    for index, param in enumerate(launch.params):
        value = param.value
        if isinstance(value, TensorMap):
            value = (value.base.offset, *value.sizes, *value.strides, *value.box)
        yield (
            f"parameter {index} ({param.name})",
            value.offset if isinstance(value, Pointer) else value,
        )
