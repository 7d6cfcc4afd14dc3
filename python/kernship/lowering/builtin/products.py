"""Matrix products on a portable kernel, and the operators that are sums of products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..primitives import CannotLowerError, decomposes, launch, primitive, typical
from .common import aten, blocks, computed_in, power_of_two
from .product_kernels import kernship_matmul

DOT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def product_tiles(rows: Any, columns: Any, dtype: torch.dtype, dot: bool) -> dict[str, Any]:
    """The launch options that suit a product of this typical size."""
    rows, columns = typical(rows), typical(columns)
    if not dot:
        across = power_of_two(columns, 1, 16)
        return {"DOT": False, "ROWS": max(128 // across, 32), "COLUMNS": across, "DEPTH": 4}
    large = dtype.itemsize == 2 and rows * columns >= 2**21
    down, across = (power_of_two(size, 16, 128 if large else 64) for size in (rows, columns))
    tiles = {
        "DOT": True,
        "ROWS": down,
        "COLUMNS": across,
        "DEPTH": 64 if dtype.itemsize == 2 else 16,
    }
    return tiles | {"num_warps": 8 if down * across > 8192 else 4}


@primitive
def matrix_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` as `dtype`, for two matrices or two batches of them."""
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    out = a.new_empty((*batch, rows, columns), dtype=dtype)
    tiles = product_tiles(rows, columns, a.dtype, a.dtype in DOT_DTYPES)
    count = blocks(rows, tiles["ROWS"]) * blocks(columns, tiles["COLUMNS"])
    strides = [stride for x in (a, b) for stride in (0, *x.stride())[-3:]]
    grid = (count * batch[0] if batch else count,)
    launch(kernship_matmul, grid, a, b, out, rows, columns, depth, *strides, **tiles)
    return out


@decomposes(aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)
def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    return matrix_product(a, b, out_dtype or a.dtype)


@decomposes(aten._int_mm.default)
def int_mm(a: Tensor, b: Tensor) -> Any:
    return matrix_product(a, b, torch.int32)


@decomposes(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """A product of 8-bit floats, all of which bfloat16 holds exactly."""
    dtype = out_dtype or a.dtype
    for scale, shape in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))):
        if scale.dtype != torch.float32 or not (scale.shape == shape or scale.numel() == 1):
            raise CannotLowerError("takes only one float32 scale per matrix, or per row and column")
    if scale_result is not None and dtype.itemsize == 1:
        raise CannotLowerError("cannot take scale_result")
    out: Tensor = matrix_product(a.bfloat16(), b.bfloat16(), torch.float32) * scale_a * scale_b
    out = out if bias is None else out + bias
    if dtype.itemsize == 1:  # cuBLAS saturates
        out = out.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return out.to(dtype)


def _scaled_sum(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """`beta * x + alpha * product`. A factor of 0 drops its term, NaNs included."""
    if not product.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    total = torch.zeros_like(product) if alpha == 0 else product * alpha
    return total if beta == 0 else total + x.to(product.dtype) * beta


@decomposes(aten.addmm.default, aten.baddbmm.default, aten.addmm.dtype, aten.baddbmm.dtype)
def addmm(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
) -> Tensor:
    product = matrix_product(a, b, computed_in(a.dtype))
    return _scaled_sum(x, product, beta, alpha).to(out_dtype or a.dtype)


@decomposes(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten._trilinear.default)
def trilinear(
    i1: Tensor,
    i2: Tensor,
    i3: Tensor,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int = 1,
) -> Tensor:
    rank, wide = i1.dim() + len(expand1), computed_in(i1.dtype)
    factors = []
    for x, added in ((i1, expand1), (i2, expand2), (i3, expand3)):
        new = {dim % rank for dim in added}
        factors.append(x.to(wide)[tuple(None if d in new else slice(None) for d in range(rank))])
    # As in PyTorch, dimensions that the third factor lacks are summed before it is multiplied in.
    summed = sorted({dim % rank for dim in sumdim})
    early = [dim for dim in summed if dim in {each % rank for each in expand3}]
    products = factors[0] * factors[1]
    products = (products.sum(early, keepdim=True) if early else products) * factors[2]
    return (products.sum(summed) if summed else products).to(i1.dtype)
