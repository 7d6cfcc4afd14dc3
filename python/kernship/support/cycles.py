"""Frees the reference cycles that a piece of work leaves behind."""

import contextlib
import gc
from collections.abc import Iterator

from .patching import Patches

_NEVER = 2**31 - 1
_MOST_YOUNG = 2**21  # objects


@contextlib.contextmanager
def collecting_cycles() -> Iterator[None]:
    """Collect the block's garbage at its end, since it may hold tensors that their owner drops.

    Its objects are kept out of the oldest generation, which takes long to search. Unless there are
    very many, they are searched only that once.
    """
    thresholds = gc.get_threshold()
    with Patches() as patches:
        patches.on_exit(lambda: gc.set_threshold(*thresholds))
        gc.set_threshold(thresholds[0] and _MOST_YOUNG, _NEVER, _NEVER)
        yield
        gc.collect(1)
