"""Checksums of an export's files. They find accidents, and are no defence against tampering."""

import glob
import os
import re
from collections.abc import Buffer, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import _native
from ..errors import FormatError
from ..support import disk, interrupts

_ENGINE_DIGITS = 16  # more could make the longest name too long for a file
_ENGINE_NAME = re.compile(rf"\.([0-9a-f]{{{_ENGINE_DIGITS}}})\.engine$")
_CHUNK_BYTES = 16 << 20  # stored checksums depend on this size
# Reading takes longer than hashing, and only reading runs in parallel. More threads would wait.
_READERS = 4


def _of_chunks(size: int, read: Callable[[int], bytes]) -> str:
    """The XXH3 digest of the digests of the chunks, each of which `read` gives from its start."""
    with interrupts.deferred(), ThreadPoolExecutor(_READERS) as pool:
        digests = pool.map(lambda start: _native.digest(read(start)), range(0, size, _CHUNK_BYTES))
        return _native.digest("".join(digests).encode())


def of_file(path: Path) -> str:
    with disk.refusing_os_errors(f"read {path}"), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return _of_chunks(size, lambda start: os.pread(file.fileno(), _CHUNK_BYTES, start))


def mismatch(path: Path) -> FormatError:
    return FormatError(
        f"{path} is corrupted or was edited: its checksum does not match; "
        "copy the file again, or export again"
    )


def check(path: Path, expected: str | None) -> None:
    """Raise FormatError unless the file has this checksum. None accepts any contents."""
    if expected is not None and of_file(path) != expected:
        raise mismatch(path)


def engine_name(stem: str, engine: Buffer) -> str:
    """The file name for an engine, which holds the start of its checksum.

    Engines are built after the manifest is written, and must stay as TensorRT wrote them. A file
    beside an engine could be left behind by a copy, whereas an engine is found only by its name.
    """
    data = memoryview(engine).cast("B")
    checksum = _of_chunks(len(data), lambda start: bytes(data[start : start + _CHUNK_BYTES]))
    return f"{stem}.{checksum[:_ENGINE_DIGITS]}.engine"


def engines_named(folder: Path, stem: str) -> list[Path]:
    """The engines with this stem, and last one whose name has no checksum."""
    checked = sorted(folder.glob(f"{glob.escape(stem)}.*.engine"))
    return [*filter(Path.is_file, (*checked, folder / f"{stem}.engine"))]


def check_engine(path: Path) -> None:
    """Raise FormatError if an engine lacks the checksum in its name. Older names have none."""
    if (match := _ENGINE_NAME.search(path.name)) and not of_file(path).startswith(match[1]):
        raise mismatch(path)
