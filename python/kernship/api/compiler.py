"""`kernship.compile`."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..assembly.analysis import Analysis, analyse
from ..errors import ArgumentError, FileError, refusal
from ..frontends.plugins import as_function
from ..onnx.model import Exported, ModelBuilder, onnx_options
from ..onnx.tactics import add_tactics
from ..serving import bundle, tf32
from ..support import log, settings
from ..tracing.declared import DeclaredSizes
from .compiled import Compiled, check_backend
from .engines import TensorRTExport
from .trial import try_out
from .verify import Reference


def compile(
    model: Callable[..., Any],
    inputs: tuple[Any, ...],
    name: str | None = None,
    backends: Sequence[str] | None = None,
    *,
    dynamic_shapes: Any = None,
    archs: Sequence[str] | None = None,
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
    `out_dir` to the folder `name` in the cache. The new export is opened in its back ends, and on
    a GPU it is compared with eager on the example. If anything fails, an earlier export in that
    folder stays intact.

    `backends` defaults to "onnx", and also "tensorrt" if that is installed. `tactics` is how many
    of each autotuner's configs to keep for TensorRT to time when it builds an engine.
    """
    model = as_function(model)
    name = (
        re.sub(r"\W+", "", getattr(model, "__name__", type(model).__name__))
        if name is None
        else name
    )
    if not isinstance(name, str) or not bundle.is_name(name):
        raise refusal(
            f"the name {name!r} must be at most {bundle.MAX_NAME_BYTES} bytes of "
            "letters, digits, spaces, '_', '.' and '-'",
            kind=ArgumentError,
        )
    named = [backends] if isinstance(backends, str) else backends
    for backend in () if named is None else named or [""]:
        check_backend(backend)
    if type(tactics) is not int or tactics < 0:
        raise refusal(f"tactics must be a count, got {tactics!r}", kind=ArgumentError)
    folder = settings.cache_dir() / name if out_dir is None else Path(out_dir)
    bundle.check_folder(folder)
    with log.verbosely(verbose):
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
        manifest.plugin_api = tensorrt.plugin_api
        analysis.progress(f"saving to {folder}")

        def complete(staged: Path) -> None:
            tensorrt.complete(staged)
            try_out(staged, reference)

        path = bundle.save(folder, exported.model, manifest, exported.buffers, complete)
    for note in exported.manifest.notes:
        log.note(f"{name}: {note}")
    log.detail(f"wrote {path}")
    compiled = Compiled(path, reference)
    if compiled.manifest.id != manifest.id:
        raise refusal(
            f"{path} was replaced by another export as soon as it was written", kind=FileError
        )
    return compiled
