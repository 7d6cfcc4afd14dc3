"""`kernship.compile`."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..assembly.analysis import Analysis, analyse
from ..errors import ArgumentError, FileError, refusal
from ..onnx.model import Exported, ModelBuilder, onnx_options
from ..onnx.tactics import add_tactics
from ..serving import bundle, ownership, tf32
from ..support import interrupts, log, settings, spellings
from ..support.archs import ArchNames
from ..tracing.declared import DeclaredSizes
from . import unnamed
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

    `backends` defaults to "onnx", and also "tensorrt" if that is installed. `tactics` is how many
    of each autotuner's configs to keep for TensorRT to time when it builds an engine.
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
        bundle.check_folder(folder)
        ownership.check_replaceable(folder / f"{name}.onnx", folder / bundle.MANIFEST)
        tensorrt = TensorRTExport(named, plugin_api)
        options = onnx_options(DeclaredSizes(dynamic_shapes, dynamic_max), archs)

        @contextlib.contextmanager
        def build() -> Iterator[tuple[Analysis, Exported]]:
            with analyse(model, inputs, options) as analysis:
                yield analysis, ModelBuilder(analysis, name, tensorrt.wanted).build()

        with build() as (analysis, exported):
            reference = Reference(analysis, exported.buffers)
        add_tactics(analysis, exported, build, tactics)
        if any(trace.sets_tf32 for trace in analysis.paths.traces):
            exported.model.metadata_props[tf32.SETS_ITS_OWN] = "1"
        manifest = exported.manifest
        manifest.backends = [*dict.fromkeys(named or ["onnx", *["tensorrt"] * tensorrt.wanted])]
        manifest.plugin_api, manifest.is_named = tensorrt.plugin_api, is_named
        analysis.progress(f"saving to {folder}")

        def complete(staged: Path) -> None:
            tensorrt.complete(staged)
            try_out(staged, reference)
            interrupts.check()  # the last point at which an earlier export stays in place

        path = bundle.save(folder, exported.model, manifest, exported.buffers, complete)
        path = unnamed.settle(path) if is_private else path
    for note in exported.manifest.notes:
        log.note(f"{name}: {note}")
    log.detail(f"wrote {path}")
    compiled = Compiled(path, reference)
    if not is_private and compiled.manifest.id != manifest.id:
        raise refusal(
            f"{path} was replaced by another export as soon as it was written", kind=FileError
        )
    return compiled


def _default_name(model: object) -> str:
    letters = re.sub(r"\W+", "", name_of(model)).encode()[: bundle.MAX_NAME_BYTES]
    return letters.decode(errors="ignore") or "model"


def check_name(name: str, what: str = "the name") -> None:
    check_text(name)
    if not bundle.is_name(name):
        raise refusal(
            f"{what} {name!r} must be at most {bundle.MAX_NAME_BYTES} bytes of "
            "letters, digits, spaces, '_', '.' and '-'",
            kind=ArgumentError,
        )
