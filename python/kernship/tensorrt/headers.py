"""Finds TensorRT's C++ headers, which are in none of NVIDIA's wheels."""

import http.client
import os
import re
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from ..errors import UnavailableError
from ..support import cache, disk, log, settings
from .release import Release

REPOSITORY = "https://raw.githubusercontent.com/NVIDIA/TensorRT"
SYSTEM_FOLDERS = (
    *("/usr/include/x86_64-linux-gnu", "/usr/include", "/usr/local/include"),
    *("/usr/local/cuda/include", "/usr/local/tensorrt/include", "/opt/tensorrt/include"),
)
_VERSION, _ROOT = "NvInferVersion.h", "NvInferRuntime.h"
_TIMEOUT_SECONDS = 30


def release_of(folder: Path) -> Release | None:
    """The release whose headers are in `folder`, or None if it does not hold TensorRT's headers."""
    try:
        text = (folder / _VERSION).read_text(errors="replace")
    except OSError:
        return None
    major, minor = (
        re.search(rf"#define (?:NV_TENSORRT_{part}|TRT_{part}_ENTERPRISE) +(\d+)", text)
        for part in ("MAJOR", "MINOR")
    )
    if major is None or minor is None or not (folder / _ROOT).is_file():
        return None
    return Release(int(major[1]), int(minor[1]))


def _cache() -> Path:
    chosen = settings.setting("HEADER_CACHE")
    return Path(chosen).expanduser() if chosen else cache.TENSORRT.path("headers")


def _explicit() -> tuple[Path, Release] | None:
    if not (named := os.environ.get("TENSORRT_INCLUDE_DIR")):
        return None
    folder = Path(named).expanduser()
    if (release := release_of(folder)) is None:
        raise UnavailableError(
            f"TENSORRT_INCLUDE_DIR is {folder}, which lacks {_ROOT} or {_VERSION}"
        )
    return folder, release


def _found_in(folders: list[Path]) -> Iterator[tuple[Path, Release]]:
    return ((folder, release) for folder in folders if (release := release_of(folder)))


def provided() -> Release | None:
    """The release of the user's or the system's headers, for users without the Python bindings."""
    found = _explicit() or next(_found_in([*map(Path, SYSTEM_FOLDERS)]), None)
    return found[1] if found else None


def find(runtime: Release) -> Path | None:
    """A local folder with headers of the same series as `runtime`. Does not use the network.

    Returns None if there is none and `download` may be tried. Raises if downloads are forbidden.
    """
    if explicit := _explicit():
        folder, release = explicit
        if release.series != runtime.series:
            raise UnavailableError(
                f"TENSORRT_INCLUDE_DIR is {folder}, with the headers of TensorRT {release}, "
                f"and the installed TensorRT is {runtime}"
            )
        return folder
    others = []
    for folder, release in _found_in(
        [*map(Path, SYSTEM_FOLDERS), *sorted(_cache().glob("[0-9]*"))]
    ):
        if release.series == runtime.series:
            return folder
        others.append(f"; {folder} has those of {release}")
    if settings.switch("FETCH_HEADERS") is False:
        raise UnavailableError(
            f"there are no headers for TensorRT {runtime}{''.join(others)}. KERNSHIP_FETCH_HEADERS "
            "forbids downloading them, so set TENSORRT_INCLUDE_DIR to a folder that has them"
        )
    return None


def download(runtime: Release) -> Path:
    """Download the headers into the header cache, and return their folder.

    NVIDIA's repository can lag behind its releases, so earlier minor releases of the same series
    are tried too.
    """
    base = (settings.setting("HEADER_URL") or REPOSITORY).rstrip("/")
    log.status(f"downloading the headers of TensorRT {runtime} from {base}")
    for minor in range(runtime.minor, -1, -1):
        release = Release(runtime.major, minor)
        if release.series != runtime.series or release < Release(8, 6):
            break
        files = _fetch_all(f"{base}/release/{release}/include")
        if files is not None:
            return _publish(files, runtime)
    raise UnavailableError(
        f"{base} has no headers for TensorRT {runtime}; set TENSORRT_INCLUDE_DIR"
    )


def _fetch_all(url: str) -> dict[str, bytes] | None:
    """Download the root headers and all that they include. None if there is no such release."""
    files, pending = {}, [_ROOT, _VERSION]
    while pending:
        name = pending.pop()
        try:
            with urllib.request.urlopen(f"{url}/{name}", timeout=_TIMEOUT_SECONDS) as reply:
                files[name] = reply.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 404 and not files:
                return None
            raise UnavailableError(
                f"cannot download {url}/{name}: {error}; set TENSORRT_INCLUDE_DIR instead"
            ) from None
        included = re.findall(r'^#\s*include "(\w+\.h)"', files[name].decode("latin-1"), re.M)
        pending += sorted({*included} - {*files, *pending})
    return files


def _publish(files: dict[str, bytes], runtime: Release) -> Path:
    with disk.refusing_os_errors(f"write to {_cache()}"):
        _cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=_cache()) as name:
            (staging := Path(name) / "include").mkdir()
            for file, content in files.items():
                (staging / file).write_bytes(content)
            release = release_of(staging)
            if release is None or release.series != runtime.series:
                raise UnavailableError(
                    f"what was downloaded is not the headers of TensorRT {runtime}"
                )
            folder = _cache() / str(release)
            folder.mkdir(exist_ok=True)
            # The version header marks a folder as complete, so it is moved last.
            others = [staging / file for file in files if file != _VERSION]
            disk.publish(folder, others, [staging / _VERSION])
    return folder
