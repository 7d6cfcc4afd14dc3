"""Finds what a run changed in its snapshot, tells whose change it was, and undoes the run's own."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from ... import _native
from ..._native import Fetch
from ...errors import Site, is_user_file
from ...frontends.plugins import Test
from ...support import interrupts
from ...support.patching import MISSING, Patches
from . import kinds, values
from .code import facts_of
from .places import Holder, Read, Write, token
from .snapshot import Snapshot

# Dicts with more entries are taken for data rather than caches, and not searched for stale ones.
_MAX_CACHE_ENTRIES = 1024
_KEPT_BY_PYTHON = {"__warningregistry__", "__annotations__", "__slotnames__"}


class Changes:
    """The changes to one snapshot. `patches` are the tracer's own, which do not count."""

    def __init__(self, patches: Patches, unguardable: Callable[[str], None]) -> None:
        self._patches, self._log = patches, _native.WriteLog()
        # How many patches were in force, and the values that they replace in each dict.
        self._patched: tuple[int, dict[int, dict[str, Any]]] = (0, {})
        self._dirty: dict[int, None] = {}  # the ids of the dicts that have been written
        self._kept: set[Hashable] = set()  # slots that were written by an import, or the like
        self._traced: list[Test] = []  # see `Watch.mind_caches`
        self._stale: list[Test] = []
        self._searched = 0
        self.cached: list[Write] = []  # traced values that lru_caches held until `undo`
        self.reordered: tuple[str, Site | None] | None = None  # a dict whose keys were moved
        self._direct: set[Hashable] = set()  # slots that the user's code assigned to by itself
        self._grown: list[Any] = []  # the lru_caches that have gained entries
        self.codes: list[types.CodeType] = []  # the user's code that has run
        self.snapshot = Snapshot(kinds, self._copy, unguardable)
        patches.enter(interrupts.handlers_within(self._keeping))

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        """What the block changes stays, as a flag that a signal handler sets must."""
        earlier = self.slots()
        try:
            yield
        finally:
            self.keep(self.slots() - earlier)

    def _copy(self, table: dict[Any, Any]) -> dict[Any, Any]:
        """The contents of a dict that the snapshot has found. Writes to it are logged from now."""
        self._log.add(table)
        return dict(self._items(table))

    def _items(self, table: dict[Any, Any]) -> list[tuple[Any, Any]]:
        """A dict's items as they would be without our patches."""
        patched = self._patches.replaced()
        if len(patched) != self._patched[0]:
            self._patched = len(patched), {}
            for owner, name, old in reversed(patched):
                address = id(owner if isinstance(owner, dict) else values.own_dict(owner))
                self._patched[1].setdefault(address, {})[name] = old
        items, originals = [*dict.items(table)], self._patched[1].get(id(table))
        if not originals:
            return items
        seen = ((key, originals.get(key, value)) for key, value in items)
        return [item for item in seen if item[1] is not MISSING]

    def teach(self, is_traced: Test, is_stale: Test) -> None:
        """Add a front end's tests for its own objects. See `Watch.mind_caches`."""
        self._traced.append(is_traced)
        self._stale.append(is_stale)
        self._searched = 0
        self.hide_stale()

    def hide_stale(self) -> None:
        """Take the entries that a front end calls stale out of the user's dicts, until `undo`.

        A cache miss may call PyTorch, and a rerun must make the same calls as its trace. Hiding the
        entries makes both of them miss.
        """
        tables = [*self.snapshot.tables.values()][self._searched :] if self._stale else []
        self._searched += len(tables)
        for table in tables:
            # A cache is a global or an attribute.
            is_cache = table.is_data and table.read.fetch is Fetch.Item and not table.read.library
            if is_cache and len(table.before) <= _MAX_CACHE_ENTRIES:
                for key, value in table.before.items():
                    if key not in table.hidden and self._has(value, self._stale, ()):
                        table.hidden[key] = value
                        table.put(key, MISSING)

    def _has(self, value: object, tests: list[Test], older: Any) -> bool:
        return bool(tests) and any(
            test(x) for x in values.parts(value, older, frameworks=False) for test in tests
        )

    def holds_traced(self, write: Write) -> bool:
        """Whether a write leaves a fake tensor, a symbolic size or the like behind."""
        tests = [values.is_traced, *self._traced]
        return self._has((write.key, write.new), tests, self.snapshot.objects)

    def _is_front_ends(self, write: Write) -> bool:
        """Whether a write only caches a kernel that a language has compiled."""
        tests, hidden = [*self._traced, *self._stale], getattr(write.place, "hidden", {})
        if any(write.new is value for value in hidden.values()):  # the language's cache had it
            return True
        return self._has((write.key, write.new), tests, self.snapshot.objects)

    def _read_log(self) -> None:
        for address, key, value, stack in self._log.take():
            table, which = self.snapshot.tables.get(address), token(key)
            if table is None:
                continue
            self._dirty[address] = None
            if stack is None:
                table.own.pop(which, None)
                table.foreign[which] = MISSING if value is NotImplemented else value
            else:
                lines = (
                    Site(c.co_filename, line) for c, line in stack if _is_source(c.co_filename)
                )
                table.own[which] = next(lines, None)
                if stack and _is_source(stack[0][0].co_filename):
                    self._direct.add((address, which))

    def _all(self) -> Iterator[Write]:
        self._read_log()
        for table in map(self.snapshot.tables.__getitem__, [*self._dirty]):
            for write in table.writes(self._items(table.table)):
                if not (table.hidden and write.new is MISSING and write.key in table.hidden):
                    yield write
        for variable in self.snapshot.variables.values():
            if not variable.is_same(variable.before, new := variable.get()):
                site = variable.touched_at or self._store_of(variable)
                write = Write(variable, None, variable.before, new, site)
                # Nothing says which thread changed a list or a cell. If the traced code has no
                # line that could have done it, it was another.
                if site or not self.snapshot.has_threads or self.holds_traced(write):
                    yield write

    def _store_of(self, variable: Holder) -> Site | None:
        """A line that assigns to the variable or into it, going by its name."""
        name = variable.read.label.rpartition(".")[2].partition("[")[0]
        for code in self.codes:
            if line := facts_of(code).stores.get(name):
                return Site(code.co_filename, line)
        return None

    def writes(self) -> list[Write]:
        """The traced code's changes to the user's state so far."""
        return [*filter(self._is_users, self._all())]

    def _is_users(self, write: Write) -> bool:
        is_librarys = write.place.read.library and write.slot not in self._direct
        if is_librarys or write.slot in self._kept:
            return False
        is_pythons = type(write.key) is str and write.key in _KEPT_BY_PYTHON
        return not (is_pythons or self._is_front_ends(write))

    def slots(self) -> set[Hashable]:
        return {write.slot for write in self._all()}

    def blame(self, slot: Hashable) -> None:
        """The user's code is about to change this slot, although it belongs to a library."""
        self._direct.add(slot)

    def keep(self, slots: set[Hashable]) -> None:
        """These changes were not the traced code's, and must stay."""
        self._kept |= slots

    def forget_compiled(self) -> None:
        """Take out what front ends have cached in the user's dicts, so that a call misses again."""
        for write in [*self._all()]:
            if self._is_front_ends(write):
                write.place.put(
                    write.key,
                    MISSING if write.key in getattr(write.place, "hidden", ()) else write.old,
                )

    def undo(self) -> list[Write]:
        """Undo the changes to the user's state, and return them. Nothing traced stays anywhere."""
        # A symbolic key may equal a hidden one, so its entry must go before that one comes back.
        for write in [*self._all()] if self._stale else ():
            if self._has(write.key, [values.is_traced], ()) and self._is_front_ends(write):
                write.place.put(write.key, MISSING)
        for table in self.snapshot.tables.values():
            for key, value in table.hidden.items():
                table.put(key, value)
        changes = [*self._all()]
        self._log.close()
        ours = [*filter(self._is_users, changes)]
        undone = [w for w in changes if w in ours or self.holds_traced(w)]
        for write in undone:
            write.place.put(write.key, write.old)
        for address in self._dirty:
            table = self.snapshot.tables[address]
            if (
                not table.read.library
                and table.restore_order()
                and table.whole
                and not table.hidden
            ):
                self.reordered = table.read.label, next(reversed(table.own.values()), None)
        for cached, older in self.snapshot.caches:
            entries, results = values.cache_entries(cached)
            new = [result for result in results if id(result) not in older]
            if self._has(
                (*entries, *new), [values.is_traced, *self._traced], self.snapshot.objects
            ):
                _forget(cached, new)
                self.cached.append(_cache_write(self.snapshot.objects[id(cached)], new))
            elif new:
                self._grown.append(cached)
        return ours

    def forget_setups(self, undone: list[Write]) -> None:
        """Have cached functions run again whose writes were undone, or these would be lost."""
        for cached in self._grown:
            code = getattr(cached.__wrapped__, "__code__", None)
            sites = {Site(code.co_filename, n) for *_, n in code.co_lines() if n} if code else set()
            if any(write.site in sites for write in undone):
                cached.cache_clear()

    def unsteadiness(self) -> str | None:
        """Why the snapshot may not be what the code read, if there is a reason."""
        for table in map(self.snapshot.tables.__getitem__, self._dirty):
            for which, value in table.foreign.items():
                read = table.followed.get(which)
                if read and not values.same(read.value, value):
                    return f"another thread has changed {read.label}"
        return f"the cache of {self._grown[-1].__name__} has grown" if self._grown else None


def _forget(cached: Any, results: list[Any]) -> None:
    """Take these results out of an lru_cache. A bounded one can only be emptied."""
    entries, gone = values.cache_entries(cached)[0], {*map(id, results)}
    kept = [item for item in entries.items() if id(item[1]) not in gone]
    cached.cache_clear()
    if cached.cache_info().maxsize is None:
        entries.update(item for item in kept if not any(map(values.is_traced, values.parts(item))))


def _cache_write(read: Read, results: list[Any]) -> Write:
    code = getattr(read.value.__wrapped__, "__code__", None)
    named = dataclasses.replace(read, label=f"the cache of {read.label}")
    place = Holder(named, id(read.value), lambda: None, lambda _: None)
    return Write(
        place, None, MISSING, results, code and Site(code.co_filename, code.co_firstlineno)
    )


def _is_source(file: str) -> bool:
    return file != "<string>" and is_user_file(file)


def is_module_state(write: Write) -> bool:
    """Whether the write is to an attribute of an nn.Module, or to something that one holds."""
    read: Any = write.place.read
    while read and not issubclass(type(read.value), torch.nn.Module | type | types.FunctionType):
        read = read.parent
    return bool(read) and issubclass(type(read.value), torch.nn.Module)
