"""Lets one thread's launches use copies in place of a model's tensors. See `tracing/copies.py`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..support import trees


class _Copies(threading.local):
    by_id: Mapping[int, torch.Tensor] = {}  # keyed by the id of the original


_copies = _Copies()


def are_in_use() -> bool:
    return bool(_copies.by_id)


def of(value: Any) -> Any:
    """The copy that this thread uses in place of `value`, or else `value` itself."""
    return _copies.by_id.get(id(value), value)


def each(values: Sequence[Any]) -> Sequence[Any]:
    return [*map(of, values)] if _copies.by_id else values


def passed_to(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, given the copies. This is for one that may read tensors from C++."""

    def within(value: Any) -> Any:
        has_any = any(of(leaf) is not leaf for leaf in trees.leaves(value))
        return trees.map_leaves(value, of) if has_any else value

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not are_in_use():
            return function(*args, **kwargs)
        return function(*map(within, args), **{name: within(v) for name, v in kwargs.items()})

    return call


@contextlib.contextmanager
def using(copies: Mapping[int, torch.Tensor]) -> Iterator[None]:
    outer, _copies.by_id = _copies.by_id, copies
    try:
        yield
    finally:
        _copies.by_id = outer
