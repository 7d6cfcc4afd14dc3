"""Makes an op's random operators follow PyTorch's generator.

An op that draws takes a *random state*: a key and a counter in device memory, from which a kernel
derives the run's seeds. The runtime has one of its own for callers in C. A call from Python lends
it another, which PyTorch has just drawn. That draw is an ordinary operator, so it follows
`torch.manual_seed`, is safe among threads, and is repeated by each replay of a `torch.cuda.graph`.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator

import torch

from .. import _native

_LEAST, _MOST = -(2**63), 2**63 - 1


def state_maker(device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that draws a new state on `device`. Get it before the op is prepared to run."""
    # Each host's library looks for the lent state among the process's global symbols.
    ctypes.CDLL(_native.__file__, mode=os.RTLD_GLOBAL | os.RTLD_NOW)
    return functools.partial(torch.randint, _LEAST, _MOST, (2,), dtype=torch.int64, device=device)


@contextlib.contextmanager
def lending(state: torch.Tensor | None) -> Iterator[None]:
    """Within the block, the ops that this thread runs in any host draw from `state`."""
    earlier = _native.lend_random_state(0)
    try:  # entered first, so that Ctrl-C cannot leave the address lent
        _native.lend_random_state(0 if state is None else state.data_ptr())
        yield
    finally:
        _native.lend_random_state(earlier)
