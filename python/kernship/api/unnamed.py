"""Folders in the cache for exports that were given neither a name nor a folder.

A class's or function's name does not tell two models apart, so such a folder is named for the
export's contents too. Exporting the same model again then takes no more room.
"""

import contextlib
import dataclasses
import glob
import json
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from .. import _native
from ..errors import Error
from ..serving import exports
from ..serving.manifest import MANIFEST
from ..support import disk, settings

_DIGITS = 24


def _root() -> Path:
    return settings.cache_dir().absolute() / "unnamed"


@contextlib.contextmanager
def private_folder(name: str) -> Iterator[Path]:
    """A path that no other export uses. If the block fails, whatever it wrote there is deleted."""
    folder = _root() / f"{name}.{secrets.token_hex(8)}.new"
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def settle(path: Path) -> Path:
    """Move the export at `path` to the folder for its contents, and return its main file there.

    An equal export that is already there may be in use, so it stays and the new one is deleted.
    """
    digest = contents(exports.read(path))
    final = _root() / f"{path.stem}.{digest}" / path.name
    try:
        path.parent.rename(final.parent)
    except OSError:
        if not holds(final, digest):
            return path  # that one is damaged, so the new one keeps the folder that it has
        try:
            (final.parent / MANIFEST).touch()  # `load` takes it for the latest
        except OSError:
            return path
        shutil.rmtree(path.parent, ignore_errors=True)
    with disk.refusing_os_errors(f"export to {final.parent}"):
        disk.sync_folder(_root())
    return final


def holds(path: Path, digest: str) -> bool:
    """Whether there is a whole export with these contents at `path`."""
    try:
        return contents(exports.read_checked(path)) == digest
    except Error:
        return False


def contents(export: exports.StoredExport) -> str:
    """A digest of all that is in an export, except for its random id and how it got its name."""
    manifest, graph = export.manifest, b""
    fields = dataclasses.asdict(manifest)
    fields |= {"id": "", "is_named": False, "files": sorted(manifest.files)}
    # The .pb file of a large state tensor only names the file with its data, and so holds the id.
    pointers = {f for f in manifest.files if f.removesuffix(".pb") + ".data" in manifest.files}
    wanted = [exports.OP_DIGEST, *(f for f in fields["files"] if f not in pointers)]
    fields["digests"] = [*map(manifest.digests.get, wanted)]
    if export.onnx_path:
        from ..serving import bundle

        model = export.model or bundle.read(export.onnx_path)[0]
        entries = (e for e in model.metadata_props if e.key not in bundle.VARY_WITH_ID)
        fields["metadata"] = {entry.key: entry.value for entry in entries}
        graph = model.graph.SerializeToString()
    whole = json.dumps(fields).encode() + graph
    return _native.digest(whole.replace(manifest.stem.encode(), b""))[:_DIGITS]


def exports_of(name: str) -> list[Path]:
    """The folders of the unnamed exports whose class or function has this name."""
    endings = ("[0-9a-f]" * _DIGITS, "[0-9a-f]" * 16 + ".new")
    return [path for end in endings for path in _root().glob(f"{glob.escape(name)}.{end}")]
