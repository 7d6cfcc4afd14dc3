"""Binary searches and histograms, and the operators that are built on them."""

import math
from typing import Any

import torch
from torch import Tensor

from ..primitives import CannotLowerError, decomposes, launch, primitive, typical
from .common import aten, blocks, computed_in, fixed, layout, require
from .scatter import combine_at
from .scatter_kernels import kernship_search
from .sort import sort_rows

_BLOCK = 256
_FEW_TO_TEST = 128  # up to this many, `isin` compares every pair


@primitive
def search_rows(sequences: Tensor, values: Tensor, right: bool, dtype: torch.dtype) -> Tensor:
    """`searchsorted` for operands of one dtype."""
    out = values.new_empty(values.shape, dtype=dtype)
    sizes, strides = layout(values)
    shared = (0,) * len(sizes) if sequences.dim() == 1 else (*sequences.stride()[:-1], 0)
    launch(
        kernship_search,
        (blocks(out.numel(), _BLOCK),),
        *(sequences, values, out, out.numel(), sequences.shape[-1], sequences.stride(-1)),
        *map(fixed, (sizes, shared, strides)),
        RIGHT=right,
        BLOCK=_BLOCK,
    )
    return out


def _as_tensor(value: Any, dtype: torch.dtype, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    return torch.scalar_tensor(value, dtype=dtype, device=like.device)


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequences: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    if sorter is not None:
        length = sequences.shape[-1]
        require((sorter >= 0) & (sorter < length), "searchsorted: sorter index out of range")
        sequences = sequences.gather(-1, sorter.clamp(0, length - 1))
    dtype = torch.result_type(sequences, values)
    operands = sequences.to(dtype), _as_tensor(values, dtype, sequences)
    result = torch.int32 if out_int32 else torch.int64
    return search_rows(*operands, right or side == "right", result)


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(
    values: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Any:
    return searchsorted(boundaries, values, out_int32=out_int32, right=right)


@decomposes(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(elements: Any, tests: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    dtype = torch.result_type(elements, tests)
    like = elements if isinstance(elements, Tensor) else tests
    elements, tests = _as_tensor(elements, dtype, like), _as_tensor(tests, dtype, like).reshape(-1)
    count = tests.shape[0]
    if typical(count) <= _FEW_TO_TEST or count == 0:
        found = (elements.unsqueeze(-1) == tests).any(-1)
    else:
        ordered = sort_rows(tests, False)[0]
        # A NaN would mislead the search. It sorts last, so infinity can stand in for it.
        guide = ordered.nan_to_num(torch.inf, torch.inf, -torch.inf)
        at = search_rows(guide, elements, False, torch.int64).clamp_max(count - 1)
        found = aten._unsafe_index(ordered, [at]) == elements
    return ~found if invert else found


@decomposes(aten.take.default)
def take(x: Tensor, index: Tensor) -> Any:
    return aten.index(x.reshape(-1), [index.reshape(-1)]).view(index.shape)


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:
        raise CannotLowerError("has a size that depends on its input's values: give output_size")
    require(
        (repeats >= 0).all() & (repeats.sum() == output_size),
        "repeat_interleave: repeats must not be negative, and must add up to output_size",
    )
    positions = torch.arange(output_size, device=repeats.device)
    return search_rows(repeats.cumsum(0), positions, True, repeats.dtype)


@decomposes(aten.nonzero_static.default)
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if x.dim() == 0 or x.numel() == 0:
        return x.new_full((size, x.dim()), fill_value, dtype=torch.int64)
    seen = (x != 0).reshape(-1).cumsum(0)
    position = search_rows(seen, torch.arange(size, device=x.device), True, torch.int64)
    coordinates = [position // math.prod(x.shape[d + 1 :]) % x.shape[d] for d in range(x.dim())]
    return torch.where(position[:, None] < x.numel(), torch.stack(coordinates, 1), fill_value)


@decomposes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros((bins,))
    wide = computed_in(x.dtype) if x.is_floating_point() else torch.int64
    values = x.to(wide)
    low, high = (torch.scalar_tensor(end, dtype=wide, device=x.device) for end in (min, max))
    if (min == max) if x.is_floating_point() else (torch.sym_int(min) == torch.sym_int(max)):
        low, high = values.amin(), values.amax()
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
        require(low.isfinite() & high.isfinite(), "histc: the range of the input is not finite")
    elif not -torch.inf < min < max < torch.inf:
        raise CannotLowerError(f"needs a finite range that rises, got {min} to {max}")
    counted = (values >= low) & (values <= high)
    scaled = (torch.where(counted, values, low) - low) * bins
    if x.is_floating_point():
        # A quotient of doubles, once rounded, is the exact float32 quotient.
        chosen = (scaled.double() / (high - low).double()).to(wide).to(torch.int64)
    else:
        chosen = scaled.div(high - low, rounding_mode="trunc")
    totals = x.new_zeros((bins,), dtype=torch.int64)
    counts: Tensor = combine_at(totals, chosen.clamp(0, bins - 1), counted.long(), "sum")
    return counts.to(x.dtype)
