"""Sorting and top-k along the last dimension, as primitives. Both are stable.

Neither branches on a size. The typical length picks the tile, and the kernels take any length.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..primitives import launch, primitive, typical
from . import sort_kernels as kernels
from .common import CHECKED, blocks, known, layout, power_of_two, row_count

LARGEST_K = 1024  # above this, sorting the whole row is about as fast
_SORT_TILE = 512  # for one warp: exchanges between warps cost more than further merges do
_TOPK_TILE = 1024
_WARP_TILE = 256  # up to this many elements, one warp selects alone
_KEYS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _tile(length: Any, largest: int) -> int:
    """A tile that holds a typical row. It is not tiny if the row may be far longer."""
    tile = power_of_two(typical(length), 2, largest)
    return tile if known(length <= tile) else max(tile, _WARP_TILE)


def _shift(x: Tensor, places: Any) -> int:
    """How many bits of a packed pair hold the place. See bitonic_kernels.py."""
    if x.dtype.itemsize == 8:
        return 0
    return 16 if x.dtype.itemsize <= 2 and known(places < 2**16) else 30


def _threads(tile: int, warps: int) -> dict[str, int]:
    return {"num_warps": warps, "SPREAD": max(tile // (32 * warps), 1).bit_length() - 1}


def _checked(length: Any, k: Any = 0) -> dict[str, bool]:
    """Options that turn on the kernel's checks of the length, unless they cannot fail."""
    return {} if known(length < 2**30) and known(k <= length) else CHECKED


@primitive
def sort_rows(x: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """Each row in order, and where each of its values came from."""
    rows, length = row_count(x), x.shape[-1]
    values, indices = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)
    tile = _tile(length, _SORT_TILE)
    block, tiles = max(tile, 32), rows * blocks(length, tile)
    source = (*layout(x, -1), x.stride(-1))

    shift = _shift(x, length)

    def scratch() -> tuple[Tensor, Tensor | None]:
        majors = x.new_empty(x.shape, dtype=torch.int32 if shift == 16 else torch.int64)
        return majors, None if shift else x.new_empty(x.shape, dtype=torch.int32)

    widths = [w for bit in range(30) if (w := tile << bit) < 2**30 and not known(length <= w)]
    runs = scratch() if widths else (None, None)
    launch(
        kernels.kernship_sort_tiles,
        (blocks(tiles, block // tile),),
        *(x, values, indices, *runs, rows, length, *source),
        DESCENDING=descending,
        TILE=tile,
        BLOCK=block,
        SHIFT=_shift(x, tile),
        MERGE_SHIFT=shift,
        **_threads(block, 1),
        **_checked(length),
    )
    merged = scratch() if widths else (None, None)
    for width in widths:
        # A pass that this call's rows are too short for has an empty grid, and is skipped.
        needed = 1 if known(length > width) else torch.sym_min(torch.sym_max(length - width, 0), 1)
        launch(
            kernels.kernship_sort_merge,
            (tiles * needed,),
            *(x, values, indices, *runs, *merged, length, width, *source),
            DESCENDING=descending,
            TILE=tile,
            SHIFT=shift,
            num_warps=1,
        )
        runs, merged = merged, runs
    return values, indices


@primitive
def topk_rows(x: Tensor, k: int, run: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `k` of what `sort_rows` gives. `run` is a power of two that is at least `k`."""
    return _first(x, k, run, descending)


def _first(x: Tensor, k: Any, run: int, descending: bool) -> tuple[Tensor, Tensor]:
    """Long rows are cut into groups first: the best k elements lie in the best k groups."""
    rows, length = row_count(x), x.shape[-1]
    source = (*layout(x, -1), x.stride(-1))
    chosen, group, count = None, 1, length
    if typical(length) > max(4 * _TOPK_TILE, 8 * run):
        group = power_of_two(math.isqrt(typical(length) // run), 4, 128)
        groups, per_program = blocks(length, group), 2048 // group
        leaders = x.new_empty((*x.shape[:-1], groups), dtype=_KEYS[x.dtype.itemsize])
        launch(
            kernels.kernship_group_leaders,
            (rows * blocks(groups, per_program),),
            *(x, leaders, length, *source),
            DESCENDING=descending,
            GROUPS=per_program,
            GROUP=group,
        )
        kept = k if known(k <= groups) else torch.sym_min(k, groups)
        chosen, count = _first(leaders, kept, run, False)[1], kept * group

    shape = (*x.shape[:-1], k)
    values, indices = x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    tile = max(_tile(count, _TOPK_TILE), run)
    launch(
        kernels.kernship_topk,
        (rows,),
        *(x, chosen, values, indices, k, length, count, *source),
        DESCENDING=descending,
        RUN=run,
        TILE=tile,
        ONE_TILE=known(count <= tile),
        GROUP=group,
        SHIFT=_shift(x, length),
        **_threads(tile, 1 if tile <= _WARP_TILE else 4),
        **_checked(length, k),
    )
    return values, indices
