"""Makes a call's Python result from an op's outputs and the stored description of its structure.

The description is a `Tree`. Besides tensors, constants, tuples, lists and dicts, it may have:
- {"named": name}: a dtype, class or function, by its name from `names`.
- {"object": {"class", "base", "fields", "items", "attributes"}}: see `containers.ObjectParts`.
- {"again": n}: the very object that was the nth tuple, list, dict or object to be finished.
- {"found": n}: the nth of the objects that outlive a jitted call, and that its guard finds for it.
"""

import ast
import collections
import functools
from collections.abc import Sequence
from typing import Any, cast

from .. import _native
from ..errors import UnavailableError, refusal
from . import containers, names

type Tree = dict[str, Any]

MAX_DEPTH = 64
_CONTENTS: dict[str, type] = {
    **dict.fromkeys(("tensor", "scalar", "again", "found"), int),
    **dict.fromkeys(("constant", "named"), str),
    **dict.fromkeys(("tuple", "list"), list),
    **dict.fromkeys(("dict", "fields", "object"), dict),
}
_OBJECT = {"class": str, "base": str, "fields": list, "items": list, "attributes": dict}


def literal(text: str) -> object:
    """Parses, and never runs, the repr of a plain value. Raises ValueError for any other text."""
    try:
        return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"{text[:80]!r} is not a literal") from None


def opened(tree: object, depth: int) -> tuple[str, Any]:
    """The kind and the content of a `Tree`'s root. Raises ValueError if it is damaged."""
    if depth > MAX_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
    if not isinstance(tree, dict) or len(tree) != 1:
        raise ValueError("a value is not of exactly one kind")
    ((kind, content),) = tree.items()
    if type(content) is not _CONTENTS.get(kind):
        raise ValueError(f"a value of the kind {kind[:80]!r} cannot be read")
    return kind, content


def builder(tree: object, outputs: Sequence[int]) -> _native.Result:
    """What nests a list of outputs as `tree` says. Its tensor `i` is taken from `outputs[i]`.

    Raises ValueError if the tree is damaged.
    """
    return _native.Result(len(outputs), *recipe(tree, outputs, native=True))


def recipe(
    tree: object, outputs: Sequence[int], native: bool = False
) -> tuple[tuple[Any, ...], int]:
    """The steps of `builder`'s result, and the number of the value that it returns.

    With `native` they avoid Python code. Without, torch.compile can follow them.
    """
    steps = _Steps(outputs, native)
    root = steps.add(tree, 0)
    return tuple((maker, None if on is None else tuple(on)) for maker, on in steps.steps), root


class _Steps:
    """Turns a `Tree` into the steps of a `_native.Result`. Each method gives its value's number."""

    def __init__(self, outputs: Sequence[int], native: bool) -> None:
        self.steps: list[tuple[Any, list[int] | None]] = []
        self._outputs, self._native = outputs, native
        self._finished: list[int] = []

    def _step(self, maker: object, operands: list[int] | None = None) -> int:
        self.steps.append((maker, operands))
        return len(self._outputs) + len(self.steps) - 1

    def add(self, tree: object, depth: int) -> int:
        kind, content = opened(tree, depth)
        if kind == "constant":
            return self._step(literal(content))
        if kind == "named":
            found = names.find(content)
            return self._missing(content) if found is None else self._step(found)
        if kind == "found":
            return self._step(content, [])
        earlier = {"tensor": self._outputs, "again": self._finished}.get(kind, ())
        if kind in ("tuple", "list"):
            made = self._sequence(containers.BASES[kind], content, depth)
        elif kind == "dict":
            made = self._dict(content, depth)
        elif kind == "object":
            made = self._object(content, depth)
        elif content in range(len(earlier)):
            return int(earlier[content])
        else:
            raise ValueError("the result is not made of the signature's outputs")
        self._finished.append(made)
        return made

    def _sequence(self, kind: type, items: list[Any], depth: int) -> int:
        return self._step(kind, [self.add(item, depth + 1) for item in items])

    def _dict(self, items: dict[str, Any], depth: int) -> int:
        pairs = [(self._step(key), self.add(item, depth + 1)) for key, item in items.items()]
        return self._step(dict, [value for pair in pairs for value in pair])

    def _object(self, stored: dict[str, Any], depth: int) -> int:
        if {key: type(value) for key, value in stored.items()} != _OBJECT:
            raise ValueError("an object's description cannot be read")
        name, base, fields = stored["class"], stored["base"], stored["fields"]
        if base not in (*containers.BASES, containers.VALUE, containers.SEQUENCE):
            raise ValueError(f"an object of the kind {base[:80]!r} cannot be read")
        items = self._sequence(tuple, stored["items"], depth)
        parts = self.steps[-1][1] or []
        attributes = self._dict(stored["attributes"], depth)
        kind = names.find(name)
        if not (
            isinstance(kind, type)
            and (containers.base_of(kind), containers.fields_of(kind) or []) == (base, fields)
        ):
            if base == containers.VALUE:
                return self._missing(name)
            base = {containers.SEQUENCE: "tuple", "object": "SimpleNamespace"}.get(base, base)
            kind = _stand_in(name, base, tuple(map(str, fields)))
        if base in (containers.SEQUENCE, containers.VALUE):
            return self._step(kind, parts if base == containers.VALUE else [items])
        if base == "tuple" and not stored["attributes"]:
            return self._step(functools.partial(tuple.__new__, kind), [items])
        if self._native and containers.keeps_all_in_dicts(kind, base, stored["attributes"]):
            return self._filled(kind, containers.BASES[base], parts, attributes)
        return self._step(functools.partial(containers.together, kind, base), [items, attributes])

    def _filled(self, kind: type, base: Any, items: list[int], attributes: int) -> int:
        """Does as `containers.together`, in steps that run no Python code."""
        made = self._step(base.__new__, [self._step(kind)])
        for key, item in zip(items[::2], items[1::2], strict=True):
            self._step(base.__setitem__, [made, key, item])
        self._step(dict.update, [self._step(vars, [made]), attributes])
        return made

    def _missing(self, name: str) -> int:
        """A step that fails, so that an export can be inspected even where it cannot be called."""

        def fail() -> None:
            module, _, path = name.partition("#")[0].partition(":")
            raise refusal(
                f"the result holds {path} from the module {module}, which this process does not "
                "have; import that module before you load the op or export",
                kind=UnavailableError,
            )

        return self._step(fail, [])


@functools.cache
def _stand_in(name: str, base: str, fields: tuple[str, ...]) -> type:
    """A class that holds the same items and attributes as one that this process does not have."""
    parent = containers.BASES[base]
    if fields and parent is tuple:
        parent = cast(Any, collections.namedtuple)("Fields", fields, rename=True)
    return type(name.partition("#")[0].rpartition(":")[2].rpartition(".")[2], (parent,), {})
