"""Puts a call's keyword arguments in the positions that an op or an export takes them at."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import ArgumentTypeError, refusal


def in_order(
    names: Collection[str], args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Any, ...]:
    """All of a call's arguments, in the order of `names`: the parameters that the example gave."""
    rest = [*names][len(args) :]
    for name in keywords:
        if name not in names:
            raise refusal(
                f"there is no argument {name}; the example had only ({', '.join(names)})",
                kind=ArgumentTypeError,
            )
        if name not in rest:
            raise refusal(
                f"{name} was given both by position and by keyword", kind=ArgumentTypeError
            )
    if missing := [name for name in rest if name not in keywords]:
        raise refusal(
            f"the call lacks {', '.join(missing)}; it must give all of ({', '.join(names)})",
            kind=ArgumentTypeError,
        )
    return (*args, *(keywords[name] for name in rest))
