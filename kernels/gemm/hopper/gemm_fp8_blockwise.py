"""A linear layer in e4m3, with DeepSeek-V3's block scales."""

from typing import Any

import torch
import torch.nn.functional as F

import kernship as ks

from ..._shared import hopper
from ..._shared.hopper import matmul
from ..._shared.hopper import matmul_cases as cases
from ..._shared.hopper.matmul import LOW, PAIRED, SQUARE, Tiling
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
from ..._shared.row_cases import Data, device

_BLOCK = 128
_FP8 = torch.float8_e4m3fn
_TILINGS = (PAIRED, SQUARE._replace(stages=5), LOW)


def _scale_bytes(tiling: Tiling) -> int:
    return 4 * (tiling.rows + 2) * tiling.stages


@forward_only
def gemm_fp8_blockwise(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`(x * x_scales) @ (weight * weight_scales).T` in `dtype`, bfloat16 or float16.

    `x` is `[..., depth]` and `weight` is `[width, depth]`, in float8_e4m3fn. The scales are
    float32: one for each 128 elements of a row of `x`, as `quantize_fp8(x, 128)` gives them, and
    one for each 128x128 block of `weight`. Blocks at the edges may be short.
    """
    left = matmul.left_operand("x", x, _FP8)
    rows, depth = left.shape
    right = matmul.right_operand("weight", weight, _FP8, depth)
    width, blocks = weight.shape[0], ceil_div(depth, _BLOCK)
    require_tensor("x_scales", x_scales, torch.float32, [*x.shape[:-1], blocks])
    require_tensor("weight_scales", weight_scales, torch.float32, [ceil_div(width, _BLOCK), blocks])
    require(x_scales.numel() < 2**31, "x may have at most 2^31 scales")
    require(dtype in hopper.HALVES, f"dtype must be torch.bfloat16 or torch.float16, got {dtype}")
    y = x.new_empty(*x.shape[:-1], width, dtype=dtype)
    scales = x_scales.contiguous(), weight_scales.contiguous()

    def case(tiling: Tiling, condition: Any) -> Any:
        kernel = hopper.hopper_kernel(__file__, "gemm_fp8_blockwise")
        return matmul.tiled_case(
            *(kernel, tiling, (left, right, y), scales),
            more_bytes=_scale_bytes(tiling),
            assume=condition,
        )

    ks.first_of(*(case(*choice) for choice in matmul.by_speed(_TILINGS, rows, width)))
    return y


KERNEL_META = hopper.meta("gemm_fp8_blockwise", "gemm")
CONFIGS = [
    cases.config(37, 200, 336),
    cases.config(0, 128, 128),
    cases.config(1, 1, 1, dtype="float16"),
    cases.config(3, 700, 1300),
    cases.config(515, 456, 656),
    cases.config(257, 251, 75, dtype="float16"),
    cases.config(600, 120, 912),
    cases.config(16, 7168, 2048, large=True),
    cases.config(1025, 1032, 1000, dtype="float16", large=True),
    cases.config(4099, 4104, 4112, large=True),
]
BENCH_CONFIGS = [
    *(cases.config(n, n, n) for n in (2048, 4096, 8192)),
    *(cases.config(rows, 7168, 2048) for rows in (16, 128, 4096)),
]


def get_kernel(dtype: str = "bfloat16") -> Any:
    def run(
        x: torch.Tensor, x_scales: torch.Tensor, weight: torch.Tensor, weight_scales: torch.Tensor
    ) -> Any:
        return gemm_fp8_blockwise(x, x_scales, weight, weight_scales, getattr(torch, dtype))

    return run


def prepare_data(rows: int, width: int, depth: int) -> Data:
    def values(count: int) -> torch.Tensor:
        return (100 * torch.randn(count, depth, device=device())).clamp(-448, 448).to(_FP8)

    def scales(count: int, size: float) -> torch.Tensor:
        return size * (0.5 + torch.rand(count, ceil_div(depth, _BLOCK), device=device()))

    x, x_scales = values(rows), scales(rows, 0.01)
    weight, weight_scales = values(width), scales(ceil_div(width, _BLOCK), 0.01 * depth**-0.5)
    return {
        "x": x,
        "x_scales": x_scales,
        "weight": weight,
        "weight_scales": weight_scales,
        "x_bf16": _scaled(x, x_scales, 1).bfloat16(),
        "weight_bf16": _scaled(weight, weight_scales, _BLOCK).bfloat16(),
    }


def _scaled(values: torch.Tensor, scales: torch.Tensor, height: int) -> torch.Tensor:
    spread = scales.double().repeat_interleave(height, 0).repeat_interleave(_BLOCK, 1)
    return values.double() * spread[: values.shape[0], : values.shape[1]]


def check_correctness(outputs: Data, rows: int, width: int, dtype: str = "bfloat16") -> None:
    weight = _scaled(outputs["weight"], outputs["weight_scales"], _BLOCK)

    def exact(part: slice) -> cases.Exact:
        x = _scaled(outputs["x"][part], outputs["x_scales"][part], 1)
        return cases.product(x, weight, bits=10)

    assert outputs["out"].dtype == getattr(torch, dtype), "wrong dtype"
    cases.check_rows(outputs["out"], (rows, width), exact)


def get_dynamic_shapes() -> dict[str, Any]:
    return cases.dynamic_rows("x", "x_scales")


def get_baselines() -> dict[str, Any]:
    return {"cuBLAS bf16": lambda x_bf16, weight_bf16: F.linear(x_bf16, weight_bf16)}


def get_work(rows: int, width: int, depth: int) -> dict[str, int]:
    scales = 4 * (rows + ceil_div(width, _BLOCK)) * ceil_div(depth, _BLOCK)
    moved = (rows + width) * depth + scales + 2 * rows * width
    return {"bytes": moved, "flops": 2 * rows * width * depth}
