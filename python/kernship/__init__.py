"""Ship custom GPU kernels, unedited, to ONNX Runtime and C++.

Importing this package imports neither torch nor triton; the names that need them load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import errors as errors
from ._native import version as __version__
from .api.libraries import cmake_dir, library_path
from .errors import Error, VerificationError
from .runtime.op import Op
from .support.log import is_verbose, set_verbose

if TYPE_CHECKING:
    from .api.capture import capture
    from .api.compiled import Compiled
    from .api.compiler import compile
    from .api.emulate import emulate
    from .api.jit.decorator import jit
    from .api.jit.jitted import Jitted
    from .api.loading import extract_libs, load, run
    from .api.repository import model_repository
    from .frontends.cuda import cuda, first_of, strided, tensor_map
    from .runtime.timing import do_bench
    from .tracing.device import multiprocessors
    from .tracing.eager import target

_LAZY = {
    "Compiled": ".api.compiled",
    "Jitted": ".api.jit.jitted",
    "capture": ".api.capture",
    "compile": ".api.compiler",
    "cuda": ".frontends.cuda",
    "do_bench": ".runtime.timing",
    "emulate": ".api.emulate",
    "extract_libs": ".api.loading",
    "first_of": ".frontends.cuda",
    "jit": ".api.jit.decorator",
    "load": ".api.loading",
    "model_repository": ".api.repository",
    "multiprocessors": ".tracing.device",
    "run": ".api.loading",
    "strided": ".frontends.cuda",
    "target": ".tracing.eager",
    "tensor_map": ".frontends.cuda",
}

__all__ = [
    "Compiled",
    "Error",
    "Jitted",
    "Op",
    "VerificationError",
    "__version__",
    "capture",
    "cmake_dir",
    "compile",
    "cuda",
    "do_bench",
    "emulate",
    "extract_libs",
    "first_of",
    "is_verbose",
    "jit",
    "library_path",
    "load",
    "model_repository",
    "multiprocessors",
    "run",
    "set_verbose",
    "strided",
    "target",
    "tensor_map",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'kernship' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
