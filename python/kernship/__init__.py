"""Ship custom GPU kernels, unedited, to ONNX Runtime and C++.

Importing this package imports neither torch nor triton; the names that need them load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._native import version as __version__
from .errors import Error, VerificationError
from .log import is_verbose, set_verbose
from .op import Op
from .paths import cmake_dir, library_path

if TYPE_CHECKING:
    from .emulation import emulate
    from .export.compiler import compile
    from .serving.compiled import Compiled, extract_libs, load, run
    from .tracing.eager import target
    from .tracing.function import capture

_LAZY = {
    "Compiled": ".serving.compiled",
    "capture": ".tracing.function",
    "compile": ".export.compiler",
    "emulate": ".emulation",
    "extract_libs": ".serving.compiled",
    "load": ".serving.compiled",
    "run": ".serving.compiled",
    "target": ".tracing.eager",
}

__all__ = [
    "Compiled",
    "Error",
    "Op",
    "VerificationError",
    "__version__",
    "capture",
    "cmake_dir",
    "compile",
    "emulate",
    "extract_libs",
    "is_verbose",
    "library_path",
    "load",
    "run",
    "set_verbose",
    "target",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'kernship' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
