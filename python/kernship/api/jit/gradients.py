"""Refuses the calls whose results would have gradients in eager."""

from collections.abc import Iterable

import torch

from ..._native import Leaf
from ...errors import Site, refusal
from ...runtime import internals
from ...tracing.state.errors import StateError
from .arguments import Arguments


def refuse_flagged(tensors: Iterable[tuple[str, torch.Tensor]], site: Site | None = None) -> None:
    """While gradients are on, refuse the first of these named tensors that requires one."""
    for name, tensor in tensors if torch.is_grad_enabled() else ():
        if tensor.requires_grad:
            raise refusal(
                f"{name} needs a gradient, which an op cannot give. Call the function "
                "under torch.no_grad(), or from the forward of a torch.autograd.Function",
                site,
                kind=StateError,
            )


def refuse_gradients(call: Arguments) -> None:
    refuse_flagged((call.names[i], call.leaves[i]) for i in call.positions(Leaf.Tensor))
    if internals.in_dual_level():
        raise refusal("an op cannot give the tangents of forward-mode differentiation")
