import argparse
import collections
from pathlib import Path
from typing import Any

from ..errors import FormatError, MissingFileError
from ..runtime.op import Op
from ..support import disk
from .result import Result


def resolved(path: Path) -> Path:
    """`path`, or if there is no such file, the export of that name in the cache."""
    with disk.refusing_os_errors(f"read {path}"):
        if path.exists() or path.suffix in (".onnx", ".ksop"):
            return path
    from ..api.compiled import find

    try:
        return find(path)
    except MissingFileError:
        raise MissingFileError(
            f"cannot read {path}: there is no file or folder of that name, nor a cached export"
        ) from None


def is_op_file(path: Path) -> bool:
    return path.suffix != ".onnx" and not path.is_dir()


def run(options: argparse.Namespace) -> Result:
    path = resolved(options.path)
    if is_op_file(path):
        op = Op.load(path)
        return Result(op.describe().rstrip(), op.summary())
    return _inspect_model(path)


def _inspect_model(path: Path) -> Result:
    import onnx

    from ..serving import bundle

    model, manifest = bundle.read(bundle.find(path))

    def tensor(value: onnx.ValueInfoProto) -> dict[str, Any]:
        kind = value.type.tensor_type
        if kind.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise FormatError(f"{path} is damaged: {value.name!r} has an unknown type")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        return {
            "name": value.name,
            "dtype": dtype,
            "shape": [d.dim_param or d.dim_value for d in kind.shape.dim],
        }

    ports = {
        "input": [*map(tensor, model.graph.input)],
        "output": [*map(tensor, model.graph.output)],
    }
    ordinary = collections.Counter(
        str(n.op_type) for n in bundle.nodes(model.graph) if n.domain != bundle.DOMAIN
    )
    ops = bundle.ops(model)
    lines = [f"model {manifest.name} for {', '.join(manifest.archs)}"]
    for side, tensors in ports.items():
        lines += [
            f"  {side:6} {t['name']}: {t['dtype']}[{', '.join(map(str, t['shape']))}]"
            for t in tensors
        ]
    lines += [
        f"  state  {old}: bind to the same buffer as {new}" for old, new in manifest.state.items()
    ]
    lines += [f"  note   {note}" for note in manifest.notes]
    lines.append(
        "  ordinary nodes: "
        + (", ".join(f"{n} {op}" for op, n in ordinary.most_common()) or "none")
    )
    alike = collections.defaultdict(list)
    for name, op in ops.items():
        alike[op.describe().rstrip()].append(name)
    lines += [f"\nnode {', '.join(map(str, names))}\n{listing}" for listing, names in alike.items()]
    data: dict[str, Any] = {
        "name": manifest.name,
        "archs": manifest.archs,
        "inputs": ports["input"],
        "outputs": ports["output"],
    }
    data |= {"state": manifest.state, "notes": manifest.notes, "ordinary_nodes": dict(ordinary)}
    return Result(
        "\n".join(lines), data | {"nodes": {str(name): op.summary() for name, op in ops.items()}}
    )
