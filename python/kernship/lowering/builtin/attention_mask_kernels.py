# mypy: allow-untyped-defs, allow-incomplete-defs
"""Kernels that run before attention, so that it reads a mask quickly and can skip hidden keys."""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(float("-inf"))  # the score of a key that a query must not see
CHECKS = tl.constexpr(32)  # programs that check one head's keys and values


@triton.jit
def all_ordinary(x):
    """Whether `x` is finite, and so small that no score made from it can overflow."""
    return tl.min((tl.abs(x.to(tl.float32)) < 1e10).to(tl.int32))


@triton.jit(do_not_specialize=["batch_stride", "token_stride", "rows", "queries", "keys"])
def kernship_attention_mask(
    mask, bias, spans, batch_stride: tl.int64, token_stride: tl.int64, column_stride,
    rows: tl.int64, queries: tl.int64, keys: tl.int64, width: tl.int64,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Copy a mask into aligned rows of `width` floats, and find the keys that each row spans."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), rows - 1)
    mask += (row // queries * batch_stride + row % queries * token_stride)[:, None]
    lane = tl.arange(0, BLOCK_N)[None, :]
    begin, end = tl.zeros([BLOCK_M], tl.int64) + keys, tl.zeros([BLOCK_M], tl.int64)
    for block in range(tl.cdiv(width, BLOCK_N).to(tl.int32)):
        start = tl.cast(block, tl.int64) * BLOCK_N
        present = lane < tl.minimum(keys - start, BLOCK_N).to(tl.int32)
        value = tl.load(mask + (start + lane) * column_stride, present, 0)
        value = tl.where(value, 0.0, HIDDEN) if value.dtype == tl.int1 else value.to(tl.float32)
        tl.store(bias + row[:, None] * width + start + lane, value, start + lane < width)
        if spans is not None:
            shown = present & (value != HIDDEN)
            high = tl.max(tl.where(shown, lane + 1, 0), 1)
            low = tl.min(tl.where(shown, lane, BLOCK_N), 1)
            begin = tl.where(high > 0, tl.minimum(begin, start + low), begin)
            end = tl.where(high > 0, start + high, end)
    if spans is not None:
        tl.store(spans + 2 * row, begin)
        tl.store(spans + 2 * row + 1, end)


@triton.jit
def _head_is_ordinary(x, batch, head, strides, keys, size, BLOCK_D: tl.constexpr):
    """`all_ordinary` of this program's share of a head."""
    BLOCK_N: tl.constexpr = 8192 // BLOCK_D
    feature = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    x += batch * strides[0] + head * strides[1] + feature * strides[3]
    result = 1
    for tile in range(tl.program_id(1), tl.cdiv(keys, BLOCK_N).to(tl.int32), CHECKS):
        token = (tl.cast(tile, tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
        values = tl.load(x + token * strides[2], (token < keys) & (feature < size), 0.0)
        result = result & all_ordinary(values)
    return result


@triton.jit(do_not_specialize=["keys", "kv_heads"])
def kernship_attention_check(
    k, v, ordinary,
    k_batch: tl.int64, k_head: tl.int64, k_token, k_column,
    v_batch: tl.int64, v_head: tl.int64, v_token, v_column,
    keys: tl.int64, kv_heads, size, value_size, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Find out whether the keys and values are all ordinary. The grid is (pairs, CHECKS)."""
    pair = tl.program_id(0).to(tl.int64)
    batch, head = pair // kv_heads, pair % kv_heads
    k_strides, v_strides = (
        (k_batch, k_head, k_token, k_column),
        (v_batch, v_head, v_token, v_column),
    )
    result = _head_is_ordinary(k, batch, head, k_strides, keys, size, BLOCK_D)
    result = result & _head_is_ordinary(v, batch, head, v_strides, keys, value_size, BLOCK_V)
    tl.store(ordinary + pair * CHECKS + tl.program_id(1), result)
