"""Distances between all pairs of rows."""

import math

import torch
from torch import Tensor

from ..primitives import decomposes
from .common import aten, computed_in
from .searching import search_rows


def _distance(a: Tensor, b: Tensor, p: float) -> Tensor:
    """The p-norm of `a - b` along the last dimension."""
    gap = (a.to(computed_in(a.dtype)) - b).abs()
    if p == 0:
        norm = torch.where(gap != gap, gap, gap != 0).sum(-1)
    elif p == math.inf:
        # PyTorch's GPU kernel starts from 0 and passes over NaN.
        norm = aten.constant_pad_nd(torch.where(gap > 0, gap, 0), [0, 1]).amax(-1)
    else:
        norm = gap.pow(p).sum(-1).pow(1 / p)
    return norm.to(a.dtype)


@decomposes(aten._cdist_forward.default)
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _distance(x1.unsqueeze(-2), x2.unsqueeze(-3), p)


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    rows = x.shape[0]
    if rows <= 1:
        return x.new_empty((0,))
    row, pair = (torch.arange(n, device=x.device) for n in (rows, rows * (rows - 1) // 2))
    starts = row * (2 * rows - 1 - row) // 2  # the number of each row's first pair
    first = search_rows(starts, pair, True, torch.int64) - 1
    second = pair - aten._unsafe_index(starts, [first]) + first + 1
    return _distance(aten._unsafe_index(x, [first]), aten._unsafe_index(x, [second]), p)
