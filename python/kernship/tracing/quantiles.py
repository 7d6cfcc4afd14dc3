"""The result shapes of quantiles. PyTorch's code for them needs plain sizes and values."""

from typing import Any

import torch

aten = torch.ops.aten

_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def _quantile(
    x: Any, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Any:
    if x.numel() == 0 or x.dtype not in (torch.float32, torch.float64):
        raise RuntimeError("quantile needs a tensor of float32 or float64 that is not empty")
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(f"interpolation must be one of {_INTERPOLATIONS}, got {interpolation}")
    if isinstance(q, torch.Tensor) and (q.dim() > 1 or q.dtype != x.dtype):
        raise RuntimeError("q must be a scalar or a vector of the input's dtype")
    if not isinstance(q, torch.Tensor) and not 0 <= q <= 1:
        raise RuntimeError(f"q must be between 0 and 1, got {q}")
    return x.new_empty((*getattr(q, "shape", ()), *x.sum(dim, keepdim).shape))


QUANTILE_SHAPES = {
    overload: _quantile
    for packet in (aten.quantile, aten.nanquantile)
    for overload in (packet.default, packet.scalar)
}
