"""Looks after the user's dicts that cache what a kernel language has compiled."""

from collections.abc import Callable, Collection, Container, Iterable

from ..._native import Fetch
from ...frontends.plugins import Test
from ...support.patching import MISSING
from . import values
from .places import Write
from .snapshot import Snapshot

# Dicts with more entries are taken for data rather than caches, and not searched for stale ones.
_MAX_CACHE_ENTRIES = 1024


class KernelCaches:
    """Knows the front ends' objects in one snapshot. See `Watch.mind_caches`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._traced: list[Test] = []
        self._stale: dict[Test, Callable[[object, object], bool]] = {}  # each with its `differ`
        self.outdated: Write | None = None  # a hidden kernel that now compiles to other code
        self._searched = 0  # how many of the snapshot's tables

    def teach(
        self,
        is_traced: Test,
        is_stale: Test,
        differ: Callable[[object, object], bool] = lambda *_: False,
    ) -> None:
        """Add a front end's tests for its own objects."""
        self._traced.append(is_traced)
        self._stale[is_stale] = differ
        self._searched = 0
        self.hide_stale()

    def holds_traced(self, value: object) -> bool:
        """Whether the value holds a fake tensor, a symbolic size or a language's like of them."""
        return _has(value, [values.is_traced, *self._traced], self._snapshot.objects)

    def only_caches(self, write: Write) -> bool:
        """Whether a write only caches a kernel that a language has compiled."""
        if any(write.new is value for value in _hidden(write).values()):  # the language had it too
            return True
        return _has((write.key, write.new), [*self._traced, *self._stale], self._snapshot.objects)

    def hide_stale(self) -> None:
        """Take the entries that a front end calls stale out of the user's dicts, until `restore`.

        A cache miss may call PyTorch, and a rerun must make the same calls as its trace. Hiding the
        entries makes both of them miss.
        """
        tables = [*self._snapshot.tables.values()][self._searched :] if self._stale else []
        self._searched += len(tables)
        for table in tables:
            # A cache is a global or an attribute.
            is_cache = table.is_data and table.read.fetch is Fetch.Item and not table.read.library
            if is_cache and len(table.before) <= _MAX_CACHE_ENTRIES:
                for key, value in table.before.items():
                    if key not in table.hidden and _has(value, self._stale):
                        table.hidden[key] = value
                        table.put(key, MISSING)

    def forget(self, writes: Iterable[Write]) -> None:
        """Take out the kernels that these writes have cached, so that a call misses again."""
        for write in [*filter(self.only_caches, writes)]:
            write.place.put(write.key, MISSING if _was_hidden(write) else write.old)

    def restore(self, writes: Iterable[Write]) -> None:
        """Put the hidden entries back, given the run's writes."""
        # A symbolic key may equal a hidden one, so its entry must go before that one comes back.
        for write in [*filter(self.only_caches, writes)] if self._stale else ():
            if _has(write.key, [values.is_traced]):
                write.place.put(write.key, MISSING)
            elif _was_hidden(write) and self._differs(_hidden(write)[write.key], write.new):
                self.outdated = write
        for table in self._snapshot.tables.values():
            for key, value in table.hidden.items():
                table.put(key, value)

    def _differs(self, old: object, new: object) -> bool:
        for is_stale, differ in self._stale.items():
            sides = (filter(is_stale, values.parts(side, frameworks=False)) for side in (old, new))
            if any(map(differ, *sides)):
                return True
        return False


def _was_hidden(write: Write) -> bool:
    return not _has(write.key, [values.is_traced]) and write.key in _hidden(write)


def _hidden(write: Write) -> dict[object, object]:
    return getattr(write.place, "hidden", {})


def _has(value: object, tests: Collection[Test], older: Container[int] = ()) -> bool:
    return bool(tests) and any(
        test(part) for part in values.parts(value, older, frameworks=False) for test in tests
    )
