# mypy: allow-untyped-defs, allow-incomplete-defs
"""Linear and cubic interpolation, with and without antialiasing."""

import triton
import triton.language as tl

from .common import unspecialised
from .common_kernels import block_indices, offset_of


@triton.jit
def _scale(size, outputs, given, ALIGN_CORNERS: tl.constexpr):
    """How far the input moves per output. `given` is the caller's scale factor, or 0."""
    if ALIGN_CORNERS:
        ratio = (size - 1).to(tl.float64) / (outputs - 1).to(tl.float64)
        ratio = tl.where(outputs > 1, ratio, 0)
    else:
        ratio = tl.where(given > 0, 1 / given, size.to(tl.float64) / outputs.to(tl.float64))
    return ratio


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
    scale = _scale(size, outputs, given_scale, ALIGN_CORNERS).to(REAL)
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


@triton.jit
def _tap(
    position, axis, scale, NUMBER: tl.constexpr, ALIGN_CORNERS: tl.constexpr, CUBIC: tl.constexpr
):
    """The offset in the input, and the weight, of one of an output's taps along an axis."""
    size, _, step = axis
    real = position.to(scale.dtype)
    at = scale * real if ALIGN_CORNERS else scale * (real + 0.5) - 0.5
    if CUBIC:
        low = tl.floor(at)
        t = tl.abs(at - low - (NUMBER - 1))
        if NUMBER == 1 or NUMBER == 2:
            weight = (1.25 * t - 2.25) * t * t + 1
        else:
            weight = ((-0.75 * t + 3.75) * t - 6) * t + 3
        source = low.to(tl.int64) + (NUMBER - 1)
    else:
        at = tl.maximum(at, 0).to(scale.dtype)
        low = tl.floor(at)
        weight = at - low if NUMBER == 1 else 1 - (at - low)
        source = low.to(tl.int64) + NUMBER
    return tl.minimum(tl.maximum(source, 0), size - 1) * step, weight


@unspecialised
def kernship_interpolate(
    x,
    out,
    count: tl.int64,
    plane_sizes,
    plane_strides,
    axes,
    last_scale: tl.float64,
    middle_scale: tl.float64,
    first_scale: tl.float64,
    ALIGN_CORNERS: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Linear or cubic interpolation. `axes` has each size, output size and stride, last first."""
    REAL: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    TAPS: tl.constexpr = 4 if CUBIC else 2
    given = (last_scale, middle_scale, first_scale)
    index = block_indices(BLOCK)
    plane, own, resized = index, index * 0, count < 0
    positions, scales = (), ()
    for dim in tl.static_range(len(axes)):
        size, outputs = count * 0 + axes[dim][0], count * 0 + axes[dim][1]
        positions += (plane % axes[dim][1],)  # type: ignore[assignment]
        scale = _scale(size, outputs, given[dim], ALIGN_CORNERS).to(REAL)
        scales += (scale,)  # type: ignore[assignment]
        own += positions[dim] * axes[dim][2]
        resized |= size != outputs
        plane //= axes[dim][1]
    source = x + offset_of(plane, plane_sizes, plane_strides)

    if resized:
        total = tl.zeros([BLOCK], REAL)
        for tap in tl.static_range(TAPS ** len(axes)):
            at, weight = source, tl.full([BLOCK], 1, REAL)
            for dim in tl.static_range(len(axes)):
                offset, factor = _tap(
                    positions[dim],
                    axes[dim],
                    scales[dim],
                    tap // TAPS**dim % TAPS,
                    ALIGN_CORNERS,
                    CUBIC,
                )
                at, weight = at + offset, weight * factor
            total += weight * tl.load(at, index < count).to(REAL)
    else:  # PyTorch copies, so that an infinity does not meet a weight of 0
        total = tl.load(source + own, index < count).to(REAL)
    tl.store(out + index, total, index < count)
