"""A linear layer whose weights are NVFP4."""

from typing import Any

import torch
import torch.nn.functional as F

import kernship as ks

from ..._shared import hopper
from ..._shared.hopper import matmul
from ..._shared.hopper import matmul_cases as cases
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
from ..._shared.row_cases import Data, device, random
from ._skinny import Skinny, skinny_case

_PLANS = (
    Skinny(128, 8, 4, 2, 2),
    Skinny(128, 16, 4, 2, 2),
    Skinny(128, 32, 6),
    Skinny(128, 64, 4),
    Skinny(128, 128, 2),
)
_BLOCK, _STAGE_DEPTH = 16, 256


@forward_only
def gemm_nvfp4(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ (weight * scales * global_scale).T + bias`. It is made for few rows, and takes any.

    `x` is `[..., depth]` in bfloat16 or float16, with `depth` a multiple of 16. `weight` is
    `[width, depth / 2]` in uint8: two e2m1 codes a byte, the first in the low half. `scales` is
    `[width, depth / 16]` in float8_e4m3fn, row by row and not interleaved as for Blackwell.
    `global_scale` is one float32. The weights are not rounded, and `x` is not quantised.
    """
    left = matmul.left_operand("x", x)
    rows, depth = left.shape
    require(depth % _BLOCK == 0, f"the last dimension of x must be a multiple of {_BLOCK}")
    codes = matmul.right_operand("weight", weight, torch.uint8, depth // 2)
    width = weight.shape[0]
    require_tensor("scales", scales, torch.float8_e4m3fn, [width, depth // _BLOCK])
    scales = hopper.for_tma(scales)
    if global_scale is not None:
        require_tensor("global_scale", global_scale, torch.float32)
        require(global_scale.numel() == 1, "global_scale must have one element")
    if bias is not None:
        require_tensor("bias", bias, x.dtype, [width])
        bias = bias.contiguous()
    y = x.new_empty(*x.shape[:-1], width)

    def case(plan: Skinny) -> Any:
        maps = (
            matmul.operand_map(left, plan.tokens),
            matmul.operand_map(codes, plan.rows),
            ks.tensor_map(scales, (plan.rows, 16), read_only=True),
        )
        return skinny_case(
            *(hopper.hopper_kernel(__file__, "gemm_nvfp4"), plan, (*maps, global_scale, bias), y),
            tokens=rows,
            blocks=ceil_div(depth, _STAGE_DEPTH),
            stage_bytes=(128 + 16) * plan.rows + 2 * _STAGE_DEPTH * plan.tokens,
            assume=() if plan is _PLANS[-1] else rows <= plan.tokens,
        )

    ks.first_of(*map(case, _PLANS))
    return y


KERNEL_META = hopper.meta("gemm_nvfp4", "gemm")
CONFIGS = [
    cases.config(5, 200, 528, bias=True),
    cases.config(0, 64, 256),
    cases.config(1, 1, 16, dtype="float16"),
    cases.config(1, 120, 3344),
    cases.config(16, 131, 2048, dtype="float16", bias=True),
    cases.config(17, 56, 1280),
    cases.config(50, 136, 2320),
    cases.config(200, 140, 304, dtype="float16"),
    cases.config(16, 8192, 8192, large=True),
    cases.config(1, 5003, 14352, dtype="float16", bias=True, large=True),
    cases.config(1025, 1032, 1008, large=True),
]
BENCH_CONFIGS = [cases.config(rows, 8192, 8192) for rows in (1, 4, 16, 64, 128)]


def get_kernel() -> Any:
    return gemm_nvfp4


def prepare_data(
    rows: int, width: int, depth: int, dtype: str = "bfloat16", bias: bool = False
) -> Data:
    spread = 64 + 384 * torch.rand(width, depth // _BLOCK, device=device())
    data = {
        "x": random((rows, depth), dtype),
        "weight": torch.randint(256, (width, depth // 2), dtype=torch.uint8, device=device()),
        "scales": spread.to(torch.float8_e4m3fn),
        "global_scale": torch.tensor(depth**-0.5 / 800, device=device()),
        "bias": random((width,), dtype) if bias else None,
    }
    return data | {"dequantised": _dequantised(data).to(getattr(torch, dtype))}


def _dequantised(data: Data) -> torch.Tensor:
    packed = data["weight"]
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device).double()
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    values = torch.cat([magnitudes, -magnitudes])[codes.long()]
    scales: torch.Tensor = data["scales"].double() * data["global_scale"].double()
    return values * scales.repeat_interleave(_BLOCK, 1)


def check_correctness(outputs: Data, rows: int, width: int) -> None:
    x, weight, bias = outputs["x"], _dequantised(outputs), outputs["bias"]
    assert outputs["out"].dtype == x.dtype, "wrong dtype"
    cases.check_rows(outputs["out"], (rows, width), lambda at: cases.product(x[at], weight, bias))


def get_dynamic_shapes() -> dict[str, Any]:
    return cases.dynamic_rows("x")


def get_baselines() -> dict[str, Any]:
    return {"cuBLAS bf16": lambda x, dequantised, bias: F.linear(x, dequantised, bias)}


def get_work(rows: int, width: int, depth: int) -> dict[str, int]:
    moved = width * depth * 9 // 16 + 2 * rows * (depth + width)
    return {"bytes": moved, "flops": 2 * rows * width * depth}
