"""The output of a CUDA compiler, and its cache on disk."""

import base64
import json
from dataclasses import dataclass

from .. import _native
from ..support import cache


@dataclass(frozen=True)
class CompilerOutput:
    cubin: bytes
    ptx: str
    symbols: tuple[str, ...] = ()  # the mangled name for each of NVRTC's name expressions
    log: str = ""


def key_for(identity: object) -> str:
    """The cache key of a compilation. The repr of `identity` must tell it from every other."""
    return _native.digest(repr((_native.version, identity)).encode())


def load(key: str) -> CompilerOutput | None:
    if (entry := cache.CUBINS.load(key)) is None:
        return None
    cubin, ptx, symbols = json.loads(entry)
    return CompilerOutput(base64.b64decode(cubin), ptx, tuple(symbols))


def store(key: str, output: CompilerOutput) -> None:
    entry = json.dumps([base64.b64encode(output.cubin).decode(), output.ptx, output.symbols])
    cache.CUBINS.store(key, entry.encode(), "a compiled kernel")
