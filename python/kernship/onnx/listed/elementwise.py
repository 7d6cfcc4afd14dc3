"""The ONNX forms of arithmetic and activations.

ONNX Runtime's optimiser looks for constants of one element. It drops `x + 0`, turns `1 / x * y`
into `y / x`, and moves a factor into a neighbouring MatMul, where it is rounded and where overflow
comes out differently. The forms here give it no such constant to find.
"""

import math
from typing import Any

import torch

from ...symbolic.functions import product
from ..builder import constant, op
from .calls import HALVES, OperatorCall, TensorOperand

_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}


def _is_exact(number: Any, dtype: torch.dtype) -> bool:
    """Whether a tensor of `dtype` holds the number as PyTorch does, which is never in 16 bits."""
    if isinstance(number, bool | complex) or abs(number) > 2**53:
        return False
    return dtype not in HALVES or torch.tensor(number, dtype=dtype).item() == number


def _fixed_axis(operand: TensorOperand) -> int | None:
    """The last axis whose size is a constant above 1, counted from the end."""
    axes = range(-1, -operand.rank - 1, -1)
    return next((a for a in axes if operand.sizes[a].is_Integer and operand.sizes[a] > 1), None)


def _is_safe_to_fold(operand: TensorOperand) -> bool:
    """Whether the optimiser cannot go wrong by folding this operand into a convolution."""
    if not operand.is_constant:
        return True
    count = product(operand.sizes)
    if operand.weight is None or operand.weight.numel() < 2 or not (count.is_Integer and count > 1):
        return False
    return bool(operand.weight.isfinite().all())


def is_plain_arithmetic(call: OperatorCall) -> bool:
    left, right = call["self"], call["other"]
    if call.arguments.get("alpha", 1) != 1 or not isinstance(left, TensorOperand):
        return False
    if isinstance(right, TensorOperand):
        return _is_safe_to_fold(left) and _is_safe_to_fold(right)
    moderate = _is_exact(right, call.dtype) and 2**-64 < abs(right) < 2**64
    return moderate and _fixed_axis(left) is not None and not left.is_constant


def arithmetic(call: OperatorCall) -> Any:
    left, right = call["self"], call["other"]
    if isinstance(right, TensorOperand):
        other = right.value
    else:
        axis = _fixed_axis(left)
        assert axis is not None
        shape = [int(left.sizes[axis]), *[1] * (-axis - 1)]
        other = constant(torch.full(shape, right, dtype=call.dtype), call.dtype)
    return getattr(op, _ARITHMETIC[call.operator.overloadpacket.__name__])(left.value, other)


def unary(call: OperatorCall) -> Any:
    """An operator that has the same name in ONNX."""
    return getattr(op, call.operator.overloadpacket.__name__.capitalize())(call["self"].value)


def has_exact_slope(call: OperatorCall) -> bool:
    return _is_exact(call["negative_slope"], call.dtype) and 0 < call["negative_slope"] < 1


def leaky_relu(call: OperatorCall) -> Any:
    return op.LeakyRelu(call["self"].value, alpha=float(call["negative_slope"]))


def has_exact_bounds(call: OperatorCall) -> bool:
    low, high = call["min_val"], call["max_val"]
    return _is_exact(low, call.dtype) and _is_exact(high, call.dtype) and low < high


def hardtanh(call: OperatorCall) -> Any:
    """Not Clip, which the optimiser merges with a Relu before it into an invalid graph."""
    low, high = (constant(call[name], call.dtype) for name in ("min_val", "max_val"))
    return op.Min(op.Max(call["self"].value, low), high)


def _one_plus_exp_of_negated(call: OperatorCall, x: Any) -> Any:
    return op.Add(op.Exp(op.Neg(x)), constant(1, call.wide_dtype))


def sigmoid(call: OperatorCall) -> Any:
    """Not Sigmoid, which ONNX Runtime computes as 1 - 1 / (1 + exp(x)), and so as 0 below -17."""
    return call.narrow(op.Reciprocal(_one_plus_exp_of_negated(call, call.wide(call["self"]))))


def silu(call: OperatorCall) -> Any:
    x = call.wide(call["self"])
    return call.narrow(op.Div(x, _one_plus_exp_of_negated(call, x)))


def is_exact_gelu(call: OperatorCall) -> bool:
    return bool(call["approximate"] == "none")


def gelu(call: OperatorCall) -> Any:
    """The pattern that both hosts know, and replace with one kernel."""
    x, dtype = call.wide(call["self"]), call.wide_dtype
    gate = op.Add(op.Erf(op.Div(x, constant(math.sqrt(2), dtype))), constant(1, dtype))
    return call.narrow(op.Mul(op.Mul(x, constant(0.5, dtype)), gate))
