"""The installed native files, and writing files safely."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Buffer, Iterator
from pathlib import Path

from .. import _native
from ..errors import Error

_LIBRARIES = {"runtime": "libkernship.so", "onnxruntime": "libkernship_onnxruntime.so"}
_PLUGINS = ("tensorrt", "tensorrt-autoload")
LIB_DIR = Path(_native.__file__).parent / "lib"


def library_path(kind: str) -> str:
    """The shared library for "runtime" (the C interface), "onnxruntime" or "tensorrt".

    The TensorRT plugin is built at first use. Opening "tensorrt-autoload" registers it.
    """
    if kind in _PLUGINS:
        from ..tensorrt import plugin

        return str(plugin.libraries()[_PLUGINS.index(kind)])
    if kind not in _LIBRARIES:
        kinds = ", ".join((*_LIBRARIES, *_PLUGINS))
        raise Error(f"there is no library {kind!r}; choose from {kinds}")
    return str(LIB_DIR / _LIBRARIES[kind])


def cmake_dir() -> str:
    """The value of kernship_DIR that lets CMake's find_package(kernship) succeed."""
    return str(LIB_DIR / "cmake" / "kernship")


@contextlib.contextmanager
def refusing_os_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {doing}: {error.strerror or error}") from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Waits until no live process holds it. Yields False on a file system without such locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    held = False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held = True
        yield held
    finally:
        if held:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(descriptor)


def read_bytes(path: Path) -> bytes:
    with refusing_os_errors(f"read {path}"):
        return path.read_bytes()


def write_bytes(path: Path, data: Buffer) -> None:
    """Write beside the target and rename, so that a failure leaves an earlier file whole."""
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    with refusing_os_errors(f"write {path}"):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
