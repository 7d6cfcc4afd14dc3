"""A captured op: immutable data that the runtime executes."""

import functools
import json
import os
from collections.abc import Buffer
from typing import TYPE_CHECKING, Any

from .. import _native
from ..errors import ArgumentTypeError, refusal
from ..support import disk, spellings
from ..support.archs import ArchName
from . import listings

if TYPE_CHECKING:
    from .caller import Caller

MANIFEST_KEY = "manifest"  # in the metadata of a native export's op


def manifest_text(op: _native.Op) -> str | None:
    """The manifest of an export's op, or None for any other op."""
    try:
        text = json.loads(op.data().metadata)[MANIFEST_KEY]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return text if isinstance(text, str) else None


class Op:
    """What `kernship.capture` returns. Call it as you called the captured function."""

    _classes: tuple[type, ...] = ()  # those of a jitted call's result, which nothing else keeps

    def __init__(self, data: Buffer) -> None:
        if not isinstance(data, Buffer):
            raise refusal(
                f"Op takes the bytes of an op, got {type(data).__name__}; "
                "to read a file, use kernship.Op.load(path)",
                kind=ArgumentTypeError,
            )
        self._native = _native.Op.parse(bytes(data))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Op":
        file = spellings.path(path, "the op's file")
        with disk.refusing_os_errors(f"read {file}"):
            file.stat()  # tells a missing file from one that cannot be read
        op = cls.__new__(cls)
        op._native = _native.Op.load(os.fsencode(file))
        return op

    def save(self, path: str | os.PathLike[str]) -> None:
        disk.write_bytes(spellings.path(path, "the op's file"), bytes(self))

    def __bytes__(self) -> bytes:
        return self._native.serialize()

    def __reduce__(self) -> tuple[type["Op"], tuple[bytes]]:
        return Op, (bytes(self),)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return self._caller(inputs, named)

    def __repr__(self) -> str:
        return f"<kernship.Op {self.name} for {', '.join(self.archs)}>"

    @functools.cached_property
    def _caller(self) -> "Caller":
        from .caller import Caller

        return Caller(self._native)

    @functools.cached_property
    def _data(self) -> _native.OpData:
        return self._native.data()

    @property
    def name(self) -> str:
        return self._data.name

    @property
    def archs(self) -> list[str]:
        return [f"sm_{arch}" for arch in self._data.archs]

    @property
    def libraries(self) -> list[str]:
        """The libraries that the op needs where it runs, besides the CUDA driver."""
        return self._native.libraries()

    def describe(self) -> str:
        """Signature, guards, steps and binaries, for a person to read."""
        return self._native.listing()

    def source(self, kind: str = "source", arch: ArchName | None = None) -> str:
        """The op's kernels as "source", "ptx" or "sass", for one architecture or for all."""
        return listings.text_of(self._data.binaries, kind, arch)

    def summary(self) -> dict[str, Any]:
        """What `describe` lists, as plain data."""
        data, text = self._data, self._native.text
        archs = [binary.arch for binary in data.binaries]

        def tensor(item: _native.Input | _native.Output) -> dict[str, Any]:
            return {
                "name": item.name,
                "dtype": _native.dtype_name(item.dtype_code, item.dtype_bits),
                "shape": [text(size) for size in item.sizes],
                "strides": [text(stride) for stride in item.strides],
            }

        def step(item: _native.Step) -> dict[str, Any]:
            alternatives = [
                {"label": a.label, "arch": f"sm_{archs[a.binary]}", "guard": text(a.guard)}
                | {"binary": a.binary}
                for a in item.alternatives
            ]
            kind = item.kind.name.lower()
            return {
                "kind": kind,
                "name": item.name,
                "site": item.site,
                "alternatives": alternatives,
            }

        ranged = (_native.SymbolKind.Size, _native.SymbolKind.IntScalar)
        return {
            "name": data.name,
            "archs": self.archs,
            "libraries": self.libraries,
            "ranges": {s.name: [s.min, s.max] for s in data.symbols if s.kind in ranged},
            "inputs": [
                tensor(i) | {"written": i.access == _native.Access.Write} for i in data.inputs
            ],
            "outputs": [
                tensor(o) | {"view_of": o.input if o.input >= 0 else None} for o in data.outputs
            ],
            "variants": [
                {"guard": text(v.guard), "refusal": v.refusal, "steps": [step(s) for s in v.steps]}
                for v in data.variants
            ],
            "binaries": [
                {"entry": b.entry, "arch": f"sm_{b.arch}", "bytes": len(b.cubin)}
                | {"ptx": bool(b.ptx), "digest": _native.digest(b.cubin)}
                for b in data.binaries
            ],
        }
