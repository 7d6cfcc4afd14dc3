"""Finds the front ends of optional languages, and lets them intercept calls during a trace."""

import contextlib
import functools
import importlib.metadata
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet

from ..errors import Error, add_frameworks, refusal, site_of, summary
from ..support.patching import Patches
from . import Recorder, current_recorder

GROUP = "kernship.frontends"

type Test = Callable[[object], bool]


@dataclass(frozen=True)
class FrontEnd:
    """What an entry point names. Its module must import without the language."""

    name: str
    distribution: str
    releases: str  # a version specifier
    install: str  # what to give to pip
    packages: tuple[str, ...]  # top-level ones, whose code is not the user's
    watch: Callable[["Watch"], None]  # called at the start of each trace
    # Gives a function that launches a kernel object, or None for an object of another kind.
    wrap: Callable[[object], Callable[..., Any] | None] = lambda _: None

    def release(self) -> str:
        """The installed one, if it is supported."""
        found, advice = _version(self.distribution), f"run: pip install '{self.install}'"
        if found is None:
            raise Error(f"{self.name} needs {self.distribution}, which is not installed; {advice}")
        if not SpecifierSet(self.releases).contains(found, prereleases=True):
            raise Error(
                f"{self.name} needs {self.distribution}{self.releases}, "
                f"and {found} is installed; {advice}"
            )
        return found


@dataclass(frozen=True)
class Watch:
    """One trace, as a front end sees it."""

    front_end: FrontEnd
    recorder: Recorder
    aside: Callable[[], AbstractContextManager[None]]  # suspends the trace, as compilers need
    # Keeps the language's objects out of the user's dicts. Entries that pass the first test are
    # removed after the trace; those that hold one passing the second are hidden during it.
    mind_caches: Callable[[Test, Test], None]
    _patches: Patches
    _aliases: dict[int, object]

    def intercept(self, owner: object, name: str, handler: Callable[..., Any]) -> None:
        """Send the traced code's calls of a function or method to `handler(original, ...)`."""
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def routed(*args: Any, **kwargs: Any) -> Any:
            if current_recorder() is not self.recorder:
                return original(*args, **kwargs)
            try:
                self.front_end.release()
            except Error as error:
                raise refusal(str(error)) from None
            return handler(original, *args, **kwargs)

        self._patches.set(owner, name, routed)
        if not isinstance(owner, type):
            self._aliases[id(original)] = routed


_watches: dict[int, list[Watch]] = {}  # by the id of a recorder that is at work


def current_watch(front_end: FrontEnd) -> Watch | None:
    """For objects of a front end's own that outlive a trace."""
    watches = _watches.get(id(current_recorder()), ())
    return next((watch for watch in watches if watch.front_end is front_end), None)


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def entry_points() -> tuple[importlib.metadata.EntryPoint, ...]:
    return tuple(importlib.metadata.entry_points(group=GROUP))


def imported() -> list[importlib.metadata.EntryPoint]:
    """Those whose language this process has imported."""
    return [entry for entry in entry_points() if entry.name in sys.modules]


def as_function(given: Any) -> Any:
    """A wrapper in place of a language's own kernel object. Anything else comes back as it is."""
    for entry in () if inspect.isroutine(given) else imported():
        # As in `watching`, a broken front end must not stop the users of the others.
        with contextlib.suppress(ImportError, AttributeError):
            if wrapper := entry.load().wrap(given):
                return wrapper
    return given


@contextlib.contextmanager
def watching(
    recorder: Recorder,
    patches: Patches,
    aliases: dict[int, object],
    aside: Callable[[], AbstractContextManager[None]],
    mind_caches: Callable[[Test, Test], None],
) -> Iterator[None]:
    """A front end that cannot start matters only if the trace fails, as a launch unseen will."""
    _name_frameworks(entry_points())
    broken, watches = [], list[Watch]()
    for entry in imported():
        front_end = None
        try:
            front_end = entry.load()
            watches.append(Watch(front_end, recorder, aside, mind_caches, patches, aliases))
            front_end.watch(watches[-1])
        except Exception as failure:
            broken.append(_why_not(entry, front_end, failure))
    _watches[id(recorder)] = watches
    try:
        yield
    except Exception as failure:
        if not broken:
            raise
        what = (
            str(failure)
            if isinstance(failure, Error)
            else f"{site_of(failure)}: {summary(failure)}"
        )
        raise Error("\nA possible cause: ".join([what, *broken])) from failure
    finally:
        del _watches[id(recorder)]


@functools.cache
def _name_frameworks(entries: tuple[importlib.metadata.EntryPoint, ...]) -> None:
    """Also those not yet imported, since that may happen during a trace."""
    for entry in entries:
        with contextlib.suppress(Exception):  # `watching` reports it if it matters
            add_frameworks(entry.load().packages)


def _why_not(entry: importlib.metadata.EntryPoint, front_end: object, failure: Exception) -> str:
    try:
        if isinstance(front_end, FrontEnd):
            front_end.release()
    except Error as error:
        return str(error)
    return f"the front end {entry.value} did not start: {summary(failure)}"
