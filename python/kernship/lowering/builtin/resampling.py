"""Interpolation. PyTorch's own decompositions lose infinities, and can pick other neighbours."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..primitives import CannotLowerError, decomposes, launch, primitive
from .common import along, aten, blocks, computed_in, fixed, known, layout, with_pixels
from .resampling_kernels import kernship_antialias, kernship_interpolate

_BLOCK = 256


@primitive
def antialias_axis(
    x: Tensor,
    dim: int,
    outputs: int,
    scale: float,
    align_corners: bool,
    cubic: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Resample one axis. `scale` is the caller's scale factor, or 0 to follow the sizes."""
    shape = (*x.shape[:dim], outputs, *x.shape[dim + 1 :])
    strides = (*x.stride()[:dim], 0, *x.stride()[dim + 1 :])
    out = x.new_empty(shape, dtype=dtype)
    launch(
        kernship_antialias,
        (blocks(out.numel(), _BLOCK),),
        *(x, out, out.numel(), x.shape[dim], outputs, math.prod(shape[dim + 1 :]), x.stride(dim)),
        *(fixed(shape), fixed(strides), scale),
        ALIGN_CORNERS=align_corners,
        CUBIC=cubic,
        BLOCK=_BLOCK,
    )
    return out


def _antialiased(
    cubic: bool,
    x: Tensor,
    output_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Any:
    if not x.is_floating_point():
        raise CannotLowerError(f"takes only floats on a GPU, got {x.dtype}")
    x, options = with_pixels(x, 2), (align_corners, cubic)
    rows = antialias_axis(x, 3, output_size[1], scales_w or 0.0, *options, computed_in(x.dtype))
    return antialias_axis(rows, 2, output_size[0], scales_h or 0.0, *options, x.dtype)


decomposes(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialiased, False))
decomposes(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialiased, True))


@primitive
def interpolate_planes(
    x: Tensor, output_size: Sequence[int], scales: Sequence[float], align_corners: bool, cubic: bool
) -> Tensor:
    """Resample all axes after the first two. `scales` are as for `antialias_axis`."""
    out = x.new_empty((*x.shape[:2], *output_size))
    axes = [*zip(x.shape[2:], output_size, x.stride()[2:], strict=True)]
    launch(
        kernship_interpolate,
        (blocks(out.numel(), _BLOCK),),
        *(x, out, out.numel(), *map(fixed, layout(x, 2)), tuple(map(fixed, reversed(axes)))),
        *(*reversed(scales), 0.0, 0.0)[:3],
        ALIGN_CORNERS=align_corners,
        CUBIC=cubic,
        BLOCK=_BLOCK,
    )
    return out


def _interpolated(
    cubic: bool, x: Tensor, output_size: Sequence[int], align_corners: bool, *scales: float | None
) -> Any:
    if not x.is_floating_point():
        raise CannotLowerError(f"takes only floats on a GPU, got {x.dtype}")
    given = [scale or 0.0 for scale in (*scales, None, None, None)[: len(output_size)]]
    return interpolate_planes(with_pixels(x, len(given)), output_size, given, align_corners, cubic)


decomposes(
    aten.upsample_linear1d.default,
    aten.upsample_bilinear2d.default,
    aten.upsample_trilinear3d.default,
)(functools.partial(_interpolated, False))
decomposes(aten.upsample_bicubic2d.default)(functools.partial(_interpolated, True))


def _nearest_sources(x: Tensor, size: Any, outputs: Any, factor: Any, exact: bool) -> Tensor:
    position = torch.arange(outputs, device=x.device)
    if factor in (1, 2, 4, 8) and known(outputs == size * int(factor)):
        return position // int(factor)
    if factor:
        scale = x.new_full((), 1 / factor, dtype=torch.float64)
    else:
        scale = x.new_full((), size, dtype=torch.float64) / outputs
    source = ((position.float() + (0.5 if exact else 0)) * scale.float()).long().clamp_max(size - 1)
    if factor and x.dim() == 4:  # only in two dimensions does PyTorch leave an unchanged size alone
        source = torch.where(position * 0 + size == outputs, position, source)
    return source


def _nearest(exact: bool, x: Tensor, output_size: Sequence[int], *scales: float | None) -> Any:
    x = with_pixels(x, len(output_size))
    axes = zip(x.shape[2:], output_size, (*scales, None, None, None), strict=False)
    sources = [
        along(_nearest_sources(x, *axis, exact), dim, len(output_size))
        for dim, axis in enumerate(axes)
    ]
    return aten._unsafe_index(x, [None, None, *sources])


for _rank in (1, 2, 3):
    for _name, _exact in (("upsample_nearest", False), ("_upsample_nearest_exact", True)):
        decomposes(getattr(aten, f"{_name}{_rank}d").default)(functools.partial(_nearest, _exact))
