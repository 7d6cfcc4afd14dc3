"""The front end for TVM's TIRx."""

import sys
from collections.abc import Callable
from typing import Any

from ..plugins import FrontEnd, Watch


def _is_apaches() -> bool:
    """TileLang imports a fork under the same name."""
    return "3rdparty" not in str(sys.modules["tvm"].__file__).split("/")[-5:]


def _watch(trace: Watch) -> None:
    if _is_apaches():
        from .watcher import TirxWatcher

        TirxWatcher(trace).start()


def _wrap(given: object) -> Callable[..., Any] | None:
    if not _is_apaches():
        return None
    from .functions import Wrapper, functions_in

    found = functions_in(given)
    return Wrapper(found) if found else None


FRONT_END = FrontEnd(
    "TIRx", "apache-tvm", ">=0.27,<0.28", "kernship[tirx]", ("tvm", "tvm_ffi"), _watch, _wrap
)
