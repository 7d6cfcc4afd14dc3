"""Small helpers for the decompositions and primitives in this package."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..primitives import PROVER

aten = torch.ops.aten

# The launch options under which `tl.device_assert` is compiled in.
CHECKED = {"debug": True, "sanitize_overflow": False}


def unspecialised(function: Callable[..., Any]) -> Any:
    """`triton.jit` with no assumptions on alignment, so that one binary serves all sizes."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


def known(condition: Any) -> bool:
    """Whether a condition on sizes holds for every call. Asking adds no guard."""
    return PROVER.get()(condition) if isinstance(condition, torch.SymBool) else bool(condition)


def blocks(count: Any, size: Any) -> Any:
    """How many blocks of `size` cover `count` elements."""
    return (count + size - 1) // size


def power_of_two(value: int, low: int, high: int) -> int:
    """The power of two at or above `value`, kept between `low` and `high`."""
    return min(max(1 << max(value - 1, 0).bit_length(), low), high)


def fixed(values: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple for a kernel in which plain integers are compiled in, and symbolic ones are not."""
    return tuple(tl.constexpr(value) if isinstance(value, int) else value for value in values)


def layout(x: Tensor, dims: int | None = None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The sizes and strides of `x.shape[:dims]`, for `common_kernels.offset_of`."""
    return tuple(x.shape[:dims]) or (1,), tuple(x.stride()[:dims]) or (0,)


def row_count(x: Tensor) -> Any:
    """The number of rows along the last dimension."""
    return math.prod(x.shape[:-1])


def as_rows(x: Tensor, dim: int) -> Tensor:
    """A view with `dim` last. A scalar becomes a row of one element."""
    return x.movedim(dim, -1) if x.dim() else x.unsqueeze(0)


def from_rows(rows: Tensor, like: Tensor, dim: int) -> Tensor:
    """Undo `as_rows(like, dim)`."""
    return rows.movedim(-1, dim) if like.dim() else rows.squeeze(0)


def along(values: Tensor, dim: int, rank: int) -> Tensor:
    """A view of a vector that broadcasts along `dim` of a tensor with `rank` dimensions."""
    return values[(None,) * dim + (slice(None),) + (None,) * (rank - dim - 1)]


def per_dim(values: int | Sequence[int], count: int) -> list[int]:
    """An argument such as a stride, which may be given once for all `count` dimensions."""
    listed = [*values] if isinstance(values, Sequence) else [values]
    return listed * count if len(listed) == 1 else listed


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch does arithmetic on `dtype`: float32 for the narrow floats."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def require(condition: Tensor, message: str) -> None:
    """Fail at run time unless every element of `condition` is true."""
    aten._assert_async.msg(condition.all(), message)


def with_pixels(x: Tensor, rank: int) -> Tensor:
    """`x`, whose last `rank` dimensions must not be empty.

    Eager rejects an empty image, but a trace may not. The op then fails at run time, and until it
    does its kernels read a blank image.
    """
    if all(size != 0 for size in x.shape[-rank:]):
        return x
    require(x.new_zeros((), dtype=torch.bool), "the input has an empty spatial dimension")
    return x.new_zeros((*x.shape[:-rank], *[1] * rank))
