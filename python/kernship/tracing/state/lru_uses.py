"""Describes a call of a `functools.lru_cache` function, so that it can be repeated."""

import builtins
import itertools
import math
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...symbolic.domain import Domain, Point
from ...symbolic.functions import Expr
from . import values
from .code import nested_codes
from .lru_entries import CallArguments

_MAX_DEPTH = 8
_ARITHMETIC = {name for name in dir(math) if not name.startswith("_")}
_ARITHMETIC |= {"math", "triton", "cdiv", "next_power_of_2", "bit_length", "itemsize"}
_ARITHMETIC |= {"min", "max", "abs", "int", "float", "bool", "round", "divmod", "sum", "len"}
_ARITHMETIC |= {"range", "tuple", "sorted", "next", "any", "all", "ValueError", "RuntimeError"}


@dataclass(frozen=True)
class Varying:
    """Stands for a symbolic number after its trace. `kind` is int, float or bool."""

    expr: Expr
    kind: type


@dataclass(frozen=True)
class CacheUse:
    """A call of `cached`, and the `outline` of its result. Both may hold `Varying` numbers."""

    cached: Any
    arguments: CallArguments
    result: Sequence[object]


def value_at(domain: Domain, point: Point, item: object) -> object:
    return item.kind(domain.value(item.expr, point) or 0) if type(item) is Varying else item


def outline(value: Any, depth: int = _MAX_DEPTH) -> Iterator[object]:
    """The classes and items in a value. An object with no `==` of its own is one item."""
    kind: Any = type(value)
    items: Sequence[object] | None = None
    if issubclass(kind, tuple | list):
        items = value
    elif issubclass(kind, dict):
        items = [*dict.items(value)]
    elif not (kind.__eq__ is object.__eq__ or issubclass(kind, torch.Tensor | type)):
        attributes = None if values.is_traced(value) else values.own_dict(value)
        items = [*attributes.items()] if attributes else None
    if items is None or not depth:
        yield value
    else:
        yield from (kind, len(items))
        for item in items:
            yield from outline(item, depth - 1)


def fits(result: object, expected: Sequence[object]) -> bool:
    """Whether `result` has the `expected` outline, or is the only item in it."""
    if len(expected) == 1 and result is expected[0]:
        return True
    return all(itertools.starmap(values.same, itertools.zip_longest(outline(result), expected)))


def is_arithmetic(function: Any) -> bool:
    """Whether a function can only compute with its arguments, so that no state affects it."""
    if type(function) is not types.FunctionType or function.__closure__:
        return False
    codes, scope = [function.__code__], function.__globals__
    for code in codes:
        codes += nested_codes(code)
    names = {name for code in codes for name in code.co_names}
    named = (scope.get(name, vars(builtins).get(name, math)) for name in names)
    modules = (getattr(value, "__module__", getattr(value, "__name__", None)) for value in named)
    defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
    is_known = names <= _ARITHMETIC and all(map(values.is_library, modules))
    return is_known and values.is_constant(defaults)
