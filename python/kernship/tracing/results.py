"""Describes what the traced code returned, so that a call can return the same again."""

import dataclasses
import itertools
import numbers
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from .. import emulation
from ..errors import Site, refusal
from ..ir.events import Returned, Trace
from ..runtime import containers, names, results
from ..runtime.results import Tree
from ..support import trees
from . import internals
from .complex import is_lazy
from .memory import Memory
from .path import TracePath

_LITERALS = (type(None), bool, int, float, complex, str, bytes)
_NAMED = (
    *(torch.dtype, torch.layout, torch.memory_format),
    *(types.FunctionType, types.BuiltinFunctionType),
)
_UNCHANGING = (tuple, frozenset)
# Our stand-ins for the user's objects mean nothing outside a trace.
_TRACING = ("kernship.tracing.", "kernship.frontends.")

# The classes of one capture's results, by name, fields and order of appearance. A class that the
# traced code itself defines is a new one in each run, and the first then stands for them all.
type ResultClasses = dict[object, type]


class ResultReader:
    """Reads one run's result into `trace.outputs` and `trace.result`.

    A jitted function's result is used only in this process, so it may hold more kinds of objects,
    and each tensor is one output. Otherwise each place that holds a tensor is an output, since that
    is what callers from other languages see.

    `lasting` numbers the objects that outlive a jitted call, and that it returns as they are.
    """

    def __init__(
        self,
        trace: Trace,
        path: TracePath,
        memory: Memory,
        resolved: Callable[[torch.Tensor], torch.Tensor],
        classes: ResultClasses,
        site: Site,
        jitted: bool,
        lasting: Callable[[Any], int | None],
    ) -> None:
        self._lasting = lasting
        self._trace, self._path, self._memory, self._resolved = trace, path, memory, resolved
        self._classes, self._site, self._jitted = classes, site, jitted
        self._tensors: list[torch.Tensor] = []  # one for each output
        self._first: dict[int, int] = {}  # the first output of each tensor, by its id
        self._finished: list[Any] = []  # the containers, in the order that "again" counts them
        self._numbers: dict[int, int] = {}  # positions in `_finished`, by id
        self._kinds: dict[type, int] = {}
        self._leaves: list[Any] = []

    def read(
        self, result: Any, inputs: Sequence[torch.Tensor], reference: Trace | None
    ) -> list[Any]:
        """Returns the result's leaves, for the journal. `reference` is an earlier run's trace."""
        tree = self._tree(result, ("result",), self._jitted)
        objects: dict[int, int] = {}
        for number, tensor in enumerate((*inputs, *self._tensors)):
            objects.setdefault(id(tensor), number)
        changing = [x for x in self._finished if self._jitted and _can_change(x)]
        self._trace.result = Returned(tree, tuple(objects[id(t)] for t in self._tensors), changing)
        if self._jitted:
            self._check_lazy_views()
        earlier = {*map(id, reference.result.containers)} if reference else ()
        for kept in (container for container in changing if id(container) in earlier):
            self._refuse(
                ("result",),
                f"holds a {type(kept).__name__} that outlives the call, and a copy would not be "
                "the same object",
            )
        return self._leaves

    def _refuse(self, path: trees.KeyPath, reason: str) -> NoReturn:
        raise refusal(f"{trees.name_of(path)} {reason}", self._site)

    def _cannot_return(self, path: trees.KeyPath, kind: str) -> NoReturn:
        self._refuse(
            path,
            f"is a {kind}; only tensors, literals, dtypes and enums can be returned, and tuples, "
            "lists, dicts and dataclasses of those",
        )

    def _tree(self, value: Any, path: trees.KeyPath, once: bool) -> Tree:
        """With `once`, a tensor that is an output already does not become another."""
        if len(path) > results.MAX_DEPTH + 1:
            self._refuse(path, f"is nested more than {results.MAX_DEPTH} deep")
        if self._jitted and (position := self._position_of(value)) is not None:
            self._leaves.append(f"the object at {id(value):#x}")
            return {"found": position}
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path, once)
        if isinstance(value, internals.SYMBOLIC):
            if not self._jitted:
                self._cannot_return(path, "dynamic size")
            value = self._path.plain(value)
        if type(value) in _LITERALS:
            tree = {"constant": repr(value)}
            try:
                results.literal(repr(value))
            except ValueError:
                self._cannot_return(path, f"{type(value).__name__} that has no literal")
        elif isinstance(value, (type, *_NAMED)):
            name = self._name_of(value) if isinstance(value, type) else names.name_of(value)
            tree = {"named": name or self._cannot_return(path, "local function")}
        elif self._jitted and id(value) in self._numbers and _can_change(value):
            return {"again": self._numbers[id(value)]}
        else:
            tree = self._container(value, path, once)
            self._numbers[id(value)] = len(self._finished)
            self._finished.append(value)
            return tree
        self._leaves += tree.values()
        return tree

    def _position_of(self, value: Any) -> int | None:
        has_identity = _can_change(value) and not isinstance(value, (type, *_NAMED))
        return self._lasting(value) if has_identity else None

    def _tensor(self, tensor: torch.Tensor, path: trees.KeyPath, once: bool) -> Tree:
        if self._jitted and (extra := internals.added_to(self._memory.own(tensor))):
            self._refuse(path, f"is a tensor with {extra}, which a captured call would leave out")
        self._leaves.append(tensor)
        if once and id(tensor) in self._first:
            return {"tensor": self._first[id(tensor)]}
        self._first.setdefault(id(tensor), len(self._tensors))
        self._tensors.append(tensor)
        self._trace.outputs.append(self._memory.view(self._resolved(tensor)))
        return {"tensor": len(self._tensors) - 1}

    def _container(self, value: Any, path: trees.KeyPath, once: bool) -> Tree:
        if not self._jitted and isinstance(value, Mapping) and not isinstance(value, dict):
            value = {**value}
        kind = type(value)
        if (
            kind is torch.device and emulation.active_arch()
        ):  # the trace has pretended to be on a GPU
            value = torch.device("cpu")
        if kind in (tuple, list):
            items = (self._tree(item, (*path, i), once) for i, item in enumerate(value))
            return {kind.__name__: [*items]}
        if kind is dict and all(type(key) is str for key in value):
            return {"dict": self._by_name(value, path, once)}
        parts = None if kind.__module__.startswith(_TRACING) else containers.apart(value)
        if parts is None or not (self._jitted or _is_storable(value, parts)):
            self._cannot_return(path, kind.__name__)
        labels: Any = containers.fields_of(kind) or ()
        if isinstance(value, dict):
            labels = [label for key in parts.items[::2] for label in ("key", key)]
        labelled = zip(parts.items, itertools.chain(labels, itertools.count()), strict=False)
        if isinstance(value, numbers.Number | np.generic):
            # A trace has a symbol in place of NumPy's number, which its rerun must not pass for.
            self._leaves.append(kind.__name__)
        stored = {
            "class": self._name_of(kind),
            "base": parts.base,
            "fields": containers.fields_of(kind) or [],
            "items": [self._tree(item, (*path, label), once) for item, label in labelled],
            # Some classes of dicts repeat each item as an attribute.
            "attributes": self._by_name(parts.attributes, path, once or bool(parts.items)),
        }
        return {"object": stored}

    def _by_name(self, items: Mapping[str, Any], path: trees.KeyPath, once: bool) -> Tree:
        return {name: self._tree(item, (*path, name), once) for name, item in items.items()}

    def _name_of(self, kind: type) -> str:
        fields = containers.fields_of(kind)
        number = self._kinds.setdefault(kind, len(self._kinds))
        key = (kind.__module__, kind.__qualname__, str(fields), number)
        first = self._classes.setdefault(key, kind)
        if first is not kind and self._jitted and not fields:
            self._refuse(("result",), f"holds a {kind.__name__}, a class that each call defines")
        return names.name_of_class(first, keep=not self._jitted)

    def _check_lazy_views(self) -> None:
        """A lazily conjugated result is returned as a copy, which must not hide any sharing."""
        buffers = [self._memory.view(tensor).buffer for tensor in self._tensors]
        for tensor, buffer in zip(self._tensors, buffers, strict=True):
            if is_lazy(tensor) and (buffer.source or buffers.count(buffer) > 1):
                self._refuse(
                    ("result",),
                    "holds a lazily conjugated view of an argument or of another result; call "
                    ".resolve_conj() on it",
                )


def _can_change(container: object) -> bool:
    kind: Any = type(container)
    made_anew = containers.base_of(kind) != containers.VALUE
    return made_anew and not isinstance(container, _UNCHANGING)


def _is_storable(value: object, parts: containers.ObjectParts) -> bool:
    """Whether the object is plain data in a fixed order, and so of use without its class."""
    if parts.base == "object":
        return dataclasses.is_dataclass(value)
    return not isinstance(value, set | frozenset | torch.device)
