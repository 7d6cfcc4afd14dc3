"""What a CUDA compiler gives, and its cache on disk."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

from .. import _native
from ..errors import Error
from ..support import disk as paths
from ..support import log, settings


@dataclass(frozen=True)
class Output:
    cubin: bytes
    ptx: str
    symbols: tuple[str, ...] = ()  # one for each name expression
    log: str = ""


def file_for(identity: object) -> Path:
    key = _native.digest(repr((_native.version, identity)).encode())
    return settings.cache_dir() / "cuda" / f"{key}.json"


def load(file: Path) -> Output | None:
    """None unless the entry is there and whole."""
    try:
        digest, _, body = file.read_bytes().partition(b"\n")
    except OSError:
        return None
    if digest != _native.digest(body).encode():
        return None
    cubin, ptx, symbols = json.loads(body)
    return Output(base64.b64decode(cubin), ptx, tuple(symbols))


def store(file: Path, output: Output) -> None:
    body = json.dumps(
        [base64.b64encode(output.cubin).decode(), output.ptx, output.symbols]
    ).encode()
    try:
        paths.write_bytes(file, _native.digest(body).encode() + b"\n" + body)
    except Error as error:
        log.detail(f"not cached: {error}")
