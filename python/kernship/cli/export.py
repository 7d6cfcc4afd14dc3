import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ArgumentError
from .options import build_model, items
from .result import Result

if TYPE_CHECKING:
    from ..api.compiled import Compiled


def run(options: argparse.Namespace) -> Result:
    if options.layout == "model-repository":
        return _repository(options)
    if options.served_at or options.batching:
        raise ArgumentError("--served-at and --batching go with --layout model-repository")
    if options.out and options.out.endswith(".ksop"):
        return _op(options)
    compiled = _compile(options, items(options.backend), options.out)
    return _result(compiled.onnx_path, compiled)


def _op(options: argparse.Namespace) -> Result:
    model, inputs, dynamic_shapes = build_model(options.model, options.dynamic)
    from ..api.capture import capture

    op = capture(model, inputs, dynamic_shapes, items(options.arch), options.name)
    op.save(options.out)
    return Result(f"wrote {options.out}", {"path": options.out, "name": op.name, "archs": op.archs})


def _compile(options: argparse.Namespace, backends: list[str] | None, folder: str) -> "Compiled":
    model, inputs, dynamic_shapes = build_model(options.model, options.dynamic)
    from ..api.compiler import compile

    return compile(
        model,
        inputs,
        options.name,
        backends,
        dynamic_shapes=dynamic_shapes,
        archs=items(options.arch),
        out_dir=folder,
        plugin_api=options.plugin_api,
        tactics=options.tactics,
    )


def _repository(options: argparse.Namespace) -> Result:
    if not options.out or options.out.endswith(".ksop"):
        raise ArgumentError("--layout model-repository needs the repository's folder as --out")
    if items(options.backend) not in (None, ["onnx"]):
        raise ArgumentError(
            "a model repository is written for the server's ONNX Runtime back end only"
        )
    from ..api.repository import model_repository
    from ..serving.bundle import check_folder

    check_folder(Path(options.out))
    with tempfile.TemporaryDirectory(prefix="kernship-") as folder:
        compiled, batching = _compile(options, ["onnx"], folder), options.batching or "auto"
        config = model_repository(
            compiled, options.out, served_at=options.served_at, batching=batching
        )
    return _result(config, compiled)


def _result(path: Path, compiled: "Compiled") -> Result:
    data = {"path": str(path), "name": compiled.name, "archs": compiled.manifest.archs}
    return Result(f"wrote {path}", data | {"notes": compiled.notes})
