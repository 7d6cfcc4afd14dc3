"""Multi-head latent attention of one new token per sequence to a paged cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import kernship as ks

from ..._shared import hopper
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require
from ..._shared.row_cases import Data, baselines, device
from . import _paged_cases as cases
from ._paged import (
    RING_BYTES,
    Segments,
    checked_page_size,
    checked_table,
    require_in_place,
    require_rank,
)

KEY_SIZE = 576
VALUE_SIZE = 512
_TILE = 64  # tokens
_BOX = 8  # tokens


def _tuning(heads: Any) -> tuple[int, int, int, int, int]:
    """Heads per warpgroup, warpgroups, stages, the fewest tiles for a team, and L2 promotion."""
    return 16 if heads <= 16 else 32, 1 if heads <= 32 else 2, 2, 2, 256


def _shared_bytes(block_heads: int, stages: int) -> int:
    per_head = 2 * KEY_SIZE + 2 * _TILE + 16
    return stages * (2 * _TILE * KEY_SIZE + RING_BYTES + 4) + block_heads * per_head + RING_BYTES


@forward_only
def mla_decode(
    q: torch.Tensor,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """`softmax(scale * q @ tokens.T) @ tokens[:, :512]` per sequence, as `[batch, heads, 512]`.

    | | |
    |---|---|
    | `q` | `[batch, heads, 576]` in bf16 or fp16: 512 absorbed columns, then 64 rotated ones |
    | `cache` | `[pages, page_size, 576]` in that dtype: the latent, then the rotated key |
    | `page_table` | `[batch, width]` in int32 |
    | `lengths` | `[batch]` in int32, counting the new token, which is in the cache already |

    Token `t` of sequence `b` is slot `t % page_size` of page `page_table[b, t // page_size]`.
    `scale` has no default, because models take it from the head size before absorption.

    `page_size` is a multiple of 16. The cache is read in place, and may be any view whose last
    dimension is dense. Its other strides, and its and `q`'s addresses, must be multiples of 16
    bytes.

    A length of 0 gives zeros. Slots and table entries past a length may hold anything. A sequence
    whose length is not in `[0, width * page_size]`, or that uses a page that does not exist, gives
    NaN throughout and affects no other.

    Sums are float32, and the weights are rounded to `q`'s dtype. Equal calls on one GPU give equal
    bits, but where a sequence is split, and so its rounding, depends on the rest of the batch.
    """
    require_rank("q", q, hopper.HALVES, "batch", "heads", "576")
    require_rank("cache", cache, q.dtype, "pages", "page_size", "576")
    require(q.shape[2] == KEY_SIZE, f"q must be {KEY_SIZE} wide")
    require(cache.shape[2] == KEY_SIZE, f"cache must be {KEY_SIZE} wide")
    batch, heads, page_size = q.shape[0], q.shape[1], checked_page_size(cache)
    require(heads >= 1, "q must have a head")
    require_in_place("cache", cache)
    table = checked_table(page_table, lengths, batch, cache.shape[0], page_size)
    out = q.new_empty(batch, heads, VALUE_SIZE)
    if batch == 0:
        return out

    group_heads, groups, stages, least, promotion = _tuning(heads)
    block_heads = group_heads * groups
    members = ceil_div(heads, block_heads)
    teams = torch.sym_max(ks.multiprocessors() // members, 1)
    segments = Segments.of(out, teams)

    def in_strips(x: torch.Tensor, rows: int) -> Any:
        strips = x.unflatten(2, (KEY_SIZE // 64, 64)).transpose(1, 2)
        box = (1, KEY_SIZE // 64, rows, 64)
        return ks.tensor_map(strips, box, swizzle=128, l2_promotion=promotion, read_only=True)

    hopper.hopper_kernel(__file__, "mla_decode")[teams * members, 128 * (groups + 1)](
        *(in_strips(cache, _BOX), in_strips(hopper.for_tma(q), block_heads), heads),
        *(out, *segments, scale, *table, teams, least),
        template=(q.dtype, page_size, group_heads, groups, stages),
        shared_bytes=_shared_bytes(block_heads, stages),
        pdl=True,
    )
    segments.join(__file__, out)
    return out


KERNEL_META = hopper.meta("mla_decode", "attention", bandwidth_target=0.75)

_SCALE = 192**-0.5

CONFIGS = [
    cases.config("tails", (1, 7, 64, 0, 65, 203, 24), 64, heads=16),
    cases.config("small-pages", (150, 16, 41), 16, heads=5, dtype="float16", spare=2),
    cases.config("views", (100, 49), 48, heads=27, view=True, scale=-0.05, ci=True),
    cases.config("two-warpgroups", (3, 139, 400), 128, heads=83, ci=True),
    cases.config("rising", (1100,), 32, heads=16, dtype="float16", rising=True),
    cases.config("many", [i % 11 for i in range(40)], 16, heads=40),
    cases.config("faulty", cases.FAULTY_LENGTHS, 32, heads=2, faulty=True),
    cases.config("no-table", (0, 0), 64, heads=1),
    cases.config("no-batch", (), 64, heads=16, spare=1),
    cases.config("uneven", cases.uneven(300, 20011), 64, heads=16, large=True),
    cases.config("uneven-128", cases.uneven(70, 9001), 16, heads=128, large=True),
    cases.config("rising-32", (70001, 999), 64, heads=32, rising=True, large=True),
]

BENCH_CONFIGS = [
    cases.config("64x8192", [8192] * 64, 64, heads=16),
    cases.config("64x8192-page16", [8192] * 64, 16, heads=16),
    cases.config("64x8192-heads32", [8192] * 64, 64, heads=32),
    cases.config("64x8192-heads128", [8192] * 64, 64, heads=128),
    cases.config("1x131072", [131072], 64, heads=16),
    cases.config("512x500", [500] * 512, 64, heads=16),
    cases.config("uneven", cases.uneven(64, 65536), 64, heads=16),
]


def get_kernel(*, scale: float = _SCALE, **cfg: Any) -> Callable[..., Any]:
    def run(
        q: torch.Tensor, cache: torch.Tensor, page_table: torch.Tensor, lengths: torch.Tensor
    ) -> Any:
        return mla_decode(q, cache, page_table, lengths, scale)

    return run


def prepare_data(
    *, heads: int, dtype: str = "bfloat16", view: bool = False, rising: bool = False, **cfg: Any
) -> Data:
    data, unused = cases.make_table(**cfg)
    shape = (len(cfg["lengths"]), heads, KEY_SIZE)
    q = torch.randn(shape, dtype=getattr(torch, dtype), device=device())
    cache = cases.make_cache(unused, (KEY_SIZE,), q.dtype)
    if rising:
        cases.ramp(data, cache)
    if view:
        q, cache = (torch.nn.functional.pad(x, (8, 0), value=math.nan)[..., 8:] for x in (q, cache))
    return {"q": q, "cache": cache, **data}


def check_correctness(outputs: Data, *, scale: float = _SCALE, **cfg: Any) -> None:
    keys = outputs["cache"][:, :, None]
    cases.check_attention(outputs, keys, keys[..., :VALUE_SIZE], scale)


def get_baselines(*, scale: float = _SCALE, **cfg: Any) -> dict[str, Callable[..., Any]]:
    def eager(
        q: torch.Tensor, cache: torch.Tensor, page_table: torch.Tensor, lengths: torch.Tensor
    ) -> Any:
        keys = cases.gathered(cache, page_table)
        mask = cases.within(lengths, keys.shape[1])[:, None]
        weights = torch.where(mask, (q @ keys.mT).float() * scale, -math.inf).softmax(2)
        return weights.to(q.dtype) @ keys[..., :VALUE_SIZE]

    return baselines(eager)


def get_work(*, lengths: Sequence[int], page_size: int, heads: int, **cfg: Any) -> dict[str, int]:
    moved = 2 * (sum(lengths) * KEY_SIZE + len(lengths) * heads * (KEY_SIZE + VALUE_SIZE))
    return {
        "bytes": moved + cases.table_bytes(lengths, page_size),
        "flops": 2 * sum(lengths) * heads * (KEY_SIZE + VALUE_SIZE),
    }


def get_dynamic_shapes(**cfg: Any) -> dict[str, Any]:
    return cases.dynamic_shapes(["q"], ["cache"])
