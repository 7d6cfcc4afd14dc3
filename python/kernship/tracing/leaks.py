"""Keeps a trace from leaving anything behind in the user's objects."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import calling
from . import internals

_MISSING = object()


def _is_traced(value: object) -> bool:
    kinds = (internals.FakeTensor, *internals.SYMBOLIC)
    items = [*value.values(), *value] if isinstance(value, dict) else [value]
    return any(isinstance(leaf, kinds) for leaf in calling.leaves(items))


class Leaks:
    """Attributes of the model are put back as they were; other dicts lose only what was traced."""

    def __init__(self, model: object) -> None:
        owner = getattr(model, "__self__", model)
        modules = owner.named_modules() if isinstance(owner, torch.nn.Module) else ()
        self._attributes = [
            (f"{prefix}." if prefix else "", table, dict(table))
            for prefix, module in modules
            for table in internals.module_dicts(module)
        ]
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._caches: dict[int, Callable[[], None]] = {}
        for _, table, _ in self._attributes:
            for value in table.values():
                if type(value) is dict:
                    self.watch(value)
                elif type(value) is list:
                    self._lists.append((value, [*value]))

    def watch(self, table: dict[Any, Any]) -> None:
        if id(table) not in self._dicts:
            self._dicts[id(table)] = (table, dict(table))

    def watch_cache(self, cached: Any, entry: object) -> None:
        if _is_traced(entry):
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
            changed = [(k, v) for k, v in table.items() if before.get(k, _MISSING) is not v]
            for key, value in changed:
                if _is_traced((key, value)):
                    del table[key]
                    table.update({key: before[key]} if key in before else {})
        for items, earlier in self._lists:
            if _is_traced(items):
                items[:] = earlier
        for _, table, before in self._attributes:
            table.clear()
            table.update(before)
        for clear in self._caches.values():
            clear()
