"""Takes what a run has left in `functools.lru_cache` functions out again."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import Site
from ...support.patching import MISSING
from . import values
from .places import Holder, Read, Write
from .snapshot import Snapshot


class LruCaches:
    """The lru_caches of one snapshot. `holds_traced` tells the values that must not stay."""

    def __init__(self, snapshot: Snapshot, holds_traced: Callable[[object], bool]) -> None:
        self._snapshot, self._holds_traced = snapshot, holds_traced
        self.writes: list[Write] = []  # the traced values that `forget_traced` has taken out
        self.grown: list[Any] = []  # the caches that have gained other entries

    def _gains(self) -> Iterator[tuple[Any, list[Any], bool]]:
        """Each cache, its new results, and whether anything in it is traced."""
        for cached, older in [*self._snapshot.caches]:
            entries, results = values.cache_entries(cached)
            new = [result for result in results if id(result) not in older]
            yield cached, new, self._holds_traced((*entries, *new))

    def forget_traced(self) -> None:
        self.grown = []
        for cached, new, is_traced in self._gains():
            if is_traced:
                _forget(cached, new)
                self.writes.append(_as_write(self._snapshot.objects[id(cached)], new))
            elif new:
                self.grown.append(cached)

    def forget_setups(self, undone: list[Write]) -> None:
        """Have cached functions run again whose writes were undone, or these would be lost."""
        for cached in self.grown:
            code = getattr(cached.__wrapped__, "__code__", None)
            sites = {Site(code.co_filename, n) for *_, n in code.co_lines() if n} if code else set()
            if any(write.site in sites for write in undone):
                cached.cache_clear()


def _forget(cached: Any, results: list[Any]) -> None:
    """Take these results out of an lru_cache. A bounded one can only be emptied."""
    entries, gone = values.cache_entries(cached)[0], {*map(id, results)}
    kept = [item for item in entries.items() if id(item[1]) not in gone]
    cached.cache_clear()
    if cached.cache_info().maxsize is None:
        entries.update(item for item in kept if not any(map(values.is_traced, values.parts(item))))


def _as_write(read: Read, results: list[Any]) -> Write:
    code = getattr(read.value.__wrapped__, "__code__", None)
    named = dataclasses.replace(read, label=f"the cache of {read.label}")
    place = Holder(named, id(read.value), lambda: None, lambda _: None)
    return Write(
        place, None, MISSING, results, code and Site(code.co_filename, code.co_firstlineno)
    )
