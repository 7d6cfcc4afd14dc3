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
integer = functools.lru_cache(maxsize=4096)(sympy.Integer)  # sympy's own cache is in Python
# The class names of the functions whose second argument is a divisor.
DIVISIONS = {"FloorDiv", "CleanDiv", "Mod", "PythonMod", "IntTrueDiv", "FloatTrueDiv"}


class NextPow2(sympy.Function):
    is_integer = True
    is_nonnegative = True


class BitLength(sympy.Function):
    is_integer = True
    is_nonnegative = True


# sympy reorders sums and products, which changes how floats round. Float arithmetic therefore uses
# these opaque functions, which sympy leaves alone.
class FAdd(sympy.Function):
    is_real = True


class FSub(sympy.Function):
    is_real = True


class FMul(sympy.Function):
    is_real = True


class FloatBits(sympy.Function):
    """A double constant, stored as its bits because sympy has no NaN payload or negative zero."""

    is_real = True


def bits_of(value: float) -> int:
    return int(struct.unpack("<q", struct.pack("<d", value))[0])


def real(value: float) -> Expr:
    """A float constant as an expression that keeps its exact bits."""
    return FloatBits(bits_of(value))


def as_number(value: Expr) -> Expr:
    """Convert a condition to 0 or 1. A numeric expression is returned unchanged."""
    if isinstance(value, sympy.Expr):
        return value
    return sympy.Piecewise((ONE, value), (ZERO, TRUE), evaluate=False)


def mod(value: Expr, divisor: Expr) -> Expr:
    from torch.utils._sympy.functions import PythonMod

    return PythonMod(value, divisor, evaluate=False)


def floor_div(value: Expr, divisor: Expr) -> Expr:
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(sympy.sympify(value), sympy.sympify(divisor))


@functools.lru_cache(maxsize=4096)
def cancelled(expr: Expr) -> Expr:
    """`expr` without the divisions that leave no remainder for any values of its symbols."""
    return expr.replace(
        lambda part: type(part).__name__ == "FloorDiv" and (part.args[0] / part.args[1]).is_integer,
        lambda part: part.args[0] / part.args[1],
    )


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
    if a.is_Integer and b.is_Integer:
        return TRUE if a.p <= b.p else FALSE
    return sympy.Le(a, b, evaluate=False)


def maximum(*values: Expr) -> Expr:
    from torch.utils._sympy.functions import Max

    return Max(*values)


def product(values: Iterable[Expr]) -> Expr:
    return sympy.Mul(*values)


def contiguous_strides(sizes: Sequence[Expr]) -> Sizes:
    return _contiguous_strides(tuple(sizes))


@functools.lru_cache(maxsize=4096)
def _contiguous_strides(sizes: Sizes) -> Sizes:
    return tuple(product(sizes[dim + 1 :]) for dim in range(len(sizes)))


@functools.lru_cache(maxsize=4096)
def hazards(expr: Expr) -> tuple[Expr, ...]:
    """The conditions under which part of `expr` is undefined, such as a zero divisor.

    Inner subexpressions come first. Where a condition is undefined, neither it nor its negation
    holds, so the solver finds no counterexample there and these cases need a separate check.
    """
    found = []
    for part in sympy.postorder_traversal(expr):
        match type(part).__name__:
            case name if name in DIVISIONS:
                found.append(equal(part.args[1], ZERO))
            case "OpaqueUnaryFn_log" | "OpaqueUnaryFn_log2":
                found.append(at_most(part.args[0], ZERO))
            case "OpaqueUnaryFn_sqrt":
                found.append(sympy.Lt(part.args[0], ZERO, evaluate=False))
    return tuple(dict.fromkeys(hazard for hazard in found if hazard.free_symbols))


def free_symbols(exprs: Iterable[Expr]) -> set[sympy.Symbol]:
    return {symbol for expr in exprs for symbol in expr.free_symbols}
