"""Lays an export out as a model of NVIDIA Triton Inference Server's ONNX Runtime back end."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf import text_encoding

from ..errors import ArgumentError, refusal
from ..serving import exports, publishing
from ..serving.exports import StoredExport
from ..serving.manifest import Manifest
from ..serving.tf32 import Tf32Rule
from ..support import disk, log, spellings
from ..support.installation import ONNXRUNTIME_LIBRARY
from . import unnamed
from .compiled import Compiled
from .loading import as_compiled

BATCHING = ("auto", "on", "off")
_VERSION = "1"
_TYPES = {
    **{
        name: name for name in ("BOOL", *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64)))
    },
    "FLOAT16": "FP16",
    "BFLOAT16": "BF16",
    "FLOAT": "FP32",
    "DOUBLE": "FP64",
}
# The longest that the server holds a request while it waits for others to batch with it.
_DELAY_MICROSECONDS = 100


def model_repository(
    compiled: Compiled | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    served_at: str | os.PathLike[str] | None = None,
    batching: str | bool = "auto",
) -> Path:
    """Add an export to the repository in `folder`, and return the path of its config.pbtxt.

    `served_at` is the repository's path on the server, if that differs. With `batching="auto"`,
    requests share a batch only if the model's data flow proves that rows do not affect each other.
    That is never proved for a model that launches a kernel of yours: if you know it, pass "on".

    An export replaces the model of the same name. One that was given no name replaces no other.
    """
    return add(as_compiled(compiled), spellings.path(folder, "folder"), served_at, batching)


def add(
    compiled: Compiled,
    folder: Path,
    served_at: str | os.PathLike[str] | None,
    batching: str | bool,
    origin: str | None = None,
) -> Path:
    """As `model_repository`. `origin` names the function that built the model, if one is known.

    An export with no name may replace one of the same origin.
    """
    if isinstance(batching := spellings.plain(batching), bool):
        batching = "on" if batching else "off"
    if batching not in BATCHING:
        raise refusal(
            f"batching is one of {', '.join(BATCHING)}, got {batching!r}", kind=ArgumentError
        )
    root = PurePosixPath(spellings.path(served_at, "served_at") if served_at else folder.absolute())
    if not root.is_absolute():
        raise refusal(
            f"the server needs an absolute path to its repository, got {served_at!r}",
            kind=ArgumentError,
        )
    export = exports.read_graph(compiled.onnx_path)  # the server has no use for the native op
    model, manifest = export.model, export.manifest
    assert model
    compiled._check_unchanged()
    _check_servable(manifest, [*model.graph.input, *model.graph.output])
    others = sorted({path.name for path in (folder / manifest.name).glob("[0-9]*/")} - {_VERSION})
    most = _largest_batch(model.graph, manifest, batching, others)
    library = root / manifest.name / _VERSION / ONNXRUNTIME_LIBRARY.name
    config = folder / manifest.name / "config.pbtxt"
    heading = f"# Exported from {_quoted(origin)}\n".encode() if origin else b""
    text = heading + "\n".join(_config(model, manifest, library, most)).encode()
    with disk.refusing_os_errors(f"export to {folder}"):
        disk.make_folder(folder)
        with disk.locked(folder):
            if not (manifest.is_named or _is_free(config, heading, export)):
                raise refusal(
                    f"{config.parent} holds another model, and this one is named only after its "
                    "class or function. "
                    f"Give it another name, or pass name={manifest.name!r} to replace that model",
                    kind=ArgumentError,
                )
            _write(export, config, text, batched=most > 0)
    if others:
        log.note(
            f"{manifest.name}: this is version {_VERSION}, and the server serves the highest. "
            f"The repository also has {', '.join(others)}"
        )
    return config


def _is_free(config: Path, heading: bytes, export: StoredExport) -> bool:
    """Whether a model's folder in the repository is empty, or holds this same model."""
    if not config.exists() and not any(config.parent.glob("*/[!.]*")):
        return True
    if heading and config.exists() and config.read_bytes().startswith(heading):
        return True
    stored = config.with_name(_VERSION) / f"{export.manifest.name}.onnx"
    return unnamed.holds(stored, unnamed.contents(export))


def _write(export: StoredExport, config: Path, text: bytes, batched: bool) -> None:
    copy = functools.partial(publishing.copy, export, config.with_name(_VERSION), [])
    # The model and its config cannot be replaced in one step. A kill between the two must not leave
    # a model that mixes rows under a config that batches them.
    if batched:
        with disk.replacing(config) as partial:
            partial.write_bytes(text)
            copy()
    else:
        copy(ready=lambda: disk.write_bytes(config, text))


def _largest_batch(
    graph: onnx.GraphProto, manifest: Manifest, batching: str, others: Sequence[str]
) -> int:
    """The most rows that the server may gather from several requests, or 0 for no batching.

    `others` are the model's other versions in the repository, which share its config.
    """
    if batching == "off":
        return 0
    if obstacle := _shapes_obstacle(graph, manifest):
        if batching == "on":
            raise refusal(f"requests cannot share a batch: {obstacle}")
    elif batching == "auto" and manifest.batching_obstacle:
        obstacle = (
            f"{manifest.batching_obstacle}. If each row's result depends on that row alone, "
            'pass batching="on", or --batching on to the command'
        )
    elif batching == "auto" and others:
        obstacle = (
            f'nothing is known of its version {others[0]}. Remove that, or pass batching="on"'
        )
    else:
        return manifest.ranges[manifest.inputs[0]][2][0]
    log.note(f"{manifest.name}: requests will not share a batch: {obstacle}")
    return 0


def _sizes(value: onnx.ValueInfoProto) -> list[int | str]:
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in dims]


def _type(value: onnx.ValueInfoProto) -> str:
    return str(onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type))


def _check_servable(manifest: Manifest, values: Sequence[onnx.ValueInfoProto]) -> None:
    for name in manifest.buffers:
        raise refusal(f"the server keeps no state, and the model updates {name}; make it an input")
    for name in manifest.scalars:
        raise refusal(
            f"the server cannot pass the run-time scalar {name}; fix it in the model, or make it "
            "a tensor"
        )
    for value in values:
        if _type(value) not in _TYPES or 0 in _sizes(value):
            raise refusal(
                f"the server cannot pass {value.name}, which is {_type(value)} {_sizes(value)}"
            )


def _shapes_obstacle(graph: onnx.GraphProto, manifest: Manifest) -> str | None:
    """Why the model's shapes rule out batching, or None if they allow it.

    The server concatenates requests along the first dimension, and splits the results along it.
    """
    if not manifest.inputs:
        return "the model has no inputs"
    rows = _sizes(graph.input[0])[:1]
    for value in (*graph.input, *graph.output):
        first, *others = _sizes(value) or [1]
        if isinstance(first, int):
            return f"the first dimension of {value.name} is not dynamic"
        if [first] != rows:
            return f"the first dimension of {value.name} is {first}, not {rows[0]}"
        if first in others:
            return f"{value.name} has {first} in another dimension too"
    least, _, greatest = (shape[0] for shape in manifest.ranges[manifest.inputs[0]])
    return f"{rows[0]} goes from {least} to {greatest}" if least > 1 or greatest < 2 else None


def _quoted(text: object) -> str:
    return f'"{text_encoding.CEscape(str(text).encode(), as_utf8=False)}"'


def _port(kind: str, value: onnx.ValueInfoProto, batched: bool) -> str:
    """The line of config.pbtxt that declares one input or output."""
    dims = [size if isinstance(size, int) else -1 for size in _sizes(value)[batched:]]
    # The server has no tensors of rank 0.
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    return (
        f"{kind} {{ name: {_quoted(value.name)} data_type: TYPE_{_TYPES[_type(value)]} {shape} }}"
    )


def _config(
    model: onnx.ModelProto, manifest: Manifest, library: PurePosixPath, most: int
) -> Iterator[str]:
    """The lines of config.pbtxt. `most` is the largest batch size, or 0 for no batching."""
    yield f"name: {_quoted(manifest.name)}"
    yield 'backend: "onnxruntime"'
    yield f"default_model_filename: {_quoted(f'{manifest.name}.onnx')}"
    yield f"max_batch_size: {most}"
    yield from (_port("input", value, most > 0) for value in model.graph.input)
    yield from (_port("output", value, most > 0) for value in model.graph.output)
    if most:
        yield f"dynamic_batching {{ max_queue_delay_microseconds: {_DELAY_MICROSECONDS} }}"
    yield "instance_group { kind: KIND_GPU }"
    yield f"model_operations {{ op_library_filename: {_quoted(library)} }}"
    tf32 = int(Tf32Rule(model).allows())
    yield "optimization { execution_accelerators { gpu_execution_accelerator {"
    yield f'  name: "cuda" parameters {{ key: "use_tf32" value: "{tf32}" }}'
    yield "} } }\n"
