"""`kernship.library_path` and `kernship.cmake_dir`."""

from ..errors import ArgumentError
from ..support.installation import LIB_DIR, ONNXRUNTIME_LIBRARY, RUNTIME_LIBRARY

_LIBRARIES = {"runtime": RUNTIME_LIBRARY, "onnxruntime": ONNXRUNTIME_LIBRARY}
_PLUGINS = ("tensorrt", "tensorrt-autoload")


def library_path(kind: str) -> str:
    """The shared library for "runtime" (the C interface), "onnxruntime" or "tensorrt".

    The TensorRT plugin is built at first use. Opening "tensorrt-autoload" registers it.
    """
    if kind in _PLUGINS:
        from ..tensorrt import plugin

        return str(plugin.libraries()[_PLUGINS.index(kind)])
    if kind not in _LIBRARIES:
        kinds = ", ".join((*_LIBRARIES, *_PLUGINS))
        raise ArgumentError(f"there is no library {kind!r}; choose from {kinds}")
    return str(_LIBRARIES[kind])


def cmake_dir() -> str:
    """The value of kernship_DIR that lets CMake's find_package(kernship) succeed."""
    return str(LIB_DIR / "cmake" / "kernship")
