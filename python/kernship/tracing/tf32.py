"""Which operators follow PyTorch's settings for TF32, and what those settings allow."""

import functools
from collections.abc import Sequence

import torch

from ..ir.events import Compute, Trace, View
from .internals import Operator
from .state.internals import PRECISION_GETTER

aten = torch.ops.aten

# The operators that are one matrix product, or a chain of them.
PRODUCTS = {
    *(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addbmm, aten._addmm_activation),
    *(aten.linear, aten.matmul, aten.einsum, aten._int_mm, aten._scaled_mm),
}
_CONVOLUTIONS = {aten.convolution, aten._convolution}
_SETTINGS = {kind: functools.partial(PRECISION_GETTER, "cuda", kind) for kind in ("matmul", "conv")}


def _setting_for(operator: Operator, operands: Sequence[View]) -> functools.partial[str] | None:
    """The function that gives this call's precision, or None if no setting bears on it."""
    convolves = operator.overloadpacket in _CONVOLUTIONS
    if not (convolves or operator.overloadpacket in PRODUCTS):
        return None
    if operands[0].dtype != torch.float32:
        return None
    # Without cuDNN, PyTorch computes a convolution as a matrix product.
    return _SETTINGS["conv" if convolves and torch.backends.cudnn.enabled else "matmul"]


def allowed(operator: Operator, operands: Sequence[View]) -> bool:
    """Whether PyTorch may now round this call's float32 operands to TF32."""
    setting = _setting_for(operator, operands)
    return setting is not None and setting() == "tf32"


def kinds_that_round(traces: Sequence[Trace]) -> set[str]:
    """Which of "matmul" and "conv" some operator of these traces computes in TF32."""
    events = (event for trace in traces for event in trace.events)
    operators = {e.operator.overloadpacket for e in events if isinstance(e, Compute) and e.tf32}
    return {"conv" if operator in _CONVOLUTIONS else "matmul" for operator in operators}


def settings_of(trace: Trace) -> list[functools.partial[str]]:
    """The settings that bear on any of the trace's operators."""
    found = (_setting_for(e.operator, e.views) for e in trace.events if isinstance(e, Compute))
    return [*filter(None, dict.fromkeys(found))]
