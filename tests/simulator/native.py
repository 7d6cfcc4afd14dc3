"""Builds the interpreter, and calls it."""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import subprocess
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "simulator"
_SOURCE = HERE.parents[1] / "src"
_FLAGS = [
    *("-std=c++20", "-O2", "-march=native", "-fvect-cost-model=dynamic", "-fPIC"),
    *("-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math", f"-I{_SOURCE}"),
]


class Fault(Exception):
    """The kernel did something wrong, or something that is not modelled."""


class Launch(ctypes.Structure):
    """As in machine.hpp."""

    _fields_ = (
        *((name, c_uint32 * 3) for name in ("grid", "block", "cluster")),
        *((name, c_uint32) for name in ("shared_begin", "shared_dynamic", "shared_end")),
        *((name, c_uint32) for name in ("local_bytes", "registers", "multiprocessors")),
        *((name, c_uint32) for name in ("cooperative", "param_bytes", "range_count")),
        ("seed", c_uint64),
        ("params", c_char_p),
        ("ranges", ctypes.POINTER(c_uint64)),
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _make(target: Path, arguments: Sequence[str | Path]) -> Path:
    """Named by content and published by rename, so that running processes keep their files."""
    if not target.exists():
        partial = target.with_suffix(".partial")
        subprocess.run(["g++", *_FLAGS, *arguments, "-o", partial], check=True)
        partial.replace(target)
    return target


def build() -> Path:
    processor = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)[:1]
    headers = [*sorted(HERE.glob("*.hpp")), _SOURCE / "emulation" / "tensor_map.hpp"]
    common = _digest(_FLAGS, processor, [path.read_bytes() for path in headers])
    objects = {
        BUILD / f"{unit.stem}-{_digest(common, unit.read_bytes())}.o": unit
        for unit in sorted(HERE.glob("*.cpp"))
    }
    library = BUILD / f"simulator-{_digest([path.name for path in objects])}.so"
    if library.exists():
        return library
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            made = [*pool.map(lambda path: _make(path, ["-c", objects[path]]), objects)]
        return _make(library, ["-shared", *made])


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build()))
    library.simulator_load.restype = library.simulator_run.restype = c_char_p
    return library


class Program:
    def __init__(self, listing: str) -> None:
        self._handle = c_void_p()
        if failure := _library().simulator_load(listing.encode(), ctypes.byref(self._handle)):
            raise Fault(failure.decode())
        weakref.finalize(self, _library().simulator_free, self._handle).atexit = False

    def run(self, launch: Launch) -> None:
        if failure := _library().simulator_run(self._handle, ctypes.byref(launch)):
            raise Fault(failure.decode())


if __name__ == "__main__":
    print(build())
