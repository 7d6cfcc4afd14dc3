"""How Python arguments and results map onto an op's flat lists of tensors and scalars.

A tree is JSON: {"tensor": i}, {"scalar": i}, {"constant": text}, {"tuple": [...]}, {"list": [...]}
or {"dict": {...}}.
"""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from ..errors import refusal

type Tree = dict[str, Any]

CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
MAX_DEPTH = 64
_CONTENTS = {
    "tensor": int,
    "scalar": int,
    "constant": str,
    "tuple": list,
    "list": list,
    "dict": dict,
}


def tree_of(value: object, name: str, leaf: Callable[[Any, str], Tree], depth: int = 0) -> Tree:
    if depth > MAX_DEPTH:
        raise refusal(f"{name} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise refusal(f"the keys of {name} must be strings")
        return {"dict": {k: tree_of(v, f"{name}.{k}", leaf, depth + 1) for k, v in value.items()}}
    if isinstance(value, tuple | list):
        items = [tree_of(item, f"{name}.{i}", leaf, depth + 1) for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    return leaf(value, name)


def constant(value: object) -> Tree:
    return {"constant": repr(value)}


def literal(text: str) -> object:
    """Parses, and never runs, the repr of a plain value. Raises ValueError for any other text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"{text[:80]!r} is not a literal") from None


def check_trees(arguments: object, result: object, signature: _native.OpData) -> None:
    """Raises ValueError unless trees that were read from a file describe calls of `signature`."""
    if not isinstance(arguments, dict):
        raise ValueError("the arguments have no names")
    given = [leaf for tree in arguments.values() for leaf in _leaves_of(tree)]
    kinds = (_native.SymbolKind.IntScalar, _native.SymbolKind.FloatScalar)
    scalars = sum(symbol.kind in kinds for symbol in signature.symbols)
    for wanted, count in (("tensor", len(signature.inputs)), ("scalar", scalars)):
        if [content for kind, content in given if kind == wanted] != [*range(count)]:
            raise ValueError(f"the arguments are not the {count} {wanted}s of the signature")
    outputs = range(len(signature.outputs))
    for kind, content in _leaves_of(result):
        if kind == "constant":
            literal(content)
        elif kind != "tensor" or content not in outputs:
            raise ValueError("the result is not made of the signature's outputs")


def _leaves_of(tree: object, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
    if not isinstance(tree, dict) or len(tree) != 1:
        raise ValueError("a value is not of exactly one kind")
    ((kind, content),) = tree.items()
    if type(content) is not _CONTENTS.get(kind):
        raise ValueError(f"a value of the kind {kind[:80]!r} cannot be read")
    if not isinstance(content, list | dict):
        yield kind, content
        return
    for item in content.values() if isinstance(content, dict) else content:
        yield from _leaves_of(item, depth + 1)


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
        return literal(content)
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
