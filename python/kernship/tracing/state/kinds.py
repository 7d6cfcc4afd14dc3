"""How a snapshot looks into each kind of object, and how a guard is to recognise it again.

Containers and ordinary instances are recognised by their contents, so an equal copy needs no new
capture. Anything that may hold state out of our sight must be the very same object.
"""

import _thread
import array
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import enum
import functools
import gc
import io
import mmap
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ..._native import Check, Fetch
from ...support.patching import MISSING
from . import internals, lru_entries, values
from .code import OWN_FIELDS
from .places import Contents, Holder, Read
from .snapshot import Snapshot
from .values import contents_of, is_constant, is_framework, is_library, is_user_function

_MAX_ARRAY_BYTES = 1 << 20  # a guard compares an array's bytes on every call
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.OrderedDict, collections.deque)
# The attributes in which a class that is written in C keeps all of its instances' state.
_PARTS: dict[type, tuple[str, ...]] = {
    object: (),
    types.SimpleNamespace: (),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    **dict.fromkeys(_CONTAINERS, ()),
}
# The attributes in which kernels, tuners and other wrappers keep what decides a launch.
_KERNEL_PARTS = {"fn", "func", "__wrapped__", "configs", "values", "kwargs", "pre_run_hooks"}
_KERNEL_PARTS |= {"num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook", "_orig_mod"}
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__")
_ARRAYS = (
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

attribute = functools.cache(operator.attrgetter)


def look_into(snapshot: Snapshot, read: Read) -> None:
    """Choose the check for an object that is reached for the first time, and add its parts."""
    value, kind = read.value, type(read.value)
    if values.is_traced(value):
        return
    if issubclass(kind, type):
        _class(snapshot, read)
    elif issubclass(kind, types.ModuleType):
        _pin(read)
        read.library = is_library(vars(value).get("__name__"))
        _attributes(snapshot, read, snapshot.user_names)
        for table in snapshot.attributes[id(value)] if not read.library else ():
            snapshot.follow(table, "__getattr__")
    elif kind is types.FunctionType:
        _function(snapshot, read)
    elif kind is types.CellType:
        _variable(snapshot, read, Fetch.Cell, None, contents_of, _fill_cell)
    elif issubclass(kind, torch.Tensor):
        _attributes(snapshot, read, snapshot.user_names)
    elif is_framework(kind.__module__) and not issubclass(kind, (torch.nn.Module, *_ARRAYS, tuple)):
        _framework_object(snapshot, read)
    else:
        _instance(snapshot, read)


def _pin(read: Read) -> None:
    """Require this very object, without keeping it alive if that can be helped."""
    read.check, read.expected = identity_check(read.value)


def identity_check(value: object) -> tuple[Check, Any]:
    try:
        return Check.IsWeak, weakref.ref(value)
    except TypeError:
        return Check.Is, value


def _part(snapshot: Snapshot, read: Read, name: str, label: str | None = None) -> Read:
    """Add an attribute that cannot be assigned."""
    value = getattr(read.value, name)
    label = read.label if label is None else label
    return snapshot.reach(read, Fetch.Call, attribute(name), value, label, _is_unsteady(read))


def _is_unsteady(read: Read) -> bool:
    """Whether a new object could take this one's address without the guard noticing."""
    return read.polled and read.check is Check.Type and read.fetch is not Fetch.Weak


def _probe(snapshot: Snapshot, read: Read, ask: Callable[[Any], Any], check: Check) -> None:
    probe = snapshot.add(read, Fetch.Call, ask, None, read.label)
    probe.check, probe.expected, probe.polled = check, ask(read.value), True


def _attributes(snapshot: Snapshot, read: Read, names: set[str], polled: bool = False) -> None:
    value, prefix = read.value, f"{read.label}."
    fetch, key, found = Fetch.Dict, None, values.own_dict(value)
    if isinstance(value, type):
        fetch, prefix = Fetch.ClassDict, f"{value.__name__}."
    elif issubclass(type(value), _thread._local):
        fetch, key, found, polled = Fetch.Call, attribute("__dict__"), vars(value), True
    if found is None:
        return
    way = snapshot.enter(read, fetch, key, found, read.label, dict)
    way.polled = polled
    tables = [snapshot.table(way, prefix)]
    # A module's parameters, buffers and submodules are attributes too.
    for name in internals.MODULE_TABLES if issubclass(type(value), torch.nn.Module) else ():
        if isinstance(tables[0].before.get(name), dict):
            tables.append(snapshot.table(snapshot.follow(tables[0], name), prefix))
    snapshot.attributes[id(value)] = tables
    for table in tables:
        snapshot.use_names(table, names)
    snapshot.use_if_whole(value)


def _class(snapshot: Snapshot, read: Read) -> None:
    cls = read.value
    _pin(read)
    if values.is_immutable_class(cls):
        return
    read.library = is_library(cls.__module__)
    inner = is_framework(cls.__module__) and not issubclass(cls, torch.nn.Module)
    _attributes(snapshot, read, snapshot.user_names if inner else snapshot.names)
    for table in () if read.library else snapshot.attributes[id(cls)]:
        for name, value in table.before.items():  # Python calls these without any code naming them
            if type(value) is types.FunctionType and name.startswith("__"):
                snapshot.follow(table, name)
    if not read.library:
        _fields(snapshot, read, ("__name__", "__qualname__"))
    bases = snapshot.add(read, Fetch.Bases, None, cls.__bases__, cls.__name__)
    bases.check, bases.expected, bases.polled = Check.Is, cls.__bases__, not read.library
    for position, base in enumerate(cls.__bases__):
        snapshot.reach(bases, Fetch.Index, position, base, base.__name__)
    if not is_library(type(cls).__module__):
        snapshot.reach(read, Fetch.Class, None, type(cls), type(cls).__name__)


def _function(snapshot: Snapshot, read: Read) -> None:
    function = read.value
    read.library = not is_user_function(function)
    # A lambda among the arguments may be made anew for each call.
    by_contents = read.argument and "<" in function.__code__.co_qualname
    if not by_contents:
        _pin(read)
    code = snapshot.add(
        read, Fetch.Part, _FUNCTION_PARTS.index("__code__"), function.__code__, read.label
    )
    code.check, code.expected, code.polled = Check.Is, function.__code__, _is_unsteady(read)
    if by_contents:
        open_function(snapshot, read)
    if not read.library:
        _attributes(snapshot, read, snapshot.user_names)
        _fields(snapshot, read, OWN_FIELDS)
    snapshot.found_function(read)


def open_function(snapshot: Snapshot, read: Read) -> None:
    """Add a function's defaults and closure, and the way to its globals."""
    function = read.value
    for name in ("__defaults__", "__kwdefaults__"):
        position, label = _FUNCTION_PARTS.index(name), f"{function.__name__}.{name}"
        snapshot.reach(
            read, Fetch.Part, position, getattr(function, name), label, _is_unsteady(read)
        )
    if not read.library:
        scope = snapshot.enter(
            read, Fetch.Part, _FUNCTION_PARTS.index("__globals__"), function.__globals__, "", dict
        )
        scope.polled, scope.argument = _is_unsteady(read), False
        snapshot.table(scope, "")
    if cells := function.__closure__:
        closure = snapshot.add(
            read, Fetch.Part, _FUNCTION_PARTS.index("__closure__"), cells, read.label
        )
        closure.check, closure.expected, closure.polled = Check.Type, tuple, _is_unsteady(read)
        for position, name in enumerate(function.__code__.co_freevars):
            snapshot.reach(closure, Fetch.Index, position, cells[position], name, closure.polled)


def _fill_cell(cell: types.CellType, value: object) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _variable(
    snapshot: Snapshot,
    read: Read,
    fetch: Fetch,
    key: Any,
    get: Callable[[Any], Any],
    put: Callable[[Any, Any], object],
    name: str | None = None,
) -> None:
    """Add a value that can be assigned at any time without anyone hearing of it."""
    owner, label = read.value, f"{read.label}.{name}" if name else read.label
    by_name = name or (read.label if fetch is Fetch.Cell else None)
    held = snapshot.reach(read, fetch, key, get(owner), label, polled=True, name=by_name)
    variable = Holder(held, (id(owner), name), lambda: get(owner), lambda new: put(owner, new))
    snapshot.variables[variable.identity] = variable
    snapshot.held_by(held.value, variable, None)


def _slot(snapshot: Snapshot, read: Read, slot: Any) -> None:
    def get(owner: object) -> Any:
        try:
            return slot.__get__(owner)
        except AttributeError:
            return MISSING

    def put(owner: object, value: object) -> None:
        slot.__delete__(owner) if value is MISSING else slot.__set__(owner, value)

    _variable(snapshot, read, Fetch.Call, slot.__get__, get, put, slot.__name__)


def _framework_object(snapshot: Snapshot, read: Read) -> None:
    _pin(read)
    read.library = True
    _fields(snapshot, read, values.native_fields(type(read.value)))
    _attributes(snapshot, read, snapshot.user_names)
    for table in snapshot.attributes.get(id(read.value), ()):
        for name, value in table.before.items():
            if name in _KERNEL_PARTS or is_user_function(value):
                snapshot.follow(table, name)
            if is_user_function(value):
                snapshot.compiled(value)
    snapshot.reach(read, Fetch.Class, None, type(read.value), type(read.value).__name__)


def _instance(snapshot: Snapshot, read: Read) -> None:
    value, kind = read.value, type(read.value)
    base = values.native_base(kind)
    if base not in _PARTS or issubclass(kind, enum.Enum):
        _pin(read)
        _opaque(snapshot, read)
        _fields(snapshot, read, values.native_fields(base))
    if kind is not base:
        read.library &= is_library(kind.__module__) and not issubclass(kind, torch.nn.Module)
        if read.check is Check.Type:
            read.expected = None  # the class is checked next, without being kept alive
            read.check = Check.Present
        snapshot.reach(read, Fetch.Class, None, kind, kind.__name__, polled=True)
        _class_of(snapshot, read)
        for cls in kind.__mro__[: kind.__mro__.index(base)]:
            for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
                if type(slot) is types.MemberDescriptorType:
                    _slot(snapshot, read, slot)
    if kind not in (*_CONTAINERS, staticmethod, classmethod):
        _attributes(snapshot, read, snapshot.names, polled=kind is not base)
    for name in _PARTS.get(base, ()):
        _part(snapshot, read, name, "self" if name == "__self__" and not read.parent else None)
    if base is tuple:
        read.distinct = False
    if issubclass(kind, list | tuple):
        _sequence(snapshot, read)
    elif issubclass(kind, set | frozenset | collections.deque):
        _members(snapshot, read, base)
    elif issubclass(kind, collections.OrderedDict) and len(value) > 1:
        _probe(snapshot, read, tuple, Check.Is)  # move_to_end does not touch the dict


def _class_of(snapshot: Snapshot, read: Read) -> None:
    """Add an instance's class as a variable, since `self.__class__` can be assigned."""
    owner, named = read.value, dataclasses.replace(read, label=f"{read.label}.__class__")
    assign = functools.partial(vars(object)["__class__"].__set__, owner)
    variable = Holder(named, (id(owner), "__class__"), lambda: type(owner), assign)
    snapshot.variables[variable.identity] = variable


def _sequence(snapshot: Snapshot, read: Read) -> None:
    sequence, is_list = read.value, issubclass(type(read.value), list)
    items = tuple((list if is_list else tuple).__iter__(sequence))
    polled = is_list or (read.polled and read.fetch is not Fetch.Weak)
    whole = snapshot.add(read, Fetch.Self, None, sequence, read.label)
    whole.check, whole.polled = Check.Items, polled
    whole.expected = tuple(item if is_constant(item) else ... for item in items)
    for position, item in enumerate(items):
        if whole.expected[position] is ...:
            snapshot.reach(read, Fetch.Index, position, item, f"{read.label}[{position}]", polled)
    if is_list:
        put = functools.partial(list.__setitem__, sequence, slice(None))
        _contents(snapshot, read, lambda: tuple(list.__iter__(sequence)), put)


def _members(snapshot: Snapshot, read: Read, base: Any) -> None:
    """Add the items of a set or a deque."""
    owner = read.value

    def put(items: Any) -> None:
        base.clear(owner)
        (base.update if base is set else base.extend)(owner, items)

    _probe(snapshot, read, tuple, Check.Is)
    _contents(snapshot, read, lambda: tuple(base.__iter__(owner)), put)
    for item in base.__iter__(owner):
        snapshot.keys.add(id(item))
        snapshot.root(item, f"an item of {read.label}")


def _contents(
    snapshot: Snapshot, read: Read, get: Callable[[], Any], put: Callable[[Any], object]
) -> None:
    snapshot.variables[id(read.value)] = Contents(read, id(read.value), get, put)


def _opaque(snapshot: Snapshot, read: Read) -> None:
    """Add what can be seen of an object whose class is written in C."""
    value, kind = read.value, type(read.value)
    if issubclass(kind, _ARRAYS):
        _array(snapshot, read)
    elif kind is contextvars.ContextVar:
        _variable(snapshot, read, Fetch.Call, kind.get, lambda var: var.get(_default(var)), _set)
    elif issubclass(kind, weakref.ref):
        snapshot.keys.add(id(weakref.ref.__call__(value)))  # as in a WeakKeyDictionary
        snapshot.reach(
            read, Fetch.Call, weakref.ref.__call__, weakref.ref.__call__(value), read.label, True
        )
    elif kind in (operator.attrgetter, operator.methodcaller):
        paths = (path for path in value.__reduce__()[1] if isinstance(path, str))
        snapshot.add_names({name for path in paths for name in path.split(".")}, by_user=True)
    elif issubclass(kind, BaseException):
        _probe(snapshot, read, attribute("args"), Check.Is)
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
        snapshot.when_used("__str__", lambda: _probe(snapshot, read, _texts, Check.Equal))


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
        else:
            memoryview(owner).cast("B")[:] = items[0]

    def put_objects(items: Any) -> None:
        for position, item in zip(np.ndindex(owner.shape), items, strict=True):
            owner[position] = item

    # An export goes on after `unguardable`, and must still notice and undo writes.
    if is_numpy and owner.dtype.hasobject:
        snapshot.unguardable(f"the array {read.label} holds Python objects")
        if owner.dtype == object:
            _contents(snapshot, read, lambda: tuple(owner.flat), put_objects)
        return
    if (owner if is_numpy else memoryview(owner)).nbytes > _MAX_ARRAY_BYTES:
        snapshot.unguardable(f"the array {read.label} is too large to check on every call")
        if not owner.flags.writeable if is_numpy else memoryview(owner).readonly:
            return
    else:
        if is_numpy:
            _probe(snapshot, read, attribute("shape", "dtype"), Check.Equal)
        _probe(snapshot, read, contents, Check.Equal)
    _contents(snapshot, read, lambda: (contents(owner),), put)


def _bytes(owner: Any) -> bytes:
    return memoryview(owner).tobytes()


def _cache(snapshot: Snapshot, read: Read) -> None:
    """An lru_cache may grow, but must keep the entries that the code may have got from it."""
    function = getattr(read.value, "__wrapped__", None)
    if type(function) is types.FunctionType and not is_user_function(function):
        return
    entries, table = lru_entries.entries_of(read.value), lru_entries.table_of(read.value)
    snapshot.caches.append((read.value, entries))
    label = f"the cache of {read.label}"
    held = snapshot.add(None, Fetch.Held, table, table, read.label)
    for key, entry in [*table.items()]:
        kept = snapshot.add(held, Fetch.Item, key, entry, label)
        kept.check, kept.expected = Check.Is, entry
    for value in (function, *(result for _, result in entries)):
        snapshot.root(value, f"{read.label}(...)")


def _fields(snapshot: Snapshot, read: Read, names: Iterable[str]) -> None:
    """Add these attributes, which native code keeps, once the user's code names them."""
    for name in names:
        snapshot.when_used(name, functools.partial(_field, snapshot, read, name))


def _field(snapshot: Snapshot, read: Read, name: str) -> None:
    owner, label, get = read.value, f"{read.label}.{name}", attribute(name)
    probe = snapshot.add(read, Fetch.Call, get, None, label)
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


def require_identity(snapshot: Snapshot, read: Read) -> None:
    """An equal copy of this object will not do, since the code depends on which object it is."""
    again = snapshot.add(read, Fetch.Self, None, read.value, read.label)
    again.polled = read.polled
    _pin(again)
