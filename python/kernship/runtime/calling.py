"""How Python arguments and results map onto an op's flat lists of tensors and scalars.

Ops and manifests store the structure of each as a `Tree`, which is JSON: {"tensor": index},
{"scalar": index}, {"constant": repr}, {"tuple": [...]}, {"list": [...]} or {"dict": {...}}. An
argument that is a named tuple is {"fields": {...}}, and `results` lists a result's other kinds.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from ..errors import ArgumentError, ArgumentTypeError, FormatError, GuardError, refusal
from ..support import spellings, trees
from . import demands, internals, keywords, results
from .containers import fields_of
from .results import MAX_DEPTH
from .results import Tree as Tree
from .results import literal as literal
from .sharing import Sharing

CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_WHAT_VARIES = {
    int: "An integer can vary if it is declared in dynamic_shapes",
    float: "A float can vary unless the code branches on it or an operator needs a constant",
}


def check_nesting(value: object, name: str) -> None:
    """Refuse a value whose structure a `Tree` cannot describe."""
    for path, node in trees.walk(value):
        where = trees.name_of((name, *path))
        if len(path) > MAX_DEPTH:
            raise refusal(f"{where} is nested more than {MAX_DEPTH} deep", kind=ArgumentError)
        if isinstance(node, Mapping) and not all(isinstance(key, str) for key in node):
            raise refusal(f"the keys of {where} must be strings", kind=ArgumentError)


def tree_of(value: object, name: str, leaf: Callable[[Any, str], Tree]) -> Tree:
    """Describe a nested argument as a `Tree`.

    `leaf` describes each leaf, given its value and a name such as "cache.0".
    """

    def branch(container: object, items: dict[Any, Tree]) -> Tree:
        if fields := fields_of(type(container)):
            return {"fields": dict(zip(fields, items.values(), strict=True))}
        kind = _kind_of(container)
        return {kind: items if kind == "dict" else [*items.values()]}

    check_nesting(value, name)
    tree: Tree = trees.fold(value, lambda x, path: leaf(x, trees.name_of((name, *path))), branch)
    return tree


def _kind_of(container: object) -> str:
    if isinstance(container, Mapping):
        return "dict"
    return "list" if isinstance(container, list) else "tuple"


def constant(value: object) -> Tree:
    return {"constant": repr(value)}


@dataclass(frozen=True)
class StoredLeaf:
    """A leaf of a decoded `Tree`."""

    kind: str  # "tensor", "scalar" or "constant"
    content: Any  # an index, or a constant's repr


class _StoredFields(tuple[Any, ...]):
    """A named tuple of a decoded `Tree`."""

    names: list[str]


def decode(tree: object, depth: int = 0) -> Any:
    """The nested argument that a `Tree` describes, with a `StoredLeaf` for each leaf.

    Raises ValueError for anything else, as a damaged file may hold.
    """
    kind, content = results.opened(tree, depth)
    if kind in ("tensor", "scalar", "constant"):
        return StoredLeaf(kind, content)
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(decode(item, depth + 1) for item in content)
    if kind not in ("dict", "fields"):
        raise ValueError(f"an argument of the kind {kind!r} cannot be read")
    decoded = {key: decode(item, depth + 1) for key, item in content.items()}
    if kind == "dict":
        return decoded
    fields = _StoredFields(decoded.values())
    fields.names = [*decoded]
    return fields


class Convention:
    """A calling convention: how the Python arguments and result of an op or export are nested.

    It flattens a call's arguments into tensors and scalars, and nests the outputs into the result.
    """

    def __init__(self, arguments: object, result: object, signature: _native.OpData) -> None:
        """`arguments` maps names to `Tree`s, and `result` is a `Tree`.

        Raises ValueError unless they match the inputs, scalars and outputs of `signature`.
        """
        if not isinstance(arguments, dict):
            raise ValueError("the arguments have no names")
        self.arguments = {name: decode(tree) for name, tree in arguments.items()}
        given = trees.leaves(self.arguments)
        kinds = (_native.SymbolKind.IntScalar, _native.SymbolKind.FloatScalar)
        scalars = sum(symbol.kind in kinds for symbol in signature.symbols)
        for wanted, count in (("tensor", len(signature.inputs)), ("scalar", scalars)):
            if [leaf.content for leaf in given if leaf.kind == wanted] != [*range(count)]:
                raise ValueError(f"the arguments are not the {count} {wanted}s of the signature")
        metadata = json.loads(signature.metadata or "{}")
        if not isinstance(metadata, dict):
            raise ValueError("the signature's metadata has no names")
        self.sharing = Sharing(metadata.get("sharing", []), signature)
        self.result_tree = result
        self.builder = results.builder(result, self.sharing.firsts)
        self._nodes = [*trees.walk(self.arguments)][1:]
        places = {path: getattr(node, "kind", "container") for path, node in self._nodes}
        self.demands = demands.read(metadata.get("demands", []), places)
        self.updated = metadata.get("updated", [])  # see `callee.check_updates`
        if not isinstance(self.updated, list) or not all(
            type(index) is int and 0 <= index < len(signature.inputs) for index in self.updated
        ):
            raise ValueError("the inputs that it updates cannot be read")
        self._takes_subclasses = "demands" not in metadata  # as a bare launch does

    @classmethod
    def of(cls, op: _native.OpData) -> "Convention":
        """The convention that is stored in an op's metadata."""
        if not op.metadata:
            raise refusal(f"op {op.name} is part of a model, and has no Python signature")
        try:
            stored = json.loads(op.metadata)
            return cls(stored["arguments"], stored["result"], op)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise refusal(
                f"the Python signature of op {op.name} is damaged: {error}", kind=FormatError
            ) from None

    def result(self, tensors: Sequence[object]) -> Any:
        return self.builder.build([*tensors])

    def in_order(self, args: Sequence[object], named: Mapping[str, object]) -> tuple[Any, ...]:
        """The arguments of a call that has keywords, by position."""
        ordered = keywords.in_order(self.arguments, args, named)
        demands.check_keywords(self.demands, named)
        return ordered

    def flatten(self, args: Sequence[object]) -> tuple[list[Any], list[Any]]:
        """A call's tensors and scalars. Its structure and constants must match the example's."""
        if len(args) != len(self.arguments):
            names = ", ".join(self.arguments)
            raise refusal(
                f"expected {len(self.arguments)} arguments ({names}), got {len(args)}",
                kind=ArgumentTypeError,
            )
        found: dict[str, list[Any]] = {"tensor": [], "scalar": [], "constant": []}
        parts: dict[trees.KeyPath, Any] = {(): dict(zip(self.arguments, args, strict=True))}
        for path, expected in self._nodes:
            value = parts[path] = parts[path[:-1]][path[-1]]
            if isinstance(expected, StoredLeaf):
                value = spellings.plain(value)
                _check_leaf(expected, value, path)
                found[expected.kind].append(value)
                if expected.kind == "tensor" and not self._takes_subclasses:
                    _check_tensor_class(value, path)
            else:
                _check_container(expected, value, path)
        demands.check(self.demands, parts)
        return found["tensor"], found["scalar"]


def _check_leaf(expected: StoredLeaf, value: object, path: trees.KeyPath) -> None:
    if expected.kind == "constant":
        if not isinstance(value, CONSTANTS) or repr(value) != expected.content:
            given = repr(value) if isinstance(value, CONSTANTS) else type(value).__name__
            raise refusal(
                f"{trees.name_of(path)} was fixed to {expected.content} at capture, got {given}. "
                + _WHAT_VARIES.get(type(value), "Only tensors and numbers can vary"),
                kind=GuardError,
            )
    elif expected.kind == "tensor":
        if not isinstance(value, torch.Tensor):
            raise _wrong_type("tensor", value, path)
    elif not isinstance(value, int | float) or isinstance(value, bool):
        raise _wrong_type("scalar", value, path)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise refusal(
            f"{trees.name_of(path)} is {value}, which does not fit 64 bits", kind=ArgumentError
        )


def _check_tensor_class(tensor: torch.Tensor, path: trees.KeyPath) -> None:
    if internals.may_change_functions(tensor) and not internals.has_dispatch(tensor):
        raise refusal(
            f"{trees.name_of(path)} is a {type(tensor).__name__}, whose __torch_function__ a call "
            "would not run; pass its .as_subclass(torch.Tensor)",
            kind=ArgumentTypeError,
        )


def _check_container(expected: Any, value: object, path: trees.KeyPath) -> None:
    if isinstance(expected, dict):
        if not isinstance(value, Mapping) or value.keys() != expected.keys():
            raise _wrong_type(f"dict with the keys {[*expected]}", value, path)
        # The code may have read the values by key or in turn, and a trace does not show which.
        _check_names("keys", [*expected], [*value], path)
    elif not isinstance(value, tuple | list):
        raise _wrong_type(_kind_of(expected), value, path)
    elif isinstance(expected, _StoredFields) and (fields := fields_of(type(value))):
        _check_names("fields", expected.names, fields, path)
    elif len(value) != len(expected):
        raise refusal(
            f"{trees.name_of(path)} must have {len(expected)} items, got {len(value)}",
            kind=GuardError,
        )


def _check_names(what: str, expected: list[str], given: list[Any], path: trees.KeyPath) -> None:
    if given != expected:
        raise refusal(
            f"{trees.name_of(path)} must have the {what} {expected} in this order, as in the "
            f"example, got {given}",
            kind=GuardError,
        )


def _wrong_type(wanted: str, value: object, path: trees.KeyPath) -> Exception:
    given = f"one with {[*value]}" if isinstance(value, Mapping) and "dict" in wanted else None
    return refusal(
        f"{trees.name_of(path)} must be a {wanted}, got {given or type(value).__name__}",
        kind=ArgumentTypeError,
    )
