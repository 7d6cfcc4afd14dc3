"""Sorts Python values into kinds, without running any of their code."""

import collections
import decimal
import functools
import gc
import random
import re
import sys
import threading
import types
from collections.abc import Container, Iterator
from typing import Any, TypeGuard

import numpy as np
import torch

from ... import _native
from ...errors import is_user_file
from ...support.patching import MISSING
from .. import internals

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, decimal.Decimal, re.Pattern}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
# The parts of PyTorch whose objects are ordinary ones, which hold the user's state.
_ORDINARY: tuple[str, ...] = (
    "torch.utils.weak",
    "torch.utils.data",
    "torch.optim",
    "torch.distributions",
    "torch.amp.grad_scaler",
    "torch.cuda.amp.grad_scaler",
    "torch.nn.utils",
    "torch.ao",
)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_MAX_PARTS = 20_000
_NUMPY_CONSTANTS = (np.number, np.bool_, np.dtype)
_TRACED = (internals.FakeTensor, *internals.SYMBOLIC)
_ITERABLE: tuple[Any, ...] = (tuple, list, dict, set, frozenset, collections.deque)
_IMMUTABLE_CONTAINERS = (tuple, frozenset, torch.Size)


def is_constant(value: Any) -> bool:
    """Whether the value can never change, and an equal one of its type would do as well."""
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, _NUMPY_CONSTANTS):
        return True
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return kind in _IMMUTABLE_CONTAINERS and all(map(is_constant, value))


def is_plain_tuple(value: object) -> TypeGuard[tuple[Any, ...]]:
    """Whether this is a tuple or a named tuple, with no state but its items."""
    kind = type(value)
    is_named = kind.__bases__ == (tuple,) and "_fields" in vars(kind) and not kind.__dictoffset__
    return kind is tuple or is_named


def tuples_in(value: Any) -> tuple[Any, ...]:
    """The addresses of the tuples that a container holds, however deep inside immutable items."""
    kind = type(value)
    items = [x for base in _ITERABLE if issubclass(kind, base) for x in base.__iter__(value)]
    if issubclass(kind, dict | slice):
        items += (value.start, value.stop, value.step) if kind is slice else dict.values(value)
    inner = (x for x in items if issubclass(type(x), tuple | frozenset | slice))
    found = ((id(x) if issubclass(type(x), tuple) else 0, *tuples_in(x)) for x in inner)
    return tuple(filter(any, found))


def same(a: object, b: object) -> bool:
    """Whether these are one object, or the same constant. 1 and 1.0 differ, as do the two zeros."""
    if type(a) is type(b) is bytes:  # these may be a whole array's
        return a == b
    return a is b or (type(a) is type(b) and is_constant((a, b)) and repr(a) == repr(b))


def is_traced(value: object) -> bool:
    """Whether this is a fake tensor or a symbolic number, which mean nothing after their trace."""
    return issubclass(type(value), _TRACED)


def parts(value: object, older: Container[int] = (), frameworks: bool = True) -> Iterator[object]:
    """The value and the data that it refers to, leaving out the objects with `older` ids.

    Without `frameworks`, it does not look inside their objects, such as compiled kernels.
    """
    seen, pending = set[int](), [value]
    while pending and len(seen) < _MAX_PARTS:
        item = pending.pop()
        kind = type(item)
        if kind in _PLAIN or id(item) in seen or id(item) in older:
            continue
        seen.add(id(item))
        yield item
        if not frameworks and is_framework(kind.__module__):
            continue
        if isinstance(item, types.FunctionType):
            pending += [*(item.__closure__ or ()), item.__defaults__]
        elif not (is_traced(item) or issubclass(kind, type | types.ModuleType | types.FrameType)):
            pending += gc.get_referents(item)


def flattened(value: object) -> list[object]:
    """The value and all that it holds, short of modules, classes and frameworks' objects."""
    found, seen = [value], set[int]()
    for item in found:
        kind = type(item)
        is_opaque = issubclass(kind, type | types.ModuleType) or is_framework(kind.__module__)
        if kind in _PLAIN or is_opaque or id(item) in seen or len(found) >= _MAX_PARTS:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            found += [*dict.keys(item), *dict.values(item)]
        elif isinstance(item, types.FunctionType):
            found += [*(item.__closure__ or ()), item.__defaults__]
        elif not is_consumable(item):
            found += gc.get_referents(item)
    return found


def hashed_by_address(keys: list[Any]) -> Iterator[object]:
    """The objects in these keys that count by their identity, and not by their contents."""
    seen, pending = set[int](), [*keys]
    while pending:
        item = pending.pop()
        if id(item) in seen or is_constant(item):
            continue
        seen.add(id(item))
        hash_of: object = type(item).__hash__
        if hash_of is object.__hash__ or issubclass(type(item), torch.Tensor):
            yield item
        else:
            pending += gc.get_referents(item)


def is_consumable(value: object) -> bool:
    """Whether using the value changes it out of our sight, as with an iterator or a generator."""
    kind = type(value)
    is_random = issubclass(kind, random.Random) or kind.__module__.startswith("numpy.random")
    return is_random or any("__next__" in vars(cls) for cls in kind.__mro__)


def is_library(module: object) -> bool:
    """Whether the module of this name belongs to Python, a framework or kernship."""
    if not isinstance(module, str):
        return False
    if module == _native.__name__:  # an editable install keeps it apart from the package
        return True
    package = module.partition(".")[0]
    for name in (module, package):
        found = sys.modules.get(name)
        if isinstance(found, types.ModuleType) and (file := vars(found).get("__file__")):
            return not is_user_file(file)
    return package in sys.stdlib_module_names


def is_framework(module: object) -> bool:
    """Whether the module is a library whose objects have much inner state that no result shows."""
    package = str(module).partition(".")[0]
    if str(module).startswith(_ORDINARY):
        return False
    return is_library(module) and (package == "logging" or package not in sys.stdlib_module_names)


def is_user_function(value: object) -> bool:
    return type(value) is types.FunctionType and is_user_code(value.__code__, value.__globals__)


def is_user_code(code: types.CodeType, scope: dict[str, Any]) -> bool:
    # Generated code, such as a dataclass's methods, belongs to the module that it was made for.
    generated = code.co_filename == "<string>"
    return is_user_file((generated and scope.get("__file__")) or code.co_filename)


def is_immutable_class(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def native_base(cls: type) -> type:
    """The nearest class of `cls` that is written in C. It is `object` for an ordinary class."""
    for base in cls.__mro__:
        has_native_new = type(vars(base).get("__new__")) is types.BuiltinFunctionType
        if (has_native_new or base.__flags__ & _IMMUTABLE_TYPE) and base.__module__ != "typing":
            return base
    return object


@functools.lru_cache(maxsize=1024)
def native_fields(cls: type) -> tuple[str, ...]:
    """The public attributes of this class's instances that native code computes or stores."""
    members = ((name, member) for base in cls.__mro__ for name, member in vars(base).items())
    return tuple(
        name
        for name, member in members
        if type(getattr(type(member), "__set__", None)) is types.WrapperDescriptorType
        and type(getattr(member, "fget", None)) is not types.FunctionType
        and not name.startswith("__")
    )


def own_dict(value: object) -> dict[str, Any] | None:
    """The dict of an object's attributes, if it has an ordinary one."""
    if issubclass(type(value), type):
        table: dict[str, Any] = gc.get_referents(type.__dict__["__dict__"].__get__(value))[0]
        return table
    if not type(value).__dictoffset__:
        return None
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def label_of(function: object) -> str:
    """What the code of a traced function, method or module calls it."""
    return function.__name__ if type(function) is types.FunctionType else "self"


def has_other_threads() -> bool:
    """Whether the program has threads besides this one and our compilers'."""
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    return not all(map(is_our_thread, others))


def is_our_thread(thread: threading.Thread) -> bool:
    return thread.name.startswith("kernship-")
