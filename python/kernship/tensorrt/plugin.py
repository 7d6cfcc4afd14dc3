"""Finds or builds the TensorRT plugin library, which runs ops inside an engine.

It is built once per series of TensorRT releases (see `Release.series`), and never per model.
"""

import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..errors import CompileError, UnavailableError
from ..support import cache, disk, log, settings
from ..support.installation import LIB_DIR
from . import headers
from .release import Release, installed

PREFIX = "libkernship_tensorrt_"
_INSTALLED, _SOURCES = LIB_DIR, LIB_DIR / "tensorrt"
_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-Wno-deprecated-declarations")
_LINK_FLAGS = ("-shared", "-Wl,--gc-sections", "-Wl,-z,nodelete", "-Wl,--no-undefined")


class Libraries(NamedTuple):
    plugin: Path  # for IPluginRegistry::loadLibrary
    autoload: Path  # registers the plugin when it is opened


def release() -> Release:
    """The TensorRT release to build for: that of the Python bindings, or else of the headers.

    The headers decide for users who have only the C++ libraries.
    """
    if importlib.util.find_spec("tensorrt") is None and (provided := headers.provided()):
        return provided.check()
    return installed()


def _in(folder: Path, runtime: Release) -> Libraries:
    return Libraries(*(folder / f"{PREFIX}{runtime.series}{end}.so" for end in ("", "_autoload")))


@functools.cache
def _digest() -> str:
    """A digest of the plugin's sources and archives, so that a change to them forces a rebuild."""
    contents = (disk.read_bytes(path) for path in sorted(_SOURCES.iterdir()))
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _cached(runtime: Release) -> Libraries:
    return _in(cache.TENSORRT.path(f"plugin-{_digest()}"), runtime)


def existing(runtime: Release) -> Libraries | None:
    """The plugin libraries for this release, if they are installed or in the cache."""
    candidates = (_in(_INSTALLED, runtime), _cached(runtime))
    return next((found for found in candidates if all(path.is_file() for path in found)), None)


def libraries() -> Libraries:
    """The plugin libraries for this machine's TensorRT, built first if necessary."""
    runtime = release()
    return existing(runtime) or _build(runtime)


def compiler() -> str:
    """The C++ compiler: KERNSHIP_CCBIN, then CXX, then one on the PATH.

    KERNSHIP_CCBIN may also name a folder, as nvcc's -ccbin may.
    """
    for name, chosen in ("KERNSHIP_CCBIN", settings.setting("CCBIN")), ("CXX", os.getenv("CXX")):
        if chosen:
            if found := shutil.which(Path(chosen) / "g++" if Path(chosen).is_dir() else chosen):
                return str(found)
            raise UnavailableError(f"{name} is {chosen}, which is not a compiler that can be run")
    if found := shutil.which("g++") or shutil.which("c++") or shutil.which("clang++"):
        return str(found)
    raise UnavailableError(
        "building the TensorRT plugin needs a C++20 compiler, and none is on the PATH; "
        "install g++, or set KERNSHIP_CCBIN"
    )


def _build(runtime: Release) -> Libraries:
    cxx, final = compiler(), _cached(runtime)
    include = headers.find(runtime) or headers.download(runtime)
    log.status(f"building the plugin for TensorRT {runtime}, once, with the headers in {include}")

    def run(arguments: Sequence[str | Path]) -> None:
        done = subprocess.run([cxx, *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            output = "\n".join(done.stderr.splitlines()[:20])
            raise CompileError(
                f"{cxx} cannot build the plugin with the headers in {include}:\n{output}"
            )

    folder = final.plugin.parent
    with disk.refusing_os_errors(f"build the TensorRT plugin in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            staged = _in(Path(name), runtime)
            objects = {s: Path(name) / f"{s.stem}.o" for s in sorted(_SOURCES.glob("*.cpp"))}
            flags = (*_FLAGS, "-I", _SOURCES, "-isystem", include.absolute(), "-c")
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                [*pool.map(run, ((*flags, s, "-o", target) for s, target in objects.items()))]
            autoload = objects.pop(_SOURCES / "autoload.cpp")
            archives = (_SOURCES / f"libkernship_{part}.a" for part in ("tensorrt_body", "core"))
            script = ("-Xlinker", f"--version-script={_SOURCES / 'exports.map'}")
            parts: tuple[Sequence[str | Path], ...] = (
                (*objects.values(), *archives, *script),
                (autoload, staged.plugin, "-Wl,-rpath,$ORIGIN"),
            )
            for target, inputs in zip(staged, parts, strict=True):
                run((*_LINK_FLAGS, *inputs, "-ldl", f"-Wl,-soname,{target.name}", "-o", target))
            disk.publish(folder, staged)
    return final
