"""The disk cache of jitted ops.

An entry is keyed on the trace itself, with each kernel's code and compiler. Python state can reach
an op only through its trace, so nothing has to guess which globals, files or settings matter.
"""

import dataclasses
import enum
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import sympy
import torch

from ... import _native, emulation
from ...errors import Error, Site
from ...frontends import Files, triton
from ...ir.events import Buffer, Trace
from ...runtime.op import Op
from ...support import disk as paths
from ...support import log, settings
from ...tracing.tracer import Job


class _NamelessError(Exception):
    """A value has no description that would be the same in another process."""


class _Describer:
    def __init__(self) -> None:
        self._buffers: dict[Buffer, int] = {}

    def __call__(self, value: Any) -> object:
        if isinstance(value, type(None) | bool | int | float | str | enum.Enum | torch.dtype):
            return repr(value)
        if isinstance(value, sympy.Basic):
            return sympy.srepr(value)
        if isinstance(value, bytes):
            return _native.digest(value)
        if isinstance(value, frozenset):
            return sorted(value)
        if isinstance(value, Site):
            return value.short
        if hasattr(value, "fingerprint"):
            if (fingerprint := value.fingerprint()) is None:
                raise _NamelessError(repr(value))
            return fingerprint
        if isinstance(value, dict):
            return [*map(self, value.items())]
        if isinstance(value, tuple | list):
            return [type(value).__name__, getattr(value, "_fields", ()), *map(self, value)]
        if not dataclasses.is_dataclass(value):
            raise _NamelessError(repr(value))
        fields = [self(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare]
        if isinstance(value, Buffer):
            fields.append(self._buffers.setdefault(value, len(self._buffers)))
        return [type(value).__name__, *fields]


@functools.cache
def _own_code() -> str:
    files = [*sorted(Path(__file__).parents[2].rglob("*.py")), Path(_native.__file__)]
    return _native.digest(b"".join(file.read_bytes() for file in files))


def key_of(name: str, job: Job, trace: Trace, device: torch.device) -> str | None:
    """None for an op that cannot be cached."""
    signature, compiler = job.signature, triton.compiler_key(job.signature.archs[0])
    if compiler is None:
        return None
    parts = (
        (_own_code(), compiler, device.type, name, job.site),
        (signature.tensors, signature.trees, signature.domain.variables),
        (trace.region, trace.inputs, trace.events, trace.outputs, trace.result),
    )
    try:
        return hashlib.sha256(json.dumps(_Describer()(parts)).encode()).hexdigest()[:40]
    except _NamelessError as error:
        log.detail(f"{name}: not cached, because of {error}")
        return None


def _file(key: str) -> Path:
    return settings.cache_dir() / "ops" / key


def _digest(path: str) -> str | None:
    return _native.digest(Path(path).read_bytes()) if Path(path).is_file() else None


def load(key: str) -> Op | None:
    """An entry is a line of JSON, with the headers that were compiled in, and then the op."""
    try:
        line, _, data = _file(key).read_bytes().partition(b"\n")
        if any(_digest(path) != digest for path, digest in json.loads(line).items()):
            return None
        op = Op(data)
    except (OSError, ValueError, AttributeError, Error):
        return None
    # The emulator learns a kernel when it is compiled.
    if emulation.active_arch() and not all(emulation.knows(b.cubin) for b in op._data.binaries):
        return None
    return op


def store(key: str, op: Op, files: Files | None) -> None:
    if files is None:
        return
    try:
        paths.write_bytes(_file(key), json.dumps(files).encode() + b"\n" + bytes(op))
    except Error as error:
        log.note(f"{op.name} is not cached: {error}")
