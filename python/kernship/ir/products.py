"""A matrix product for cuBLASLt, as plain data. Like a launch, it refers to its tensors by slot."""

from dataclasses import dataclass

import torch

from .._native import MatrixRole
from ..errors import Site
from ..symbolic.functions import Expr
from .events import View
from .launches import Pointer


@dataclass(frozen=True)
class MatrixLayout:
    """One of a product's matrices. Strides are in elements."""

    role: MatrixRole
    start: Pointer
    dtype: torch.dtype
    by_columns: bool  # its columns are contiguous, and not its rows
    leading: Expr  # the stride between those columns or rows
    batch_stride: Expr


@dataclass(frozen=True)
class MatrixProduct:
    """Out = alpha * ScaleA * ScaleB * A B + beta * Addend + Bias, with the matrices that it has."""

    batches: Expr
    rows: Expr
    columns: Expr
    depth: Expr
    matrices: tuple[MatrixLayout, ...]  # in the order of their roles
    alpha: float
    beta: float
    fast: bool  # float32 may be rounded to TF32, and sums of 8-bit floats may lose low bits
    scratch_bytes: Expr


@dataclass(frozen=True)
class ProductEvent:
    """A product that lowering has recorded, with the tensor in each of its slots."""

    product: MatrixProduct
    views: tuple[View, ...]
    site: Site
