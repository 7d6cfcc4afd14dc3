"""Converts a `Launch` of any language into an `Alternative`, the form that an op stores."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy

from .._native import ParamKind
from ..errors import UnsupportedError
from ..ir.launches import MAX_ALIGNMENT, Aligned, Alternative, Limit, Param, Pointer, TensorMap
from ..symbolic.domain import Region
from ..symbolic.functions import ONE, ZERO, Expr, Sizes, as_number
from . import floats
from .cases import Slots
from .launches import Address, Argument, Kernel, Launch, Number, Struct, Tiles, Truncated
from .ptx import Span

TMA_ALIGNMENT = 16  # bytes, for a descriptor's base address and for its strides
_POINTER_BYTES, _TENSOR_MAP_BYTES = 8, 128


def width_of(argument: Argument) -> int:
    """The size in bytes of the kernel parameter that takes an argument."""
    match argument:
        case Number():
            return argument.dtype.itemsize
        case Tiles():
            return _TENSOR_MAP_BYTES
        case Struct():
            return argument.bytes
    return _POINTER_BYTES


def pack(
    launch: Launch,
    slots: Slots | None = None,
    *,
    label: str | None = None,
    guard: Region = (),
    scratch_bytes: Expr = ZERO,
    limits: Sequence[Limit] = (),
) -> Alternative:
    """Convert a launch, and check the sizes of its parameters against the cubin's.

    `slots` is needed if the launch holds a trace's own tensors and numbers, and not if it holds
    `Pointer`s and sympy expressions. `launch.assume` is left to the caller, who decides which calls
    reach this alternative.
    """
    packer, kernel = _Packer(launch, slots), launch.kernel
    params = [
        param
        for position, (name, argument) in enumerate(launch.arguments)
        for param in packer.params(name, argument, position)
    ]
    widths = [width_of(argument) for _, argument in launch.arguments]
    if widths != kernel.widths:
        raise UnsupportedError(
            f"the launch of {kernel.name} has parameters of {widths} bytes, "
            f"and its cubin takes {kernel.widths}"
        )
    return Alternative(
        label=kernel.name if label is None else label,
        guard=guard,
        aligned=tuple(packer.aligned),
        binary=kernel.binary,
        grid=packer.extents(launch.grid),
        block=packer.extents(launch.block),
        cluster=packer.extents(launch.cluster),
        shared_bytes=packer.expr(launch.shared_bytes),
        scratch_bytes=scratch_bytes,
        cooperative=launch.cooperative,
        # Code built for an architecture before sm_90 cannot wait for the preceding launch, even
        # when a later GPU runs its PTX.
        pdl=launch.pdl and kernel.arch >= 90,
        params=tuple(params),
        written=frozenset(packer.written),
        limits=tuple(limits),
        saved_addresses=functools.partial(_saved_addresses, kernel, packer.slots_by_span),
    )


def _saved_addresses(kernel: Kernel, slots: Mapping[Span, int]) -> set[tuple[int, int]]:
    def among(spans: Iterable[Span]) -> set[int]:
        return {slot for span in spans for own, slot in slots.items() if own.overlaps(span)}

    return {
        (a, b) for store in kernel.stores for b in among(store.value) for a in among(store.base)
    }


class _Packer:
    """Turns arguments into `Param`s, noting which tensors must be aligned or may be written."""

    def __init__(self, launch: Launch, slots: Slots | None) -> None:
        self._kernel, self._slots = launch.kernel, slots
        self.aligned: list[Aligned] = []
        self.written: set[int] = set()
        self.slots_by_span: dict[Span, int] = {}

    def expr(self, number: Any) -> Expr:
        return self._slots.recorder.expr(number) if self._slots else sympy.sympify(number)

    def extents(self, extents: Sequence[Any]) -> Sizes:
        return (*map(self.expr, extents), *[ONE] * (3 - len(extents)))

    def params(self, name: str, argument: Argument, position: int, at: int = -1) -> Iterator[Param]:
        """The `Param`s for one argument. For a struct's member, `at` is its offset; else -1."""
        width = width_of(argument)
        span = (position, max(at, 0), max(at, 0) + width)
        match argument:
            case None:
                yield Param(name, ParamKind.Null, width, None, at)
            case Address():
                yield Param(name, ParamKind.Pointer, width, self._pointer(argument, 1, span), at)
            case Number():
                kind, value = self._number(argument)
                yield Param(name, kind, width, value, at)
            case Tiles():
                tiles = TensorMap(
                    self._pointer(argument.base, TMA_ALIGNMENT, span),
                    argument.dtype,
                    tuple(map(self.expr, argument.sizes)),
                    tuple(map(self.expr, argument.strides)),
                    tuple(argument.box),
                    argument.swizzle,
                    argument.l2_promotion,
                    argument.oob_fill,
                    tuple(argument.element_strides),
                    argument.interleave,
                )
                yield Param(name, ParamKind.TensorMap, width, tiles, at)
            case Struct(_, members):
                yield Param(name, ParamKind.Struct, width, None, at)
                for offset in sorted(members):
                    yield from self.params(name, members[offset], position, offset)
            case _:
                raise UnsupportedError(f"a front end passed a {type(argument).__name__} as {name}")

    def _number(self, number: Number) -> tuple[ParamKind, Expr]:
        value, dtype = self.expr(number.value), number.dtype
        if isinstance(number, Truncated):
            return ParamKind.BFloat, value
        if dtype.is_floating_point:
            return floats.packed(as_number(value), dtype)
        return ParamKind.Int if dtype.is_signed else ParamKind.UInt, value

    def _pointer(self, address: Address, least: int, span: tuple[int, int, int]) -> Pointer:
        """Convert an address, and note its alignment and whether it is written.

        `least` is the least alignment to require. `span` is the parameter's position, and the range
        of its bytes that holds this address.
        """
        alignment, tensor = max(least, address.alignment), address.tensor
        if MAX_ALIGNMENT % alignment:
            raise UnsupportedError(
                f"{self._kernel.name} needs an alignment of {alignment} bytes; "
                f"only powers of two up to {MAX_ALIGNMENT} can be checked"
            )
        if isinstance(tensor, Pointer):
            base, natural = tensor, 1
        else:
            assert self._slots is not None
            base, natural = self._slots.pointer(tensor), tensor.dtype.itemsize
        pointer = Pointer(base.slot, base.offset + self.expr(address.offset))
        if pointer.slot is not None:  # scratch memory is always aligned, and belongs to no tensor
            self.slots_by_span[Span(*span)] = pointer.slot
            if alignment > natural:
                self.aligned.append(Aligned(pointer.slot, pointer.offset, alignment))
            if self._kernel.may_write(*span) if address.written is None else address.written:
                self.written.add(pointer.slot)
        return pointer
