"""Remembers failed captures, so that calls which run as Python do not keep trying new ones."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ...errors import Error
from ...tracing.state.errors import SideEffectError
from ...tracing.state.guards import StateGuard
from .arguments import Arguments

_FREE_TRIES = 4  # failures after which a kind of call has to wait for its next try
_FIRST_WAIT = 16  # calls; each further failure makes the wait four times as long
_MAX_KINDS = 256


@dataclass
class _Failures:
    """The failed captures for one kind of call."""

    reason: str = ""
    count: int = 0
    wait: int = 0  # calls to go until the next try
    # The sizes and the Python state of those that are bound to fail again.
    lasting: list[tuple[Hashable, StateGuard | None]] = field(default_factory=list)


class Declined:
    """Decides whether a call that fits no variant is worth a capture.

    A failure may depend on the sizes or on Python state, and a side effect may happen only once. So
    captures are tried again, but ever more rarely.
    """

    def __init__(self) -> None:
        self._failures: dict[Hashable, _Failures] = {}

    def _key(self, call: Arguments) -> Hashable:
        kind = call.kind()
        return kind if kind in self._failures or len(self._failures) < _MAX_KINDS else None

    def reason(self, call: Arguments) -> str | None:
        """Why the call is to run as Python without a try, or None to try."""
        if not self._failures or (failures := self._failures.get(self._key(call))) is None:
            return None
        sizes = call.sizes()
        for failed, guard in failures.lasting:
            if failed == sizes and not (guard and guard.objection(call.given, call.tensors)):
                return failures.reason
        failures.wait -= 1
        return failures.reason if failures.wait >= 0 else None

    def add(self, call: Arguments, error: Error, guard: StateGuard | None) -> None:
        failures = self._failures.setdefault(self._key(call), _Failures())
        failures.reason, failures.count = str(error), failures.count + 1
        if failures.count >= _FREE_TRIES:
            failures.wait = _FIRST_WAIT * 4 ** (failures.count - _FREE_TRIES)
        if not isinstance(error, SideEffectError):
            failures.lasting.append((call.sizes(), guard))

    def forgive(self, call: Arguments) -> None:
        """A capture has succeeded, which makes up for one failure."""
        if failures := self._failures.get(self._key(call)):
            failures.count, failures.wait = max(failures.count - 1, 0), 0
