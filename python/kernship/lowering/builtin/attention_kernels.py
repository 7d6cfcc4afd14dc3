# mypy: allow-untyped-defs, allow-incomplete-defs
"""Flash attention in Triton. `attention_flash.py` launches these kernels.

The query heads that share one head of keys form a *group*. A group's queries are packed into
*rows*, with the head varying fastest, so that one program reads the keys once for all of them.

A row's softmax is kept as three running values: `top`, its greatest score so far; `total`, the sum
of its weights 2^((score - top) * rate); and `sums`, the values summed with those weights.
"""

import triton
import triton.language as tl

from .attention_mask_kernels import CHECKS, HIDDEN, all_ordinary

_LOG2_E = tl.constexpr(1.4426950408889634)
# Programs go through this many heads of keys together. That is few enough for their keys to stay in
# the L2 cache, and enough for causal attention to start its longest tiles well before the end.
_SECTION = tl.constexpr(8)


@triton.jit
def _aligned(offset, ALIGN: tl.constexpr):
    """Triton itself notices only multiples of 16, and so would read a head of 72 item by item."""
    if ALIGN > 1:
        offset = tl.multiple_of(offset, ALIGN)
    return offset


@triton.jit
def _place(tiles, pairs):
    """This program's tile of rows, and its pair of a batch item and a head of keys."""
    program = tl.program_id(0)
    first = program // tiles // _SECTION * _SECTION
    width = tl.minimum(pairs - first, _SECTION)
    within = program - first * tiles
    return tiles - 1 - within // width, first + within % width


@triton.jit
def _scale(size, SCALE: tl.constexpr):
    if SCALE is None:
        scale = tl.div_rn(1.0, tl.sqrt_rn(tl.maximum(size, 1).to(tl.float32)))
    else:
        scale = tl.full([], SCALE, tl.float32)
    return scale


@triton.jit
def _rate(scale, ADDITIVE: tl.constexpr):
    """Scores stay unscaled unless a mask is added, since a mask's lowest float would overflow."""
    return _LOG2_E if ADDITIVE else scale * _LOG2_E


@triton.jit
def _present(tile, keys, BLOCK_N: tl.constexpr):
    """Which of a tile's keys exist."""
    left = tl.minimum(keys - tile.to(tl.int64) * BLOCK_N, BLOCK_N)
    return tl.arange(0, BLOCK_N) < left.to(tl.int32)


@triton.jit
def _scores(
    tile, q, k, mask, layout, scale,
    EDGE: tl.constexpr, ADDITIVE: tl.constexpr, CHUNKED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The masked scores of one tile of keys. With `CHUNKED`, `q` holds pointers and not values."""
    keys, size, mask_width, q_column, k_token, k_column, mask_column = layout
    BLOCK_N: tl.constexpr = k.shape[0]
    BLOCK_D: tl.constexpr = k.shape[1]
    start, feature = tile.to(tl.int64) * BLOCK_N, tl.arange(0, BLOCK_D)[None, :]
    present = _present(tile, keys, BLOCK_N)[:, None] if EDGE else True
    scores = tl.zeros([q.shape[0], BLOCK_N], tl.float32)
    if mask is not None:
        if EDGE:
            readable = start + tl.arange(0, BLOCK_N)[None, :] < mask_width
            bias = tl.load(mask + start * mask_column, readable, 0)
        else:
            bias = tl.load(mask + start * mask_column)
        bias = tl.where(bias, 0.0, HIDDEN) if bias.dtype == tl.int1 else bias.to(tl.float32)
        if not ADDITIVE:
            # Zeros and -inf need no scaling, so the product can add them. As in PyTorch, they are
            # added and not selected, which leaves a NaN in sight.
            scores = tl.broadcast_to(bias, scores.shape)
    k += start * k_token
    if CHUNKED:
        for chunk in range(tl.cdiv(size, BLOCK_D)):
            done, inside = tl.cast(chunk, tl.int64) * BLOCK_D, chunk * BLOCK_D + feature < size
            left = tl.load(q + done * q_column, inside, 0.0)
            right = tl.load(k + done * k_column, inside & present, 0.0)
            scores = tl.dot(left, tl.trans(right), scores, input_precision=PRECISION)
    else:
        right = tl.load(k, (feature < size) & present, 0.0)
        scores = tl.dot(q, tl.trans(right), scores, input_precision=PRECISION)
    if ADDITIVE:
        scores = scores * scale + bias
    return scores


@triton.jit
def _weigh(scores, top, total, rate):
    """A tile's weights, the factor by which earlier sums decay, and the new `top` and `total`."""
    higher = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(higher == HIDDEN, 0.0, higher)
    # Subtracting before multiplying is exact at the greatest score, however large that is.
    weights = tl.exp2((scores - shift[:, None]) * rate)
    decay = tl.exp2((top - shift) * rate)
    return weights, decay, higher, total * decay + tl.sum(weights, 1)


@triton.jit
def _add_values(sums, weights, decay, pointers, wanted, PRECISION: tl.constexpr):
    values = tl.load(pointers, wanted, 0.0)
    sums = sums * decay[:, None]
    return tl.dot(weights.to(values.dtype), values, sums, input_precision=PRECISION)


@triton.jit
def _normalised(sums, total):
    """A row that saw no key has a total of zero, and gives zeros."""
    return sums * (1.0 / tl.where(total == 0, 1.0, total))


_COUNTS = ["queries", "keys", "kv_heads", "group", "tiles", "pairs", "splits", "offered"]


@triton.jit(do_not_specialize=_COUNTS)
def kernship_attention(
    q, k, v, mask, dropped, spans, ordinary, status, out, partial_sums, partial_softmax,
    q_batch: tl.int64, q_head: tl.int64, q_token, q_column,
    k_batch: tl.int64, k_head: tl.int64, k_token, k_column,
    v_batch: tl.int64, v_head: tl.int64, v_token, v_column,
    mask_batch: tl.int64, mask_head: tl.int64, mask_token: tl.int64, mask_column,
    mask_width: tl.int64, queries: tl.int64, keys: tl.int64, kv_heads, group, size, value_size,
    tiles: tl.int32, pairs: tl.int32, splits: tl.int32, offered: tl.int32,
    SCALE: tl.constexpr, CAUSAL: tl.constexpr, ADDITIVE: tl.constexpr, ONE_MASK_ROW: tl.constexpr,
    HEADS_FIRST: tl.constexpr, CHUNKED: tl.constexpr, ONE_LOOP: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of rows * pairs, splits of the keys, chunks of the values' head).

    A pair is a batch item and a head of keys. `out` is contiguous. With several splits, each
    program leaves its running values in the partial buffers for `kernship_attention_merge` instead.

    `dropped` says on the device what `CAUSAL` says at compile time.
    `spans` and `ordinary` come from the kernels for masks, and let hidden tiles be skipped.
    `status` and `offered` say whether the Hopper kernel has done the work already.
    """
    if status is not None:  # noqa: SIM102, since only the outer test is made at compile time
        if tl.load(status + 1, offered != 0, 1) == 0:
            return
    tile, pair = _place(tiles, pairs)
    batch, kv_head = (pair // kv_heads).to(tl.int64), (pair % kv_heads).to(tl.int64)
    rows, first_row = queries * group, tile.to(tl.int64) * BLOCK_M
    lane = tl.arange(0, BLOCK_M)
    row = tl.minimum(first_row + lane, rows - 1)  # spare lanes repeat the last row
    query, head = row // group, kv_head * group + row % group
    column = tl.arange(0, BLOCK_N).to(tl.int64)
    feature = tl.arange(0, BLOCK_D)[None, :]
    value_feature = tl.arange(0, BLOCK_V)[None, :]
    if CHUNKED:
        value_feature += tl.program_id(2) * BLOCK_V
    wanted = value_feature < value_size

    q += _aligned(batch * q_batch + head * q_head + query * q_token, ALIGN)[:, None]
    q += feature.to(tl.int64) * q_column
    k += _aligned(batch * k_batch + kv_head * k_head + column * k_token, ALIGN)[:, None]
    k += feature.to(tl.int64) * k_column
    v += _aligned(batch * v_batch + kv_head * v_head + column * v_token, ALIGN)[:, None]
    v += value_feature.to(tl.int64) * v_column
    if not CHUNKED:
        q = tl.load(q, feature < size, 0.0)
    if mask is not None:
        mask += batch * mask_batch + column[None, :] * mask_column
        if not ONE_MASK_ROW:
            mask += (head * mask_head + query * mask_token)[:, None]
    scale = _scale(size, SCALE)
    rate = _rate(scale, ADDITIVE)

    # The program takes the tiles of keys from `first` to `last`. Those before `whole` neither reach
    # past the last key nor cross the causal diagonal.
    seen_by_all, seen_by_any, ahead = keys, keys, 0  # a query sees `ahead` keys beyond its own
    if dropped is not None:
        is_causal = tl.load(dropped)
        keys = tl.where(is_causal, tl.minimum(keys, queries), keys)
        ahead = tl.where(is_causal, 0, keys)
    if CAUSAL or dropped is not None:
        end_row = tl.minimum(first_row + BLOCK_M, rows)
        seen_by_all = tl.minimum(keys, first_row // group + 1 + ahead)
        seen_by_any = tl.minimum(keys, (end_row - 1) // group + 1 + ahead)
    first, last = 0, tl.cdiv(seen_by_any, BLOCK_N).to(tl.int32)
    if spans is not None:
        # A NaN or an infinity spreads even if the mask hides it, so then nothing is skipped.
        checks = tl.load(ordinary + pair.to(tl.int64) * CHECKS + tl.arange(0, CHECKS))
        if (tl.min(checks) & all_ordinary(q)) != 0:
            span = spans + (batch * mask_batch + query * mask_token) // mask_width * 2
            last = tl.minimum(last, tl.cdiv(tl.max(tl.load(span + 1)), BLOCK_N).to(tl.int32))
            first = tl.minimum(last, (tl.min(tl.load(span)) // BLOCK_N).to(tl.int32))
    if partial_sums is not None:
        share = tl.cdiv(last - first, splits)
        first = tl.minimum(first + tl.program_id(1) * share, last)
        last = tl.minimum(first + share, last)
    whole = first
    if not ONE_LOOP:
        whole = tl.minimum(tl.maximum((seen_by_all // BLOCK_N).to(tl.int32), first), last)

    top = tl.full([BLOCK_M], HIDDEN, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    sums = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    layout = (keys, size, mask_width, q_column, k_token, k_column, mask_column)
    v_tile = tl.cast(v_token, tl.int64) * BLOCK_N
    # Without these tests, ptxas may see the sums set on the path that skips a loop, and then waits
    # for every wgmma instruction on its own (its note C7515).
    if not ONE_LOOP and first < whole:
        for at in tl.range(first, whole, num_stages=STAGES):
            scores = _scores(at, q, k, mask, layout, scale, False, ADDITIVE, CHUNKED, PRECISION)
            weights, decay, top, total = _weigh(scores, top, total, rate)
            sums = _add_values(sums, weights, decay, v + at * v_tile, wanted, PRECISION)
    if whole < last:
        for at in tl.range(whole, last, num_stages=STAGES):
            scores = _scores(at, q, k, mask, layout, scale, True, ADDITIVE, CHUNKED, PRECISION)
            present = _present(at, keys, BLOCK_N)
            visible = present[None, :]
            if CAUSAL or dropped is not None:
                reach = query + ahead - at.to(tl.int64) * BLOCK_N
                reach = tl.minimum(tl.maximum(reach, -1), BLOCK_N)
                visible = visible & (tl.arange(0, BLOCK_N)[None, :] <= reach.to(tl.int32)[:, None])
            weights, decay, top, total = _weigh(tl.where(visible, scores, HIDDEN), top, total, rate)
            sums = _add_values(
                sums, weights, decay, v + at * v_tile, wanted & present[:, None], PRECISION
            )

    real = first_row + lane < rows
    if HEADS_FIRST:
        out_row = (batch * kv_heads * group + head) * queries + query
    else:
        out_row = (batch * queries + query) * kv_heads * group + head
    finished = real[:, None] & wanted
    if partial_sums is not None:
        if splits > 1:
            slot = out_row * splits + tl.program_id(1)
            tl.store(partial_sums + slot[:, None] * BLOCK_V + value_feature, sums, real[:, None])
            tl.store(partial_softmax + 2 * slot, top, real)
            tl.store(partial_softmax + 2 * slot + 1, total, real)
        finished = finished & (splits == 1)
    result = _normalised(sums, total[:, None])
    tl.store(out + out_row[:, None] * value_size + value_feature, result, finished)


@triton.jit(do_not_specialize=["splits"])
def kernship_attention_merge(
    out, partial_sums, partial_softmax, splits: tl.int32, value_size: tl.constexpr,
    SCALE: tl.constexpr, ADDITIVE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Merge the splits of one row of `out`."""
    row, split, feature = tl.program_id(0), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_V)
    slot, real = row * splits + split, split < splits
    tops = tl.load(partial_softmax + 2 * slot, real, HIDDEN)
    totals = tl.load(partial_softmax + 2 * slot + 1, real, 0.0)
    sums = tl.load(partial_sums + slot[:, None] * BLOCK_V + feature[None, :], real[:, None], 0.0)
    top = tl.max(tops, 0)
    decay = tl.exp2((tops - tl.where(top == HIDDEN, 0.0, top)) * _rate(SCALE, ADDITIVE))
    result = _normalised(tl.sum(sums * decay[:, None], 0), tl.sum(totals * decay, 0))
    tl.store(out + row * value_size + feature, result, feature < value_size)


@triton.jit
def kernship_attention_status(status, FAILED: tl.constexpr):
    """Set the two words of the Hopper kernel's status."""
    word = tl.arange(0, 2)
    tl.store(status + word, word * FAILED)
