"""A captured op: immutable data that the runtime executes."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _native
from ..errors import ArgumentError
from ..support import disk
from . import listings

if TYPE_CHECKING:
    from .caller import Caller


class Op:
    """What `kernship.capture` returns. Call it as you called the captured function."""

    def __init__(self, data: bytes) -> None:
        self._native = _native.Op.parse(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Op":
        if b"\0" in (name := os.fsencode(path)):
            raise ArgumentError(f"cannot read {os.fspath(path)!r}: a path has no null character")
        with disk.refusing_os_errors(f"read {os.fsdecode(path)}"):
            Path(path).stat()  # tells a missing file from one that cannot be read
        op = cls.__new__(cls)
        op._native = _native.Op.load(name)
        return op

    def save(self, path: str | os.PathLike[str]) -> None:
        disk.write_bytes(Path(path), bytes(self))

    def __bytes__(self) -> bytes:
        return self._native.serialize()

    def __reduce__(self) -> tuple[type["Op"], tuple[bytes]]:
        return Op, (bytes(self),)

    def __call__(self, *inputs: Any) -> Any:
        return self._caller(inputs)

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

    def describe(self) -> str:
        """Signature, guards, steps and binaries, for a person to read."""
        return self._native.listing()

    def source(self, kind: str = "source", arch: str | None = None) -> str:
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
