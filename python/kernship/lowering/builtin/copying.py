"""A copy for use inside primitives, where `clone` would not be recorded."""

from torch import Tensor

from ..primitives import launch
from .common import blocks, fixed, layout
from .common_kernels import kernship_dense_copy

_BLOCK = 1024


def dense_copy(x: Tensor) -> Tensor:
    out, count = x.new_empty(x.shape), x.numel()
    operands = (x, out, count, *map(fixed, layout(x)))
    launch(kernship_dense_copy, (blocks(count, _BLOCK),), *operands, BLOCK=_BLOCK)
    return out
