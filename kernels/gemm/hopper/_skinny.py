"""Launches a kernel that is written on _skinny.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import kernship as ks

from ..._shared.hopper import SHARED_BYTES
from ..._shared.launching import ceil_div

_MAX_SPLITS, _LEAST_BLOCKS = 8, 4


class Skinny(NamedTuple):
    rows: int  # of weights
    tokens: int
    stages: int
    tiles: int = 1  # of 16 rows, for each warp; wgmma needs 1
    teams: int = 1  # of warps, which divide each stage's depth

    def across(self, width: Any, gated: bool) -> Any:
        return ceil_div(width, self.rows // (1 + gated))


def _splits(tiles: Any, blocks: Any, resident: int) -> Any:
    """As many as fill the GPU in one wave, while each block has a few stages of work.

    A cluster must lie within one group of multiprocessors, so only pairs can use every place.
    """
    processors, tiles = ks.multiprocessors(), torch.sym_max(tiles, 1)
    pairs = torch.sym_min(min(resident, 2) * processors // tiles, 2)
    larger = (processors if resident > 1 else 3 * processors // 4) // tiles
    most = torch.sym_min(blocks // _LEAST_BLOCKS, _MAX_SPLITS)
    return torch.sym_max(torch.sym_min(torch.sym_max(pairs, larger), most), 1)


def skinny_case(
    kernel: Any,
    plan: Skinny,
    arguments: Sequence[Any],
    result: torch.Tensor,
    *,
    tokens: Any,
    blocks: Any,
    stage_bytes: int,
    gated: bool = False,
    assume: Any = (),
) -> Any:
    """`kernel<T, Skinny>(arguments..., result, tokens, width, blocks, splits)`."""
    width = result.shape[-1]
    across, down = plan.across(width, gated), ceil_div(tokens, plan.tokens)
    shared_bytes = plan.stages * (stage_bytes + 16)
    resident = SHARED_BYTES // (shared_bytes + 1024)
    splits = _splits(across * down, blocks, resident)
    fields = (*plan, stage_bytes, resident, int(gated))
    return kernel[(across * splits, down), 2 * plan.rows // plan.tiles * plan.teams + 32].case(
        *(*arguments, result, tokens, width, blocks, splits),
        template=(result.dtype, f"kernship::Skinny<{', '.join(map(str, fields))}>"),
        shared_bytes=shared_bytes,
        cluster=splits,
        pdl=True,
        assume=assume,
    )
