"""Computes size expressions inside an ONNX graph, from its inputs' shapes."""

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch

from .._native import ExprKind as Kind
from ..errors import UnsupportedError
from ..symbolic.domain import Domain
from ..symbolic.encoding import Encoder
from ..symbolic.functions import Expr
from .builder import cast, constant, onnx_dtype, op
from .carriers import Carrier

# When an expression's result is used: each enclosing condition (by its index in the expression
# pool) with the value that it must have. () means always. None marks an operand of a compound
# condition: wherever that operand is undefined, the other operands decide the result.
type Needed = tuple[tuple[int, int], ...] | None

_DIVISIONS = (Kind.FloorDiv, Kind.Mod)
_INT, _REAL, _BOOL = torch.int64, torch.float64, torch.bool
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


class SizeGraph:
    """Emits the ONNX nodes that evaluate size expressions, and reuses common subexpressions.

    `origins` gives, for each size symbol, the graph input and the dimension to read it from.
    """

    def __init__(
        self,
        domain: Domain,
        origins: Mapping[sympy.Symbol, tuple[Any, int]],
        scalars: Mapping[sympy.Symbol, Carrier],
    ) -> None:
        self._domain, self._origins, self._scalars = domain, origins, scalars
        self._symbols: list[sympy.Symbol] = []
        self._lower = Encoder(self._declare)
        self._values: dict[tuple[int, Needed], Any] = {}
        self._vectors: dict[tuple[Expr, ...], Any] = {}
        self._divides = functools.cache(self._has_dynamic_divisor)

    def _declare(self, symbol: sympy.Symbol) -> Any:
        if symbol not in self._origins and symbol not in self._scalars:
            raise UnsupportedError(
                f"an ONNX operator would depend on the GPU's {self._domain.variables[symbol].name}"
            )
        self._symbols.append(symbol)
        return self._domain.variables[symbol].declaration()

    def scalar(self, expr: Expr) -> Any:
        """The expression's value, as a 0-d int64 or double tensor."""
        value = self._emit(self._lower(expr))
        value.dtype = onnx_dtype(_REAL if self._domain.is_float(expr) else _INT)
        value.shape = ir.Shape(())
        return value

    def vector(self, exprs: Sequence[Expr]) -> Any:
        key = tuple(exprs)
        if key in self._vectors:
            return self._vectors[key]
        if all(expr.is_Integer for expr in exprs):
            value = constant([*map(int, exprs)])
        elif len(exprs) == 1:
            value = op.Unsqueeze(self.scalar(exprs[0]), [0])
        else:
            value = op.Concat(*(self.vector([expr]) for expr in exprs), axis=0)
        return self._vectors.setdefault(key, value)

    def condition(self, expr: Expr) -> Any:
        return cast(self.scalar(expr), _BOOL)

    def _emit(self, index: int, needed: Needed = ()) -> Any:
        key = (index, needed if self._divides(index) else ())
        if key not in self._values:
            self._values[key] = self._compute(self._lower.pool.expr(index), key[1])
        return self._values[key]

    def _compute(self, expr: Any, needed: Needed) -> Any:
        """Emit one expression and its operands.

        ONNX evaluates both sides of a conditional, so the unused side must not divide by zero. A
        zero divisor is therefore replaced by 1 wherever the quotient is not `needed`.
        """
        contexts = [None if expr.kind in (Kind.And, Kind.Or) else needed for _ in expr.operands]
        if expr.kind == Kind.Select and needed is not None:
            contexts[1:] = ((*needed, (expr.operands[0], truth)) for truth in (1, 0))
        operands = [*map(self._emit, expr.operands, contexts)]
        if expr.kind in _DIVISIONS and needed != ():
            spare = op.Equal(operands[1], constant(0))
            if needed is not None:
                met = (op.Equal(self._emit(at, None), constant(truth)) for at, truth in needed)
                spare = op.And(spare, op.Not(functools.reduce(op.And, met)))
            operands[1] = op.Where(spare, constant(1), operands[1])
        return self._apply(expr.kind, expr.value, *operands)

    def _has_dynamic_divisor(self, index: int) -> bool:
        expr_at = self._lower.pool.expr
        expr = expr_at(index)
        own = expr.kind in _DIVISIONS and expr_at(expr.operands[1]).kind != Kind.Int
        return own or any(map(self._divides, expr.operands))

    def _symbol(self, symbol: sympy.Symbol) -> Any:
        if symbol in self._origins:
            return _extent(*self._origins[symbol])
        carrier = self._scalars[symbol]
        words = [_extent(value, 1) for value in carrier.values]
        if self._domain.is_float(symbol):
            return _float_of(*words)
        return op.Add(words[0], constant(carrier.origin)) if carrier.origin else words[0]

    def _apply(self, kind: Kind, value: int, *operands: Any) -> Any:
        if kind in _DIRECT:
            return getattr(op, _DIRECT[kind])(*operands)
        if kind in _TO_INT:
            return cast(getattr(op, _TO_INT[kind])(*operands), _INT)
        match kind, operands:
            case Kind.Int, ():
                return constant(value)
            case Kind.Float, ():
                return constant(struct.unpack("<d", struct.pack("<q", value))[0], _REAL)
            case Kind.Symbol, ():
                return self._symbol(self._symbols[value])
            case Kind.FloorDiv, (a, b):  # ONNX's Div rounds toward zero; its Mod matches Python's %
                return op.Div(op.Sub(a, op.Mod(a, b)), b)
            case Kind.Not, (a,):
                return op.Sub(constant(1), a)
            case Kind.Select, (condition, a, b):
                return op.Where(cast(condition, _BOOL), a, b)
            case Kind.ToFloat, (a,):
                return cast(a, _REAL)
            case Kind.NextPow2, (a,):
                powers = constant([0, *(2**i for i in range(63))])
                return op.Gather(powers, _count(op.Less(powers, a)))
            case Kind.BitLength, (a,):
                return _count(op.LessOrEqual(constant([2**i for i in range(63)]), op.Abs(a)))
        raise UnsupportedError(f"{kind.name} of a dynamic size has no exact ONNX form")


def _extent(value: Any, dim: int) -> Any:
    return op.Squeeze(op.Shape(value, start=dim, end=dim + 1))


def _float_of(head: Any, high: Any, low: Any) -> Any:
    """Rebuild a double from the three integers that `float_words` splits it into.

    Each step is exact, and stays in range even if it is computed in float32.
    """

    def real(value: Any) -> Any:
        return cast(value, _REAL)

    def scaled(value: Any, factor: float) -> Any:
        return op.Mul(value, constant(factor, _REAL))

    negative = op.Div(head, constant(2048))
    exponent = op.Sub(head, op.Mul(negative, constant(2048)))
    fraction = op.Add(scaled(real(high), 2.0**-26), scaled(real(low), 2.0**-52))
    power = op.Pow(constant(2, _REAL), real(op.Sub(op.Max(exponent, constant(1)), constant(1023))))
    size = op.Mul(op.Add(real(op.Min(exponent, constant(1))), fraction), power)
    is_nan = op.Greater(op.Add(exponent, op.Min(op.Add(high, low), constant(1))), constant(2047))
    # The Where operator would lose the sign of a zero, so the sign is applied last.
    sign = real(op.Sub(constant(1), op.Add(negative, negative)))
    return op.Mul(op.Where(is_nan, constant(math.nan, _REAL), size), sign)


def _count(flags: Any) -> Any:
    return op.ReduceSum(cast(flags, _INT), keepdims=0)
