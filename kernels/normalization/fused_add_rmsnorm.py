"""A residual connection and the normalisation after it."""

from typing import Any

import torch
import torch.nn.functional as F

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import require_tensor
from .._shared.row_plans import Work
from .._shared.rows import as_rows, launch_rows
from .rmsnorm import reference

KERNEL_META = cases.meta("fused_add_rmsnorm", "normalization")
CONFIGS = [*cases.configs(), cases.config(4, 0)]
BENCH_CONFIGS = cases.bench_configs()


@forward_only
def fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """(rmsnorm(total, weight, eps), total), where total is x + residual in their dtype."""
    rows = as_rows("x", x)
    require_tensor("residual", residual, x.dtype, x.shape)
    require_tensor("weight", weight, x.dtype, x.shape[-1:])
    others, y, total = as_rows("residual", residual), x.new_empty(x.shape), x.new_empty(x.shape)
    launch_rows(
        __file__,
        "fused_add_rmsnorm",
        Work.WEIGH,
        rows,
        (rows, rows.stride(0), others, others.stride(0), weight.contiguous(), y, total, float(eps)),
        streams=2,
        multiples=[others.stride(0)],
        aligned=(5, 6),
    )
    return y, total


def get_kernel(**_: Any) -> Any:
    return fused_add_rmsnorm


def prepare_data(**cfg: Any) -> cases.Data:
    x = cases.matrix(**cfg)
    weight = cases.random([cfg["width"]], **cfg)
    return {"x": x, "residual": cases.random(x.shape, cfg["dtype"]), "weight": weight, "eps": 1e-6}


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    for part in cases.chunks(rows, width):
        total = outputs["out1"][part]
        cases.assert_rounded(total, outputs["x"][part].double() + outputs["residual"][part], 0)
        exact = reference(total.double(), outputs["weight"].double(), outputs["eps"])
        cases.assert_rounded(outputs["out0"][part], exact, 0)


def get_baselines(**_: Any) -> dict[str, Any]:
    def eager(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> Any:
        total = x + residual
        return F.rms_norm(total, weight.shape, weight, eps), total

    def liger(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> Any:
        from liger_kernel.ops import LigerFusedAddRMSNormFunction

        return LigerFusedAddRMSNormFunction.apply(x, residual, weight, eps)

    return cases.baselines(eager, liger=liger)
