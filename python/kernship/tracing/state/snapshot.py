"""Collects the Python state that running code can reach, before that code can change it.

The search starts from the traced function and its arguments. From an object it follows only the
attributes that some function which has started to run names, and from a function only the globals
that it names. So it finds all that the code reads, and little else.
"""

import builtins
import collections
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from ..._native import Check, Fetch
from ...support.patching import MISSING
from .code import MUTATORS, OWN_FIELDS, facts_of, nested_codes
from .lru_entries import Entries
from .places import Contents, Holder, Read, Table, token
from .values import (
    contents_of,
    has_other_threads,
    hashed_by_address,
    is_constant,
    is_plain_tuple,
    is_user_function,
)

# Python or PyTorch use these attributes without any code naming them.
_IMPLIED = {"__call__", "__getattr__", "__getattribute__", "__bool__", "__len__", "forward"}
_NO_INSTANCES = (type, types.ModuleType, types.FunctionType, torch.Tensor)
_MAX_NAMING_ENTRIES = 32  # the strings in a larger dict are taken for data
_MAX_NAME = 200
_POLLED = {Fetch.Weak, Fetch.Argument, Fetch.Tensor, Fetch.Cell}


class Kinds(Protocol):
    """Knows the parts of each kind of object. It is the module `kinds`."""

    def look_into(self, snapshot: "Snapshot", read: Read) -> None: ...

    def open_function(self, snapshot: "Snapshot", read: Read) -> None: ...


class Snapshot:
    """The state that one run of the user's code can reach, as it was before the run.

    `copy` gives the contents of a dict that is newly found. `unguardable` is told of state that no
    guard can cover, and may raise.
    """

    def __init__(
        self,
        kinds: Kinds,
        copy: Callable[[dict[Any, Any]], dict[Any, Any]],
        unguardable: Callable[[str], None],
    ) -> None:
        self._kinds, self._copy, self.unguardable = kinds, copy, unguardable
        self.reads: list[Read] = []
        self.objects: dict[int, Read] = {}  # by id, each with the first way to it
        self.tables: dict[int, Table] = {}  # by the dict's id
        self.variables: dict[object, Holder] = {}
        self.attributes: dict[int, list[Table]] = {}  # the tables of each object, by its id
        self.caches: list[tuple[Any, Entries]] = []  # lru_caches, and what they held
        self.cache_counts: dict[int, Any] = {}  # the `cache_info()` of each at that time, by its id
        self.has_threads = has_other_threads()  # or has had during the run
        self.keys: set[int] = set()  # the ids of dicts' keys and sets' members, and of their parts
        # Attributes of the user's objects are followed if any running code names them. Those of
        # modules and of frameworks' objects are followed only if the user's code does.
        self.names, self.user_names = set(_IMPLIED), set[str]()
        # For each of those two sets, by its id: the tables that have a key which it lacks so far.
        self._unnamed = {
            id(names): collections.defaultdict[str, list[Table]](list)
            for names in (self.names, self.user_names)
        }
        self._positions: dict[Table, int] = {}  # in `tables`
        self._roots: set[int] = set()
        self._whole_classes: set[type] = set()
        self.compares_identity = False  # the user's code has an `is` between two variables
        self.holds_identity_test = False  # as `partial(operator.is_, x)` or `key=id` does
        self._used_whole: set[str] = set()
        self._passed_on: set[str] = set()
        self._namespaces = collections.defaultdict[str, list[object]](list)
        self._partly_used = collections.defaultdict[str, list[Table]](list)
        self._fields: set[str] = set()  # the attributes of native objects that may be used
        self._awaited = collections.defaultdict[str, list[Callable[[], object]]](list)
        self._strings: set[str] = set()  # newly found values, which may name attributes
        self._started: set[int] = set()
        self._functions = collections.defaultdict[int, list[Read]](list)  # by the id of the code
        self._static: set[int] = set()
        self._pending = collections.deque[Callable[[], object]]()

    # What the running code tells us

    def root(self, value: Any, label: str) -> None:
        """Add an object that is reached in some way that we cannot follow, as a dict's key is.

        That way always leads to this very object, so any other way to it must go on doing so.
        """
        first = self.objects.get(id(value))
        is_pinned = first is not None and first.check in (Check.Is, Check.IsWeak)
        if is_pinned or id(value) in self._roots or is_constant(value):
            return
        self._roots.add(id(value))
        label = first.label if first else label
        if is_plain_tuple(value):  # it cannot be referred to weakly, but its parts may be
            for part in value if type(value) is tuple else (type(value), *value):
                self.root(part, label)
            return
        try:
            self.reach(None, Fetch.Weak, weakref.ref(value), value, label)
        except TypeError:
            self.reach(None, Fetch.Held, value, value, label)

    def is_root(self, value: object) -> bool:
        return id(value) in self._roots

    def add_key(self, key: object, label: str) -> None:
        """Add a dict's key or a set's member."""
        self.note_key(key)
        self.root(key, label)

    def note_key(self, key: object) -> None:
        """The code may look this object up, also by an equal one that has the same parts."""
        self.keys.update(map(id, (key, *hashed_by_address([key]))))

    def knows(self, code: types.CodeType) -> bool:
        """Whether a function with this code has been reached."""
        return id(code) in self._functions

    def start(self, code: types.CodeType, scope: dict[str, Any] | None, by_user: bool) -> None:
        """Add what `code` can reach. Its globals count only if `scope` is given."""
        facts = facts_of(code)
        if id(code) not in self._started:
            self._started.add(id(code))
            for function in [*self._functions.get(id(code), ())]:
                self._kinds.open_function(self, function)
        self.compares_identity |= by_user and facts.compares_identity
        self._used_whole |= facts.used_whole
        self._passed_on |= facts.passed_on
        for name in facts.passed_on & self._namespaces.keys():
            for namespace in self._namespaces.pop(name):
                self.use_attributes(namespace)
        for name in facts.used_whole & self._partly_used.keys():
            for table in self._partly_used.pop(name):
                self.use_whole(table)
        self.add_names({code.co_name, *facts.names}, by_user)
        if scope is not None:
            self.finish()
            self.keys_of(scope, facts.globals, "")
            if by_user:
                self.keys_of(vars(builtins), facts.globals - scope.keys(), "")

    def add_names(self, names: set[str], by_user: bool) -> None:
        for known in (self.names, self.user_names)[: 1 + by_user]:
            if new := names - known:
                known |= new
                unnamed = self._unnamed[id(known)]
                found = {table for name in new for table in unnamed.pop(name, ())}
                for table in sorted(found, key=self._positions.__getitem__):
                    if table.names is known:
                        self._follow_all(table, new & table.before.keys())
        if by_user:
            self.use_fields(names - OWN_FIELDS)

    def use_fields(self, names: set[str]) -> None:
        """The code may use these attributes of objects whose class is written in C."""
        self._fields |= names
        for name in sorted(names & self._awaited.keys()):
            self._pending += self._awaited.pop(name)

    def when_used(self, field: str, action: Callable[[], object]) -> None:
        (self._pending if field in self._fields else self._awaited[field]).append(action)

    def keys_of(self, owner: dict[Any, Any], keys: Iterable[Any], prefix: str | None) -> Table:
        """Add these items of a dict that lives on, and the absence of those that it lacks."""
        known = self.tables.get(id(owner))
        read = known.read if known else self.objects.get(id(owner))
        table = self.table(read or self.enter(None, Fetch.Held, owner, owner, "", dict), prefix)
        self._follow_all(table, keys)
        return table

    def use_whole(self, table: Table) -> None:
        """All of a dict may be read, not only the keys that the code names."""
        if table.whole:
            return
        table.whole = True
        for key in table.before:
            if not is_constant(key):
                self.add_key(key, table.label_of(key))
            self.follow(table, key)
            if inner := self.tables.get(id(table.before[key])):
                self._pending.append(functools.partial(self._use_whole_if_data, inner))

    def _use_whole_if_data(self, table: Table) -> None:
        if "__builtins__" not in table.before:
            self.use_whole(table)

    def use_attributes(self, value: object, inherited: bool = True) -> None:
        """Any attribute of this object may be read. With `inherited`, also those of its class."""
        cls: Any = value if issubclass(type(value), type) else type(value)
        for owner in (value, *(cls.__mro__ if inherited else ())):
            for table in self.attributes.get(id(owner), ()):
                if not table.read.library:
                    self.use_whole(table)

    def use_instances(self, cls: type) -> None:
        """Any attribute of an instance of `cls` may be read, also of one that is reached later."""
        self._whole_classes.add(cls)
        for read in [*self.objects.values()]:
            self.use_if_whole(read.value)

    def use_if_whole(self, value: object) -> None:
        kind = type(value)
        if not (issubclass(kind, _NO_INSTANCES) or self._whole_classes.isdisjoint(kind.__mro__)):
            self.use_attributes(value, inherited=False)

    def changed_by(self, function: str, first: object) -> Contents | None:
        """The container that a function of this name changes, given its first argument."""
        held = self.variables.get(id(first))
        return held if isinstance(held, Contents) and function in MUTATORS else None

    def identified_tensors(self) -> list[Read]:
        """The tensors that the code may compare with an argument, by `is` or as a dict's key."""
        reads = (
            read for read in self.objects.values() if issubclass(type(read.value), torch.Tensor)
        )
        return [read for read in reads if self.compares_identity or id(read.value) in self.keys]

    def finish(self) -> None:
        """Look into all objects that have been reached. A queue keeps long chains off the stack."""
        while self._pending or self._strings:
            if self._pending:
                self._pending.popleft()()
            else:
                strings, self._strings = self._strings, set()
                self.add_names(strings, by_user=False)

    # Used by `kinds`

    def add(self, parent: Read | None, fetch: Fetch, key: Any, value: Any, label: str) -> Read:
        read = Read(parent, fetch, key, value, label, polled=fetch in _POLLED)
        if parent:
            read.library, read.argument = parent.library, parent.argument
        read.argument |= fetch is Fetch.Argument
        self.reads.append(read)
        return read

    def enter(
        self, parent: Read | None, fetch: Fetch, key: Any, value: Any, label: str, kind: type
    ) -> Read:
        """Add a way to an object of class `kind`, and leave it to the caller to look inside."""
        read = self.add(parent, fetch, key, value, label)
        if first := self.objects.get(id(value)):
            read.check, read.expected = Check.IsStep, first
        else:
            read.check, read.expected, read.distinct = Check.Type, kind, True
            self.objects[id(value)] = read
        return read

    def reach(
        self,
        parent: Read | None,
        fetch: Fetch,
        key: Any,
        value: Any,
        label: str,
        polled: bool = False,
        name: str | None = None,
    ) -> Read:
        """Add a way to any value. `name` is the variable or attribute that the code reads it by."""
        if value is MISSING or is_constant(value):
            read = self.add(parent, fetch, key, value, label)
            read.check = Check.Absent if value is MISSING else Check.Equal
            read.expected = None if value is MISSING else value
            is_data = (
                parent and type(parent.value) is dict and len(parent.value) > _MAX_NAMING_ENTRIES
            )
            if (
                type(value) is str
                and len(value) < _MAX_NAME
                and not read.library
                and (name or not is_data)
            ):
                self._strings.update((value, *value.split(".")))
        else:
            read = self.enter(parent, fetch, key, value, label, type(value))
            is_users = not read.library and (parent and parent.value) is not vars(builtins)
            if (value is id and is_users) or value is operator.is_ or value is operator.is_not:
                self.holds_identity_test = self.compares_identity = True
            if read.check is not Check.IsStep:
                self._pending.append(functools.partial(self._kinds.look_into, self, read))
            if issubclass(type(value), dict):
                self._pending.append(functools.partial(self._use, self.objects[id(value)], name))
            elif type(value) is types.SimpleNamespace:
                self._pending.append(functools.partial(self._use_namespace, value, name))
        read.polled |= polled
        return read

    def _use_namespace(self, value: object, name: str | None) -> None:
        """Comparing or printing a SimpleNamespace reads all its attributes, out of our sight."""
        if name is None or name in self._passed_on:
            self.use_attributes(value)
        else:
            self._namespaces[name].append(value)

    def _use(self, read: Read, name: str | None) -> None:
        """The code may use a dict as a value."""
        table = self.table(read, None)
        if "__builtins__" in table.before or table.before.get("builtins") is builtins:
            self.use_names(table, self.names)  # globals, or sys.modules
        elif name is None or name in self._used_whole or type(read.value) is not dict:
            self.use_whole(table)
        else:
            self._partly_used[name].append(table)
            self.use_names(table, self.names)

    def table(self, read: Read, prefix: str | None) -> Table:
        read = self.objects[id(read.value)]
        if id(read.value) not in self.tables:
            table = self.tables[id(read.value)] = Table(read, self._copy(read.value), prefix)
            self._positions[table] = len(self._positions)
        return self.tables[id(read.value)]

    def use_names(self, table: Table, names: set[str]) -> None:
        if table.names is not names and table.names is not self.names:
            table.names, unnamed = names, self._unnamed[id(names)]
            for key in table.before:
                if issubclass(type(key), str) and key not in names:
                    unnamed[key].append(table)
            self._follow_all(table, names & table.before.keys())

    def _follow_all(self, table: Table, keys: Iterable[Any]) -> None:
        for key in sorted(keys, key=str):
            self.follow(table, key)

    def follow(self, table: Table, key: Any) -> Read:
        if (which := token(key)) not in table.followed:
            value = table.before.get(key, MISSING)
            name = key if type(key) is str and not (table.whole or table.read.library) else None
            read = self.reach(table.read, Fetch.Item, key, value, table.label_of(key), name=name)
            table.followed[which] = read
            self.held_by(value, table, key)
        return table.followed[which]

    def held_by(self, value: object, place: Table | Holder, key: object) -> None:
        if read := self.objects.get(id(value)):
            read.holders.append((place, key))

    def found_function(self, read: Read) -> None:
        code = read.value.__code__
        self._functions[id(code)].append(read)
        if id(code) in self._started:
            self._kinds.open_function(self, read)

    def compiled(self, function: Any) -> None:
        """Add what a function reads that a compiler takes apart or runs out of our sight."""
        if id(function) in self._static:
            return
        self._static.add(id(function))
        codes = [function.__code__]
        for code in codes:
            codes += nested_codes(code)
            self._pending.append(functools.partial(self._start_compiled, code, function))

    def _start_compiled(self, code: types.CodeType, function: Any) -> None:
        scope = function.__globals__
        self.start(code, scope, by_user=True)
        cells = (contents_of(cell) for cell in function.__closure__ or ())
        for value in (*map(scope.get, facts_of(code).globals), *cells):
            if is_user_function(value):
                self.compiled(value)
