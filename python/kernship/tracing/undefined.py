"""Records the calls in which the user's arithmetic on symbolic numbers would raise.

The code may catch such an error, or never use the result. So it is not enough that an op refuses to
evaluate an undefined expression. The functions here raise nothing; the operation itself does.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ..errors import user_site
from ..frontends import floats
from ..ir.events import FloatLimit
from ..symbolic.functions import ZERO, Expr, FSub, at_most, equal
from . import internals
from .internals import SYMBOLIC

_DIVISION = "ZeroDivisionError: division by zero"
_DOMAIN = "ValueError: math domain error"
_RANGE = "OverflowError: the result is too large for a float"
_LARGEST = sys.float_info.max
_SIGN_KEEPING = ("ToFloat", "OpaqueUnaryFn_sqrt")  # these have the sign of their argument


def before(name: str, a: Any, b: Any = None) -> None:
    """`name` is that of a function in `operator` or `math`, and `a` and `b` are its operands."""
    match name:
        case "truediv" | "floordiv" | "mod":
            _fails_by_sign(b, _is_zero, _DIVISION)
        case "lshift" | "rshift":
            _fails_by_sign(b, _is_negative, "ValueError: negative shift count")
        case "pow" if not isinstance(a, SYMBOLIC) and a == 0:
            _fails_by_sign(b, _is_negative, _DIVISION)
        case "pow" if isinstance(b, SYMBOLIC) or b < 0:
            _fails_by_sign(a, _is_zero, _DIVISION)
        case "sqrt":
            _fails_by_sign(a, _is_negative, _DOMAIN)
        case "log" | "log2":
            _fails_by_sign(a, lambda value: at_most(value, ZERO), _DOMAIN)
        case "exp":
            high = math.log(_LARGEST)
            _fails_by_size(a, lambda value: floats.outside(value, -math.inf, high, True), _RANGE)


def after_power(result: Any) -> None:
    _fails_by_size(result, lambda value: floats.outside(value, -_LARGEST, _LARGEST, False), _RANGE)


def before_rounding(number: Any) -> None:
    if path := internals.path_of(number):
        path.short_floats.rounded(path.expr(number))
    reason = "an infinity or a NaN cannot be converted to an integer"
    _fails_by_size(number, lambda value: floats.is_nan(FSub(value, value)), reason)


def _is_zero(value: Expr) -> Expr:
    return equal(value, ZERO)


def _is_negative(value: Expr) -> Expr:
    return sympy.Lt(value, ZERO, evaluate=False)


def _fails_by_sign(number: Any, test: Callable[[Expr], Expr], reason: str) -> None:
    if isinstance(number, torch.SymInt | torch.SymFloat) and (path := internals.path_of(number)):
        value = path.expr(number)
        while type(value).__name__ in _SIGN_KEEPING:
            value = value.args[0]
        if path.domain.is_float(value):
            _limit(path, test(value), reason)
        else:
            path.decide(test(value))


def _fails_by_size(number: Any, test: Callable[[Expr], Expr], reason: str) -> None:
    """A float that depends only on sizes is left to the rerun at the largest of them."""
    path = internals.path_of(number) if isinstance(number, torch.SymFloat) else None
    if path and (value := path.expr(number)).free_symbols & path.floats:
        _limit(path, test(value), reason)


def _limit(path: Any, condition: Expr, reason: str) -> None:
    """Make the op refuse the calls that meet a condition on floats, unless this call is one.

    A branch would turn the float arguments into constants.
    """
    if path.domain.value(condition, path.point) != 0:
        path.decide(condition)
    elif condition.free_symbols & path.floats or path.domain.possible(condition):
        path.float_limits.append(FloatLimit(condition, user_site(), reason))
