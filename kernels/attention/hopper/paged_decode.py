"""Attention of one new token per sequence to a paged cache of keys and values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import kernship as ks

from ..._shared import hopper
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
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

_TILE = 16  # tokens
_QUERIES = 16  # that one warp serves


def _tuning(size: int) -> tuple[int, int, int, int]:
    """Warps per block, stages per warp, the fewest tiles for a team, and TMA's L2 promotion."""
    return 8, 384 // size, 256 // size, 2 * size


@forward_only
def paged_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float | None = None,
) -> torch.Tensor:
    """`softmax(scale * q @ keys.T) @ values` over each sequence's cached tokens, in `q`'s shape.

    | | |
    |---|---|
    | `q` | `[batch, heads, size]` in bf16 or fp16; `size` is 64 or 128 |
    | `k_cache`, `v_cache` | `[pages, page_size, kv_heads, size]` in that dtype |
    | `page_table` | `[batch, width]` in int32 |
    | `lengths` | `[batch]` in int32, counting the new token, which is in the cache already |

    Token `t` of sequence `b` is slot `t % page_size` of page `page_table[b, t // page_size]`. Head
    `h` reads head `h // (heads // kv_heads)` of the cache. `scale` defaults to `size ** -0.5`.

    `page_size` is a multiple of 16. The caches are read in place, and may be any views whose last
    dimension is dense, such as `heads_first.transpose(1, 2)`. Their other strides, and their and
    `q`'s addresses, must be multiples of 16 bytes.

    A length of 0 gives zeros. Slots and table entries past a length may hold anything. A sequence
    whose length is not in `[0, width * page_size]`, or that uses a page that does not exist, gives
    NaN throughout and affects no other. An infinite value may give NaN in place of infinity.

    Sums are float32, and the weights are rounded to `q`'s dtype. Equal calls on one GPU give equal
    bits, but where a sequence is split, and so its rounding, depends on the rest of the batch.
    """
    require_rank("q", q, hopper.HALVES, "batch", "heads", "size")
    require_rank("k_cache", k_cache, q.dtype, "pages", "page_size", "kv_heads", "size")
    require(q.shape[2] == 64 or q.shape[2] == 128, "the head size must be 64 or 128")
    batch, heads, size = q.shape[0], q.shape[1], int(q.shape[2])
    pages, page_size, kv_heads = k_cache.shape[0], checked_page_size(k_cache), k_cache.shape[2]
    require(
        1 <= kv_heads <= heads and heads % kv_heads == 0,
        "q's heads must be a positive multiple of the cache's",
    )
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        require_tensor(name, cache, q.dtype, (pages, page_size, kv_heads, size))
        require_in_place(name, cache)
    table = checked_table(page_table, lengths, batch, pages, page_size)
    out = q.new_empty(batch, heads, size)
    if batch == 0:
        return out

    warps, stages, least, promotion = _tuning(size)
    group = heads // kv_heads
    members = kv_heads * ceil_div(group, _QUERIES)
    teams = torch.sym_max(ks.multiprocessors() * warps // members, 1)
    segments, q = Segments.of(out, teams), hopper.for_tma(q)

    def by_head(cache: torch.Tensor) -> Any:
        strips = cache.unflatten(3, (size // 64, 64)).permute(0, 2, 3, 1, 4)
        box = (1, 1, size // 64, _TILE, 64)
        return ks.tensor_map(strips, box, swizzle=128, l2_promotion=promotion, read_only=True)

    hopper.hopper_kernel(__file__, "paged_decode")[ceil_div(teams * members, warps), 32 * warps](
        *(by_head(k_cache), by_head(v_cache), ks.strided(q), *q.stride()[:2], kv_heads, group),
        *(out, *segments, size**-0.5 if scale is None else scale, *table, teams, least),
        template=(q.dtype, size, page_size, warps, stages),
        shared_bytes=warps * stages * (4 * _TILE * size + RING_BYTES),
        aligned={2: 16, 7: 8, 8: 16},
        pdl=True,
    )
    segments.join(__file__, out)
    return out


KERNEL_META = hopper.meta("paged_decode", "attention", bandwidth_target=0.85)


def _config(
    label: str, lengths: Sequence[int], page_size: int, heads: int, kv_heads: int, **more: Any
) -> dict[str, Any]:
    return cases.config(label, lengths, page_size, heads=heads, kv_heads=kv_heads, **more)


CONFIGS = [
    _config("tails", (1, 15, 16, 17, 0, 130, 64, 47), 16, 8, 2),
    _config("half-64", (333, 0, 31, 32, 5), 32, 3, 3, size=64, dtype="float16", spare=2, ci=True),
    _config("heads-first", (100, 49, 7), 48, 18, 2, layout="heads-first", scale=-0.2),
    _config("fused", (75, 129), 128, 6, 2, size=64, layout="fused"),
    _config("wide-group", (90, 3), 64, 35, 1, dtype="float16"),
    _config("rising", (250, 60), 16, 90, 10, dtype="float16", rising=True),
    _config("many-heads", (210, 0, 35), 16, 37, 37, size=64),
    _config("long", (1300,), 256, 2, 1),
    _config("many", [3000 if i == 270 else i % 5 for i in range(290)], 16, 1, 1, size=64),
    _config("faulty", cases.FAULTY_LENGTHS, 16, 2, 1, faulty=True),
    _config("no-table", (0, 0), 16, 2, 1),
    _config("no-batch", (), 16, 2, 1, spare=1),
    _config("uneven", cases.uneven(300, 20011), 16, 28, 4, large=True),
    _config("rising-64", (70001, 999), 64, 40, 5, size=64, rising=True, large=True),
    _config("more-heads-than-warps", (200, 77), 16, 1100, 1100, size=64, large=True),
]

BENCH_CONFIGS = [
    _config("64x8192", [8192] * 64, 16, 32, 8),
    _config("64x8192-page64", [8192] * 64, 64, 32, 8),
    _config("64x8192-heads-first", [8192] * 64, 16, 32, 8, layout="heads-first"),
    _config("64x8192-size64", [8192] * 64, 16, 64, 8, size=64),
    _config("64x8192-one-head", [8192] * 64, 16, 8, 1, dtype="float16"),
    _config("1x131072", [131072], 16, 32, 8),
    _config("1x2048", [2048], 16, 32, 8),
    _config("512x500", [500] * 512, 16, 32, 8),
    _config("uneven", cases.uneven(16, 32768), 16, 32, 8),
]


def get_kernel(*, scale: float | None = None, **cfg: Any) -> Callable[..., Any]:
    def run(
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
    ) -> Any:
        return paged_decode(q, k_cache, v_cache, page_table, lengths, scale)

    return run


def prepare_data(
    *,
    heads: int,
    kv_heads: int,
    size: int = 128,
    dtype: str = "bfloat16",
    layout: str = "tokens-first",
    rising: bool = False,
    **cfg: Any,
) -> Data:
    data, unused = cases.make_table(**cfg)
    q = torch.randn(len(cfg["lengths"]), heads, size, dtype=getattr(torch, dtype), device=device())
    k, v = (cases.make_cache(unused, (kv_heads, size), q.dtype) for _ in range(2))
    if rising:
        cases.ramp(data, k)
    if layout == "heads-first":
        k, v = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k, v))
    elif layout == "fused":
        k, v = torch.stack([k, v], 1).unbind(1)
        q = torch.cat([torch.full_like(q, math.nan), q], 1)[:, heads:]
    return {"q": q, "k_cache": k, "v_cache": v, **data}


def check_correctness(outputs: Data, *, size: int = 128, **cfg: Any) -> None:
    scale = cfg.get("scale", size**-0.5)
    cases.check_attention(outputs, outputs["k_cache"], outputs["v_cache"], scale)


def get_baselines(*, scale: float | None = None, **cfg: Any) -> dict[str, Callable[..., Any]]:
    def eager(
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
    ) -> Any:
        k, v = (cases.gathered(cache, page_table).transpose(1, 2) for cache in (k_cache, v_cache))
        mask = cases.within(lengths, k.shape[2])[:, None, None]
        return torch.nn.functional.scaled_dot_product_attention(
            q.unflatten(1, (k.shape[1], -1)), k, v, mask, scale=scale
        ).flatten(1, 2)

    return baselines(eager)


def get_work(
    *,
    lengths: Sequence[int],
    page_size: int,
    heads: int,
    kv_heads: int,
    size: int = 128,
    **cfg: Any,
) -> dict[str, int]:
    moved = 4 * size * (sum(lengths) * kv_heads + len(lengths) * heads)
    return {
        "bytes": moved + cases.table_bytes(lengths, page_size),
        "flops": 4 * sum(lengths) * heads * size,
    }


def get_dynamic_shapes(**cfg: Any) -> dict[str, Any]:
    return cases.dynamic_shapes(["q"], ["k_cache", "v_cache"])
