"""Puts an export into a folder, in place of an earlier one, wholly or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..errors import Error, FileError, UnsupportedError
from ..support import disk
from ..support.installation import ONNXRUNTIME_LIBRARY
from . import checksums, exports, ownership
from .exports import StoredExport
from .manifest import MANIFEST, Manifest
from .staging import staging_folder


def check_folder(folder: Path) -> None:
    """Check that `folder` can be written or created, so that an export fails before long work."""
    with disk.refusing_os_errors(f"export to {folder}"):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise FileError(
            f"cannot export to {folder}: {existing} is not a folder that can be written"
        )


def save(
    folder: Path,
    manifest: Manifest,
    write: Callable[[Path], Path],
    complete: Callable[[StoredExport], None],
) -> Path:
    """Write an export into `folder`, and return the path of its main file.

    `write` puts the files into the folder that it is given, and returns the main one. `complete` is
    called before they are published. It may add files beside them, or raise to cancel the export.
    """
    with _staging(folder, manifest) as staging:
        main = write(staging)
        try:
            staged = exports.read_checked(main)
            if staged.onnx_path:
                from . import bundle

                bundle.ops(staged.model or bundle.read(staged.onnx_path)[0])
        except Error as error:
            raise UnsupportedError(
                "the new export cannot be read back, so it was not saved and any earlier one is "
                f"unchanged: {error}"
            ) from None
        complete(staged)
        _publish(staged, folder)
    return folder.absolute() / main.name


def copy(
    export: StoredExport,
    folder: Path,
    more: Sequence[Path],
    ready: Callable[[], None] = lambda: None,
) -> list[Path]:
    """Copy an export and the files in `more` into `folder`. Returns the new paths.

    `ready` is called when the copies have been checked, just before they are published.
    """
    manifest = export.manifest
    names = {path: f"{manifest.name}{path.suffix}" for path in export.heads}
    if export.onnx_path:
        names[export.onnx_path] = f"{manifest.name}.onnx"
    names |= {path: path.name for path in (*export.data_files, *more)}

    def checked(main: Path) -> StoredExport:
        found = exports.read(main) if export.op else exports.read_graph(main)
        found.check()
        if found.manifest.id != manifest.id:
            raise exports.replaced(export.path)
        for file in more:
            checksums.check_engine(main.with_name(file.name))
        return found

    checked(export.path)  # so that an error names the user's file, and not its copy
    with _staging(folder, manifest) as staging:
        for path, name in names.items():
            shutil.copy(path, staging / name)
        staged = checked(staging / names[export.path])
        ready()
        _publish(staged, folder)
    added = (*[ONNXRUNTIME_LIBRARY.name] * manifest.has_graph, MANIFEST)
    return [folder / name for name in (*names.values(), *added)]


@contextlib.contextmanager
def _staging(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yield an empty folder for a new export's files, while no other export writes to `folder`."""
    with disk.refusing_os_errors(f"export to {folder}"):
        disk.make_folder(folder)
        with disk.locked(folder) as alone:
            ownership.check_replaceable(folder, manifest.name, manifest.backends)
            with staging_folder(folder, manifest.name, manifest.id, _id_in, alone) as staging:
                yield staging


def _id_in(path: Path) -> str | None:
    if path.suffix == ".ksop":
        return exports.id_of_op(path)
    with disk.refusing_os_errors(f"read {path}"):
        path.stat()  # before ONNX is imported to read it
    return exports.read_graph(path).manifest.id


def _publish(staged: StoredExport, folder: Path) -> None:
    """Move the files into `folder`, with the main file and the manifest last.

    The clean-up of the staging folder then gives a waiting .onnx file its usual name, and deletes
    the files of the export that was replaced.
    """
    staging, manifest = staged.path.parent, staged.manifest
    op, model = (folder / f"{manifest.name}{suffix}" for suffix in (".ksop", ".onnx"))
    outlived = None if staged.op else exports.id_of_op(op)
    if staged.onnx_path:
        shutil.copy(ONNXRUNTIME_LIBRARY, staging)
    if staged.onnx_path and staged.op:
        staged.onnx_path.rename(staging / f"{manifest.stem}.onnx")
    elif outlived and model.exists():
        # The earlier .ksop file is the main one until it is deleted, and needs its .onnx file.
        shutil.copy(model, staging / f"{manifest.name}.{outlived}.onnx")
    (staging / MANIFEST).write_text(manifest.text(indent=1))
    last = [staged.path, staging / MANIFEST]
    disk.publish(folder, sorted({*staging.iterdir()} - {*last}), *([path] for path in last))
    if outlived:
        op.unlink()
        disk.sync_folder(folder)
