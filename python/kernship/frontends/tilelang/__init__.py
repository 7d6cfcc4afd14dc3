"""The TileLang front end."""

from collections.abc import Callable
from typing import Any

from ..plugins import FrontEnd, Watch


def _watch(trace: Watch) -> None:
    from .watcher import TileLangWatcher

    TileLangWatcher(trace).start()


def _wrap(given: object) -> Callable[..., Any] | None:
    from .naming import named

    return named(given)


FRONT_END = FrontEnd(
    "TileLang",
    "tilelang",
    ">=0.1.16,<0.1.17",
    "kernship[tilelang]",
    ("tilelang", "tvm", "tvm_ffi", "z3"),
    _watch,
    _wrap,
)
