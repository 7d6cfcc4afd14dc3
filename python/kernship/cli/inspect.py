import argparse
import collections
from pathlib import Path
from typing import Any

from ..errors import FormatError, MissingFileError
from ..runtime.op import Op, manifest_text
from ..support import disk
from .result import Result


def resolved(path: Path) -> Path:
    """`path`, or if there is no such file, the export of that name in the cache."""
    with disk.refusing_os_errors(f"read {path}"):
        if path.exists() or path.suffix in (".onnx", ".ksop"):
            return path
    from ..api.loading import find

    try:
        return find(path)
    except MissingFileError:
        raise MissingFileError(
            f"cannot read {path}: there is no file or folder of that name, nor a cached export"
        ) from None


def is_op_file(path: Path) -> bool:
    """Whether this is an op that is no export's. Raises if it is a damaged one."""
    if path.suffix == ".onnx" or path.is_dir():
        return False
    op = Op.load(path)._native
    return path.suffix != ".ksop" or manifest_text(op) is None


def run(options: argparse.Namespace) -> Result:
    path = resolved(options.path)
    if is_op_file(path):
        op = Op.load(path)
        return Result(op.describe().rstrip(), op.summary())
    from ..serving import exports

    export = exports.read(exports.find(path))
    manifest = export.manifest
    lines = [f"model {manifest.name} for {', '.join(manifest.archs)}"]
    lines += [f"  runs   on {', '.join(manifest.backends)}"]
    lines += [f"  needs  {library} on the native back end" for library in manifest.libraries]
    lines += [f"  note   {note}" for note in manifest.notes]
    data: dict[str, Any] = {
        key: getattr(manifest, key)
        for key in ("name", "archs", "backends", "libraries", "state", "notes")
    }
    parts = [_inspect_graph(export.onnx_path)] if export.onnx_path else []
    if export.op:
        op = Op.load(export.path)
        summary = op.summary()
        ports = {} if parts else {side: summary[side] for side in ("inputs", "outputs")}
        parts.append(Result(f"\nnative {op.describe().rstrip()}", ports | {"native": summary}))
    for part in parts:
        lines.append(part.text)
        data |= part.data
    return Result("\n".join(lines), data)


def _inspect_graph(path: Path) -> Result:
    import onnx

    from ..serving import bundle

    model, manifest = bundle.read(path)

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
    lines = []
    for side, tensors in ports.items():
        lines += [
            f"  {side:6} {t['name']}: {t['dtype']}[{', '.join(map(str, t['shape']))}]"
            for t in tensors
        ]
    lines += [
        f"  state  {old}: bind to the same buffer as {new}" for old, new in manifest.state.items()
    ]
    lines.append(
        "  ordinary nodes: "
        + (", ".join(f"{n} {op}" for op, n in ordinary.most_common()) or "none")
    )
    alike = collections.defaultdict(list)
    for name, op in ops.items():
        alike[op.describe().rstrip()].append(name)
    lines += [f"\nnode {', '.join(map(str, names))}\n{listing}" for listing, names in alike.items()]
    data: dict[str, Any] = {
        "inputs": ports["input"],
        "outputs": ports["output"],
        "ordinary_nodes": dict(ordinary),
    }
    return Result(
        "\n".join(lines), data | {"nodes": {str(name): op.summary() for name, op in ops.items()}}
    )
