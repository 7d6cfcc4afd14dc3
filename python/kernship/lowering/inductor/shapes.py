"""Gives PyTorch the sizes of a run as symbols, and records all that it assumes about them."""

import itertools
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true
from torch.utils._sympy.value_ranges import ValueRanges

from ..._native import SymbolKind
from ...symbolic.domain import Domain, Point, Region, has_value, is_condition
from ...symbolic.functions import DIVISIONS, ONE, TRUE, ZERO, Expr, at_most, equal, hazards
from ..runs import OperatorRun

DEVICE = torch.device("cuda", 0)
# Inductor knows these functions. Any other is computed by the op, and passed in as one symbol.
_KNOWN = {"Add", "Mul", "Pow", "FloorDiv", "CleanDiv", "Min", "Max"}


_ShapeEnv: Any = ShapeEnv


class _RecordingEnv(_ShapeEnv):
    """Sends every question that the ranges do not settle to `Shapes.decide`."""

    def __init__(self, shapes: "Shapes") -> None:
        super().__init__(
            specialize_zero_one=False,
            duck_shape=False,
            allow_scalar_outputs=False,
            allow_dynamic_output_shape_ops=False,
        )
        self._shapes = shapes

    def evaluate_expr(self, expr: Expr, *_: Any, fallback_value: Any = None, **__: Any) -> Expr:
        return self._shapes.decide(self._shapes.ours(expr), fallback_value)

    def guard_or_defer_runtime_assert(self, expr: Expr, *_: Any, **__: Any) -> bool:
        return bool(self.evaluate_expr(expr))


def _sorts_strides() -> bool:
    """Whether PyTorch is sorting strides, to see if a tensor is dense or to lay out a result.

    The answer for larger sizes holds at a size of 1 too, where some strides merely tie.
    """
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 12)
    names = (frame.f_code.co_name for frame, _ in callers)
    return any("non_overlapping_and_dense" in name or name == "should_swap" for name in names)


def _or_one(divisor: Expr) -> Expr:
    return sympy.Piecewise((ONE, equal(divisor, ZERO)), (divisor, TRUE), evaluate=False)


class Shapes:
    """The sizes of one run, for the calls in `region` that are like the one at `point`.

    PyTorch gets symbols of its own, whose ranges start at `least`. Smaller sizes are left to a
    lowering in which they are plain numbers. Everything assumed on the way is in `guards`.
    """

    def __init__(
        self, run: OperatorRun, domain: Domain, region: Region, point: Point, least: int
    ) -> None:
        self._least = least
        self.domain, self.point, self._region = domain, point, region
        self.guards: dict[Expr, None] = {}
        self.fixed: list[Expr] = []  # expressions that PyTorch needed as plain numbers
        self.environment = _RecordingEnv(self)
        self.mode = FakeTensorMode(shape_env=self.environment, allow_fallback_kernels=False)
        self.mode.cache_enabled = False
        self._numbers: dict[Expr, torch.SymInt] = {}
        self._theirs: dict[Expr, Expr] = {}
        self._ours: dict[Expr, Expr] = {}
        self._everywhere: dict[Expr, Expr] = {}
        self.meanings: dict[sympy.Symbol, Expr] = {}  # what each of PyTorch's symbols stands for
        sizes = dict.fromkeys(n for value in run.values for n in value.sizes if n.free_symbols)
        self._sizes = [size for size in sizes if self.decide(at_most(1, size))]
        self._theirs |= {size: ZERO for size in sizes if size not in self._sizes}
        self._above_one = [at_most(2, size) for size in self._sizes if self.value(size) > 1]
        numbers = (n for value in run.values for n in value.numbers)
        strides = (n for _, strides in run.outputs for n in strides)
        integers = [expr for expr in (*sizes, *numbers, *strides) if not domain.is_float(expr)]
        varying = [expr for expr in integers if self.theirs(expr).free_symbols]
        # The integers that a graph takes as inputs: first the symbols, then expressions of them.
        self.integers = [*dict.fromkeys((*self.meanings.values(), *varying))]

    def value(self, expr: Expr) -> int | float:
        found = self.domain.value(expr, self.point)
        if found is None:
            raise ArithmeticError(f"{self.domain.text(expr)} is undefined")
        return found

    def decide(self, expr: Expr, general_answer: bool | None = None) -> Expr:
        """The value of one of our expressions at `point`, with a guard that it has that value.

        PyTorch gives a `general_answer` where its code for that answer is right for all sizes, and
        the other is a shortcut. A shortcut for a size of 1 is not worth a variant or a guard.
        """
        value = self.value(expr)
        answer = sympy.sympify(bool(value) if is_condition(expr) else value)
        if not expr.free_symbols:
            return answer
        if expr not in self._everywhere:
            self._everywhere[expr] = self._defined_everywhere(expr)
        guard = has_value(self._everywhere[expr], value)
        waived = general_answer is not None and (bool(value) == general_answer or _sorts_strides())
        if not self.domain.proves(guard, self._above_one if waived else ()):
            self.guards[guard] = None
            self.fixed += [] if is_condition(expr) else [expr]
        return answer

    def proves(self, condition: torch.SymBool) -> bool:
        """Whether a condition follows from the guards so far.

        PyTorch can take tenths of a second over one, so it is asked only if our solver cannot tell.
        """
        claim, guards = self.ours(condition.node.expr), tuple(self.guards)
        if self.domain.find((*guards, sympy.Not(claim))):
            return False
        return self.domain.proves(claim, guards) or statically_known_true(condition)

    def _defined_everywhere(self, expr: Expr) -> Expr:
        """`expr` with 1 in place of any divisor that is 0, and a guard that none is.

        Otherwise a call that divides by 0 would meet neither a guard nor its negation.
        """
        divisors = [hazard.lhs for hazard in hazards(expr) if hazard.is_Equality]
        risky = [d for d in divisors if self.domain.possible(equal(d, ZERO))]
        self.guards |= {sympy.Not(equal(divisor, ZERO)): None for divisor in risky}
        return expr.replace(
            lambda part: type(part).__name__ in DIVISIONS and part.args[1] in risky,
            lambda part: part.func(part.args[0], _or_one(part.args[1]), evaluate=False),
        )

    def theirs(self, expr: Expr) -> Expr:
        """One of our integer expressions, in PyTorch's symbols."""
        if not expr.free_symbols:
            return sympy.Integer(self.value(expr))
        if expr not in self._theirs:
            whole = bool(expr.is_integer) and not expr.atoms(sympy.Rational) - expr.atoms(
                sympy.Integer
            )
            # The op reports a division by zero, and a kernel would not.
            risky = any(map(self.domain.possible, hazards(expr)))
            known = type(expr).__name__ in _KNOWN and whole and not risky
            known &= not expr.is_Pow or expr.exp.is_Integer
            self._theirs[expr] = (
                expr.func(*map(self.theirs, expr.args)) if known else self._symbol(expr)
            )
        return self._theirs[expr]

    def _symbol(self, expr: Expr) -> Expr:
        """What stands for `expr`: a constant or an earlier symbol if possible, else a new one."""
        value, variable = int(self.value(expr)), self.domain.variables.get(expr)
        is_size = expr in self._sizes or (variable is not None and variable.kind == SymbolKind.Size)
        candidates = [(sympy.Integer(value),) * 2, *self.meanings.items()]
        for stand_in, meaning in candidates:
            same = equal(expr, meaning)
            small = is_size and value < 2 and stand_in.is_Integer
            if self.value(meaning) == value and (small or self.domain.proves(same, self._region)):
                self.decide(same)
                return stand_in
        low, high = (variable.low, variable.high) if variable else (-(2**63) + 1, 2**63 - 1)
        if is_size and self.decide(at_most(self._least, expr)):
            low = max(low, self._least)
        source = ConstantSource(f"size{len(self.meanings)}")
        symbol = self.environment.create_symbol(
            value, source, DimDynamic.DYNAMIC, positive=low > 0 or None
        )
        self.environment.var_to_range[symbol] = ValueRanges(low, high)
        self.meanings[symbol] = expr
        return symbol

    def ours(self, expr: Expr) -> Expr:
        """The inverse of `theirs`."""
        expr = sympy.sympify(expr)
        if expr not in self._ours:
            self._ours[expr] = expr.xreplace(self.meanings)
        return self._ours[expr]

    def number(self, expr: Expr) -> Any:
        """One of our expressions as a Python number, or as a SymInt. A float must be constant."""
        if not expr.free_symbols:
            return self.value(expr)
        theirs = self.theirs(expr)
        if theirs.is_Integer:
            return int(theirs)
        if expr not in self._numbers:  # a graph that is being traced knows its inputs by identity
            node = SymNode(theirs, self.environment, int, self.value(expr))
            self._numbers[expr] = torch.SymInt(node)
        return self._numbers[expr]

    def numbers(self, exprs: Iterable[Expr]) -> list[Any]:
        return [*map(self.number, exprs)]

    def empty(self, dtype: Any, sizes: Iterable[Expr], strides: Iterable[Expr]) -> torch.Tensor:
        """A fake tensor on the GPU."""
        with self.mode:
            layout = self.numbers(sizes), self.numbers(strides)
            return torch.empty_strided(*layout, dtype=dtype, device=DEVICE)
