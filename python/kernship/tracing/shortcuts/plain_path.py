"""Steers a trace along one path of the plain call, by choosing how tests of tensors come out."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import Site, refusal, user_site
from ...ir.events import Event, View
from ...support.patching import Patches
from ...symbolic.domain import Region
from .. import internals
from ..path import TracePath
from .algebra import Algebra
from .contents import BufferValues, TestOutcome, facts_from
from .formulas import Formulas
from .values import only_number

_MOST_TESTS, _MOST_OPEN_TESTS = 256, 24  # in one trace, since a loop may never run out of them


@dataclass(frozen=True)
class TensorTest:
    """A condition on a tensor's contents."""

    outcome: TestOutcome
    site: Site
    guards: int  # how many the trace had recorded by then
    is_open: bool  # the other outcome is possible too, and no other trace is planned for it


class PlainPath:
    """For the calls in `region` whose first tests have the `planned` outcomes."""

    def __init__(self, region: Region, planned: Sequence[bool]) -> None:
        self.region, self._planned = region, planned
        self.tests: list[TensorTest] = []  # of the latest symbolic run

    def begin(self, path: TracePath, patches: Patches) -> None:
        """A run is starting. No call may ever take its path, so it must not warn of anything."""
        asks = logging.Logger.isEnabledFor
        is_enabled = patches.confined(lambda *_: False, lambda: asks)
        patches.set(logging.Logger, "isEnabledFor", lambda logger, level: is_enabled(logger, level))
        patches.set_confined(warnings, "warn", lambda *_, **__: None)
        self._path, self._repeated = path, iter([test.outcome[-1] for test in self.tests])
        if path.symbolic:
            self.tests = []

    def outcome(self, events: Sequence[Event], tested: View) -> bool:
        """How the next test comes out, which is one of `tested` after `events`."""
        path, position = self._path, len(self.tests)
        if not path.symbolic:
            return next(self._repeated, False)
        if position >= _MOST_TESTS or len(self.informative()) >= _MOST_OPEN_TESTS:
            raise refusal("this tests tensors' contents again and again, which an op cannot do")
        known = self._planned[position] if position < len(self._planned) else None
        if known is None:
            with internals.unobserved():
                algebra = Algebra(Formulas(path.domain, (*self.region, *path.guards), path.point))
                facts = facts_from(algebra, self.informative())
                number = only_number(BufferValues(algebra, facts, events).read(tested))
            known = None if number is None else bool(number)
        outcome = events, tested, known is not False
        self.tests.append(TensorTest(outcome, user_site(), len(path.guards), known is None))
        return outcome[-1]

    def informative(self) -> list[TestOutcome]:
        """The outcomes so far, less some that follow from earlier ones."""
        planned = len(self._planned)
        return [t.outcome for n, t in enumerate(self.tests) if t.is_open or n < planned]
