"""Evaluates TIR expressions over numbers that may be symbolic."""

import contextlib
import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ...errors import Error, refusal
from ...symbolic.numbers import SYMBOLIC
from .. import host
from .nodes import TirNode

_COMPARISONS = {
    name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")
}
_INTEGER: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": host.truncated_div,
    "Mod": host.truncated_mod,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
    "LShift": lambda a, b: a * 2 ** int(b),
    "RShift": lambda a, b: a // 2 ** int(b),
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": lambda a, b: (a | b) - (a & b),
    "BitwiseNot": lambda a: -1 - a,
}
# Only what IEEE 754 rounds exactly, so that the result is the launcher's to the last bit.
_FLOAT: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": np.divide,
    "Min": min,
    "Max": max,
    "sqrt": np.sqrt,
    "fabs": abs,
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Real:
    """A number that is yet to be rounded to `dtype`, as passing it to a kernel does."""

    number: Any
    dtype: torch.dtype

    def rounded(self) -> float:
        """This ties the trace to the number's value."""
        name = str(self.dtype).removeprefix("torch.")
        return float(getattr(np if hasattr(np, name) else ml_dtypes, name)(float(self.number)))


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise refusal(f"the kernel's launcher uses the type {name}, which is not supported")
    return dtype


class Evaluator:
    """Subclasses add the intrinsics. What must hold for the values to be right is in `assumed`."""

    def __init__(self) -> None:
        self.variables: dict[object, Any] = {}
        self.assumed: list[tuple[Any, str]] = []
        self._reached: Any = True

    def assume(self, condition: Any, wording: str) -> None:
        holds = host.either(torch.sym_not(self._reached), condition)
        if holds is not True:
            self.assumed.append((holds, wording))

    @contextlib.contextmanager
    def where(self, condition: Any) -> Iterator[None]:
        outer, self._reached = self._reached, host.both(self._reached, condition)
        try:
            yield
        finally:
            self._reached = outer

    def unknown(self, node: TirNode) -> Error:
        return refusal(f"the kernel's launcher uses {node.kind}, which an op cannot express")

    def intrinsic(self, node: TirNode) -> Any:
        raise self.unknown(node)

    def value(self, node: TirNode) -> Any:
        kind, operands = node.kind, node.operands
        match kind:
            case "Constant":
                return self._constant(node)
            case "Var":
                if node.value not in self.variables:
                    raise refusal(f"no argument gives a value to {node.value[1]}")
                return self.variables[node.value]
            case "Let":
                self.variables[operands[0].value] = self.value(operands[1])
                return self.value(operands[2])
            case "Not":
                return torch.sym_not(self.value(operands[0]))
            case "And":
                return self._select(self.value(operands[0]), operands[1], _FALSE)
            case "Or":
                return self._select(self.value(operands[0]), _TRUE, operands[1])
            case "Select":
                return self._select(self.value(operands[0]), *operands[1:])
            case "Cast":
                return self._cast(self.value(operands[0]), node.dtype)
            case "likely":
                return self.value(operands[0])
        if kind in _COMPARISONS:
            return _COMPARISONS[kind](*map(_comparable, map(self.value, operands)))
        if kind in _INTEGER and "int" in node.dtype:
            return self._fitted(_INTEGER[kind](*map(self.value, operands)), node.dtype)
        if kind in _FLOAT and "float" in node.dtype:
            numbers = [self.value(operand).rounded() for operand in operands]
            return Real(float(_FLOAT[kind](*numbers)), torch_dtype(node.dtype))
        return self.intrinsic(node)

    @staticmethod
    def _constant(node: TirNode) -> Any:
        if "float" in node.dtype:
            return Real(node.value, torch_dtype(node.dtype))
        return bool(node.value) if node.dtype == "bool" else node.value

    def _select(self, condition: Any, chosen: TirNode, other: TirNode) -> Any:
        if not isinstance(condition, torch.SymBool) or not re.match("u?int|bool", chosen.dtype):
            return self.value(chosen if condition else other)
        with self.where(condition):
            a = self.value(chosen)
        with self.where(torch.sym_not(condition)):
            b = self.value(other)
        return host.select(condition, a, b)

    def _fitted(self, value: Any, dtype: str) -> Any:
        bits = torch_dtype(dtype).itemsize * 8
        wording = f"the sizes and numbers that its launcher computes fit {dtype}"
        self.assume(host.fits(value, bits, signed=dtype[0] == "i"), wording)
        return value

    def _cast(self, value: Any, dtype: str) -> Any:
        value = host.as_integer(value)
        if dtype == "bool":
            return _comparable(value) != 0
        if "float" in dtype:
            if isinstance(value, Real):
                exact = value.dtype in (torch.float64, torch_dtype(dtype))
                value = value.number if exact else value.rounded()
            return Real(value, torch_dtype(dtype))
        if isinstance(value, Real):
            value = math.trunc(value.rounded())
        if not isinstance(value, (int, *SYMBOLIC)):
            raise refusal("the kernel's launcher computes with an address, which an op cannot")
        return self._fitted(value, dtype)


_TRUE, _FALSE = (TirNode("Constant", "bool", value=value) for value in (1, 0))


def _comparable(value: Any) -> Any:
    return value.rounded() if isinstance(value, Real) else host.as_integer(value)
