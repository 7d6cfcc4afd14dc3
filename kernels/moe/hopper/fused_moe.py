"""A whole mixture-of-experts layer as one op."""

from typing import Any

import torch
import torch.nn.functional as F

import kernship as ks

from ..._shared import hopper
from ..._shared.hopper import matmul
from ..._shared.hopper import matmul_cases as cases
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
from ..._shared.row_cases import Config, Data, assert_rounded, device, random
from ..moe_route import moe_route
from .grouped_gemm import grouped_gemm

_THREADS = 256


@forward_only
def fused_moe(
    x: torch.Tensor,
    logits: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    top_k: int,
    **routing: Any,
) -> torch.Tensor:
    """The weighted sum of each token's `top_k` SwiGLU experts. No count leaves the device.

    `x` is `[..., width]`, with `width` a multiple of 8. `up` is `[experts, 2 * inner, width]`,
    gates first, and `down` is `[experts, width, inner]`; all are bfloat16 or all float16. `logits`
    is `[..., experts]`, and goes to `moe_route` with `top_k` and any other keywords.
    """
    tokens = matmul.left_operand("x", x)
    count, width = tokens.shape
    require(width % 8 == 0, "the last dimension of x must be a multiple of 8")
    up = matmul.right_operand("up", up, x.dtype, width, rank=3)
    experts, inner = up.shape[0], matmul.result_width("up", up, gated=True)
    require(inner >= 1, "up must have at least one gate")
    require_tensor("down", down, x.dtype, [experts, width, inner])
    require_tensor("logits", logits, shape=[*x.shape[:-1], experts])
    weights, ids = moe_route(logits, top_k, **routing)

    choices = count * top_k
    places, ends = torch.empty_like(ids), ids.new_empty(experts)
    hopper.hopper_kernel(__file__, "sort_choices")[1, 1024](
        ids, places, ends, choices, experts, shared_bytes=4 * experts, pdl=True
    )
    grid, rows = (count, ceil_div(width, 8 * _THREADS)), x.new_empty(choices, width)
    hopper.hopper_kernel(__file__, "spread")[grid, _THREADS](
        *(ks.strided(tokens), tokens.stride(0), places, rows, width, top_k),
        template=x.dtype,
        aligned={0: 16, 3: 16},
        pdl=True,
    )
    rows = grouped_gemm(grouped_gemm(rows, up, ends, swiglu=True), down, ends)
    y = x.new_empty(x.shape)
    hopper.hopper_kernel(__file__, "combine")[grid, _THREADS](
        rows, places, weights, y, width, top_k, template=x.dtype, aligned={0: 16, 3: 16}, pdl=True
    )
    return y


KERNEL_META = hopper.meta("fused_moe", "moe")


def _config(tokens: int, width: int, inner: int, experts: int, top_k: int, **more: Any) -> Config:
    label = f"{tokens}-tokens-{experts}-of-{width}x{inner}-top{top_k}"
    sizes = {"tokens": tokens, "width": width, "inner": inner, "experts": experts, "top_k": top_k}
    return {"label": label, **sizes, **more}


CONFIGS = [
    _config(37, 136, 72, 12, 3),
    _config(0, 64, 64, 4, 2),
    _config(3, 64, 64, 4, 0),
    _config(2, 2056, 8, 40, 1, dtype="float16"),
    _config(150, 72, 37, 4, 2, dtype="float16"),
    _config(1, 2048, 768, 128, 8, large=True),
    _config(1031, 2048, 768, 128, 8, large=True),
    _config(9001, 520, 203, 300, 5, dtype="float16", large=True),
]
BENCH_CONFIGS = [_config(tokens, 2048, 768, 128, 8) for tokens in (16, 128, 512, 4096)]


def get_kernel(top_k: int) -> Any:
    return lambda x, logits, up, down: fused_moe(x, logits, up, down, top_k)


def _logits(tokens: int, experts: int) -> torch.Tensor:
    """Some experts are far more popular than others, and the second gets no token."""
    normal = torch.randn(1 + tokens, experts, generator=torch.Generator().manual_seed(0))
    normal[0, 1] = -200
    return normal[1:] + 0.5 * normal[0]


def prepare_data(
    tokens: int, width: int, inner: int, experts: int, dtype: str = "bfloat16"
) -> Data:
    return {
        "x": random((tokens, width), dtype),
        "logits": _logits(tokens, experts).to(device()),
        "up": cases.weights((experts, 2 * inner, width), dtype),
        "down": cases.weights((experts, width, inner), dtype),
    }


def check_correctness(outputs: Data, top_k: int) -> None:
    """The two roundings on the way add up as independent errors, and may reach six deviations."""
    x, info = outputs["x"], torch.finfo(outputs["x"].dtype)
    best, ids = outputs["logits"].double().sort(descending=True, stable=True)
    weights, ids = best[:, :top_k].softmax(-1), ids[:, :top_k]
    exact, slack, variance = torch.zeros(3, *x.shape, dtype=torch.float64, device=x.device)
    for expert, (up, down) in enumerate(zip(outputs["up"], outputs["down"], strict=True)):
        tokens, choice = (ids == expert).nonzero(as_tuple=True)
        inner, inner_slack = cases.swiglu(cases.product(x[tokens], up))
        outer, outer_slack = cases.product(inner, down)
        inner_error = info.eps / 2 * inner.abs() + inner_slack
        squares = inner_error.square() @ down.double().square().T + (info.eps / 2 * outer).square()
        weight = weights[tokens, choice, None]
        exact[tokens] += weight * outer
        slack[tokens] += weight * (outer_slack + 1e-5 * outer.abs() + info.tiny * info.eps)
        variance[tokens] += weight.square() * squares / 3
    assert outputs["out"].dtype == x.dtype, "wrong dtype"
    assert_rounded(outputs["out"], exact, slack + 6 * variance.sqrt())


def get_dynamic_shapes() -> dict[str, Any]:
    return cases.dynamic_rows("x", "logits")


def get_baselines(experts: int, top_k: int) -> dict[str, Any]:
    def layer(x: torch.Tensor, logits: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> Any:
        best, ids = logits.topk(top_k)
        sorted_ids, order = ids.flatten().sort()
        bounds = torch.arange(experts, device=x.device)
        ends = torch.searchsorted(sorted_ids, bounds, right=True, out_int32=True)
        gate, value = F.grouped_mm(x[order // top_k], up.mT, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * value, down.mT, offs=ends)
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (-1, top_k))
        return (best.softmax(-1).to(x.dtype)[:, None] @ by_token)[:, 0]

    return {"torch._grouped_mm": layer}


def get_work(tokens: int, width: int, inner: int, experts: int, top_k: int) -> dict[str, int]:
    """Only the chosen experts' weights are read."""
    used, weights = len(_logits(tokens, experts).topk(top_k).indices.unique()), 3 * width * inner
    moved = 2 * (used * weights + 2 * tokens * width) + 4 * tokens * experts
    return {"bytes": moved, "flops": 2 * tokens * top_k * weights}
