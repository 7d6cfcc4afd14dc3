"""Walks nested arguments and results.

A tree is a leaf, or a mapping, tuple or list of trees. A path is the keys and indices that lead
from the root to a node. Most functions take `is_leaf`, a test for containers to treat as leaves.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

type KeyPath = tuple[Any, ...]
type LeafTest = Callable[[Any], bool] | None


def children(value: Any, is_leaf: LeafTest = None) -> Mapping[Any, Any] | None:
    """A container's items by key or index, or None for a leaf."""
    # Asking an abstract class, or a fake tensor for its class, runs Python code, which is slow.
    kind = type(value)
    is_mapping = kind is dict or (hasattr(kind, "keys") and isinstance(value, Mapping))
    if not (is_mapping or issubclass(kind, (tuple, list))) or (is_leaf and is_leaf(value)):
        return None
    return value if is_mapping else dict(enumerate(value))


def is_custom(container: Any) -> bool:
    """Whether `rebuild` would lose the container's type, as it would that of a `torch.Size`."""
    return type(container) not in (dict, list, tuple) and not _is_named_tuple(container)


def rebuild(container: Any, items: dict[Any, Any]) -> Any:
    """A dict, list, tuple or named tuple like `container`, with other items."""
    if isinstance(container, Mapping):
        return items
    if _is_named_tuple(container):
        return type(container)._make(items.values())
    if hasattr(container, "_fields"):  # a named tuple that is written out by hand
        return type(container)(*items.values())
    return (list if isinstance(container, list) else tuple)(items.values())


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_make")


def walk(value: Any, is_leaf: LeafTest = None) -> Iterator[tuple[KeyPath, Any]]:
    """Every node with its path, each container before its items."""
    pending: list[tuple[KeyPath, Any]] = [((), value)]
    while pending:
        path, node = pending.pop()
        yield path, node
        if items := children(node, is_leaf):
            pending += reversed([((*path, key), item) for key, item in items.items()])


def fold(
    value: Any,
    leaf: Callable[[Any, KeyPath], Any],
    branch: Callable[[Any, dict[Any, Any]], Any] = rebuild,
    is_leaf: LeafTest = None,
    path: KeyPath = (),
) -> Any:
    """Replaces each leaf by `leaf(value, path)`, and each container by `branch(old, new_items)`."""
    items = children(value, is_leaf)
    if items is None:
        return leaf(value, path)
    folded = {key: fold(item, leaf, branch, is_leaf, (*path, key)) for key, item in items.items()}
    return branch(value, folded)


def map_leaves(value: Any, replace: Callable[[Any], Any], is_leaf: LeafTest = None) -> Any:
    """A copy of the tree with each leaf replaced, in order."""
    if is_leaf is None and type(value) in (tuple, list):
        return type(value)([map_leaves(item, replace) for item in value])
    items = children(value, is_leaf)
    if items is None:
        return replace(value)
    return rebuild(value, {key: map_leaves(item, replace, is_leaf) for key, item in items.items()})


def leaves(value: Any, is_leaf: LeafTest = None) -> list[Any]:
    found: list[Any] = []
    _add_leaves((value,), is_leaf, found)
    return found


def _add_leaves(nodes: Iterable[Any], is_leaf: LeafTest, found: list[Any]) -> None:
    for node in nodes:
        if is_leaf is None and type(node) in (tuple, list):  # a trace walks thousands of these
            _add_leaves(node, None, found)
        elif (items := children(node, is_leaf)) is None:
            found.append(node)
        else:
            _add_leaves([item for _, item in items.items()], is_leaf, found)


def name_of(path: KeyPath, separator: str = ".") -> str:
    return separator.join(map(str, path))
