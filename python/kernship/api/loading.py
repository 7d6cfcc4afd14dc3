"""`kernship.load`, and the functions that take an export or its name."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import ArgumentTypeError, MissingFileError, refusal
from ..serving import exports, publishing
from ..serving.manifest import MANIFEST, is_name
from ..support import disk, settings, spellings
from . import unnamed
from .compiled import Compiled


def load(name_or_dir: str | os.PathLike[str]) -> Compiled:
    """Open an export by its folder, its .ksop or .onnx file, or the name that it has in the cache.

    If unnamed exports share the name of their class or function, that name opens the latest.
    """
    return Compiled(find(name_or_dir))


def find(name_or_dir: object) -> Path:
    """A .ksop or .onnx file of the export that `load` opens."""
    given, cache = spellings.path(name_or_dir, "the export"), settings.cache_dir()
    with disk.refusing_os_errors(f"read {given}"):
        if given.is_file() or (given / MANIFEST).exists():
            return exports.find(given)
        others = unnamed.exports_of(str(given)) if is_name(str(given)) else []
        if cached := [f for f in (cache / given, *others) if (f / MANIFEST).exists()]:
            return exports.find(max(cached, key=lambda f: (f / MANIFEST).stat().st_mtime_ns))
        for path in (cache / given, given):
            if path.exists():
                return exports.find(path)
    raise refusal(
        f"there is no export at {given}, nor of that name in {cache}", kind=MissingFileError
    )


def as_compiled(model: Compiled | str | os.PathLike[str]) -> Compiled:
    """An export, which is loaded first if it is given by name or path."""
    if not isinstance(model, Compiled | str | bytes | os.PathLike):
        raise refusal(
            f"expected the result of kernship.compile, or an export's name or path; got "
            f"{type(model).__name__}",
            kind=ArgumentTypeError,
        )
    return model if isinstance(model, Compiled) else load(model)


def run(model: Compiled | str | os.PathLike[str], inputs: Any, backend: str | None = None) -> Any:
    """Run an export, loading it first if it is given by name or path."""
    return as_compiled(model).run(inputs, backend)


def extract_libs(
    compiled_model: Compiled | str | os.PathLike[str],
    dest_dir: str | os.PathLike[str],
    libs: Sequence[str] | None = None,
) -> list[str]:
    """Copy the files needed to serve an export to another folder, and return the new paths."""
    if libs is not None:
        libs = [lib if lib == "all" else spellings.backend(lib) for lib in spellings.items(libs)]
    model, folder = as_compiled(compiled_model), spellings.path(dest_dir, "dest_dir")
    more = []
    if "tensorrt" in (libs or ()) and not model.manifest.has_graph:
        raise model._lacks("tensorrt")
    if model.manifest.has_graph and (libs is None or {"all", "tensorrt"} & set(libs)):
        from ..tensorrt import plugin

        more = model._export.engines()
        libraries = {path.name: path for path in model.out_dir.glob(f"{plugin.PREFIX}*.so")}
        if "tensorrt" in (libs or ()):
            libraries |= {path.name: path for path in plugin.libraries()}
        more += libraries.values()
    copied = publishing.copy(model._export, folder, more)
    return [*map(str, copied)]
