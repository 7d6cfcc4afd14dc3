"""Finds the paths that branch off a trace, while that trace is running."""

import collections
from dataclasses import dataclass

import sympy

from .._native import SymbolKind
from ..errors import Site, refusal
from ..symbolic.domain import Point, Region, UndecidedError
from ..symbolic.functions import Expr, at_most, hazards
from .budget import Budget
from .observer import NotDynamicError, Observer
from .path import Guard
from .signature import Signature


@dataclass(frozen=True)
class Fork:
    """Calls that leave a traced path at `site`, after `shared_steps` steps, and one such call."""

    region: Region
    point: Point
    site: Site
    shared_steps: int
    leaps: bool  # `point` may make far more turns of a loop, so it is best traced soon


class ForkFinder(Observer):
    """The `PathObserver` of the trace at `point`, which is one of the calls in `region`.

    At each guard, the calls of `region` that go another way become `forks`, and `region` shrinks to
    the rest. The budget is checked all along, so even an endless loop is cut short.
    """

    def __init__(self, signature: Signature, budget: Budget, region: Region, point: Point) -> None:
        super().__init__()
        self.region, self.point = region, point
        self.forks: list[Fork] = []
        self._signature, self._domain, self._budget = signature, signature.domain, budget
        self._asked = collections.Counter[tuple[Site, frozenset[Expr]]]()

    def _begin(self) -> None:
        super()._begin()
        self._asked.clear()

    def stepped(self) -> None:
        self._steps += 1
        self._budget.step()
        with self._stopping():
            self._budget.check()

    def guarded(self, guard: Guard) -> None:
        with self._stopping():
            self.split(guard)

    def split(self, guard: Guard) -> None:
        """Add a fork for each other way that the calls in `region` can go at `guard`."""
        symbols = frozenset(guard.condition.free_symbols)
        if floats := symbols.intersection(self._domain.of_kind(SymbolKind.FloatScalar)):
            raise NotDynamicError({self._signature.optional[s]: guard.site for s in floats})
        self._asked[guard.site, symbols] += 1
        ways = [sympy.Not(guard.condition)] if guard.pinned is None else self._other_values(guard)
        repeats = guard.pinned is None and self._asked[guard.site, symbols] > 1
        before = len(self.forks)
        for way in ways:
            point = self._point_in((*self.region, way), guard)
            if point is None:
                continue
            far = self._doubled((*self.region, way), point, guard) if repeats else None
            fork = Fork(self._narrowed(way), far or point, guard.site, self._steps, bool(far))
            self.forks.append(fork)
            self._budget.found(guard.site, self._steps)
        if len(self.forks) > before:
            self.region = self._narrowed(guard.condition)
            self._budget.check()

    def _other_values(self, guard: Guard) -> list[Expr]:
        """A condition for each other value of a size that the code needs as a plain number."""
        domain, optional, most = self._domain, self._signature.optional, self._budget.max_values
        cases = domain.cases([guard.pinned], (*self.region, sympy.Not(guard.condition)), most - 1)
        if cases is None:
            if scalars := guard.condition.free_symbols & optional.keys():
                raise NotDynamicError({optional[symbol]: guard.site for symbol in scalars})
            raise refusal(
                f"this line needs {domain.text(guard.pinned)} as a plain number (for a loop, a "
                f"lookup or a library call), and it takes over {most} values; narrow its range to "
                "that many, make it static, or set KERNSHIP_MAX_PATHS to twice its count of values",
                guard.site,
            )
        others = [case for case, _ in cases]
        # The middle value goes first. If it is a loop's count, the budget then learns the average
        # length of these paths from one trace.
        middle = len(others) // 2
        return [*others[middle : middle + 1], *others[:middle], *others[middle + 1 :]]

    def _point_in(self, region: Region, guard: Guard) -> Point | None:
        try:
            return self._domain.typical(region)
        except UndecidedError:
            raise refusal(
                f"cannot work out for which sizes {self._domain.text(guard.condition)} holds; "
                "narrow the declared ranges",
                guard.site,
            ) from None

    def _doubled(self, region: Region, nearest: Point, guard: Guard) -> Point | None:
        """A call in `region` with twice this trace's sizes, where `nearest` has larger ones.

        A test that repeats may be the one that ends a loop. A trace that makes many more turns then
        finds the paths of all those turns at once.
        """
        sizes = (s for s in self._domain.integers() if guard.condition.has(s))
        now = self.point
        doubled = [at_most(2 * now[s], s) for s in sizes if nearest[s] > now.get(s, 0) > 0]
        if doubled and self._domain.find((*region, *doubled)):
            return self._point_in((*region, *doubled), guard)
        return None

    def _narrowed(self, condition: Expr) -> Region:
        """`region` with `condition` added, and without the conditions that this makes redundant.

        The region of a loop's path then stays short, however many turns the loop has made.
        """
        if hazards(condition):  # the earlier conditions may be what keeps this one defined
            return (*self.region, condition)
        symbols, proves = condition.free_symbols, self._domain.proves
        kept = (
            c for c in self.region if not (c.free_symbols <= symbols and proves(c, [condition]))
        )
        return (*kept, condition)
