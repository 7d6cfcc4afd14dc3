"""Antialiased resampling along one axis."""

import triton
import triton.language as tl

from .common import unspecialised
from .common_kernels import block_indices, offset_of


@triton.jit
def _weight(distance, CUBIC: tl.constexpr):
    t = tl.abs(distance)
    if CUBIC:
        outer = tl.where(t < 2, -0.5 * (((t - 5) * t + 8) * t - 4), 0)
        weight = tl.where(t < 1, (1.5 * t - 2.5) * t * t + 1, outer)
    else:
        weight = tl.where(t < 1, 1 - t, 0)
    return weight


@unspecialised
def kernship_antialias(
    x,
    out,
    count: tl.int64,
    size: tl.int64,
    outputs: tl.int64,
    inner: tl.int64,
    step: tl.int64,
    sizes,
    strides,
    given_scale: tl.float64,
    ALIGN_CORNERS: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Resample an axis from `size` to `outputs`. Its stride is `step`, and is 0 in `strides`."""
    REAL: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    if ALIGN_CORNERS:
        ratio = (size - 1).to(tl.float64) / tl.maximum(outputs - 1, 1).to(tl.float64)
        ratio = tl.where(outputs > 1, ratio, 0)
    else:
        ratio = size.to(tl.float64) / outputs.to(tl.float64)
        ratio = tl.where(given_scale > 0, 1 / given_scale, ratio)
    scale = ratio.to(REAL)
    stretch = tl.maximum(scale, 1).to(REAL)
    support = stretch * (2 if CUBIC else 1)

    index = block_indices(BLOCK)
    centre = scale * ((index // inner % outputs).to(REAL) + 0.5)
    first = tl.maximum((centre - support + 0.5).to(tl.int64), 0)
    taps = tl.minimum((centre + support + 0.5).to(tl.int64), size) - first
    taps = tl.where(index < count, taps, 0)
    source = x + offset_of(index, sizes, strides) + first * step
    total, weights = tl.zeros([BLOCK], REAL), tl.zeros([BLOCK], REAL)
    for tap in range(tl.max(taps)):
        weight = _weight((tap + (first - centre) + 0.5) / stretch, CUBIC)
        weight = tl.where(tap < taps, weight, 0)
        total += weight * tl.load(source + tap * step, tap < taps, 0).to(REAL)
        weights += weight
    tl.store(out + index, total / tl.where(weights != 0, weights, 1), index < count)
