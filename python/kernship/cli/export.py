import argparse
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ArgumentError
from ..support import spellings
from .options import build_model
from .result import Result

if TYPE_CHECKING:
    from ..api.compiled import Compiled


def run(options: argparse.Namespace) -> Result:
    if options.layout == "model-repository":
        return _repository(options)
    if options.served_at or options.batching:
        raise ArgumentError("--served-at and --batching go with --layout model-repository")
    if options.out and options.out.suffix == ".ksop":
        return _op(options)
    compiled = _compile(options, options.backend, options.out)
    return _result(
        compiled.onnx_path if compiled.manifest.has_graph else compiled.op_path, compiled
    )


def _op(options: argparse.Namespace) -> Result:
    model, inputs, dynamic_shapes = build_model(options.model, options.dynamic)
    from ..api.capture import capture

    op = capture(model, inputs, dynamic_shapes, options.arch, options.name)
    op.save(options.out)
    return Result(
        f"wrote {options.out}", {"path": str(options.out), "name": op.name, "archs": op.archs}
    )


def _compile(
    options: argparse.Namespace, backends: list[str] | None, folder: Path | None
) -> "Compiled":
    from ..api.compiler import check_name, compile

    if options.name is not None:
        check_name(options.name, "--name")
    model, inputs, dynamic_shapes = build_model(options.model, options.dynamic)
    return compile(
        model,
        inputs,
        options.name,
        backends,
        dynamic_shapes=dynamic_shapes,
        archs=options.arch,
        out_dir=folder,
        plugin_api=options.plugin_api,
        tactics=options.tactics,
    )


def _repository(options: argparse.Namespace) -> Result:
    if not options.out or options.out.suffix == ".ksop":
        raise ArgumentError("--layout model-repository needs the repository's folder as --out")
    if options.backend not in (None, ["onnx"]):
        raise ArgumentError(
            "--backend must be onnx: a model repository is written for the server's ONNX Runtime "
            "back end only"
        )
    from ..api.repository import add
    from ..serving.publishing import check_folder

    if options.served_at and not options.served_at.startswith("/"):
        raise ArgumentError(f"--served-at must be an absolute path, got {options.served_at!r}")
    check_folder(options.out)
    with tempfile.TemporaryDirectory(prefix="kernship-") as folder:
        compiled, batching = _compile(options, ["onnx"], Path(folder)), options.batching or "auto"
        config = add(compiled, options.out, options.served_at, batching, _origin(options))
    return _result(config, compiled)


def _origin(options: argparse.Namespace) -> str:
    """The model's function, named in a way that does not depend on the working directory."""
    source, _, function = options.model.rpartition(":")
    if source.endswith(".py"):
        file = spellings.path(source, "the model's file").resolve()
        source = os.path.relpath(file, options.out.resolve())
    return f"{source}:{function}"


def _result(path: Path, compiled: "Compiled") -> Result:
    data = {"path": str(path), "name": compiled.name, "archs": compiled.manifest.archs}
    return Result(
        f"wrote {path}", data | {"backends": compiled.manifest.backends, "notes": compiled.notes}
    )
