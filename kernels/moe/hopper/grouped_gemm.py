"""A linear layer for each expert, on rows that are sorted by expert."""

from typing import Any

import torch
import torch.nn.functional as F

import kernship as ks

from ..._shared import hopper
from ..._shared.hopper import matmul
from ..._shared.hopper import matmul_cases as cases
from ..._shared.hopper.matmul import Tiling
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
from ..._shared.row_cases import Data, assert_rounded, device, random

# Each with the most rows that a group may have on average. With few, time goes to reading weights:
# low tiles waste less of L2's bandwidth, and narrow ones leave a shorter tail.
_TILINGS = ((Tiling(1, 128, 8, 2), 2), (Tiling(1, 256, 5, 2), 32), (Tiling(2, 256, 4, 2), None))


@forward_only
def grouped_gemm(
    x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor, swiglu: bool = False
) -> torch.Tensor:
    """`x[ends[g - 1]:ends[g]] @ weights[g].T` for each group g, which may be empty.

    `x` is `[rows, depth]` and `weights` is `[groups, width, depth]`, in bfloat16 or float16. `ends`
    is `[groups]` in int32 and stays on the device. An end is clamped between the one before and
    `rows`, and rows past the last give zeros. With `swiglu`, each product is `gemm_swiglu`'s.
    """
    left = matmul.left_operand("x", x)
    require(x.dim() == 2, f"x must have 2 dimensions, got {x.dim()}")
    rows, depth = left.shape
    right = matmul.right_operand("weights", weights, x.dtype, depth, rank=3)
    groups, width = weights.shape[0], matmul.result_width("weights", weights, swiglu)
    require(groups >= 1, "weights must have at least one group")
    require_tensor("ends", ends, torch.int32, [groups])
    y, more = x.new_empty(rows, width), (ends.contiguous(), groups)

    def case(tiling: Tiling, average: int | None) -> Any:
        down = torch.sym_min(ceil_div(rows, tiling.rows) + groups, rows)
        return matmul.tiled_case(
            *(hopper.hopper_kernel(__file__, "grouped_gemm"), tiling, (left, right, y), more),
            gated=swiglu,
            tiles=down * tiling.across(width, swiglu),
            assume=() if average is None else rows <= average * groups,
        )

    ks.first_of(*(case(*choice) for choice in _TILINGS))
    return y


KERNEL_META = hopper.meta("grouped_gemm", "moe")
CONFIGS = [
    cases.config(150, 264, 136, groups=7),
    cases.config(0, 64, 64, groups=3),
    cases.config(1, 1, 1, groups=1, dtype="float16"),
    cases.config(45, 136, 72, groups=100),
    cases.config(30, 72, 520, groups=32, swiglu=True),
    cases.config(200, 131, 75, groups=33, swiglu=True, dtype="float16"),
    cases.config(700, 264, 328, groups=5),
    cases.config(500, 136, 72, groups=4, swiglu=True, dtype="float16"),
    cases.config(200, 1536, 2048, groups=128, large=True),
    cases.config(3001, 771, 1001, groups=300, swiglu=True, large=True),
    cases.config(20001, 2056, 776, groups=64, large=True),
]
BENCH_CONFIGS = [
    cases.config(8 * tokens, *layer, groups=128)
    for tokens in (16, 128, 512, 4096)
    for layer in ((1536, 2048), (2048, 768))
]


def get_kernel(swiglu: bool = False) -> Any:
    return lambda x, weights, ends: grouped_gemm(x, weights, ends, swiglu)


def _ends(rows: int, groups: int) -> torch.Tensor:
    """The groups' sizes are log-normal, and every fifth is empty."""
    normal = torch.randn(groups, generator=torch.Generator().manual_seed(0))
    shares = normal.exp() * (torch.arange(groups) % 5 != 1)
    return (shares.cumsum(0) / shares.sum() * rows).round().int()


def prepare_data(
    rows: int, width: int, depth: int, groups: int, swiglu: bool = False, dtype: str = "bfloat16"
) -> Data:
    return {
        "x": random((rows, depth), dtype),
        "weights": cases.weights((groups, width * (1 + swiglu), depth), dtype),
        "ends": _ends(rows, groups).to(device()),
    }


def check_correctness(outputs: Data, rows: int, width: int, swiglu: bool = False) -> None:
    x, out, ends = outputs["x"], outputs["out"], outputs["ends"].tolist()
    assert (out.shape, out.dtype, ends[-1]) == ((rows, width), x.dtype, rows), "wrong form"
    for weight, begin, end in zip(outputs["weights"], [0, *ends], ends, strict=False):
        sums = cases.product(x[begin:end], weight)
        assert_rounded(out[begin:end], *(cases.swiglu(sums) if swiglu else sums))


def get_dynamic_shapes() -> dict[str, Any]:
    return cases.dynamic_rows("x")


def get_baselines() -> dict[str, Any]:
    return {"torch._grouped_mm": lambda x, weights, ends: F.grouped_mm(x, weights.mT, offs=ends)}


def get_work(
    rows: int, width: int, depth: int, groups: int, swiglu: bool = False
) -> dict[str, int]:
    """An empty group's weights are not read."""
    used = int(_ends(rows, groups).unique().count_nonzero())
    weights = width * (1 + swiglu) * depth
    return {"bytes": 2 * (used * weights + rows * (depth + width)), "flops": 2 * rows * weights}
