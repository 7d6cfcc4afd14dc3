"""Takes what a run has left in `functools.lru_cache` functions out again."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import Site, lines_of
from ...support.patching import MISSING
from .lru_entries import Entries, entries_of, set_entries, without
from .places import Holder, Read, Write
from .snapshot import Snapshot
from .values import parts


class LruCaches:
    """The lru_caches of one snapshot. `holds_traced` tells the values that must not stay."""

    def __init__(self, snapshot: Snapshot, holds_traced: Callable[[object], bool]) -> None:
        self._snapshot, self._holds_traced = snapshot, holds_traced
        self.writes: list[Write] = []  # the traced values that `forget_traced` has taken out
        self.grown: list[Any] = []  # the caches that have gained other entries

    def _gains(self) -> Iterator[tuple[Any, Entries, Entries]]:
        """Each cache that has new entries, with its old ones and those."""
        for cached, older in [*self._snapshot.caches]:
            if new := without(entries_of(cached), older):
                yield cached, older, new

    def hold_traced(self) -> bool:
        return any(self._holds_traced(new) for *_, new in self._gains())

    def new_parts(self) -> Iterator[object]:
        """All that the results of the new entries hold."""
        for _, _, new in self._gains():
            yield from parts([result for _, result in new])

    def forget_traced(self) -> None:
        """Take out the traced entries, and bring back the old ones that they pushed out."""
        self.grown = []
        for cached, older, new in self._gains():
            if traced := [*filter(self._holds_traced, new)]:
                set_entries(cached, [*older, *without(new, traced)])
                results = [result for _, result in traced]
                self.writes.append(_as_write(self._snapshot.objects[id(cached)], results))
            else:
                self.grown.append(cached)

    def forget_made_at(self, lines: set[Site | None]) -> None:
        """Have the cached functions with one of these lines run again.

        That is for lines whose writes were undone, and for those that got an estimate of the GPU.
        """
        for cached, older, _ in self._gains():
            code = getattr(cached.__wrapped__, "__code__", None)
            if code and not lines.isdisjoint(lines_of([code])):
                set_entries(cached, older)


def _as_write(read: Read, results: list[Any]) -> Write:
    code = getattr(read.value.__wrapped__, "__code__", None)
    named = dataclasses.replace(read, label=f"the cache of {read.label}")
    place = Holder(named, id(read.value), lambda: None, lambda _: None)
    return Write(
        place, None, MISSING, results, code and Site(code.co_filename, code.co_firstlineno)
    )
