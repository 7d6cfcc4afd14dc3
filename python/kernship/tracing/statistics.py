"""The result shapes of quantiles, covariances, combinations and fake quantisation.

PyTorch's code for them needs plain sizes, or reads the values of tensors.
"""

import math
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


def _cov(x: Any, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    if x.dim() > 2 or x.dtype == torch.bool:
        raise RuntimeError("cov needs numbers in two or fewer dimensions")
    variables, observations = torch.atleast_2d(x).shape
    dtype = x.dtype
    for weights, floats in ((fweights, False), (aweights, True)):
        if weights is None:
            continue
        if weights.dim() > 1 or weights.numel() != observations:
            raise RuntimeError("cov needs one weight per observation")
        if weights.is_floating_point() != floats:
            raise RuntimeError("cov needs integers as fweights and floats as aweights")
        dtype = torch.promote_types(dtype, weights.dtype)
    shape = () if variables == 1 else (variables, variables)
    return x.new_empty(shape, dtype=dtype if dtype.is_floating_point else torch.get_default_dtype())


def combination_count(length: Any, r: int, with_replacement: bool) -> Any:
    step = 1 if with_replacement else -1
    return math.prod(length + step * taken for taken in range(r)) // math.factorial(r)


def _combinations(x: Any, r: int = 2, with_replacement: bool = False) -> Any:
    if x.dim() != 1 or r < 0:
        raise RuntimeError("combinations needs a vector, and an r that is not negative")
    return x.new_empty((combination_count(x.shape[0], r, with_replacement), r) if r else (0,))


def _fake_quantised(x: Any, *_: Any) -> Any:
    if not x.is_floating_point():
        raise RuntimeError(f"fake quantisation needs floats, got {x.dtype}")
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


STATISTIC_SHAPES = {
    aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantised,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _fake_quantised,
    aten.fake_quantize_per_channel_affine_cachemask.default: _fake_quantised,
    **dict.fromkeys((aten.quantile.default, aten.quantile.scalar), _quantile),
    **dict.fromkeys((aten.nanquantile.default, aten.nanquantile.scalar), _quantile),
    aten.cov.default: _cov,
    aten.combinations.default: _combinations,
}
