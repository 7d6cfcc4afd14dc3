"""Cumulative operators over a few long rows, which one program per row would leave serial."""

from typing import Any

import torch
from torch import Tensor

from ..primitives import decomposes, launch, primitive, typical
from . import scan_kernels as kernels
from .common import as_rows, aten, blocks, computed_in, from_rows, layout, power_of_two, row_count

_BLOCK = 1024
_LONG_ROW = 8 * _BLOCK
_PROGRAMS = 1024  # enough to fill a large GPU


@primitive
def scan_rows(x: Tensor, kind: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scan of each row, and its indices, which are empty unless `kind` is "max" or "min"."""
    rows, length = row_count(x), x.shape[-1]
    useful = min(blocks(typical(length), _BLOCK), _PROGRAMS // max(typical(rows), 1))
    chunks = power_of_two(useful, 2, _PROGRAMS)
    state = computed_in(dtype) if dtype.is_floating_point else torch.int64
    totals = [x.new_empty((rows, chunks), dtype=each) for each in (state, torch.int64)]
    indexed = kind in ("max", "min")
    out = x.new_empty(x.shape, dtype=dtype)
    indices = x.new_empty(x.shape if indexed else (0,), dtype=torch.int64)
    where = (length, blocks(length, chunks * _BLOCK) * _BLOCK, *layout(x, -1), x.stride(-1))
    options = {"KIND": kind, "CHUNKS": chunks, "BLOCK": _BLOCK}
    launch(kernels.kernship_scan_totals, (rows * chunks,), x, *totals, *where, **options)
    results = (out, indices if indexed else None)
    launch(kernels.kernship_scan_chunks, (rows * chunks,), x, *totals, *results, *where, **options)
    return out, indices


def _scan(x: Tensor, dim: int, kind: str, dtype: torch.dtype) -> Any:
    if x.dim() == 0:
        return NotImplemented
    rows = as_rows(x, dim)
    if typical(rows.shape[-1]) < _LONG_ROW or typical(row_count(rows)) > _PROGRAMS // 8:
        # Inductor starts a scan of integers from -1, which uint8 cannot hold.
        return _scan_of_bytes(x, dim, kind) if dtype == torch.uint8 else NotImplemented
    # An element is converted to the result's dtype before it counts. Kernels can widen it alone.
    if dtype != torch.int64 or x.is_floating_point():
        rows = rows.to(dtype)
    values, indices = scan_rows(rows, kind, dtype)
    if kind in ("max", "min"):
        return from_rows(values, x, dim), from_rows(indices, x, dim)
    return from_rows(values, x, dim)


def _scan_of_bytes(x: Tensor, dim: int, kind: str) -> Any:
    wide = x.to(torch.uint8).long()
    if kind in ("max", "min"):
        values, indices = getattr(wide, f"cum{kind}")(dim)
        return values.to(torch.uint8), indices
    return getattr(wide, f"cum{kind}")(dim).to(torch.uint8)


def _total_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


@decomposes(aten.cumsum.default)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    return _scan(x, dim, "sum", _total_dtype(x, dtype))


@decomposes(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    return _scan(x, dim, "prod", _total_dtype(x, dtype))


@decomposes(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Any:
    return _scan(x, dim, "logsumexp", x.dtype)


@decomposes(aten.cummax.default)
def cummax(x: Tensor, dim: int) -> Any:
    return _scan(x, dim, "max", x.dtype)


@decomposes(aten.cummin.default)
def cummin(x: Tensor, dim: int) -> Any:
    return _scan(x, dim, "min", x.dtype)
