"""The kernel that derives a run's seeds from the random state."""

import triton
import triton.language as tl


@triton.jit
def kernship_seeds(state, seeds, batch, COUNT: tl.constexpr):
    """Each launch takes its own value of the counter, even among concurrent streams."""
    key = tl.load(state)
    ticket = tl.atomic_add(state + 1, 1, sem="relaxed").to(tl.uint64)
    index = tl.arange(0, COUNT)
    zero = tl.zeros([COUNT], tl.uint32)
    low, high, _, _ = tl.philox(
        key,
        index.to(tl.uint32),
        zero + batch.to(tl.uint32),
        zero + ticket.to(tl.uint32),
        zero + (ticket >> 32).to(tl.uint32),
    )
    bits = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    tl.store(seeds + index, bits.to(tl.int64, bitcast=True))
