"""Lets one thread's launches use copies in place of a model's tensors. See `tracing/copies.py`."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch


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


@contextlib.contextmanager
def using(copies: Mapping[int, torch.Tensor]) -> Iterator[None]:
    outer, _copies.by_id = _copies.by_id, copies
    try:
        yield
    finally:
        _copies.by_id = outer
