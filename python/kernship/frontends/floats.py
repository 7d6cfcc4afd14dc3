"""Rounds a float to a narrow parameter as C++ would, in expressions that the runtime evaluates."""

import math
from typing import NamedTuple

import sympy
import torch

from .._native import ParamKind
from ..symbolic.functions import FALSE, ONE, Expr, FMul, equal, real

# Expressions are encoded for the runtime by these function names. The functions are opaque, so that
# sympy does not try to reason about NaN.
_select, _less, _same, _both, _max, _power, _log2, _floor, _round, _to_float = map(
    sympy.Function,
    (
        *("ITE", "StrictLessThan", "Equality", "And", "Max", "FloatPow"),
        *("OpaqueUnaryFn_log2", "FloorToInt", "RoundToInt", "ToFloat"),
    ),
)
_INFINITY = real(math.inf)


class _Format(NamedTuple):
    """A floating-point format."""

    digits: int  # bits of the significand after the binary point
    least_exponent: int
    greatest: float  # the largest number that still rounds to a finite value


def _ieee(digits: int, exponent: int) -> _Format:
    halfway = math.ldexp(2 - 2.0 ** -(digits + 1), exponent)
    return _Format(digits, 1 - exponent, math.nextafter(halfway, 0))


_FORMATS = {
    torch.float32: _ieee(23, 127),
    torch.float16: _ieee(10, 15),
    torch.bfloat16: _ieee(7, 127),
    torch.float8_e5m2: _ieee(2, 15),
    torch.float8_e4m3fn: _Format(3, -6, 464.0),
}


def _magnitude(value: Expr) -> Expr:
    return _max(value, FMul(real(-1.0), value))


def overflows(value: Expr, dtype: torch.dtype) -> Expr:
    """The condition that `value` is too large for `dtype`.

    That is a finite value which would not stay finite, or an infinity if the dtype has none.
    """
    if dtype not in _FORMATS:
        return FALSE
    magnitude = _magnitude(_to_float(value))
    large = _less(real(_FORMATS[dtype].greatest), magnitude)
    if dtype is not torch.float8_e4m3fn:
        large = _both(large, _less(magnitude, _INFINITY))
    return equal(large, ONE)


def outside(value: Expr, low: float, high: float, takes_infinity: bool) -> Expr:
    """The condition that a float lies outside a range. NaN does not."""
    beyond = equal(_less(value, real(float(low))), ONE) | equal(
        _less(real(float(high)), value), ONE
    )
    return beyond & equal(_less(_magnitude(value), _INFINITY), ONE) if takes_infinity else beyond


def is_nan(value: Expr) -> Expr:
    return sympy.Not(equal(_same(value, value), ONE))


def packed(value: Expr, dtype: torch.dtype) -> tuple[ParamKind, Expr]:
    """The parameter kind and the expression with which to pass `value` as `dtype`.

    The runtime itself rounds to half, float and double. It only truncates to bfloat16, so the
    expression rounds first. It has no fp8, so the expression computes the bits as an integer.
    """
    if dtype in (torch.float16, torch.float32, torch.float64):
        return ParamKind.Float, value
    value, (digits, least, _) = _to_float(value), _FORMATS[dtype]
    magnitude, negative = _magnitude(value), _less(value, real(0.0))
    finite = _less(magnitude, _INFINITY)
    exponent = _floor(_log2(_max(magnitude, real(2.0**least))))
    significand = _round(FMul(magnitude, _power(real(2.0), digits - exponent)))
    if dtype is torch.bfloat16:
        unit = FMul(_select(negative, real(-1.0), real(1.0)), _power(real(2.0), exponent - digits))
        ordinary = _both(finite, _less(real(0.0), magnitude))
        return ParamKind.BFloat, _select(ordinary, FMul(significand, unit), value)
    # The leading bit, and any carry out of the rounding, add into the exponent field.
    bits = _select(finite, (exponent - least) * 2**digits + significand, 0x7C)
    return ParamKind.UInt, _select(_same(value, value), 0x80 * negative + bits, 0x7F)
