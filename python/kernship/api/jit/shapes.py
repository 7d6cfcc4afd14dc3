"""Restates an op's output shapes and guards in the symbolic sizes of torch.compile.

This module evaluates no condition itself. The runtime evaluates the op's expressions on a real
call, and this module adds the guards on PyTorch's symbols under which each condition keeps the
value that it had in that call.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _native
from ..._native import ExprKind, SymbolKind
from ...runtime.op import Op
from ...runtime.tensors import Described

type OpArguments = tuple[Sequence[torch.Tensor], Sequence[Any]]  # tensors and scalars
type OutputLayout = tuple[Sequence[Any], Sequence[Any], Any]  # sizes, strides, offset in bytes

_ARITHMETIC: dict[ExprKind, Callable[[Any, Any], Any]] = {
    ExprKind.Add: operator.add,
    ExprKind.Sub: operator.sub,
    ExprKind.Mul: operator.mul,
    ExprKind.FloorDiv: operator.floordiv,
    ExprKind.CeilDiv: lambda a, b: (a + b - 1) // b if b > 0 else -(-a // b),
    ExprKind.Mod: operator.mod,
    ExprKind.Min: torch.sym_min,
    ExprKind.Max: torch.sym_max,
}
_COMPARISONS = {ExprKind.Eq: operator.eq, ExprKind.Lt: operator.lt, ExprKind.Le: operator.le}


class _NotRestatableError(Exception):
    """PyTorch's symbolic integers cannot express something in the op."""


def output_layouts(
    op: Op, traced: OpArguments, example: tuple[list[Described], list[Any]]
) -> Sequence[OutputLayout]:
    """The layout of each output, in terms of the symbolic sizes of `traced`.

    `example` describes a real call that the op accepts, with the values that those sizes currently
    have. If the op cannot be restated, the graph is specialised to these values.
    """
    binding = _native.Binding(op._native)
    layouts = binding.infer(*example)
    try:
        return _Restated(op._data, binding, *traced).layouts()
    except _NotRestatableError:
        tensors, scalars = traced
        for number in (*(n for t in tensors for n in (*t.shape, *t.stride())), *scalars):
            if isinstance(number, torch.SymInt):
                int(number)  # ties the graph to this value
        return layouts


def _guard(condition: Any, expected: bool = True) -> None:
    """Add a symbolic condition to the graph's guards, which calling bool() on it does."""
    if bool(condition) != expected:
        raise _NotRestatableError


class _Restated:
    """Translates an op's expressions into PyTorch's symbolic integers, adding guards as it goes."""

    def __init__(
        self,
        op: _native.OpData,
        binding: _native.Binding,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[Any],
    ) -> None:
        self._op, self._exprs, self._binding = op, op.exprs, binding
        self._number = functools.cache(self._restate)
        inputs = [*zip(op.inputs, tensors, strict=True)]
        # Each size and stride of the inputs: the op's expression for it, and the traced number.
        self._given = [p for item, t in inputs for p in zip(item.sizes, t.shape, strict=True)]
        self._given += [
            (expr, stride)
            for item, t in inputs
            for expr, stride, size in zip(item.strides, t.stride(), t.shape, strict=True)
            if size > 1
        ]
        # The op takes any stride for a dimension of size 1, but may branch on which it is.
        strides = [p for item, t in inputs for p in zip(item.strides, t.stride(), strict=True)]
        self._symbols = {
            self._exprs[index].value: number
            for index, number in (*strides, *reversed(self._given))
            if self._exprs[index].kind == ExprKind.Symbol
        }
        kinds = (SymbolKind.IntScalar, SymbolKind.FloatScalar)
        passed = (index for index, symbol in enumerate(op.symbols) if symbol.kind in kinds)
        self._symbols |= dict(zip(passed, scalars, strict=True))

    def layouts(self) -> list[OutputLayout]:
        number, symbols = self._number, self._op.symbols
        for index, value in self._symbols.items():
            if symbols[index].kind != SymbolKind.FloatScalar:
                _guard(symbols[index].min <= value <= symbols[index].max)
        for index, value in self._given:
            _guard(number(index) == value)
        number(self._op.variants[self._binding.variant()].guard)
        return [
            ([*map(number, output.sizes)], [*map(number, output.strides)], number(output.offset))
            for output in self._op.outputs
        ]

    def _restate(self, index: int) -> Any:
        """A symbolic integer for an expression. A condition is guarded, and gives 0 or 1."""
        expr, known, number = self._exprs[index], self._binding.value(index), self._number
        kind, operands = expr.kind, expr.operands
        if known is None:
            raise _NotRestatableError
        if kind in _ARITHMETIC:
            return _ARITHMETIC[kind](*map(number, operands))
        if kind == ExprKind.Symbol:
            return self._symbols.get(expr.value, known)
        if kind == ExprKind.Select:
            return number(operands[1 if number(operands[0]) else 2])
        if kind in _COMPARISONS:
            _guard(_COMPARISONS[kind](*map(number, operands)), bool(known))
        elif kind in (ExprKind.And, ExprKind.Or, ExprKind.Not):
            for operand in self._deciding(kind, operands):
                _guard(number(operand), bool(self._binding.value(operand)))
        elif kind == ExprKind.NextPow2:
            _guard(known // 2 < number(operands[0]) <= known)
        elif kind != ExprKind.Int:
            raise _NotRestatableError
        return known

    def _deciding(self, kind: ExprKind, operands: list[int]) -> list[int]:
        """The operands that decide a condition, and so need guards.

        One false operand decides an And, and one true operand an Or. Otherwise all are needed.
        """
        values = zip(operands, map(self._binding.value, operands), strict=True)
        settles = (i for i, v in values if v is not None and bool(v) == (kind == ExprKind.Or))
        return [*settles][:1] or operands
