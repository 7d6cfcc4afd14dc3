"""The arithmetic of a kernel's CPU-side launcher, over numbers that may be symbolic.

Where they can, these functions build a symbolic result instead of branching on a condition, because
each branch costs another trace.
"""

from typing import Any

import torch

from ..errors import refusal


def plain(value: Any) -> Any:
    """The concrete value of a symbolic number. Any other value is returned unchanged.

    The trace then holds only for calls in which the number has that value.
    """
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return kind(value) if kind else value


def both(a: Any, b: Any) -> Any:
    return a & b if isinstance(a, torch.SymBool) else b if a else False


def either(a: Any, b: Any) -> Any:
    return a | b if isinstance(a, torch.SymBool) else True if a else b


def select(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`. A symbolic condition makes the trace branch only for floats."""
    if not isinstance(condition, torch.SymBool):
        return a if condition else b
    if isinstance(a, bool | torch.SymBool):
        return either(both(condition, a), both(torch.sym_not(condition), b))
    if isinstance(a, float | torch.SymFloat):
        return a if condition else b
    return b + torch.sym_ite(condition, 1, 0) * (a - b)


def as_integer(value: Any) -> Any:
    return select(value, 1, 0) if isinstance(value, bool | torch.SymBool) else value


def truncated_div(a: Any, b: Any) -> Any:
    """Integer division that rounds toward zero, as in C."""
    if not isinstance(b, torch.SymInt) and b == 0:
        raise refusal("the kernel's launcher divides by zero")
    return select(either(both(a >= 0, b > 0), both(a <= 0, b < 0)), a // b, -(-a // b))


def truncated_mod(a: Any, b: Any) -> Any:
    return a - truncated_div(a, b) * b


def fits(value: Any, bits: int, signed: bool = True) -> Any:
    """The condition that `value` fits an integer of `bits` bits.

    Where it holds, a launcher that computes in that width gets the same value.
    """
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    if bits >= 64:  # the runtime checks this width itself
        return signed or value >= 0
    return both(value >= low, value <= high)
