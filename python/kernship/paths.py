"""The installed native files, and writing files safely."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from . import _native
from .errors import Error

_LIBRARIES = {"runtime": "libkernship.so", "onnxruntime": "libkernship_onnxruntime.so"}
_LIB_DIR = Path(_native.__file__).parent / "lib"


def library_path(kind: str) -> str:
    """The shared library for "runtime" (the C interface) or "onnxruntime" (the custom ops)."""
    if kind == "tensorrt":
        raise Error("this release of kernship has no TensorRT plugin")
    if kind not in _LIBRARIES:
        raise Error(f"there is no library {kind!r}; choose from {', '.join(_LIBRARIES)}")
    return str(_LIB_DIR / _LIBRARIES[kind])


def cmake_dir() -> str:
    """The value of kernship_DIR that lets CMake's find_package(kernship) succeed."""
    return str(_LIB_DIR / "cmake" / "kernship")


@contextlib.contextmanager
def refusing_os_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {doing}: {error.strerror or error}") from error


def read_bytes(path: Path) -> bytes:
    with refusing_os_errors(f"read {path}"):
        return path.read_bytes()


def write_bytes(path: Path, data: bytes) -> None:
    """Write beside the target and rename, so that a failure leaves an earlier file whole."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with refusing_os_errors(f"write {path}"):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
