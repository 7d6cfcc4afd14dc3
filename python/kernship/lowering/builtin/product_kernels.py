# mypy: allow-untyped-defs, allow-incomplete-defs
"""Portable matrix products. float32 is multiplied exactly, never as TF32."""

import triton
import triton.language as tl

from .common_kernels import sum_type


@triton.jit
def _accumulate(total, a, b, DOT: tl.constexpr):
    """`total + a @ b`."""
    if DOT:
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        products = a.to(total.dtype)[:, :, None] * b.to(total.dtype)[None, :, :]
        total += tl.sum(products, 1)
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
    total = tl.zeros([ROWS, COLUMNS], sum_type(a.dtype.element_ty))
    for start in range(0, depth, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        counted = (row < rows) & (k[None, :] < depth)
        left = tl.load(a + k[None, :] * a_step, counted, 0)
        right = tl.load(b + k[:, None] * b_step, (k[:, None] < depth) & (column < columns), 0)
        total = _accumulate(total, left, right, DOT)
    tl.store(
        out + (batch * rows + row) * columns + column, total, (row < rows) & (column < columns)
    )
