"""Temporary changes to other libraries' attributes."""

import contextlib
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Self

MISSING = object()

# Capture and Triton's interpreter both patch process-wide state, so only one may run at a time.
LOCK = threading.RLock()


class Patches:
    """A context manager that replaces attributes or dict items, and restores them on exit.

    `thread` is the id of the thread that `confined` values are meant for.
    """

    def __init__(self, thread: int | None = None) -> None:
        self._thread = thread
        self._changes: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._changes:
            _swap(*self._changes.pop())

    def set(self, owner: object, name: str, value: object) -> None:
        """Replace an attribute, or an item if the owner is a dict."""
        self._changes.append((owner, name, _swap(owner, name, value)))

    def replaced(self, start: int = 0) -> list[tuple[Any, str, Any]]:
        """The owner, name and earlier value of each change in force, from number `start` on."""
        return self._changes[start:]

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
        return _Chosen(lambda: ours if threading.get_ident() == self._thread else theirs())

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Restore the original values within the block, and apply the patches again after it."""
        changes, self._changes = self._changes, []
        ours = [(owner, name, _swap(owner, name, old)) for owner, name, old in reversed(changes)]
        try:
            yield
        finally:
            for owner, name, value in reversed(ours):
                self.set(owner, name, value)


class _Chosen:
    """A proxy that forwards calls, attributes and `isinstance` to whatever `choose()` returns."""

    def __init__(self, choose: Callable[[], Any]) -> None:
        self._choose = choose

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._choose()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choose(), name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._choose())


def _swap(owner: Any, name: str, value: object) -> object:
    """Set an attribute or item and return its old value. `MISSING` stands for an absent one."""
    if isinstance(owner, MutableMapping):
        old = owner.pop(name, MISSING) if value is MISSING else owner.get(name, MISSING)
        if value is not MISSING:
            owner[name] = value
        return old
    old = vars(owner).get(name, MISSING)
    if value is not MISSING:
        setattr(owner, name, value)
    elif old is not MISSING:
        delattr(owner, name)
    return old
