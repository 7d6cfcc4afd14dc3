"""Reading and writing files, so that a failure leaves earlier files whole."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Buffer, Iterator
from pathlib import Path

from ..errors import Error, file_error


@contextlib.contextmanager
def refusing_os_errors(doing: str) -> Iterator[None]:
    """Turn an OSError in the block into a `FileError` that reads "cannot {doing}: ..."."""
    try:
        yield
    except Error:
        raise  # a FileError from within is an OSError too, and already names its file
    except OSError as error:
        raise file_error(doing, error) from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Hold an exclusive lock on a folder, after waiting for any live process that has it.

    Yields True, or False if the file system does not support such locks.
    """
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
    """Write to a temporary file and rename it, so that a failure leaves an earlier file intact."""
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    with refusing_os_errors(f"write {path}"):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
