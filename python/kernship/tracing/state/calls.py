"""Tells which native functions give other results from call to call, or act outside the process."""

import datetime
import enum
import functools
import types
from typing import Any

import numpy as np
import torch

from .values import is_framework, is_library, is_user_function, native_base


class Effect(enum.Enum):
    """Why a call cannot be left out of later runs. The values complete "this calls f, which"."""

    RANDOM = "gives a random value"
    CLOCK = "reads a clock"
    VARYING = "gives other values from call to call"
    OUTSIDE = "has to run on every call"
    UNKNOWN = "is native code that kernship cannot follow"


_SYSTEM = {
    "posix",
    "_io",
    "io",
    "_socket",
    "_queue",
    "_sqlite3",
    "_posixsubprocess",
    "select",
    "mmap",
}
_HARMLESS = {"fspath", "_path_normpath", "cpu_count", "sched_getaffinity", "uname", "putenv"}
_BY_NAME = {
    **dict.fromkeys(["urandom", "getrandom"], Effect.RANDOM),
    **dict.fromkeys(["print", "input", "open", "sleep", "start_new_thread"], Effect.OUTSIDE),
    "start_joinable_thread": Effect.OUTSIDE,
}
# Native functions that report on the interpreter's own changing state.
_CHANGING = {"locked", "exc_info", "exception", "__subclasses__", "getcontext", "is_alive"}
_FUNCTIONS = ("function", "method", "nb_func")  # how the names of functions' classes end
_CONFIGURING = {
    "warnings": ("filterwarnings", "simplefilter", "resetwarnings"),
    "numpy": ("seterr", "set_printoptions"),
    # The setters that `ProcessSettings` knows no getter for.
    "torch": (
        *("set_printoptions", "set_flush_denormal", "set_default_tensor_type"),
        *("set_autocast_enabled", "set_autocast_dtype", "set_autocast_cache_enabled"),
    ),
    "weakref": ("finalize",),
    "functools": ("cache_clear",),
    "gc": ("collect", "enable", "disable"),
}
# The modules whose native objects either cannot change, or are seen into by a snapshot.
_TRANSPARENT = {"builtins", "collections", "types", "functools", "operator", "array", "weakref"}
_TRANSPARENT |= {"_contextvars", "re", "_struct", "datetime", "decimal", "_abc", "_random"}
_VALUES: Any = (torch.Tensor.__base__, torch.Generator, np.ndarray, np.generic, np.ufunc)
_STEADY = {"size", "rank", "name", "numel"}  # what never changes in the frameworks' native objects
_GPU_MEMORY = ("memory_allocated", "memory_reserved", "memory_stats", "mem_get_info")
_FILES = {"load", "loadtxt", "fromfile", "save", "savez", "savetxt", "tofile"}


def describe(function: Any) -> tuple[str, str, object]:
    """A callable's module and name, and the object that it is a method of, if any."""
    while type(function) is functools.partial:
        function = function.func
    kind, owner = type(function), None
    if kind in (types.MethodType, types.BuiltinMethodType):
        owner = function.__self__
        function = function.__func__ if kind is types.MethodType else function
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return function.__objclass__.__module__, function.__name__, None
    # Python's own functions and Cython's have a module and a name. For others, ask their class.
    is_named = issubclass(kind, type) or kind.__name__.endswith(_FUNCTIONS)
    named = function if is_named else kind
    module = getattr(named, "__module__", None)
    if module is None and owner is not None:
        module = native_base(owner if isinstance(owner, type) else type(owner)).__module__
    return str(module), getattr(named, "__name__", "a function"), owner


def effect_of(module: str, name: str, owner: object) -> Effect | None:
    """The effect of a function that `describe` has described."""
    package = module.partition(".")[0]
    if package == "_random" or module.startswith("numpy.random"):
        return Effect.RANDOM
    if package in ("builtins", "time", "_thread", *_SYSTEM) and name in _BY_NAME:
        return _BY_NAME[name]
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
    if package == "time" or (is_date and name in ("now", "utcnow", "today")):
        return Effect.CLOCK
    is_python = package in ("builtins", "sys", "_thread", "decimal")
    if (package == "torch" and name.endswith(_GPU_MEMORY)) or (is_python and name in _CHANGING):
        return Effect.VARYING
    if package in ("torch", "numpy") and name in _FILES:
        return Effect.OUTSIDE
    if package in _SYSTEM:
        return None if name in _HARMLESS else Effect.OUTSIDE
    return None


def is_getter(module: str, name: str, owner: object) -> bool:
    """Whether this native function, if it takes no arguments, reports a setting of the process."""
    is_function = isinstance(owner, types.ModuleType | None)
    return is_function and module != "builtins" and name.lstrip("_").startswith(("get", "is"))


def is_unknown(function: Any, module: str) -> bool:
    """Whether this is native code from outside Python and the frameworks."""
    while type(function) in (functools.partial, types.MethodType):
        function = function.func if type(function) is functools.partial else function.__func__
    if type(function) is types.FunctionType:
        return False
    cls = native_base(function if isinstance(function, type) else type(function))
    if cls.__module__ in ("ctypes", "_ctypes"):
        return not isinstance(function, type)
    if cls is object or cls is functools._lru_cache_wrapper:
        return False
    is_function = cls.__name__.endswith((*_FUNCTIONS, "descriptor"))
    return not is_library(module if is_function else cls.__module__)


def has_destructor(function: Any) -> bool:
    """Whether this is a class whose objects run some of the user's code when they are dropped."""
    bases = function.__mro__ if issubclass(type(function), type) else ()
    return any(is_user_function(vars(base).get("__del__")) for base in bases)


def configures(module: str, name: str) -> bool:
    """Whether this function of a library changes that library's state for good."""
    package = module.partition(".")[0].lstrip("_")
    if package == "logging":
        return name.startswith(("set", "add", "remove", "basicConfig", "disable"))
    return package in ("atexit", "signal") or name in _CONFIGURING.get(package, ())


def may_change(owner: object, method: str) -> bool:
    """Whether this native method may read or write state in its object that we cannot see."""
    base = native_base(type(owner))
    if base.__module__ == "_thread":  # a `with` block releases its lock even if the trace ends
        return method in ("acquire", "release")
    if issubclass(base, _VALUES) or (is_framework(base.__module__) and method in _STEADY):
        return False
    is_plain = base.__module__.partition(".")[0] in _TRANSPARENT
    return not is_plain
