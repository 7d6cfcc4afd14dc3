"""Quantiles, covariances, combinations and hashes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...tracing import internals
from ...tracing.statistics import combination_count
from ..primitives import decomposes
from .common import along, as_rows, aten, require
from .products import matrix_product
from .searching import nonzero_static
from .sort import sort_rows


def _ranks_are_doubles() -> bool:
    """Later releases of PyTorch find ranks in float64, where float32's 0.6 times 5 is above 3."""
    with internals.unobserved():
        x = torch.arange(6, dtype=torch.float32, device="cpu")
        return x.quantile(0.6, interpolation="higher").item() == 4


_DOUBLE_RANKS = _ranks_are_doubles()


def _quantile(
    skip_nan: bool,
    x: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    if isinstance(q, Tensor):
        require((q >= 0) & (q <= 1), "quantile: q must be between 0 and 1")
    else:
        q = x.new_full((), q)
    ordered = sort_rows(x.reshape(-1) if dim is None else as_rows(x, dim), False)[0]
    last = ordered.shape[-1] - 1
    last_number = (ordered == ordered).sum(-1, keepdim=True) - 1
    rank = torch.atleast_1d(q).to(
        torch.float64 if _DOUBLE_RANKS else x.dtype
    ) * last_number.clamp_min(0)
    if not skip_nan:
        rank = torch.where(last_number < last, torch.full_like(rank, last), rank)

    def at(position: Tensor) -> Tensor:
        return torch.gather(ordered, -1, position.long().clamp(0, last))

    if interpolation in ("linear", "midpoint"):
        weight = rank - rank.floor() if interpolation == "linear" else torch.full_like(rank, 0.5)
        out = torch.lerp(at(rank), at(rank.ceil()), weight.to(x.dtype))
    else:
        rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
        out = at(rounding[interpolation](rank))
    out = out.movedim(-1, 0)
    if keepdim and x.dim():
        out = out[(..., *[None] * x.dim())] if dim is None else out.unsqueeze(dim % x.dim() + 1)
    return out if q.dim() else out.squeeze(0)


decomposes(aten.quantile.default, aten.quantile.scalar)(functools.partial(_quantile, False))
decomposes(aten.nanquantile.default, aten.nanquantile.scalar)(functools.partial(_quantile, True))


@decomposes(aten.cov.default)
def cov(
    x: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Any:
    rows = torch.atleast_2d(x)
    given = [torch.atleast_1d(each) for each in (fweights, aweights) if each is not None]
    for each in given:
        require(each >= 0, "cov: weights cannot be negative")
    weights = functools.reduce(torch.mul, given or [rows.new_ones(rows.shape[1], dtype=torch.int8)])
    total = weights.sum()
    if given:
        require(total != 0, "cov: the weights add up to zero")
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    products = matrix_product(centred, (centred * weights).t(), centred.dtype)
    out = products / (total - lost).clamp_min(0)
    return out.view(()) if rows.shape[0] == 1 else out


@decomposes(aten.combinations.default)
def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if r == 0:
        return x.new_empty((0,))
    length = x.shape[0]
    places = [along(torch.arange(length, device=x.device), dim, r) for dim in range(r)]
    rising = x.new_ones([length] * r, dtype=torch.bool)
    for earlier, later in itertools.pairwise(places):
        rising = rising & (earlier <= later if with_replacement else earlier < later)
    chosen = nonzero_static(rising, size=combination_count(length, r, with_replacement))
    return aten._unsafe_index(x, [chosen])


@decomposes(aten.hash_tensor.default)
def hash_tensor(x: Tensor, dim: Sequence[int] = (), *, keepdim: bool = False, mode: int = 0) -> Any:
    """The exclusive or of the elements' bits, once each is widened to 64."""
    bits = x.double().view(torch.int64) if x.is_floating_point() else x.long()
    dims = sorted(each % x.dim() for each in dim or range(x.dim())) if x.dim() else []
    total = torch.ops.prims.xor_sum(bits, dims) if dims else bits
    for each in dims if keepdim else ():
        total = total.unsqueeze(each)
    return total.view(torch.uint64)
