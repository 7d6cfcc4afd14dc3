"""Checks parsed JSON against type annotations."""

import typing
from typing import Any


def fits(value: object, hint: Any) -> bool:
    """Whether `value` has the type `hint`: a plain type, or a list, dict or TypedDict of such."""
    if isinstance(hint, typing.TypeAliasType):
        return fits(value, hint.__value__)
    if typing.is_typeddict(hint):
        hints = typing.get_type_hints(hint)
        return isinstance(value, dict) and all(fits(value.get(k), h) for k, h in hints.items())
    origin = typing.get_origin(hint)
    if origin is None:
        return hint is Any or type(value) is hint
    if not isinstance(value, origin):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(fits(item, typing.get_args(hint)[-1]) for item in items)
