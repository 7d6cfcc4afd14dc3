"""Quantiles, read from sorted rows."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...tracing import internals
from ..primitives import decomposes
from .common import as_rows, aten, require
from .sort import sort_rows


def _ranks_are_doubles() -> bool:
    """Later releases of PyTorch find ranks in float64, where float32's 0.6 times 5 is above 3."""
    with internals.unobserved():
        x = torch.arange(6, dtype=torch.float32, device="cpu")
        return x.quantile(0.6, interpolation="higher").item() == 4


_DOUBLE_RANKS = _ranks_are_doubles()


def _quantile(
    skip_nan: bool,
    x: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    if isinstance(q, Tensor):
        require((q >= 0) & (q <= 1), "quantile: q must be between 0 and 1")
    else:
        q = x.new_full((), q)
    ordered = sort_rows(x.reshape(-1) if dim is None else as_rows(x, dim), False)[0]
    last = ordered.shape[-1] - 1
    last_number = (ordered == ordered).sum(-1, keepdim=True) - 1
    rank = torch.atleast_1d(q).to(
        torch.float64 if _DOUBLE_RANKS else x.dtype
    ) * last_number.clamp_min(0)
    if not skip_nan:
        rank = torch.where(last_number < last, torch.full_like(rank, last), rank)

    def at(position: Tensor) -> Tensor:
        return torch.gather(ordered, -1, position.long().clamp(0, last))

    if interpolation in ("linear", "midpoint"):
        weight = rank - rank.floor() if interpolation == "linear" else torch.full_like(rank, 0.5)
        out = torch.lerp(at(rank), at(rank.ceil()), weight.to(x.dtype))
    else:
        rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
        out = at(rounding[interpolation](rank))
    out = out.movedim(-1, 0)
    if keepdim and x.dim():
        out = out[(..., *[None] * x.dim())] if dim is None else out.unsqueeze(dim % x.dim() + 1)
    return out if q.dim() else out.squeeze(0)


decomposes(aten.quantile.default, aten.quantile.scalar)(functools.partial(_quantile, False))
decomposes(aten.nanquantile.default, aten.nanquantile.scalar)(functools.partial(_quantile, True))
