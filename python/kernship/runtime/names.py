"""Names the classes and constants of a result, so that an op can store them and find them again.

A name is "module:qualified.name". Finding one never imports a module.
"""

import inspect
import itertools
import sys
import threading
import weakref
from typing import Any

# Classes that their names do not lead to, such as those defined in a function. Each has a number
# after its name, and is found only in this process.
_local = weakref.WeakValueDictionary[str, type]()
_kept: dict[str, type] = {}  # those that an export may need for as long as the process lives
_numbers = itertools.count()
_lock = threading.Lock()


def find(name: str) -> Any:
    """The object of this name, or None if this process has none."""
    if (kind := _local.get(name)) is not None:
        return kind
    module, _, path = name.partition("#")[0].partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = inspect.getattr_static(found, attribute, None)
    return found


def name_of(value: Any) -> str | None:
    """The name of a function, a class or one of PyTorch's constants; None if it has none."""
    if type(value).__module__ == "torch" and not callable(value):
        name = repr(value).replace(".", ":")
    else:
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    return name if find(name) is value else None


def is_name_of(name: str, kind: type) -> bool:
    """Whether `name_of_class` gave this name to `kind`, in this process or in another."""
    found = find(name)
    if found is not None:
        return found is kind
    return name.partition("#")[0] == f"{kind.__module__}:{kind.__qualname__}"


def name_of_class(kind: type, keep: bool = True) -> str:
    """A name for any class. Without `keep`, a local class is found only while it is in use."""
    with _lock:
        name = name_of(kind) or next((n for n, known in _local.items() if known is kind), None)
        if name is None:
            name = f"{kind.__module__}:{kind.__qualname__}#{next(_numbers)}"
            _local[name] = kind
        if keep and name in _local:
            _kept[name] = kind
        return name
