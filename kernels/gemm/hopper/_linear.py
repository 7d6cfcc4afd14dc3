"""What `gemm` and `gemm_swiglu` share: the choice of a kernel, and their test cases."""

from typing import Any

import torch

import kernship as ks

from ..._shared.hopper import hopper_kernel, matmul
from ..._shared.hopper import matmul_cases as cases
from ..._shared.hopper.matmul import BROAD, LOW, PAIRED, SMALL, SQUARE, WIDE, Tiling
from ..._shared.launching import ceil_div, require_tensor
from ..._shared.row_cases import Config, Data, random
from ._skinny import Skinny, skinny_case

# Few blocks need deep rings to keep memory busy. Many need shallow ones to be resident together.
_DEEP, _SHALLOW, _MORE_TOKENS = Skinny(64, 16, 9), Skinny(64, 16, 5), Skinny(64, 64, 6)
_TILINGS = (PAIRED, WIDE, BROAD, SQUARE, LOW, SMALL)


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
) -> torch.Tensor:
    left = matmul.left_operand("x", x)
    rows, depth = left.shape
    right = matmul.right_operand("weight", weight, x.dtype, depth)
    width = matmul.result_width("weight", weight, gated)
    if bias is not None:
        require_tensor("bias", bias, x.dtype, [weight.shape[0]])
        bias = bias.contiguous()
    y = x.new_empty(*x.shape[:-1], width)

    def few(plan: Skinny, condition: Any) -> Any:
        maps = matmul.operand_map(left, plan.tokens), matmul.operand_map(right, plan.rows // 2)
        return skinny_case(
            *(hopper_kernel(__file__, "few_rows"), plan, (*maps, bias), y),
            tokens=rows,
            blocks=ceil_div(depth, 64),
            stage_bytes=128 * (plan.rows + plan.tokens),
            gated=gated,
            assume=condition,
        )

    def many(tiling: Tiling, condition: Any) -> Any:
        kernel = hopper_kernel(__file__, "many_rows")
        return matmul.tiled_case(
            kernel, tiling, (left, right, y), [bias], gated=gated, assume=condition
        )

    processors = ks.multiprocessors()
    tilings = [tiling for tiling in _TILINGS if not gated or tiling.columns % 128 == 0]
    ks.first_of(
        few(_DEEP, [rows <= _DEEP.tokens, _DEEP.across(width, gated) <= 2 * processors]),
        few(_SHALLOW, rows <= _SHALLOW.tokens),
        few(_MORE_TOKENS, 2 * tilings[-1].tiles(rows, width, gated) <= processors),
        *(many(*choice) for choice in matmul.by_speed(tilings, rows, width, gated)),
    )
    return y


def configs() -> list[Config]:
    """On 4 multiprocessors the small ones reach every kernel, and on 132 the large ones do."""
    return [
        cases.config(37, 200, 328, bias=True),
        cases.config(0, 64, 64),
        cases.config(3, 0, 64),
        cases.config(1, 1, 1, dtype="float16"),
        cases.config(1, 60, 2696),
        cases.config(16, 131, 1003, dtype="float16", bias=True, view=True),
        cases.config(9, 523, 392, bias=True),
        cases.config(17, 56, 1096),
        cases.config(127, 61, 840, dtype="float16", bias=True),
        cases.config(200, 40, 456),
        cases.config(515, 456, 328, bias=True),
        cases.config(257, 251, 75, dtype="float16", view=True),
        cases.config(600, 56, 456, dtype="float16", bias=True),
        cases.config(2400, 264, 64),
        cases.config(250, 504, 328, bias=True),
        cases.config(100, 999, 136),
        cases.config(1, 4096, 14336, large=True),
        cases.config(13, 17003, 1032, bias=True, large=True),
        cases.config(50, 2001, 4104, large=True),
        cases.config(128, 6144, 4096, bias=True, large=True),
        cases.config(300, 1000, 4104, large=True),
        cases.config(1025, 1032, 1000, dtype="float16", large=True),
        cases.config(1400, 3000, 1000, large=True),
        cases.config(4099, 4104, 4104, bias=True, large=True),
        cases.config(2049, 5003, 1001, dtype="float16", bias=True, large=True),
    ]


def prepare(
    gated: bool,
    rows: int,
    width: int,
    depth: int,
    dtype: str = "bfloat16",
    bias: bool = False,
    **cfg: Any,
) -> Data:
    columns = width * (1 + gated)
    return {
        "x": random((rows, depth), dtype, **cfg),
        "weight": cases.weights((columns, depth), dtype, **cfg),
        "bias": random((columns,), dtype) if bias else None,
    }


def check(gated: bool, outputs: Data, rows: int, width: int, **_: Any) -> None:
    def exact(part: slice) -> cases.Exact:
        sums = cases.product(outputs["x"][part], outputs["weight"], outputs["bias"])
        return cases.swiglu(sums) if gated else sums

    assert outputs["out"].dtype == outputs["x"].dtype, "wrong dtype"
    cases.check_rows(outputs["out"], (rows, width), exact)


def work(gated: bool, rows: int, width: int, depth: int, **_: Any) -> dict[str, int]:
    columns = width * (1 + gated)
    moved = 2 * ((rows + columns) * depth + rows * width)
    return {"bytes": moved, "flops": 2 * rows * columns * depth}
