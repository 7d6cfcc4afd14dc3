"""Turns the ordinary ways to write a path, a number or a list of names into one form each.

In each function, `what` is the argument's name, for messages.
"""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, refusal

BACKENDS = ("native", "onnx", "tensorrt")


def path(given: object, what: str) -> Path:
    """A path from text, bytes or a path object. A leading `~` is the home folder."""
    if not isinstance(given, str | bytes | os.PathLike):
        raise refusal(f"{what} must be a path, got {type(given).__name__}", kind=ArgumentTypeError)
    text = os.fsdecode(given)
    if b"\0" in _encoded(text, what):
        raise refusal(f"{what} is {text!r}, but a path has no null character", kind=ArgumentError)
    # Unlike Path.expanduser, this keeps a name such as "~draft" if there is no such user.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _encoded(text: str, what: str) -> bytes:
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        raise refusal(
            f"{what} is {text!a}, which the file system cannot encode", kind=ArgumentError
        ) from None


def plain(value: Any) -> Any:
    """The Python number, bool or string that a NumPy scalar holds. Other values are unchanged."""
    numpy = sys.modules.get("numpy")  # a program that never imported it has none of its scalars
    if numpy is None or not isinstance(value, numpy.generic):
        return value
    kind = {"b": bool, "i": int, "u": int, "f": float, "U": str}.get(value.dtype.kind)
    return kind(value) if kind else value


def integer(given: object, what: str, least: int) -> int:
    """A whole number of at least `least`, which may be written as a float such as 1e4."""
    value = plain(given)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**63:
        raise refusal(
            f"{what} must be a whole number of at least {least} that fits 64 bits, got {given!r}",
            kind=ArgumentError,
        )
    return int(value)


def amount(given: object, what: str) -> float:
    """A finite number that is not negative, such as a duration or a tolerance."""
    value = plain(given)
    if (
        not isinstance(value, int | float)
        or isinstance(value, bool)
        or not 0 <= value <= sys.float_info.max
    ):
        raise refusal(
            f"{what} must be a finite number that is not negative, got {given!r}",
            kind=ArgumentError,
        )
    return float(value)


def items(given: object) -> list[Any]:
    """The items of a collection, or one value as a list of one.

    Text is split at commas, semicolons and spaces, so "a, b" and ["a", "b"] are the same.
    """
    is_one = isinstance(given, str | bytes) or getattr(given, "ndim", None) == 0
    found: list[Any] = []
    for item in given if isinstance(given, Iterable) and not is_one else [given]:
        found += re.findall(r"[^,;\s]+", item) if isinstance(item, str) else [plain(item)]
    return found


def backend(given: object) -> str:
    name = given.strip().lower() if isinstance(given, str) else ""
    if name not in BACKENDS:
        raise refusal(
            f"unknown back end {given!r}; use 'native', 'onnx' or 'tensorrt'", kind=ArgumentError
        )
    return name


def backends(given: object) -> list[str]:
    """One back end or several, and never none."""
    return [*map(backend, items(given) or [""])]
