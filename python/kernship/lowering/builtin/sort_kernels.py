# mypy: allow-untyped-defs, allow-incomplete-defs
"""A merge sort and a top-k along rows. bitonic_kernels.py explains keys, places and slots."""

import triton
import triton.language as tl

from . import bitonic_kernels as bitonic
from .common import unspecialised
from .common_kernels import offset_of


@triton.jit
def _store_result(values, indices, at, key, place, row, step, mask, DESCENDING: tl.constexpr):
    tl.store(values + at, bitonic.value_of(key, row + place * step, mask, DESCENDING), mask)
    tl.store(indices + at, place, mask)


@triton.jit
def _store_pairs(majors, minors, at, major, minor, mask):
    tl.store(majors + at, major, mask)
    if minors is not None:
        tl.store(minors + at, minor, mask)


@triton.jit
def _load_pairs(majors, minors, first, number, count, SHIFT: tl.constexpr):
    major = tl.load(majors + first + number, number < count, bitonic.last_major(SHIFT))
    minor = number
    if minors is not None:
        minor = tl.load(minors + first + number, number < count, bitonic.largest(32))
    return major, minor


@unspecialised
def kernship_sort_tiles(
    x,
    values,
    indices,
    majors,
    minors,
    rows: tl.int64,
    length: tl.int64,
    sizes,
    strides,
    step: tl.int64,
    DESCENDING: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPREAD: tl.constexpr,
    SHIFT: tl.constexpr,
    MERGE_SHIFT: tl.constexpr,
):
    """Sort each tile of each row. A program takes several tiles only if SPREAD is 0.

    A row of one tile is then done. Longer rows go to `majors` and `minors`, to be merged.
    """
    tl.device_assert(length < 2**30, "sort takes rows of less than 2**30 elements")
    element = tl.arange(0, BLOCK)
    tile = tl.program_id(0).to(tl.int64) * (BLOCK // TILE)
    if BLOCK > TILE:
        tile += element // TILE
    tiles = tl.cdiv(length, TILE)
    row, start = tile // tiles, tile % tiles * TILE
    within = element % TILE
    valid = (row < rows) & (start + within < length)
    source = x + offset_of(row, sizes, strides)
    key = bitonic.key_of(tl.load(source + (start + within) * step, valid), DESCENDING)

    major, minor = bitonic.pack(key, within, valid, SHIFT)
    slot = bitonic.slots(BLOCK, SPREAD)
    major, minor = bitonic.sort_runs(major, minor, slot, False, bitonic.log2(TILE), SPREAD, SHIFT)
    major, minor = bitonic.in_slot_order(major, SPREAD), bitonic.in_slot_order(minor, SPREAD)
    key, place = bitonic.unpack(major, minor, key.dtype, SHIFT)

    at = row * length + start + within
    if majors is None or tiles == 1:
        _store_result(values, indices, at, key, place, source, step, valid, DESCENDING)
    else:
        whole, whole_minor = bitonic.pack(key, start + place, valid, MERGE_SHIFT)
        _store_pairs(majors, minors, at, whole, whole_minor, valid)


@triton.jit
def _taken_from_left(left, left_length, right, right_length, count):
    """How many of the first `count` merged keys come from the left run, which wins ties."""
    PROBES: tl.constexpr = 32
    low, high = tl.maximum(count - right_length, 0), tl.minimum(count, left_length)
    while low < high:
        gap = tl.cdiv(high - low, PROBES)
        probe = low + tl.arange(0, PROBES) * gap
        inside = probe < high
        taken = tl.load(left + probe, inside) <= tl.load(right + (count - 1 - probe), inside)
        passed = tl.sum((inside & taken).to(tl.int32))
        high = tl.minimum(high, low + passed * gap)
        low = tl.maximum(low, low + (passed - 1) * gap + 1)
    return low


@unspecialised
def kernship_sort_merge(
    x,
    values,
    indices,
    majors,
    minors,
    next_majors,
    next_minors,
    length: tl.int64,
    width: tl.int64,
    sizes,
    strides,
    step: tl.int64,
    DESCENDING: tl.constexpr,
    TILE: tl.constexpr,
    SHIFT: tl.constexpr,
):
    """Merge pairs of sorted runs of `width`. Each program makes one tile of the outcome.

    The pass that covers a whole row writes the results.
    """
    tiles = tl.cdiv(length, TILE)
    row, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE
    first = start & -(2 * width)
    left_length = tl.minimum(width, length - first).to(tl.int32)
    right_length = tl.minimum(width, length - first - left_length).to(tl.int32)
    left = row * length + first
    right = left + left_length
    before = (start - first).to(tl.int32)
    taken = _taken_from_left(majors + left, left_length, majors + right, right_length, before)
    left, left_length = left + taken, left_length - taken
    right, right_length = right + (before - taken), right_length - (before - taken)

    # The smaller of a rising and a falling tile, slot by slot, are the smallest of both.
    slot = tl.arange(0, TILE)
    major, minor = _load_pairs(majors, minors, left, slot, left_length, SHIFT)
    other, other_minor = _load_pairs(majors, minors, right, TILE - 1 - slot, right_length, SHIFT)
    major, minor = bitonic.choose(major, minor, other, other_minor, False, SHIFT)
    major, minor = bitonic.merge_runs(major, minor, slot, False, bitonic.log2(TILE), 0, SHIFT)

    at, valid = row * length + start + slot, slot < (length - start).to(tl.int32)
    if 2 * width >= length:
        source = x + offset_of(row, sizes, strides)
        key, place = bitonic.unpack(major, minor, bitonic.key_type(x.dtype.element_ty), SHIFT)
        _store_result(values, indices, at, key, place, source, step, valid, DESCENDING)
    else:
        _store_pairs(next_majors, next_minors, at, major, minor, valid)


@unspecialised
def kernship_group_leaders(
    x,
    leaders,
    length: tl.int64,
    sizes,
    strides,
    step: tl.int64,
    DESCENDING: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
):
    """The smallest key in each GROUP neighbouring elements."""
    groups = tl.cdiv(length, GROUP)
    tiles = tl.cdiv(groups, GROUPS)
    row = tl.program_id(0) // tiles
    group = tl.program_id(0) % tiles * GROUPS + tl.arange(0, GROUPS)
    place = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    source = x + offset_of(row, sizes, strides)
    key = bitonic.key_of(tl.load(source + place * step, place < length), DESCENDING)
    leader = tl.min(tl.where(place < length, key, bitonic.last_key(key)), 1)
    tl.store(leaders + row * groups + group, leader, group < groups)


@triton.jit
def _candidates(
    source,
    step,
    length,
    groups,
    count,
    number,
    DESCENDING: tl.constexpr,
    GROUP: tl.constexpr,
    SHIFT: tl.constexpr,
):
    valid = number < count
    place = number.to(tl.int64)
    if groups is not None:
        place = tl.load(groups + number // GROUP, valid, 0) * GROUP + number % GROUP
        valid &= place < length
    key = bitonic.key_of(tl.load(source + place * step, valid), DESCENDING)
    return bitonic.pack(key, place, valid, SHIFT)


@unspecialised
def kernship_topk(
    x,
    groups,
    values,
    indices,
    k: tl.int64,
    length: tl.int64,
    count: tl.int64,
    sizes,
    strides,
    step: tl.int64,
    DESCENDING: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
    ONE_TILE: tl.constexpr,
    GROUP: tl.constexpr,
    SPREAD: tl.constexpr,
    SHIFT: tl.constexpr,
):
    """The first `k` of a row in sorted order, where k <= RUN <= TILE.

    There are `count` candidates: the whole row, or the members of the row's `groups`.
    """
    tl.device_assert(length < 2**30, "topk takes rows of less than 2**30 elements")
    tl.device_assert(k <= length, "k is larger than the row")
    BITS: tl.constexpr = bitonic.log2(RUN)
    row = tl.program_id(0).to(tl.int64)
    source = x + offset_of(row, sizes, strides)
    chosen = groups if groups is None else groups + row * (count // GROUP)
    element, slot = tl.arange(0, TILE), bitonic.slots(TILE, SPREAD)
    falling = slot & RUN != 0

    major, minor = _candidates(
        source, step, length, chosen, count, element, DESCENDING, GROUP, SHIFT
    )
    major, minor = bitonic.sort_runs(major, minor, slot, falling, BITS, SPREAD, SHIFT)
    if not ONE_TILE:
        # Each run keeps the best of itself and a new run that is sorted the other way.
        for start in range(TILE, count, TILE):
            new, new_minor = _candidates(
                source, step, length, chosen, count, start + element, DESCENDING, GROUP, SHIFT
            )
            new, new_minor = bitonic.sort_runs(new, new_minor, slot, ~falling, BITS, SPREAD, SHIFT)
            major, minor = bitonic.choose(major, minor, new, new_minor, False, SHIFT)
            major, minor = bitonic.merge_runs(major, minor, slot, falling, BITS, SPREAD, SHIFT)
    # Then the runs meet each other in the same way, until all hold the best.
    for bit in tl.static_range(BITS, bitonic.log2(TILE)):
        major, minor = bitonic.exchange(major, minor, False, bit, SPREAD, SHIFT)
        falling = slot & (2 << bit) != 0
        major, minor = bitonic.merge_runs(major, minor, slot, falling, BITS, SPREAD, SHIFT)

    key, place = bitonic.unpack(major, minor, bitonic.key_type(x.dtype.element_ty), SHIFT)
    wanted = slot < tl.minimum(k, length)
    _store_result(values, indices, row * k + slot, key, place, source, step, wanted, DESCENDING)
