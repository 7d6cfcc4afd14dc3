"""Window functions. Each step is rounded to the result's dtype, as in eager."""

import math
from typing import Any

import torch
from torch import Tensor

from ..primitives import decomposes
from .common import aten, computed_in


def _times(x: Tensor, factor: float) -> Tensor:
    return (x.to(computed_in(x.dtype)) * factor).to(x.dtype)


def _plus(x: Tensor, term: Any) -> Tensor:
    total: Tensor = x.to(computed_in(x.dtype)) + term
    return total.to(x.dtype)


def _cosine(x: Tensor) -> Tensor:
    return x.to(computed_in(x.dtype)).cos().to(x.dtype)


def _ramp(length: int, periodic: bool, end: float, options: dict[str, Any]) -> Tensor:
    """Even steps from 0 to `end`. A periodic window stops one step short."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    steps = torch.arange(length, device=options["device"]).to(dtype)
    return _times(steps, end / max(length if periodic else length - 1, 1))


@decomposes(aten.hamming_window.default, aten.hamming_window.periodic)
@decomposes(aten.hamming_window.periodic_alpha, aten.hamming_window.periodic_alpha_beta)
def hamming(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    angle = _ramp(length, periodic, 2 * math.pi, options)
    return torch.ones_like(angle) if length == 1 else _plus(_times(_cosine(angle), -beta), alpha)


@decomposes(aten.hann_window.default, aten.hann_window.periodic)
def hann(length: int, periodic: bool = True, **options: Any) -> Any:
    return hamming(length, periodic, 0.5, 0.5, **options)


@decomposes(aten.blackman_window.default, aten.blackman_window.periodic)
def blackman(length: int, periodic: bool = True, **options: Any) -> Tensor:
    angle = _ramp(length, periodic, math.pi, options)
    fast, slow = _times(_cosine(_times(angle, 4)), 0.08), _times(_cosine(_times(angle, 2)), -0.5)
    return torch.ones_like(angle) if length == 1 else _plus(_plus(fast, slow), 0.42)
