"""The Fourier transform of real rows, as a matrix product. It suits the short frames of `stft`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...tracing.complex_transforms import transform_to_pairs
from ..primitives import CannotLowerError, decomposes
from .common import aten, computed_in
from .products import matrix_product

_LONGEST = 8192  # the table of waves grows with the square of the length


@decomposes(transform_to_pairs)
def real_transform(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    if len(dim) != 1:
        raise CannotLowerError("is supported along one dimension only")
    rows, wide = x.movedim(dim[0], -1), computed_in(x.dtype)
    length = rows.shape[-1]
    if length > _LONGEST:
        raise CannotLowerError(f"is supported up to a length of {_LONGEST}")
    count = length // 2 + 1 if onesided else length

    # One period of the cosine and of the negated sine, with exact zeros.
    place, part = torch.arange(length, device=x.device), torch.arange(2, device=x.device)
    quarters = 4 * place[:, None] + part * length
    size = torch.scalar_tensor(length, dtype=torch.float64, device=x.device)
    period = torch.where(
        quarters % (2 * length) == length, 0, (quarters / size * (math.pi / 2)).cos()
    )
    period = (period / size.pow(normalization / 2)).to(wide)
    phase = place[:, None] * torch.arange(count, device=x.device) % length
    waves = aten._unsafe_index(period, [phase]).flatten(1)

    matrix = rows.reshape(math.prod(rows.shape[:-1]), length).to(wide)
    out: Tensor = matrix_product(matrix, waves, x.dtype)
    return out.view(*rows.shape[:-1], count, 2).movedim(-2, dim[0])
