"""`kernship.compile`."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..assembly.analysis import Analysis, analyse
from ..assembly.interface import ModelInterface
from ..errors import ArgumentError, FileError, refusal
from ..serving import ownership, publishing
from ..serving.exports import StoredExport
from ..serving.manifest import MAX_NAME_BYTES, Manifest, is_name
from ..support import interrupts, log, settings, spellings
from ..support.archs import ArchNames
from ..tracing.declared import DeclaredSizes
from . import unnamed
from .backends import ExportBuild, build_graph, trace_options
from .compiled import Compiled
from .engines import TensorRTExport
from .models import as_model, check_text, name_of
from .trial import try_out
from .verify import Reference


def compile(
    model: Callable[..., Any],
    inputs: tuple[Any, ...],
    name: str | None = None,
    backends: Sequence[str] | None = None,
    *,
    dynamic_shapes: Any = None,
    archs: ArchNames | None = None,
    out_dir: str | os.PathLike[str] | None = None,
    plugin_api: str | None = "auto",
    dynamic_max: int | None = None,
    tactics: int = 0,
    verbose: bool = False,
) -> Compiled:
    """Export a module or function, with the kernels that it launches, to a folder.

    `inputs` are example arguments; CPU tensors will do. `dynamic_shapes` is what torch.export
    takes, or True for each input's leading dimension. `dynamic_max` is the upper bound for
    dimensions that declare none, in place of the default. `archs` defaults to this GPU, and
    `out_dir` to the folder `name` in the cache, or without a name to a folder there that no other
    model shares. The new export is opened in its back ends, and on a GPU it is compared with eager
    on the example. If anything fails, an earlier export in that folder stays intact.

    `backends` defaults to "native" and "onnx", and also "tensorrt" if that is installed. One of
    those defaults that cannot take the model is left out, with a note. `tactics` is how many of
    each autotuner's configs to keep for TensorRT to time when it builds an engine.
    """
    model = as_model(model)
    is_named = name is not None
    is_private = not is_named and out_dir is None
    name = _default_name(model) if name is None else name
    check_name(name)
    named = None if backends is None else spellings.backends(backends)
    tactics = spellings.integer(tactics, "tactics", 0)
    if dynamic_max is not None:
        dynamic_max = spellings.integer(dynamic_max, "dynamic_max", 1)
    place: contextlib.AbstractContextManager[Path]
    if is_private:
        place = unnamed.private_folder(name)
    elif out_dir is None:
        place = contextlib.nullcontext(settings.cache_dir() / name)
    else:
        place = contextlib.nullcontext(spellings.path(out_dir, "out_dir"))
    with interrupts.deferred(), place as folder, log.verbosely(verbose):
        publishing.check_folder(folder)
        ownership.check_replaceable(folder, name, named or ["onnx"])
        tensorrt = TensorRTExport(named, plugin_api)
        build = ExportBuild(named or ["native", "onnx", *["tensorrt"] * tensorrt.wanted], not named)
        if not named:
            with build.attempt("native"):
                ownership.check_replaceable(folder, name, ["native"])
        options = trace_options(build.backends, DeclaredSizes(dynamic_shapes, dynamic_max), archs)
        with analyse(model, inputs, options) as analysis:
            interface = ModelInterface(analysis, name)
            manifest = build.build(interface)
            reference = Reference(analysis, interface.buffers)
        if build.graph and tactics:
            from ..onnx.tactics import add_tactics

            @contextlib.contextmanager
            def again() -> Iterator[tuple[Analysis, Any]]:
                with analyse(model, inputs, options) as other:
                    yield other, build_graph(ModelInterface(other, name), build.backends)

            add_tactics(analysis, build.graph, again, tactics)
        manifest.plugin_api, manifest.is_named = tensorrt.plugin_api, is_named
        analysis.progress(f"saving to {folder}")
        path = _save(folder, build, manifest, interface, tensorrt, reference)
        path = unnamed.settle(path) if is_private else path
    for note in build.described(manifest).notes:
        log.note(f"{name}: {note}")
    log.detail(f"wrote {path}")
    compiled = Compiled(path, reference)
    if not is_private and compiled.manifest.id != manifest.id:
        raise refusal(
            f"{path} was replaced by another export as soon as it was written", kind=FileError
        )
    return compiled


class _LeftOutError(Exception):
    """A default back end failed its check, so the export must be written again without it."""


def _save(
    folder: Path,
    build: ExportBuild,
    manifest: Manifest,
    interface: ModelInterface,
    tensorrt: TensorRTExport,
    reference: Reference,
) -> Path:
    """Write, check and publish the export, and return its main file."""

    def complete(export: StoredExport) -> None:
        if export.op:
            with build.attempt("native"):
                try_out(export.path, reference, ["native"])
            if "native" not in build.backends:
                raise _LeftOutError
        if export.onnx_path:
            tensorrt.complete(export.onnx_path)
            try_out(export.path, reference, [name for name in build.backends if name != "native"])
        interrupts.check()  # the last point at which an earlier export stays in place

    while True:
        described = build.described(manifest)
        write = functools.partial(build.write, described, interface)
        with contextlib.suppress(_LeftOutError):
            return publishing.save(folder, described, write, complete)


def _default_name(model: object) -> str:
    letters = re.sub(r"\W+", "", name_of(model)).encode()[:MAX_NAME_BYTES]
    return letters.decode(errors="ignore") or "model"


def check_name(name: str, what: str = "the name") -> None:
    check_text(name)
    if not is_name(name):
        raise refusal(
            f"{what} {name!r} must be at most {MAX_NAME_BYTES} bytes of "
            "letters, digits, spaces, '_', '.' and '-'",
            kind=ArgumentError,
        )
