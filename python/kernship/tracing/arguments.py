"""Makes containers like those among the example's arguments, with other items in them."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

from ..runtime import containers
from ..support import trees


def rebuilt(
    value: Any,
    path: trees.KeyPath,
    replace: Callable[[Any, trees.KeyPath], Any],
    classes: Mapping[trees.KeyPath, type],
) -> Any:
    """The argument at `path` with each leaf replaced, and with some containers of `classes`."""
    if (old := trees.children(value)) is None:
        return replace(value, path)
    items = {key: rebuilt(item, (*path, key), replace, classes) for key, item in old.items()}
    if path in classes:
        return _of_class(classes[path], value, items)
    return (like if keeps_class(value) else trees.rebuild)(value, items)


def keeps_class(container: Any) -> bool:
    """Whether `like` gives a container of this one's class that reads back what it was given."""
    if not trees.is_custom(container):
        return True
    items = {**(trees.children(container) or {})}
    # The class's own methods run here, on an object that lacks whatever else they may need.
    with contextlib.suppress(Exception):
        made = like(container, items)
        return type(made) is type(container) and _holds(trees.children(made), items)
    return False


def like(container: Any, items: dict[Any, Any], whole: bool = False) -> Any:
    """A container of the same class with these items.

    Unless `whole`, its other attributes are left out, since a call would not check them.
    """
    parts = containers.apart(container) if trees.is_custom(container) else None
    if parts is None:
        return trees.rebuild(container, items)
    old = trees.children(container) or {}
    attributes = {**parts.attributes} if whole else {}
    for name, value in parts.attributes.items():
        if name in items and value is old[name]:  # as in the outputs of transformers
            attributes[name] = items[name]
        elif _holds(value, old):  # as in a UserDict
            attributes[name] = {**items}
    listed = [*items.values()]
    if isinstance(container, Mapping):
        listed = [part for pair in items.items() for part in pair]
    return containers.together(type(container), parts.base, listed, attributes)


def _of_class(kind: Any, container: Any, items: dict[Any, Any]) -> Any:
    """A container of a plain class, of a stranger's, or of its own with all its attributes."""
    if kind is type(container):
        return like(container, items, whole=True)
    if issubclass(kind, Mapping):
        return kind(items)
    return getattr(kind, "_make", kind)(items.values())


def _holds(value: object, items: Mapping[Any, Any]) -> bool:
    """Whether `value` is a mapping of exactly these objects."""
    if not isinstance(value, Mapping) or [*value] != [*items]:
        return False
    return all(map(operator.is_, value.values(), items.values()))
