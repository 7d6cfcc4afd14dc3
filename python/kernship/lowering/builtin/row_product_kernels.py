# mypy: allow-untyped-defs, allow-incomplete-defs
"""Products of one row with weights, whose time is that of reading the weights."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def _prefetch(lines, DEPTH: tl.constexpr, STEP: tl.constexpr, CHUNK: tl.constexpr):
    """Ask L2 for the first CHUNK elements of each line. Unlike a load, this is never too early."""
    APART: tl.constexpr = min(512 // lines.dtype.element_ty.primitive_bitwidth, CHUNK)
    k = tl.minimum(tl.arange(0, CHUNK // APART) * APART, DEPTH - 1)
    addresses = (lines + k[None, :] * STEP).to(tl.int64)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1
    )


@triton.jit
def _columns(
    block,
    row,
    weight,
    bias,
    out,
    layout,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
):
    """One block of a product's columns."""
    x, x_step = row
    _, width, weight_step, weight_column, bias_column = layout
    column = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    lines = weight + tl.minimum(column, width - 1)[:, None] * weight_column
    if PDL:
        _prefetch(lines, DEPTH, weight_step, CHUNK)
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
    total = tl.zeros([COLUMNS], tl.float32)
    if bias is not None:
        total += tl.load(bias + column * bias_column, column < width, 0).to(tl.float32)
    for start in range(0, DEPTH, CHUNK):
        k = start + tl.arange(0, CHUNK)[None, :]
        weights = tl.load(lines + k * weight_step, k < DEPTH, 0)
        values = tl.load(x + k * x_step, k < DEPTH, 0)
        total += tl.sum(weights.to(tl.float32) * values.to(tl.float32), 1)
    tl.store(out + column, total, column < width)


@triton.jit
def kernship_row_products(
    row,
    weights,
    biases,
    outs,
    layouts,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
):
    """`row` is a pointer and its stride.

    Each layout has a product's first block and its width, its weight's two strides, and its bias's.
    """
    for i in tl.static_range(len(weights)):
        block = tl.program_id(0) - layouts[i][0]
        if (block >= 0) & (block < tl.cdiv(layouts[i][1], COLUMNS)):
            _columns(
                block, row, weights[i], biases[i], outs[i], layouts[i], DEPTH, COLUMNS, CHUNK, PDL
            )
