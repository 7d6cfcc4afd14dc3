"""The operator that a Fourier transform of real numbers is recorded as.

ATen's has a complex result, which no event may have. `lowering/builtin/fourier.py` implements this.
"""

from collections.abc import Sequence

import torch

_NAME = "kernship_complex::transform_to_pairs"
_library = torch.library.Library("kernship_complex", "DEF")


def _transform(
    x: torch.Tensor, dim: Sequence[int], normalization: int, onesided: bool
) -> torch.Tensor:
    spectrum = torch.ops.aten._fft_r2c(x, dim, normalization, onesided)
    return torch.view_as_real(spectrum).contiguous()


def _shape(x: torch.Tensor, dim: Sequence[int], _: int, onesided: bool) -> torch.Tensor:
    sizes = [*x.shape, 2]
    sizes[dim[-1]] = sizes[dim[-1]] // 2 + 1 if onesided else sizes[dim[-1]]
    return x.new_empty(sizes)


_library.define(
    "transform_to_pairs(Tensor x, int[] dim, int normalization, bool onesided) -> Tensor"
)
_library.impl(_NAME, _transform, "CompositeExplicitAutograd")
torch.library.register_fake(_NAME, _shape, lib=_library)
transform_to_pairs = torch.ops.kernship_complex.transform_to_pairs.default
