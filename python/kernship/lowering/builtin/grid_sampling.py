"""`grid_sample`, as masked reads that Inductor fuses into one kernel."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import fma

from ..primitives import decomposes
from .casts import by_instruction
from .common import along, aten, computed_in, with_pixels

_LINEAR, _NEAREST = 0, 1  # PyTorch's numbers for the interpolation modes; 2 is cubic
_ZEROS, _REFLECTION = 0, 2  # and for the padding modes; 1 is border
_OUTSIDE = -100  # a coordinate that no tap can reach the input from


def _padded(at: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    """Bring coordinates inside as the padding mode says. Any that are not finite end up outside."""
    if padding == _REFLECTION:
        low = 0.0 if align_corners else -0.5
        span = torch.full_like(at, size - 1 if align_corners else size)
        distance = (at - low).abs()
        extra = distance.fmod(span)
        pairs = (distance / span).floor() / 2  # of reflections, which eager counts up to 2**31 - 1
        at = torch.where((pairs == pairs.floor()) & (pairs < 2**30), extra, span - extra) + low
    if padding != _ZEROS:
        at = torch.where(at > 0, at, 0).clamp_max(size - 1)
    return torch.where(at.abs() < 2**31, at, _OUTSIDE)


def _cubic_weight(distance: Tensor, near: bool) -> Tensor:
    if near:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return ((-0.75 * distance + 3.75) * distance - 6) * distance + 3


def _taps(
    grid: Tensor, size: Any, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The coordinates that are read along one axis, each with its weight."""
    if align_corners:
        at = (grid + 1) / 2 * (size - 1)
    else:
        at = fma(grid + 1, grid.new_full((), size), grid.new_full((), -1)) / 2
    if mode in (_LINEAR, _NEAREST):
        at = _padded(at, size, padding, align_corners)
    if mode == _NEAREST:
        return [(at.round(), torch.ones_like(at))]
    low = at.floor()
    if mode == _LINEAR:
        return [(low, low + 1 - at), (low + 1, at - low)]
    return [
        (
            _padded(low + step, size, padding, align_corners),
            _cubic_weight((at - low - step).abs(), near=step in (0, 1)),
        )
        for step in (-1, 0, 1, 2)
    ]


@decomposes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sampler(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    x = with_pixels(x, x.dim() - 2)
    wide, sizes = computed_in(x.dtype), x.shape[2:]
    grid = grid.to(wide).unsqueeze(1)
    options = (interpolation_mode, padding_mode, align_corners)
    # The grid lists its coordinates from the last axis to the first.
    axes = [_taps(grid[..., -1 - dim], size, *options) for dim, size in enumerate(sizes)]
    plane = [along(torch.arange(x.shape[dim], device=x.device), dim, x.dim()) for dim in (0, 1)]

    def term(taps: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        at = [by_instruction(coordinate, torch.int64) for coordinate, _ in taps]
        bounds = ((each >= 0) & (each < size) for each, size in zip(at, sizes, strict=True))
        inside = functools.reduce(torch.logical_and, bounds).expand(*x.shape[:2], *grid.shape[2:-1])
        value: Tensor = aten._unsafe_masked_index(x, inside, plane + at, 0)
        return value.to(wide) * functools.reduce(torch.mul, (weight for _, weight in taps))

    return functools.reduce(torch.add, map(term, itertools.product(*axes))).to(x.dtype)
