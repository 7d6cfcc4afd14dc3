"""Finds the front ends of kernel languages, and lets them intercept calls during a trace."""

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

from ..errors import (
    Error,
    UnavailableError,
    UserCodeError,
    add_frameworks,
    located,
    site_of,
    summary,
)
from ..support.patching import Patches
from . import substitutes
from .recorder import Recorder, current_recorder
from .sessions import Session

GROUP = "kernship.frontends"
# Triton is a dependency, and compiles kernship's own kernels too, so its front end is always on.
_TRITON = importlib.metadata.EntryPoint("triton", f"{GROUP}.triton:FRONT_END", GROUP)

type Test = Callable[[object], bool]
type Original = Callable[..., Any]  # the function that a front end has intercepted


@dataclass(frozen=True)
class FrontEnd:
    """Describes a kernel language's front end. Each entry point in `GROUP` names one of these.

    The module that defines it must be importable even if the language is not installed.
    """

    name: str
    distribution: str
    releases: str  # the supported versions of `distribution`, as a version specifier
    install: str  # what to give to pip
    packages: tuple[str, ...]  # the language's top-level packages, whose code is not the user's
    watch: Callable[["Watch"], None]  # called at the start of each trace
    # Given one of the language's kernel objects, returns a function that launches it. Returns None
    # for any other object.
    wrap: Callable[[object], Callable[..., Any] | None] = lambda _: None

    def release(self) -> str:
        """The language's installed version. Raises if it is missing or not supported."""
        found, advice = _version(self.distribution), f"run: pip install '{self.install}'"
        if found is None:
            raise UnavailableError(
                f"{self.name} needs {self.distribution}, which is not installed; {advice}"
            )
        if not SpecifierSet(self.releases).contains(found, prereleases=True):
            raise UnavailableError(
                f"{self.name} needs {self.distribution}{self.releases}, "
                f"and {found} is installed; {advice}"
            )
        return found

    def new_session(self) -> Session:
        """Called once for each capture."""
        return Session()

    def answer_queries(
        self, patches: Patches, arch: Callable[[], int], multiprocessors: Callable[[], int]
    ) -> None:
        """Make the language's own questions about the GPU describe the target of `ks.target`."""


class Sessions:
    """The front ends' sessions during one capture. `stack` closes them."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._guessing = stack, False
        self._open: dict[int, Session] = {}  # by the id of the front end
        # The functions through which traces have entered a language, by owner's id and name.
        self._entrances: dict[tuple[int, str], object] = {}

    def __iter__(self) -> Iterator[Session]:
        return iter(self._open.values())

    def of(self, front_end: FrontEnd) -> Session:
        if id(front_end) not in self._open:
            session = front_end.new_session()
            self._stack.enter_context(session.opened())
            session.restart(self._guessing)
            self._open[id(front_end)] = session
        return self._open[id(front_end)]

    def restart(self, guessing: bool) -> None:
        self._guessing = guessing
        for session in self:
            session.restart(guessing)

    def add_entrance(self, owner: object, name: str) -> None:
        self._entrances[id(owner), name] = owner

    def pass_copies(self, patches: Patches) -> None:
        """Make the languages' functions take this thread's `substitutes`, in a real run."""
        for (_, name), owner in self._entrances.items():
            function = owner.get(name) if isinstance(owner, dict) else getattr(owner, name)
            if callable(function):
                patches.set(owner, name, substitutes.passed_to(function))


@dataclass(frozen=True)
class Watch:
    """What a front end is given to watch one trace."""

    front_end: FrontEnd
    session: Session
    recorder: Recorder
    aside: Callable[[], AbstractContextManager[None]]  # suspends the trace, as compilers need
    # `mind_caches(is_traced, is_stale)` keeps the language's objects out of the user's dicts.
    # Entries that pass `is_traced` are removed after the trace. Entries that hold an object which
    # passes `is_stale` are hidden during the trace. An optional third argument, `differ(old, new)`,
    # tells whether what the trace has cached in place of such an object would act differently.
    mind_caches: Callable[..., None]
    patches: Patches  # undone when the trace ends
    # By the id of an intercepted function, its replacement. The tracer uses this to patch modules
    # that imported the function by name.
    _aliases: dict[int, object]
    # `add_entrance(owner, name)` names a function that reads tensors in a real run, so that tuning
    # and `verify()` give it their copies of the model's state. `intercept` does this by itself.
    add_entrance: Callable[[object, str], None]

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
                raise located(error) from None
            return handler(original, *args, **kwargs)

        self.patches.set(owner, name, routed)
        self.add_entrance(owner, name)
        if not isinstance(owner, type):
            self._aliases[id(original)] = routed


_watches: dict[int, list[Watch]] = {}  # by the id of the recorder of each trace in progress


def current_watch(front_end: FrontEnd) -> Watch | None:
    """The front end's `Watch` of this thread's trace, or None if there is none.

    This is for objects that a front end makes in one trace, and that may be used after it.
    """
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
    """The entry points of the languages that this process has imported."""
    return [entry for entry in entry_points() if entry.name in sys.modules]


def active() -> list[importlib.metadata.EntryPoint]:
    """The entry points of the front ends that watch a trace. Triton's is always among them."""
    return [_TRITON, *imported()]


def answer_queries(patches: Patches, arch: int, multiprocessors: int) -> None:
    """See `FrontEnd.answer_queries`."""
    for entry in active():
        # As in `watching`, a broken front end must not stop the users of the others.
        with contextlib.suppress(ImportError, AttributeError):
            entry.load().answer_queries(patches, lambda: arch, lambda: multiprocessors)


def as_function(given: Any) -> Any:
    """Wrap a language's kernel object in a function that launches it.

    Any other object is returned unchanged.
    """
    for entry in () if inspect.isroutine(given) else imported():
        # As in `watching`, a broken front end must not stop the users of the others.
        with contextlib.suppress(ImportError, AttributeError):
            if wrapper := entry.load().wrap(given):
                return wrapper
    return given


@contextlib.contextmanager
def watching(
    sessions: Sessions,
    recorder: Recorder,
    patches: Patches,
    aliases: dict[int, object],
    aside: Callable[[], AbstractContextManager[None]],
    mind_caches: Callable[..., None],
) -> Iterator[None]:
    """Let every active front end watch one trace.

    A front end that fails to start is not an error in itself. If the traced code uses that
    language, the unseen launch makes the trace fail, and the front end is then named as a possible
    cause.
    """
    _name_frameworks(entry_points())
    broken, watches = [], list[Watch]()
    for entry in active():
        front_end = None
        try:
            front_end = entry.load()
            session = sessions.of(front_end)
            # Triton's session passes the copies itself, in a way that does not blur timings.
            add = (lambda *_: None) if entry is _TRITON else sessions.add_entrance
            watches.append(
                Watch(front_end, session, recorder, aside, mind_caches, patches, aliases, add)
            )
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
        kind = type(failure) if isinstance(failure, Error) else UserCodeError
        raise kind("\nA possible cause: ".join([what, *broken])) from failure
    finally:
        del _watches[id(recorder)]
        for owner, name, old in patches.replaced():
            if id(old) in aliases:  # such as a global of the user's that was imported by name
                sessions.add_entrance(owner, name)


@functools.cache
def _name_frameworks(entries: tuple[importlib.metadata.EntryPoint, ...]) -> None:
    """Register each language's packages as not being user code, for locating errors.

    Languages that are not imported yet are included, since a trace may import them.
    """
    for entry in entries:
        with contextlib.suppress(Exception):  # `watching` reports it if it matters
            add_frameworks(entry.load().packages)


def _why_not(entry: importlib.metadata.EntryPoint, front_end: object, failure: Exception) -> str:
    """Explain why a front end did not start, blaming a missing or unsupported release if any."""
    try:
        if isinstance(front_end, FrontEnd):
            front_end.release()
    except Error as error:
        return str(error)
    return f"the front end {entry.value} did not start: {summary(failure)}"
