"""Chooses what computes a matrix product. Also has the operators that are sums of products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..primitives import LIBRARIES, TF32, CannotLowerError, decomposes, launch, primitive, typical
from . import row_products
from .common import aten, blocks, computed_in, known, power_of_two
from .product_kernels import kernship_matmul
from .product_library import byte_multiple, library_product

DOT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LIBRARY_FLOATS = (*DOT_DTYPES, torch.float64)
_LIBRARY_BYTE_FLOATS = {torch.float8_e4m3fn, torch.float8_e5m2}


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


def _suits_library(a: Tensor, b: Tensor) -> bool:
    """Whether cuBLASLt can multiply these two on the GPU that is the target."""
    if not LIBRARIES.get() or a.shape[-1] == 0:
        return False
    if a.itemsize > 1:
        return a.dtype in _LIBRARY_FLOATS
    if a.dim() > 2 or any(size % byte_multiple(a) != 0 for size in b.shape):
        return False
    dtypes = {a.dtype, b.dtype}
    has_floats = torch.cuda.get_device_capability() >= (8, 9)
    return dtypes == {torch.int8} or (
        has_floats and torch.float8_e4m3fn in dtypes and dtypes <= _LIBRARY_BYTE_FLOATS
    )


def _fast_product(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    addend: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    scales: Sequence[Tensor | None] = (None, None),
    fast_sums: bool = False,
) -> Any:
    """For operands that suit cuBLASLt. `addend` must have the result's dtype."""
    plain = alpha == 1 and (addend is None or beta == 1) and dtype == a.dtype
    if plain and row_products.suits(a, b):
        return row_products.row_products(a, [b], [addend])[0]
    held = (x.view(torch.uint8) if x.dtype in _LIBRARY_BYTE_FLOATS else x for x in (a, b))
    fast = fast_sums or (a.dtype == torch.float32 and TF32.get())
    dtypes = a.dtype, b.dtype, dtype
    return library_product(*held, addend, *scales, *dtypes, float(alpha), float(beta), fast)


@decomposes(aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)
def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    dtype = out_dtype or a.dtype
    if a.is_floating_point() and known(a.shape[-1] == 1):  # an outer product, which can be fused
        wide = computed_in(a.dtype)
        return (a.to(wide) * b.to(wide) + 0.0).to(dtype)  # a sum starts at +0
    if dtype.itemsize > 1 and _suits_library(a, b):
        return _fast_product(a, b, dtype)
    return matrix_product(a, b, dtype)


@decomposes(aten._int_mm.default)
def int_mm(a: Tensor, b: Tensor) -> Any:
    return mm(a, b, torch.int32)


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
) -> Any:
    dtype = out_dtype or a.dtype
    for scale, shape in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))):
        if scale.dtype != torch.float32 or not (scale.shape == shape or scale.numel() == 1):
            raise CannotLowerError("takes only one float32 scale per matrix, or per row and column")
    if scale_result is not None and dtype.itemsize == 1:
        raise CannotLowerError("cannot take scale_result")
    if not _suits_library(a, b):  # bfloat16 holds every 8-bit float exactly
        out = mm(a.bfloat16(), b.bfloat16(), torch.float32) * scale_a * scale_b
    elif not known(scale_a.numel() * scale_b.numel() == 1):
        out = _fast_product(a, b, torch.float32, fast_sums=use_fast_accum) * scale_a * scale_b
    else:
        at_once = dtype.itemsize == 2 and (bias is None or bias.dtype == dtype)
        given, addend, bias = (dtype, bias, None) if at_once else (torch.float32, None, bias)
        out = _fast_product(
            a, b, given, addend, scales=(scale_a, scale_b), fast_sums=use_fast_accum
        )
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
) -> Any:
    dtype = out_dtype or a.dtype
    plain = all(isinstance(factor, int | float) for factor in (alpha, beta))
    if plain and alpha != 0 and a.is_floating_point() and _suits_library(a, b):
        addend = None if beta == 0 else x.to(dtype)
        return _fast_product(a, b, dtype, addend, alpha=alpha, beta=beta)
    return _scaled_sum(x, mm(a, b, computed_in(a.dtype)), beta, alpha).to(dtype)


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
