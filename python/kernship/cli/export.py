import argparse

from .options import build_model, items
from .result import Result


def run(options: argparse.Namespace) -> Result:
    model, inputs, dynamic_shapes = build_model(options.model, options.dynamic)
    archs = items(options.arch)
    if options.out and options.out.endswith(".ksop"):
        from ..tracing.function import capture

        op = capture(model, inputs, dynamic_shapes, archs, options.name)
        op.save(options.out)
        return Result(
            f"wrote {options.out}", {"path": options.out, "name": op.name, "archs": op.archs}
        )
    from ..export.compiler import compile

    compiled = compile(
        model,
        inputs,
        options.name,
        items(options.backend),
        dynamic_shapes=dynamic_shapes,
        archs=archs,
        out_dir=options.out,
    )
    data = {
        "path": str(compiled.onnx_path),
        "name": compiled.name,
        "archs": compiled.manifest.archs,
    }
    return Result(f"wrote {compiled.onnx_path}", data | {"notes": compiled.notes})
