# mypy: allow-untyped-defs, allow-incomplete-defs
"""An LU factorisation with one program per matrix, which suits small matrices."""

import triton.language as tl

from .common import unspecialised


@unspecialised
def kernship_lu(a, pivots, n: tl.int64, BLOCK: tl.constexpr):
    """Factor contiguous matrices in place. Pivots count from 1, as in LAPACK."""
    a += tl.program_id(0) * n * n
    lane = tl.arange(0, BLOCK)
    for k in range(n):
        pivot, largest = k, tl.full([], -1, a.dtype.element_ty)
        for top in range(k, n, BLOCK):
            size = tl.abs(tl.load(a + (top + lane) * n + k, top + lane < n, 0))
            size = tl.where(size != size, float("inf"), size)
            most, at = tl.max(size, 0, return_indices=True)
            pivot = tl.where(most > largest, top + at, pivot)
            largest = tl.maximum(largest, most)
        tl.store(pivots + tl.program_id(0) * n + k, pivot + 1)

        # Threads read what others wrote, so barriers separate the writes from the reads.
        for left in range(0, n, BLOCK):
            column = left + lane
            upper = tl.load(a + k * n + column, column < n)
            lower = tl.load(a + pivot * n + column, column < n)
            tl.debug_barrier()
            tl.store(a + k * n + column, lower, column < n)
            tl.store(a + pivot * n + column, upper, column < n)
        tl.debug_barrier()

        diagonal = tl.load(a + k * n + k)
        for top in range(k + 1, n, BLOCK):
            row = (top + lane)[:, None]
            factor = tl.load(a + row * n + k, row < n).to(tl.float64)
            factor = (factor / tl.where(diagonal == 0, 1, diagonal)).to(diagonal.dtype)
            for left in range(k + 1, n, BLOCK):
                across = (left + lane)[None, :]
                live = (row < n) & (across < n)
                old = tl.load(a + row * n + across, live)
                taken = factor * tl.load(a + k * n + across, across < n)
                tl.store(a + row * n + across, old - taken, live)
            tl.debug_barrier()
            tl.store(a + row * n + k, factor, row < n)
        tl.debug_barrier()
