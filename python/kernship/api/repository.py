"""Lays an export out as a model of NVIDIA Triton Inference Server's ONNX Runtime back end."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import onnx
import torch
from google.protobuf import text_encoding

from .. import emulation
from ..errors import ArgumentError, Error, VerificationError, refusal
from ..serving import bundle
from ..serving.tf32 import Tf32Rule
from ..support import disk, log
from ..support.installation import ONNXRUNTIME_LIBRARY
from .compiled import Compiled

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
    compiled: Compiled,
    folder: str | os.PathLike[str],
    *,
    served_at: str | None = None,
    batching: str = "auto",
) -> Path:
    """Add an export to the repository in `folder`, and return the path of its config.pbtxt.

    `served_at` is the repository's path on the server, if that differs. With `batching="auto"`,
    requests share a batch only if a trial shows that rows do not affect each other.
    """
    if batching not in BATCHING:
        raise refusal(
            f"batching is one of {', '.join(BATCHING)}, got {batching!r}", kind=ArgumentError
        )
    root = PurePosixPath(served_at or Path(folder).absolute())
    if not root.is_absolute():
        raise refusal(
            f"the server needs an absolute path to its repository, got {served_at!r}",
            kind=ArgumentError,
        )
    model, manifest = bundle.read(compiled.onnx_path)
    _check_servable(manifest, [*model.graph.input, *model.graph.output])
    most = 0
    if batching != "off":
        if obstacle := _shapes_obstacle(model.graph, manifest) or (
            batching == "auto" and _rows_obstacle(compiled)
        ):
            if batching == "on":
                raise refusal(f"requests cannot share a batch: {obstacle}")
            log.note(f"{manifest.name}: requests will not share a batch: {obstacle}")
        else:
            most = manifest.ranges[manifest.inputs[0]][2][0]
    library = root / manifest.name / _VERSION / ONNXRUNTIME_LIBRARY.name
    config = Path(folder) / manifest.name / "config.pbtxt"
    bundle.copy(compiled.onnx_path, manifest, config.with_name(_VERSION), [])
    disk.write_bytes(config, "\n".join(_config(model, manifest, library, most)).encode())
    return config


def _sizes(value: onnx.ValueInfoProto) -> list[int | str]:
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in dims]


def _type(value: onnx.ValueInfoProto) -> str:
    return str(onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type))


def _check_servable(manifest: bundle.Manifest, values: Sequence[onnx.ValueInfoProto]) -> None:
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


def _shapes_obstacle(graph: onnx.GraphProto, manifest: bundle.Manifest) -> str | None:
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


def _rows_obstacle(compiled: Compiled) -> str | None:
    """Why a trial run did not show that a batch's rows are independent, or None if it did."""
    from .emulate import emulate  # needs Triton, which the rest of this module does not

    emulated = not torch.cuda.is_available() and not emulation.active_arch()
    try:
        with emulate(compiled.manifest.archs[-1]) if emulated else contextlib.nullcontext():
            compiled._verify_rows()
    except VerificationError as error:
        return f"rows affect each other: {error}"
    except Error as error:
        return f"there was no trial, since {error}. If rows are independent, turn batching on"
    return None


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
    model: onnx.ModelProto, manifest: bundle.Manifest, library: PurePosixPath, most: int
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
