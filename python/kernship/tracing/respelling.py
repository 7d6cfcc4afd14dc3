"""Other spellings of a call's arguments, which a probe gives to the code. See `leeway`."""

import collections
import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import sympy
import torch

from ..errors import is_user_file, refusal
from ..ir.events import Source
from ..support.trees import KeyPath
from .journal import DivergenceError

_NUMPY_INTEGERS = [np.dtype(code).type for code in "bBhHiIlLqQ"]
# The classes of NumPy's scalars that a call takes for each of Python's.
NUMPY_CLASSES: dict[type, Sequence[type]] = {
    bool: [np.bool_],
    int: _NUMPY_INTEGERS,
    float: [np.float16, np.float32, np.float64, np.longdouble, *_NUMPY_INTEGERS],
    str: [np.str_],
}


@dataclass(frozen=True)
class Respelling:
    """How a run's arguments differ from the example's. Tensors are given by their indices."""

    # The classes to make containers of, by their paths.
    containers: Mapping[KeyPath, type] = field(default_factory=dict)
    integers: Collection[sympy.Symbol] = ()  # run-time floats that are given as ints
    numpy: Mapping[KeyPath, type] = field(default_factory=dict)  # NumPy's classes for scalars
    same_as: Mapping[int, int] = field(default_factory=dict)  # tensors that are an earlier one
    other_flags: Collection[int] = ()  # tensors with the opposite requires_grad
    classes: Mapping[int, type] = field(default_factory=dict)  # of tensors
    shifted: Collection[Source] = ()  # tensors that lie further on in their storages
    text: str | None = None  # what str() gives for any tensor
    autocast: torch.dtype | None = None  # the call is made under autocast to this dtype
    keywords: int = 0  # how many of the last arguments are given by keyword

    def with_keywords(
        self, function: Callable[..., Any], arguments: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """A function that has the keyword arguments bound, followed by the other arguments."""
        if not self.keywords:
            return function, *arguments.values()
        # A call may give its keywords in any order, so they are reversed.
        items = [*arguments.items()]
        named = dict(reversed(items[-self.keywords :]))
        return functools.partial(function, **named), *dict(items[: -self.keywords]).values()


class Stranger:
    """A container that stands for those of all classes which export has not seen.

    The run ends as soon as the user's code asks something that such classes could answer in
    different ways.
    """

    @staticmethod
    def noticed() -> None:
        raise refusal("this depends on the class of an argument", kind=DivergenceError)

    def _asked(self) -> None:
        if is_user_file(sys._getframe(2).f_code.co_filename):
            Stranger.noticed()

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # which a match statement reads too
            Stranger._asked(self)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        self._asked()
        raise AttributeError(name)

    def __missing__(self, key: object) -> None:
        Stranger.noticed()

    def __eq__(self, other: object) -> bool:
        self._asked()
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        self._asked()
        return super().__ne__(other)

    def __hash__(self) -> int:
        return super().__hash__()


STRANGERS: dict[type, type] = {
    kind: type("Stranger", (Stranger, base), {"__module__": __name__})
    for kind, base in {list: list, tuple: tuple, dict: dict, Mapping: collections.UserDict}.items()
}


def named_stranger(fields: list[str]) -> type:
    """A stranger that is a named tuple with these fields."""
    base = cast(Callable[..., type], collections.namedtuple)("Fields", fields, rename=True)
    return type("Stranger", (Stranger, base), {"__module__": __name__})
