"""Loads an engine file. A large one is streamed, so that it is never whole in CPU memory."""

import io
import mmap
import os
from pathlib import Path
from typing import Any

from ..support import disk, settings

STREAM_BYTES = 2**31
_CHUNK_BYTES = 64 << 20


def deserialize(trt: Any, runtime: Any, path: Path) -> Any:
    """The engine in the file at `path`, or None if TensorRT rejects the file."""
    with disk.refusing_os_errors(f"read {path}"), path.open("rb") as file:
        size, forced = os.fstat(file.fileno()).st_size, settings.switch("STREAM_READER")
        if size == 0:
            return None
        if not (size >= STREAM_BYTES if forced is None else forced):
            return runtime.deserialize_cuda_engine(file.read())
        if hasattr(trt, "IStreamReaderV2"):
            return runtime.deserialize_cuda_engine(_seeking_reader(trt, file))
        if hasattr(trt, "IStreamReader"):
            return runtime.deserialize_cuda_engine(_plain_reader(trt, file))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return runtime.deserialize_cuda_engine(mapped)


def _seeking_reader(trt: Any, file: io.BufferedReader) -> Any:
    position = trt.SeekPosition
    origins = {position.SET: os.SEEK_SET, position.CUR: os.SEEK_CUR, position.END: os.SEEK_END}

    class Reader(trt.IStreamReaderV2):
        def read(self, size: int, stream: int) -> bytes:
            """Reads one chunk at most. TensorRT's bindings call again for the rest."""
            return file.read(min(size, _CHUNK_BYTES))

        def seek(self, offset: int, where: Any) -> bool:
            file.seek(offset, origins[where])
            return True

    return Reader()


def _plain_reader(trt: Any, file: io.BufferedReader) -> Any:
    class Reader(trt.IStreamReader):
        def read(self, size: int) -> bytes:
            return file.read(size)

    return Reader()
