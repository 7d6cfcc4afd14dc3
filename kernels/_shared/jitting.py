"""`ks.jit` for kernels that have no backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import kernship as ks
from kernship.errors import UnsupportedError
from kernship.frontends.recorder import current_recorder

from .launching import refuse


def forward_only(function: Callable[..., Any]) -> ks.Jitted:
    """Like `ks.jit`, but refuses a call that needs a gradient, since Python could give none."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if current_recorder() is None and torch.is_grad_enabled():
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.Tensor) and value.requires_grad:
                    refuse(
                        f"an argument needs a gradient, which {function.__name__} cannot give. "
                        "Call it under torch.no_grad(), or from a torch.autograd.Function",
                        UnsupportedError,
                    )
        return function(*args, **kwargs)

    return ks.jit(checked)
