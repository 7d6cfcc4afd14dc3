"""Reading and writing files, so that a failure or a power cut leaves earlier files whole."""

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Buffer, Iterator, Sequence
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Wait until the names in a folder are on the disk."""
    try:
        _sync(folder)
    except OSError as error:
        # Some network file systems cannot sync a folder, and a writable one may be unreadable.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, so that they outlast a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def publish(folder: Path, *groups: Sequence[Path]) -> None:
    """Move files into `folder` under their own names, so that they outlast a power cut.

    No file moves until all are on the disk, and each group's names are on the disk before the next
    group moves. So a file may refer to those of earlier groups.
    """
    for group in groups:
        for path in group:
            _sync(path)
    for group in groups:
        for path in group:
            path.replace(folder / path.name)
        sync_folder(folder)


@contextlib.contextmanager
def replacing(path: Path, synced: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which takes the place of `path` if the block succeeds.

    Without `synced`, a power cut may leave the file damaged.
    """
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    with refusing_os_errors(f"write {path}"):
        try:
            make_folder(path.parent)
            yield partial
            if synced:
                _sync(partial)
            partial.replace(path)
            if synced:
                sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: Buffer, synced: bool = True) -> None:
    """Write to a temporary file and rename it, so that a failure leaves an earlier file intact."""
    with replacing(path, synced) as partial:
        partial.write_bytes(data)
