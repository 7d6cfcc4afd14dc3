# mypy: allow-untyped-defs, allow-incomplete-defs
"""Pooling over boxes. A program takes one box, and BLOCK of the (channel, row, column) results.

Coordinates are rounded to the tensor's dtype after each step, as torchvision rounds them.
"""

import triton
import triton.language as tl

from .common import unspecialised
from .common_kernels import widened


@triton.jit
def _held(value, tensor):
    """`value` after a stay in the dtype of `tensor`."""
    return widened(value.to(tensor.dtype.element_ty))


@triton.jit
def _quotient(value, count, tensor):
    divisor = _held(tl.full([], 0, tl.int64) + count, tensor)
    exact = value / divisor if value.dtype == tl.float64 else tl.div_rn(value, divisor)
    return _held(exact, tensor)


@triton.jit
def _integer(value):
    """CUDA's conversion to an int, which saturates and gives 0 for NaN."""
    bounded = tl.minimum(tl.maximum(value.to(tl.float64), -(2.0**31)), 2.0**31)
    return tl.where(value == value, bounded, 0).to(tl.int64)


@triton.jit
def _work(x, boxes, sizes, strides, box_strides, bins, BLOCK: tl.constexpr):
    """This program's box, and each result's plane of `x`, bin, place in the output and mask."""
    per_box = tl.full([], 1, tl.int64) * sizes[1] * bins[0] * bins[1]
    programs = (per_box + BLOCK - 1) // BLOCK
    number = tl.program_id(0) // programs
    index = tl.program_id(0) % programs * BLOCK + tl.arange(0, BLOCK)
    box = boxes + number * box_strides[0]
    image = _integer(widened(tl.load(box)))
    inside = (image >= 0) & (image < sizes[0])
    tl.device_assert(inside, "the batch index of a box is out of range")
    plane = x + image * strides[0] + index // bins[1] // bins[0] * strides[1]
    row, column = index // bins[1] % bins[0], index % bins[1]
    return box, plane, row, column, number * per_box + index, (index < per_box) & inside


@triton.jit
def _edges(box, box_strides, AXIS: tl.constexpr, SCALE: tl.constexpr):
    """Where a box starts and ends in the input. A box is (image, left, top, right, bottom)."""
    scale = _held(tl.full([], SCALE, tl.float64), box)
    step = tl.full([], 0, tl.int64) + box_strides[1]
    start, end = tl.load(box + (2 - AXIS) * step), tl.load(box + (4 - AXIS) * step)
    return _held(widened(start) * scale, box), _held(widened(end) * scale, box)


@triton.jit
def _sampling(x, start, end, position, bins, SAMPLES: tl.constexpr, ALIGNED: tl.constexpr):
    """Along an axis: where each result's bin starts, its length, and how often it is sampled."""
    if ALIGNED:
        start, end = _held(start - 0.5, x), _held(end - 0.5, x)
    length = _held(end - start, x)
    if not ALIGNED:
        length = tl.where(length > 1, length, 1)
    length = _quotient(length, bins, x)
    count = tl.full([], SAMPLES, tl.int64) if SAMPLES > 0 else _integer(tl.ceil(length))
    return _held(start + _held(_held(position, x) * length, x), x), length, count


@triton.jit
def _neighbours(x, first, length, count, number, size):
    """The two coordinates around a sample, the second one's weight, and whether it is outside."""
    middle = _held((tl.full([], 0, tl.int64) + number).to(tl.float32) + 0.5, x)
    at = _held(first + _quotient(_held(middle * length, x), count, x), x)
    outside = (at < -1) | (at > size)
    at = tl.where(at <= 0, 0, at)
    low = tl.minimum(_integer(at), size - 1)
    is_last = low == size - 1
    return low, tl.where(is_last, low, low + 1), tl.where(is_last, 0, at - low), outside


@unspecialised
def kernship_roi_align(
    x,
    boxes,
    out,
    sizes,
    strides,
    box_strides,
    bins,
    SCALE: tl.constexpr,
    SAMPLES: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The mean of bilinear samples in each bin."""
    box, plane, row, column, place, live = _work(x, boxes, sizes, strides, box_strides, bins, BLOCK)
    top, bottom = _edges(box, box_strides, 0, SCALE)
    left, right = _edges(box, box_strides, 1, SCALE)
    top, height, rows = _sampling(x, top, bottom, row, bins[0], SAMPLES, ALIGNED)
    left, width, columns = _sampling(x, left, right, column, bins[1], SAMPLES, ALIGNED)
    total = tl.zeros([BLOCK], top.dtype)
    for i in range(rows):
        above, below, down, off_rows = _neighbours(x, top, height, rows, i, sizes[2])
        upper, lower = plane + above * strides[2], plane + below * strides[2]
        for j in range(columns):
            before, after, across, off_columns = _neighbours(x, left, width, columns, j, sizes[3])
            read = live & ~off_rows & ~off_columns
            value = (1 - down) * (1 - across) * widened(tl.load(upper + before * strides[3], read))
            value += (1 - down) * across * widened(tl.load(upper + after * strides[3], read))
            value += down * (1 - across) * widened(tl.load(lower + before * strides[3], read))
            value += down * across * widened(tl.load(lower + after * strides[3], read))
            total += tl.where(read, value, 0)
    tl.store(out + place, total / tl.maximum(rows * columns, 1).to(total.dtype), live)


@triton.jit
def _nearest(value):
    """The nearest integer. A tie goes away from zero."""
    whole = tl.floor(tl.abs(value))
    whole = tl.where(tl.abs(value) - whole >= 0.5, whole + 1, whole)
    return _integer(tl.where(value < 0, -whole, whole))


@triton.jit
def _bin(x, start, end, position, bins, size):
    """Along an axis: where each result's bin starts in the input, and how long it is."""
    origin = _nearest(start)
    length = _quotient(_held(tl.maximum(_nearest(end) - origin + 1, 1), x), bins, x)
    first = origin + _integer(tl.floor(_held(_held(position, x) * length, x)))
    last = origin + _integer(tl.ceil(_held(_held(position + 1, x) * length, x)))
    first = tl.minimum(tl.maximum(first, 0), size)
    return first, tl.minimum(tl.maximum(last, 0), size) - first


@unspecialised
def kernship_roi_pool(
    x,
    boxes,
    out,
    winners,
    sizes,
    strides,
    box_strides,
    bins,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The maximum of each bin and its position. NaN is passed over, and an empty bin gives 0."""
    box, plane, row, column, place, live = _work(x, boxes, sizes, strides, box_strides, bins, BLOCK)
    top, bottom = _edges(box, box_strides, 0, SCALE)
    left, right = _edges(box, box_strides, 1, SCALE)
    top, rows = _bin(x, top, bottom, row, bins[0], sizes[2])
    left, columns = _bin(x, left, right, column, bins[1], sizes[3])
    lowest = _held(tl.full([BLOCK], -3.4028234663852886e38, tl.float32), x)
    best = tl.where((rows > 0) & (columns > 0), lowest, 0)
    winner = tl.full([BLOCK], -1, tl.int64)
    for i in range(tl.max(rows)):
        for j in range(tl.max(columns)):
            read = live & (i < rows) & (j < columns)
            value = widened(tl.load(plane + (top + i) * strides[2] + (left + j) * strides[3], read))
            better = read & (value > best)
            best = tl.where(better, value, best)
            winner = tl.where(better, (top + i) * sizes[3] + left + j, winner)
    tl.store(out + place, best, live)
    tl.store(winners + place, winner, live)
