"""The folder in which an export is written before it is published, and the clean-up after it.

The folder's name holds the ids of the new export and of the one that it replaces. However the
export ends, even by a kill, only files with those ids can be left over. So no other file is ever
deleted, even if the user has named it like one of ours.
"""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import Error
from ..support import disk

ID = "[0-9a-f]{8}"
DATA = r"data|safetensors|state\d+\.(?:pb|data)"
ENGINE = r"trt[^/]*\.engine"
_NAME = re.compile(rf"\.partial-(?P<name>.+)\.(?P<new>{ID})-replaces-(?P<old>{ID})-\w+")

# Gives the id of the export in a file, or None for a .ksop file that has none. It raises for an
# .onnx file that cannot be read.
type IdReader = Callable[[Path], str | None]


def matching(folder: Path, pattern: str | re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))


@contextlib.contextmanager
def staging_folder(
    folder: Path, name: str, new: str, read_id: IdReader, alone: bool
) -> Iterator[Path]:
    """Yield an empty folder within `folder`, where the export `new` will replace that of its name.

    `alone` means that no other export is under way there, so other such folders are abandoned.
    """
    # These go first, since they may be filling the disk.
    for abandoned in matching(folder, _NAME) if alone else ():
        _clean_up(abandoned, read_id)
    old = new
    with contextlib.suppress(Error):
        old = read_id(folder / f"{name}.ksop") or read_id(folder / f"{name}.onnx") or new
    staging = Path(tempfile.mkdtemp(prefix=f".partial-{name}.{new}-replaces-{old}-", dir=folder))
    try:
        yield staging
    finally:
        _clean_up(staging, read_id)


def _clean_up(staging: Path, read_id: IdReader) -> None:
    """Delete a staging folder, and the files of whichever of its two exports is not in use."""
    parts = _NAME.fullmatch(staging.name)
    assert parts
    folder, name, both = staging.parent, parts["name"], {parts["new"], parts["old"]}
    op, model = folder / f"{name}.ksop", folder / f"{name}.onnx"
    # If the main file cannot be read, nothing shows which files are still wanted.
    with contextlib.suppress(Error, OSError):
        if used := read_id(op):
            _settle_model(model, used, both - {used}, read_id)
            unused = both - {used}
        elif not model.exists() and any((staging / main.name).exists() for main in (op, model)):
            unused = {parts["new"]}
        else:
            unused = both - {read_id(model)}
        for one in unused:
            disk.sync_folder(folder)  # or a power cut could bring back the model that used them
            for path in matching(folder, rf"{re.escape(name)}\.{one}\.({DATA}|{ENGINE}|onnx)"):
                path.unlink(missing_ok=True)
    shutil.rmtree(staging, ignore_errors=True)


def _settle_model(model: Path, used: str, unused: set[str], read_id: IdReader) -> None:
    """Beside the .ksop file of the export `used`, leave no .onnx file but its own or a user's."""
    if (waiting := model.with_suffix(f".{used}.onnx")).exists():
        waiting.replace(model)
        disk.sync_folder(model.parent)
    elif unused and model.exists():
        with contextlib.suppress(Error):
            if read_id(model) in unused:
                model.unlink()
