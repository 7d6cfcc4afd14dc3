"""Chooses how the attention kernel divides its work.

The choices were timed on an H100, except those for brief calls. A GPU with less shared memory gets
them cut down to fit.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...support.archs import ARCHS


class AttentionForm(NamedTuple):
    """What the choice of tiles depends on."""

    few_rows: bool
    brief: bool  # all programs run at once and have few keys, so that only latency counts
    width: int  # the larger head size, after padding
    chunked: bool  # the head is read in pieces
    itemsize: int
    causal: bool
    masked: bool
    mask_itemsize: int  # bytes of mask per score; 0 if one row of it serves a whole tile


class AttentionTiles(NamedTuple):
    """The sizes of a program's tiles, and how it is compiled."""

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a limit per thread, so that more programs run at once
    occupancy: int = 1  # programs per multiprocessor, up to which the keys are split
    split_keys: int = 512  # the fewest keys that are worth a split of their own
    one_loop: bool = False  # all tiles of keys are treated as edges, so one pipeline loads them all


def choose(form: AttentionForm, arch: int) -> AttentionTiles:
    """The fastest tiles that fit in shared memory."""
    tiles = _fastest(form)
    if arch != 90:
        tiles = tiles._replace(keys=min(tiles.keys, 64), registers=None)
    if 100 <= arch < 120 and form.itemsize == 4:
        # From 64 rows on, each partial product of float32 would need its own tensor memory.
        tiles = tiles._replace(rows=min(tiles.rows, 32), warps=4)
    *larger, smallest = _shrinking(tiles)
    room = ARCHS[arch].shared_bytes
    return next((tiles for tiles in larger if _shared_bytes(tiles, form, arch) <= room), smallest)


def _fastest(form: AttentionForm) -> AttentionTiles:
    if form.brief and form.itemsize == 2 and form.width <= 64 and not form.chunked:
        if form.few_rows:
            return AttentionTiles(16, 128, 4, 3, occupancy=2, split_keys=128, one_loop=True)
        keys, stages = (64, 4) if form.mask_itemsize else (128, 3)  # a wider mask would spill
        return AttentionTiles(64, keys, 4, stages, one_loop=True)
    if form.few_rows:
        return AttentionTiles(16, 256 // form.itemsize, 4, 2, occupancy=2, split_keys=128)
    if form.itemsize == 4:
        return AttentionTiles(128, 64, 8, 2) if form.width <= 64 else AttentionTiles(64, 32, 4, 2)
    if form.chunked:
        return AttentionTiles(64, 128, 4, 3)
    if form.width > 128:
        return AttentionTiles(128, 32, 8, 3)
    if form.width > 64:
        return AttentionTiles(128, 64 if form.masked else 128, 8, 3)
    if form.masked or form.causal:
        return AttentionTiles(64, 64, 4, 3, registers=168)
    return AttentionTiles(64, 32, 4, 3, registers=128)


def _shrinking(tiles: AttentionTiles) -> Iterator[AttentionTiles]:
    """`tiles`, and then ever smaller ones."""
    yield tiles
    for limits in (
        {"keys": 64},
        {"stages": 2},
        {"keys": 32},
        {"rows": 64, "warps": 4},
        {"keys": 16},
        {"rows": 32},
        {"rows": 16},
        {"stages": 1},
    ):
        smaller: dict[str, Any] = {n: min(getattr(tiles, n), most) for n, most in limits.items()}
        tiles = tiles._replace(**smaller)
        yield tiles


def _shared_bytes(tiles: AttentionTiles, form: AttentionForm, arch: int) -> int:
    """An upper estimate of what Triton allocates."""
    queries, keys = (count * form.width * form.itemsize for count in (tiles.rows, tiles.keys))
    stage = 2 * keys + tiles.rows * tiles.keys * form.mask_itemsize
    if not 90 <= arch < 120 or tiles.rows < 64:
        # A float32 query is held as three bfloat16 parts.
        held = queries * 3 // 2 if form.itemsize == 4 else queries
        return held + max(tiles.stages - 1, 1) * stage + 16384
    # These tensor cores read shared memory, which so holds every stage, and also the parts into
    # which float32 operands are split.
    parts = queries + 2 * keys if form.itemsize == 4 else 0
    return queries + tiles.stages * stage + parts + 2048
