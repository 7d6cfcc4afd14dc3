"""The first half of a gated MLP."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from ..._shared import hopper
from ..._shared.hopper import matmul_cases as cases
from ..._shared.jitting import forward_only
from ...activation.silu_and_mul import silu_and_mul
from . import _linear


@forward_only
def gemm_swiglu(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`silu_and_mul(gemm(x, weight, bias))`, with no rounding between the two.

    `weight` is `[2 * width, depth]`: the gates' rows, then the values'.
    """
    return _linear.linear(x, weight, bias, gated=True)


KERNEL_META = hopper.meta("gemm_swiglu", "gemm")
CONFIGS = _linear.configs()
BENCH_CONFIGS = [cases.config(rows, 14336, 4096) for rows in (1, 16, 128, 1024, 4096)]

prepare_data = functools.partial(_linear.prepare, True)
check_correctness = functools.partial(_linear.check, True)
get_work = functools.partial(_linear.work, True)


def get_kernel() -> Any:
    return gemm_swiglu


def get_dynamic_shapes() -> dict[str, Any]:
    return cases.dynamic_rows("x")


def get_baselines() -> dict[str, Any]:
    return {"cuBLAS+silu_and_mul": lambda x, weight, bias: silu_and_mul(F.linear(x, weight, bias))}
