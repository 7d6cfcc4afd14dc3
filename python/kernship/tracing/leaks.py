"""Keeps a trace from leaving fake tensors or symbolic sizes behind in the user's objects."""

import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..frontends.plugins import Test
from ..support import trees
from . import internals

type Table = dict[Any, Any]

_MISSING = object()
# Dicts with more entries, and objects with more references, are assumed to be data rather than
# caches, and are not searched for entries to hide.
_MAX_ENTRIES, _MAX_PARTS = 1024, 32


def _is_symbolic(leaf: object) -> bool:
    return isinstance(leaf, (internals.FakeTensor, *internals.SYMBOLIC))


def _hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _parts(value: object, depth: int = 3) -> Iterator[object]:
    """Yield a cached value and the objects that it refers to, without running any of its code."""
    yield value
    parts = gc.get_referents(value) if depth and not issubclass(type(value), type) else ()
    for part in parts if len(parts) <= _MAX_PARTS else ():
        if type(part) is not dict or "__builtins__" not in part:
            yield from _parts(part, depth - 1)


class Leaks:
    """Snapshots the user's Python state, so that `restore` can undo what a trace left in it.

    The model's attributes are restored exactly. Other dicts lose only the entries that hold traced
    objects, such as fake tensors and symbolic sizes.
    """

    def __init__(self, model: object) -> None:
        target = inspect.unwrap(model) if inspect.isfunction(model) else model
        owner = getattr(target, "__self__", target)
        modules = owner.named_modules() if isinstance(owner, torch.nn.Module) else ()
        self._attributes = [
            (f"{prefix}." if prefix else "", table, dict(table))
            for prefix, module in modules
            for table in internals.module_dicts(module)
        ]
        self._dicts: dict[int, tuple[Table, Table]] = {}
        self._traced: list[Test] = [_is_symbolic]
        self._stale: list[Test] = []
        # Each dict that may be a cache, paired with the entries that `_hide` has taken out of it.
        self._lookups: dict[int, tuple[Table, Table]] = {}
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._caches: dict[int, Callable[[], None]] = {}
        for _, table, _ in self._attributes:
            for value in table.values():
                if type(value) is dict:
                    self.watch_dict(value)
                elif type(value) is list:
                    self._lists.append((value, [*value]))

    def teach(self, is_traced: Test, is_stale: Test) -> None:
        """Add a front end's tests for its own objects. See `Watch.mind_caches`."""
        self._traced.append(is_traced)
        self._stale.append(is_stale)
        for table, hidden in self._lookups.values():
            self._hide(table, hidden)

    def _is_traced(self, value: object) -> bool:
        items = [*value.values(), *value] if isinstance(value, dict) else [value]
        return any(test(leaf) for leaf in trees.leaves(items) for test in self._traced)

    def watch(self, table: Table) -> None:
        """Snapshot a dict, such as a module's globals or an object's attributes."""
        if id(table) not in self._dicts:
            self._dicts[id(table)] = (table, dict(table))

    def watch_dict(self, table: Table) -> None:
        """Snapshot a dict that the user's code may use as a cache, and hide its stale entries."""
        self.watch(table)
        if id(table) not in self._lookups:
            self._hide(*self._lookups.setdefault(id(table), (table, {})))

    def _hide(self, table: Table, hidden: Table) -> None:
        """Move the entries that a front end calls stale into `hidden`, until `restore`.

        A cache miss may call PyTorch, and a rerun must make the same calls as its trace. Hiding the
        entries makes both of them miss.
        """
        for key, value in [*table.items()] if self._stale and len(table) <= _MAX_ENTRIES else ():
            if any(test(part) for part in _parts(value) for test in self._stale):
                hidden[key] = table.pop(key)

    def watch_object(self, owner: object) -> None:
        """Snapshot the attributes of an object, one of whose methods has started to run."""
        # The object may be half constructed, so avoid running any of its own code.
        with contextlib.suppress(AttributeError, TypeError):
            table = object.__getattribute__(owner, "__dict__")
            if type(table) is dict and not issubclass(type(owner), torch.Tensor):
                self.watch(table)
                for value in table.values():
                    if type(value) is dict:
                        self.watch_dict(value)

    def watch_cache(self, cached: Any, entry: object) -> None:
        """Have `restore` clear the lru_cache `cached` if `entry` holds a traced object."""
        if self._is_traced(entry):
            self._caches[id(cached)] = cached.cache_clear

    def replaced(self) -> Iterator[tuple[str, object, object]]:
        """The name, old value and new value of each attribute or item that the call assigned."""
        for prefix, table, before in self._attributes:
            for name, value in table.items():
                if name in before and before[name] is not value:
                    yield prefix + name, before[name], value
        for table, before in self._dicts.values():
            for key, value in before.items():
                if isinstance(value, torch.Tensor) and table.get(key, value) is not value:
                    yield str(key), value, table[key]

    def restore(self) -> None:
        for table, before in self._dicts.values():
            # After the trace a symbolic size cannot be hashed, even to delete it as a key. So keys
            # are compared by identity, and the dict is rebuilt without them.
            known = {*map(id, before)}
            added = [key for key in table if id(key) not in known]
            if traced := {id(key) for key in added if self._is_traced(key) or not _hashable(key)}:
                kept = [(k, v) for k, v in table.items() if id(k) not in traced]
                table.clear()
                table.update(kept)
            changed = [(k, v) for k, v in table.items() if before.get(k, _MISSING) is not v]
            for key, value in changed:
                if self._is_traced([value]):
                    del table[key]
                    table.update({key: before[key]} if key in before else {})
        for table, hidden in self._lookups.values():
            table.update(hidden)
        for items, earlier in self._lists:
            if self._is_traced(items):
                items[:] = earlier
        for _, table, before in self._attributes:
            table.clear()
            table.update(before)
        for clear in self._caches.values():
            clear()
