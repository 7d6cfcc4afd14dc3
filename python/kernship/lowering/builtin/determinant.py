"""Determinants of real matrices."""

import math

import torch
from torch import Tensor

from ..primitives import decomposes, launch, primitive
from .common import aten
from .copying import dense_copy
from .determinant_kernels import kernship_lu


@primitive
def lu_factors(a: Tensor) -> tuple[Tensor, Tensor]:
    """The two triangular factors of each square matrix in one, and the rows that were swapped."""
    factors, pivots = dense_copy(a), a.new_empty(a.shape[:-1], dtype=torch.int32)
    launch(kernship_lu, (math.prod(a.shape[:-2]),), factors, pivots, a.shape[-1], BLOCK=32)
    return factors, pivots


def _factored(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sign of the row swaps, the diagonal of U, the factors and the pivots."""
    factors, pivots = lu_factors(a)
    row = torch.arange(a.shape[-1], device=a.device)
    sign = 1 - 2 * ((pivots != row + 1).sum(-1) & 1)
    return sign, aten._unsafe_index(factors, [None] * (a.dim() - 2) + [row, row]), factors, pivots


@decomposes(aten._linalg_det.default)
def det(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *factorisation = _factored(a)
    return sign * diagonal.prod(-1), *factorisation


@decomposes(aten._linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *factorisation = _factored(a)
    return sign * diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factorisation
