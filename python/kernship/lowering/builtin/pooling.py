"""Pooling where Inductor falls back, fixes the sizes, or picks other indices than PyTorch."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..primitives import decomposes, launch, primitive, typical
from .common import aten, blocks, fixed, layout, per_dim, power_of_two, with_pixels
from .layouts import channels_last, has_channels_last
from .pooling_kernels import kernship_pool
from .scatter import combine_at, reduce_at

type _Pair = tuple[Tensor, Tensor]

_SMALL_WINDOW = 25  # up to this many taps, Inductor fuses a window with its neighbours


class PoolAxis(NamedTuple):
    size: Any = 1
    outputs: Any = 1
    taps: Any = 1  # the most that any window has
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    sample_at: Any = 0  # where a fractional pool finds this axis's random number in a plane's
    sample_stride: Any = 0  # from one plane's random numbers to the next's


def _lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


@primitive
def pool_windows(
    x: Tensor,
    samples: Tensor | None,
    fields: Sequence[int],
    kind: str,
    result: str,
    with_padding: bool,
    divisor: float | None,
) -> Tensor:
    """Pool the last axes of `x`, whose `PoolAxis` fields follow each other in `fields`.

    `kind` is "regular", "adaptive" or "fractional". `result` is "average", "maximum" or "index".
    """
    axes = [PoolAxis(*axis) for axis in itertools.batched(fields, len(PoolAxis._fields))]
    rank = len(axes)
    if samples is not None:
        plane, step = samples.stride()
        axes = [a._replace(sample_at=a.sample_at * step, sample_stride=plane) for a in axes]
    shape = (*x.shape[:-rank], *(axis.outputs for axis in axes))
    out = x.new_empty(shape, dtype=torch.int64 if result == "index" else x.dtype)
    window = math.prod(typical(axis.taps) for axis in axes)
    taps = power_of_two(window // 16, 1, 256)
    launch(
        kernship_pool,
        (blocks(out.numel(), 256 // taps),),
        *(x, samples, out, out.numel()),
        *map(fixed, layout(x, -rank)),
        fixed((0,) * (3 - rank) + x.stride()[-rank:]),
        *map(fixed, [PoolAxis()] * (3 - rank) + axes),
        KIND=kind,
        RESULT=result,
        START=0 if result == "average" else _lowest(x.dtype),
        DIVISOR=divisor,
        WITH_PADDING=with_padding,
        OUTPUTS=256 // taps,
        TAPS=taps,
    )
    return out


def _fields(axes: Sequence[PoolAxis]) -> list[Any]:
    return [field for axis in axes for field in axis]


def _maximum(
    x: Tensor, axes: Sequence[PoolAxis], kind: str, samples: Tensor | None = None
) -> _Pair:
    """The values and their indices. Most callers drop the indices, and with them their launch."""
    values, indices = (
        pool_windows(x, samples, _fields(axes), kind, result, False, None)
        for result in ("maximum", "index")
    )
    return values, indices


def _regular_axes(x: Tensor, rank: int, ceil_mode: bool, *arguments: Any) -> list[PoolAxis]:
    """`arguments` are the kernel size, the stride, the padding and the dilation."""
    axes = []
    listed = (per_dim(argument, rank) for argument in arguments)
    for size, taps, stride, padding, dilation in zip(x.shape[-rank:], *listed, strict=True):
        room = size + 2 * padding - dilation * (taps - 1) - 1
        outputs = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode and (outputs - 1) * stride >= size + padding:
            outputs -= 1  # the last window may not start in the padding
        axes.append(PoolAxis(size, outputs, taps, stride, padding, dilation))
    return axes


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> _Pair:
    axes = _regular_axes(x, rank, ceil_mode, kernel_size, stride or kernel_size, padding, dilation)
    values, indices = _maximum(x, axes, "regular")
    small = math.prod(per_dim(kernel_size, rank)) <= _SMALL_WINDOW
    if small and x.dim() == rank + 2 and has_channels_last(x):
        values = _maximum_of_slices(channels_last(x), axes)
    return values, indices


def _maximum_of_slices(x: Tensor, axes: Sequence[PoolAxis]) -> Tensor:
    """Each window's maximum, in a form that Inductor fuses and reads along the channels."""
    margins = [n for axis in axes[::-1] for n in (axis.padding, axis.padding + axis.stride - 1)]
    parts = [torch.constant_pad_nd(x, margins, _lowest(x.dtype))]
    for dim, axis in enumerate(axes, 2):
        starts = range(0, axis.taps * axis.dilation, axis.dilation)
        reach = (axis.outputs - 1) * axis.stride + 1
        parts = [aten.slice(p, dim, at, at + reach, axis.stride) for p in parts for at in starts]
    # As in PyTorch, the first of two zeros wins, whatever their signs.
    return functools.reduce(lambda a, b: torch.where((b > a) | b.isnan(), b, a), parts)


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if math.prod(per_dim(kernel_size, rank)) <= _SMALL_WINDOW or not x.is_floating_point():
        return NotImplemented
    axes = _regular_axes(x, rank, ceil_mode, kernel_size, stride or kernel_size, padding, 1)
    options = (count_include_pad, divisor_override)
    return pool_windows(x, None, _fields(axes), "regular", "average", *options)


def _adaptive_axes(x: Tensor, output_size: Sequence[int]) -> list[PoolAxis]:
    axes = []
    for size, outputs in zip(x.shape[-len(output_size) :], output_size, strict=True):
        parts = torch.sym_max(outputs, 1)
        axes.append(PoolAxis(size, outputs, blocks(size + parts - 1, parts)))
    return axes


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Tensor, output_size: Sequence[int]) -> Any:
    x = with_pixels(x, len(output_size))
    fields = _fields(_adaptive_axes(x, output_size))
    return pool_windows(x, None, fields, "adaptive", "average", False, None)


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, output_size: Sequence[int]) -> _Pair:
    x = with_pixels(x, len(output_size))
    return _maximum(x, _adaptive_axes(x, output_size), "adaptive")


@decomposes(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    x: Tensor, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Tensor
) -> _Pair:
    rank = len(output_size)
    order = (1, 0) if rank == 2 else (0, 1, 2)  # of the axes' random numbers
    axes = [
        PoolAxis(x.shape[dim - rank], output_size[dim], kernel_size[dim], sample_at=at)
        for dim, at in enumerate(order)
    ]
    return _maximum(x, axes, "fractional", random_samples.reshape(-1, rank))


def _across_planes(indices: Tensor, plane: Sequence[Any]) -> Tensor:
    """Indices within planes of this shape as row-major positions, or -1 where out of range."""
    planes, area = indices.shape[: -len(plane)], math.prod(plane)
    numbers = torch.arange(math.prod(planes), device=indices.device).view(
        *planes, *[1] * len(plane)
    )
    return torch.where((indices >= 0) & (indices < area), numbers * area + indices, -1)


@decomposes(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any) -> Any:
    zeros = x.new_zeros((*x.shape[: -len(output_size)], *output_size))
    return combine_at(zeros, _across_planes(indices, output_size), x, "set")


@decomposes(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(gradient: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    positions = _across_planes(arguments[-1], x.shape[-2:])
    return reduce_at(x.new_zeros(x.shape), positions, gradient, "sum")


decomposes(aten.max_pool2d_with_indices.default)(functools.partial(_max_pool, 2))
decomposes(aten.max_pool3d_with_indices.default)(functools.partial(_max_pool, 3))
decomposes(aten.avg_pool2d.default)(functools.partial(_avg_pool, 2))
decomposes(aten.avg_pool3d.default)(functools.partial(_avg_pool, 3))
