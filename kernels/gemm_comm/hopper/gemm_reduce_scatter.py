"""A linear layer whose depth is divided among ranks, and whose result's rows are."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._shared import hopper
from ..._shared.hopper import matmul_cases as cases
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require
from ..._shared.row_cases import Data
from . import _exchange, _exchange_cases
from ._exchange import TILING


@forward_only
def gemm_reduce_scatter(
    x: torch.Tensor,
    weight: torch.Tensor,
    buffers: Sequence[torch.Tensor],
    rank: int | None,
    multiprocessors: int | None = None,
    timeout_us: int = 10_000_000,
) -> torch.Tensor:
    """This rank's share of the rows of `x @ weight.T`, summed over all ranks.

    `x` is `[ranks * rows, depth]`, `weight` is `[width, depth]` and the result is `[rows, width]`,
    all bfloat16 or all float16. The other ranks' products are rounded to that on their way, and
    added in float32 in a fixed order. `depth` may differ between ranks.

    `buffers` has each rank's buffer of `gemm_reduce_scatter.buffer_bytes(ranks, rows, width)`
    bytes, zeroed once. docs/hopper.md has the rules for them, and for the other arguments.
    """
    group = _exchange.group_of(buffers, rank, multiprocessors, timeout_us)
    left, right = _exchange.operands(group, x, weight)
    require(x.shape[-2] % group.ranks == 0, "the rows of x must divide evenly among the ranks")
    rows, width = x.shape[-2] // group.ranks, weight.shape[-2]
    y = x.new_empty(*group.leading, rows, width)
    _exchange.launch(
        *(hopper.hopper_kernel(__file__, "gemm_reduce_scatter"), group, (left, right, y)),
        exchanged=(rows, width),
        packets=_packets(rows, width),
        blocks=group.ranks * TILING.tiles(rows, width, False),
    )
    return y


def _packets(rows: Any, width: Any) -> Any:
    return ceil_div(rows, 16) * TILING.across(width, False)


def buffer_bytes(ranks: int, rows: int, width: int) -> int:
    """Enough for results of up to `[rows, width]` on each rank."""
    return int(_exchange.buffer_bytes(ranks, _packets(rows, width)))


vars(gemm_reduce_scatter).update(buffer_bytes=buffer_bytes)

KERNEL_META = hopper.meta("gemm_reduce_scatter", "gemm_comm")
CONFIGS = _exchange_cases.configs()
BENCH_CONFIGS = [_exchange_cases.config(n, 4096 // n, 4096, 14336 // n) for n in (2, 4)]


def get_kernel() -> Any:
    return lambda x, weight, buffers: gemm_reduce_scatter(x, weight, buffers, None)


def prepare_data(ranks: int, rows: int, width: int, depth: int, **cfg: Any) -> Data:
    size = buffer_bytes(ranks, rows, width)
    return _exchange_cases.prepare((ranks, ranks * rows, depth), width, size, **cfg)


def check_correctness(outputs: Data, ranks: int, rows: int, width: int) -> None:
    x, out = outputs["x"].unflatten(1, (ranks, rows)), outputs["out"]
    assert (len(out), out.dtype) == (ranks, x.dtype), "wrong form"
    info = torch.finfo(x.dtype)
    for rank in range(ranks):

        def exact(part: slice, rank: int = rank) -> cases.Exact:
            pairs = zip(x[:, rank, part], outputs["weight"], strict=True)
            sums, slack = map(torch.stack, zip(*(cases.product(*p) for p in pairs), strict=True))
            rounding = info.eps / 2 * (sums.abs() + slack) + info.tiny * info.eps
            rounding[rank] = 0
            return sums.sum(0), (1 + info.eps) * (slack + rounding).sum(0)

        cases.check_rows(out[rank], (rows, width), exact)


def get_baselines() -> dict[str, Any]:
    return {"cuBLAS and a sum": lambda x, weight: torch.bmm(x, weight.mT).sum(0)}


def get_work(ranks: int, rows: int, width: int, depth: int) -> dict[str, int]:
    moved = 2 * ranks * ((ranks * rows + width) * depth + (2 * ranks - 1) * rows * width)
    return {"bytes": moved, "flops": 2 * ranks**2 * rows * width * depth}
