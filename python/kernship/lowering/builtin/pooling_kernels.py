# mypy: allow-untyped-defs, allow-incomplete-defs
"""One kernel for every kind of pooling. It always sees three spatial axes."""

import triton
import triton.language as tl

from .common import unspecialised
from .common_kernels import block_indices, offset_of, widened


@triton.jit
def _window(position, plane, samples, axis, KIND: tl.constexpr):
    """Where each output's window starts along an axis, and how many taps it has there."""
    size, outputs, taps, stride, padding, _, sample_at, sample_stride = axis
    count = position * 0 + taps
    if KIND == "adaptive":
        start = position * size // outputs
        count = ((position + 1) * size + outputs - 1) // outputs - start
    elif KIND == "fractional":
        sample = widened(tl.load(samples + plane * sample_stride + sample_at))
        room = position * 0 + size - taps
        gaps = tl.maximum(position * 0 + outputs - 1, 1)
        # Triton's float32 division is approximate, and the truncations below would show it.
        pace = (room.to(tl.float64) / gaps.to(tl.float64)).to(sample.dtype)
        start = ((position + sample) * pace).to(tl.int64) - (sample * pace).to(tl.int64)
        start = tl.where(position == outputs - 1, room, start)
    else:
        start = position * stride - padding
    return start[:, None], count[:, None]


@triton.jit
def _tap(start, count, number, axis):
    """The input's coordinate for a tap of each window, and whether there is such an element."""
    at = start + number[None, :] * axis[5]
    return at, (number[None, :] < count) & (at >= 0) & (at < axis[0])


@triton.jit
def _first_tap(start, axis):
    """The first coordinate of each window that is not negative."""
    return start + (tl.maximum(-start, 0) + axis[5] - 1) // axis[5] * axis[5]


@triton.jit
def _covered(start, count, axis, WITH_PADDING: tl.constexpr):
    if WITH_PADDING:
        covered = tl.minimum(start + count, axis[0] + axis[4]) - start
    else:
        covered = tl.minimum(start + count, axis[0]) - tl.maximum(start, 0)
    return tl.maximum(covered, 0)


@unspecialised
def kernship_pool(
    x,
    samples,
    out,
    total: tl.int64,
    plane_sizes,
    plane_strides,
    steps,
    depth,
    height,
    width,
    KIND: tl.constexpr,
    RESULT: tl.constexpr,
    START: tl.constexpr,
    DIVISOR: tl.constexpr,
    WITH_PADDING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
):
    """Reduce each window, TAPS of its elements at a time.

    `depth`, `height` and `width` each hold the fields of `pooling.PoolAxis`.
    """
    output = block_indices(OUTPUTS)
    live = output < total
    index = tl.minimum(output, total - 1)
    line = index // width[1]
    plane = line // height[1] // depth[1]
    d_start, d_count = _window(line // height[1] % depth[1], plane, samples, depth, KIND)
    h_start, h_count = _window(line % height[1], plane, samples, height, KIND)
    w_start, w_count = _window(index % width[1], plane, samples, width, KIND)
    source = x + offset_of(plane, plane_sizes, plane_strides)

    state = widened(tl.full([OUTPUTS, TAPS], START, x.dtype.element_ty))
    best = tl.full([OUTPUTS, TAPS], -1, tl.int64)
    for first in range(0, depth[2] * height[2] * width[2], TAPS):
        tap = first + tl.arange(0, TAPS)
        d, d_inside = _tap(d_start, d_count, tap // width[2] // height[2], depth)
        h, h_inside = _tap(h_start, h_count, tap // width[2] % height[2], height)
        w, w_inside = _tap(w_start, w_count, tap % width[2], width)
        inside = d_inside & h_inside & w_inside
        at = source[:, None] + d * steps[0] + h * steps[1] + w * steps[2]
        value = widened(tl.load(at, inside, 0))
        if RESULT == "average":
            state += value
        else:
            better = inside & ((value > state) | (value != value) | (best < 0))
            state = tl.where(better, value, state)
            best = tl.where(better, (d * height[0] + h) * width[0] + w, best)

    if RESULT == "average":
        if DIVISOR is None:
            count = _covered(d_start, d_count, depth, WITH_PADDING)
            count *= _covered(h_start, h_count, height, WITH_PADDING)
            count *= _covered(w_start, w_count, width, WITH_PADDING)
            divisor = tl.maximum(tl.reshape(count, [OUTPUTS]), 1)
        else:
            divisor = DIVISOR
        tl.store(out + output, tl.sum(state, 1) / divisor, live)
    else:
        # The last NaN wins, and otherwise the first of the largest.
        last_nan = tl.max(tl.where(state != state, best, -1), 1)
        largest = (best >= 0) & (state == tl.max(state, 1, keep_dims=True))
        chosen = tl.min(tl.where(largest, best, tl.max(best, 1, keep_dims=True)), 1)
        chosen = tl.where(last_nan >= 0, last_nan, chosen)
        if RESULT == "index":
            # For a window that holds only padding, PyTorch names its first tap past the start.
            corner = _first_tap(d_start, depth) * height[0] + _first_tap(h_start, height)
            corner = corner * width[0] + _first_tap(w_start, width)
            result = tl.where(chosen >= 0, chosen, tl.reshape(corner, [OUTPUTS]))
        elif TAPS == 1:
            result = tl.reshape(state, [OUTPUTS])
        else:
            offset = offset_of(chosen, (depth[0], height[0], width[0]), steps)
            result = tl.load(source + offset, chosen >= 0, START)
        tl.store(out + output, result, live)
