"""Configs and data for the products between ranks. One launch runs all of a config's ranks."""

from typing import Any

import torch

from ..._shared.hopper import matmul_cases as cases
from ..._shared.row_cases import Config, Data, device, random


def config(ranks: int, rows: int, width: int, depth: int, **more: Any) -> Config:
    """`rows` are one rank's share."""
    sizes = cases.config(rows, width, depth, **more)
    return sizes | {"label": f"{ranks}-ranks-{sizes['label']}", "ranks": ranks}


def configs() -> list[Config]:
    return [
        config(2, 37, 264, 136),
        config(2, 0, 64, 64),
        config(1, 130, 40, 72),
        config(4, 1, 1, 1, dtype="float16"),
        config(4, 131, 72, 75, dtype="float16", view=True),
        config(3, 70, 259, 200),
        config(2, 260, 520, 64),
        config(2, 2049, 4104, 1000, large=True),
        config(4, 1025, 2051, 1001, dtype="float16", large=True),
        config(8, 300, 1032, 520, large=True),
    ]


def prepare(
    x_shape: tuple[int, int, int], width: int, size: int, dtype: str = "bfloat16", **cfg: Any
) -> Data:
    ranks, _, depth = x_shape
    return {
        "x": random(x_shape, dtype, **cfg),
        "weight": cases.weights((ranks, width, depth), dtype, **cfg),
        "buffers": tuple(
            torch.zeros(size, dtype=torch.uint8, device=device()) for _ in range(ranks)
        ),
    }
