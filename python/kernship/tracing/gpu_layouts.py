"""The layouts that eager gives some results on a GPU, where PyTorch's fake tensors have others.

A trace must agree with eager, since a kernel may take such a result for contiguous without asking.
`tests/operators/test_result_layouts.py` compares these rules with eager on a GPU.
"""

from collections.abc import Sequence
from typing import Any

import torch

from . import attention, internals
from .internals import Operator
from .memory import CHANNELS_LAST, Memory

aten = torch.ops.aten

type _Order = Sequence[int]  # of dimensions, outermost first

_ALWAYS_CONTIGUOUS = {
    *(aten.native_group_norm, aten.nll_loss2d_forward),
    *(aten.pixel_shuffle, aten.pixel_unshuffle),
}
# Eager lays these out as it does `a * b`. Fake tensors compute them in steps, which loses that.
_AS_A_PRODUCT = {
    *(aten.copysign, aten.div, aten.floor_divide, aten.heaviside, aten.ldexp, aten.logaddexp),
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.xlogy),
}
_BATCH_NORMS = {
    *(aten.native_batch_norm, aten._native_batch_norm_legit),
    *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training),
}
_CORRECTED = {
    *(*_ALWAYS_CONTIGUOUS, *_AS_A_PRODUCT, *_BATCH_NORMS),
    *(aten.convolution, *(operator.overloadpacket for operator in attention.OPERATORS)),
}


def corrected(
    memory: Memory, called: Operator | None, operator: Operator, arguments: Any, result: Any
) -> Any:
    """`result`, with its first tensor laid out as in eager. `called` is the outermost operator."""
    packet = getattr(operator, "overloadpacket", None)
    if packet not in _CORRECTED:
        return result
    first = result[0] if isinstance(result, tuple) else result
    named = internals.named_arguments(operator, *arguments)
    order: _Order | None = None
    if packet in _ALWAYS_CONTIGUOUS:
        order = range(first.dim())
    elif packet in _AS_A_PRODUCT:
        order = _of_two_operands(memory, operator, named)
    elif packet in _BATCH_NORMS:
        order = _of_batch_norm(memory, named) if called is aten.batch_norm.default else None
    elif packet is aten.convolution:
        order = _of_convolution(memory, named)
    else:
        order = attention.likely_order(memory, operator, named)
    if order is None:
        return result
    first = memory.laid_out(first, order)
    return (first, *result[1:]) if isinstance(result, tuple) else first


def _of_two_operands(memory: Memory, operator: Operator, named: dict[str, Any]) -> _Order | None:
    operands = tuple(filter(torch.is_tensor, named.values()))
    is_true_division = operator.overloadpacket is aten.div and not named.get("rounding_mode")
    if len(operands) != 2 or is_true_division:
        return None
    if operator.overloadpacket is aten.ldexp and operands[1].is_floating_point():
        operands = operands[0], memory.laid_out(operands[1], range(operands[1].dim()))  # 2 ** other
    return memory.order_of(memory.run(aten.mul.Tensor, operands, {}))


def _of_batch_norm(memory: Memory, named: dict[str, Any]) -> _Order | None:
    """cuDNN knows two formats. PyTorch's own kernel keeps any layout, as a fake tensor does."""
    x, weight = named["input"], named["weight"]
    if not torch.backends.cudnn.enabled or x.dim() < 3 or weight is None or named["bias"] is None:
        return None
    if torch.bfloat16 in (x.dtype, weight.dtype) or weight.dtype == torch.float16:
        return None
    return None if memory.looks_channels_last(x) else range(x.dim())


def _of_convolution(memory: Memory, named: dict[str, Any]) -> _Order | None:
    """Only cuDNN gives a channels-last result, and not in float64."""
    operands = named["input"], named["weight"]
    rank = operands[0].dim()
    extras = zip(named["output_padding"], named["stride"], strict=False)
    pads_much = named["transposed"] and any(extra >= stride for extra, stride in extras)
    if not torch.backends.cudnn.enabled or pads_much or operands[0].dtype == torch.float64:
        return range(rank)
    return CHANNELS_LAST[rank] if any(map(memory.looks_channels_last, operands)) else None
