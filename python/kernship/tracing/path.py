"""The branches that one trace takes, and the symbolic numbers that it computes with."""

import contextlib
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import sympy
import torch
from sympy.core.relational import Relational

from .._native import SymbolKind
from ..errors import Site, refusal, user_site
from ..ir.events import FloatLimit
from ..symbolic.domain import Domain, Point, has_value, is_condition
from ..symbolic.functions import FALSE, TRUE, Expr, at_most, hazards, integer, real
from . import internals
from .short_floats import ShortFloats
from .whole_numbers import WholeNumbers


@dataclass(frozen=True)
class Guard:
    """A condition on sizes or scalars that a trace relied on, and the line that tested it."""

    condition: Expr
    site: Site
    # The expression that `condition` fixes to one value, if the code needed it as a plain number.
    # None for an ordinary branch.
    pinned: Expr | None


class PathObserver(Protocol):
    """Hears of a trace's progress while it runs, and may end it by raising."""

    def guarded(self, guard: Guard) -> None:
        """The trace has recorded a new guard."""

    def stepped(self) -> None:
        """The user's code has made a launch or a PyTorch call."""


class TracePath:
    """The path that one trace takes through the user's code.

    Each condition on sizes is evaluated at `point`. If the answer could differ at other declared
    sizes, it is recorded in `guards`.
    """

    def __init__(self, domain: Domain, point: Point, symbolic: bool) -> None:
        self.domain, self.point, self.symbolic = domain, point, symbolic
        self.guards: dict[Expr, Guard] = {}
        self.float_limits: list[FloatLimit] = []  # the calls that the op must refuse
        self.observer: PathObserver | None = None
        self.environment = internals.Environment(self, self._decide, self._known, self._value)
        self.floats = set(domain.of_kind(SymbolKind.FloatScalar))
        self.whole_numbers = WholeNumbers(self.floats)
        self.short_floats = ShortFloats(self.floats)
        self.integer_scalars = set(domain.of_kind(SymbolKind.IntScalar))
        self.integer_results: dict[Expr, Site] = {}  # see `Trace`
        self._generic = [
            at_most(2, symbol)
            for symbol in domain.of_kind(SymbolKind.Size)
            if domain.variables[symbol].low < 2 <= domain.variables[symbol].high
            and not domain.variables[symbol].is_free_stride
        ]
        self._oblivious = False
        # Asking again gives the same answer, and records no further guard.
        self._decided: dict[tuple[Expr, bool], Expr] = {}

    def number(self, expr: Expr) -> Any:
        """The Python value that stands for an expression in this trace."""
        if expr.is_Integer:
            return expr.p
        value = self.domain.value(expr, self.point)
        if value is None:
            raise ArithmeticError(f"{self.domain.text(expr)} is undefined")
        return self.environment.number(expr, value) if self.symbolic else value

    def expr(self, number: Any) -> Expr:
        """The expression for a Python or symbolic number; the inverse of `number`."""
        if type(number) is int:
            return integer(number)
        if isinstance(number, internals.SYMBOLIC):
            if internals.environment_of(number) is not self.environment:
                raise refusal("this uses a size that was kept from an earlier call")
            return internals.expr_of(number)
        if isinstance(number, bool):
            return sympy.sympify(number)
        if isinstance(number, numbers.Integral):
            return sympy.Integer(int(number))
        return real(float(number))

    def decide(self, condition: Expr) -> bool:
        """Evaluate a condition at `point`, and record a guard if it could go the other way."""
        return bool(self._decide(condition))

    def pin(self, expr: Expr) -> None:
        """Record a guard that `expr` equals its value at `point`."""
        self._decide(expr)

    def step(self) -> None:
        """Note that the user's code has made a launch or a PyTorch call."""
        if self.observer:
            self.observer.stepped()

    def plain(self, number: Any) -> Any:
        """Convert a symbolic number to a Python one, with a guard that fixes its value."""
        if isinstance(number, torch.SymBool):
            return bool(number)
        if isinstance(number, torch.SymFloat):
            return float(number)
        return int(number) if isinstance(number, torch.SymInt) else number

    @contextlib.contextmanager
    def oblivious(self, on: bool = True) -> Iterator[None]:
        """Answer as if no size were 0 or 1, and record no guard for that assumption.

        This is for code inside PyTorch's operators, which tests for such sizes only to pick among
        layouts that hold the same values. The rerun with plain integers checks the resulting
        shapes.
        """
        outer, self._oblivious = self._oblivious, on
        try:
            yield
        finally:
            self._oblivious = outer

    def _value(self, expr: Expr) -> Expr:
        value = self.domain.value(expr, self.point)
        if value is None:
            raise ArithmeticError(f"{self.domain.text(expr)} is undefined")
        return sympy.sympify(bool(value) if is_condition(expr) else value)

    def _known(self, expr: Expr, given: Any = ()) -> Expr | None:
        """The value of `expr` if it is provably the same wherever `given` holds, or else None."""
        if not expr.free_symbols:
            return self._value(expr)
        if not is_condition(expr) or expr.free_symbols & self.floats:
            return None
        if self.domain.proves(expr, given):
            return TRUE
        return None if self.domain.possible(*given, expr) else FALSE

    def _asks_about_a_small_size(self, expr: Expr) -> bool:
        """Whether `expr` tests a size such as min(n, 1), which is at most 1 even for large n.

        Such a test must not be answered obliviously. That would take min(n, 1) for 1, and let it
        broadcast even where it is 0.
        """
        tests = (t for t in expr.atoms(Relational) if any(side.is_Integer for side in t.args))
        sizes = (side for test in tests for side in test.args if side.free_symbols)
        return any(
            size.is_integer and self.domain.proves(at_most(size, 1), self._generic)
            for size in sizes
        )

    def _plainer(self, expr: Expr) -> Expr:
        """`expr` with `a % b` as `a` where that is smaller than `b`, as the solver may not see.

        PyTorch takes such remainders of strides to put them in order.
        """

        def is_whole(part: Expr) -> bool:
            if type(part).__name__ not in ("Mod", "PythonMod"):
                return False
            a, b = part.args
            return self.domain.proves(at_most(0, a) & at_most(a + 1, b), self._generic)

        return expr.replace(is_whole, lambda part: part.args[0])

    def _decide(self, expr: Expr) -> Expr:
        key = expr, self._oblivious
        if (answer := self._decided.get(key)) is None:
            answer = self._decided[key] = self._decide_anew(expr)
        return answer

    def _decide_anew(self, expr: Expr) -> Expr:
        for hazard in hazards(expr):
            self._decide(hazard)
        generic = self._oblivious and self._generic and not self._asks_about_a_small_size(expr)
        known = self._known(
            self._plainer(expr) if generic else expr, self._generic if generic else ()
        )
        if known is not None:
            return known
        # A guard must be defined for every call, small sizes included.
        with self.oblivious(False):
            for hazard in hazards(expr):
                self._decide(hazard)
        value = self._value(expr)
        condition = has_value(expr, value)
        if condition not in self.guards:
            pinned = None if is_condition(expr) else expr
            self.guards[condition] = Guard(condition, user_site(), pinned)
            if self.observer:
                self.observer.guarded(self.guards[condition])
        return value
