"""`kernship.compile`."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import log, settings
from ..errors import refusal
from ..serving import bundle
from ..serving.compiled import Compiled, check_backend
from ..tracing.analysis import analyse
from .model import ModelBuilder
from .torchlib import OnnxHost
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
    verbose: bool = False,
) -> Compiled:
    """Export a module or function, with the kernels that it launches, to a folder.

    `inputs` are example arguments; CPU tensors will do. `dynamic_shapes` is what torch.export
    takes, or True for each input's leading dimension; `dynamic_max` replaces the default for
    missing upper bounds. `archs` defaults to this GPU, and `out_dir` to `name` under the cache. If
    the export fails, an earlier one in that folder stays whole.
    """
    name = (
        re.sub(r"\W+", "", getattr(model, "__name__", type(model).__name__))
        if name is None
        else name
    )
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w. -]{0,127}", name):
        raise refusal(f"the name {name!r} must be letters, digits, spaces, '_', '.' and '-'")
    chosen = ["onnx"] if backends is None else [backends] if isinstance(backends, str) else backends
    for backend in chosen or [""]:
        check_backend(backend)
    if plugin_api not in ("auto", "v2", "v3", None):
        raise refusal(f"plugin_api must be 'auto', 'v2' or 'v3', got {plugin_api!r}")
    folder = settings.cache_dir() / name if out_dir is None else Path(out_dir)
    bundle.check_folder(folder)
    with (
        log.verbosely(verbose),
        analyse(model, inputs, dynamic_shapes, archs, OnnxHost(), dynamic_max) as analysis,
    ):
        exported = ModelBuilder(analysis, name).build()
        analysis.progress(f"saving to {folder}")
        path = bundle.save(folder, exported.model, exported.manifest, exported.buffers)
        reference = Reference(analysis, exported.buffers)
    for note in exported.manifest.notes:
        log.note(f"{name}: {note}")
    log.detail(f"wrote {path}")
    return Compiled(path, reference)


def reference_for(
    model: Callable[..., Any], inputs: tuple[Any, ...], dynamic_shapes: Any, archs: Sequence[str]
) -> Reference:
    """Capture the model again, to verify an export that was loaded."""
    with analyse(model, inputs, dynamic_shapes, archs, OnnxHost()) as analysis:
        return Reference(analysis, ModelBuilder(analysis, "reference").build().buffers)
