"""Forward attention over dense or packed sequences."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import kernship as ks

from ..._shared import hopper
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
from ..._shared.row_cases import device
from ._attention_reference import assert_attention

MAX_TOKENS = 2**30


class Tuning(NamedTuple):
    """The kernel's last template arguments, in order, and then one for its schedule."""

    groups: int  # warpgroups of 64 queries: 2 or 3
    columns: int  # keys per step: a multiple of 16, up to 192
    query_stages: int
    key_stages: int
    value_stages: int
    slack: int = 8  # powers of two by which a row's maximum may grow before its sums are rescaled
    lead: int = 0  # products that a warpgroup has yet to start when it lets the next one begin
    cached_bytes: int = 16 * 2**20  # of keys and values in use at once; L2 may hold lines twice


def _tuning(size: int, causal: bool, ragged: bool) -> Tuning:
    if size == 64:
        return Tuning(3, 128, 2, 3, 3)
    # Wider steps cost less per key, but waste more at a diagonal or in a short sequence.
    return Tuning(2, 128, 2, 2, 2) if causal or ragged else Tuning(2, 176, 1, 2, 2)


def _shared_bytes(size: int, tuning: Tuning) -> int:
    rows = 64 * tuning.groups
    staged = rows * tuning.query_stages + tuning.columns * (tuning.key_stages + tuning.value_stages)
    return 2 * size * staged + 128 * rows + 1024


@forward_only
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
) -> torch.Tensor:
    """softmax(scale * q @ k.T) @ v for each head, contiguous and in q's shape.

    `q` is `[batch, tokens, heads, size]`, and `k` and `v` are `[batch, kv_tokens, kv_heads, size]`,
    all in bf16 or fp16, with a size of 64 or 128. Each run of `heads // kv_heads` query heads
    shares one head of keys. `scale` is positive, and by default `size ** -0.5`. Addresses must be
    multiples of 16 bytes. A view is copied only if its last stride is not 1, or another is not a
    multiple of 8.

    If `causal`, query i sees the keys up to `i + kv_tokens - tokens`: the last sees them all. A
    query that sees no key gives zeros.

    With `cu_seqlens_q` and `cu_seqlens_k`, both int32 `[sequences + 1]`, there is no batch
    dimension, and sequence s has the tokens from offset s up to offset s + 1. An offset is clamped
    to its tensor's tokens, and one below an earlier offset counts as that one. Queries outside
    every sequence give zeros.

    Nothing outside a sequence affects its result. Within it, a value that is not finite may also
    spoil earlier causal queries, as in a product with weights of zero. Scaled scores beyond 10^7
    may give NaN or infinity.
    """
    ragged = cu_seqlens_q is not None
    require(ragged == (cu_seqlens_k is not None), "give both cu_seqlens_q and cu_seqlens_k")
    layout = "[tokens, heads, size] with offsets" if ragged else "[batch, tokens, heads, size]"
    require_tensor("q", q, hopper.HALVES)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor, q.dtype)
        require(tensor.dim() == 4 - ragged, f"{name} must be {layout}")
    *outer, queries, heads, size = q.shape
    keys, kv_heads = k.shape[-3:-1]
    require(size in (64, 128), "the head size must be 64 or 128")
    size = 64 if size == 64 else 128
    require_tensor("k", k, q.dtype, [*outer, keys, kv_heads, size])
    require_tensor("v", v, q.dtype, k.shape)
    require(kv_heads > 0 and heads % kv_heads == 0, "k's heads must divide q's heads")
    require(queries <= MAX_TOKENS and keys <= MAX_TOKENS, "there may be at most 2^30 tokens")
    scale = size**-0.5 if scale is None else scale
    require(1e-30 < scale < 1e30, "scale must be positive, between 1e-30 and 1e30")
    if cu_seqlens_q is not None:
        require_tensor("cu_seqlens_q", cu_seqlens_q, torch.int32)
        require(
            cu_seqlens_q.dim() == 1 and len(cu_seqlens_q) > 0,
            "cu_seqlens_q must be [sequences + 1]",
        )
        require_tensor("cu_seqlens_k", cu_seqlens_k, torch.int32, cu_seqlens_q.shape)
    if q.numel() == 0 or keys == 0:
        return q.new_zeros(q.shape)

    out, tuning = q.new_empty(q.shape), _tuning(size, bool(causal), ragged)
    rows = 64 * tuning.groups
    drawn: torch.Tensor | None
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        q, k, v = q[None], k[None], v[None]
        batch = len(cu_seqlens_q) + 1
        runs, drawn = cu_seqlens_q.new_empty(batch + 1, 4), cu_seqlens_q.new_empty(1)
        hopper.hopper_kernel(__file__, "attention_runs")[1, 32](
            *(cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous(), runs, drawn),
            *(batch, queries, keys),
            template=rows,
            pdl=True,
        )
        tiles = queries // rows + batch
    else:
        batch, runs = len(q), None
        drawn = q.new_zeros(1, dtype=torch.int32) if causal else None
        tiles = batch * ceil_div(queries, rows)

    def mapped(x: torch.Tensor, tokens: int) -> Any:
        return ks.tensor_map(hopper.for_tma(x), (1, tokens, 1, 64), swizzle=128, read_only=True)

    blocks = torch.sym_min(tiles * heads, ks.multiprocessors())
    hopper.hopper_kernel(__file__, "attention")[blocks, 128 * (tuning.groups + 1)](
        *(mapped(q, 64), mapped(k, tuning.columns), mapped(v, tuning.columns), out, runs, drawn),
        *(scale * math.log2(math.e), batch, queries, keys, heads, heads // kv_heads),
        tuning.cached_bytes // (4 * size),
        template=(q.dtype, size, bool(causal), ragged, *tuning[:-1]),
        shared_bytes=_shared_bytes(size, tuning),
        aligned={3: 16},
        pdl=True,
    )
    return out


def checked_case(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    heads_first: bool,
    status: torch.Tensor,
    causal: bool,
    scale: float,
    most_blocks: Any,
) -> Any:
    """A launch of `attention` for a caller that has a slower kernel to fall back on.

    It assumes all that `attention` would check or mend with a copy, and writes into `out`, which
    has the heads before the tokens if `heads_first`. `status` is two int32 zeros, of which the
    second becomes 1 if any result is not finite.
    """
    (batch, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    tuning = _tuning(size, causal, False)
    tiles = batch * heads * ceil_div(queries, 64 * tuning.groups)
    maps = (
        ks.tensor_map(x, (1, tokens, 1, 64), swizzle=128, read_only=True)
        for x, tokens in ((q, 64), (k, tuning.columns), (v, tuning.columns))
    )
    kernel = hopper.hopper_kernel(__file__, "checked_attention")
    return kernel[torch.sym_min(tiles, most_blocks), 128 * (tuning.groups + 1)].case(
        *(*maps, out, status, scale * math.log2(math.e), batch, queries, keys, heads),
        *(heads // kv_heads, tuning.cached_bytes // (4 * size)),
        template=(q.dtype, size, causal, heads_first, *tuning[:-1]),
        shared_bytes=_shared_bytes(size, tuning),
        aligned={3: 16},
        assume=[
            *(count <= MAX_TOKENS for count in (batch, queries, keys, heads, tiles)),
            *(stride > 0 for x in (q, k, v) for stride in x.stride()),
        ],
    )


KERNEL_META = hopper.meta("attention", "attention")


def _config(
    name: str, queries: list[int], heads: int, kv_heads: int, size: int, **more: Any
) -> dict[str, Any]:
    """`queries`, and `keys` if they differ, are each sequence's length."""
    defaults = {"keys": queries, "causal": False, "ragged": False, "dtype": "bfloat16"}
    label = f"{name}-{'causal' if more.get('causal') else 'full'}-d{size}"
    shape = {"queries": queries, "heads": heads, "kv_heads": kv_heads, "size": size}
    return {"label": label, **shape, **defaults, **more}


_MIXED = {"keys": [140, 5, 0, 128, 60, 1], "ragged": True, "padding": 7}
_MANY = [index * 7 % 5 for index in range(70)]

CONFIGS = [
    _config("tails", [131] * 2, 4, 2, 128, keys=[361] * 2),
    _config("tails", [300], 6, 2, 128, causal=True, layout="fused", ci=True),
    _config("tails", [197] * 2, 3, 1, 64, keys=[401] * 2, dtype="float16", layout="transposed"),
    _config("tails", [400], 4, 4, 64, causal=True, scale=0.3),
    _config("no-queries", [0] * 2, 2, 2, 64, keys=[5] * 2),
    _config("no-keys", [5] * 2, 2, 2, 64, keys=[0] * 2),
    _config("single", [1] * 3, 3, 3, 128, causal=True),
    _config("prefix", [70], 2, 1, 128, keys=[515], causal=True, dtype="float16", steep=True),
    _config("blind", [333], 2, 2, 128, keys=[70], causal=True),
    _config("steep", [40], 2, 2, 64, keys=[640], steep=True),
    _config("ragged", [129, 0, 9, 3, 150, 1], 2, 1, 128, causal=True, **_MIXED),
    _config("ragged", [129, 0, 9, 3, 150, 1], 2, 1, 128, dtype="float16", **_MIXED),
    _config("ragged", [200, 0, 9, 3, 70, 1], 2, 2, 64, causal=True, ci=True, **_MIXED),
    _config("many", [2, *[0] * 40, *_MANY[:30]], 1, 1, 64, ragged=True, layout="fused"),
    _config("long", [4099] * 2, 12, 4, 128, large=True),
    _config("long", [8200], 14, 7, 128, causal=True, dtype="float16", steep=True, large=True),
    _config("long", [5000] * 3, 8, 8, 64, causal=True, large=True),
    _config("crowd", [97 * n for n in _MANY], 8, 2, 128, causal=True, ragged=True, large=True),
    _config("crowd", [211 * n for n in _MANY], 6, 6, 64, ragged=True, padding=300, large=True),
]

BENCH_CONFIGS = [
    *(
        _config(f"{batch}x{16384 // batch}", [16384 // batch] * batch, heads, heads, size, **mask)
        for size, heads in ((128, 16), (64, 32))
        for mask in ({"causal": False}, {"causal": True})
        for batch in (4, 2, 1)
    ),
    _config("16x1024", [1024] * 16, 16, 16, 128, causal=True),
    _config("llama-8192", [8192], 32, 8, 128, causal=True, layout="fused"),
    _config("ragged", [6000, 317, 4096, 1500, 3333, 1138], 32, 8, 128, causal=True, ragged=True),
]


def get_kernel(*, causal: bool, scale: float | None = None, **cfg: Any) -> Callable[..., Any]:
    def run(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> Any:
        offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        return attention(q, k, v, causal=causal, scale=scale, **offsets)

    return run


def prepare_data(
    *, layout: str = "dense", padding: int = 0, steep: bool = False, **cfg: Any
) -> dict[str, Any]:
    """`padding` tokens of NaN lie on both sides of packed sequences.

    With `steep`, a row's maximum keeps growing towards the first key, which the kernel sees last.
    """
    heads, kv_heads, size = cfg["heads"], cfg["kv_heads"], cfg["size"]

    def random(lengths: list[int], count: int) -> torch.Tensor:
        outer = [sum(lengths) + 2 * padding] if cfg["ragged"] else [len(lengths), lengths[0]]
        x = torch.randn(*outer, count, size, dtype=getattr(torch, cfg["dtype"]), device=device())
        if padding:
            x[:padding] = x[-padding:] = math.nan
        return x.transpose(-2, -3).contiguous().transpose(-2, -3) if layout == "transposed" else x

    def offsets(lengths: list[int]) -> torch.Tensor | None:
        starts = [*accumulate(lengths, initial=padding)]
        return torch.tensor(starts, dtype=torch.int32, device=device()) if cfg["ragged"] else None

    queries, keys = cfg["queries"], cfg["keys"]
    if layout == "fused":
        q, k, v = random(queries, heads + 2 * kv_heads).split([heads, kv_heads, kv_heads], -2)
    else:
        q, k, v = random(queries, heads), random(keys, kv_heads), random(keys, kv_heads)
    if steep:
        k *= torch.linspace(12, 0.1, k.shape[-3], device=device())[:, None, None]
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets(queries), "cu_seqlens_k": offsets(keys)}


def check_correctness(
    outputs: dict[str, Any], *, causal: bool, scale: float | None = None, **cfg: Any
) -> None:
    names = ("out", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")
    assert_attention(**{name: outputs[name] for name in names}, causal=causal, scale=scale)


def get_baselines(
    *, causal: bool, scale: float | None = None, padding: int = 0, **cfg: Any
) -> dict[str, Callable[..., Any]]:
    """Packed sequences go one by one, with lengths that the host knows."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.bias import causal_lower_right

    def dense(*tensors: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        square, grouped = q.shape[2] == k.shape[2], q.shape[1] != k.shape[1]
        mask = causal_lower_right(q.shape[2], k.shape[2]) if causal and not square else None
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and square, scale=scale, enable_gqa=grouped
        ).transpose(1, 2)

    starts = (pairwise(accumulate(cfg[name], initial=padding)) for name in ("queries", "keys"))
    packed = [
        (slice(a, b), slice(c, d))
        for (a, b), (c, d) in zip(*starts, strict=True)
        if a < b and c < d
    ]

    def on(backend: SDPBackend) -> Callable[..., Any]:
        def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
            with sdpa_kernel(backend):
                if not cfg["ragged"]:
                    return dense(q, k, v)
                return [dense(q[None, own], k[None, seen], v[None, seen]) for own, seen in packed]

        return run

    return {"cudnn": on(SDPBackend.CUDNN_ATTENTION), "flash": on(SDPBackend.FLASH_ATTENTION)}


def get_work(
    *, queries: list[int], keys: list[int], heads: int, kv_heads: int, size: int, **cfg: Any
) -> dict[str, int]:
    def pairs(rows: int, columns: int) -> int:
        seeing = min(rows, columns)
        return seeing * columns - seeing * (seeing - 1) // 2 if cfg["causal"] else rows * columns

    return {
        "bytes": 4 * size * (sum(queries) * heads + sum(keys) * kv_heads),
        "flops": 4 * size * heads * sum(map(pairs, queries, keys)),
    }


def get_dynamic_shapes(*, ragged: bool, layout: str = "dense", **cfg: Any) -> dict[str, Any]:
    batch = torch.export.Dim("batch", min=1, max=4096)
    queries = torch.export.Dim("tokens", min=0, max=2**20)
    keys = queries if layout == "fused" else torch.export.Dim("kv_tokens", min=0, max=2**20)
    if ragged:
        offsets = {"cu_seqlens_q": {0: batch}, "cu_seqlens_k": {0: batch}}
        return {"q": {0: queries}, "k": {0: keys}, "v": {0: keys}, **offsets}
    return {"q": {0: batch, 1: queries}, "k": {0: batch, 1: keys}, "v": {0: batch, 1: keys}}
