"""Dynamic quantisation to e4m3."""

from typing import Any

import torch
import torch.nn.functional as F

import kernship as ks

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import ceil_div, kernel_beside, require
from .._shared.row_plans import FEW_VECTORS, Work
from .._shared.rows import as_rows, launch_rows

KERNEL_META = cases.meta("quantize_fp8", "activation")
CONFIGS = [
    *cases.configs(),
    cases.config(4, 0),
    *cases.configs(block=128),
    cases.config(4, 0, block=128),
]
BENCH_CONFIGS = [*cases.bench_configs(), *cases.bench_configs(block=128)]

_GREATEST, _LEAST_SCALE = 448.0, 2.0**-126
_VECTORS = 4  # per thread, for many rows in blocks


@forward_only
def quantize_fp8(x: torch.Tensor, block: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """(q, scales) with x = q * scale, q in float8_e4m3fn and scale = max(|x|) / 448 in float32.

    There is one scale per row, [..., 1], or with `block=128` one per 128 elements of it, the last
    block being shorter if need be. No scale is under 2^-126. A NaN or an infinity is its own scale.
    """
    rows = as_rows("x", x)
    require(block is None or block == 128, "block must be None, for a scale per token, or 128")
    q = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    groups = 1 if block is None else ceil_div(x.shape[-1], 128)
    scales = x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)
    if block is None:
        arguments = (rows, rows.stride(0), q, scales)
        launch_rows(__file__, "per_token", Work.NORMALISE, rows, arguments, aligned=[2])
    else:
        _per_block(rows, q, scales)
    return q, scales


def _per_block(x: torch.Tensor, q: torch.Tensor, scales: torch.Tensor) -> None:
    (rows, width), size = x.shape, 16 // x.element_size()

    def case(vectors: int, aligned: bool) -> Any:
        stretches = ceil_div(width, vectors * 32 * size)
        few = [rows * width <= FEW_VECTORS * size] if vectors == 1 else []
        return kernel_beside(__file__, "per_block")[ceil_div(rows * stretches, 4), 128].case(
            *(ks.strided(x), x.stride(0), q, scales, width, stretches, rows * stretches),
            template=(x.dtype, vectors, aligned),
            aligned={0: 16, 2: 8} if aligned else None,
            multiple_of={1: size, 4: size} if aligned else None,
            assume=few,
        )

    ks.first_of(*(case(vectors, aligned) for vectors in (1, _VECTORS) for aligned in (True, False)))


def _grouped(x: torch.Tensor, block: int | None) -> torch.Tensor:
    if block is None:
        return (x if x.shape[1] else F.pad(x, (0, 1)))[:, None]
    padded = F.pad(x, (0, -x.shape[1] % block)) if x.shape[1] % block else x
    return padded.reshape(len(x), padded.shape[1] // block, block)


def _scales(groups: torch.Tensor) -> torch.Tensor:
    return (groups.abs().amax(-1) / _GREATEST).clamp_min(_LEAST_SCALE)


def get_kernel(**_: Any) -> Any:
    return quantize_fp8


def prepare_data(block: int | None = None, **cfg: Any) -> cases.Data:
    return {"x": cases.matrix(**cfg), "block": block}


def check_correctness(outputs: cases.Data, rows: int, width: int, **_: Any) -> None:
    for part in cases.chunks(rows, width):
        groups = _grouped(outputs["x"][part].double(), outputs["block"])
        scales = _scales(groups)
        cases.assert_rounded(outputs["out1"][part], scales, 0)
        exact = (groups / scales[..., None]).flatten(1)[:, :width]
        cases.assert_rounded(outputs["out0"][part], exact, 0)


def get_baselines(width: int, block: int | None = None, **_: Any) -> dict[str, Any]:
    def eager(x: torch.Tensor) -> Any:
        groups = _grouped(x, block).float()
        scales = _scales(groups)
        q = (groups / scales[..., None]).flatten(1)[:, :width]
        return q.to(torch.float8_e4m3fn).contiguous(), scales

    return cases.baselines(eager)
