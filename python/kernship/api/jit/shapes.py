"""An op's output shapes in PyTorch's symbolic sizes. Each question asked of one becomes a guard."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _native
from ..._native import ExprKind, SymbolKind
from ...runtime import internals
from ...runtime.op import Op
from ...runtime.tensors import described

type Call = tuple[Sequence[torch.Tensor], Sequence[Any]]  # tensors and scalars
type Layout = tuple[Sequence[Any], Sequence[Any], Any]  # sizes, strides, and an offset in bytes


class _TooIntricateError(Exception):
    pass


def _next_power_of_2(number: Any) -> int:
    power = 1 << (internals.hint(number) - 1).bit_length()
    if not power // 2 < number <= power:
        raise _TooIntricateError
    return int(power)


_FUNCTIONS: dict[ExprKind, Callable[..., Any]] = {
    ExprKind.Add: operator.add,
    ExprKind.Sub: operator.sub,
    ExprKind.Mul: operator.mul,
    ExprKind.FloorDiv: operator.floordiv,
    ExprKind.CeilDiv: lambda a, b: (a + b - 1) // b if b > 0 else -(-a // b),
    ExprKind.Mod: operator.mod,
    ExprKind.Min: torch.sym_min,
    ExprKind.Max: torch.sym_max,
    ExprKind.Eq: lambda a, b: int(bool(a == b)),
    ExprKind.Lt: lambda a, b: int(bool(a < b)),
    ExprKind.Le: lambda a, b: int(bool(a <= b)),
}


def output_layouts(op: Op, traced: Call, example: Call) -> Sequence[Layout]:
    """`example` is a real call that the op accepts, with the traced one's present values."""
    try:
        return _symbolic(op._data, *traced)
    except _TooIntricateError:
        tensors, scalars = traced
        for number in (*(n for t in tensors for n in (*t.shape, *t.stride())), *scalars):
            if isinstance(number, torch.SymInt):
                int(number)  # ties the graph to this value
        return _native.Binding(op._native).infer(described(example[0]), example[1])


def _symbolic(
    data: _native.OpData, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]
) -> list[Layout]:
    exprs, symbols, inputs = data.exprs, data.symbols, [*zip(data.inputs, tensors, strict=True)]
    given = [pair for item, t in inputs for pair in zip(item.sizes, t.shape, strict=True)]
    given += [
        (expr, stride)
        for item, t in inputs
        for expr, stride, size in zip(item.strides, t.stride(), t.shape, strict=True)
        if size > 1
    ]
    bound = {exprs[e].value: n for e, n in reversed(given) if exprs[e].kind == ExprKind.Symbol}
    kinds = (SymbolKind.IntScalar, SymbolKind.FloatScalar)
    bound |= dict(zip((i for i, s in enumerate(symbols) if s.kind in kinds), scalars, strict=True))
    bound |= {i: s.min for i, s in enumerate(symbols) if i not in bound}

    @functools.cache
    def value(index: int) -> Any:
        expr = exprs[index]
        a, b, c = (*expr.operands, 0, 0, 0)[:3]
        match expr.kind:
            case ExprKind.Int:
                return expr.value
            case ExprKind.Symbol:
                return bound[expr.value]
            case ExprKind.Not:
                return int(not value(a))
            case ExprKind.And:
                return value(a) and value(b)
            case ExprKind.Or:
                return value(a) or value(b)
            case ExprKind.Select:
                return value(b if value(a) else c)
            case ExprKind.NextPow2:
                return _next_power_of_2(value(a))
        if expr.kind not in _FUNCTIONS:
            raise _TooIntricateError
        return _FUNCTIONS[expr.kind](value(a), value(b))

    ranged = (SymbolKind.Size, SymbolKind.IntScalar)
    if not (
        all(s.min <= bound[i] <= s.max for i, s in enumerate(symbols) if s.kind in ranged)
        and all(value(expr) == number for expr, number in given)
        and any(value(variant.guard) for variant in data.variants if not variant.refusal)
    ):
        raise _TooIntricateError
    return [
        ([*map(value, o.sizes)], [*map(value, o.strides)], value(o.offset)) for o in data.outputs
    ]
