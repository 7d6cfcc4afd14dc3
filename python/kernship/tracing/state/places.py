"""The places where Python state lives. Each remembers its contents, to find and undo writes."""

import collections
import contextlib
import operator
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._native import Check, Fetch
from ...errors import Site, user_site
from ...support.patching import MISSING
from .internals import ENVIRONMENT
from .values import has_other_threads, is_constant, is_traced, parts, same


@dataclass(slots=True, eq=False)
class Read:
    """A value that the traced code may have read, and the way to it.

    It becomes a step of a guard; see `_native.Guard`.
    """

    parent: "Read | None"
    fetch: Fetch
    key: Any
    value: Any
    label: str  # how the user would write it, such as self.layers[0].scale
    check: Check = Check.Present
    expected: Any = None
    polled: bool = False
    distinct: bool = False
    library: bool = False  # it belongs to a library, which may change it as it likes
    argument: bool = False  # it is reached from the call's arguments
    holders: list["tuple[StatePlace, Any]"] = field(default_factory=list)  # each with a key


def token(key: object) -> Hashable:
    """Stands for a dict's key without running its `__hash__`."""
    return key if is_constant(key) else (token, id(key))


@dataclass(frozen=True, eq=False)
class Write:
    """A change that the traced code made. `MISSING` stands for no value."""

    place: "StatePlace"
    key: Any
    old: Any
    new: Any
    site: Site | None

    @property
    def slot(self) -> Hashable:
        """Equal for writes to the same spot, also in different traces."""
        return self.place.identity, token(self.key)

    @property
    def label(self) -> str:
        return self.place.label_of(self.key)


class Holder:
    """A closure's cell, an object's slot or a context variable."""

    def __init__(
        self, read: Read, identity: Hashable, get: Callable[[], Any], put: Callable[[Any], object]
    ) -> None:
        self.read, self.identity, self.get, self._put = read, identity, get, put
        self.before = get()
        self.touched_at: Site | None = None  # where the traced code last called to change it

    def label_of(self, _: object) -> str:
        return self.read.label

    def put(self, _: object, value: Any) -> None:
        self._put(value)

    def holds(self, _: object, value: Any) -> bool:
        return self.is_same(self.get(), value)

    def is_same(self, a: Any, b: Any) -> bool:
        return same(a, b)

    @contextlib.contextmanager
    def standing_in(self, value: Any) -> Iterator[None]:
        """Hold another value within the block, which does not count as a write."""
        real, self.before = self.before, value
        self._put(value)
        try:
            yield
        finally:
            if self.before is value:
                self.before = real
            if self.get() is value:
                self._put(real)

    def rebase(self) -> None:
        """The present value is the work of other threads, and is what an undo must go back to."""
        self.before = self.get()


class Contents(Holder):
    """A list, set, deque or array, whose value is a tuple of all its items."""

    # The positions of the items that the traced code has appended. None if it did anything else.
    _appended: tuple[int, ...] | None = ()

    def touch(self, function: str) -> None:
        """The traced code is about to call a function that changes the contents."""
        self.touched_at, owner = user_site(), self.read.value
        appends = function == "append" and type(owner) is list and self._appended is not None
        self._appended = (*(self._appended or ()), len(owner)) if appends else None

    def put(self, key: object, value: Any) -> None:
        owner, appended, self._appended = self.read.value, self._appended, None
        is_undo = value is self.before and appended and appended[-1] < len(owner)
        if is_undo and has_other_threads() and self.is_same(owner[: len(value)], value):
            for position in reversed(appended or ()):  # keep what other threads have appended
                del owner[position]
        else:
            super().put(key, value)

    def rebase(self) -> None:
        super().rebase()
        self._appended = None if self._appended else self._appended  # the positions may have moved

    def is_same(self, a: Any, b: Any) -> bool:
        return len(a) == len(b) and all(map(same, a, b))


class Table:
    """A dict: a module's globals, an object's attributes, or one that the code uses as such."""

    def __init__(self, read: Read, before: dict[Any, Any], prefix: str | None) -> None:
        self.read, self.table, self.before = read, read.value, before
        self.identity = id(self.table)
        self._prefix = prefix  # of its keys in a label; None if they go in brackets
        self.is_data = prefix is None
        self.followed: dict[Hashable, Read] = {}
        self.names: set[str] | None = None  # the code may read these keys
        self.whole = False  # or all of them
        self.own: dict[Hashable, Site | None] = {}  # the keys that the traced code wrote last
        self.foreign: dict[Hashable, Any] = {}  # what other threads wrote last
        self._latest: dict[Hashable, tuple[Any, Any]] = {}  # each key in `own`, and its value
        # The traced code's writes that no longer show, since other threads wrote there too.
        self.overwritten: dict[Hashable, Write] = {}
        self.hidden: dict[Any, Any] = {}  # entries that are taken out during the trace
        self._kind: Any = (
            collections.OrderedDict if isinstance(self.table, collections.OrderedDict) else dict
        )
        # An OrderedDict keeps its order apart from its dict's.
        self._order = before if self._kind is dict else [*self._kind.keys(self.table)]

    def label_of(self, key: object) -> str:
        if self._prefix is not None:
            return f"{self._prefix}{key}"
        return f"{self.read.label}[{repr(key) if is_constant(key) else '...'}]"

    def writes(self, now: list[tuple[Any, Any]]) -> Iterator[Write]:
        """The traced code's changes, given the table's items."""
        # Most items are untouched, and a table such as sys.modules has thousands.
        get = self.before.get
        kept = {k for k, v in now if type(k) is str and get(k, MISSING) is v} - self.foreign.keys()
        before, after = (
            {token(k): (k, v) for k, v in items if type(k) is not str or k not in kept}
            for items in (self.before.items(), now)
        )
        for which, (key, _) in (before | after).items():
            old, new = (side.get(which, (key, MISSING))[1] for side in (before, after))
            old = self.foreign.get(which, old)
            # The log misses a key that was written under an equal one, such as a symbolic size.
            if not same(old, new) and (
                which in self.own or not self.foreign or any(map(is_traced, parts(new)))
            ):
                site = self.own.get(which) or next(reversed(self.own.values()), None)
                yield Write(self, key, old, new, site)

    def holds(self, key: Any, value: Any) -> bool:
        return same(dict.get(self.table, key, MISSING), value)

    def note(self, key: Any, value: Any, site: Site | None) -> None:
        """The traced code has written to this key."""
        which = token(key)
        self.own[which], self._latest[which] = site, (key, value)
        if which in self.overwritten and not same(self.foreign[which], value):
            del self.overwritten[which]

    def note_foreign(self, key: Any, value: Any) -> None:
        """Another thread has written to this key. None with no value stands for all keys."""
        is_cleared = key is None and value is MISSING
        for which in {token(key), *(self.own if is_cleared else ())}:
            if which in self.own:
                (written, new), site = self._latest[which], self.own.pop(which)
                olds = (old for other, old in self.before.items() if token(other) == which)
                old = self.foreign.get(which, next(olds, MISSING))
                if not (same(old, new) or which in map(token, self.hidden)):
                    self.overwritten[which] = Write(self, written, old, new, site)
            self.foreign[which] = value

    def put(self, key: Any, value: Any) -> None:
        if self.table is ENVIRONMENT:
            os.environb.pop(key, None) if value is MISSING else os.environb.update({key: value})
        elif self.read.fetch is Fetch.ClassDict and self.read.parent:
            # Python caches the attributes of classes, and would not notice a change to the dict.
            if value is not MISSING:
                type.__setattr__(self.read.parent.value, key, value)
            elif key in self.table:
                type.__delattr__(self.read.parent.value, key)
        elif value is not MISSING:
            self._kind.__setitem__(self.table, key, value)
        elif any(map(is_traced, parts(key))):
            # While a compiler runs, a symbolic size cannot be hashed, so all such keys go at once.
            items = self._kind.items(self.table)
            self._refill([item for item in items if not any(map(is_traced, parts(item[0])))])
        else:
            self._kind.pop(self.table, key, None)

    def _in_old_order(self, items: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        rank = {token(key): position for position, key in enumerate(self._order)}
        return sorted(items, key=lambda item: rank.get(token(item[0]), len(rank)))

    def is_reordered(self) -> bool:
        """Whether the traced code has moved keys. That cannot be told if other threads wrote."""
        items = [] if self.foreign else [*self._kind.items(self.table)]
        return any(map(operator.is_not, items, self._in_old_order(items)))

    def restore_order(self) -> None:
        if self.is_reordered():
            self._refill(self._in_old_order([*self._kind.items(self.table)]))

    def _refill(self, items: list[tuple[Any, Any]]) -> None:
        self._kind.clear(self.table)
        for key, value in items:
            self._kind.__setitem__(self.table, key, value)


type StatePlace = Table | Holder
