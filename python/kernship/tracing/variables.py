"""Operators that would fix a run-time float, recorded as others in which it may vary."""

from collections.abc import Callable
from typing import Any

import torch

from .internals import Operator

aten = torch.ops.aten


def keep_variable(call: Callable[..., Any], operator: Operator, args: Any, kwargs: Any) -> Any:
    """Record a call that has a run-time float in another form, or return NotImplemented."""
    if not any(isinstance(value, torch.SymFloat) for value in args):
        return NotImplemented
    if operator.overloadpacket is aten.where:
        return _where(call, *args)
    if (rewrite := _BY_OPERATOR.get(operator)) is None:
        return NotImplemented
    tensor = next(value for value in args if isinstance(value, torch.Tensor))
    return rewrite(call, *args, **kwargs) if tensor.dtype.is_floating_point else NotImplemented


def _where(call: Any, condition: Any, *values: Any) -> Any:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    floats = [tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point]
    dtype = floats[0] if floats else torch.get_default_dtype()
    sides = (
        value if torch.is_tensor(value) else call(aten.scalar_tensor.default, value, dtype=dtype)
        for value in values
    )
    return call(aten.where.self, condition, *sides)


def _threshold(call: Any, x: Any, threshold: Any, value: Any) -> Any:
    return call(aten.masked_fill.Scalar, x, call(aten.le.Scalar, x, threshold), value)


def _hardshrink(call: Any, x: Any, bound: Any) -> Any:
    small = call(aten.le.Scalar, call(aten.abs.default, x), bound)
    return call(aten.masked_fill.Scalar, x, small, 0.0)


def _index_fill(call: Any, x: Any, dim: int, index: Any, value: Any) -> Any:
    held = call(aten.scalar_tensor.default, value, dtype=x.dtype)
    return call(aten.index_fill.int_Tensor, x, dim, index, held)


def _bucketize(call: Any, value: Any, boundaries: Any, **options: bool) -> Any:
    held = call(aten.scalar_tensor.default, value, dtype=boundaries.dtype)
    return call(aten.bucketize.Tensor, held, boundaries, **options)


_BY_OPERATOR: dict[Operator, Callable[..., Any]] = {
    aten.threshold.default: _threshold,
    aten.hardshrink.default: _hardshrink,
    aten.index_fill.int_Scalar: _index_fill,
    aten.bucketize.Scalar: _bucketize,
}
