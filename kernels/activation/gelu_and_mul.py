"""GeGLU's activation."""

from typing import Any

import torch
import torch.nn.functional as F

from .._shared import row_cases as cases
from .._shared.gated import check_gated, gated_data, launch_gated
from .._shared.jitting import forward_only
from .._shared.launching import require

KERNEL_META = cases.meta("gelu_and_mul", "activation")
CONFIGS = [
    *cases.configs(),
    cases.config(4, 0),
    cases.config(70, 1001, "float32", special=True, approximate="tanh"),
    cases.config(300, 8192, approximate="tanh"),
]
BENCH_CONFIGS = [
    *cases.bench_configs(),
    *(cases.config(rows, 4096, approximate="tanh") for rows in (16, 32768)),
]


@forward_only
def gelu_and_mul(x: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    """gelu(x[..., :n], approximate) * x[..., n:] for a last dimension of 2n, rounded once."""
    require(
        approximate in ("none", "tanh"), f'approximate is "none" or "tanh", got {approximate!r}'
    )
    return launch_gated(__file__, "gelu_and_mul", x, approximate == "tanh")


def get_kernel(**_: Any) -> Any:
    return gelu_and_mul


def prepare_data(approximate: str = "none", **cfg: Any) -> cases.Data:
    return gated_data(**cfg) | {"approximate": approximate}


def check_correctness(outputs: cases.Data, approximate: str = "none", **_: Any) -> None:
    check_gated(outputs, lambda gates: F.gelu(gates, approximate=approximate))


def get_baselines(width: int, approximate: str = "none", **_: Any) -> dict[str, Any]:
    def eager(x: torch.Tensor) -> Any:
        return F.gelu(x[:, :width], approximate=approximate) * x[:, width:]

    def liger(gates: torch.Tensor, values: torch.Tensor) -> Any:
        from liger_kernel.ops import LigerGELUMulFunction

        return LigerGELUMulFunction.apply(gates, values)

    return cases.baselines(eager, **({"liger": liger} if approximate == "tanh" else {}))
