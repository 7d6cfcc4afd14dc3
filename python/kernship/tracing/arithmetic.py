"""Makes the operators of symbolic numbers act as those of Python's own numbers do.

PyTorch's take an operand of any other class to be unequal, and do not record that a division could
fail in another call.
"""

import math
import numbers
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..errors import is_user_file, user_site
from ..support.patching import Patches
from . import internals, undefined
from .comparisons import Comparisons
from .internals import SYMBOLIC
from .path import TracePath

# Each comparison, and the one that Python tries with the operands swapped.
_COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_BINARY = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
_NUMBERS = {int, float, torch.SymInt, torch.SymFloat}
_BOOLS = {bool, torch.SymBool}
_DEPUTIES = (__name__, f"{__package__}.shims")  # these apply operators in the user's place
_SHORT_DIVISOR = 2**20


def _is_callers_own(frame: types.FrameType) -> bool:
    """Whether the frame computes for the user's code, and not for PyTorch's operators or for us."""
    module = str(frame.f_globals.get("__name__"))
    if module in _DEPUTIES or module.partition(".")[0] not in ("torch", "kernship"):
        return True
    return is_user_file(frame.f_code.co_filename)


def _as_builtin(value: Any, method: str) -> Any:
    """`value` as an int or a float if it acts as one in `method`, as an IntEnum does. Else None."""
    for kind in (int, float):
        if isinstance(value, kind) and getattr(type(value), method, 0) is getattr(kind, method, 0):
            return int.__int__(value) if isinstance(value, int) else float.__float__(value)
    return int(value) if type(value) is bool else None


def _floors_exactly(divisor: Any) -> bool:
    """Whether rounding the quotient down gives Python's `//`. It does not for 1 // 0.1."""
    if isinstance(divisor, float):
        return math.isfinite(divisor) and abs(divisor.as_integer_ratio()[0]) < _SHORT_DIVISOR
    return not isinstance(divisor, torch.SymFloat)


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and value.is_integer()


def _square_root(number: Any) -> Any:
    undefined.before("sqrt", number)
    return internals.float_function("sqrt", torch.sym_float(number))


class Arithmetic:
    """Replaces the operators of SymInt, SymFloat and SymBool for one trace."""

    def __init__(self, path: TracePath, comparisons: Comparisons) -> None:
        self._path, self._comparisons = path, comparisons
        self.pins_exponents = False  # see `Shims.pin_where_cheap`

    def install(self, patches: Patches) -> None:
        for cls in SYMBOLIC:
            for name, mirrored in _COMPARISONS.items():
                self._replace(patches, cls, name, name, mirrored)
            for name in _BINARY:
                self._replace(patches, cls, name, name, f"r{name}")
                self._replace(patches, cls, name, f"r{name}", name)
        for name in ("__trunc__", "__floor__", "__ceil__", "__round__"):
            patches.set(torch.SymFloat, name, self._rounding(getattr(torch.SymFloat, name)))
        for cls in (torch.SymInt, torch.SymFloat):
            patches.set(cls, "sqrt", _square_root)  # which np.sqrt calls on an unknown object
            for name in ("neg", "pos", "abs"):
                patches.set(cls, f"__{name}__", self._unary(cls, name))
        patches.set(torch.SymInt, "__round__", self._rounded_integer())
        patches.set(torch.SymInt, "__divmod__", self._divmod(swapped=False))
        patches.set(torch.SymInt, "__rdivmod__", self._divmod(swapped=True))

    def _replace(self, patches: Patches, cls: type, name: str, own: str, mirrored: str) -> None:
        """Replace the method `own` of operator `name`. The other operand's is `mirrored`."""
        original = vars(cls).get(f"__{own}__")
        if original is None:
            return
        plainly, swapped = getattr(operator, f"__{name}__"), own != name
        is_logic = cls is torch.SymBool and name in ("and", "or")

        def method(number: Any, other: Any) -> Any:
            if internals.path_of(number) is not self._path:
                return original(number, other)
            caller, kind = sys._getframe(1), type(other)
            for_user = _is_callers_own(caller)
            if kind in _NUMBERS and not for_user:
                return original(number, other)
            if cls is torch.SymBool and kind in _BOOLS and (is_logic or not for_user):
                return self._comparisons.given(original(number, other), caller)
            if kind not in _NUMBERS and kind is not torch.SymBool:
                # NumPy calls the operator again, with its scalar as one of Python's numbers.
                if not isinstance(other, numbers.Number) or isinstance(other, np.generic):
                    return original(number, other)
                if (builtin := _as_builtin(other, f"__{mirrored}__")) is None:
                    return self._fixed(plainly, *((other, number) if swapped else (number, other)))
                other = builtin
            a, b = (other, number) if swapped else (number, other)
            if cls is torch.SymBool or kind is torch.SymBool:
                result = plainly(*(bool(x) if type(x) is torch.SymBool else x for x in (a, b)))
                return self._comparisons.given(result, caller)
            if not for_user:
                return original(number, other)
            if self.pins_exponents and name in ("pow", "lshift") and type(b) is torch.SymInt:
                return plainly(a, int(b))
            if name == "floordiv" and not _floors_exactly(b):
                return self._fixed(plainly, a, b)
            undefined.before(name, a, b)
            if name == "pow" and type(a) is torch.SymFloat and _is_whole(b):
                result = internals.float_power(a, b)  # PyTorch's would branch on the base's sign
            else:
                result = original(number, other)
            self._follow(name, result, a, b)
            if name == "pow":
                undefined.after_power(result)
            return self._comparisons.given(result, caller) if name in _COMPARISONS else result

        patches.set(cls, f"__{own}__", method)

    def _unary(self, cls: type, name: str) -> Callable[[Any], Any]:
        original = getattr(cls, f"__{name}__")

        def method(number: Any) -> Any:
            result = original(number)
            if internals.path_of(number) is self._path and _is_callers_own(sys._getframe(1)):
                self._follow(name, result, number)
            return result

        return method

    def _follow(self, name: str, result: Any, *operands: Any) -> None:
        short = self._path.short_floats
        for number, other in (operands, operands[::-1]) if name in _COMPARISONS else ():
            if isinstance(number, torch.SymFloat):
                short.compared(self._path.expr(number), other)
        if isinstance(result, torch.SymFloat):
            expr = self._path.expr(result)
            if name in ("floordiv", "mod"):
                short.rounded(expr)
            else:
                short.computed(expr)
            self._path.whole_numbers.note(name, expr, *map(self._path.expr, operands))
        elif isinstance(result, torch.SymInt):
            expr = self._path.expr(result)
            if expr.free_symbols & self._path.integer_scalars:
                self._path.integer_results.setdefault(expr, user_site())

    def _fixed(self, function: Callable[..., Any], *operands: Any) -> Any:
        return function(*map(self._path.plain, operands))

    def _rounding(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def method(number: Any, *digits: Any) -> Any:
            is_ours = internals.path_of(number) is self._path
            if is_ours and not digits and _is_callers_own(sys._getframe(1)):
                undefined.before_rounding(number)
            return original(number, *digits)

        return method

    def _rounded_integer(self) -> Callable[..., Any]:
        def method(number: Any, digits: Any = None) -> Any:
            return number if digits is None or digits >= 0 else self._fixed(round, number, digits)

        return method

    def _divmod(self, swapped: bool) -> Callable[..., Any]:
        def method(number: Any, other: Any) -> Any:
            a, b = (other, number) if swapped else (number, other)
            if not isinstance(other, int | torch.SymInt):
                return self._fixed(divmod, a, b)
            return a // b, a % b

        return method
