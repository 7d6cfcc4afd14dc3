"""Remembers the layouts of operators' results, so that equal layers ask PyTorch only once.

PyTorch finds the layout of a result by running the operator's decomposition on fake tensors, which
for a linear layer with a dynamic size takes tens of milliseconds.
"""

import contextlib
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from . import internals
from .internals import FakeTensor, Layout, Operator
from .path import TracePath

_PLAIN = {type(None), bool, int, float, str}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class _NotRememberedError(Exception):
    """A call has an argument or a result that the memo cannot describe."""


class _Storage(enum.Enum):
    """Where a result's elements are."""

    NEW = enum.auto()
    VIEWED = enum.auto()  # in the storage of the call's only tensor
    SAME = enum.auto()  # the result is that very tensor


@dataclass(frozen=True)
class _Results:
    """The results of one call. `container` is None if there is only one."""

    container: type | None
    tensors: list[tuple[_Storage, Layout] | None]


type KnownResults = dict[Hashable, _Results]


class ShapeMemo:
    """Gives new fake tensors for a call that equals an earlier one.

    Runs with plain integers all add to `shared`. A symbolic run starts afresh, because a result
    holds only under the guards that its first call recorded.
    """

    def __init__(self, path: TracePath, mode: Any, shared: KnownResults) -> None:
        self._path, self._mode = path, mode
        self._known = {} if path.symbolic else shared

    def call(
        self, operator: Operator, args: Any, kwargs: Any, way: Hashable, run: Callable[[], Any]
    ) -> Any:
        """The operator's results, from `run` unless they are known.

        `way` tells apart the functions that may be given as `run` for one call.
        """
        if not internals.is_pure_aten(operator):
            return run()
        given: list[FakeTensor] = []
        try:
            with internals.without_function_modes():
                arguments = self._key((*args, *kwargs.values()), given)
        except _NotRememberedError:
            return run()
        key = (operator, way, arguments, *kwargs, internals.layout_settings())
        if known := self._known.get(key):
            return self._rebuilt(known, given)
        result = run()
        with contextlib.suppress(_NotRememberedError), internals.without_function_modes():
            self._known[key] = _described(result, given)
        return result

    def _key(self, value: Any, given: list[FakeTensor]) -> tuple[Any, ...]:
        """Stands for an argument, whose tensors are added to `given`."""
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind in (list, tuple, torch.Size):
            return tuple([self._key(item, given) for item in value])
        if kind in internals.SYMBOLIC and internals.path_of(value) is self._path:
            return kind, internals.expr_of(value)
        if kind is not FakeTensor or value.fake_mode is not self._mode:
            raise _NotRememberedError
        given.append(value)
        dtype, device, sizes, strides, offset = _layout(value)
        numbers = (*sizes, *strides, offset)
        return dtype, device, *[n if type(n) is int else internals.expr_of(n) for n in numbers]

    def _rebuilt(self, known: _Results, given: list[FakeTensor]) -> Any:
        def tensor(storage: _Storage, layout: Layout) -> FakeTensor:
            if storage is _Storage.SAME:
                return given[0]
            base = given[0] if storage is _Storage.VIEWED else None
            return internals.fake_with(self._mode, layout, base)

        with self._path.oblivious():
            made = [item and tensor(*item) for item in known.tensors]
        return known.container(made) if known.container else made[0]


def _layout(tensor: FakeTensor) -> Layout:
    if layout := internals.plain_layout(tensor):
        return layout
    raise _NotRememberedError


def _described(result: Any, given: list[FakeTensor]) -> _Results:
    container = type(result) if type(result) in (tuple, list) else None
    taken = {*map(internals.storage_id, given)}
    new: set[int] = set()

    def describe(tensor: Any) -> tuple[_Storage, Layout]:
        if type(tensor) is not FakeTensor:
            raise _NotRememberedError
        layout, storage = _layout(tensor), internals.storage_id(tensor)
        if storage in taken and len(given) == 1 and tensor.dtype == given[0].dtype:
            return _Storage.SAME if tensor is given[0] else _Storage.VIEWED, layout
        if storage in taken or storage in new or type(layout.offset) is not int or layout.offset:
            raise _NotRememberedError
        new.add(storage)
        return _Storage.NEW, layout

    items = result if container else [result]
    return _Results(container, [None if item is None else describe(item) for item in items])
