"""Finds the values of a guessed number at which a probe is worth making. See `probes`.

Fixed samples would miss a test such as `stride(0) > 1000`. So the code runs with symbols in place
of the guesses, and the solver gives a call on the other side of each test that it makes of them.
"""

import collections
import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping

import sympy
import torch

from .._native import SymbolKind
from ..errors import is_library_file, is_user_file
from ..ir.events import Trace
from ..runtime.internals import hint_of
from ..support.patching import Patches
from ..symbolic.domain import Point, Region, Variable, is_condition
from ..symbolic.functions import ZERO, Expr, at_most, equal
from .path import Guard
from .resemblance import ProbeOutcome
from .tracer import TraceJob, Tracer

_MAX_PROBES = 24  # guesses that need more are taken to matter
_FAR = 2**16  # a probe goes beyond this if it can, where a clamped number stops following its guess
_FRONT_ENDS = "kernship.frontends"


class _UsersGuards:
    """A `PathObserver` that keeps the tests made by the user's code, and not by an operator."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.guards: list[Guard] = []

    def stepped(self) -> None:
        pass

    def guarded(self, guard: Guard) -> None:
        for frame, _ in traceback.walk_stack(None):
            if str(frame.f_globals.get("__name__")).startswith(_FRONT_ENDS):
                return
            if is_user_file(frame.f_code.co_filename):
                break
        if self._tracer.state.is_on and not is_library_file(guard.site.file):
            self.guards.append(guard)


class OpenGuesses:
    """Symbols for some of a trace's guesses. `job` must be a scratch job, since it is changed."""

    def __init__(self, job: TraceJob, trace: Trace) -> None:
        self._job, self._trace, self._point = job, trace, {**job.signature.example, **trace.point}
        job.signature = job.signature.with_own_symbols()
        self._domain = job.signature.domain
        job.plain_comparisons = {*job.plain_comparisons}
        self._sizes = self._domain.integers()
        self._guessed: dict[sympy.Symbol, Expr] = {}
        self._conditions: dict[sympy.Symbol, Expr] = {}
        self._answers: dict[str, sympy.Symbol] = {}

    def estimate(self, what: str, value: int, low: int, high: int) -> sympy.Symbol:
        self._answers[what] = self._add(ZERO + value, low, high, sympy.true)
        return self._answers[what]

    def stride(self, index: int, dim: int, where: Expr) -> sympy.Symbol:
        """A symbol for an input's stride, which may be any number in the calls `where` selects."""
        spec = self._job.signature.tensors[index]
        strides = [*spec.strides]
        strides[dim] = self._add(strides[dim], 0, 2**40, where)
        self._job.signature.tensors[index] = dataclasses.replace(spec, strides=tuple(strides))
        return strides[dim]

    def _add(self, guess: Expr, low: int, high: int, where: Expr) -> sympy.Symbol:
        name = f"guess{len(self._guessed)}"
        symbol = self._domain.add(Variable(name, SymbolKind.IntScalar, low, high))
        self._guessed[symbol], self._conditions[symbol] = guess, where | equal(symbol, guess)
        self._job.signature.example[symbol] = self._domain.value(guess, self._point) or 0
        return symbol

    def that_matter(
        self,
        probe: Callable[[Point, Mapping[sympy.Symbol, int]], ProbeOutcome],
        computed: Callable[[Trace], Iterable[Expr]],
    ) -> set[sympy.Symbol]:
        """The symbols for which another value changes what the code does, or may.

        `probe` is given sizes, and values for the symbols. `computed` lists those numbers in a
        trace which are worth a probe if they depend on a symbol.
        """
        found, seen, probes = set[sympy.Symbol](), set[Expr](), 0
        # Each is a condition to try, with those that lead to it. The first is the trace's own call.
        pending = collections.deque[tuple[Region, Expr]]([((), sympy.true)])
        while pending:
            before, test = pending.popleft()
            tested = self._symbols(test)
            region = (*self._trace.region, *before, test)
            region += tuple(self._conditions[symbol] for symbol in self._symbols(*region))
            if (tested and tested <= found) or not self._domain.possible(*region):
                continue
            point = self._point_in(region, tested) if tested else self._filled({}, ())
            outcome = ProbeOutcome.SAME
            if point and tested and (probes := probes + 1) <= _MAX_PROBES:
                values = {symbol: int(point[symbol]) for symbol in self._guessed}
                outcome = probe({s: point[s] for s in self._point}, values)
            if not point or probes > _MAX_PROBES or outcome is ProbeOutcome.DIFFERENT:
                found |= tested
                continue
            guards, trace = self._run(point)
            if trace is None and outcome is not ProbeOutcome.RAISES:  # the code needs plain numbers
                return {*self._guessed}
            # A lookup by value may single out any number.
            found |= self._symbols(*(g.condition for g in guards if g.pinned is not None))
            path = [guard.condition for guard in guards]
            # If a test makes the code raise, the other side may have more to show on this path.
            last = len(path) - 1 if trace is None and path and path[-1] != test else None
            others = [(tuple(path[:i]), sympy.Not(taken)) for i, taken in enumerate(path)]
            others += [(tuple(path), change) for change in self._changes(trace, computed)]
            seen.update(path)
            for i, (leading, other) in enumerate(others):
                if self._symbols(other) and (other not in seen or i == last):
                    seen.add(other)
                    pending.append((leading, other))
        return found

    def _symbols(self, *exprs: Expr) -> set[sympy.Symbol]:
        return {symbol for expr in exprs for symbol in expr.free_symbols if symbol in self._guessed}

    def _changes(
        self, trace: Trace | None, computed: Callable[[Trace], Iterable[Expr]]
    ) -> Iterator[Expr]:
        """For each computed number, the condition that it is not what the guesses make it."""
        for number in filter(self._symbols, dict.fromkeys(computed(trace) if trace else ())):
            guessed = number.xreplace(self._guessed)
            if is_condition(number):
                yield (number & ~guessed) | (~number & guessed)
            else:
                yield sympy.Not(equal(number, guessed))

    def _point_in(self, region: Region, tested: set[sympy.Symbol]) -> Point | None:
        """A call in `region` that is like the trace's, except in the tested symbols."""
        involved = sorted(self._symbols(*region), key=str)
        wishes = [equal(s, ZERO + self._point[s]) for s in self._sizes]
        wishes += [at_most(2, s) for s in self._sizes]
        wishes += [equal(s, self._guessed[s]) for s in involved if s not in tested]
        # Smaller strides would make elements overlap.
        wishes += [at_most(n, s) for s in involved for n in (_FAR, self._guessed[s], 1)]
        for wish in wishes:
            region += (wish,) if self._domain.find((*region, wish)) else ()
        point = self._domain.find(region)
        return point and self._filled(point, involved)

    def _filled(self, point: Point, involved: Iterable[sympy.Symbol]) -> Point:
        """`point`, in which the symbols that are not involved have their guessed values."""
        point = {**self._point, **point}
        guesses = {s: self._domain.value(n, point) or 0 for s, n in self._guessed.items()}
        return {**point, **guesses, **{symbol: point[symbol] for symbol in involved}}

    def _run(self, point: Point) -> tuple[list[Guard], Trace | None]:
        """The user's tests at `point`, and the trace unless the code raises."""
        tracer = Tracer(self._job, point, True, self._trace, self._answers)
        tracer.path.observer = users = _UsersGuards(tracer)
        plain, trace = len(self._job.plain_comparisons), None
        with Patches(threading.get_ident()) as patches:
            for kind in (torch.SymInt, torch.SymFloat):  # so that the code can log the numbers
                patches.set(kind, "__format__", lambda number, spec: format(hint_of(number), spec))
            with contextlib.suppress(Exception):
                trace = tracer.run()
        if len(self._job.plain_comparisons) > plain:  # see `Comparisons`
            return self._run(point)
        return users.guards, trace
