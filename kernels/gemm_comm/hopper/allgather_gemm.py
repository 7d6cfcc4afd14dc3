"""A linear layer whose width is divided among ranks, and whose input's rows are."""

from collections.abc import Sequence
from typing import Any

import torch

import kernship as ks

from ..._shared import hopper
from ..._shared.hopper import matmul
from ..._shared.hopper import matmul_cases as cases
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
from ..._shared.row_cases import Data, random
from . import _exchange, _exchange_cases
from ._exchange import TILING


@forward_only
def allgather_gemm(
    x: torch.Tensor,
    weight: torch.Tensor,
    buffers: Sequence[torch.Tensor],
    rank: int | None,
    bias: torch.Tensor | None = None,
    multiprocessors: int | None = None,
    timeout_us: int = 10_000_000,
) -> torch.Tensor:
    """`gemm` of all ranks' `x`, one below the other, with this rank's `weight` and `bias`.

    `x` is `[rows, depth]`, `weight` is `[width, depth]`, `bias` is `[width]` and the result is
    `[ranks * rows, width]`, all bfloat16 or all float16. `width` may differ between ranks.

    `buffers` has each rank's buffer of `allgather_gemm.buffer_bytes(ranks, rows, depth)` bytes,
    zeroed once. docs/hopper.md has the rules for them, and for the other arguments.
    """
    group = _exchange.group_of(buffers, rank, multiprocessors, timeout_us)
    left, right = _exchange.operands(group, x, weight)
    (rows, depth), width = x.shape[-2:], weight.shape[-2]
    require(width >= 1, "weight must have at least one row")
    require(group.ranks * left.shape[0] <= matmul.MAX_SIZE, "the result may have at most 2^30 rows")
    if bias is not None:
        require_tensor("bias", bias, x.dtype, [*group.leading, width])
        bias = bias.contiguous()
    y, packets = x.new_empty(*group.leading, group.ranks * rows, width), _packets(rows, depth)
    _exchange.launch(
        *(hopper.hopper_kernel(__file__, "allgather_gemm"), group, (left, right, y)),
        exchanged=(rows, depth),
        packets=packets,
        blocks=torch.sym_max(group.ranks * TILING.tiles(rows, width, False), packets // 3),
        more=(ks.strided(left), left.stride(0), depth, bias),
    )
    return y


def _packets(rows: Any, depth: Any) -> Any:
    return ceil_div(rows, TILING.rows) * TILING.groups * ceil_div(depth, 64)


def buffer_bytes(ranks: int, rows: int, depth: int) -> int:
    """Enough for an `x` of up to `[rows, depth]` on each rank."""
    return int(_exchange.buffer_bytes(ranks, _packets(rows, depth)))


vars(allgather_gemm).update(buffer_bytes=buffer_bytes)

KERNEL_META = hopper.meta("allgather_gemm", "gemm_comm")
CONFIGS = [*_exchange_cases.configs(), _exchange_cases.config(2, 20, 270, 2120, bias=True)]
BENCH_CONFIGS = [_exchange_cases.config(n, 4096 // n, 28672 // n, 4096) for n in (2, 4)]


def get_kernel() -> Any:
    return lambda x, weight, buffers, bias: allgather_gemm(x, weight, buffers, None, bias)


def prepare_data(
    ranks: int, rows: int, width: int, depth: int, bias: bool = False, **cfg: Any
) -> Data:
    size = buffer_bytes(ranks, rows, depth)
    data = _exchange_cases.prepare((ranks, rows, depth), width, size, **cfg)
    return data | {"bias": random((ranks, width), cfg.get("dtype", "bfloat16")) if bias else None}


def check_correctness(outputs: Data, ranks: int, rows: int, width: int) -> None:
    x, out = outputs["x"].flatten(0, 1), outputs["out"]
    assert (len(out), out.dtype) == (ranks, x.dtype), "wrong form"
    for rank, weight in enumerate(outputs["weight"]):
        bias = None if outputs["bias"] is None else outputs["bias"][rank]

        def exact(part: slice, weight: Any = weight, bias: Any = bias) -> cases.Exact:
            return cases.product(x[part], weight, bias)

        cases.check_rows(out[rank], (ranks * rows, width), exact)


def get_baselines() -> dict[str, Any]:
    return {"cuBLAS, nothing sent": lambda x, weight: x.flatten(0, 1) @ weight.flatten(0, 1).T}


def get_work(ranks: int, rows: int, width: int, depth: int) -> dict[str, int]:
    moved = 2 * ranks * (((2 * ranks - 1) * rows + width) * depth + ranks * rows * width)
    return {"bytes": moved, "flops": 2 * ranks**2 * rows * width * depth}
