"""Softmax, with the maximum and the sum of a row taken in one pass over it."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import prepare_softmax_online

from ..primitives import decomposes
from .common import aten, computed_in


def _shifted(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`x` less its maximum along `dim`, and the sum of the exponentials of that."""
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
