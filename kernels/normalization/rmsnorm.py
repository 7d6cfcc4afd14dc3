"""Root-mean-square normalisation."""

from typing import Any

import torch
import torch.nn.functional as F

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import require_tensor
from .._shared.row_plans import Work
from .._shared.rows import as_rows, launch_rows

KERNEL_META = cases.meta("rmsnorm", "normalization")
CONFIGS = [*cases.configs(), cases.config(4, 0)]
BENCH_CONFIGS = cases.bench_configs()


@forward_only
def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """x / sqrt(mean(x^2) + eps) * weight over the last dimension, rounded once."""
    rows = as_rows("x", x)
    require_tensor("weight", weight, x.dtype, x.shape[-1:])
    y = x.new_empty(x.shape)
    arguments = (rows, rows.stride(0), weight.contiguous(), y, float(eps))
    launch_rows(__file__, "rmsnorm", Work.WEIGH, rows, arguments)
    return y


def reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def get_kernel(**_: Any) -> Any:
    return rmsnorm


def prepare_data(**cfg: Any) -> cases.Data:
    return {"x": cases.matrix(**cfg), "weight": cases.random([cfg["width"]], **cfg), "eps": 1e-6}


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    for part in cases.chunks(rows, width):
        exact = reference(outputs["x"][part].double(), outputs["weight"].double(), outputs["eps"])
        cases.assert_rounded(outputs["out"][part], exact, 0)


def get_baselines(**_: Any) -> dict[str, Any]:
    def liger(x: torch.Tensor, weight: torch.Tensor, eps: float) -> Any:
        from liger_kernel.ops import LigerRMSNormFunction

        return LigerRMSNormFunction.apply(x, weight, eps)

    return cases.baselines(
        lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps), liger=liger
    )
