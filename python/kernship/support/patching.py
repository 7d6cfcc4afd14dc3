"""Temporary changes to other libraries' attributes."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, Self

from . import interrupts

MISSING = object()


class _Entered(threading.local):
    def __init__(self) -> None:
        self.open: list[contextlib.AbstractContextManager[None]] = []


class _PatchLock:
    """A re-entrant lock, whose holder is safe from interrupts and is undone in a forked child.

    Holding it implies `interrupts.deferred`. Waiting for it can be interrupted.
    """

    def __init__(self) -> None:
        self._entered = _Entered()
        self.reset()

    def reset(self) -> None:
        self.owner: int | None = None  # the id of the thread that holds the lock
        self.patches: list[Patches] = []  # those that the owner has open, outermost first
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        holding = self._holding()
        holding.__enter__()
        self._entered.open.append(holding)

    def __exit__(self, *failure: Any) -> None:
        self._entered.open.pop().__exit__(*failure)

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        if self.owner == threading.get_ident():
            yield
            return
        lock = self._lock  # a fork replaces the attribute
        with interrupts.deferred():
            while not lock.acquire(timeout=interrupts.POLL_SECONDS):
                interrupts.check()
            self.owner = threading.get_ident()
            try:
                yield
            finally:
                if lock is self._lock:
                    self.owner = None
                lock.release()


@dataclass
class _Change:
    owner: Any
    name: str
    old: object
    new: object


class Patches:
    """A context manager that replaces attributes or dict items, and restores them on exit.

    `thread` is the id of the thread that `confined` values are meant for. Patches that are entered
    while holding `LOCK` are also undone in a process that is forked meanwhile.
    """

    def __init__(self, thread: int | None = None) -> None:
        self._thread = thread
        self._changes: list[_Change] = []
        self._contexts = contextlib.ExitStack()

    def __enter__(self) -> Self:
        _open.append(self)
        if LOCK.owner == threading.get_ident():
            LOCK.patches.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with self._contexts:
                self._undo()
        finally:
            for listed in (_open, LOCK.patches):
                if self in listed:
                    listed.remove(self)

    # Another thread may fork at any moment, so a change is listed while it may be in force.

    def _undo(self) -> None:
        while self._changes:
            change = self._changes[-1]
            if later := self._covering(change):
                later.old = change.old
            else:
                _assign(change.owner, change.name, change.old)
            self._changes.pop()

    def _covering(self, change: _Change) -> _Change | None:
        """A change that replaced this one, as when another thread entered `ks.emulate` later."""
        if _current(change.owner, change.name) is change.new:
            return None
        others = (c for patches in [*_open] if patches is not self for c in [*patches._changes])
        same = (c for c in others if c.owner is change.owner and c.name == change.name)
        return next((later for later in same if later.old is change.new), None)

    def set(self, owner: object, name: str, value: object) -> None:
        """Replace an attribute, or an item if the owner is a dict."""
        self._changes.append(_Change(owner, name, _current(owner, name), value))
        try:
            _assign(owner, name, value)
        except Exception:
            self._changes.pop()
            raise

    def enter[T](self, context: contextlib.AbstractContextManager[T]) -> T:
        """Enter a context that changes the whole process, and leave it when the patches end."""
        return self._contexts.enter_context(context)

    def on_exit(self, undo: Callable[[], object]) -> None:
        """Call `undo` when the patches end, after the attributes have been restored."""
        self._contexts.callback(undo)

    def count(self) -> int:
        """How many changes are in force."""
        return len(self._changes)

    def replaced(self, start: int = 0) -> list[tuple[Any, str, Any]]:
        """The owner, name and earlier value of each change in force, from number `start` on."""
        return [(change.owner, change.name, change.old) for change in self._changes[start:]]

    def set_confined(self, owner: object, name: str, value: object) -> None:
        """Replace a function or static method with one that is `confined`."""
        original = getattr(owner, name)
        self.set(owner, name, self.confined(value, lambda: original))

    def confined(self, ours: object, theirs: Callable[[], object]) -> Any:
        """A replacement that other threads do not notice.

        The result acts as `ours` on the thread given to the constructor, and as `theirs()` on any
        other. If no thread was given, the result is `ours` itself.
        """
        if self._thread is None:
            return ours
        return Chosen(lambda: ours if threading.get_ident() == self._thread else theirs())

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Restore the original values within the block, and apply the patches again after it."""
        changes, lifted = self._changes, []
        for change in reversed(changes):
            if not self._covering(change):
                lifted.append((change, _current(change.owner, change.name)))
                _assign(change.owner, change.name, change.old)
        self._changes = []
        try:
            yield
        finally:
            self._changes += changes
            for change, value in reversed(lifted):
                change.old = _current(change.owner, change.name)
                _assign(change.owner, change.name, value)


class Chosen:
    """A proxy that forwards calls, attributes and `isinstance` to whatever `choose()` returns."""

    def __init__(self, choose: Callable[[], Any]) -> None:
        self._choose = choose

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._choose()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choose(), name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._choose())


def _current(owner: Any, name: str) -> object:
    """An object's own attribute or item. `MISSING` stands for an absent one."""
    return (owner if isinstance(owner, MutableMapping) else vars(owner)).get(name, MISSING)


def _assign(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, MutableMapping):
        if value is MISSING:
            owner.pop(name, None)
        else:
            owner[name] = value
    elif value is not MISSING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _undo_in_child() -> None:
    """Free a forked child of the capture that its parent was making."""
    with contextlib.ExitStack() as undoing:
        for patches in LOCK.patches:
            undoing.push(patches)
        LOCK.reset()


_open: list[Patches] = []  # on all threads
# Capture and Triton's interpreter both patch process-wide state, so only one may run at a time.
LOCK = _PatchLock()
os.register_at_fork(after_in_child=_undo_in_child)
