"""The disk cache. Each kind of entry has a folder of its own under `settings.cache_dir()`.

A problem with the cache must cost only time: a missing or damaged entry reads as None, and an entry
that cannot be written is reported and skipped. Entries are written to a temporary file and then
renamed, so processes can share the cache.
"""

from collections.abc import Buffer, Callable
from dataclasses import dataclass
from pathlib import Path

from .. import _native
from ..errors import FileError
from . import disk, log, settings


@dataclass(frozen=True)
class Cache:
    """One kind of cache entry: a folder with a file for each key."""

    folder: str
    suffix: str = ""
    # If set, the first line of each file is a checksum of the rest. Damage from a power cut is then
    # found on loading, so a write need not wait for the disk. It is off for entries that people and
    # other programs read, and those are synced.
    checksummed: bool = True

    def path(self, key: str) -> Path:
        return settings.cache_dir() / self.folder / f"{key}{self.suffix}"

    def load(self, key: str) -> bytes | None:
        try:
            data = self.path(key).read_bytes()
        except OSError:
            return None
        if not self.checksummed:
            return data
        checksum, _, data = data.partition(b"\n")
        return data if checksum == _native.digest(data).encode() else None

    def store(
        self, key: str, data: Buffer, what: str, report: Callable[[str], None] = log.detail
    ) -> None:
        """Write an entry. On failure, call `report` with a message that names it as `what`."""
        if self.checksummed:
            data = _native.digest(body := bytes(data)).encode() + b"\n" + body
        try:
            disk.write_bytes(self.path(key), data, synced=not self.checksummed)
        except FileError as error:
            report(f"{what} is not cached: {error}")


# These entries are keyed by a digest of all that decides their contents, so any process may reuse
# them.
CUBINS = Cache("cuda", ".json")
PTX = Cache("ptx", ".ptx", checksummed=False)
OPS = Cache("ops")
# These entries depend on measurements, or on the machine.
TUNING = Cache("tuning", ".json", checksummed=False)  # users keep these files: a fixed format
TIMINGS = Cache("tensorrt", ".timings")
TENSORRT = Cache("tensorrt", checksummed=False)  # engines, the plugin and headers
