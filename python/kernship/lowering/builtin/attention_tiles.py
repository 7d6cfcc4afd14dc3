"""Chooses how the attention kernel divides its work."""

from typing import Any, NamedTuple

import torch

from ...support.archs import ARCHS


class AttentionTiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    occupancy: int = 1  # programs per multiprocessor, up to which the keys are split
    split_keys: int = 512  # the fewest keys that are worth a split of their own
    copy_mask: bool = False
    skip: bool = False
    lag: bool = False
    registers: int | None = None
    precision: str = "tf32x3"  # of float32 products; three tf32 products are what PyTorch uses


def choose(arch, few, width, itemsize, mask_itemsize):
    if few:
        return AttentionTiles(16, 64 if itemsize == 2 else 32, 4, 2, 2, 128)
    return AttentionTiles(64, 64 if itemsize == 2 else 32, 4, 2)
