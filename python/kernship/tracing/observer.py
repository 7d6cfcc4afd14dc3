"""Lets whoever follows a running trace end it early."""

import abc
import contextlib
from collections.abc import Iterator

from ..errors import Error, Site
from .path import Guard


class NotDynamicError(Exception):
    """Some inputs cannot stay symbolic. `traced` then retries with them as constants."""

    def __init__(self, sites: dict[str, Site]) -> None:
        self.sites = sites  # for each input's name, the line that depends on its value


class _Stop(BaseException):
    """Ends a trace early. It is no `Exception`, so the user's handlers let it pass."""


class Observer(abc.ABC):
    """A `PathObserver` that ends the trace by raising an error within `_stopping`."""

    def __init__(self) -> None:
        self._steps = 0
        self._problem: Exception | None = None

    @abc.abstractmethod
    def guarded(self, guard: Guard) -> None: ...

    @abc.abstractmethod
    def stepped(self) -> None: ...

    def _begin(self) -> None:
        """A trace is about to start, perhaps not the first."""
        self._steps = 0

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Wraps a trace. If it was stopped, raises the reason, whatever the code did next."""
        self._begin()
        try:
            with contextlib.suppress(_Stop):
                yield
        except Exception:
            if self._problem is None:
                raise
        if self._problem is not None:
            raise self._problem

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except (Error, NotDynamicError) as problem:
            self._problem = self._problem or problem
            raise _Stop from None
