"""Brings sizes and the formulas of `values` into their simplest forms, for a region of calls."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import sympy
import torch

from ...symbolic.domain import Domain, Point, Region
from ...symbolic.functions import ONE, ZERO, Expr, Sizes, at_most, cancelled, equal
from .values import ElementValue, Pattern, PatternRow, Ramp, comparable, indices, opposite, uniform


class Formulas:
    """Simplifies for the calls in `region`, of which `point` is one."""

    def __init__(self, domain: Domain, region: Region, point: Point) -> None:
        self._domain, self._region, self._point = domain, region, point
        self._replaced: dict[sympy.Symbol, Expr] = {}
        for symbol in reversed(domain.integers()):
            for other in self._candidates(symbol):
                if domain.value(other, point) == point[symbol] and self._equal(symbol, other):
                    replaced = {s: e.xreplace({symbol: other}) for s, e in self._replaced.items()}
                    self._replaced = replaced | {symbol: other}
                    break
        self._met: list[Expr] = []
        self.size: Callable[[Expr], Expr] = functools.cache(self._size)
        self.is_negative: Callable[[Expr, Sizes], bool] = functools.cache(self._is_negative)

    def _equal(self, a: Expr, b: Expr) -> bool:
        return self._domain.proves(equal(a, b), self._region)

    def _candidates(self, symbol: sympy.Symbol) -> Iterator[Expr]:
        """What the region may have tied a symbol to: a number, or a sum or product of others."""
        tied = {s for test in self._region if test.has(symbol) for s in test.free_symbols}
        others = [s for s in self._domain.integers() if s in tied - {symbol, *self._replaced}]
        yield sympy.Integer(self._point[symbol])
        yield from (other + self._point[symbol] - self._point[other] for other in others)
        yield from (s * (self._point[symbol] // (self._point[s] or 1)) for s in others)
        for a, b in itertools.combinations(others, 2):
            yield from (a + b, a * b)

    def _size(self, expr: Expr) -> Expr:
        """One spelling for all integers that are equal in the region."""
        expr = sympy.expand(cancelled(expr.xreplace(self._replaced)))
        if expr.is_polynomial() or (value := self._domain.value(expr, self._point)) is None:
            self._met.append(expr)
            return expr
        for other in (sympy.Integer(value), *self._met):
            if self._domain.value(other, self._point) == value and self._equal(expr, other):
                return other
        self._met.append(expr)
        return expr

    def sizes(self, exprs: Iterable[Expr]) -> Sizes:
        return tuple(map(self.size, exprs))

    def number(self, expr: Expr) -> Expr | ElementValue:
        """An operator's argument, as a Python number if it is constant."""
        expr = self.size(expr) if expr.is_integer else expr
        return expr if expr.free_symbols else comparable(self._domain.value(expr, self._point))

    def _is_negative(self, formula: Expr, sizes: Sizes) -> bool:
        """Whether it provably is, at every element of a tensor with these sizes."""
        for index, size in zip(indices(len(sizes)), sizes, strict=True):
            slope = formula.coeff(index)
            if not slope.is_Integer or (formula := formula - slope * index).has(index):
                return False
            formula += max(slope, ZERO) * (size - 1)
        has_elements = (at_most(1, size) for size in sizes)
        return self._domain.proves(at_most(formula, -1), (*self._region, *has_elements))

    def ramp(self, formula: Expr, sizes: Sizes) -> Ramp | Pattern:
        formula = _within(formula, sizes)
        if formula.is_Integer:
            return uniform(int(formula), sizes, torch.int64)
        return Ramp(formula, sizes)

    def not_negative(self, formula: Expr, sizes: Sizes) -> Pattern:
        """The mask of the elements at which `formula` is 0 or more."""
        for part in formula.atoms(sympy.Abs):
            inner = part.args[0]
            tests = inner, formula.xreplace({part: inner}), formula.xreplace({part: -inner})
            masks = [self.not_negative(test, sizes) for test in tests]
            return self.combined(lambda a, b, c: b if a else c, masks, sizes, torch.bool)
        rows = (frozenset({formula}), True), (frozenset({opposite(formula)}), False)
        return self.pattern(rows, sizes, torch.bool)

    def combined(
        self,
        function: Callable[..., ElementValue],
        patterns: Iterable[Pattern],
        sizes: Sizes,
        dtype: torch.dtype,
    ) -> Pattern:
        """`function` of the patterns' numbers, element by element."""
        rows = (
            (frozenset().union(*(tests for tests, _ in row)), function(*(n for _, n in row)))
            for row in itertools.product(*(pattern.rows for pattern in patterns))
        )
        return self.pattern(rows, sizes, dtype)

    def pattern(self, rows: Iterable[PatternRow], sizes: Sizes, dtype: torch.dtype) -> Pattern:
        """A pattern without the rows that no element has, and the tests that decide nothing."""
        kept = set[PatternRow]()
        for given, number in rows:
            tests = frozenset(_within(test, sizes) for test in given)
            pairs = itertools.combinations_with_replacement(tests, 2)
            if not any(self.is_negative(a + b, sizes) for a, b in pairs):
                kept.add((tests, comparable(number)))
        for test in sorted({t for tests, _ in kept for t in tests}, key=sympy.default_sort_key):
            merged = {(tests - {test, opposite(test)}, number) for tests, number in kept}
            if len(merged) == len(dict(merged)):
                kept = merged
        return Pattern(frozenset(kept), sizes, dtype) if kept else uniform(0, sizes, dtype)


@functools.lru_cache(maxsize=4096)
def _within(formula: Expr, sizes: Sizes) -> Expr:
    """`formula`, with 0 for the index of each dimension of size 1."""
    fixed = {i: ZERO for i, size in zip(indices(len(sizes)), sizes, strict=True) if size == ONE}
    return sympy.expand(formula.xreplace(fixed))
