"""Makes results that are views of an input, or of another result."""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import GuardError, refusal


def view_of(
    base: torch.Tensor, dtype: torch.dtype, sizes: Any, strides: Any, offset: int
) -> torch.Tensor:
    """A view that starts `offset` bytes from the first element of `base`."""
    start, rest = divmod(int(base.storage_offset()) * base.element_size() + offset, dtype.itemsize)
    if rest:
        raise refusal(
            f"an input is not aligned well enough to be viewed as {dtype}", kind=GuardError
        )
    if dtype == base.dtype:
        return base.detach().as_strided(sizes, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, sizes, strides)


def view_in_layout(
    base: torch.Tensor,
    order: Sequence[int],
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> torch.Tensor | None:
    """Like `view_of`, for a layout that takes `base` to be dense with its dimensions in `order`.

    Returns a view of the same elements where they really lie, or None if no strides describe them,
    as when `reshape` has to copy.
    """
    # The base as evenly spaced runs of bytes, innermost first: each one's length and real step.
    runs = [(base.itemsize, 1)]
    for dim in reversed(order):
        size, step = base.shape[dim], base.stride(dim) * base.itemsize
        if step == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, step))
    if 0 in sizes:
        return None

    def position(dense: int) -> list[int]:
        """The index in each run of the byte that would be at this offset in a dense base."""
        indices = []
        for length, _ in runs:
            dense, index = divmod(dense, length)
            indices.append(index)
        return indices

    def real(indices: Sequence[int]) -> int:
        return sum(index * step for index, (_, step) in zip(indices, runs, strict=True))

    # The bytes of one element count as a last dimension, whose step must stay 1.
    counts, dense_steps = (*sizes, dtype.itemsize), (*(s * dtype.itemsize for s in strides), 1)
    first = position(offset)
    moves = [
        [b - a for a, b in zip(first, position(offset + step * (count > 1)), strict=True)]
        for count, step in zip(counts, dense_steps, strict=True)
    ]
    for run, (length, _) in enumerate(runs):
        reach = [move[run] * (count - 1) for move, count in zip(moves, counts, strict=True)]
        low, high = (first[run] + sum(pick(r, 0) for r in reach) for pick in (min, max))
        if low < 0 or high >= length:
            return None
    *steps, within = map(real, moves)
    start = int(base.storage_offset()) * base.itemsize + real(first)
    if any(n < 0 or n % dtype.itemsize for n in (start, *steps)) or within != (dtype.itemsize > 1):
        return None
    new = [
        s // dtype.itemsize if n > 1 else old
        for n, s, old in zip(sizes, steps, strides, strict=True)
    ]
    return view_of(base, dtype, sizes, new, real(first))
