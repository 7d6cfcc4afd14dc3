import argparse
import dataclasses
from pathlib import Path

from ..errors import Error, MissingFileError, VerificationError
from ..runtime.op import Op
from .inspect import is_op_file, resolved
from .options import build_model, machine
from .result import Result


def _check_files(path: Path) -> int:
    """Returns the number of ops, each of which has passed its checksum and the verifier."""
    from ..serving import checksums, exports

    export = exports.read_checked(exports.find(path))
    for engine in export.engines():
        checksums.check_engine(engine)
    if not export.onnx_path:
        return 1
    from ..serving import bundle

    return len(bundle.ops(export.model or bundle.read(export.onnx_path)[0])) + bool(export.op)


def run(options: argparse.Namespace) -> Result:
    path = resolved(options.path)
    if not path.exists():
        raise MissingFileError(f"there is no file or folder {path}")
    try:
        is_op = is_op_file(path)
        count = 1 if is_op else _check_files(path)
    except Error as error:
        raise VerificationError(str(error)) from None
    whole = f"{path} is whole: {count} op{'s' * (count != 1)} verified"
    if options.model is None:
        return Result(
            f"{whole}; pass --model to compare results", {"ops": count, "compared": False}
        )
    from ..api.loading import load
    from ..api.verify import Reference
    from ..assembly.analysis import analyse
    from ..assembly.function import assemble, op_options
    from ..tracing.declared import DeclaredSizes

    model, inputs, dynamic_shapes = build_model(options.model, options.dynamic)
    with machine(options.emulate):
        if is_op:
            op = Op.load(path)
            with analyse(
                model, inputs, op_options(DeclaredSizes(dynamic_shapes), op.archs)
            ) as analysis:
                assemble(analysis, op.name)  # compiles the copy kernels, which emulation needs
                reference = Reference(analysis, {})
            report = reference.verify(
                lambda arguments, _: op(*arguments), options.tolerance, tf32=False
            )
        else:
            report = load(path).verify(
                model, inputs, dynamic_shapes, options.backend, options.tolerance
            )
    return Result(
        f"{whole}\n{report}", {"ops": count, "compared": True, **dataclasses.asdict(report)}
    )
