"""Translates sympy expressions into the op format, where the native evaluator computes them.

Expressions are never evaluated in any other form, so capture and run time agree on their values.
"""

import functools
from collections.abc import Callable, Sequence

import sympy

from .. import _native
from .._native import ExprKind as Kind
from ..errors import refusal
from .functions import Expr, bits_of

# These tables are keyed by the class name of a sympy or PyTorch function.
_DIRECT = {
    "FloorDiv": Kind.FloorDiv,
    "CleanDiv": Kind.FloorDiv,
    "Mod": Kind.Mod,
    "PythonMod": Kind.Mod,
    "PowByNatural": Kind.Pow,
    "BitwiseFn_bitwise_and": Kind.BitAnd,
    "BitwiseFn_bitwise_or": Kind.BitOr,
    "BitwiseFn_bitwise_xor": Kind.BitXor,
    "NextPow2": Kind.NextPow2,
    "BitLength": Kind.BitLength,
    "Not": Kind.Not,
    "ITE": Kind.Select,
}
# Operators whose operands are first converted to floats.
_ON_FLOATS = {
    "FAdd": Kind.FAdd,
    "FSub": Kind.FSub,
    "FMul": Kind.FMul,
    "FloatTrueDiv": Kind.FDiv,
    "IntTrueDiv": Kind.FDiv,
    "FloatPow": Kind.FPow,
    "OpaqueUnaryFn_sqrt": Kind.Sqrt,
    "OpaqueUnaryFn_log": Kind.Log,
    "OpaqueUnaryFn_log2": Kind.Log2,
    "OpaqueUnaryFn_exp": Kind.Exp,
    "FloorToInt": Kind.Floor,
    "CeilToInt": Kind.Ceil,
    "TruncToInt": Kind.Trunc,
    "RoundToInt": Kind.Round,
}
# Operators that are applied pairwise, each as (kind for integers, kind if any operand is a float).
_FOLDED = {
    "And": (Kind.And, Kind.And),
    "Or": (Kind.Or, Kind.Or),
    "Mul": (Kind.Mul, Kind.FMul),
    "Min": (Kind.Min, Kind.FMin),
    "Max": (Kind.Max, Kind.FMax),
    "Equality": (Kind.Eq, Kind.FEq),
    "StrictLessThan": (Kind.Lt, Kind.FLt),
    "LessThan": (Kind.Le, Kind.FLe),
}
_MIRRORED = {"StrictGreaterThan": "StrictLessThan", "GreaterThan": "LessThan"}


class Encoder:
    """Adds sympy expressions to a native `ExprPool`. Calling it returns an expression's index.

    `declare` is called once for each symbol, when it is first met, to describe that symbol.
    """

    def __init__(self, declare: Callable[[sympy.Symbol], _native.Symbol]) -> None:
        self.pool = _native.ExprPool()
        self._declare = declare
        self._known: dict[Expr, int] = {}

    def __call__(self, expr: Expr) -> int:
        if expr not in self._known:
            self._known[expr] = self._lower(expr)
        return self._known[expr]

    def real(self, expr: Expr) -> int:
        """Encode an expression, converted to a float if it is an integer."""
        return self._as_float(self(expr))

    def node(self, kind: Kind, *operands: int) -> int:
        return self.pool.add(_native.Expr(kind, *operands))

    def all_of(self, conditions: Sequence[Expr]) -> int:
        indices = [self(condition) for condition in conditions] or [self(sympy.true)]
        return functools.reduce(functools.partial(self.node, Kind.And), indices)

    def _as_float(self, index: int) -> int:
        return index if self.pool.is_float(index) else self.node(Kind.ToFloat, index)

    def _fold(self, kinds: tuple[Kind, Kind], indices: Sequence[int]) -> int:
        floats = any(map(self.pool.is_float, indices))
        operands = map(self._as_float, indices) if floats else indices
        return functools.reduce(functools.partial(self.node, kinds[floats]), operands)

    def _constant(self, kind: Kind, value: int) -> int:
        if not -(2**63) <= value < 2**63:
            raise refusal(f"the integer {value} does not fit 64 bits")
        return self.pool.add(_native.Expr(kind, value=value))

    def _lower(self, expr: Expr) -> int:
        name, args = type(expr).__name__, expr.args
        if expr.is_Symbol:
            return self.pool.add_symbol(self._declare(expr))
        if expr.is_Integer or name in ("BooleanTrue", "BooleanFalse"):
            return self._constant(Kind.Int, int(expr) if expr.is_Integer else int(bool(expr)))
        if expr.is_Number or name == "FloatBits":
            return self._constant(Kind.Float, int(args[0]) if args else bits_of(float(expr)))
        if name in ("Add", "Mul") and expr.is_rational and expr.as_numer_denom()[1] != 1:
            # sympy leaves a fraction when it simplifies a division that it found to be exact.
            return self.node(Kind.FloorDiv, *map(self, expr.as_numer_denom()))
        if name in _DIRECT:
            return self.node(_DIRECT[name], *map(self, args))
        if name in _ON_FLOATS:
            return self.node(_ON_FLOATS[name], *map(self.real, args))
        if name in _FOLDED:
            return self._fold(_FOLDED[name], [*map(self, args)])
        if name in _MIRRORED:
            return self._fold(_FOLDED[_MIRRORED[name]], [*map(self, reversed(args))])
        return self._lower_composite(name, expr, args)

    def _lower_composite(self, name: str, expr: Expr, args: Sequence[Expr]) -> int:
        match name:
            case "Add":
                first, *rest = sorted(
                    args, key=lambda t: (t.could_extract_minus_sign(), t.is_Number)
                )
                total = self(first)
                for term in rest:
                    minus = term.could_extract_minus_sign()
                    kinds = (Kind.Sub, Kind.FSub) if minus else (Kind.Add, Kind.FAdd)
                    total = self._fold(kinds, [total, self(-term if minus else term)])
                return total
            case "Pow":
                return self._fold((Kind.Pow, Kind.FPow), [*map(self, args)])
            case "Unequality":
                return self.node(Kind.Not, self._fold(_FOLDED["Equality"], [*map(self, args)]))
            case "Abs":
                return self._fold(_FOLDED["Max"], [self(args[0]), self(-args[0])])
            case "ToFloat":
                return self.real(args[0])
            case "Identity":
                return self(args[0])
            case "Piecewise":
                result = self(args[-1][0])
                for value, condition in reversed(args[:-1]):
                    result = self.node(Kind.Select, self(condition), self(value), result)
                return result
            case "IsNonOverlappingAndDenseIndicator":
                return self(_is_dense(args[: len(args) // 2], args[len(args) // 2 :]))
        raise refusal(f"{name} of a dynamic size cannot be stored in an op (in {expr})")


def _is_dense(sizes: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    """The condition that a layout is non-overlapping and dense.

    That is so if each stride is the product of the sizes of the dimensions with smaller strides.
    """
    conditions = []
    for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        inner = [
            sympy.Piecewise((n, (n > 1) & (s <= stride if j < i else s < stride)), (1, True))
            for j, (n, s) in enumerate(zip(sizes, strides, strict=True))
            if j != i
        ]
        conditions.append((size < 2) | sympy.Eq(stride, sympy.Mul(*inner), evaluate=False))
    return sympy.And(*conditions)
