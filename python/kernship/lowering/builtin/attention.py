"""`scaled_dot_product_attention`: brings its many forms into the one that our kernels take."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...tracing import seeded
from ...tracing.attention import skips_hidden_keys
from ...tracing.shortcuts.attention_rule import MASKED_OUT
from .. import dropped_masks
from ..primitives import STORED_STRIDES, decomposes, typical
from .attention_flash import flash_attention
from .common import aten, computed_in, known

type Dropout = Callable[[Tensor], Tensor]

_FLASH_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_SCALES = (1e-15, 1e15)  # the kernels need a positive scale that cannot overflow by itself


@decomposes(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    assert dropout_p == 0, "the trace records a call with dropout as `seeded.attention`"
    return _attention(query, key, value, attn_mask, is_causal, scale, enable_gqa, None)


@decomposes(dropped_masks.IS_CAUSAL)
def mask_is_causal(mask: Tensor, queries: Any, keys: Any) -> Tensor:
    if mask.dtype == torch.bool:
        return (mask == _causal(queries, keys, mask.device)).all()
    hidden = mask.to(computed_in(mask.dtype)) <= MASKED_OUT
    return torch.where(_causal(queries, keys, mask.device), mask == 0, hidden).all()


@decomposes(dropped_masks.ATTENTION)
def attention_that_may_drop_its_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    grouped: bool,
    dropped: Tensor,
    skips_hidden: bool,
) -> Tensor:
    if skips_hidden and _suits_flash(query, scale):
        return _attention(query, key, value, mask, False, scale, grouped, None, dropped)
    unused = dropped & (torch.arange(key.shape[-2], device=key.device) >= query.shape[-2])
    key, value = (torch.where(unused[:, None], 0, x) for x in (key, value))
    return _attention(query, key, value, mask, False, scale, grouped, None)


@decomposes(seeded.attention)
def attention_with_dropout(
    seed: Tensor,
    sizes: list[Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    def dropout(weights: Tensor) -> Tensor:
        kept: Tensor = seeded.bernoulli(seed, [*weights.shape], weights.dtype, 1 - p)
        return weights * kept * (0.0 if p == 1 else 1 / (1 - p))

    return _attention(query, key, value, mask, causal, scale, grouped, dropout)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout: Dropout | None,
    dropped: Tensor | None = None,
) -> Tensor:
    rank = max(x.dim() for x in (query, key, value))
    # Inputs without heads get a single one. The axis before the tokens is then a batch.
    headless = rank == 3 and not enable_gqa
    q, k, v = (_with_heads(x, rank, headless) for x in (query, key, value))
    mask = None if attn_mask is None else _with_heads(attn_mask, rank, headless)
    outer = [_broadcast(*(x.shape[d] for x in (q, k, v))) for d in range(q.dim() - 3)]
    heads = q.shape[-3] if enable_gqa else _broadcast(*(x.shape[-3] for x in (q, k, v)))
    queries, keys = q.shape[-2], k.shape[-2]
    shape = (*outer, heads, queries, v.shape[-1])

    if known(math.prod(shape) == 0) or known(keys == 0):
        out = q.new_zeros(shape)
    else:
        q = _one_batch(q, outer, heads)
        q = q.expand(math.prod(outer), -1, -1, -1) if known(q.shape[0] == 1) else q
        k, v = (_one_batch(x, outer) for x in (k, v))
        if k.shape[1] != v.shape[1]:
            k, v = (_for_each_head(x, heads) for x in (k, v))
        if mask is not None:
            mask = _one_batch(mask, outer)
            for dim, size in enumerate((q.shape[0], heads, queries, keys)):
                mask = _broadcastable(mask, dim, size)
        flash = dropout is None and _suits_flash(q, scale)
        if is_causal and not (flash and skips_hidden_keys(q.dtype, query.dim(), enable_gqa)):
            mask, is_causal = _with_causal(mask, q, keys), False
        if flash:
            heads_first = rank != 4 or _is_stored_heads_first()
            out = flash_attention(q, k, v, mask, is_causal, scale, heads_first, dropped)
            out = out if heads_first else out.transpose(1, 2)
        else:
            out = _plain(q, k, v, mask, dropout, scale)
        out = out.unflatten(0, outer) if len(outer) > 1 else out
    if headless:
        return out.squeeze(1)
    return out[(0,) * (4 - rank)] if rank < 4 else out


def _suits_flash(query: Tensor, scale: float | None) -> bool:
    return query.dtype in _FLASH_DTYPES and (scale is None or _SCALES[0] < scale < _SCALES[1])


def _is_stored_heads_first() -> bool:
    """A result that need not be stored is best made tokens first, since models then join heads."""
    strides = STORED_STRIDES.get()
    return strides is not None and len(strides) == 4 and typical(strides[1]) > typical(strides[2])


def _with_heads(x: Tensor, rank: int, headless: bool) -> Tensor:
    """A view as [batch dimensions, heads, tokens, size], with at least one batch dimension."""
    x = x[(None,) * (rank - x.dim())]
    return x.unsqueeze(1) if headless else x[(None,) * max(4 - rank, 0)]


def _broadcast(*sizes: Any) -> Any:
    """The size that `sizes` broadcast to. Equal sizes are not asked whether they are 1."""
    open_sizes = [size for size in sizes if not known(size == 1)]
    return functools.reduce(lambda a, b: a if a == b or b == 1 else b, open_sizes or [1])


def _broadcastable(x: Tensor, dim: int, size: Any) -> Tensor:
    """`x`, whose dimension `dim` is either `size` or the constant 1."""
    if known(x.shape[dim] == 1) or x.shape[dim] == size:
        return x
    assert x.shape[dim] == 1, "any other size would lose items here"
    return x.select(dim, 0).unsqueeze(dim)


def _one_batch(x: Tensor, outer: list[Any], heads: Any = None) -> Tensor:
    """`x` with one batch dimension, which is 1 if all batch items share it."""
    if heads is not None and not known(x.shape[-3] == heads):
        x = _broadcastable(x, x.dim() - 3, heads).expand(*x.shape[:-3], heads, -1, -1)
    for dim, size in enumerate(outer):
        x = _broadcastable(x, dim, size)
    if len(outer) > 1 and not all(known(size == 1) for size in x.shape[:-3]):
        x = x.expand(*outer, -1, -1, -1)
    return x.flatten(0, -4)


def _for_each_head(x: Tensor, heads: Any) -> Tensor:
    """Keys or values, repeated for each head of queries that shares them."""
    if known(x.shape[1] == heads):
        return x
    group = torch.sym_max(heads // torch.sym_max(x.shape[1], 1), 1)
    index = torch.arange(heads, device=x.device) // group
    return aten._unsafe_index(x, [None, index])  # type: ignore[no-any-return]


def _causal(queries: Any, keys: Any, device: torch.device) -> Tensor:
    query, key = (torch.arange(count, device=device) for count in (queries, keys))
    return key <= query[:, None]


def _with_causal(mask: Tensor | None, q: Tensor, keys: Any) -> Tensor:
    """A mask that also hides from each query the keys after its own position."""
    seen = _causal(q.shape[2], keys, q.device)[None, None]
    if mask is None:
        return seen
    return mask & seen if mask.dtype == torch.bool else mask + _as_bias(seen, mask.dtype)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask).to(dtype)


def _plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: Dropout | None,
    scale: float | None,
) -> Tensor:
    """The formula itself, which keeps every score in memory."""
    dtype, wide = q.dtype, computed_in(q.dtype)
    q, k, v = (_for_each_head(x, q.shape[1]).to(wide) for x in (q, k, v))
    q = q / q.new_full((), q.shape[3]).sqrt() if scale is None else q * scale
    scores = _product(q, k.transpose(2, 3))
    if mask is not None:
        scores = scores + _as_bias(mask, wide)
    # The extra column gives a row of no keys a maximum too.
    top = aten.constant_pad_nd(scores, [0, 1], -math.inf).amax(-1, keepdim=True)
    weights = (scores - torch.where(top == -math.inf, 0.0, top)).exp()
    total = weights.sum(-1, keepdim=True)
    weights = weights / torch.where(total == 0, 1.0, total)
    return _product(dropout(weights) if dropout else weights, v).to(dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    outer = a.shape[:2]
    left, right = (x.expand(*outer, -1, -1).flatten(0, 1) for x in (a, b))
    return torch.unflatten(torch.bmm(left, right), 0, outer)
