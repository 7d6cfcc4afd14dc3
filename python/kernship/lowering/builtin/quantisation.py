"""Fake quantisation: rounding to an integer grid and back. Each also says what was not clamped."""

import torch
from torch import Tensor

from ..primitives import decomposes
from .common import along, aten, computed_in

type _Pair = tuple[Tensor, Tensor]


def _rounded(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> _Pair:
    scale = scale.float()
    scaled = x.to(computed_in(x.dtype)) * scale.reciprocal()
    level = (scaled + zero).round() if zero.is_floating_point() else scaled.round() + zero
    clamped = torch.where(level > low, level, low).clamp_max(high)  # NaN goes to `low`
    return ((clamped - zero) * scale).to(x.dtype), level == clamped


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(x: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int) -> _Pair:
    step, zero = (
        x.new_full((), scale, dtype=torch.float32),
        x.new_full((), zero_point, dtype=torch.int64),
    )
    return _rounded(x, step, zero, quant_min, quant_max)


@decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if_enabled(
    x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, quant_min: int, quant_max: int
) -> _Pair:
    out, kept = _rounded(x, scale.reshape(()), zero_point.reshape(()), quant_min, quant_max)
    off = enabled.reshape(()) == 0
    return torch.where(off, x, out), kept | off


@decomposes(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> _Pair:
    scale, zero_point = (along(each, axis, x.dim()) for each in (scale, zero_point))
    return _rounded(x, scale, zero_point, quant_min, quant_max)
