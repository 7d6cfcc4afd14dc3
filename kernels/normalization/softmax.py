"""Softmax over the last dimension."""

from typing import Any

import torch

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.row_plans import Work
from .._shared.rows import as_rows, launch_rows

KERNEL_META = cases.meta("softmax", "normalization")
CONFIGS = [*cases.configs(), cases.config(4, 0)]
BENCH_CONFIGS = cases.bench_configs()


@forward_only
def softmax(x: torch.Tensor) -> torch.Tensor:
    """As torch.softmax(x, -1): a row with a NaN, with +inf, or of -inf alone gives NaNs."""
    rows, y = as_rows("x", x), x.new_empty(x.shape)
    launch_rows(__file__, "softmax", Work.NORMALISE, rows, (rows, rows.stride(0), y))
    return y


def get_kernel(**_: Any) -> Any:
    return softmax


def prepare_data(**cfg: Any) -> cases.Data:
    return {"x": cases.matrix(**cfg)}


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    for part in cases.chunks(rows, width):
        cases.assert_rounded(outputs["out"][part], outputs["x"][part].double().softmax(-1), 0)


def get_baselines(**_: Any) -> dict[str, Any]:
    def liger(x: torch.Tensor) -> Any:
        from liger_kernel.ops import LigerSoftmaxFunction

        return LigerSoftmaxFunction.apply(x)

    return cases.baselines(lambda x: x.softmax(-1), liger=liger)
