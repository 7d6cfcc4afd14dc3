"""Keeps a trace from leaving anything behind in the user's objects."""

import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..frontends.plugins import Test
from ..runtime import calling
from . import internals

type Table = dict[Any, Any]

_MISSING = object()
_MAX_ENTRIES, _MAX_PARTS = 1024, 32  # beyond which something is taken for data


def _is_symbolic(leaf: object) -> bool:
    return isinstance(leaf, (internals.FakeTensor, *internals.SYMBOLIC))


def _hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _parts(value: object, depth: int = 3) -> Iterator[object]:
    """A cached value, and what it wraps as a tuple, closure or object. Runs none of its code."""
    yield value
    parts = gc.get_referents(value) if depth and not issubclass(type(value), type) else ()
    for part in parts if len(parts) <= _MAX_PARTS else ():
        if type(part) is not dict or "__builtins__" not in part:
            yield from _parts(part, depth - 1)


class Leaks:
    """Attributes of the model are put back as they were; other dicts lose only what was traced."""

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
        self._lookups: dict[int, tuple[Table, Table]] = {}  # with what is hidden of each
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._caches: dict[int, Callable[[], None]] = {}
        for _, table, _ in self._attributes:
            for value in table.values():
                if type(value) is dict:
                    self.watch_dict(value)
                elif type(value) is list:
                    self._lists.append((value, [*value]))

    def teach(self, is_traced: Test, is_stale: Test) -> None:
        """See `Watch.mind_caches`."""
        self._traced.append(is_traced)
        self._stale.append(is_stale)
        for table, hidden in self._lookups.values():
            self._hide(table, hidden)

    def _is_traced(self, value: object) -> bool:
        items = [*value.values(), *value] if isinstance(value, dict) else [value]
        return any(test(leaf) for leaf in calling.leaves(items) for test in self._traced)

    def watch(self, table: Table) -> None:
        """The variables of a module or an object."""
        if id(table) not in self._dicts:
            self._dicts[id(table)] = (table, dict(table))

    def watch_dict(self, table: Table) -> None:
        """One that the user's code indexes."""
        self.watch(table)
        if id(table) not in self._lookups:
            self._hide(*self._lookups.setdefault(id(table), (table, {})))

    def _hide(self, table: Table, hidden: Table) -> None:
        """A cache's miss may call PyTorch, and a rerun must make the same calls as its trace."""
        for key, value in [*table.items()] if self._stale and len(table) <= _MAX_ENTRIES else ():
            if any(test(part) for part in _parts(value) for test in self._stale):
                hidden[key] = table.pop(key)

    def watch_object(self, owner: object) -> None:
        """One whose method has started to run."""
        # It may be half constructed, so none of its own code is run.
        with contextlib.suppress(AttributeError, TypeError):
            table = object.__getattribute__(owner, "__dict__")
            if type(table) is dict and not issubclass(type(owner), torch.Tensor):
                self.watch(table)
                for value in table.values():
                    if type(value) is dict:
                        self.watch_dict(value)

    def watch_cache(self, cached: Any, entry: object) -> None:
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
            # Once the trace is over a size cannot be hashed, not even to delete it.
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
