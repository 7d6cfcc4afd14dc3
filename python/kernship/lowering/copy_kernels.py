"""Two small Triton kernels, for the copies and fills that a memcpy or memset cannot do."""

from collections.abc import Sequence

import sympy
import torch
import triton
import triton.language as tl

from ..frontends.triton import internals
from ..frontends.triton.call import Constexpr, Role, TritonArgument, TritonCall
from ..symbolic.functions import ONE, ZERO, Expr, Sizes, floor_div, product

_BLOCK = 1024


@triton.jit
def _offsets(index, sizes, strides):
    """Sizes and strides run from the innermost dimension outwards."""
    offset = tl.zeros_like(index)
    for dim in tl.static_range(len(sizes) - 1):
        offset += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return offset + index * strides[len(sizes) - 1]


@triton.jit
def _converted(value, to: tl.constexpr):
    """Convert as CUDA C++ does, and so eager PyTorch: narrow types go through wider ones."""
    if value.dtype != to:
        if to.is_floating() and value.dtype.is_floating():
            value = value.to(tl.float64 if to == tl.float64 else tl.float32)
        elif to.is_floating():
            # The sum keeps Triton from merging the two roundings.
            value = value.to(tl.float64 if to == tl.float64 else tl.float32) + 0.0
        elif value.dtype.is_floating():
            value = value.to(tl.float64 if value.dtype == tl.float64 else tl.float32)
            if to == tl.uint8:
                value = value.to(tl.int64)
            elif to == tl.uint16:
                value = value.to(tl.uint32)
            elif to == tl.int8 or to == tl.int16:
                value = value.to(tl.int32)
    return value.to(to)


@triton.jit
def kernship_copy(target, source, count, sizes, to_strides, from_strides, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + _offsets(index, sizes, from_strides), index < count)
    value = _converted(value, target.dtype.element_ty)
    tl.store(target + _offsets(index, sizes, to_strides), value, index < count)


@triton.jit
def kernship_fill(target, value, count, sizes, to_strides, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = _converted(value, target.dtype.element_ty)
    tl.store(target + _offsets(index, sizes, to_strides), value, index < count)


def raw_dtype(dtype: torch.dtype) -> torch.dtype:
    """The integer type of the same width, which carries any bit pattern unchanged."""
    return {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def copy_call(
    sizes: Sizes, target: tuple[torch.dtype, Expr, Sizes], source: tuple[torch.dtype, Expr, Sizes]
) -> TritonCall:
    """A launch of the copy kernel, with the target in tensor slot 0 and the source in slot 1.

    `target` and `source` are each a dtype, an offset in bytes, and strides.
    """
    dtypes = [target[0], source[0]]
    if dtypes[0] == dtypes[1]:
        dtypes = [raw_dtype(dtypes[0])] * 2
    first = [
        _pointer("target", 0, dtypes[0], target[1]),
        _pointer("source", 1, dtypes[1], source[1]),
    ]
    return _call(kernship_copy, first, sizes, [target[2], source[2]])


def fill_call(
    sizes: Sizes, target: tuple[torch.dtype, Expr, Sizes], value: Expr, is_float: bool
) -> TritonCall:
    """A launch of the fill kernel. `target` is a dtype, an offset in bytes, and strides."""
    role, kind = (Role.FLOAT, "fp64") if is_float else (Role.INT, "i64")
    number = TritonArgument("value", (1,), role, value, kind, specialise=False, align=False)
    return _call(kernship_fill, [_pointer("target", 0, *target[:2]), number], sizes, [target[2]])


def _pointer(name: str, slot: int, dtype: torch.dtype, offset: Expr) -> TritonArgument:
    return TritonArgument(
        name, (slot,), Role.POINTER, offset, f"*{internals.element_type(dtype)}", slot
    )


def _call(
    kernel: object, first: list[TritonArgument], sizes: Sizes, strides: Sequence[Sizes]
) -> TritonCall:
    """A launch of `kernel`, whose first two arguments are `first`.

    `sizes`, and each tensor's `strides`, run from the target's innermost dimension outwards.
    """
    arguments = [*first, TritonArgument("count", (2,), Role.INT, product(sizes), "i64")]
    structure: list[object] = [0, 1, 2]
    lists = [sizes or (ONE,), *(side or (ZERO,) for side in strides)]
    for position, (name, values) in enumerate(zip(("sizes", "to", "from"), lists, strict=False), 3):
        structure.append(tuple(range(len(arguments), len(arguments) + len(values))))
        for dim, value in enumerate(values):
            label, path = f"{name}.{dim}", (position, dim)
            if value.is_Integer:
                arguments.append(TritonArgument(label, path, Role.CONSTANT, Constexpr(int(value))))
            else:
                arguments.append(TritonArgument(label, path, Role.INT, value, "i64"))
    structure.append(len(arguments))
    arguments.append(
        TritonArgument("BLOCK", (len(structure) - 1,), Role.CONSTANT, Constexpr(_BLOCK))
    )
    grid = (floor_div(product(sizes) + _BLOCK - 1, sympy.Integer(_BLOCK)), ONE, ONE)
    return TritonCall(Constexpr(kernel), tuple(arguments), tuple(structure), grid)
