"""Convolution in one to three dimensions, on a portable kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..primitives import decomposes, launch, primitive, typical
from .common import along, aten, blocks, computed_in, fixed, known, per_dim
from .product_kernels import kernship_convolution
from .products import DOT_DTYPES, product_tiles


class ConvolutionAxis(NamedTuple):
    size: Any = 1
    outputs: Any = 1
    taps: Any = 1
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    step: Any = 0  # the input's stride along the axis


@primitive
def convolve(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    dtype: torch.dtype,
) -> Tensor:
    """`aten.convolution` with no bias, as `dtype`. Each list has an entry per spatial axis."""
    axes = []
    for dim, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        reach = dilation[dim] * (taps - 1) + 1 - 2 * padding[dim]
        if transposed:
            length = (size - 1) * stride[dim] + reach + output_padding[dim]
        else:
            length = (size - reach) // stride[dim] + 1
        spacing = (stride[dim], padding[dim], dilation[dim], x.stride(dim + 2))
        axes.append(ConvolutionAxis(size, length, taps, *spacing))

    per_group, (first, second) = weight.shape[0] // groups, weight.stride()[:2]
    inputs, outputs = (per_group, weight.shape[1]) if transposed else (weight.shape[1], per_group)
    channel_strides = (per_group * first, *((second, first) if transposed else (first, second)))
    lengths, missing = [axis.outputs for axis in axes], 3 - len(axes)
    out = x.new_empty((x.shape[0], groups * outputs, *lengths), dtype=dtype)
    pixels = x.shape[0] * math.prod(lengths)
    # 0 * inf is NaN. PyTorch multiplies by the padding, unless transposed or depthwise.
    skips = transposed or (groups > 1 and known(inputs == 1))
    dot = x.dtype in DOT_DTYPES and not skips and typical(outputs) >= 8
    tiles = product_tiles(pixels, outputs, x.dtype, dot)
    tiles["DEPTH"] = min(tiles["DEPTH"], 32)
    launch(
        kernship_convolution,
        (blocks(pixels, tiles["ROWS"]) * blocks(outputs, tiles["COLUMNS"]) * groups,),
        *(x, weight, out, pixels, fixed((groups, inputs, outputs)), fixed(x.stride()[:2])),
        fixed((*channel_strides, *(0,) * missing, *weight.stride()[2:])),
        *map(fixed, [ConvolutionAxis()] * missing + axes),
        TRANSPOSED=transposed,
        SKIP_PADDING=skips,
        **tiles,
    )
    return out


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
    spacing = (per_dim(values, rank) for values in (stride, padding, dilation))
    dtype = x.dtype if bias is None else computed_in(x.dtype)
    extra = per_dim(output_padding or 0, rank)
    out: Tensor = convolve(x, weight, *spacing, transposed, extra, groups, dtype)
    return out if bias is None else (out + along(bias, 1, x.dim())).to(x.dtype)
