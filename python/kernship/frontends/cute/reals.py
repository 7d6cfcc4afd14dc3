"""LLVM's float arithmetic.

A float is held as the double from which it is rounded, as a kernel's parameter is. An op cannot
round in the middle of an expression, so computing on from a symbolic one fixes its value.
"""

import ctypes
import ctypes.util
import functools
import math
import operator
import struct
from typing import Any

import torch

from ...errors import refusal
from .. import host
from .datatypes import Type
from .facts import CuteFacts

_DIGITS = {"f16": (11, -14, 16), "bf16": (8, -126, 128), "f32": (24, -126, 128)}
_CODES = {"f16": "<e", "f32": "<f", "f64": "<d"}
ARITHMETIC = {"fadd": operator.add, "fsub": operator.sub, "fmul": operator.mul}
# By intrinsic, the C library's function that the DSL's own code would call.
LIBRARY = {
    **{name: name for name in ("sqrt", "exp", "exp2", "log", "log2", "log10", "pow", "sin", "cos")},
    **{name: name for name in ("fabs", "floor", "ceil", "trunc", "round", "fma", "copysign")},
    "maxnum": "fmax",
    "minnum": "fmin",
}


def rounded(value: float, kind: Type) -> float:
    if kind.name == "f64" or value == 0 or not math.isfinite(value):
        return value
    digits, least, limit = _DIGITS[kind.name]
    unit = 2.0 ** (max(math.frexp(value)[1] - 1, least) - digits + 1)
    size = round(min(abs(value), 2.0**limit) / unit) * unit if abs(value) < 2.0**limit else math.inf
    return math.copysign(size if size < 2.0**limit else math.inf, value)


def from_bytes(data: bytes, kind: Type) -> float:
    code, data = ("<f", b"\0\0" + data) if kind.name == "bf16" else (_CODES[kind.name], data)
    return float(struct.unpack(code, data)[0])


def to_bytes(value: float, kind: Type) -> bytes:
    return struct.pack(_CODES.get(kind.name, "<f"), rounded(value, kind))[-kind.size :]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m"))


class Reals:
    def __init__(self, facts: CuteFacts) -> None:
        self._facts = facts
        self._whole: list[Any] = []  # symbolic integers that an f32 holds exactly

    def exact(self, value: Any, kind: Type) -> Any:
        """The value that the DSL's code holds."""
        if kind.name == "f64" or (kind.name == "f32" and any(value is x for x in self._whole)):
            return value
        return rounded(float(value), kind)

    def of_integer(self, value: Any, kind: Type) -> Any:
        real = torch.sym_float(value)
        if kind.name != "f64":
            small = host.both(value >= -(2**53), value <= 2**53)
            self._facts.require(small, "the host function rounds an integer above 2**53")
        if self._facts.proves(host.both(value >= -(2**24), value <= 2**24)):
            self._whole.append(real)
        return real

    def arithmetic(self, name: str, a: Any, b: Any, kind: Type) -> Any:
        """Done in doubles and then rounded, these four come out as in the narrower type."""
        a, b = self.exact(a, kind), self.exact(b, kind)
        if name != "fdiv":
            return ARITHMETIC[name](a, b)
        if b == 0:
            return float(a) * math.copysign(math.inf, float(b))
        return a / b

    def function(self, name: str, operands: list[Any], kind: Type) -> float:
        if kind.bits < 32:
            raise refusal(f"the host function's {name} of a {kind.name} cannot be exported")
        real, suffix = (ctypes.c_float, "f") if kind.bits == 32 else (ctypes.c_double, "")
        prototype = ctypes.CFUNCTYPE(real, *[real] * len(operands))
        return float(prototype((LIBRARY[name] + suffix, _library()))(*map(float, operands)))

    def compare(self, predicate: int, a: Any, b: Any, kind: Type) -> bool:
        a, b = float(self.exact(a, kind)), float(self.exact(b, kind))
        ordered = (False, a == b, a > b, a >= b, a < b, a <= b, a < b or a > b, a == a and b == b)
        if predicate < 8:
            return ordered[predicate]
        unordered = not ordered[7]
        return predicate == 15 or unordered or (predicate < 14 and ordered[predicate - 7])
