"""Computes size expressions inside an ONNX graph, from its inputs' shapes."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from .._native import ExprKind as Kind
from ..errors import Error
from ..symbolic.domain import Domain
from ..symbolic.functions import Expr
from ..symbolic.lowering import Lowering
from .torchlib import opset as op

_INT, _REAL, _BOOL = ir.DataType.INT64, ir.DataType.DOUBLE, ir.DataType.BOOL
_DIRECT = {
    **{kind: kind.name.removeprefix("F") for kind in (Kind.FAdd, Kind.FSub, Kind.FMul, Kind.FDiv)},
    **{kind: kind.name.removeprefix("F") for kind in (Kind.FPow, Kind.FMin, Kind.FMax)},
    **{k: k.name for k in (Kind.Add, Kind.Sub, Kind.Mul, Kind.Mod, Kind.Min, Kind.Max, Kind.Pow)},
    **{kind: kind.name for kind in (Kind.Sqrt, Kind.Log, Kind.Exp)},
    **{
        kind: kind.name.replace("Bit", "Bitwise") for kind in (Kind.BitAnd, Kind.BitOr, Kind.BitXor)
    },
    Kind.And: "Min",
    Kind.Or: "Max",
}
_TO_INT = {
    **dict.fromkeys((Kind.Eq, Kind.FEq), "Equal"),
    **dict.fromkeys((Kind.Lt, Kind.FLt), "Less"),
    **dict.fromkeys((Kind.Le, Kind.FLe), "LessOrEqual"),
    **{kind: kind.name for kind in (Kind.Floor, Kind.Ceil, Kind.Round)},
    Kind.Trunc: "Identity",
}


def constant(value: Any, dtype: ir.DataType = _INT) -> Any:
    result = op.Constant(value=ir.tensor(np.array(value, dtype.numpy())))
    result.dtype, result.shape = dtype, ir.Shape(np.shape(value))
    return result


class SizeGraph:
    """`origins` gives each symbol's graph input, and its dimension or place among the scalars."""

    def __init__(
        self, domain: Domain, origins: Mapping[sympy.Symbol, tuple[Any, int]], scalars: Any
    ) -> None:
        self._domain, self._origins, self._scalars = domain, origins, scalars
        self._symbols: list[sympy.Symbol] = []
        self._lower = Lowering(self._declare)
        self._values: dict[int, Any] = {}

    def _declare(self, symbol: sympy.Symbol) -> Any:
        if symbol not in self._origins:
            raise Error(
                f"an ONNX operator would depend on the GPU's {self._domain.variables[symbol].name}"
            )
        self._symbols.append(symbol)
        return self._domain.variables[symbol].declaration()

    def scalar(self, expr: Expr) -> Any:
        """A 0-d int64 or double."""
        value = self._emit(self._lower(expr))
        value.dtype, value.shape = _REAL if self._domain.is_float(expr) else _INT, ir.Shape(())
        return value

    def vector(self, exprs: Sequence[Expr]) -> Any:
        if all(expr.is_Integer for expr in exprs):
            return constant([*map(int, exprs)])
        parts = [
            self.vector([e]) if e.is_Integer else op.Unsqueeze(self.scalar(e), [0]) for e in exprs
        ]
        return op.Concat(*parts, axis=0)

    def condition(self, expr: Expr) -> Any:
        return op.Cast(self.scalar(expr), to=_BOOL)

    def _emit(self, index: int) -> Any:
        if index not in self._values:
            expr = self._lower.pool.expr(index)
            self._values[index] = self._apply(
                expr.kind, expr.value, *map(self._emit, expr.operands)
            )
        return self._values[index]

    def _symbol(self, symbol: sympy.Symbol) -> Any:
        source, position = self._origins[symbol]
        if source is not self._scalars:
            return op.Squeeze(op.Shape(source, start=position, end=position + 1))
        value = op.Gather(source, constant(position))
        return value if self._domain.is_float(symbol) else op.Cast(value, to=_INT)

    def _apply(self, kind: Kind, value: int, *operands: Any) -> Any:
        if kind in _DIRECT:
            return getattr(op, _DIRECT[kind])(*operands)
        if kind in _TO_INT:
            return op.Cast(getattr(op, _TO_INT[kind])(*operands), to=_INT)
        match kind, operands:
            case Kind.Int, ():
                return constant(value)
            case Kind.Float, ():
                return constant(struct.unpack("<d", struct.pack("<q", value))[0], _REAL)
            case Kind.Symbol, ():
                return self._symbol(self._symbols[value])
            case Kind.FloorDiv, (a, b):  # ONNX's Div rounds toward zero, its Mod as Python's does
                return op.Div(op.Sub(a, op.Mod(a, b)), b)
            case Kind.Not, (a,):
                return op.Sub(constant(1), a)
            case Kind.Select, (condition, a, b):
                return op.Where(op.Cast(condition, to=_BOOL), a, b)
            case Kind.ToFloat, (a,):
                return op.Cast(a, to=_REAL)
            case Kind.NextPow2, (a,):
                powers = constant([0, *(2**i for i in range(63))])
                return op.Gather(powers, _count(op.Less(powers, a)))
            case Kind.BitLength, (a,):
                return _count(op.LessOrEqual(constant([2**i for i in range(63)]), op.Abs(a)))
        raise Error(f"{kind.name} of a dynamic size has no exact ONNX form")


def _count(flags: Any) -> Any:
    return op.ReduceSum(op.Cast(flags, to=_INT), keepdims=0)
