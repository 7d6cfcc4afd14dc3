# mypy: allow-untyped-defs, allow-incomplete-defs
"""Portable matrix products and convolutions. float32 is multiplied exactly, never as TF32."""

import triton
import triton.language as tl

from .common import unspecialised
from .common_kernels import offset_of


@triton.constexpr_function
def _sum_type(dtype):
    if dtype.is_floating():
        return tl.float64 if dtype == tl.float64 else tl.float32
    return tl.int64 if dtype.primitive_bitwidth == 64 else tl.int32


@triton.jit
def _accumulate(total, a, b, counted, DOT: tl.constexpr):
    """`total + a @ b`. Without DOT, the elements of `a` that are not `counted` add nothing."""
    if DOT:
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        products = a.to(total.dtype)[:, :, None] * b.to(total.dtype)[None, :, :]
        total += tl.sum(tl.where(counted[:, :, None], products, 0), 1)
    return total


@triton.jit(do_not_specialize=["rows"])
def kernship_matmul(
    a,
    b,
    out,
    rows: tl.int64,
    columns,
    depth,
    a_batch: tl.int64,
    a_row,
    a_step,
    b_batch: tl.int64,
    b_step,
    b_column,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Programs go down a band of tiles before they go across, so that operands stay in L2.
    BAND: tl.constexpr = 8
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    batch, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top, within = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(down - top, BAND)
    row = ((top + within % height) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (within // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    a += batch * a_batch + row * a_row
    b += batch * b_batch + column * b_column
    total = tl.zeros([ROWS, COLUMNS], _sum_type(a.dtype.element_ty))
    for start in range(0, depth, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        counted = (row < rows) & (k[None, :] < depth)
        left = tl.load(a + k[None, :] * a_step, counted, 0)
        right = tl.load(b + k[:, None] * b_step, (k[:, None] < depth) & (column < columns), 0)
        total = _accumulate(total, left, right, counted, DOT)
    tl.store(
        out + (batch * rows + row) * columns + column, total, (row < rows) & (column < columns)
    )


@triton.jit
def _source(position, tap, axis, TRANSPOSED: tl.constexpr):
    """The input's offset along an axis for each output and tap, and whether it has one."""
    size, _, _, stride, padding, dilation, step = axis
    if TRANSPOSED:
        spread = position[:, None] + padding - tap[None, :] * dilation
        at = spread // stride
        inside = (spread >= 0) & (spread % stride == 0) & (at < size)
    else:
        at = position[:, None] * stride - padding + tap[None, :] * dilation
        inside = (at >= 0) & (at < size)
    return at * step, inside


@unspecialised
def kernship_convolution(
    x,
    weight,
    out,
    pixels: tl.int64,
    channels,
    x_strides,
    weight_strides,
    depth,
    height,
    width,
    TRANSPOSED: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A product per group, of output pixels by output channels, over input channels and taps.

    `channels` holds the groups, and a group's inputs and outputs. `weight_strides` holds those of
    the group, the output, the input and the three axes. Each axis is a `ConvolutionAxis`.
    """
    groups, inputs, outputs = channels
    down = tl.cdiv(pixels, ROWS)
    across = (outputs + COLUMNS - 1) // COLUMNS
    pixel = tl.program_id(0) % down * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) // down % across * COLUMNS + tl.arange(0, COLUMNS)
    group = tl.program_id(0) // down // across
    line = pixel // width[1]
    slab = line // height[1]
    image = slab // depth[1]

    x += image[:, None] * x_strides[0] + group * inputs * x_strides[1]
    weight += group * weight_strides[0] + column[None, :] * weight_strides[1]
    window = (inputs, depth[2], height[2], width[2])
    terms = inputs * depth[2] * height[2] * width[2]
    total = tl.zeros([ROWS, COLUMNS], _sum_type(weight.dtype.element_ty))
    for start in range(0, terms, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        k_line = k // width[2]
        k_slab = k_line // height[2]
        d, d_inside = _source(slab % depth[1], k_slab % depth[2], depth, TRANSPOSED)
        h, h_inside = _source(line % height[1], k_line % height[2], height, TRANSPOSED)
        w, w_inside = _source(pixel % width[1], k % width[2], width, TRANSPOSED)
        counted = d_inside & h_inside & w_inside & (pixel[:, None] < pixels) & (k[None, :] < terms)
        left = tl.load(x + (k_slab // depth[2] * x_strides[1])[None, :] + d + h + w, counted, 0)
        taps = offset_of(k, window, weight_strides[2:])[:, None]
        right = tl.load(weight + taps, (k[:, None] < terms) & (column[None, :] < outputs), 0)
        total = _accumulate(total, left, right, counted | (not SKIP_PADDING), DOT)

    plane = (image[:, None] * groups + group) * outputs + column[None, :]
    area = (down * 0 + depth[1]) * height[1] * width[1]
    live = (pixel[:, None] < pixels) & (column[None, :] < outputs)
    tl.store(out + plane * area + (pixel % area)[:, None], total, live)
