"""The cross entropy of logits and class indices, forward only."""

from typing import Any

import torch
import torch.nn.functional as F

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import kernel_beside, require, require_tensor
from .._shared.row_plans import Work
from .._shared.rows import as_rows, launch_rows

KERNEL_META = cases.meta("cross_entropy", "loss")
CONFIGS = [
    *cases.configs(),
    *(cases.config(rows, 1000, reduction=how) for rows in (0, 3001) for how in ("mean", "sum")),
]
BENCH_CONFIGS = [*cases.bench_configs(), cases.config(8192, 128256, reduction="mean")]


@forward_only
def cross_entropy(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> torch.Tensor:
    """As F.cross_entropy, with classes in the last dimension and the result in float32.

    `target` is int64 or int32. One that is neither a class nor `ignore_index` gives NaN.
    """
    rows = as_rows("logits", logits)
    require_tensor("target", target, (torch.int64, torch.int32), logits.shape[:-1])
    require(reduction in ("mean", "sum", "none"), f"there is no reduction {reduction!r}")
    target, losses = target.contiguous(), logits.new_empty(target.shape, dtype=torch.float32)
    arguments = (rows, rows.stride(0), target, losses, ignore_index)
    launch_rows(__file__, "cross_entropy", Work.REDUCE, rows, arguments, template=[target.dtype])
    if reduction == "none":
        return losses
    result = losses.new_empty(())
    kernel_beside(__file__, "total_loss")[1, 1024](
        losses, target, result, ignore_index, len(rows), reduction == "mean", template=target.dtype
    )
    return result


def get_kernel(**_: Any) -> Any:
    return cross_entropy


def prepare_data(reduction: str = "none", **cfg: Any) -> cases.Data:
    target = torch.randint(cfg["width"], (cfg["rows"],), device=cases.device())
    # Few, since a kernel could skip these rows.
    target[9::1000] = -100
    return {"logits": cases.matrix(**cfg), "target": target, "reduction": reduction}


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    logits, target, reduction = outputs["logits"], outputs["target"], outputs["reduction"]
    parts = cases.chunks(rows, width)
    exact = torch.cat(
        [F.cross_entropy(logits[p].double(), target[p], reduction="none") for p in parts]
    )
    if reduction != "none":
        exact = exact.sum() / ((target != -100).sum() if reduction == "mean" else 1)
    cases.assert_rounded(outputs["out"], exact)


def get_baselines(reduction: str = "none", **_: Any) -> dict[str, Any]:
    def eager(logits: torch.Tensor, target: torch.Tensor) -> Any:
        return F.cross_entropy(logits, target, reduction=reduction)

    def liger(logits: torch.Tensor, target: torch.Tensor) -> Any:
        from liger_kernel.transformers.functional import liger_cross_entropy

        return liger_cross_entropy(logits, target, reduction=reduction)

    return cases.baselines(eager, liger=liger)
