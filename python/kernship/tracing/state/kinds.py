"""How a snapshot looks into each kind of object, and how a guard is to recognise it again.

Containers and ordinary instances are recognised by their contents, so an equal copy needs no new
capture. Anything that may hold state out of our sight must be the very same object.
"""

import _thread
import collections
import dataclasses
import enum
import functools
import operator
import types
from typing import Any

import torch

from ..._native import Check, Fetch
from ...support.patching import MISSING
from . import internals, values
from .code import OWN_FIELDS
from .natives import ARRAYS, add_fields, look_into_native
from .places import Holder, Read
from .snapshot import Snapshot
from .steps import (
    add_contents,
    add_part,
    add_probe,
    add_variable,
    attribute,
    is_unsteady,
    pin,
)
from .values import contents_of, is_constant, is_framework, is_library, is_user_function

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
_OPERATORS = {
    name for name in dir(operator) if name.startswith("__") and name[2:-2] in dir(operator)
}
# The methods that Python looks for by itself. A class may gain one at any time.
_SPECIAL = frozenset(
    name
    for base in (*_CONTAINERS, collections.defaultdict, int, float, str, property)
    for name in dir(base)
    if name.startswith("__") and callable(getattr(base, name)) and name != "__class__"
) | {*_OPERATORS, "__rmatmul__", "__instancecheck__", "__subclasscheck__", "__torch_function__"}
_FIELD_PARTS = ("name", "default", "default_factory", "metadata")
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__")


def look_into(snapshot: Snapshot, read: Read) -> None:
    """Choose the check for an object that is reached for the first time, and add its parts."""
    value, kind = read.value, type(read.value)
    if values.is_traced(value):
        return
    if issubclass(kind, type):
        _class(snapshot, read)
    elif issubclass(kind, types.ModuleType):
        pin(read)
        read.library = is_library(vars(value).get("__name__"))
        _attributes(snapshot, read, snapshot.user_names)
        for table in snapshot.attributes[id(value)] if not read.library else ():
            snapshot.follow(table, "__getattr__")
    elif kind is types.FunctionType:
        _function(snapshot, read)
    elif kind is types.CellType:
        add_variable(snapshot, read, Fetch.Cell, None, contents_of, _fill_cell)
    elif issubclass(kind, torch.Tensor):
        _attributes(snapshot, read, snapshot.user_names)
    elif kind.__module__ == dataclasses.__name__:
        _declaration(snapshot, read)
    elif is_framework(kind.__module__) and not issubclass(kind, (torch.nn.Module, *ARRAYS, tuple)):
        _framework_object(snapshot, read)
    else:
        _instance(snapshot, read)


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
    pin(read)
    if values.is_immutable_class(cls):
        return
    read.library = is_library(cls.__module__)
    inner = is_framework(cls.__module__) and not issubclass(cls, torch.nn.Module)
    _attributes(snapshot, read, snapshot.user_names if inner else snapshot.names)
    for table in snapshot.attributes[id(cls)] if cls is torch.Tensor else ():
        for name in sorted(_OPERATORS):  # `x - y` names no method
            snapshot.follow(table, name)
    for table in () if read.library else snapshot.attributes[id(cls)]:
        for name, value in table.before.items():  # Python calls these without any code naming them
            if name in _SPECIAL or (type(value) is types.FunctionType and name.startswith("__")):
                snapshot.follow(table, name)
        label = f"the set of special methods of {cls.__name__}"
        special = snapshot.add(table.read, Fetch.Self, None, None, label)
        special.check, special.expected = Check.Count, (_SPECIAL, len(_SPECIAL & {*table.before}))
    # Python reads these attributes of an instance for a class pattern, and for a Protocol.
    snapshot.add_names({*vars(cls).get("__protocol_attrs__", ())}, by_user=True)
    if names := {*vars(cls).get("__match_args__", ())}:
        snapshot.when_used("__match_args__", lambda: snapshot.add_names(names, by_user=True))
    if not read.library:
        add_fields(snapshot, read, ("__name__", "__qualname__"))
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
        pin(read)
    code = snapshot.add(
        read, Fetch.Part, _FUNCTION_PARTS.index("__code__"), function.__code__, read.label
    )
    code.check, code.expected, code.polled = Check.Is, function.__code__, is_unsteady(read)
    if by_contents:
        open_function(snapshot, read)
    if not read.library:
        _attributes(snapshot, read, snapshot.user_names)
        add_fields(snapshot, read, OWN_FIELDS)
    snapshot.found_function(read)


def open_function(snapshot: Snapshot, read: Read) -> None:
    """Add a function's defaults and closure, and the way to its globals."""
    function = read.value
    for name in ("__defaults__", "__kwdefaults__"):
        position, label = _FUNCTION_PARTS.index(name), f"{function.__name__}.{name}"
        snapshot.reach(
            read, Fetch.Part, position, getattr(function, name), label, is_unsteady(read)
        )
    if not read.library:
        scope = snapshot.enter(
            read, Fetch.Part, _FUNCTION_PARTS.index("__globals__"), function.__globals__, "", dict
        )
        scope.polled, scope.argument = is_unsteady(read), False
        snapshot.table(scope, "")
    if cells := function.__closure__:
        closure = snapshot.add(
            read, Fetch.Part, _FUNCTION_PARTS.index("__closure__"), cells, read.label
        )
        closure.check, closure.expected, closure.polled = Check.Type, tuple, is_unsteady(read)
        for position, name in enumerate(function.__code__.co_freevars):
            snapshot.reach(closure, Fetch.Index, position, cells[position], name, closure.polled)


def _fill_cell(cell: types.CellType, value: object) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _slot(snapshot: Snapshot, read: Read, slot: Any) -> None:
    def get(owner: object) -> Any:
        try:
            return slot.__get__(owner)
        except AttributeError:
            return MISSING

    def put(owner: object, value: object) -> None:
        slot.__delete__(owner) if value is MISSING else slot.__set__(owner, value)

    add_variable(snapshot, read, Fetch.Field, slot.__get__, get, put, slot.__name__)


def _declaration(snapshot: Snapshot, read: Read) -> None:
    """A dataclass's field or options. These took effect when the class was made, and stay so."""
    pin(read)
    for name in _FIELD_PARTS if type(read.value) is dataclasses.Field else ():
        add_part(snapshot, read, name)


def _framework_object(snapshot: Snapshot, read: Read) -> None:
    kind: type = type(read.value)
    pin(read)
    read.library = True
    add_fields(snapshot, read, values.native_fields(kind))
    _attributes(snapshot, read, snapshot.user_names)
    for table in snapshot.attributes.get(id(read.value), ()):
        for name, value in table.before.items():
            if name in _KERNEL_PARTS or is_user_function(value):
                snapshot.follow(table, name)
            if is_user_function(value):
                snapshot.compiled(value)
    snapshot.reach(read, Fetch.Class, None, kind, kind.__name__)


def _instance(snapshot: Snapshot, read: Read) -> None:
    value, kind = read.value, type(read.value)
    base = values.native_base(kind)
    if base not in _PARTS or issubclass(kind, enum.Enum):
        pin(read)
        look_into_native(snapshot, read)
        add_fields(snapshot, read, values.native_fields(base))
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
        add_part(snapshot, read, name, "self" if name == "__self__" and not read.parent else None)
    if base is tuple:
        read.distinct = False
    if issubclass(kind, list | tuple):
        _sequence(snapshot, read)
    elif issubclass(kind, set | frozenset | collections.deque):
        _members(snapshot, read, base)
    elif issubclass(kind, collections.OrderedDict) and len(value) > 1:
        add_probe(snapshot, read, tuple, Check.Is)  # move_to_end does not touch the dict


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
        add_contents(snapshot, read, lambda: tuple(list.__iter__(sequence)), put)


def _members(snapshot: Snapshot, read: Read, base: Any) -> None:
    """Add the items of a set or a deque."""
    owner = read.value

    def put(items: Any) -> None:
        base.clear(owner)
        (base.update if base is set else base.extend)(owner, items)

    add_probe(snapshot, read, tuple, Check.Is, Fetch.Members if type(owner) is set else Fetch.Call)
    add_contents(snapshot, read, lambda: tuple(base.__iter__(owner)), put)
    for item in base.__iter__(owner):
        snapshot.add_key(item, f"an item of {read.label}")
