"""Checksums of an export's files. They find accidents, and are no defence against tampering."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import _native
from ..errors import FormatError
from ..support import disk, interrupts

SUFFIX = ".checksum"
_CHUNK_BYTES = 16 << 20  # stored checksums depend on this size
# Reading takes longer than hashing, and only reading runs in parallel. More threads would wait.
_READERS = 4


def of_file(path: Path) -> str:
    """The XXH3 digest of the digests of the file's chunks."""
    with disk.refusing_os_errors(f"read {path}"), path.open("rb") as file:

        def of_chunk(start: int) -> str:
            return _native.digest(os.pread(file.fileno(), _CHUNK_BYTES, start))

        starts = range(0, os.fstat(file.fileno()).st_size, _CHUNK_BYTES)
        with interrupts.deferred(), ThreadPoolExecutor(_READERS) as pool:
            return _native.digest("".join(pool.map(of_chunk, starts)).encode())


def mismatch(path: Path) -> FormatError:
    return FormatError(
        f"{path} is corrupted or was edited: its checksum does not match; "
        "copy the file again, or export again"
    )


def check(path: Path, expected: str | None) -> None:
    """Raise FormatError unless the file has this checksum. None accepts any contents."""
    if expected is not None and of_file(path) != expected:
        raise mismatch(path)


def beside(path: Path) -> Path:
    """The file that holds the checksum of an engine.

    Engines are built after the manifest is written, and must stay as TensorRT wrote them.
    """
    return path.with_name(path.name + SUFFIX)


def check_engine(path: Path) -> None:
    """Raise FormatError if the engine does not match its checksum. Older engines have none."""
    if beside(path).exists():
        check(path, disk.read_bytes(beside(path)).decode(errors="replace"))
