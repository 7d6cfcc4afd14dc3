"""Softmax, variance and norms, which the normalisation layers are made of."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import prepare_softmax_online

from ..primitives import decomposes
from .common import along, aten, computed_in, known


def _shifted(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`x` less its maximum along `dim`, and the sum of the exponentials of that, in one pass."""
    wide = x.to(computed_in(x.dtype))
    largest, total = prepare_softmax_online(wide, dim)
    return wide - largest, total


@decomposes(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if x.dim() == 0 or x.numel() == 0:
        return NotImplemented
    shifted, total = _shifted(x, dim)
    return (shifted.exp() / total).to(torch.float32 if half_to_float else x.dtype)


@decomposes(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if x.dim() == 0 or x.numel() == 0:
        return NotImplemented
    shifted, total = _shifted(x, dim)
    return (shifted - total.log()).to(torch.float32 if half_to_float else x.dtype)


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `rsqrt`, as on a GPU. An exact root and a division cost more than an element's load."""
    wide = computed_in(x.dtype)
    mean, scale = mean.to(wide), (variance.to(wide) + eps).rsqrt()
    out = (x - along(mean, 1, x.dim())) * along(scale, 1, x.dim())
    out = out if weight is None else out * along(weight, 1, x.dim())
    out = out if bias is None else out + along(bias, 1, x.dim())
    return out.to(x.dtype), mean, scale


@decomposes(aten.var_mean.correction)
def _variance_and_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """Inductor does not look at the values if there are fewer than two, and so misses a NaN."""
    dims = [*(dim or range(x.dim()))]
    count = math.prod(x.shape[d] for d in dims) if x.dim() else 1
    if not known(count < 2):
        return NotImplemented
    wide = x.to(computed_in(x.dtype))
    mean = wide.sum(dims, keepdim) / count
    squares = mean - mean  # 0, or NaN
    freedom = max(count - (1 if correction is None else correction), 0)
    return (squares / freedom).to(x.dtype), mean.to(x.dtype)


@decomposes(aten.var.correction)
def _variance(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    both = _variance_and_mean(x, *args, **kwargs)
    return both if both is NotImplemented else both[0]


@decomposes(aten.linalg_vector_norm.default)
def _vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's Python form keeps a dimension of size 1 that is counted from the end."""
    if not x.dim() or all(each >= 0 for each in dim or ()):
        return NotImplemented
    return aten.linalg_vector_norm(x, ord, [each % x.dim() for each in dim], *args, **kwargs)
