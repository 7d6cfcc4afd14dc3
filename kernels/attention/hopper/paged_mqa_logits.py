"""The scores with which DeepSeek-V3.2's indexer chooses the tokens to attend to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import kernship as ks

from ..._shared import hopper
from ..._shared.jitting import forward_only
from ..._shared.launching import require, require_tensor
from ..._shared.row_cases import Data, assert_rounded, baselines, device
from . import _paged_cases as cases
from ._paged import RING_BYTES, checked_page_size, checked_table, require_in_place, require_rank

SIZE = 128
MAX_HEADS = 128
_E4M3 = torch.float8_e4m3fn
_TILE = 64  # tokens


def _tuning(heads: Any) -> tuple[int, int, int, int]:
    """Heads with padding, stages, blocks per multiprocessor, and TMA's L2 promotion."""
    if heads <= 32:
        return 32, 5, 4, 256
    return (64, 4, 4, 256) if heads <= 64 else (128, 4, 3, 256)


def _shared_bytes(padded_heads: int, stages: int) -> int:
    return stages * (_TILE * (SIZE + 4) + RING_BYTES + 4) + 2 * (padded_heads * SIZE + RING_BYTES)


@forward_only
def paged_mqa_logits(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    k_scales: torch.Tensor,
    weights: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    """Float32 logits `[batch, width * page_size]`, for `topk(logits, k, lengths=lengths)`.

        logits[b, t] = k_scale[t] * sum(weights[b, h] * relu(q[b, h] @ k[t]) for h in heads)

    | | |
    |---|---|
    | `q` | `[batch, heads, 128]` in e4m3, with at most 128 heads |
    | `k_cache` | `[pages, page_size, 128]` in e4m3 |
    | `k_scales` | `[pages, page_size]` in float32 |
    | `weights` | `[batch, heads]` in float32; fold `q`'s scales into them |
    | `page_table`, `lengths` | `[batch, width]` and `[batch]` in int32 |

    Token `t` of sequence `b` is slot `t % page_size` of page `page_table[b, t // page_size]`.

    `page_size` is a multiple of 16. Keys and scales are read in place, and may be any views whose
    last dimension is dense, such as those of pages that hold their keys and then their scales.
    Their other strides, and their and `q`'s addresses, must be multiples of 16 bytes.

    Logits past a length are -inf, whatever those slots and table entries hold. A length that is
    not in `[0, width * page_size]` makes its whole row NaN, and a page that does not exist makes
    its tokens NaN, which `topk` ranks first. A NaN in `q` or in a key passes through the relu.

    The tensor cores sum each `q @ k` with about 14 bits; the rest is float32. A token's logit does
    not depend on the rest of the batch.
    """
    require_rank("q", q, _E4M3, "batch", "heads", "128")
    require_rank("k_cache", k_cache, _E4M3, "pages", "page_size", "128")
    require(q.shape[2] == SIZE, f"q must be {SIZE} wide")
    require(k_cache.shape[2] == SIZE, f"k_cache must be {SIZE} wide")
    batch, heads = q.shape[:2]
    pages, page_size = k_cache.shape[0], checked_page_size(k_cache)
    require(1 <= heads <= MAX_HEADS, f"there must be between 1 and {MAX_HEADS} heads")
    require_tensor("k_scales", k_scales, torch.float32, (pages, page_size))
    require_tensor("weights", weights, torch.float32, (batch, heads))
    require_in_place("k_cache", k_cache)
    require_in_place("k_scales", k_scales)
    table = checked_table(page_table, lengths, batch, pages, page_size)
    logits = weights.new_empty(batch, table.capacity)
    if batch == 0:
        return logits

    padded_heads, stages, together, promotion = _tuning(heads)
    box_rows = math.gcd(page_size, _TILE)

    def in_rows(x: torch.Tensor, rows: int) -> Any:
        box = (1, rows, SIZE)
        return ks.tensor_map(x, box, swizzle=128, l2_promotion=promotion, read_only=True)

    hopper.hopper_kernel(__file__, "paged_mqa_logits")[ks.multiprocessors() * together, 160](
        *(in_rows(k_cache, box_rows), in_rows(hopper.for_tma(q), padded_heads)),
        *(ks.strided(k_scales), k_scales.stride(0), weights.contiguous(), heads, logits, *table),
        template=(page_size, box_rows, padded_heads, stages, together),
        shared_bytes=_shared_bytes(padded_heads, stages),
        aligned={2: 16, 6: 16},
        pdl=True,
    )
    return logits


KERNEL_META = hopper.meta("paged_mqa_logits", "attention", bandwidth_target=0.70)

CONFIGS = [
    cases.config("tails", (1, 63, 64, 0, 65, 300), 64, heads=64, spare=1),
    cases.config("whole-numbers", (200, 17, 129), 64, heads=64, whole=True),
    cases.config("small-pages", (150, 16, 41), 16, heads=32, whole=True, ci=True),
    cases.config("packed", (100, 49, 144), 48, heads=5, packed=True),
    cases.config("many-heads", (3, 290), 256, heads=99, whole=True, ci=True),
    cases.config("wide-table", (70, 0, 9), 128, heads=33, spare=70),
    cases.config("long", (10001, 999), 64, heads=32, whole=True),
    cases.config("many", [i % 70 for i in range(90)], 32, heads=16, whole=True),
    cases.config("faulty", cases.FAULTY_LENGTHS, 32, heads=8, faulty=True),
    cases.config("no-table", (0, 0), 64, heads=1),
    cases.config("no-batch", (), 64, heads=64, spare=1),
    cases.config("uneven", cases.uneven(300, 100003), 64, heads=64, packed=True, large=True),
    cases.config("longest", (300007, 999), 16, heads=128, whole=True, large=True),
    cases.config("short", [i % 90 for i in range(3000)], 32, heads=32, whole=True, large=True),
]

BENCH_CONFIGS = [
    cases.config("64x32768", [32768] * 64, 64, heads=64, packed=True),
    cases.config("64x32768-heads32", [32768] * 64, 64, heads=32),
    cases.config("64x32768-page16", [32768] * 64, 16, heads=64),
    cases.config("1x131072", [131072], 64, heads=64, packed=True),
    cases.config("512x4000", [4000] * 512, 64, heads=64, packed=True),
    cases.config("uneven", cases.uneven(32, 131072), 64, heads=64, packed=True),
]


def get_kernel(**cfg: Any) -> Callable[..., Any]:
    return paged_mqa_logits


def prepare_data(*, heads: int, whole: bool = False, packed: bool = False, **cfg: Any) -> Data:
    """With `whole`, `q` and the keys are small integers, whose products add up exactly."""
    data, unused = cases.make_table(**cfg)
    q = torch.randn(len(cfg["lengths"]), heads, SIZE, device=device())
    keys = cases.make_cache(unused, (SIZE,), torch.float32)
    q, keys = (((2 * x).round().clamp(-4, 4) if whole else x).to(_E4M3) for x in (q, keys))
    scales = cases.make_cache(unused, (), torch.float32).exp()
    if packed:
        pages = torch.cat([keys.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1)
        split = keys[0].numel()
        keys = pages[:, :split].view(_E4M3).unflatten(1, (-1, SIZE))
        scales = pages[:, split:].view(torch.float32)
    weights = torch.randn(q.shape[:2], device=device())
    return {"q": q, "k_cache": keys, "k_scales": scales, "weights": weights, **data}


def check_correctness(outputs: Data, *, page_size: int, whole: bool = False, **cfg: Any) -> None:
    logits, table, cache = outputs["out"], outputs["page_table"], outputs["k_cache"]
    assert logits.shape == (len(table), table.shape[1] * page_size), "wrong shape"
    assert logits.dtype == torch.float32, "wrong dtype"
    for sequence, row in enumerate(logits):
        found = cases.pages_of(outputs, sequence, page_size)
        if found is None:
            assert row.isnan().all(), f"sequence {sequence} has a faulty length, yet not all NaN"
            continue
        ids, length = found
        assert (row[length:] == -math.inf).all(), f"sequence {sequence} is not padded with -inf"
        known = ids.clamp(0, len(cache) - 1)
        scales = outputs["k_scales"][known].masked_fill((ids != known)[:, None], math.nan)
        scales = scales.flatten()[:length].double()
        keys = cache.view(torch.uint8)[known].view(_E4M3).flatten(0, 1)[:length].double()
        q, weights = outputs["q"][sequence].double(), outputs["weights"][sequence].double()
        rectified = (keys @ q.T).relu()
        slack = 2**-19 * (rectified @ weights.abs())
        if not whole:
            # The tensor cores cut each of 128 products to 13 bits below the largest term so far.
            # Those errors are independent, so they add up to well under 16 such units in a head.
            slack += 2**-9 * (keys.abs() @ q.abs().T * weights).norm(dim=1)
        assert_rounded(row[:length], scales * (rectified @ weights), scales.abs() * slack)


def get_baselines(**cfg: Any) -> dict[str, Callable[..., Any]]:
    def eager(
        q: torch.Tensor,
        k_cache: torch.Tensor,
        k_scales: torch.Tensor,
        weights: torch.Tensor,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
    ) -> Any:
        keys = cases.gathered(k_cache.bfloat16(), page_table)
        logits = (weights[:, None].bfloat16() @ (q.bfloat16() @ keys.mT).relu())[:, 0]
        mask = cases.within(lengths, keys.shape[1])
        return torch.where(mask, logits * cases.gathered(k_scales, page_table), -math.inf)

    return baselines(eager)


def get_work(
    *, lengths: Sequence[int], page_size: int, heads: int, spare: int = 0, **cfg: Any
) -> dict[str, int]:
    capacity = (math.ceil(max(lengths, default=0) / page_size) + spare) * page_size
    moved = (SIZE + 4) * (sum(lengths) + len(lengths) * heads) + 4 * len(lengths) * capacity
    return {
        "bytes": moved + cases.table_bytes(lengths, page_size),
        "flops": 2 * sum(lengths) * heads * (SIZE + 1),
    }


def get_dynamic_shapes(**cfg: Any) -> dict[str, Any]:
    return cases.dynamic_shapes(["q", "weights"], ["k_cache", "k_scales"])
