"""Operators that PyTorch's symbolic integers lack, and small helpers over sympy expressions."""

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

type Expr = Any  # a sympy expression or condition
type Sizes = tuple[Expr, ...]

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)
TRUE, FALSE = sympy.true, sympy.false


class NextPow2(sympy.Function):
    is_integer = True
    is_nonnegative = True


class BitLength(sympy.Function):
    is_integer = True
    is_nonnegative = True


# sympy reorders sums and products, which changes how floats round; these it leaves alone.
class FAdd(sympy.Function):
    is_real = True


class FSub(sympy.Function):
    is_real = True


class FMul(sympy.Function):
    is_real = True


class FloatBits(sympy.Function):
    """A double by its bits, since sympy has no NaN payload and no negative zero."""

    is_real = True


def bits_of(value: float) -> int:
    return int(struct.unpack("<q", struct.pack("<d", value))[0])


def real(value: float) -> Expr:
    return FloatBits(bits_of(value))


def mod(value: Expr, divisor: Expr) -> Expr:
    from torch.utils._sympy.functions import PythonMod

    return PythonMod(value, divisor, evaluate=False)


def floor_div(value: Expr, divisor: Expr) -> Expr:
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(sympy.sympify(value), sympy.sympify(divisor))


def divisible(value: Expr, divisor: int) -> Expr:
    if value.is_Integer:
        return sympy.sympify(int(value) % divisor == 0)
    return equal(mod(value, divisor), ZERO)


def equal(a: Expr, b: Expr) -> Expr:
    """`a == b`, without sympy's slow attempts to decide it."""
    if a == b:
        return TRUE
    if a.is_Integer:
        return FALSE if b.is_Integer else equal(b, a)
    return sympy.Eq(a, b, evaluate=False)


def at_most(a: Expr, b: Expr) -> Expr:
    a, b = sympy.sympify(a), sympy.sympify(b)
    return sympy.Le(a, b, evaluate=a.is_Integer and b.is_Integer)


def maximum(*values: Expr) -> Expr:
    from torch.utils._sympy.functions import Max

    return Max(*values)


def product(values: Iterable[Expr]) -> Expr:
    return sympy.Mul(*values)


def contiguous_strides(sizes: Sequence[Expr]) -> Sizes:
    return tuple(product(sizes[dim + 1 :]) for dim in range(len(sizes)))


@functools.lru_cache(maxsize=4096)
def divisors(expr: Expr) -> Sizes:
    """The dynamic values that an expression divides by, innermost first."""
    names = ("FloorDiv", "CleanDiv", "Mod", "PythonMod", "IntTrueDiv")
    divisions = (e for e in sympy.postorder_traversal(expr) if type(e).__name__ in names)
    return tuple(dict.fromkeys(e.args[1] for e in divisions if e.args[1].free_symbols))


def free_symbols(exprs: Iterable[Expr]) -> set[sympy.Symbol]:
    return {symbol for expr in exprs for symbol in expr.free_symbols}
