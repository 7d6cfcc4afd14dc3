"""The symbols of a capture, their declared ranges, and solver queries about them.

A *point* gives a value to each symbol, and so describes one call. A *region* is a tuple of
conditions, and stands for the calls that meet all of them.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import sympy

from .. import _native
from .._native import SymbolKind, Verdict
from ..errors import UnsupportedError
from .encoding import Encoder
from .functions import FALSE, TRUE, Expr, at_most, bits_of, equal, free_symbols, hazards
from .unions import joined

type Point = Mapping[sympy.Symbol, int | float]  # the symbols' values in one call
type Region = tuple[Expr, ...]  # conditions that must all hold

# The solver's budgets: how many boxes (sub-ranges of the symbols) its branch and bound may visit.
_QUICK_BOXES = 20_000
_THOROUGH_BOXES = 3_000_000
_PATIENCE = 4  # after this many undecided queries, `_simplify` stops shortening a condition
_FEW_REGIONS = 4  # a union of no more than this many keeps the wording of the user's conditions
# Trying to drop each comparison of a condition takes time that is quadratic in their number.
_MAX_DROPPED_FROM = 32


class UndecidedError(UnsupportedError):
    """The solver could neither find sizes that meet a condition nor prove that there are none."""


@dataclass(frozen=True)
class Variable:
    """What a symbol stands for: its display name, its kind and its inclusive range."""

    name: str
    kind: SymbolKind
    low: int = 0
    high: int = 0
    buffer: int = 0  # for an address symbol, the index of the buffer whose address it is
    is_free_stride: bool = False  # it is the stride of a dimension of size 1, or of an empty tensor

    def declaration(self) -> _native.Symbol:
        return _native.Symbol(
            name=self.name, kind=self.kind, min=self.low, max=self.high, buffer=self.buffer
        )


class Domain:
    """All calls that a capture allows: its symbols, their ranges, and constraints between them.

    Evaluates expressions and answers questions about conditions, with the runtime's own evaluator
    and solver. Every answer assumes the ranges and the constraints.
    """

    def __init__(self) -> None:
        self.variables: dict[sympy.Symbol, Variable] = {}
        self.constraints: list[Expr] = []  # conditions that hold in every call
        self._lower = Encoder(lambda symbol: self.variables[symbol].declaration())
        self._simplified = functools.cache(self._simplify)
        self._union = functools.cache(self._unite)
        self._answers: dict[tuple[int, int], tuple[Verdict, list[int]]] = {}

    def add(self, variable: Variable) -> sympy.Symbol:
        # PyTorch infers a symbol's kind from the first letter of its name, so the display name
        # cannot be used here.
        name = f"s{len(self.variables)}"
        if variable.kind == SymbolKind.FloatScalar:
            symbol = sympy.Symbol(name, real=True)
        else:
            sign = {"positive" if variable.low > 0 else "nonnegative": True}
            symbol = sympy.Symbol(name, integer=True, **(sign if variable.low >= 0 else {}))
        self.variables[symbol] = variable
        self._lower(symbol)
        return symbol

    def of_kind(self, *kinds: SymbolKind) -> list[sympy.Symbol]:
        return [symbol for symbol, variable in self.variables.items() if variable.kind in kinds]

    def integers(self) -> list[sympy.Symbol]:
        """The sizes and integer scalars that a call chooses."""
        return self.of_kind(SymbolKind.Size, SymbolKind.IntScalar)

    def text(self, expr: Expr) -> str:
        return self._lower.pool.text(self._lower(expr))

    def point_text(self, point: Point) -> str:
        shown = self.integers()
        return ", ".join(f"{self.variables[s].name} = {point[s]}" for s in shown) or "the example"

    def is_float(self, expr: Expr) -> bool:
        return self._lower.pool.is_float(self._lower(expr))

    def value(self, expr: Expr, point: Point) -> int | float | None:
        """The expression's value at `point`, or None if it overflows or is undefined there."""
        if expr.is_Integer:
            return int(expr.p)
        values = [point.get(symbol, 0) for symbol in self.variables]
        raw = [bits_of(value) if isinstance(value, float) else value for value in values]
        return self._lower.pool.value(self._lower(expr), raw)

    def contains(self, region: Iterable[Expr], point: Point) -> bool:
        return all(self.value(condition, point) for condition in (*self.constraints, *region))

    def _solve(self, region: Sequence[Expr], boxes: int) -> tuple[Verdict, list[int]]:
        key = (self._lower.all_of([*self.constraints, *region]), boxes)
        if key not in self._answers:
            self._answers[key] = self._lower.pool.solve(*key)
        return self._answers[key]

    def possible(self, *region: Expr) -> bool:
        """False only when the solver has shown that no call meets these conditions."""
        return FALSE not in region and self._solve(region, _QUICK_BOXES)[0] != Verdict.Impossible

    def proves(self, claim: Expr, region: Sequence[Expr] = ()) -> bool:
        """Whether the solver shows that no call in `region` makes `claim` false."""
        return claim is TRUE or not self.possible(*region, sympy.Not(claim))

    def equal(self, a: Expr, b: Expr, region: Sequence[Expr] = ()) -> bool:
        """Whether `a` and `b` are provably interchangeable within `region`.

        They must have the same value, and also be undefined for the same calls.
        """
        if a == b:
            return True
        same = sympy.expand(a - b) == 0 or self.proves(equal(a, b), region)
        return same and self._rules_out({*hazards(a)} ^ {*hazards(b)}, region)

    def _rules_out(self, conditions: Iterable[Expr], region: Sequence[Expr]) -> bool:
        return not any(self.possible(*region, condition) for condition in conditions)

    def find(self, region: Sequence[Expr], thorough: bool = False) -> Point | None:
        """A point in `region`, preferring small values, or None. Float scalars are left out.

        If the solver cannot decide, a quick search returns None and a thorough one raises
        `UndecidedError`.
        """
        verdict, values = self._solve(region, _THOROUGH_BOXES if thorough else _QUICK_BOXES)
        if verdict == Verdict.Undecided and thorough:
            raise UndecidedError(" and ".join(map(self.text, region)))
        if verdict != Verdict.Found:
            return None
        floats = self.of_kind(SymbolKind.FloatScalar)
        values = [*values, *(v.low for v in [*self.variables.values()][len(values) :])]
        return {
            s: value for s, value in zip(self.variables, values, strict=True) if s not in floats
        }

    def typical(self, region: Sequence[Expr]) -> Point | None:
        """A point in `region` that avoids sizes of 0 and 1 wherever the region allows."""
        if self.find(region, thorough=True) is None:
            return None
        return self.find(self._enlarged([*region], self.of_kind(SymbolKind.Size)), thorough=True)

    def _enlarged(self, region: list[Expr], sizes: Sequence[sympy.Symbol]) -> list[Expr]:
        """`region`, with each of `sizes` in turn made at least 2 if it can be, or else 1."""
        for least in (2, 1) if len(sizes) == 1 else (2,):
            if self.find(wished := [*region, *(at_most(least, size) for size in sizes)]):
                return wished
        if len(sizes) < 2:
            return region
        half = len(sizes) // 2
        return self._enlarged(self._enlarged(region, sizes[:half]), sizes[half:])

    def corner(self, region: Sequence[Expr], high: Iterable[sympy.Symbol]) -> Point | None:
        """An extreme point of `region`: the symbols in `high` at their largest, others smallest.

        The symbols are fixed one after another, each by binary search.
        """
        best, narrowed, high = self.find(region), [*region], set(high)
        for symbol in self.integers() if best else ():
            variable, sign = self.variables[symbol], -1 if symbol in high else 1
            assert best is not None
            bound = sign * (variable.high if symbol in high else variable.low)
            middle = bound  # most symbols can reach the end of their range
            while bound < sign * best[symbol]:
                better = self.find([*narrowed, at_most(sign * symbol, middle)])
                best, bound = (better, bound) if better else (best, middle + 1)
                middle = (bound + sign * int(best[symbol])) // 2
            narrowed.append(equal(symbol, sympy.Integer(best[symbol])))
        return best

    def cases(
        self, exprs: Sequence[Expr], region: Sequence[Expr], limit: int
    ) -> list[tuple[Expr, list[int | float]]] | None:
        """Every combination of values that `exprs` take in `region`, as (condition, values).

        Returns None if there are more than `limit`, or if they cannot be listed: an expression
        depends on a float scalar or is undefined, or the solver cannot decide.
        """
        if free_symbols(exprs) & set(self.of_kind(SymbolKind.FloatScalar)):
            return None
        found: list[tuple[Expr, list[int | float]]] = []
        while len(found) <= limit:
            try:
                point = self.find([*region, *(sympy.Not(case) for case, _ in found)], thorough=True)
            except UndecidedError:
                return None
            if point is None:
                return found
            values = [self.value(expr, point) for expr in exprs]
            defined = [value for value in values if value is not None]
            if len(defined) < len(values):
                return None
            found.append((sympy.And(*map(has_value, exprs, defined)), defined))
        return None

    def simplified(self, regions: Sequence[Sequence[Expr]], given: Sequence[Expr] = ()) -> Expr:
        """A short condition for "the call is in one of `regions`", assuming that `given` holds."""
        return self._simplified(self.union(regions), tuple(given))

    def union(self, regions: Iterable[Sequence[Expr]]) -> Expr:
        """The condition that a call is in one of `regions`. It is quicker than `simplified`."""
        return self._union(tuple(map(tuple, regions)))

    def _unite(self, regions: tuple[Region, ...]) -> Expr:
        return any_of(joined(regions, self.possible) if len(regions) > _FEW_REGIONS else regions)

    def _simplify(self, whole: Expr, given: Region) -> Expr:
        """Try each comparison in `whole` alone; failing that, drop the redundant comparisons."""
        if self.proves(whole, given):
            return TRUE

        undecided = 0

        def implies(a: Expr, b: Expr) -> bool:
            nonlocal undecided
            if b is TRUE or undecided >= _PATIENCE:
                return b is TRUE
            verdict = self._solve([*given, a, sympy.Not(b)], _QUICK_BOXES)[0]
            undecided += verdict == Verdict.Undecided
            return verdict == Verdict.Impossible

        def same(other: Expr) -> bool:
            agree = implies(whole, other) and implies(other, whole)
            return agree and self._rules_out(hazards(other), given)

        atoms = _relations(whole)
        short = next((f for atom in atoms for f in (atom, sympy.Not(atom)) if same(f)), None)
        if short is not None:
            return short
        short = whole
        for atom in reversed(atoms) if len(atoms) <= _MAX_DROPPED_FROM else ():
            without = (
                short.xreplace({atom: value, atom.canonical: value}) for value in (TRUE, FALSE)
            )
            short = next(filter(same, without), short)
        return short


def any_of(regions: Iterable[Sequence[Expr]]) -> Expr:
    return sympy.Or(*(sympy.And(*region) for region in regions))


def is_condition(expr: Expr) -> bool:
    return not isinstance(expr, sympy.Expr)


def has_value(expr: Expr, value: int | float) -> Expr:
    """The condition that `expr`, which may itself be a condition, equals `value`."""
    if is_condition(expr):
        return expr if value else sympy.Not(expr)
    return equal(expr, sympy.sympify(value))


def _relations(condition: Expr) -> list[Expr]:
    """The comparisons within a condition, shortest first."""
    return sorted(condition.atoms(sympy.core.relational.Relational), key=_by_length)


@functools.lru_cache(maxsize=4096)
def _by_length(comparison: Expr) -> tuple[int, str]:
    text = str(comparison)
    return len(text), text
