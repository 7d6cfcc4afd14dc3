"""Refuses operators whose generated kernels would not heed one of PyTorch's settings."""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import refusal
from ..support import trees
from . import internals
from .internals import Operator

_SCATTERS = {
    *("index_add", "index_put", "index_reduce", "put"),
    *("scatter", "scatter_add", "scatter_reduce"),
}


def check_determinism(called: Operator, operator: Operator, args: Any, kwargs: Any) -> None:
    if torch.are_deterministic_algorithms_enabled() and _adds_atomically(operator, args, kwargs):
        raise refusal(
            f"{called} would add with atomics, in no fixed order, and "
            "torch.use_deterministic_algorithms is on"
        )


def _adds_atomically(operator: Operator, args: Any, kwargs: Any) -> bool:
    """Whether the operator sums floats in an order that changes from run to run."""
    name = operator.overloadpacket.__name__
    if name not in _SCATTERS:
        return False
    named = internals.named_arguments(operator, args, kwargs)
    adds = name.endswith("_add") or named.get("accumulate")
    adds = adds or named.get("reduce") not in (None, "amax", "amin")
    return bool(adds and named["self"].dtype.is_floating_point)


def check_default_dtype(
    called: Operator, outside: torch.dtype, args: Any, kwargs: Any, made: Sequence[torch.Tensor]
) -> None:
    """Kernels are generated after the trace, when the default dtype is `outside` again."""
    if torch.get_default_dtype() == outside or kwargs.get("dtype") is not None:
        return
    given = trees.leaves((args, kwargs))
    if not any(map(_holds_floats, given)) and (
        any(map(_holds_floats, made)) or any(isinstance(x, float | torch.SymFloat) for x in given)
    ):
        raise refusal(
            f"{called} takes its dtype from the default, which this code has changed; "
            "give it a dtype, or cast its operand"
        )


def _holds_floats(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype.is_floating_point
