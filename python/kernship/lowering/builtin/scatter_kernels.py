# mypy: allow-untyped-defs, allow-incomplete-defs
"""Kernels that combine values at, or from, positions that a tensor holds."""

import triton
import triton.language as tl

from .bitonic_kernels import key_type
from .common import unspecialised
from .common_kernels import block_indices, offset_of, widened


@triton.jit
def _multiply_atomically(target, value, pending):
    BITS: tl.constexpr = key_type(value.dtype)
    cell = target.to(tl.pointer_type(BITS), bitcast=True)
    seen = tl.load(cell)
    while tl.max(pending.to(tl.int32)) > 0:
        product = (seen.to(value.dtype, bitcast=True) * value).to(BITS, bitcast=True)
        # The swap takes no mask, so a lane that is done swaps a value for itself.
        found = tl.atomic_cas(cell, seen, tl.where(pending, product, seen), sem="relaxed")
        pending &= found != seen
        seen = found


@unspecialised
def kernship_combine_at(
    out,
    positions,
    values,
    room: tl.int64,
    count: tl.int64,
    sizes,
    position_strides,
    value_strides,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = block_indices(BLOCK)
    live = index < count
    position = tl.load(positions + offset_of(index, sizes, position_strides), live, 0)
    value = tl.load(values + offset_of(index, sizes, value_strides), live)
    inside = (position >= 0) & (position < room)
    tl.device_assert(inside | ~live, "index out of range")
    live &= inside
    target = out + tl.where(live, position, 0)
    if KIND == "set":
        tl.store(target, value, live)
    elif KIND == "sum":
        tl.atomic_add(target, value, live, sem="relaxed")
    elif KIND == "amax":
        tl.atomic_max(target, value, live, sem="relaxed")
    elif KIND == "amin":
        tl.atomic_min(target, value, live, sem="relaxed")
    elif room > 0:
        _multiply_atomically(target, value, live)


@unspecialised
def kernship_embedding_bag(
    table,
    indices,
    offsets,
    weights,
    out,
    sizes,
    winners,
    bags: tl.int64,
    count: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    padding: tl.int64,
    strides,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Reduce one bag's rows, over one block of columns."""
    row_stride, column_stride, index_stride, offset_stride, weight_stride = strides
    bag = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    begin = tl.load(offsets + bag * offset_stride).to(tl.int64)
    end = tl.load(offsets + (bag + 1) * offset_stride, bag + 1 < bags, 0).to(tl.int64)
    end = tl.where(bag + 1 < bags, end, count)
    ordered = (begin >= 0) & (begin <= end) & (end <= count) & ((bag > 0) | (begin == 0))
    tl.device_assert(ordered, "embedding_bag: offsets must rise from 0 and stay within the input")

    state = widened(tl.zeros([BLOCK], table.dtype.element_ty))
    winner, size = tl.full([BLOCK], -1, tl.int64), tl.zeros([], tl.int64)
    for at in range(tl.maximum(begin, 0), tl.minimum(end, count)):
        row = tl.load(indices + at * index_stride).to(tl.int64)
        inside = (row >= 0) & (row < rows)
        tl.device_assert(inside, "embedding_bag: index out of range")
        if inside & (row != padding):
            source = table + row * row_stride + column * column_stride
            value = widened(tl.load(source, column < columns))
            if MODE == "max":
                better = (value > state) | (winner < 0)
                state, winner = tl.where(better, value, state), tl.where(better, row, winner)
            elif weights is None:
                state += value
            else:
                state += value * widened(tl.load(weights + at * weight_stride))
            size += 1

    if MODE == "mean":
        state /= tl.maximum(size, 1)
    if MODE == "max":
        tl.store(winners + bag * columns + column, winner, column < columns)
    tl.store(out + bag * columns + column, state, column < columns)
    tl.store(sizes + bag, size, tl.program_id(1) == 0)


@unspecialised
def kernship_search(
    sequences,
    values,
    out,
    count: tl.int64,
    length: tl.int64,
    step: tl.int64,
    sizes,
    sequence_strides,
    value_strides,
    RIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A binary search for each value. As in PyTorch, a comparison with NaN sends it right."""
    index = block_indices(BLOCK)
    value = widened(tl.load(values + offset_of(index, sizes, value_strides), index < count))
    sequence = sequences + offset_of(index, sizes, sequence_strides)
    low, high = index * 0, tl.where(index < count, length, 0)
    longest = length
    while longest > 0:
        middle, searching = (low + high) >> 1, low < high
        probe = widened(tl.load(sequence + middle * step, searching))
        left = probe > value if RIGHT else probe >= value
        low = tl.where(searching & ~left, middle + 1, low)
        high = tl.where(searching & left, middle, high)
        longest >>= 1
    tl.store(out + index, low, index < count)
