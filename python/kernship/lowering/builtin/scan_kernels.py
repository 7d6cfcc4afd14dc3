# mypy: allow-untyped-defs, allow-incomplete-defs
"""A scan in two launches, in which no program waits for another.

Each row is cut into chunks. The first launch reduces each chunk. The second scans each chunk,
starting from the reduction of the chunks before it. Every state is a value and an index, though
only "max" and "min" use the index.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .common import unspecialised
from .common_kernels import offset_of


@triton.jit
def _product(a, b):
    return a * b


@triton.jit
def _log_add_exp(a, b):
    low = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    high = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    both_infinite = (low == high) & (tl.abs(low) == float("inf"))
    return tl.where(both_infinite, a, high + libdevice.log1p(libdevice.exp(low - high)))


@triton.jit
def _winner(a, a_index, b, b_index, b_better):
    """NaN beats a number, the later of two equals wins, and index -1 stands for no element."""
    tie = (a == b) | ((a != a) & (b != b))
    take = tl.where(tie, b_index > a_index, b_better | (b != b))
    take = (take & (b_index >= 0)) | (a_index < 0)
    return tl.where(take, b, a), tl.where(take, b_index, a_index)


@triton.jit
def _larger(a, a_index, b, b_index):
    return _winner(a, a_index, b, b_index, b > a)


@triton.jit
def _smaller(a, a_index, b, b_index):
    return _winner(a, a_index, b, b_index, b < a)


@triton.jit
def _combine(a, a_index, b, b_index, KIND: tl.constexpr):
    if KIND == "sum":
        b = a + b
    elif KIND == "prod":
        b = a * b
    elif KIND == "logsumexp":
        b = _log_add_exp(a, b)
    elif KIND == "max":
        b, b_index = _larger(a, a_index, b, b_index)
    else:
        b, b_index = _smaller(a, a_index, b, b_index)
    return b, b_index


@triton.jit
def _scan(value, index, KIND: tl.constexpr):
    if KIND == "sum":
        value = tl.cumsum(value, 0)
    elif KIND == "prod":
        value = tl.cumprod(value, 0)
    elif KIND == "logsumexp":
        value = tl.associative_scan(value, 0, _log_add_exp)
    elif KIND == "max":
        value, index = tl.associative_scan((value, index), 0, _larger)
    else:
        value, index = tl.associative_scan((value, index), 0, _smaller)
    return value, index


@triton.jit
def _reduce(value, index, KIND: tl.constexpr):
    at = tl.full([], -1, tl.int64)
    if KIND == "sum":
        total = tl.sum(value, 0)
    elif KIND == "prod":
        total = tl.reduce(value, 0, _product)
    elif KIND == "logsumexp":
        total = tl.reduce(value, 0, _log_add_exp)
    elif KIND == "max":
        total, at = tl.reduce((value, index), 0, _larger)
    else:
        total, at = tl.reduce((value, index), 0, _smaller)
    return total, at


@triton.jit
def _neutral(SHAPE: tl.constexpr, STATE: tl.constexpr, KIND: tl.constexpr):
    if KIND == "logsumexp":
        value = tl.full(SHAPE, float("-inf"), STATE)
    else:
        value = tl.full(SHAPE, 1 if KIND == "prod" else 0, STATE)
    return value, tl.full(SHAPE, -1, tl.int64)


@triton.jit
def _load(source, step, place, end, STATE: tl.constexpr, KIND: tl.constexpr):
    value, index = _neutral(place.shape, STATE, KIND)
    loaded = tl.load(source + place * step, place < end).to(STATE)
    return tl.where(place < end, loaded, value), tl.where(place < end, place, index)


@unspecialised
def kernship_scan_totals(
    x,
    totals,
    total_indices,
    length: tl.int64,
    chunk: tl.int64,
    sizes,
    strides,
    step: tl.int64,
    KIND: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    STATE: tl.constexpr = totals.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    source = x + offset_of(program // CHUNKS, sizes, strides)
    first = program % CHUNKS * chunk
    end = tl.minimum(first + chunk, length)
    total, at = _neutral([], STATE, KIND)
    for start in range(first, end, BLOCK):
        value, index = _load(source, step, start + tl.arange(0, BLOCK), end, STATE, KIND)
        part, part_at = _reduce(value, index, KIND)
        total, at = _combine(total, at, part, part_at, KIND)
    tl.store(totals + program, total)
    tl.store(total_indices + program, at)


@unspecialised
def kernship_scan_chunks(
    x,
    totals,
    total_indices,
    out,
    out_indices,
    length: tl.int64,
    chunk: tl.int64,
    sizes,
    strides,
    step: tl.int64,
    KIND: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    STATE: tl.constexpr = totals.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    row, number = program // CHUNKS, program % CHUNKS
    earlier = tl.arange(0, CHUNKS).to(tl.int64)
    parts, _ = _load(totals + row * CHUNKS, 1, earlier, number, STATE, KIND)
    parts_at = tl.load(total_indices + row * CHUNKS + earlier, earlier < number, -1)
    total, at = _reduce(parts, parts_at, KIND)

    source = x + offset_of(row, sizes, strides)
    end = tl.minimum((number + 1) * chunk, length)
    for start in range(number * chunk, end, BLOCK):
        place = start + tl.arange(0, BLOCK)
        value, index = _load(source, step, place, end, STATE, KIND)
        part, part_at = _reduce(value, index, KIND)
        value, index = _scan(value, index, KIND)
        value, index = _combine(total, at, value, index, KIND)
        tl.store(out + row * length + place, value, place < end)
        if out_indices is not None:
            tl.store(out_indices + row * length + place, index, place < end)
        total, at = _combine(total, at, part, part_at, KIND)
