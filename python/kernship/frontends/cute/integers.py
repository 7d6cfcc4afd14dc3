"""LLVM's integer arithmetic. An i1 is a bool, and a wider integer is held as its signed value."""

import operator
from typing import Any

import torch

from ...errors import refusal
from .. import host
from ..host import as_integer
from .facts import CuteFacts

_EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


def _differ(a: Any, b: Any) -> Any:
    return host.select(a, torch.sym_not(b), b)


class Integers:
    def __init__(self, facts: CuteFacts) -> None:
        self._facts = facts
        self._quotients: list[tuple[Any, Any, Any]] = []  # with dividend >= 0 and divisor > 0

    def wrapped(self, value: Any, bits: int) -> Any:
        """The low bits of a number. In 64, a symbolic one is left to the runtime's own check."""
        if bits == 1:
            return self._facts.simplified(value % 2 == 1)
        if isinstance(value, torch.SymInt) and self._facts.proves(host.fits(value, bits)):
            return value
        return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def unsigned(self, value: Any, bits: int) -> Any:
        if self._facts.proves((value := as_integer(value)) >= 0):
            return value
        if bits == 64:
            self._facts.require(value >= 0, "the host function computes with 2**63 or more")
            return value
        return value % 2**bits

    def binary(self, name: str, a: Any, b: Any, bits: int) -> Any:
        if bits == 1:
            logic = {"and": host.both, "or": host.either, "xor": _differ}
            if name not in logic:
                raise refusal(f"the host function's {name} of booleans cannot be exported")
            return logic[name](a, b)
        match name:
            case "add" | "sub" | "mul":
                return self._exact(name, a, b, bits)
            case "sdiv":
                return self._quotient(a, b)
            case "srem":
                return a % b if self._positive(a, b) else a - self._quotient(a, b) * b
            case "udiv" if isinstance(b, int) and b > 0 and b.bit_count() == 1:
                return self._shifted("lshr", a, b.bit_length() - 1, bits)
            case "udiv" | "urem":
                a, b = self.unsigned(a, bits), self.unsigned(b, bits)
                self._facts.require(b != 0, "the host function divides by zero")
                return self.wrapped(a // b if name == "udiv" else a % b, bits)
            case "shl" | "lshr" | "ashr":
                return self._shifted(name, a, b, bits)
            case "and" | "or" | "xor":
                return self._bitwise(name, *((b, a) if isinstance(a, int) else (a, b)))
            case "smin" | "smax":
                return (torch.sym_min if name == "smin" else torch.sym_max)(a, b)
        less = self.compare("ult", a, b, bits)
        return self.select(less, *((a, b) if name == "umin" else (b, a)))

    def _exact(self, name: str, a: Any, b: Any, bits: int) -> Any:
        result, same = _EXACT[name](a, b), self._facts.same
        if bits == 64:
            return self.wrapped(result, bits)
        if name != "mul" or not any(same(a, q) and same(b, d) for q, _, d in self._quotients):
            # The DSL would wrap around, and launch with a wrong size.
            complaint = f"the host function's arithmetic overflows {bits} bits"
            self._facts.require(host.fits(result, bits), complaint)
        return result

    def _positive(self, a: Any, b: Any) -> bool:
        self._facts.require(b != 0, "the host function divides by zero")
        return self._facts.proves(host.both(a >= 0, b > 0))

    def _quotient(self, a: Any, b: Any) -> Any:
        if not self._positive(a, b):
            return host.truncated_div(a, b)
        if isinstance(quotient := a // b, torch.SymInt):
            self._quotients.append((quotient, a, b))
        return quotient

    def _shifted(self, name: str, a: Any, count: Any, bits: int) -> Any:
        within = host.both(count >= 0, count < bits)
        self._facts.require(within, f"the host function shifts {bits} bits by as many or more")
        if isinstance(count, int):
            if count == 0:
                return a
            if name == "shl" and bits == 64:
                complaint = "the host function's arithmetic overflows 64 bits"
                self._facts.require(host.fits(a, bits - count), complaint)
            if name == "lshr" and not self._facts.proves(a >= 0):
                low = a // 2**count
                return low % 2 ** (bits - count) if bits - count < 63 else low & (2**63 - 1)
        if name == "shl":
            return self.wrapped(a * 2**count, bits)
        if name == "ashr":
            return a // 2**count
        return self.wrapped(self.unsigned(a, bits) // 2**count, bits)

    def _bitwise(self, name: str, a: Any, b: Any) -> Any:
        """If only one is plain, it is `b`."""
        if isinstance(a, torch.SymInt) and isinstance(b, int):
            if b == 0:
                return 0 if name == "and" else a
            if name == "and" and 0 < b < 2**62 and b & (b + 1) == 0:
                return a if self._facts.proves(host.both(a >= 0, a <= b)) else a % (b + 1)
        return {"and": operator.and_, "or": operator.or_, "xor": operator.xor}[name](a, b)

    def compare(self, predicate: str, a: Any, b: Any, bits: int) -> Any:
        if bits == 1 and predicate in ("eq", "ne"):
            return _differ(a, b) if predicate == "ne" else torch.sym_not(_differ(a, b))
        if bits == 1:
            a, b = (as_integer(x) * (-1 if predicate[0] == "s" else 1) for x in (a, b))
        simplified = self._facts.simplified
        if predicate in ("eq", "ne"):
            return simplified(a == b if predicate == "eq" else a != b)
        ordered = simplified(_ORDERS[predicate[1:]](a, b))
        if predicate[0] == "s":
            return ordered
        return simplified(_differ(_differ(simplified(a < 0), simplified(b < 0)), ordered))

    def select(self, condition: Any, a: Any, b: Any) -> Any:
        """Spots the DSL's minima, maxima and ceiling divisions, which the solver handles better."""
        if not isinstance(condition, torch.SymBool) or isinstance(a, bool | torch.SymBool):
            return host.select(condition, a, b)
        same = self._facts.same
        for quotient, dividend, divisor in self._quotients:
            rounds_up = same(b, quotient) and same(a, quotient + 1)
            if rounds_up and same(condition, dividend != quotient * divisor):
                return (dividend + divisor - 1) // divisor
        if same(condition, a < b) or same(condition, b > a):
            return torch.sym_min(a, b)
        if same(condition, a > b) or same(condition, b < a):
            return torch.sym_max(a, b)
        return host.select(condition, a, b)
