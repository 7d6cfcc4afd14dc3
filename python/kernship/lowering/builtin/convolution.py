"""Convolution in one to three dimensions: chooses a method, and the layouts that it needs.

Loads along channels are fast only if the channels are stored last. A result that stays within a run
is therefore made in that layout, and the operators between two convolutions keep it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..primitives import STORED_STRIDES, TF32, decomposes, settled, typical
from . import products
from .common import along, aten, known, per_dim, power_of_two
from .convolution_launch import convolve, group_channels, is_depthwise, uses_products
from .layouts import channels_first, channels_last, has_channels_last, packed, stored_in_order

_LARGE = 2**20  # for an input of fewer elements, a depthwise filter is not worth laying out


@decomposes(aten.convolution.default, aten._convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: bool,
) -> Tensor:
    rank = x.dim() - 2
    spacing = stride, padding, dilation = [per_dim(n, rank) for n in (stride, padding, dilation)]
    extra = per_dim(output_padding or 0, rank)
    lengths = []
    for dim, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        reach = dilation[dim] * (taps - 1) + 1 - 2 * padding[dim]
        if transposed:
            lengths.append((size - 1) * stride[dim] + reach + extra[dim])
        else:
            lengths.append((size - reach) // stride[dim] + 1)

    if known(x.shape[1] == 0):  # PyTorch then gives no channels either
        return x.new_empty(x.shape[0], 0, *lengths)
    stored = STORED_STRIDES.get()
    last = stored is None or typical(stored[1]) <= typical(stored[-1])
    if groups == 1 and not transposed and _tiles_the_image(weight, *spacing):
        return _as_product(x, weight, bias, lengths, stride, last)

    inputs = group_channels(weight, transposed, groups)[0]
    if uses_products(x.dtype, inputs, groups):
        x, weight = _for_products(x, weight, inputs, transposed, groups)
    elif last := has_channels_last(x):
        x = channels_last(x)
        if is_depthwise(inputs, groups) and typical(x.numel()) >= _LARGE:
            weight = stored_in_order(weight, [*range(1, weight.dim()), 0])
    else:
        x = channels_first(x)
    options = (transposed, groups, TF32.get(), last)
    parts: Tensor = convolve(x, weight, bias, lengths, *spacing, *options)
    out = sum(parts.unbind()[1:], parts[0]).to(x.dtype)
    return out.movedim(-1, 1) if last else out


def _tiles_the_image(
    weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> bool:
    """Whether the windows are single pixels or patches, with no gap and no overlap."""
    axes = zip(map(settled, weight.shape[2:]), stride, padding, dilation, strict=True)
    return all(
        known(pad == 0) and known(taps == step) and (known(taps == 1) or known(spacing == 1))
        for taps, step, pad, spacing in axes
    )


def _as_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Sequence[Any],
    taps: Sequence[int],
    last: bool,
) -> Tensor:
    """A convolution that tiles the image, as one matrix product. `last` is the result's layout."""
    (images, channels, *_), outputs, rank = x.shape, weight.shape[0], len(taps)
    area, depth = math.prod(lengths), channels * math.prod(taps)
    spatial, single = [*range(2, 2 + rank)], known(math.prod(taps) == 1)
    window = [*spatial, 1] if has_channels_last(weight) else [1, *spatial]
    filters = packed(weight, [0, *window], [outputs, depth])
    if single and not last and not has_channels_last(x):
        pixels = packed(x, [0, 1, *spatial], [images, channels, area])
        out: Tensor = products.mm(filters.expand(images, -1, -1), pixels)
        out = out if bias is None else out + bias[:, None]
        return _viewed(out, [images, outputs, *lengths])

    if single:
        order = [0, *spatial, 1]
    else:
        x, order = _patches(x, lengths, taps), [0, *(dim + rank for dim in spatial), *window]
    rows = packed(x, order, [images * area, depth])
    out = products.mm(rows, filters.T) if bias is None else products.addmm(bias, rows, filters.T)
    return _viewed(out, [images, *lengths, outputs]).movedim(-1, 1)


def _viewed(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """`x.view(shape)`, with no guard."""
    view: Tensor = packed(x, [*range(x.dim())], shape)
    return view


def _patches(x: Tensor, lengths: Sequence[Any], taps: Sequence[int]) -> Any:
    """`x` as [images, channels, *taps, *lengths]. Slices and views would need guards."""
    rank, indices = len(taps), []
    for dim, (length, count) in enumerate(zip(lengths, taps, strict=True)):
        tap, patch = (torch.arange(n, device=x.device) for n in (count, length))
        indices.append(along(tap, dim, 2 * rank) + along(patch * count, rank + dim, 2 * rank))
    return aten._unsafe_index(x, [None, None, *indices])


def _for_products(
    x: Tensor, weight: Tensor, inputs: Any, transposed: bool, groups: int
) -> tuple[Tensor, Tensor]:
    """Both operands with their input channels last, and enough of them for wide loads."""
    dim, spatial = 0 if transposed else 1, [*range(2, x.dim())]
    if groups == 1 and isinstance(inputs, int):
        missing = -inputs % power_of_two(inputs, 4 // x.itemsize, 16 // x.itemsize)
        if missing:
            x, weight = _with_zeros(x, 1, missing), _with_zeros(weight, dim, missing)
    return channels_last(x), stored_in_order(weight, [1 - dim, *spatial, dim])


def _with_zeros(x: Tensor, dim: int, count: int) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim) + [0, count])
