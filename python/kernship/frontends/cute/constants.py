"""Fixes the symbolic numbers that the compiler would take for constants."""

import contextlib
import types
from typing import Any

import torch

from ...symbolic.numbers import SYMBOLIC
from .. import host
from ..data_pointer import DataPointer
from . import internals

_OPAQUE = (
    *(type, types.ModuleType, torch.Tensor, DataPointer, str, bytes, int, float, type(None)),
    *(internals.RuntimeTensor, internals.RuntimePointer, internals.Compiled),
    *internals.NUMERIC_CLASSES,
)


def fixed(value: Any, seen: dict[int, object] | None = None) -> Any:
    """Objects and closures are changed in place, each number to the value that it has on this path.

    A number that this misses fixes itself when the compiler asks for its value, or is rejected.
    """
    if isinstance(value, SYMBOLIC):
        return host.plain(value)
    seen = {} if seen is None else seen
    if isinstance(value, tuple):
        return rebuilt(value, [fixed(item, seen) for item in value])
    if isinstance(value, _OPAQUE) or id(value) in seen:
        return value
    seen[id(value)] = value
    if isinstance(value, dict | list):
        for key, item in [*(value.items() if isinstance(value, dict) else enumerate(value))]:
            if (new := fixed(item, seen)) is not item:
                value[key] = new
    elif isinstance(value, types.FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                if (new := fixed(old := cell.cell_contents, seen)) is not old:
                    cell.cell_contents = new
        value.__defaults__ = fixed(value.__defaults__, seen)
    elif isinstance(value, types.MethodType):
        fixed([value.__self__, value.__func__], seen)
    else:
        fixed(getattr(value, "__dict__", None), seen)
    return value


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    if all(new is old for new, old in zip(items, sequence, strict=True)):
        return sequence
    return getattr(sequence, "_make", type(sequence))(items)
