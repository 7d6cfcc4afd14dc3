"""Notes what a run gets from `functools.lru_cache` functions, and takes out what it has left."""

import collections
import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...errors import Site, lines_of
from ...support import trees
from ...support.patching import MISSING
from .lru_entries import (
    CallArguments,
    Entries,
    calls_of,
    entries_of,
    same_key,
    set_entries,
    table_of,
    without,
)
from .lru_uses import CacheUse, Varying, is_arithmetic
from .places import Holder, Read, Write
from .snapshot import Snapshot
from .values import is_constant, parts


class LruCaches:
    """The lru_caches of one snapshot. `holds_traced` tells the values that must not stay."""

    def __init__(self, snapshot: Snapshot, holds_traced: Callable[[object], bool]) -> None:
        self._snapshot, self._holds_traced = snapshot, holds_traced
        self.writes: list[Write] = []  # the traced values that `forget_traced` has taken out
        self.grown: list[Any] = []  # the caches that have gained other entries
        self.uses: list[CacheUse] = []  # the calls that a jitted call has to repeat, in order
        self._hits: dict[Any, int] = {}  # so far, of each cache in which the order matters
        self._sorted = 0  # how many of the snapshot's caches have been considered for `_hits`
        self._made = collections.Counter[Any]()  # how many misses of each cache have returned
        self._bypasses = collections.defaultdict[Any, set[str]](set)  # their symbolic arguments
        self.objection: str | None = None  # why a jitted call could not repeat the run's calls

    def has(self, cached: Any) -> bool:
        """Whether this is one of the user's caches, and not a library's."""
        return id(cached) in self._snapshot.cache_counts

    def note_hits(self) -> None:
        """Add the latest hits to `uses`, since they decide which entry a full cache drops.

        No event tells of a hit, so this must be called often.
        """
        for cached, _ in self._snapshot.caches[self._sorted :]:
            self._sorted += 1
            counts = self._snapshot.cache_counts[id(cached)]
            if (counts.maxsize or 0) > 1 and _may_lose_state(cached.__wrapped__):
                self._hits[cached] = counts.hits
        for cached, earlier in self._hits.items():
            self._hits[cached] = hits = cached.cache_info().hits
            for arguments, result in calls_of(cached)[earlier - hits :] if hits > earlier else ():
                self.add_use(CacheUse(cached, arguments, [result]))

    def on_return(self, code: types.CodeType, result: object) -> None:
        """If a function returns a cache's new result, add it to the snapshot. It is state now."""
        for cached, _ in self._snapshot.caches:
            body = getattr(cached.__wrapped__, "__code__", None)
            if (body and body is not code) or self._made[cached] >= self._counts(cached)[1]:
                continue
            # A class has no such body, so its result is seen when the cache's caller returns it.
            if body or any(result is other for _, other in entries_of(cached)):
                self._made[cached] += 1
                if not self._holds_traced(result):
                    self._snapshot.root(result, f"{self._snapshot.objects[id(cached)].label}(...)")
                    self._snapshot.finish()
                return

    def _counts(self, cached: Any) -> tuple[int, int]:
        """The run's hits and misses."""
        now, before = cached.cache_info(), self._snapshot.cache_counts[id(cached)]
        return now.hits - before.hits, now.misses - before.misses

    def note_bypass(self, use: CacheUse) -> None:
        """The run has called the function without its cache."""
        self._bypasses[use.cached].add(_spelling(use.arguments))

    def check_repeatable(self) -> None:
        """Under `ks.jit`, set `objection` if need be, and then put the cache back as it was.

        A capture makes a call's requests several times, and not all of them to the cache. That is
        harmless unless one request can push out the entry that another one gets.
        """
        for cached, older in self._snapshot.caches:
            function, limit = cached.__wrapped__, cached.cache_info().maxsize
            (hits, misses), bypasses = self._counts(cached), len(self._bypasses[cached])
            if limit == 0 or not (misses or bypasses) or is_arithmetic(function):
                continue
            label, new = self._snapshot.objects[id(cached)].label, misses + bypasses
            if limit and hits + new > 1 and len(older) + new > limit and _may_lose_state(function):
                self.objection = f"this calls {label} more than once, and its cache is too full"
                if (hits or misses) and type(function) is types.FunctionType:
                    set_entries(cached, older)
            elif misses > len(without(entries_of(cached), older)):
                self.objection = f"{label} raises here, which it would not once its cache is filled"

    def add_use(self, use: CacheUse) -> None:
        last = next((other for other in reversed(self.uses) if other.cached is use.cached), None)
        if last is None or not same_key(last.arguments, use.arguments):
            self.uses.append(use)

    @contextlib.contextmanager
    def uses_dropped(self) -> Iterator[None]:
        """For the body of a cached function, which makes its calls only if its own cache misses."""
        count = len(self.uses)
        try:
            yield
        finally:
            del self.uses[count:]

    def drop_unused(self) -> None:
        """Take the caches that the run did not ask out of the snapshot. They may lose entries."""
        snapshot = self._snapshot
        unused = [c for c, _ in snapshot.caches if c.cache_info() == snapshot.cache_counts[id(c)]]
        tables = {id(table_of(cached)) for cached in unused}
        snapshot.caches[:] = [pair for pair in snapshot.caches if pair[0] not in unused]
        if tables:
            reads = snapshot.reads
            reads[:] = [r for r in reads if not (r.parent and id(r.parent.value) in tables)]

    def _gains(self) -> Iterator[tuple[Any, Entries, Entries]]:
        """Each cache that has new entries, with its old ones and those."""
        for cached, older in [*self._snapshot.caches]:
            if new := without(entries_of(cached), older):
                yield cached, older, new

    def gains(self) -> list[tuple[Any, Entries]]:
        return [(cached, new) for cached, _, new in self._gains()]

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


def forget_written(gains: Iterable[tuple[Any, Entries]], writes: Sequence[Write]) -> None:
    """Take out those of an earlier run's `gains` whose results a later run has written to.

    The earlier run wrote to them too, which could not be undone, as they were not in its snapshot.
    """
    written = {id(write.place.read.value) for write in writes}
    written |= {id(write.place.read.parent.value) for write in writes if write.place.read.parent}
    for cached, new in gains:
        if changed := [e for e in new if not written.isdisjoint(map(id, parts(e[1])))]:
            set_entries(cached, without(entries_of(cached), changed))


def _spelling(arguments: CallArguments) -> str:
    """Equal for arguments that are equal at all sizes. It runs none of the user's code."""
    leaves = trees.leaves(arguments)
    return repr([x if type(x) is Varying or is_constant(x) else id(x) for x in leaves])


def _may_lose_state(function: Any) -> bool:
    """Whether one entry of the function's cache can push out another that may come back changed."""
    is_plain = type(function) is types.FunctionType
    has_one_key = is_plain and not inspect.signature(function, follow_wrapped=False).parameters
    return not (has_one_key or is_arithmetic(function))


def _as_write(read: Read, results: list[Any]) -> Write:
    code = getattr(read.value.__wrapped__, "__code__", None)
    named = dataclasses.replace(read, label=f"the cache of {read.label}")
    place = Holder(named, id(read.value), lambda: None, lambda _: None)
    return Write(
        place, None, MISSING, results, code and Site(code.co_filename, code.co_firstlineno)
    )
