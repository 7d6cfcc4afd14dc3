"""How a snapshot looks into objects whose class is written in C."""

import array
import contextlib
import contextvars
import ctypes
import functools
import gc
import io
import mmap
import operator
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._native import Check, Fetch
from ...support.patching import MISSING
from . import lru_entries, values
from .places import Holder, Read
from .snapshot import Snapshot
from .steps import (
    add_contents,
    add_probe,
    add_variable,
    attribute,
    identity_check,
)
from .values import is_constant, is_framework, is_library, is_user_function

_MAX_ARRAY_BYTES = 1 << 20  # a guard compares an array's bytes on every call
ARRAYS = (
    np.ndarray,
    np.void,
    mmap.mmap,
    bytearray,
    array.array,
    memoryview,
    ctypes.c_int.__mro__[-2],
)
# The methods that Python calls with no event to tell of it.
_OPERATORS = {"__getitem__", "__setitem__", "__len__", "__iter__", "__contains__", "__getattr__"}
_OPERATORS |= {"__bool__", "__int__", "__float__", "__index__", "__eq__", "__lt__", "__le__"}
_OPERATORS |= {"__add__", "__sub__", "__mul__", "__truediv__", "__floordiv__", "__mod__"}
_OPERATORS |= {"__matmul__", "__neg__", "__and__", "__or__", "__enter__", "__array__", "__buffer__"}
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)


def look_into_native(snapshot: Snapshot, read: Read) -> None:
    """Add what can be seen of an object whose class is written in C."""
    value, kind = read.value, type(read.value)
    if issubclass(kind, ARRAYS):
        _array(snapshot, read)
    elif kind is contextvars.ContextVar:
        add_variable(snapshot, read, Fetch.Call, kind.get, lambda var: var.get(_default(var)), _set)
    elif issubclass(kind, weakref.ref):
        snapshot.note_key(weakref.ref.__call__(value))  # as in a WeakKeyDictionary
        snapshot.reach(
            read, Fetch.Call, weakref.ref.__call__, weakref.ref.__call__(value), read.label, True
        )
    elif kind in (operator.attrgetter, operator.methodcaller):
        paths = (path for path in value.__reduce__()[1] if isinstance(path, str))
        snapshot.add_names({name for path in paths for name in path.split(".")}, by_user=True)
    elif issubclass(kind, BaseException):
        add_probe(snapshot, read, attribute("args"), Check.Is)
    elif kind is functools._lru_cache_wrapper:
        _cache(snapshot, read)
    elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
        owner = value.__self__
        if not isinstance(owner, types.ModuleType | None) and not is_framework(
            getattr(value, "__module__", None)
        ):
            snapshot.root(owner, read.label)
    elif kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            snapshot.root(value.__repr__.__self__, read.label)
    elif issubclass(kind, _VIEWS):
        for owner in gc.get_referents(value):
            snapshot.root(owner, read.label)
    elif any("__next__" in vars(cls) for cls in kind.__mro__):
        if not (read.library or _is_output(value)):
            snapshot.unguardable(f"this may use up the iterator {read.label}")
    elif not is_library(values.native_base(kind).__module__):
        _extension_object(snapshot, read)


def _is_output(value: object) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())


def _extension_object(snapshot: Snapshot, read: Read) -> None:
    """An object from a native extension. Calls of its methods are refused as they come."""
    natives = values.native_base(type(read.value)).__mro__
    own = {n: v for cls in natives if not is_library(cls.__module__) for n, v in vars(cls).items()}
    if own.get("__hash__") and "__eq__" in own:  # Python asks that such an object never changes
        return
    if own.keys() & _OPERATORS:
        snapshot.unguardable(f"{read.label} is native code's object, and could change unseen")
    if own.keys() & {"__str__", "__repr__"}:
        snapshot.when_used("__str__", lambda: add_probe(snapshot, read, _texts, Check.Equal))


def _texts(value: object) -> tuple[str, str]:
    return str(value), repr(value)


def _default(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return MISSING


def _set(variable: contextvars.ContextVar[Any], value: object) -> None:
    # A variable cannot be unset, but the trace runs in a copy of the caller's context.
    if value is not MISSING:
        variable.set(value)


def _array(snapshot: Snapshot, read: Read) -> None:
    owner = read.value
    is_numpy = isinstance(owner, np.ndarray)
    contents = np.ndarray.tobytes if is_numpy else _bytes

    def put(items: Any) -> None:
        if is_numpy:
            owner[...] = np.frombuffer(items[0], owner.dtype).reshape(owner.shape)
        elif isinstance(owner, bytearray):  # this and an array.array may have another length
            owner[:] = items[0]
        elif isinstance(owner, array.array):
            owner[:] = array.array(owner.typecode, items[0])
        else:
            memoryview(owner).cast("B")[:] = items[0]

    def put_objects(items: Any) -> None:
        for position, item in zip(np.ndindex(owner.shape), items, strict=True):
            owner[position] = item

    # An export goes on after `unguardable`, and must still notice and undo writes.
    if is_numpy and owner.dtype.hasobject:
        snapshot.unguardable(f"the array {read.label} holds Python objects")
        if owner.dtype == object:
            add_contents(snapshot, read, lambda: tuple(owner.flat), put_objects)
        return
    if (owner if is_numpy else memoryview(owner)).nbytes > _MAX_ARRAY_BYTES:
        snapshot.unguardable(f"the array {read.label} is too large to check on every call")
        if not owner.flags.writeable if is_numpy else memoryview(owner).readonly:
            return
    else:
        if is_numpy:
            add_probe(snapshot, read, attribute("shape", "dtype"), Check.Equal)
        add_probe(snapshot, read, contents, Check.Equal)
    add_contents(snapshot, read, lambda: (contents(owner),), put)


def _bytes(owner: Any) -> bytes:
    return memoryview(owner).tobytes()


def _cache(snapshot: Snapshot, read: Read) -> None:
    """An lru_cache may grow, but must keep the entries that the code may have got from it."""
    function = getattr(read.value, "__wrapped__", None)
    if type(function) is types.FunctionType and not is_user_function(function):
        return
    entries, table = lru_entries.entries_of(read.value), lru_entries.table_of(read.value)
    snapshot.caches.append((read.value, entries))
    snapshot.cache_counts[id(read.value)] = read.value.cache_info()
    label = f"the cache of {read.label}"
    held = snapshot.add(None, Fetch.Held, table, table, read.label)
    for key, entry in [*table.items()]:
        kept = snapshot.add(held, Fetch.Item, key, entry, label)
        kept.check, kept.expected = Check.Is, entry
    for value in (function, *(result for _, result in entries)):
        snapshot.root(value, f"{read.label}(...)")


def add_fields(snapshot: Snapshot, read: Read, names: Iterable[str]) -> None:
    """Add these attributes, which native code keeps, once the user's code names them."""
    for name in names:
        snapshot.when_used(name, functools.partial(_field, snapshot, read, name))


def _field(snapshot: Snapshot, read: Read, name: str) -> None:
    owner, label, get = read.value, f"{read.label}.{name}", attribute(name)
    probe = snapshot.add(read, Fetch.Call, get, None, label)
    kind = type if isinstance(owner, type) else type(owner)
    if kind in (type, types.FunctionType) and name in ("__name__", "__qualname__"):
        probe.fetch, probe.key = Fetch.Field, vars(kind)[name].__get__  # a model has hundreds
    probe.check, probe.polled = Check.Absent, True
    try:
        value = get(owner)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return
    if is_constant(value):
        probe.check, probe.expected = Check.Equal, value
    elif get(owner) is value:
        probe.check, probe.expected = identity_check(value)
        snapshot.root(value, label)
    else:  # it is made anew each time, as an array's transpose is
        probe.check = Check.Present
        if not is_library(values.native_base(type(owner)).__module__):
            snapshot.unguardable(f"{label} comes from native code, and could change unseen")
        return
    put = functools.partial(setattr, owner, name)
    snapshot.variables[id(owner), name] = Holder(probe, (id(owner), name), lambda: get(owner), put)
