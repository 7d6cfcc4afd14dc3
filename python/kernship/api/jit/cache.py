"""The disk cache of jitted ops.

An entry's key is a hash of the trace itself, including each kernel's code and compiler. Python
state can affect an op only through its trace, so there is no need to guess which globals, files or
settings matter.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch

from ... import _native, emulation
from ...assembly.held import alignment_of
from ...errors import GuardError, Site
from ...frontends.triton.internals import compiler_key
from ...ir.events import Buffer, Compute, Trace
from ...ir.launches import Files
from ...runtime.op import Op
from ...runtime.tensors import described
from ...support import log
from ...support.cache import OPS
from ...tracing.internals import is_overload
from ...tracing.signature import Signature
from ...tracing.tracer import TraceJob

_PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype)
_NAMED = (complex, torch.device, torch.layout, torch.memory_format)
_VECTOR_BYTES = 16  # few kernels gain from more alignment, which an allocator may give by chance
_compiled_here: set[str] = set()  # digests of the ops that this process has stored


class _NamelessError(Exception):
    """A value has no description that would be the same in another process."""


class _Describer:
    """Converts the parts of a trace to JSON data that is the same in every process."""

    def __init__(self) -> None:
        self._buffers: dict[Buffer, int] = {}
        self._spelled = functools.cache(sympy.srepr)

    def __call__(self, value: Any) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, _NAMED) or is_overload(value):
            return repr(value)
        if isinstance(value, sympy.Basic):
            return self._spelled(value)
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
    """A digest of kernship's own code, so that any change to it invalidates the cache."""
    files = [*sorted(Path(__file__).parents[2].rglob("*.py")), Path(_native.__file__)]
    return _native.digest(b"".join(file.read_bytes() for file in files))


def key_of(
    name: str, job: TraceJob, trace: Trace, device: torch.device, held: Sequence[torch.Tensor]
) -> str | None:
    """The cache key for the op of a trace, or None if the op cannot be cached."""
    signature, compiler = job.signature, compiler_key(job.signature.archs[0])
    if compiler is None:
        return None
    parts = (
        (_own_code(), torch.__version__, compiler, device.type, name, job.site),
        torch.get_default_dtype(),  # lowering reads it
        (signature.tensors, signature.trees, signature.domain.variables),
        (trace.region, trace.inputs, trace.events, trace.outputs, trace.result),
        trace.float_limits,
        [event.plain_keys for event in trace.events if isinstance(event, Compute)],
        # The events have the layouts of these tensors.
        [min(alignment_of(tensor), _VECTOR_BYTES) for tensor in held],
    )
    try:
        return hashlib.sha256(json.dumps(_Describer()(parts)).encode()).hexdigest()[:40]
    except _NamelessError as error:
        log.detail(f"{name}: not cached, because of {error}")
        return None


def _digest(path: str) -> str | None:
    return _native.digest(Path(path).read_bytes()) if Path(path).is_file() else None


def find(key: str, signature: Signature, held: Sequence[torch.Tensor]) -> tuple[str, Op | None]:
    """The cached op that takes the signature's example, or else a free key to store one under.

    One trace can have several ops, since generated kernels may serve only some of its sizes, and a
    kernel may rely on more alignment of the `held` tensors than the key tells.
    """
    tensors = described(signature.examples)
    scalars = [signature.example[symbol] for symbol in signature.scalars]
    for number in itertools.count():
        if (op := _load(f"{key}-{number}")) is None:
            break
        if any(n.alignment > alignment_of(x) for n, x in zip(op._native.held, held, strict=True)):
            continue
        with contextlib.suppress(GuardError):
            _native.Binding(op._native).infer(tensors, scalars)
            break
    return f"{key}-{number}", op


def _load(key: str) -> Op | None:
    """The cached op, or None if there is none or it cannot be used.

    An entry is one line of JSON, followed by the op. The JSON holds the digests of the headers that
    the compilers read, and the entry is stale if any of them has changed.
    """
    if (entry := OPS.load(key)) is None:
        return None
    line, _, data = entry.partition(b"\n")
    try:
        if any(_digest(path) != digest for path, digest in json.loads(line).items()):
            return None
    except OSError:
        return None
    return None if emulation.active_arch() and not can_emulate(data) else Op(data)


def can_emulate(op: bytes) -> bool:
    """Whether this process compiled the op, which is how the emulator learns of its kernels.

    Having compiled the same cubins for another op is not enough. That op may have assumed more
    about alignment, and the emulator would hold this one's launches to it.
    """
    return _native.digest(op) in _compiled_here


def store(key: str, op: Op, files: Files | None) -> None:
    if files is not None:
        _compiled_here.add(_native.digest(data := bytes(op)))
        OPS.store(key, json.dumps(files).encode() + b"\n" + data, op.name, log.note)
