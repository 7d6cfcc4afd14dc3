"""Lets a decomposition choose how a primitive's operand lies in memory."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...tracing.internals import FakeTensor
from ..primitives import primitive, typical


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> list[Any]:
    """The strides of dimensions that are stored in `order`, the outermost first.

    PyTorch's own hold a maximum for each size that may be 0, which costs the solver time.
    """
    order = [*(order or range(len(shape)))]
    return [math.prod(shape[d] for d in order[order.index(dim) + 1 :]) for dim in range(len(shape))]


@primitive
def packed(x: Tensor, order: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`x.permute(order).contiguous().view(shape)`, with no guard on the sizes.

    Inductor ignores `contiguous`, and chooses the layouts of its results for itself. This is no
    launch: Inductor has whatever computes `x` write this layout, and copies only if it must.
    """
    out = x.new_empty_strided(shape, dense_strides(shape))
    if not isinstance(x, FakeTensor):
        out.copy_(x.permute(*order).reshape(shape))
    return out


def stored_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x`, with its dimensions stored in this order, the outermost first."""
    stored: Tensor = packed(x, order, [x.shape[dim] for dim in order])
    return stored.permute([*map(order.index, range(x.dim()))])


def channels_first(x: Tensor) -> Tensor:
    return stored_in_order(x, [*range(x.dim())])


def channels_last(x: Tensor) -> Tensor:
    return stored_in_order(x, [0, *range(2, x.dim()), 1])


def has_channels_last(x: Tensor) -> bool:
    """Whether neighbouring channels are typically closer in memory than neighbouring pixels."""
    pixels = (x.stride(dim) for dim in range(2, x.dim()) if typical(x.shape[dim]) > 1)
    return typical(x.shape[1]) > 1 and all(typical(x.stride(1)) < typical(step) for step in pixels)
