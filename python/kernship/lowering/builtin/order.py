"""Operators that depend on the order of a row's values: sort, topk, median, mode and others."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..primitives import decomposes
from .common import as_rows, aten, from_rows, power_of_two
from .sort import LARGEST_K, sort_rows, topk_rows

type _Pair = tuple[Tensor, Tensor]


@decomposes(aten.sort.stable)
def stable_sort(
    x: Tensor, *, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> _Pair:
    values, indices = sort_rows(as_rows(x, dim), descending)
    return from_rows(values, x, dim), from_rows(indices, x, dim)


@decomposes(aten.sort.default)
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return stable_sort(x, dim=dim, descending=descending)


def _first(rows: Tensor, k: Any, descending: bool) -> _Pair:
    # A dynamic k costs a variant for each of these that it may pass.
    runs = [power_of_two(k, 2, LARGEST_K)] if isinstance(k, int) else [64, LARGEST_K]
    for run in runs:
        if k <= run:
            values, indices = topk_rows(rows, k, run, descending)
            return values, indices
    values, indices = sort_rows(rows, descending)
    return values.narrow(-1, 0, k), indices.narrow(-1, 0, k)


@decomposes(aten.topk.default)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> _Pair:
    values, indices = _first(as_rows(x, dim), k if x.dim() else 1, largest)
    return from_rows(values, x, dim), from_rows(indices, x, dim)


def _reduced(pair: _Pair, x: Tensor, dim: int, keepdim: bool) -> _Pair:
    """Give rows of one element the shape of a reduction of `x`."""
    values, indices = (from_rows(r, x, dim) if keepdim else r.squeeze(-1) for r in pair)
    return values, indices


def _at(pair: _Pair, position: Tensor) -> _Pair:
    return pair[0].gather(-1, position), pair[1].gather(-1, position)


@decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> _Pair:
    values, indices = _first(as_rows(x, dim), k, False)
    return _reduced((values.narrow(-1, k - 1, 1), indices.narrow(-1, k - 1, 1)), x, dim, keepdim)


def _middle(rows: Tensor, skip_nan: bool) -> _Pair:
    """The lower median of each row. If NaNs count, it is a row's first NaN."""
    pair, length = sort_rows(rows, False), rows.shape[-1]
    numbers = (pair[0] == pair[0]).sum(-1, keepdim=True)
    position = (numbers - 1).clamp_min(0) // 2
    return _at(pair, position if skip_nan else torch.where(numbers < length, numbers, position))


@decomposes(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool = False) -> _Pair:
    return _reduced(_middle(as_rows(x, dim), False), x, dim, keepdim)


@decomposes(aten.nanmedian.dim)
def nanmedian_along(x: Tensor, dim: int, keepdim: bool = False) -> _Pair:
    return _reduced(_middle(as_rows(x, dim), True), x, dim, keepdim)


def _middle_of_all(x: Tensor, skip_nan: bool) -> Tensor:
    if x.numel() != 0:
        return _middle(x.reshape(-1), skip_nan)[0].squeeze(0)
    if x.is_floating_point():
        return x.new_full((), torch.nan)
    # PyTorch converts a NaN to the integer type on the host.
    return x.new_full((), torch.iinfo(x.dtype).min if x.dtype.itemsize >= 4 else 0)


@decomposes(aten.median.default)
def median(x: Tensor) -> Tensor:
    return _middle_of_all(x, False)


@decomposes(aten.nanmedian.default)
def nanmedian(x: Tensor) -> Tensor:
    return _middle_of_all(x, True)


def _position_of_extreme(operator: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """Over several dimensions, Inductor may count positions in the order of memory."""
    if dim is not None or x.dim() < 2:
        return NotImplemented
    return operator(x.reshape(-1), 0).view([1] * x.dim() if keepdim else [])


for _operator in (aten.argmax.default, aten.argmin.default):
    decomposes(_operator)(functools.partial(_position_of_extreme, _operator))


@decomposes(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> _Pair:
    """The smallest of the most frequent values, and its last index."""
    values, indices = sort_rows(as_rows(x, dim), False)
    position = torch.arange(values.shape[-1], device=x.device)
    previous = aten._unsafe_index(values, [None] * (values.dim() - 1) + [(position - 1).relu()])
    run_start = torch.where(values != previous, position, 0).cummax(-1).values
    longest = (position - run_start).argmax(-1, keepdim=True)
    return _reduced(_at((values, indices), longest), x, dim, keepdim)
