"""Indexing operators that reject a negative index in eager, where Inductor would wrap it around.

Inductor's kernels check every index before they use it. So a negative index is replaced by one that
is too large.
"""

from typing import Any

import torch
from torch import Tensor

from ..primitives import decomposes
from .common import along, aten

_TOO_LARGE = 2**62


def _unwrapped(index: Tensor) -> Tensor:
    return torch.where(index < 0, _TOO_LARGE, index.long())


def _at(x: Tensor, dim: int, index: Tensor) -> list[Tensor | None]:
    """The indices that select along one dimension, for `aten.index` and `aten.index_put`."""
    return [*[None] * (dim % max(x.dim(), 1)), _unwrapped(index)]


@decomposes(aten.embedding.default)
def _embedding(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> Any:
    return aten.index(weight, _at(weight, 0, indices))


@decomposes(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    picked = aten.index(torch.atleast_1d(x), _at(x, dim, index.reshape(-1)))
    return picked if x.dim() else picked.squeeze(0)


@decomposes(aten.gather.default)
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if index.numel() == 0:
        return x.new_zeros(index.shape)
    table, given = torch.atleast_1d(x), torch.atleast_1d(index)
    rank = table.dim()
    indices = [along(torch.arange(n, device=x.device), i, rank) for i, n in enumerate(given.shape)]
    indices[dim] = _unwrapped(given)
    return aten.index(table, indices).reshape(index.shape)


def _put(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Any:
    indices = _at(x, dim, index.reshape(-1))
    result = aten.index_put(torch.atleast_1d(x), indices, torch.atleast_1d(source), accumulate)
    return result if x.dim() else result.squeeze(0)


@decomposes(aten.index_copy.default)
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return _put(x, dim, index, source, accumulate=False)


@decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """This one does count from the end, but PyTorch writes it with `index_copy`."""
    source = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    wrapped = torch.where(index < 0, index + torch.atleast_1d(x).shape[dim], index)
    return _put(x, dim, wrapped, source, accumulate=False)


@decomposes(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    scaled = source if alpha == 1 else (source * alpha).to(x.dtype)
    return _put(x, dim, index, scaled, accumulate=True)
