"""Tells where autocast would change what an operator computes."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ..errors import refusal
from ..support import trees
from . import internals
from .internals import Operator
from .memory import Memory


@contextlib.contextmanager
def casting_to(dtype: torch.dtype | None) -> Iterator[None]:
    """Turn this thread's CUDA autocast on, or off for None. `torch.autocast` would need a GPU."""
    enabled, outer = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", dtype is not None)
    torch.set_autocast_dtype("cuda", dtype or outer)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", outer)


class AutocastCheck:
    """Sees the operators that the code calls. Fake tensors are on the CPU, so none is cast."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.dtype: torch.dtype | None = None  # autocast's, if it is on in the present call
        self.has_rules = False  # for some operator that was called
        self._unchanged: set[Hashable] = set()

    def check(self, operator: Operator, args: Any, kwargs: Any) -> None:
        """Refuse an operator whose results autocast would give other dtypes on a GPU."""
        if not internals.has_autocast_rule(operator):
            return
        self.has_rules = True
        if self.dtype is None:
            return
        key = (operator, self.dtype, *self._dtypes((args, kwargs)))
        if key in self._unchanged:
            return
        made = []
        for dtype in (None, self.dtype):
            with casting_to(dtype):
                made.append(self._dtypes(self._memory.run_as_on_gpu(operator, args, kwargs)))
        if made[0] != made[1]:
            raise refusal(f"autocast changes the dtype of {operator}")
        self._unchanged.add(key)

    def _dtypes(self, value: Any) -> list[torch.dtype]:
        with internals.unobserved():
            leaves = (x.dtype if torch.is_tensor(x) else x for x in trees.leaves(value))
            return [leaf for leaf in leaves if isinstance(leaf, torch.dtype)]
