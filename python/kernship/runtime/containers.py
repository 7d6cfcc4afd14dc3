"""Takes the Python objects of a result apart, and makes objects like them from other parts.

No method of the object's own class runs in either direction. A `__post_init__` that changes a
field has done so in the trace already, and must not do it a second time.
"""

import collections
import enum
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# The built-in classes whose contents can be copied, by the names that a stored result gives them.
BASES: dict[str, Any] = {
    base.__name__: base
    for base in (
        *(tuple, list, dict, set, frozenset, object, types.SimpleNamespace),
        *(collections.OrderedDict, collections.defaultdict),
    )
}
# In place of a base: the class is called on the items, or on one tuple of them.
VALUE, SEQUENCE = "value", "sequence"
_VALUES = (enum.Enum, np.number, np.bool_, range, slice, torch.device)


@dataclass(frozen=True)
class ObjectParts:
    """What an object holds. A dict's `items` are its keys and values in turn."""

    base: str
    items: list[Any]
    attributes: dict[str, Any]


def fields_of(kind: type) -> list[str] | None:
    """The names of the fields of a named tuple's class, or None for any other class."""
    if not issubclass(kind, tuple):
        return None
    names = getattr(kind, "__match_args__" if hasattr(kind, "n_fields") else "_fields", None)
    is_list = isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)
    return [*names] if names and is_list else None


@functools.lru_cache
def base_of(kind: Any) -> str | None:
    """How objects of this class are made, as in `ObjectParts.base`. None if they cannot be."""
    if issubclass(kind, _VALUES):
        return VALUE
    if kind is torch.Size or (issubclass(kind, tuple) and hasattr(kind, "n_sequence_fields")):
        hidden = getattr(kind, "n_fields", 0) - getattr(kind, "n_sequence_fields", 0)
        return None if hidden else SEQUENCE
    if hasattr(kind, "__del__"):
        return None
    base: Any = next(ancestor for ancestor in kind.__mro__ if ancestor in BASES.values())
    try:
        base.__new__(kind)
    except TypeError:  # a class written in C, with contents that its base knows nothing of
        return None
    return str(base.__name__)


def apart(value: Any) -> ObjectParts | None:
    """The parts of an object, or None if an object like it could not be made from them."""
    kind: Any = type(value)
    name = base_of(kind)
    if name is None:
        return None
    if name == SEQUENCE:
        return ObjectParts(name, [*value], {})
    if isinstance(value, range | slice):
        return ObjectParts(name, [value.start, value.stop, value.step], {})
    if kind is torch.device:
        return ObjectParts(name, [str(value)], {})
    if name == VALUE:
        return ObjectParts(
            name, [value.value if isinstance(value, enum.Enum) else value.item()], {}
        )
    base, items = BASES[name], []
    if issubclass(base, dict):
        items = [part for pair in base.items(value) for part in pair]
    elif hasattr(base, "__iter__"):
        items = [*base.__iter__(value)]
    # This is None, the object's dict, or a pair of that and the values of its slots.
    state: Any = object.__getstate__(value)
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else {**(state or {})}
    if base is collections.defaultdict:
        attributes["default_factory"] = value.default_factory
    return ObjectParts(name, items, attributes) if all(type(n) is str for n in attributes) else None


def together(kind: Any, base_name: str, items: Any, attributes: Mapping[str, Any]) -> Any:
    """An object of class `kind` with these parts."""
    if base_name in (VALUE, SEQUENCE):
        return kind(*items) if base_name == VALUE else kind(items)
    base = BASES[base_name]
    made = base.__new__(kind, items) if base in (tuple, frozenset) else base.__new__(kind)
    if base in (list, set):
        base.__init__(made, items)
    elif issubclass(base, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(made, key, item)
    for name, value in attributes.items():
        slot = getattr(kind, name, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(made, value)
        else:
            vars(made)[name] = value
    return made


def keeps_all_in_dicts(kind: type, base_name: str, attributes: Collection[str]) -> bool:
    """Whether such an object is a plain one or a dict, with these attributes in its `__dict__`."""
    slots = (getattr(kind, name, None) for name in attributes)
    return (
        base_name in ("object", "dict", "OrderedDict")
        and bool(kind.__dictoffset__)
        and not any(isinstance(slot, types.MemberDescriptorType) for slot in slots)
    )


def tensors_in(result: Any) -> Iterator[torch.Tensor]:
    """The tensors of a result that was captured, in the order in which a trace meets them."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping) and not isinstance(result, dict):
        yield from tensors_in({**result})
    elif parts := apart(result):
        for part in (*parts.items, *parts.attributes.values()):
            yield from tensors_in(part)


def holds(result: Any, wanted: Collection[int]) -> bool:
    """Whether `result` is, or has among its parts, an object with one of these ids."""
    seen: dict[int, Any] = {}
    pending = [result] if wanted else []
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if parts := apart(value):
                pending += (*parts.items, *parts.attributes.values())
    return not seen.keys().isdisjoint(wanted)


def with_tensors(result: Any, replace: Callable[[torch.Tensor], Any]) -> Any:
    """`result` with each tensor replaced, once. Objects that hold no tensor stay as they are."""
    seen: dict[int, tuple[Any, Any]] = {}  # each object is kept, so that no other takes its id

    def visit(value: Any) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, value
            seen[id(value)] = value, replace(value) if torch.is_tensor(value) else rebuilt(value)
        return seen[id(value)][1]

    def rebuilt(value: Any) -> Any:
        if (parts := apart(value)) is None:
            return value
        items = [*map(visit, parts.items)]
        attributes = {name: visit(part) for name, part in parts.attributes.items()}
        old, new = (*parts.items, *parts.attributes.values()), (*items, *attributes.values())
        if [*map(id, old)] == [*map(id, new)]:
            return value
        return together(type(value), parts.base, items, attributes)

    return visit(result)
