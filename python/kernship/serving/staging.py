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
DATA = r"data|state\d+\.(?:pb|data)"
ENGINE = r"trt[^/]*\.engine"
_NAME = re.compile(rf"\.partial-(?P<name>.+)\.(?P<new>{ID})-replaces-(?P<old>{ID})-\w+")

type IdReader = Callable[[Path], str]  # gives the id of the export in an .onnx file


def matching(folder: Path, pattern: str | re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))


@contextlib.contextmanager
def staging_folder(model: Path, new: str, read_id: IdReader, alone: bool) -> Iterator[Path]:
    """Yield an empty folder beside `model`, the .onnx file that the export `new` will replace.

    `alone` means that no other export is under way there, so other such folders are abandoned.
    """
    # These go first, since they may be filling the disk.
    for abandoned in matching(model.parent, _NAME) if alone else ():
        _clean_up(abandoned, read_id)
    old = new
    with contextlib.suppress(Error):
        old = read_id(model)
    prefix = f".partial-{model.stem}.{new}-replaces-{old}-"
    staging = Path(tempfile.mkdtemp(prefix=prefix, dir=model.parent))
    try:
        yield staging
    finally:
        _clean_up(staging, read_id)


def _clean_up(staging: Path, read_id: IdReader) -> None:
    """Delete a staging folder, and the files of whichever of its two exports is not in use."""
    parts = _NAME.fullmatch(staging.name)
    assert parts
    folder, model = staging.parent, f"{parts['name']}.onnx"
    # If the .onnx file cannot be read, nothing shows which files are still wanted.
    with contextlib.suppress(Error, OSError):
        if (staging / model).exists() and not (folder / model).exists():
            unused = {parts["new"]}
        else:
            unused = {parts["new"], parts["old"]} - {read_id(folder / model)}
        for one in unused:
            disk.sync_folder(folder)  # or a power cut could bring back the model that used them
            for path in matching(folder, rf"{re.escape(parts['name'])}\.{one}\.({DATA}|{ENGINE})"):
                path.unlink(missing_ok=True)
    shutil.rmtree(staging, ignore_errors=True)
