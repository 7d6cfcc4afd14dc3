"""Lets traced code see which config an autotuner chose, as it can after an eager launch.

An op may hold several configs for one launch. Code that uses the choice, for example to size the
next launch, must therefore be traced once for each.
"""

import dis
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ...errors import is_user_file, refusal
from ...support.patching import Patches
from . import internals

_STORES = {"STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR"}
_MUTATORS = {"add", "append", "extend", "insert", "setattr", "setdefault", "update", "__setitem__"}


def keeps_config(grid: Any) -> bool:
    """Whether a grid function may store what it is told, which includes the config's settings."""
    while isinstance(grid, functools.partial):
        grid = grid.func
    if (code := getattr(grid, "__code__", None)) is None:
        return callable(grid)
    stores = (op for op in dis.get_instructions(code) if op.opname in _STORES)
    return not _MUTATORS.isdisjoint(code.co_names) or any(
        op.opname != "STORE_DEREF" or op.argval in code.co_freevars for op in stores
    )


def answer_queries(patches: Patches, chosen: dict[Any, Callable[[], Any]]) -> None:
    """Make `best_config` give `chosen[tuner]()` once a tuner has been launched in this trace."""
    thread = threading.get_ident()

    def refuse_cache(_: Any) -> Any:
        raise refusal("an autotuner's cache is not filled during a capture; read its best_config")

    def attribute(name: str, traced: Callable[[Any], Any]) -> property:
        def get(tuner: Any) -> Any:
            by_user = is_user_file(sys._getframe(1).f_code.co_filename)
            if by_user and threading.get_ident() == thread and tuner in chosen:
                return traced(tuner)
            if name not in vars(tuner):
                raise AttributeError(f"{type(tuner).__name__!r} object has no attribute {name!r}")
            return vars(tuner)[name]

        return property(get, lambda tuner, value: vars(tuner).update({name: value}))

    patches.set(internals.Autotuner, "best_config", attribute("best_config", lambda t: chosen[t]()))
    patches.set(internals.Autotuner, "cache", attribute("cache", refuse_cache))
