"""The normalisation and rotation of queries or keys, head by head."""

import math
from typing import Any

import torch
import torch.nn.functional as F

import kernship as ks

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import ceil_div, kernel_beside, require, require_tensor
from .._shared.row_plans import FEW_VECTORS
from .._shared.rows import as_rows, dense_rows
from ..normalization.rmsnorm import reference

KERNEL_META = cases.meta("rmsnorm_rope", "attention")
CONFIGS = [
    cases.config(37, 1024),
    cases.config(0, 256),
    cases.config(5, 0),
    cases.config(70, 384, "float16", special=True, positions=True),
    cases.config(3000, 1152, "float32", interleaved=True),
    cases.config(9000, 640, table="float32", turned=64),
    cases.config(33, 288, size=96, turned=32, interleaved=True, positions=True),
    cases.config(33, 246, "float16", size=82, turned=42, view=True),
    cases.config(9, 6, "float32", size=2, special=True, interleaved=True),
    cases.config(7, 4096, size=2048),
]
BENCH_CONFIGS = [
    *(cases.config(n, width) for n in (1, 16, 256, 32768) for width in (1024, 4096, 4992, 8192)),
    cases.config(32768, 4096, "float16", table="float32", positions=True, interleaved=True),
    cases.config(1024, 131072, "float32"),
]

_HEADS = 4  # per thread, for many tokens


@forward_only
def rmsnorm_rope(
    x: torch.Tensor,
    weight: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> torch.Tensor:
    """rmsnorm of each head of x[..., heads, size], with its first 2 * pairs elements then rotated.

    `cos` and `sin` are [..., pairs], in float32 or x's dtype, for x's last token dimensions. With
    `positions`, an int per token, they are tables [positions, pairs], and a position outside them
    gives NaNs. Element i pairs with i + pairs, or if `interleaved` each even one with the next.
    """
    require_tensor("x", x)
    require(x.dim() >= 2, "x must have the shape [..., heads, size]")
    *outer, heads, size = x.shape
    require(size % 2 == 0, "a head's size must be even")
    require_tensor("weight", weight, x.dtype, [size])
    require_tensor("cos", cos, [*dict.fromkeys((x.dtype, torch.float32))])
    require(cos.dim() > 0 and 2 * cos.shape[-1] <= size, "cos may have one column per pair of x")
    if positions is None:
        require_tensor("cos", cos, cos.dtype, [*outer, cos.shape[-1]][-cos.dim() :])
    else:
        require_tensor("positions", positions, (torch.int64, torch.int32), outer)
        require(cos.dim() == 2, "with positions, cos and sin must be matrices")
        positions = positions.contiguous()
    require_tensor("sin", sin, cos.dtype, cos.shape)
    y, tokens = x.new_empty(x.shape), math.prod(outer)
    x = dense_rows(x.reshape(tokens, heads, size))
    cos, sin, weight = as_rows("cos", cos), as_rows("sin", sin), weight.contiguous()
    pairs, vector = cos.shape[1], 16 // x.element_size()
    types = (x.dtype, cos.dtype, torch.int64 if positions is None else positions.dtype)
    strides = (x.stride(0), x.stride(1), cos.stride(0), sin.stride(0))

    def case(count: int, together: int, *assume: Any) -> Any:
        lanes = 1
        while lanes < 32 and size > 2 * count * lanes:
            lanes *= 2
        once, teams = bool(size <= 2 * count * lanes), tokens * ceil_div(heads, together)
        return kernel_beside(__file__, "rmsnorm_rope")[ceil_div(teams * lanes, 128), 128].case(
            *(ks.strided(x), *strides[:2], weight, ks.strided(cos), strides[2], ks.strided(sin)),
            *(strides[3], positions, y, float(eps), teams, len(cos), heads, size, pairs),
            template=(*types, count, lanes, together, once, bool(interleaved)),
            aligned=dict.fromkeys((0, 3, 4, 6, 9), 16) if count > 1 else None,
            assume=assume,
        )

    whole = [count % vector == 0 for count in (size // 2, pairs, *strides)]
    few = y.numel() <= FEW_VECTORS * vector
    ks.first_of(case(vector, 1, few, *whole), case(vector, _HEADS, *whole), case(1, 2))
    return y


def _rotated(x: Any, cos: Any, sin: Any, positions: Any, interleaved: bool) -> torch.Tensor:
    cos, sin = ((t if positions is None else t[positions])[:, None] for t in (cos, sin))
    pairs = cos.shape[-1]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    u, v = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    halves = (u * cos - v * sin, v * cos + u * sin)
    parts = [torch.stack(halves, -1).flatten(-2)] if interleaved else [*halves]
    return torch.cat([*parts, *([rest] if rest.shape[-1] else [])], -1).to(x.dtype)


def get_kernel(**_: Any) -> Any:
    return rmsnorm_rope


def prepare_data(size: int = 128, positions: bool = False, **cfg: Any) -> cases.Data:
    tokens, table = cfg["rows"], getattr(torch, cfg.get("table", cfg["dtype"]))
    angles = 3 * cases.random((tokens, cfg.get("turned", size) // 2), "float32")
    return {
        "x": cases.matrix(**cfg).unflatten(1, (cfg["width"] // size, size)),
        "weight": cases.random([size], **cfg),
        "cos": angles.cos().to(table),
        "sin": angles.sin().to(table),
        "positions": torch.randperm(tokens, device=cases.device()) if positions else None,
        "interleaved": cfg.get("interleaved", False),
    }


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    positions = outputs["positions"]
    order = torch.arange(rows, device=outputs["x"].device) if positions is None else positions
    for part in cases.chunks(rows, width):
        x = reference(outputs["x"][part].double(), outputs["weight"], 1e-6)
        exact = _rotated(x, outputs["cos"], outputs["sin"], order[part], outputs["interleaved"])
        cases.assert_rounded(outputs["out"][part], exact)


def get_baselines(**_: Any) -> dict[str, Any]:
    def eager(x: Any, weight: Any, cos: Any, sin: Any, positions: Any, interleaved: bool) -> Any:
        return _rotated(F.rms_norm(x, weight.shape, weight, 1e-6), cos, sin, positions, interleaved)

    return cases.baselines(eager)
