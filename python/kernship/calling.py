"""How Python arguments and results map onto an op's flat lists of tensors and scalars.

A tree is JSON: {"tensor": i}, {"scalar": i}, {"constant": text}, {"tuple": [...]}, {"list": [...]}
or {"dict": {...}}.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .errors import refusal

type Tree = dict[str, Any]

CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


def tree_of(value: object, name: str, leaf: Callable[[Any, str], Tree]) -> Tree:
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise refusal(f"the keys of {name} must be strings")
        return {"dict": {key: tree_of(item, f"{name}.{key}", leaf) for key, item in value.items()}}
    if isinstance(value, tuple | list):
        items = [tree_of(item, f"{name}.{i}", leaf) for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    return leaf(value, name)


def constant(value: object) -> Tree:
    return {"constant": repr(value)}


def flatten(trees: Mapping[str, Tree], args: Sequence[object]) -> tuple[list[Any], list[Any]]:
    """The tensors and scalars in a call, checked against the arguments at capture."""
    if len(args) != len(trees):
        raise refusal(f"expected {len(trees)} arguments ({', '.join(trees)}), got {len(args)}")
    tensors: list[Any] = []
    scalars: list[Any] = []

    def visit(tree: Tree, value: Any, name: str) -> None:
        ((kind, content),) = tree.items()
        if kind == "tensor" and isinstance(value, torch.Tensor):
            tensors.append(value)
        elif kind == "scalar" and isinstance(value, int | float) and not isinstance(value, bool):
            if isinstance(value, int) and abs(value) >= 2**63:
                raise refusal(f"{name} is {value}, which does not fit 64 bits")
            scalars.append(value)
        elif kind == "constant":
            if not isinstance(value, CONSTANTS) or repr(value) != content:
                given = repr(value) if isinstance(value, CONSTANTS) else type(value).__name__
                raise refusal(
                    f"{name} was fixed to {content} at capture, got {given}. An integer can vary "
                    "if it is declared in dynamic_shapes"
                )
        elif kind == "dict" and isinstance(value, Mapping) and value.keys() == content.keys():
            for key, item in content.items():
                visit(item, value[key], f"{name}.{key}")
        elif kind in ("tuple", "list") and isinstance(value, tuple | list):
            if len(value) != len(content):
                raise refusal(f"{name} must have {len(content)} items, got {len(value)}")
            for i, item in enumerate(content):
                visit(item, value[i], f"{name}.{i}")
        else:
            wanted = f"dict with the keys {list(content)}" if kind == "dict" else kind
            raise refusal(f"{name} must be a {wanted}, got {type(value).__name__}")

    for (name, tree), value in zip(trees.items(), args, strict=True):
        visit(tree, value, name)
    return tensors, scalars


def unflatten(tree: Tree, tensors: Sequence[object]) -> Any:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "constant":
        return ast.literal_eval(content)
    if kind == "dict":
        return {key: unflatten(item, tensors) for key, item in content.items()}
    return (list if kind == "list" else tuple)(unflatten(item, tensors) for item in content)


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments with each leaf replaced, in the order of `tree_of`."""
    if isinstance(value, Mapping):
        return {key: substitute(item, replace) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [substitute(item, replace) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    return replace(value)


def leaves(value: object) -> list[Any]:
    found: list[Any] = []
    substitute(value, found.append)
    return found
