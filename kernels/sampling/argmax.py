"""Greedy sampling."""

from typing import Any

import torch

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import require
from .._shared.row_plans import Work
from .._shared.rows import as_rows, launch_rows

KERNEL_META = cases.meta("argmax", "sampling")
CONFIGS = cases.configs()
BENCH_CONFIGS = [*cases.bench_configs(), *(cases.config(rows, 131072) for rows in (1, 256))]


@forward_only
def argmax(x: torch.Tensor) -> torch.Tensor:
    """As torch.argmax(x, -1): the first of equal values, with NaN the greatest."""
    rows = as_rows("x", x)
    require(x.shape[-1] > 0, "the last dimension of x must not be empty")
    columns = x.new_empty(x.shape[:-1], dtype=torch.int64)
    launch_rows(__file__, "argmax", Work.REDUCE, rows, (rows, rows.stride(0), columns))
    return columns


def get_kernel(**_: Any) -> Any:
    return argmax


def prepare_data(**cfg: Any) -> cases.Data:
    x = cases.matrix(**cfg)
    if cfg.get("special"):
        x[0, ::2] = -0.0
    return {"x": x}


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    for part in cases.chunks(rows, width):
        torch.testing.assert_close(outputs["out"][part], outputs["x"][part].double().argmax(-1))


def get_baselines(**_: Any) -> dict[str, Any]:
    return cases.baselines(lambda x: x.argmax(-1))
