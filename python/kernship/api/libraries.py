"""`kernship.library_path` and `kernship.cmake_dir`."""

from ..errors import ArgumentError, refusal
from ..support.installation import LIB_DIR, ONNXRUNTIME_LIBRARY, RUNTIME_LIBRARY

_LIBRARIES = {"runtime": RUNTIME_LIBRARY, "onnxruntime": ONNXRUNTIME_LIBRARY}
_PLUGINS = ("tensorrt", "tensorrt-autoload")


def library_path(kind: str) -> str:
    """The shared library for "runtime" (the C interface), "onnxruntime" or "tensorrt".

    The TensorRT plugin is built at first use. Opening "tensorrt-autoload" registers it.
    """
    known = (*_LIBRARIES, *_PLUGINS)
    if not isinstance(kind, str) or kind not in known:
        raise refusal(
            f"there is no library {kind!r}; choose from {', '.join(known)}", kind=ArgumentError
        )
    if kind in _PLUGINS:
        from ..tensorrt import plugin

        return str(plugin.libraries()[_PLUGINS.index(kind)])
    return str(_LIBRARIES[kind])


def cmake_dir() -> str:
    """The value of kernship_DIR that lets CMake's find_package(kernship) succeed."""
    return str(LIB_DIR / "cmake" / "kernship")
