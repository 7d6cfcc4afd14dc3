"""A linear layer."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from ..._shared import hopper
from ..._shared.hopper import matmul_cases as cases
from ..._shared.jitting import forward_only
from . import _linear


@forward_only
def gemm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once.

    `x` is `[..., depth]`, `weight` is `[width, depth]` and `bias` is `[width]`, all bfloat16 or all
    float16. The result is the same from run to run.
    """
    return _linear.linear(x, weight, bias, gated=False)


KERNEL_META = hopper.meta("gemm", "gemm")
CONFIGS = _linear.configs()
BENCH_CONFIGS = [
    *(cases.config(n, n, n) for n in (2048, 4096, 8192)),
    *(cases.config(rows, *layer) for rows in (1, 16, 128) for layer in cases.LLAMA_8B),
    *(cases.config(4096, *layer) for layer in cases.LLAMA_8B if layer != (4096, 4096)),
    cases.config(4096, 4096, 4096, dtype="float16", bias=True),
]

prepare_data = functools.partial(_linear.prepare, False)
check_correctness = functools.partial(_linear.check, False)
get_work = functools.partial(_linear.work, False)


def get_kernel() -> Any:
    return gemm


def get_dynamic_shapes() -> dict[str, Any]:
    return cases.dynamic_rows("x")


def get_baselines() -> dict[str, Any]:
    return {"cuBLAS": lambda x, weight, bias: F.linear(x, weight, bias)}
