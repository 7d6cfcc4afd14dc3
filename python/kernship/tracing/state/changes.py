"""Finds what a run changed in its snapshot, tells whose change it was, and undoes the run's own."""

import collections
import contextlib
import contextvars
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ... import _native
from ..._native import Fetch
from ...errors import Site, is_user_file
from ...support import interrupts
from ...support.patching import MISSING, Patches
from . import kinds, values
from .code import facts_of
from .kernel_caches import KernelCaches
from .lru_caches import LruCaches
from .places import Holder, Read, Table, Write, token
from .snapshot import Snapshot

_THREADING = {"threading", "queue", "concurrent", "asyncio", "multiprocessing"}
_KEPT_BY_PYTHON = {"__warningregistry__", "__annotations__", "__slotnames__"}


class Changes:
    """The changes to one snapshot. `patches` are the tracer's own, which do not count."""

    def __init__(self, patches: Patches, unguardable: Callable[[str], None]) -> None:
        self._patches, self._log = patches, _native.WriteLog()
        # How many patches were in force, and the values that they replace in each dict.
        self._patched: tuple[int, dict[int, dict[str, Any]]] = (0, {})
        self._dirty: dict[int, None] = {}  # the ids of the dicts that have been written
        self._kept: set[Hashable] = set()  # slots that were written by an import, or the like
        self.reordered: list[Table] = []  # the dicts whose keys the run had moved
        self._direct: set[Hashable] = set()  # slots that the user's code assigned to by itself
        self.codes: list[types.CodeType] = []  # the user's code that has run
        self.aliased: dict[int, Site] = {}  # by the ids of objects; see `note_aliases`
        # The run's writes that no longer show, since other threads wrote to the same places.
        self.covered: list[Write] = []
        self.reading = threading.RLock()  # held while the log is read
        self.snapshot = Snapshot(kinds, self._copy, unguardable)
        self.kernels = KernelCaches(self.snapshot)
        self.lru_caches = LruCaches(self.snapshot, self.kernels.holds_traced)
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
        if type(table) is dict and id(table) not in self._originals():
            return table.copy()
        return dict(self._items(table))

    def _originals(self) -> dict[int, dict[str, Any]]:
        """The values that our patches replace in each dict, by its id."""
        if self._patches.count() != self._patched[0]:
            patched = self._patches.replaced()
            by_dict: dict[int, dict[str, Any]] = {}
            for owner, name, old in reversed(patched):
                address = id(owner if isinstance(owner, dict) else values.own_dict(owner))
                by_dict.setdefault(address, {})[name] = old
            self._patched = len(patched), by_dict
        return self._patched[1]

    def _items(self, table: dict[Any, Any]) -> list[tuple[Any, Any]]:
        """A dict's items as they would be without our patches."""
        originals, items = self._originals().get(id(table)), [*dict.items(table)]
        if not originals:
            return items
        seen = ((key, originals.get(key, value)) for key, value in items)
        return [item for item in seen if item[1] is not MISSING]

    def holds_traced(self, write: Write) -> bool:
        """Whether a write leaves a fake tensor, a symbolic size or the like behind."""
        return self.kernels.holds_traced((write.key, write.new))

    def _read_log(self, after_lift: bool = False) -> None:
        """With `after_lift`, this thread may have put back writes that are older than the run."""
        for address, key, value, stack in self._log.take():
            table = self.snapshot.tables.get(address)
            if table is None:
                continue
            self._dirty[address] = None
            value = MISSING if value is NotImplemented else value
            if stack is None or (after_lift and token(key) in table.foreign):
                table.note_foreign(key, value)
            else:
                lines = (
                    Site(c.co_filename, line) for c, line in stack if _is_source(c.co_filename)
                )
                table.note(key, value, next(lines, None))
                if stack and _is_source(stack[0][0].co_filename):
                    self._direct.add((address, token(key)))

    def _all(self) -> Iterator[Write]:
        with self.reading:
            self._read_log()
            tables = [*map(self.snapshot.tables.__getitem__, self._dirty)]
            contents = [self._items(table.table) for table in tables]
            self._read_log()  # what other threads have written meanwhile is theirs
        for table, items in zip(tables, contents, strict=True):
            for write in table.writes(items):
                if not (table.hidden and write.new is MISSING and write.key in table.hidden):
                    yield write
        for variable in [*self.snapshot.variables.values()]:
            if not variable.is_same(variable.before, new := variable.get()):
                site = variable.touched_at or self._store_of(variable)
                write = Write(variable, None, variable.before, new, site)
                # Nothing says which thread changed a list or a cell. If the traced code has no
                # line that could have done it, it was another.
                if site or not self.snapshot.has_threads or self.holds_traced(write):
                    yield write

    def _store_of(self, variable: Holder) -> Site | None:
        """A line that assigns to the variable or into it, going by its name or by an alias."""
        name = variable.read.label.rpartition(".")[2].partition("[")[0]
        for code in self.codes:
            for line, names in facts_of(code).assigns.items():
                if name in names:
                    return Site(code.co_filename, line)
        read: Read | None = variable.read
        while read and id(read.value) not in self.aliased:
            read = read.parent if read.fetch in (Fetch.Index, Fetch.Item) else None
        return self.aliased[id(read.value)] if read else None

    def note_aliases(self, used: Iterable[object], site: Site) -> None:
        """A line that assigns to something has these values in local variables, or from calls."""
        for value in used:
            for owner in (value, value.base) if type(value) is np.ndarray else (value,):
                if id(owner) in self.snapshot.objects:
                    self.aliased.setdefault(id(owner), site)

    def writes(self) -> list[Write]:
        """The traced code's changes to the user's state so far."""
        return [*filter(self._is_users, self._all())]

    def _is_users(self, write: Write) -> bool:
        is_librarys = write.place.read.library and write.slot not in self._direct
        if is_librarys or write.slot in self._kept:
            return False
        is_pythons = type(write.key) is str and write.key in _KEPT_BY_PYTHON
        return not (is_pythons or self.kernels.only_caches(write))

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
        self.kernels.forget(self._all())

    def _undoable(self) -> list[Write]:
        return [w for w in self._all() if self._is_users(w) or self.holds_traced(w)]

    def _private(self) -> list[Write]:
        """The changes that other threads must not see: all but those to a queue or the like."""
        writes = (write for write in self._undoable() if not _is_between_threads(write))
        return [write for write in writes if not _is_per_thread(write.place.read)]

    def has_written(self) -> bool:
        """Whether there is anything to `lift`. Any thread may ask."""
        return bool(self._private()) or self.lru_caches.hold_traced()

    def lift(self) -> Callable[[], None]:
        """Take the changes out for other threads. The result puts them back, on the run's own."""
        writes = self._private()
        _revert(writes)
        self.lru_caches.forget_traced()

        def put_back() -> None:
            with self.reading:
                self._read_log(after_lift=True)
            for variable in self.snapshot.variables.values():
                if not _is_per_thread(variable.read):
                    variable.rebase()
            for write in writes:
                write.place.put(write.key, write.new)
            with self.reading:
                self._read_log()
                for write in writes:
                    if isinstance(write.place, Table):
                        write.place.note(write.key, write.new, write.site)
                    elif write.place.is_same(write.place.before, write.new):
                        self.covered.append(write)

        return put_back

    def undo(self) -> list[Write]:
        """Undo the changes to the user's state, and return them. Nothing traced stays anywhere."""
        self.reading = threading.RLock()  # in a forked child, the old one may be held for good
        self.kernels.restore(self._all())
        undone = self._undoable()
        self._log.close()
        tables = map(self.snapshot.tables.__getitem__, self._dirty)
        self.covered += (write for table in tables for write in table.overwritten.values())
        self.covered = [*filter(self._is_users, self.covered)]
        ours = [*{w.slot: w for w in (*self.covered, *filter(self._is_users, undone))}.values()]
        movable = [*self._movable_tables()]
        self.reordered = [table for table in movable if not table.hidden and table.is_reordered()]
        _revert(undone)
        for table in movable:
            table.restore_order()
        self.lru_caches.forget_traced()
        return ours

    def _movable_tables(self) -> Iterator[Table]:
        """The user's dicts whose keys the run may have moved. `move_to_end` is not logged."""
        moves = "move_to_end" in self.snapshot.names
        for address, table in self.snapshot.tables.items():
            is_ordered = moves and isinstance(table.table, collections.OrderedDict)
            if not table.read.library and (address in self._dirty or is_ordered):
                yield table

    def unsteadiness(self) -> str | None:
        """Why the snapshot may not be what the code read, if there is a reason."""
        for table in map(self.snapshot.tables.__getitem__, self._dirty):
            for which, value in table.foreign.items():
                read = table.followed.get(which)
                if read and not values.same(read.value, value):
                    return f"another thread has changed {read.label}"
        grown = self.lru_caches.grown
        return f"the cache of {grown[-1].__name__} has grown" if grown else None


def _revert(writes: Iterable[Write]) -> None:
    """New keys go first, since a symbolic size may have taken the place of an equal key."""
    for write in sorted(writes, key=lambda write: write.old is not MISSING):
        write.place.put(write.key, write.old)


def _is_source(file: str) -> bool:
    return file != "<string>" and is_user_file(file)


def _is_per_thread(read: Read) -> bool:
    """Whether this is a context variable's value, which no other thread sees or changes."""
    return read.parent is not None and type(read.parent.value) is contextvars.ContextVar


def _is_between_threads(write: Write) -> bool:
    read: Any = write.place.read
    while read and str(type(read.value).__module__).partition(".")[0] not in _THREADING:
        read = read.parent
    return bool(read)


def is_module_state(write: Write) -> bool:
    """Whether the write is to an attribute of an nn.Module, or to something that one holds."""
    read: Any = write.place.read
    while read and not issubclass(type(read.value), torch.nn.Module | type | types.FunctionType):
        read = read.parent
    return bool(read) and issubclass(type(read.value), torch.nn.Module)
