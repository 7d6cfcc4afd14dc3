"""SwiGLU's activation."""

from typing import Any

import torch
import torch.nn.functional as F

from .._shared import row_cases as cases
from .._shared.gated import check_gated, gated_data, launch_gated
from .._shared.jitting import forward_only

KERNEL_META = cases.meta("silu_and_mul", "activation")
CONFIGS = [*cases.configs(), cases.config(4, 0)]
BENCH_CONFIGS = cases.bench_configs()

prepare_data = gated_data


@forward_only
def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """silu(x[..., :n]) * x[..., n:] for a last dimension of 2n, rounded once."""
    return launch_gated(__file__, "silu_and_mul", x)


def get_kernel(**_: Any) -> Any:
    return silu_and_mul


def check_correctness(outputs: cases.Data, **_: Any) -> None:
    check_gated(outputs, F.silu)


def get_baselines(width: int, **_: Any) -> dict[str, Any]:
    def liger(gates: torch.Tensor, values: torch.Tensor) -> Any:
        from liger_kernel.ops import LigerSiLUMulFunction

        return LigerSiLUMulFunction.apply(gates, values)

    return cases.baselines(lambda x: F.silu(x[:, :width]) * x[:, width:], liger=liger)
