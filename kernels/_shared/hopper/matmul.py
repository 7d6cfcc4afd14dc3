"""Launches a kernel that is written on matmul.cuh."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

import kernship as ks

from ..launching import ceil_div, require, require_tensor
from . import HALVES, for_tma

MAX_SIZE = 2**30
_SLAB = (16, 64)


class Tiling(NamedTuple):
    groups: int  # warpgroups, of 64 rows each
    columns: int
    stages: int
    slabs: int  # for each warp's results
    cluster: int = 1

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def shared_bytes(self) -> int:
        stage = 128 * (self.rows + self.columns) + 16
        return self.stages * stage + 4 * self.groups * self.slabs * 2 * math.prod(_SLAB)

    def type_name(self, gated: bool = False) -> str:
        return f"kernship::Tiling<{', '.join(map(str, (*self, int(gated))))}>"

    def across(self, width: Any, gated: bool) -> Any:
        return ceil_div(width, self.columns // (1 + gated))

    def tiles(self, rows: Any, width: Any, gated: bool) -> Any:
        """With those past the last row that fill a cluster."""
        return ceil_div(rows, self.rows * self.cluster) * self.cluster * self.across(width, gated)


PAIRED = Tiling(2, 256, 4, 2, 2)
WIDE = Tiling(2, 256, 4, 2)
BROAD = Tiling(2, 192, 4, 2)
SQUARE = Tiling(2, 128, 6, 2)
LOW = Tiling(1, 128, 8, 2)
SMALL = Tiling(1, 64, 12, 2)
# Relative times of a wave, by the tile's rows and columns, as measured in bfloat16.
_WAVE_TIMES = {(128, 256): 135, (128, 192): 104, (128, 128): 72, (64, 128): 41, (64, 64): 27}


def by_speed(
    tilings: Sequence[Tiling], rows: Any, width: Any, gated: bool = False
) -> Iterator[tuple[Tiling, list[Any]]]:
    """Each, with the conditions under which no later one is faster."""
    times = [
        _WAVE_TIMES[tiling.rows, tiling.columns]
        * ceil_div(tiling.tiles(rows, width, gated), ks.multiprocessors())
        for tiling in tilings
    ]
    for index, tiling in enumerate(tilings):
        yield tiling, [times[index] <= later for later in times[index + 1 :]]


def left_operand(name: str, x: torch.Tensor, dtypes: Any = HALVES) -> torch.Tensor:
    """`x` as a matrix that TMA can read."""
    require_tensor(name, x, dtypes)
    require(x.dim() > 0, f"{name} must have at least one dimension")
    rows, depth = math.prod(x.shape[:-1]), x.shape[-1]
    require(rows <= MAX_SIZE, f"{name} may have at most 2^30 rows")
    require(1 <= depth <= MAX_SIZE, f"the last dimension of {name} must be from 1 to 2^30")
    return for_tma(x.reshape(rows, depth))


def right_operand(
    name: str, weight: torch.Tensor, dtype: torch.dtype, depth: Any, rank: int = 2
) -> torch.Tensor:
    require_tensor(name, weight, dtype)
    require(weight.dim() == rank, f"{name} must have {rank} dimensions, got {weight.dim()}")
    require_tensor(name, weight, dtype, [*weight.shape[:-1], depth])
    require(weight.shape[-2] <= MAX_SIZE, f"{name} may have at most 2^30 rows")
    return for_tma(weight)


def result_width(name: str, weight: torch.Tensor, gated: bool) -> Any:
    if gated:
        require(weight.shape[-2] % 2 == 0, f"{name} must have as many rows of values as of gates")
    return weight.shape[-2] // (1 + gated)


def operand_map(x: torch.Tensor, rows: int) -> Any:
    """For boxes of `rows` by 128 bytes."""
    box = (*[1] * (x.dim() - 2), rows, 128 // x.element_size())
    return ks.tensor_map(x, box, swizzle=128, l2_promotion=256, read_only=True)


def result_map(result: torch.Tensor, stand_in: Any) -> Any:
    """TMA stores only rows that are multiples of 16 bytes."""
    rows, width = math.prod(result.shape[:-1]), result.shape[-1]
    if width % 8 != 0:
        return stand_in
    return ks.tensor_map(result.view(rows, width), _SLAB, swizzle=128)


def persistent_case(
    kernel: Any,
    tiling: Tiling,
    dtype: torch.dtype,
    arguments: Sequence[Any],
    tiles: Any,
    *,
    gated: bool = False,
    more_bytes: int = 0,
    assume: Any = (),
) -> Any:
    """`kernel<T, Tiling>(arguments...)`, with `more_bytes` of shared memory at `kMore`."""
    grid = torch.sym_min(tiles, ks.multiprocessors() // tiling.cluster * tiling.cluster)
    return kernel[grid, tiling.threads].case(
        *arguments,
        template=(dtype, tiling.type_name(gated)),
        shared_bytes=tiling.shared_bytes + more_bytes,
        cluster=tiling.cluster,
        pdl=True,
        assume=assume,
    )


def tiled_case(
    kernel: Any,
    tiling: Tiling,
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    more: Sequence[Any],
    *,
    gated: bool = False,
    tiles: Any = None,
    **options: Any,
) -> Any:
    """`kernel<T, Tiling>(matrix_arguments..., more...)`."""
    left, _, result = operands
    tiles = tiling.tiles(left.shape[0], result.shape[-1], gated) if tiles is None else tiles
    arguments = (*matrix_arguments(tiling, *operands), *more)
    return persistent_case(kernel, tiling, result.dtype, arguments, tiles, gated=gated, **options)


def matrix_arguments(
    tiling: Tiling, left: torch.Tensor, right: torch.Tensor, result: torch.Tensor
) -> tuple[Any, ...]:
    """The three maps, the result, its rows and width, and the stages of depth."""
    left_map = operand_map(left, tiling.rows)
    right_map = operand_map(right if right.dim() == 3 else right[None], tiling.columns // 2)
    blocks = ceil_div(left.shape[1], 128 // left.element_size())
    sizes = math.prod(result.shape[:-1]), result.shape[-1], blocks
    return left_map, right_map, result_map(result, left_map), result, *sizes
