"""Operators that a trace records as other operators, because PyTorch's own form would mislead."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import refusal
from . import internals, upsampling, variables
from .internals import Operator

aten = torch.ops.aten

type RecordedCall = Callable[..., Any]  # runs and records an operator

MAX_SPELLED_OUT = 128  # values in a literal tensor
_SHIFTS = {
    "__lshift__": aten.bitwise_left_shift,
    "__rshift__": aten.bitwise_right_shift,
    "__ilshift__": aten.bitwise_left_shift_,
    "__irshift__": aten.bitwise_right_shift_,
}


def rewritten(call: RecordedCall, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
    """Record the ATen operator called `name` in another form, or return NotImplemented."""
    if name in _SHIFTS:
        shift = _SHIFTS[name]
        return call(shift.Tensor if torch.is_tensor(args[1]) else shift.Tensor_Scalar, *args)
    if upsampling.takes_scale_factors(name, operator):
        return call(operator.overloadpacket.default, *upsampling.plain_arguments(*args))
    if name in ("norm", "linalg_vector_norm") and "out" not in kwargs:
        return _norm(call, operator, internals.named_arguments(operator, args, kwargs))
    if rewrite := _BY_OPERATOR.get(operator):
        return rewrite(call, *args, **kwargs)
    return variables.keep_variable(call, operator, args, kwargs)


def spelled_out(call: RecordedCall, values: Sequence[Any], shape: Any, dtype: torch.dtype) -> Any:
    """A literal tensor for an op, which holds no data. A kernel picks each value by position."""
    result = call(aten.full.default, shape, values[0] if values else 0, dtype=dtype)
    if len(values) > 1:
        positions = call(aten.view.default, call(aten.arange.default, len(values)), shape)
        for position, value in enumerate(values[1:], 1):
            here = call(aten.eq.Scalar, positions, position)
            result = call(aten.masked_fill.Scalar, result, here, value)
    return result


def _norm(call: RecordedCall, operator: Operator, named: dict[str, Any]) -> Any:
    """PyTorch's form for fake tensors keeps a dimension of size 1 that is counted from the end."""
    rank, dims = named["self"].dim(), named.get("dim") or ()
    if not any(-rank <= dim < 0 for dim in dims):
        return NotImplemented
    named = named | {"dim": [dim + rank if -rank <= dim < 0 else dim for dim in dims]}
    keywords = {"dtype": named.pop("dtype")} if "dtype" in named else {}
    return call(operator, *named.values(), **keywords)


def _grid_sampler(
    call: RecordedCall, image: Any, grid: Any, mode: int, padding: int, align_corners: bool
) -> Any:
    """Eager gives one form to cuDNN, for which a point that is not finite has the value NaN."""
    is_plain = image.dim() == 4 and (mode, padding, align_corners) == (0, 0, True)
    if not (is_plain and torch.backends.cudnn.enabled and image.dtype != torch.bfloat16):
        return NotImplemented
    values = call(aten.grid_sampler_2d.default, image, grid, mode, padding, align_corners)
    finite = call(aten.all.dim, call(aten.isfinite.default, grid), -1)
    lost = call(aten.unsqueeze.default, call(aten.logical_not.default, finite), 1)
    return call(aten.masked_fill.Scalar, values, lost, math.nan)


def _one_hot(call: RecordedCall, tensor: Any, num_classes: Any = -1) -> Any:
    """A scatter, which checks the classes. PyTorch's form for fake tensors does not."""
    if num_classes < 0:
        raise refusal("one_hot needs num_classes; it would depend on the tensor's contents")
    zeros = call(aten.zeros.default, [*tensor.shape, num_classes], dtype=torch.int64)
    return call(aten.scatter.value, zeros, -1, call(aten.unsqueeze.default, tensor, -1), 1)


def _equals(call: RecordedCall, x: Any, value: Any, *, invert: bool = False, **_: bool) -> Any:
    """Eager compares in the tensor's dtype, and PyTorch's Python form in a wider one."""
    return call(aten.ne.Scalar if invert else aten.eq.Scalar, x, value)


def _is_among(call: RecordedCall, value: Any, x: Any, *, invert: bool = False, **_: bool) -> Any:
    return call((aten.all if invert else aten.any).default, _equals(call, x, value, invert=invert))


def _strided_copy(call: RecordedCall, *args: Any, **kwargs: Any) -> Any:
    """Only the trace knows how a tensor lies in memory, so it takes the view itself."""
    view = call(aten.as_strided.default, *args, **kwargs)
    return call(aten.clone.default, view, memory_format=torch.contiguous_format)


def _strided_scatter(
    call: RecordedCall, tensor: Any, source: Any, *args: Any, **kwargs: Any
) -> Any:
    result = call(aten.clone.default, tensor)
    if result.stride() != tensor.stride() or tensor.storage_offset() != 0:
        raise refusal("as_strided_scatter needs a whole tensor, and this is a part of a larger one")
    call(aten.copy_.default, call(aten.as_strided.default, result, *args, **kwargs), source)
    return result


_BY_OPERATOR: dict[Operator, Callable[..., Any]] = {
    aten.one_hot.default: _one_hot,
    aten.grid_sampler.default: _grid_sampler,
    aten.isin.Tensor_Scalar: _equals,
    aten.isin.Scalar_Tensor: _is_among,
    aten.as_strided_copy.default: _strided_copy,
    aten.as_strided_scatter.default: _strided_scatter,
}
