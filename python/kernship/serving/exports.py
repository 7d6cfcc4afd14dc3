"""Finds and opens the export in a folder. docs/format.md describes its files.

An export's *main file* is its .ksop file if it has one, and otherwise its .onnx file. That file
holds the manifest, and refers to data files whose names are unique to each export. So replacing it
switches from one whole export to the next. While that happens, the .onnx file that goes with a
.ksop file has such a name too.

The module `bundle` is imported only where an .onnx file must be parsed, since it imports ONNX.
"""

import contextlib
import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .. import _native
from ..errors import Error, FileError, FormatError, MissingFileError
from ..support import disk, log
from . import checksums, op_file
from .manifest import MANIFEST, Manifest, is_name
from .staging import ENGINE, matching

if TYPE_CHECKING:
    import onnx

ONNX_DIGEST, OP_DIGEST = "onnx", "op"  # keys of `Manifest.digests`


@dataclass(frozen=True)
class StoredExport:
    """An export in its folder. `op` or `model` is the contents of its main file, at `path`."""

    path: Path
    manifest: Manifest
    op: _native.Op | None = None
    model: "onnx.ModelProto | None" = None
    onnx_path: Path | None = None

    @property
    def heads(self) -> list[Path]:
        """Its .ksop and .onnx files."""
        return [*dict.fromkeys([self.path, self.onnx_path or self.path])]

    @property
    def data_files(self) -> list[Path]:
        return [*map(self.path.with_name, self.manifest.files)]

    def engines(self) -> list[Path]:
        return matching(self.path.parent, rf"{re.escape(self.manifest.stem)}\.{ENGINE}")

    def check(self) -> None:
        """Compare the size and checksum of every file with the recorded ones."""
        if self.onnx_path and not self._is_as_written(self.onnx_path):
            from . import bundle

            model, own = (self.model, self.manifest) if self.model else bundle.read(self.onnx_path)
            bundle.check(self.onnx_path, model, own)
            if own.id != self.manifest.id:
                raise FormatError(f"{self.onnx_path} is of another export than {self.path.name}")
        self.manifest.check_files(self.path.parent)

    def _is_as_written(self, model: Path) -> bool:
        """This spares parsing an .onnx file, unless a user has added metadata or it is damaged."""
        digest = self.manifest.digests.get(ONNX_DIGEST)
        return digest is not None and model.is_file() and checksums.of_file(model) == digest


def replaced(path: Path) -> FileError:
    return FileError(f"{path} was replaced or removed; load the export again")


def find(path: Path) -> Path:
    """The main file of the export in a folder. A file stands for itself."""
    with disk.refusing_os_errors(f"read {path}"):
        if not path.is_dir():
            return path
        if not (path / MANIFEST).exists():
            raise MissingFileError(f"{path} holds no export: it has no {MANIFEST}")
    try:
        fields = json.loads(disk.read_bytes(path / MANIFEST))
        name, is_native = fields["name"], "native" in fields.get("backends", ())
        if not is_name(name):
            raise ValueError("it names a file that is not the export's own")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path / MANIFEST} is damaged: {error}") from None
    op, model = path / f"{name}.ksop", path / f"{name}.onnx"
    # The manifest's file is written last, so it may still describe the export before this one.
    if is_native:
        return op if op.exists() or not model.exists() else model
    return op if id_of_op(op) else model


def id_of_op(path: Path) -> str | None:
    """The id of the export in a .ksop file, or None if that is missing, damaged or a user's."""
    with contextlib.suppress(Error):
        return op_file.read(path)[1].id
    return None


def read(path: Path) -> StoredExport:
    """The export that has this .ksop or .onnx file. Call `check` to compare its checksums."""
    if path.suffix == ".ksop":
        op, manifest = op_file.read(path)
        waiting = path.with_name(f"{manifest.stem}.onnx")
        model = waiting if waiting.exists() else path.with_suffix(".onnx")
        return StoredExport(path, manifest, op, onnx_path=model if manifest.has_graph else None)
    graph = read_graph(path)
    if id_of_op(main := path.with_suffix(".ksop")) == graph.manifest.id:
        return read(main)
    log.detail(f"{path} has no .ksop file of its own beside it")
    return graph


def read_graph(path: Path) -> StoredExport:
    """An .onnx file as an export of its own, which has no native back end."""
    from . import bundle

    model, manifest = bundle.read(path)
    backends = [name for name in manifest.backends if name != "native"] or ["onnx"]
    manifest = dataclasses.replace(manifest, backends=backends, libraries=[])
    return StoredExport(path, manifest, model=model, onnx_path=path)


def read_checked(path: Path) -> StoredExport:
    (export := read(path)).check()
    return export
