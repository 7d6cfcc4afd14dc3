"""Scatters that reduce, for the reductions and dtypes that Inductor has no atomic operation for."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..primitives import CannotLowerError, decomposes, launch, primitive
from .common import CHECKED, along, aten, blocks, computed_in, fixed, layout, require
from .copying import dense_copy
from .scatter_kernels import kernship_combine_at

_BLOCK = 256
_INDUCTOR_ADDS = (torch.float32, torch.float64, torch.int32)


@primitive
def combine_at(base: Tensor, positions: Tensor, values: Tensor, kind: str) -> Tensor:
    """`base`, with each value combined into the element at its row-major position.

    `kind` is "set", "sum", "prod", or for integers "amax" or "amin". All but "set" need elements
    of 32 or 64 bits. A position outside `base` is an error at run time.
    """
    out, room, count = dense_copy(base), base.numel(), positions.numel()
    launch(
        kernship_combine_at,
        (blocks(count, _BLOCK),),
        *(out, positions, values, room, count),
        *map(fixed, (*layout(positions), layout(values)[1])),
        KIND=kind,
        BLOCK=_BLOCK,
        **CHECKED,
    )
    return out


def _flip_negatives(bits: Tensor) -> Tensor:
    """Turn the bits of floats into integers in the same order, or back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _combined(base: Tensor, positions: Tensor, values: Tensor, kind: str) -> Tensor:
    """`combine_at` for elements of 32 or 64 bits, in which a NaN wins "amax" and "amin"."""
    if kind not in ("amax", "amin") or not base.is_floating_point():
        out: Tensor = combine_at(base, positions, values, kind)
        return out
    bits = torch.int32 if base.dtype == torch.float32 else torch.int64
    nan = torch.iinfo(bits).max if kind == "amax" else torch.iinfo(bits).min
    keys = [torch.where(x != x, nan, _flip_negatives(x.view(bits))) for x in (base, values)]
    return _flip_negatives(combine_at(keys[0], positions, keys[1], kind)).view(base.dtype)


def neutral(kind: str, dtype: torch.dtype) -> float:
    """The value that leaves a reduction unchanged."""
    if kind not in ("amax", "amin"):
        return int(kind == "prod")
    if dtype.is_floating_point:
        return -math.inf if kind == "amax" else math.inf
    return torch.iinfo(dtype).min if kind == "amax" else torch.iinfo(dtype).max


def count_at(shape: Sequence[int], positions: Tensor) -> Tensor:
    """How often each row-major position of `shape` occurs."""
    return _combined(positions.new_zeros(shape), positions, torch.ones_like(positions), "sum")


def reduce_at(
    x: Tensor, positions: Tensor, values: Tensor, kind: str, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` at row-major positions, for any real dtype."""
    wide = computed_in(x.dtype) if x.is_floating_point() or x.itemsize >= 4 else torch.int32
    base, combination = x.to(wide), "sum" if kind == "mean" else kind
    if kind == "mean" or not include_self:
        counts = count_at(x.shape, positions)
        if not include_self:
            base = torch.where(counts > 0, neutral(combination, wide), base)
    out = _combined(base, positions, values.to(wide), combination)
    if kind == "mean":
        counts = (counts + int(include_self)).clamp_min(1)
        if x.is_floating_point():
            out = out / counts
        else:
            out = out.to(x.dtype).to(torch.int64).div(counts, rounding_mode="floor")
    return out.to(x.dtype)


def scattered_positions(shape: Sequence[int], dim: int, index: Tensor) -> Tensor:
    """The row-major positions that a scatter writes, with -1 for an index out of range."""
    shape, index = shape or (1,), torch.atleast_1d(index).to(torch.int64)
    dim %= len(shape)
    positions = index * math.prod(shape[dim + 1 :])
    for other, size in enumerate(index.shape):
        if other != dim:
            coordinate = along(torch.arange(size, device=index.device), other, len(shape))
            positions = positions + coordinate * math.prod(shape[other + 1 :])
    return torch.where((index >= 0) & (index < shape[dim]), positions, -1)


def _scatter(x: Tensor, dim: int, index: Tensor, src: Any, kind: str, include_self: bool) -> Any:
    if index.dim() != x.dim() and index.numel() == 0:  # PyTorch allows any empty index
        return x.clone()
    positions = scattered_positions(x.shape, dim, index)
    if isinstance(src, Tensor):
        values = torch.atleast_1d(src)
        for each, size in enumerate(positions.shape):
            values = values.narrow(each, 0, size)
    else:
        values = x.new_full(positions.shape, src)
    return reduce_at(x, positions, values, kind, include_self)


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce == "sum" and include_self and x.dtype in _INDUCTOR_ADDS:
        return NotImplemented
    return _scatter(x, dim, index, src, reduce, include_self)


@decomposes(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    return scatter_reduce(x, dim, index, src, "sum")


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with_reduce(x: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str) -> Any:
    return _scatter(x, dim, index, src, {"add": "sum", "multiply": "prod"}[reduce], True)


@decomposes(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    source = torch.atleast_1d(source)
    spread = along(torch.atleast_1d(index), dim % source.dim(), source.dim()).expand(source.shape)
    positions = scattered_positions(x.shape, dim, spread)
    return reduce_at(x, positions, source, reduce, include_self)


def _put_under_mask(
    x: Tensor, first: int, mask: Tensor, values: Tensor, accumulate: bool
) -> Tensor:
    """`x[..., mask] = values`, where the mask starts at dimension `first`."""
    rest = x.dim() - first - mask.dim()
    mask, values = mask.bool(), _with_rank(values, first + 1 + rest)
    if values.shape[first] == 1:
        taken = values.unflatten(first, [1] * mask.dim()) if mask.dim() else values.squeeze(first)
    else:
        count = values.shape[first]
        require(mask.sum() == count, "the mask selects another number of elements than is given")
        if count == 0:
            return x.clone()
        number = mask.reshape(-1).cumsum(0).view(mask.shape) - 1
        taken = aten._unsafe_index(values, [None] * first + [number.clamp(0, count - 1)])
    return torch.where(mask[(..., *[None] * rest)], x + taken if accumulate else taken, x)


def _with_rank(values: Tensor, rank: int) -> Tensor:
    """Add or drop leading dimensions of size 1."""
    extra = values.dim() - rank
    return values[(0,) * extra] if extra > 0 else values[(None,) * -extra]


@decomposes(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for _, index in given):
        if len(given) > 1:
            raise CannotLowerError("cannot take a mask together with other index tensors")
        return _put_under_mask(x, *given[0], values.to(x.device, x.dtype), accumulate)
    if not accumulate or x.dtype in _INDUCTOR_ADDS:
        return NotImplemented
    positions = torch.arange(x.numel(), device=x.device).view(x.shape)
    if given:
        positions = aten.index(positions, indices)
    values = _with_rank(values.to(x.device), positions.dim()).expand(positions.shape)
    return reduce_at(x, positions, values, "sum")


@decomposes(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    count = source.numel()
    require(mask.sum() <= count, "masked_scatter: the mask selects more than the source holds")
    if count == 0:
        return x.clone(memory_format=torch.contiguous_format)
    number = mask.reshape(-1).cumsum(0).view(mask.shape) - 1
    taken = aten._unsafe_index(source.reshape(-1), [number.clamp(0, count - 1)])
    return torch.where(mask, taken, x).contiguous()
