"""Lets the user's code index a large table with a symbolic size.

An ordinary lookup would need one trace per size. Here, consecutive keys with equal entries share
one trace.
"""

import itertools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ..symbolic.functions import at_most
from .path import TracePath

_MIN_ENTRIES = 16
_ABSENT = object()
_WRITERS: tuple[str, ...] = (
    "__setitem__",
    "__delitem__",
    "append",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
)
_WRITERS += ("clear", "update", "setdefault", "sort", "reverse")


def is_table(value: Any) -> bool:
    """Whether `value` is a large list, tuple or integer-keyed dict of plain values."""
    if type(value) not in (dict, list, tuple) or len(value) < _MIN_ENTRIES:
        return False
    by_integer = type(value) is not dict or all(type(key) is int for key in value)
    entries = value.values() if type(value) is dict else value
    return by_integer and all(
        isinstance(entry, int | float | str | tuple | None) for entry in entries
    )


def stand_in(table: Any, path: TracePath) -> Any:
    """A copy of `table` that accepts symbolic keys, and records its guards in `path`."""
    kind: Any = type(table)

    def entry(index: int) -> Any:
        if kind is dict:
            return dict.get(copy, index, _ABSENT)
        return kind.__getitem__(copy, index) if 0 <= index < len(copy) else _ABSENT

    def plain(key: Any) -> Any:
        """The key as a plain int, guarded to the range of keys that give the same result."""
        if not isinstance(key, torch.SymInt):
            return key
        size = path.expr(key)
        here = int(path.domain.value(size, path.point) or 0)
        if entry(here) is not _ABSENT:
            low, high = (_end_of_run(entry, here, step) for step in (-1, 1))
        elif kind is not dict and -len(copy) <= here < 0:
            return int(key)
        else:
            keys = copy if kind is dict else (-len(copy), len(copy) - 1)
            low = max((k + 1 for k in keys if k < here), default=-(2**62))
            high = min((k - 1 for k in keys if k > here), default=2**62)
        path.decide(sympy.And(at_most(low, size), at_most(size, high)))
        return here

    def looking_up(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, key, *rest: method(self, plain(key), *rest)

    def writing(method: Callable[..., Any]) -> Callable[..., Any]:
        """Change the real table too, where the trace looks for the code's writes."""

        def write(self: Any, *args: Any, **kwargs: Any) -> Any:
            method(table, *args, **kwargs)
            return method(self, *args, **kwargs)

        return write

    names = ("__getitem__", "__contains__", "get") if kind is dict else ("__getitem__",)
    methods = {name: looking_up(getattr(kind, name)) for name in names}
    methods |= {name: writing(getattr(kind, name)) for name in _WRITERS if hasattr(kind, name)}
    copy = type(kind.__name__, (kind,), methods)(table)
    return copy


def _end_of_run(entry: Callable[[int], Any], start: int, step: int) -> int:
    """The last index of the run of equal entries that goes from `start` in direction `step`."""

    def same(index: int) -> bool:
        return type(entry(index)) is type(entry(start)) and bool(entry(index) == entry(start))

    return next(index for index in itertools.count(start, step) if not same(index)) - step
