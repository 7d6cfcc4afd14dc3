"""One call of a jitted function, taken apart into what may vary and what a variant fixes."""

import enum
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ... import emulation
from ..._native import Leaf
from ...errors import ArgumentTypeError, Error, Site, refusal
from ...runtime import containers
from ...support import trees
from ...tracing.state.errors import SideEffectError
from ...tracing.state.guards import StateGuard
from ...tracing.state.values import is_constant

# A variant's form holds values of these types as constants.
_IMMUTABLE = (
    *(type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size),
    *(torch.memory_format, type, types.BuiltinFunctionType),
)


def _is_fixed(value: object) -> bool:
    if isinstance(value, _IMMUTABLE):
        return True
    triton = sys.modules.get("triton")
    return triton is not None and isinstance(value, triton.language.dtype | triton.KernelInterface)


def _is_numpy_number(value: Any) -> bool:
    """Whether this is a NumPy scalar that may vary between calls, as Python's numbers do."""
    is_integer = isinstance(value, np.integer) and value.dtype.kind in "iu"
    return type(value) in (np.float32, np.float64) or (is_integer and abs(int(value)) < 2**62)


def _check_key(key: object, path: trees.KeyPath) -> None:
    """A variant holds a dict's keys as constants, so they must be values that cannot change."""
    if isinstance(key, tuple | frozenset):
        for item in key:
            _check_key(item, path)
    elif not (_is_fixed(key) or is_constant(key) or inspect.isfunction(key)):
        raise refusal(
            f"{trees.name_of(path)} has a {type(key).__name__} in a key, which could change "
            "without kernship.jit noticing. Use numbers, strings, dtypes, enums or tuples of those",
            kind=ArgumentTypeError,
        )


def map_arguments(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Apply `replace` to each item in nested tuples, named tuples, lists and dicts.

    Any other subclass of a container counts as one item, since it may hold more than its elements.
    """
    return trees.map_leaves(value, replace, trees.is_custom)


def is_foreign(value: object) -> bool:
    """Whether the value is an array of another library that supports DLPack, such as CuPy."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, torch.Tensor | np.generic)


class Arguments:
    """The flattened arguments of one call.

    `leaves` are the tensors and numbers, which may vary between calls; `names` and `kinds` describe
    them. `pattern` is the template of the call: its positional and then its keyword values, with a
    `Leaf` kind in place of each leaf. Everything else in the template is a constant, or one of
    the `objects`, whose state a guard checks.
    """

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.function, self.keywords = function, tuple(kwargs)
        self.leaves: list[Any] = []
        self.names: list[str] = []
        self.kinds: list[Leaf] = []
        self.numpy_classes: dict[int, type] = {}  # of the leaves that were given as NumPy's numbers
        self.objects: list[tuple[trees.KeyPath, str]] = []  # see `RealCall`
        self.found: list[Any] = []  # by the guard of the variant that fits; see `StateGuard.find`
        self.why_python = ""  # set if the call has to run as Python
        # If a capture has just failed: its error, and a guard for the state that it failed in.
        self.failure: tuple[Error, StateGuard | None] | None = None
        self._given = (self.leaves, args, kwargs)
        self.labels = [*_positional_names(function, len(args)), *kwargs]
        # A NumPy array is a kernel's operand only under emulation, and not among tensors.
        self._takes_numpy = emulation.active_arch() is not None and not any(
            isinstance(leaf, torch.Tensor) for leaf in trees.leaves((args, kwargs), trees.is_custom)
        )
        values = zip((*args, *kwargs.values()), self.labels, strict=True)
        self.pattern = tuple(
            trees.fold(value, self._leaf, is_leaf=trees.is_custom, path=(name,))
            for value, name in values
        )
        for name, value in zip(self.labels, self.pattern, strict=True):
            for path, node in trees.walk(value):
                if isinstance(node, dict):
                    _check_key(tuple(node), (name, *path))

    def _leaf(self, value: Any, path: trees.KeyPath) -> Any:
        name = trees.name_of(path, "_")
        numpy_class = type(value) if _is_numpy_number(value) else None
        value = value.item() if numpy_class else value
        is_array = is_foreign(value) and (self._takes_numpy or not isinstance(value, np.ndarray))
        if isinstance(value, torch.Tensor) or is_array:
            kind = Leaf.Tensor
        elif type(value) in (float, torch.SymFloat):
            kind = Leaf.Float
        elif isinstance(value, torch.SymInt) or (type(value) is int and abs(value) < 2**62):
            kind = Leaf.Int
        else:
            if not is_constant(value):
                self.objects.append(((self.labels.index(path[0]), *path[1:]), trees.name_of(path)))
            return value
        name = re.sub(r"\W", "_", name)
        while name in self.names or not name.isidentifier():
            name = f"_{name}"
        if numpy_class:
            self.numpy_classes[len(self.leaves)] = numpy_class
        self.leaves.append(value)
        self.names.append(name)
        self.kinds.append(kind)
        return kind

    def positions(self, *kinds: Leaf) -> list[int]:
        return [i for i, kind in enumerate(self.kinds) if kind in kinds]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.leaves[i] for i in self.positions(Leaf.Tensor)]

    @property
    def values(self) -> tuple[Any, ...]:
        return self.filled(self.leaves)

    @property
    def given(self) -> tuple[Any, ...]:
        """Like `values`, but with the caller's own containers."""
        _, args, kwargs = self._given
        return (*args, *kwargs.values())

    def kind(self) -> Hashable:
        """Equal for calls that differ only in sizes, numbers and the state of objects."""
        parts = [
            x if is_constant(x) else type(x) for x in trees.leaves(self.pattern, trees.is_custom)
        ]
        return (
            self.keywords,
            torch.is_grad_enabled(),
            repr((parts, self.numpy_classes)),
            *((x.dtype, x.dim()) for x in self.tensors),
        )

    def sizes(self) -> Hashable:
        return (
            *(
                (x.shape, x.stride(), x.data_ptr() % 16) if torch.is_tensor(x) else x
                for x in self.leaves
            ),
        )

    def filled(self, leaves: Iterable[Any]) -> tuple[Any, ...]:
        """The positional arguments and then the keywords' values, with these leaves."""
        remaining = iter(leaves)
        values = map_arguments(self.pattern, lambda x: next(remaining) if type(x) is Leaf else x)
        return tuple(values)

    def fixing(self, positions: Collection[int]) -> tuple[Any, ...]:
        """`pattern` with the leaves at `positions` as constants, and `...` for any object."""
        model = self.filled(
            self.leaves[i] if i in positions else kind for i, kind in enumerate(self.kinds)
        )
        return tuple(map_arguments(model, lambda x: x if _is_fixed(x) or is_constant(x) else ...))

    def run_python(self) -> Any:
        """Call the function, with the caller's own containers unless `leaves` were replaced."""
        leaves, args, kwargs = self._given
        if leaves is self.leaves:
            return self.function(*args, **kwargs)
        return self.apply(self.function, self.leaves)

    def apply(self, function: Callable[..., Any], leaves: Iterable[Any]) -> Any:
        """Call `function` with these leaves, and with this call's nesting and keywords."""
        return self._call(function, self.filled(leaves))

    def _call(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        count = len(values) - len(self.keywords)
        return function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))

    def flat_function(self) -> Callable[..., Any]:
        """The user's function, adapted to take the leaves as its positional arguments."""

        def flat(*leaves: Any) -> Any:
            # If the code can tell a symbolic number from NumPy's, the rerun shows that.
            values = self.filled(
                self.numpy_classes[i](x) if i in self.numpy_classes and is_constant(x) else x
                for i, x in enumerate(leaves)
            )
            before = map_arguments(values, id)
            result = self._call(self.function, values)
            code = getattr(inspect.unwrap(self.function), "__code__", None)
            site = code and Site(code.co_filename, code.co_firstlineno)
            if map_arguments(values, id) != before:
                raise refusal(
                    "this changes a list or dict that it is given, which would not happen in later "
                    "calls; return the values instead",
                    site,
                    kind=SideEffectError,
                )
            nodes = (node for _, node in trees.walk(values, trees.is_custom))
            if containers.holds(result, {id(node) for node in nodes if type(node) in (list, dict)}):
                raise refusal(
                    "this returns a list or dict that it is given, and a copy would not be the "
                    "same object",
                    site,
                    kind=SideEffectError,
                )
            return result

        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in self.names]
        vars(flat).update(
            __wrapped__=inspect.unwrap(self.function), __signature__=inspect.Signature(parameters)
        )
        return flat

    def text(self, pattern: tuple[Any, ...]) -> str:
        """Format a template of this call, such as the result of `fixing`, for a message."""
        shown = map_arguments(
            pattern,
            lambda x: (
                _Text(x.name if type(x) is Leaf else "an object")
                if type(x) is Leaf or x is ...
                else x
            ),
        )
        return ", ".join(f"{n}={value!r}" for n, value in zip(self.labels, shown, strict=True))


class _Text(str):
    """A string whose repr has no quotes."""

    __repr__ = str.__str__


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        signature = inspect.Signature()
    plain = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [p.name for p in signature.parameters.values() if p.kind in plain]
    return [names[i] if i < len(names) else f"argument{i}" for i in range(count)]
