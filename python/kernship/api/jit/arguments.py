"""One call of a jitted function, taken apart into what may vary and what a variant fixes."""

import enum
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..._native import Leaf
from ...errors import Site, refusal

# None of these can change behind a variant's back, short of editing a function or a class.
_IMMUTABLE = (
    *(type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size),
    *(torch.memory_format, type, types.FunctionType, types.BuiltinFunctionType),
)


def _is_fixed(value: object) -> bool:
    if isinstance(value, _IMMUTABLE):
        return True
    triton = sys.modules.get("triton")
    return triton is not None and isinstance(value, triton.language.dtype | triton.KernelInterface)


def rebuilt(value: Any, name: str, leaf: Callable[[Any, str], Any]) -> Any:
    """A copy of nested tuples, lists and dicts, with `leaf` applied to everything else."""
    kind = type(value)
    if kind is dict:
        return {key: rebuilt(item, f"{name}_{key}", leaf) for key, item in value.items()}
    named = isinstance(value, tuple) and hasattr(kind, "_make")
    if named or kind in (tuple, list):
        items = [rebuilt(item, f"{name}_{i}", leaf) for i, item in enumerate(value)]
        return kind._make(items) if named else kind(items)
    return leaf(value, name)


def is_foreign(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not isinstance(value, torch.Tensor)


class Arguments:
    """`leaves` are the tensors and numbers, and `model` is the call with a Leaf in their places."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.function, self.keywords = function, tuple(kwargs)
        self.leaves: list[Any] = []
        self.names: list[str] = []
        self.kinds: list[Leaf] = []
        self.labels = [*_positional_names(function, len(args)), *kwargs]
        values = zip((*args, *kwargs.values()), self.labels, strict=True)
        self.model = tuple(rebuilt(value, name, self._leaf) for value, name in values)

    def _leaf(self, value: Any, name: str) -> Any:
        value = value.item() if isinstance(value, np.integer | np.floating | np.bool_) else value
        if isinstance(value, torch.Tensor) or is_foreign(value):
            kind = Leaf.Tensor
        elif type(value) in (float, torch.SymFloat):
            kind = Leaf.Float
        elif isinstance(value, torch.SymInt) or (type(value) is int and abs(value) < 2**62):
            kind = Leaf.Int
        elif _is_fixed(value):
            return value
        else:
            raise refusal(
                f"{name} is a {type(value).__name__}, which could change without kernship.jit "
                "noticing. Pass tensors, numbers, strings, dtypes, enums, functions, None, and "
                "tuples, lists and dicts of those"
            )
        name = re.sub(r"\W", "_", name)
        while name in self.names or not name.isidentifier():
            name = f"_{name}"
        self.leaves.append(value)
        self.names.append(name)
        self.kinds.append(kind)
        return kind

    def positions(self, *kinds: Leaf) -> list[int]:
        return [i for i, kind in enumerate(self.kinds) if kind in kinds]

    def filled(self, leaves: Iterable[Any]) -> tuple[Any, ...]:
        """The positional arguments and then the keywords' values, with these leaves."""
        remaining = iter(leaves)
        values = rebuilt(self.model, "", lambda x, _: next(remaining) if type(x) is Leaf else x)
        return tuple(values)

    def fixing(self, positions: Collection[int]) -> tuple[Any, ...]:
        """The model, with the values of some leaves in place."""
        return self.filled(
            self.leaves[i] if i in positions else kind for i, kind in enumerate(self.kinds)
        )

    def apply(self, function: Callable[..., Any], leaves: Iterable[Any]) -> Any:
        """Call `function` as this call was spelled."""
        return self._call(function, self.filled(leaves))

    def _call(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        count = len(values) - len(self.keywords)
        return function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))

    def flat_function(self) -> Callable[..., Any]:
        """The wrapper as a function of the leaves."""

        def flat(*leaves: Any) -> Any:
            values = self.filled(leaves)
            before = rebuilt(values, "", lambda x, _: id(x))
            result = self._call(self.function, values)
            if rebuilt(values, "", lambda x, _: id(x)) != before:
                code = getattr(inspect.unwrap(self.function), "__code__", None)
                raise refusal(
                    "this changes a list or dict that it is given, which would not happen in later "
                    "calls; return the values instead",
                    code and Site(code.co_filename, code.co_firstlineno),
                )
            return result

        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in self.names]
        vars(flat).update(
            __wrapped__=inspect.unwrap(self.function), __signature__=inspect.Signature(parameters)
        )
        return flat

    def text(self, model: tuple[Any, ...]) -> str:
        """A model of this call, for a person to read."""
        shown = rebuilt(model, "", lambda x, _: _Text(x.name) if type(x) is Leaf else x)
        return ", ".join(f"{n}={value!r}" for n, value in zip(self.labels, shown, strict=True))


class _Text(str):
    __repr__ = str.__str__


def identity(value: Any) -> object:
    """Equal for two models exactly when the extension could not tell them apart."""
    if isinstance(value, dict):
        return dict, *map(identity, value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(identity, value)
    return type(value), repr(value) if isinstance(value, float) else value


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        signature = inspect.Signature()
    plain = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [p.name for p in signature.parameters.values() if p.kind in plain]
    return [names[i] if i < len(names) else f"argument{i}" for i in range(count)]
