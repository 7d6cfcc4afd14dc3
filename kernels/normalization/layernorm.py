"""Layer normalisation."""

from typing import Any

import torch
import torch.nn.functional as F

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import require_tensor
from .._shared.row_plans import Work
from .._shared.rows import as_rows, launch_rows

KERNEL_META = cases.meta("layernorm", "normalization")
CONFIGS = [*cases.configs(), cases.config(4, 0), cases.config(37, 1001, unbiased=True)]
BENCH_CONFIGS = cases.bench_configs()


@forward_only
def layernorm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, eps: float = 1e-5
) -> torch.Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last dimension, rounded once."""
    rows = as_rows("x", x)
    require_tensor("weight", weight, x.dtype, x.shape[-1:])
    if bias is not None:
        require_tensor("bias", bias, x.dtype, x.shape[-1:])
        bias = bias.contiguous()
    y = x.new_empty(x.shape)
    arguments = (rows, rows.stride(0), weight.contiguous(), bias, y, float(eps))
    launch_rows(__file__, "layernorm", Work.WEIGH, rows, arguments, template=[bias is not None])
    return y


def normalised(x: torch.Tensor, eps: float) -> torch.Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()


def get_kernel(**_: Any) -> Any:
    return layernorm


def prepare_data(unbiased: bool = False, **cfg: Any) -> cases.Data:
    weight, bias = (cases.random([cfg["width"]], **cfg) for _ in range(2))
    return {
        "x": cases.matrix(**cfg),
        "weight": weight,
        "bias": None if unbiased else bias,
        "eps": 1e-5,
    }


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    bias, eps = outputs["bias"], outputs["eps"]
    for part in cases.chunks(rows, width):
        x = outputs["x"][part].double()
        exact = normalised(x, eps) * outputs["weight"] + (0 if bias is None else bias)
        cases.assert_rounded(outputs["out"][part], exact, cases.centring_slack(x, eps))


def get_baselines(**_: Any) -> dict[str, Any]:
    def eager(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> Any:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def liger(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> Any:
        from liger_kernel.ops import LigerLayerNormFunction

        return LigerLayerNormFunction.apply(x, weight, bias, eps)

    return cases.baselines(eager, liger=liger)
