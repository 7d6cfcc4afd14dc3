"""Configs, data and checks for the matrix products."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..row_cases import Config, assert_rounded, chunks, random

# As (width, depth): QKV, the output projection, gate and up together, and down.
LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))

type Exact = tuple[torch.Tensor, torch.Tensor]  # in float64, and how far a sum may be from it


def config(rows: int, width: int, depth: int, **more: Any) -> Config:
    words = (name if value is True else str(value) for name, value in more.items())
    label = "-".join((f"{rows}x{width}x{depth}", *words))
    return {"label": label, "rows": rows, "width": width, "depth": depth, **more}


def weights(shape: tuple[int, ...], dtype: str = "bfloat16", **cfg: Any) -> torch.Tensor:
    """Scaled so that a product with normal inputs is about normal."""
    return random(shape, dtype, **cfg).div_(math.sqrt(shape[-1]))


def truncation(depth: int) -> float:
    """Tensor cores truncate a float32 sum at each step, which costs this share of its magnitude."""
    return 2.0**-23 * (4 + math.sqrt(depth) / 2)


def product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, bits: int | None = None
) -> Exact:
    """In fp8, tensor cores keep only some `bits` of a sum."""
    x, weight = x.double(), weight.double()
    bias = None if bias is None else bias.double()
    share = truncation(x.shape[-1]) if bits is None else 2.0**-bits
    magnitude = F.linear(x.abs(), weight.abs(), None if bias is None else bias.abs())
    return F.linear(x, weight, bias), share * magnitude


def swiglu(sums: Exact) -> Exact:
    (gate, value), (gate_slack, value_slack) = (part.chunk(2, -1) for part in sums)
    slack = 1.1 * gate_slack * (value.abs() + value_slack) + F.silu(gate).abs() * value_slack
    return F.silu(gate) * value, slack


def check_rows(out: torch.Tensor, shape: tuple[int, int], exact: Callable[[slice], Exact]) -> None:
    assert out.shape == shape, f"the shape is {out.shape}, not {shape}"
    for rows in chunks(*shape):
        assert_rounded(out[rows], *exact(rows))


def dynamic_rows(*names: str) -> dict[str, Any]:
    rows = torch.export.Dim("rows", max=2**20)
    return {name: {0: rows} for name in names}
