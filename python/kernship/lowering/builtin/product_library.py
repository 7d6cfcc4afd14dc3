"""Matrix products as calls of cuBLASLt."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._native import MatrixRole
from ...frontends.cases import Slots
from ...ir.products import MatrixLayout, MatrixProduct
from ..primitives import call_library, primitive
from .common import known
from .copying import dense_copy

_MOST_SCRATCH = 16 << 20


def byte_multiple(x: Tensor) -> int:
    """What the depth and columns of a product of such 8-bit numbers must be multiples of."""
    return 4 if x.dtype == torch.int8 else 16


def _lies_by_rows(x: Tensor, multiple: int = 1) -> bool:
    """Whether each row is contiguous, and starts a `multiple` of elements after the last."""
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    if not (known(across == 1) or known(columns == 1)):
        return False
    return known(rows == 1) or (bool(down >= columns) and bool(down % multiple == 0))


def _readable(x: Tensor) -> tuple[Tensor, bool]:
    """`x` or a copy, in a layout that the library reads, and whether that is by rows."""
    if x.itemsize == 1:
        return x if _lies_by_rows(x, byte_multiple(x)) else dense_copy(x), True
    if _lies_by_rows(x):
        return x, True
    return (x, False) if _lies_by_rows(x.mT) else (dense_copy(x), True)


def _is_bias(addend: Tensor, a: Tensor) -> bool:
    """Whether `addend`, which has the result's shape, is one row that the epilogue can add."""
    return (
        addend.dim() == 2
        and (a.dtype == addend.dtype or a.itemsize == 1)
        and (known(addend.stride(0) == 0) or known(addend.shape[0] == 1))
        and known(addend.stride(1) == 1)
        # PyTorch's source warns that the epilogue fails for these.
        and not (known(a.shape[-1] == 1) or known(addend.shape[1] == 1))
    )


def _scratch_bytes(out: Tensor) -> Any:
    """Room for the sums of a depth that is split 32 ways. Integer kernels are given none."""
    if not out.is_floating_point():
        return 0
    most = _MOST_SCRATCH // (32 * 4)
    return 32 * 4 * torch.sym_min(torch.sym_min(out.numel(), most) + 1024, most)


@primitive
def library_product(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    a_dtype: torch.dtype,
    b_dtype: torch.dtype,
    dtype: torch.dtype,
    alpha: float,
    beta: float,
    fast: bool,
) -> Tensor:
    """`alpha * scale_a * scale_b * a @ b + beta * addend` as `dtype`, which `addend` has too.

    `a` and `b` are two matrices or two batches of them, with a depth above 0. Those of 8-bit floats
    come as bytes.
    """
    out = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype)
    # The best layout has the depth contiguous in both.
    (a, a_by_rows), (b, b_by_columns) = _readable(a), _readable(b.mT)
    matrices = {
        MatrixRole.A: (a, a_dtype, not a_by_rows),
        MatrixRole.B: (b.mT, b_dtype, b_by_columns),
        MatrixRole.Out: (out, dtype, False),
    }
    if addend is not None:
        whole = addend.expand(out.shape)
        if beta == 1 and _is_bias(whole, a):
            matrices[MatrixRole.Bias] = (whole, dtype, False)
        else:
            whole = whole if _lies_by_rows(whole) else dense_copy(whole)
            matrices[MatrixRole.Addend] = (whole, dtype, False)
    for role, scale in ((MatrixRole.ScaleA, scale_a), (MatrixRole.ScaleB, scale_b)):
        if scale is not None:
            matrices[role] = (scale.view(1, 1), scale.dtype, False)
    call_library(functools.partial(_describe, matrices, alpha, beta, fast))
    return out


def _describe(
    matrices: Mapping[MatrixRole, tuple[Tensor, torch.dtype, bool]],
    alpha: float,
    beta: float,
    fast: bool,
    slots: Slots,
) -> MatrixProduct:
    expr, layouts = slots.recorder.expr, []
    for role, (x, dtype, by_columns) in matrices.items():
        batch_stride, down, across = map(expr, (0, *x.stride())[-3:])
        leading = across if by_columns else down
        layouts.append(
            MatrixLayout(role, slots.pointer(x), dtype, by_columns, leading, batch_stride)
        )
    a, out = matrices[MatrixRole.A][0], matrices[MatrixRole.Out][0]
    batches, rows, columns = map(expr, (1, *out.shape)[-3:])
    depth, scratch = expr(a.shape[-1]), expr(_scratch_bytes(out))
    return MatrixProduct(batches, rows, columns, depth, (*layouts,), alpha, beta, fast, scratch)
