"""Triton's calling convention: the parameters that a compiled kernel takes for each argument."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from ...errors import UnsupportedError
from ...ir.launches import Pointer
from ...symbolic.functions import ZERO, Expr, equal
from ..launches import Address, Argument, Number, Tiles, Truncated
from ..packing import TMA_ALIGNMENT
from . import internals
from .call import Constexpr, Role, TritonArgument, TritonCall

_L2_PROMOTION_128B = 2
_DTYPES = {
    "i1": torch.int8,
    "u1": torch.uint8,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
}


@dataclass(frozen=True)
class Treatment:
    """What the compiler is told about one argument."""

    type: str  # Triton's type name, or "constexpr"
    constant: Constexpr | None = None
    multiple_of_16: bool = False


class Passed(NamedTuple):
    """One parameter of the compiled kernel."""

    origin: int | None  # the index of the argument that it comes from; None for Triton's own
    name: str
    value: Argument


def parameters(
    call: TritonCall,
    treatments: Sequence[Treatment],
    metadata: Any,
    written: Collection[int] = (),
) -> list[Passed]:
    """The compiled kernel's parameters, in the cubin's order.

    `written` holds the indices of the arguments that the kernel writes through.
    """
    layout: list[Passed] = []
    maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for index, (argument, treatment) in enumerate(zip(call.arguments, treatments, strict=True)):
        pointer, writes = Pointer(argument.slot, argument.value), index in written
        if argument.role is Role.DESCRIPTOR:
            base = Address(pointer, TMA_ALIGNMENT, written=writes)
            parts = _descriptor(argument, base, next(maps, None))
            layout += [Passed(index, *part) for part in parts]
        elif argument.role is Role.POINTER:
            address = Address(pointer, 16 if treatment.multiple_of_16 else 1, written=writes)
            layout.append(Passed(index, argument.name, address))
        elif treatment.constant is None:
            layout.append(Passed(index, argument.name, _number(treatment.type, argument.value)))
    scratch = Address(Pointer(None, ZERO)) if metadata.global_scratch_size else None
    return [*layout, Passed(None, "scratch", scratch), Passed(None, "profile", None)]


def _number(triton_type: str, value: Expr) -> Number:
    if triton_type == "bf16":
        return Truncated(value, torch.bfloat16)
    if triton_type in ("i1", "u1") and isinstance(value, sympy.Expr):
        value = sympy.Not(equal(value, ZERO))
    return Number(value, _DTYPES[triton_type])


def _descriptor(
    argument: TritonArgument, base: Address, tma: dict[str, Any] | None
) -> Iterator[tuple[str, Argument]]:
    """The named parameters that one tensor descriptor is passed as.

    `tma` is the compiler's metadata for the descriptor, or None if the kernel does not use TMA.
    """
    descriptor, name = argument.descriptor, argument.name
    assert descriptor is not None

    def extents(size_type: str) -> Iterator[tuple[str, Number]]:
        yield from ((f"{name}.size", _number(size_type, size)) for size in descriptor.sizes)
        yield from ((f"{name}.stride", _number("i64", stride)) for stride in descriptor.strides)

    if tma is None:
        # On a GPU without TMA, Triton passes a descriptor as a pointer and plain numbers.
        yield name, base
        yield from extents("i64")
        yield f"{name}.padding", _number("i1", sympy.sympify(descriptor.nan_padding))
        if internals.DESCRIPTORS_ROUND:
            yield f"{name}.tf32", _number("i1", sympy.false)
    elif tma["fp4_padded"] or tma.get("is_im2col"):
        raise UnsupportedError(
            f"{name} is a padded 4-bit or an im2col descriptor, which cannot be exported"
        )
    else:
        tiles = Tiles(
            base,
            internals.TMA_DTYPE_DEVICE_TO_HOST[tma["elem_type"]],
            sizes=descriptor.sizes[::-1],
            strides=[stride * tma["elem_size"] for stride in descriptor.strides[-2::-1]],
            box=tma["block_size"][::-1],
            swizzle=tma["swizzle"],
            l2_promotion=_L2_PROMOTION_128B,
            oob_fill=int(descriptor.nan_padding),
        )
        yield name, tiles
    yield from extents("i32")
