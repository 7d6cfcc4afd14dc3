# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device functions that several families of kernels use."""

import triton
import triton.language as tl

from .common import unspecialised


@triton.jit
def block_indices(BLOCK: tl.constexpr):
    """The elements that this program handles, when each program takes BLOCK of them."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def offset_of(index, sizes, strides):
    """Where the element with this row-major index lies in a strided tensor."""
    offset = index * 0
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offset += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return offset + index * strides[0]


@triton.jit
def widened(value):
    """Narrow floats as float32, and anything else unchanged."""
    if value.dtype.is_floating() and value.dtype.primitive_bitwidth < 32:
        value = value.to(tl.float32)
    return value


@triton.constexpr_function
def sum_type(dtype):
    """The type in which products of `dtype` are added up."""
    if dtype.is_floating():
        return tl.float64 if dtype == tl.float64 else tl.float32
    return tl.int64 if dtype.primitive_bitwidth == 64 else tl.int32


@unspecialised
def kernship_dense_copy(x, out, count: tl.int64, sizes, strides, BLOCK: tl.constexpr):
    index = block_indices(BLOCK)
    value = tl.load(x + offset_of(index, sizes, strides), index < count)
    tl.store(out + index, value, index < count)
