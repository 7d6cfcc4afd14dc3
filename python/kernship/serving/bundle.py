"""Writes and reads the .onnx file of an export, which holds the graph and the manifest."""

import contextlib
import dataclasses
import functools
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError, EncodeError

from .. import _native
from ..errors import FormatError, UnsupportedError
from ..runtime.op import Op
from ..support import disk
from . import checksums, op_file, state_files, weights
from .manifest import Manifest, decode

DOMAIN = "kernship"
MAX_IN_PLACE = 8  # the largest n of the node types Op<n>, which update n tensors in place
_METADATA_KEY = "kernship.manifest"
_CHECKSUM_KEY = "kernship.checksum"
VARY_WITH_ID = (_METADATA_KEY, _CHECKSUM_KEY)  # entries of the model's metadata
_INLINE_BYTES = 64 << 20
_SMALL_BYTES = 1024  # hosts read tensors such as shapes while they load the graph
_MAX_ONNX_BYTES = 2**31 - 1  # protobuf's limit
_GRAPH = "graph"


def write(
    path: Path,
    model: ir.Model,
    manifest: Manifest,
    buffers: Mapping[str, torch.Tensor],
    shared: Mapping[ir.Value, str],
) -> Manifest:
    """Write the model, its weights and its state. Returns the manifest, now with those files.

    `shared` has the initializers whose bytes are in the native op's weights file, with their keys.
    """
    firsts = {name: f"{manifest.stem}.state{i}.pb" for i, name in enumerate(buffers)}
    files = [*map(path.with_name, firsts.values())]
    for file, (name, tensor) in zip(files, buffers.items(), strict=True):
        state_files.write(file, name, tensor)
    files += filter(Path.exists, [*map(state_files.data_file, files)])
    try:
        with _large_weights_outside(model, path.parent, manifest, shared) as outside:
            whole = ir.serde.serialize_model(model)
        manifest = dataclasses.replace(manifest, buffers=firsts).with_files(*files, *outside)
        manifest.digests[_GRAPH] = _graph_checksum(whole)
        whole.metadata_props.add(key=_METADATA_KEY, value=manifest.text())
        whole.metadata_props.add(key=_CHECKSUM_KEY, value=_header_checksum(whole))
        path.write_bytes(whole.SerializeToString())
    except EncodeError as error:
        raise UnsupportedError(
            f"the graph of {manifest.name} does not fit an ONNX file, which holds at most 2 GiB "
            f"besides the weights ({error}); export the model in parts, or for fewer architectures"
        ) from None
    return manifest


@contextlib.contextmanager
def _large_weights_outside(
    model: ir.Model, folder: Path, manifest: Manifest, shared: Mapping[ir.Value, str]
) -> Iterator[list[Path]]:
    """In this block, a large model's weights are external data in the files that it yields."""
    inside = {v: t for v in model.graph.initializers.values() if (t := v.const_value) is not None}
    if sum(tensor.nbytes for tensor in inside.values()) <= _INLINE_BYTES:
        yield []
        return
    large = [value for value, tensor in inside.items() if tensor.nbytes > _SMALL_BYTES]
    moved: dict[ir.Value, ir.ExternalTensor] = {}
    if own := [value for value in large if value not in shared]:
        tensors, file = [inside[value] for value in own], f"{manifest.stem}.data"
        external = ir.external_data.convert_tensors_to_external(tensors, folder, file)
        moved |= zip(own, external, strict=True)
    if common := [value for value in large if value in shared]:
        extents = weights.extents(folder / (file := op_file.weights_name(manifest)))
        for value in common:
            tensor, (start, end) = inside[value], extents[shared[value]]
            shape, name = ir.Shape(tensor.shape.numpy()), value.name or ""
            moved[value] = ir.ExternalTensor(
                file, start, end - start, tensor.dtype, shape=shape, name=name, base_dir=folder
            )
    try:
        for value in large:
            value.const_value = moved[value]
        yield sorted({folder / tensor.location for tensor in moved.values()})
    finally:
        for value in large:
            value.const_value = inside[value]


def _graph_checksum(model: onnx.ModelProto) -> str:
    return _native.digest(model.graph.SerializeToString())


def _header_checksum(model: onnx.ModelProto) -> str:
    """Covers what affects results besides the graph: the opsets, the manifest and our settings.

    Other metadata is left out, so that users may add their own.
    """
    ours = (entry for entry in model.metadata_props if entry.key.startswith(f"{DOMAIN}."))
    entries = sorted(entry.SerializeToString() for entry in ours if entry.key != _CHECKSUM_KEY)
    header = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    return _native.digest(b"".join([header.SerializeToString(), *entries]))


def read(path: Path) -> tuple[onnx.ModelProto, Manifest]:
    """The model without its external weights, and its manifest. No checksum is compared."""
    with disk.refusing_os_errors(f"read {path}"):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_ONNX_BYTES:
        raise FormatError(f"{path} is not an ONNX file, which is a plain file of less than 2 GiB")
    try:
        model = onnx.ModelProto.FromString(disk.read_bytes(path))
    except DecodeError:
        raise FormatError(f"{path} is not a whole ONNX file") from None
    if (text := _metadata(model, _METADATA_KEY)) is None:
        raise FormatError(
            f"{path} has no kernship manifest: it is truncated, or kernship did not write it"
        )
    return model, Manifest.parse(text, path)


def _metadata(model: onnx.ModelProto, key: str) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == key), None)


def check(path: Path, model: onnx.ModelProto, manifest: Manifest) -> None:
    """Compare what `read` gave with its checksums. Early exports lack some."""
    for stored, checksum in (
        (_metadata(model, _CHECKSUM_KEY), _header_checksum),
        (manifest.digests.get(_GRAPH), _graph_checksum),
    ):
        if stored is not None and stored != checksum(model):
            raise checksums.mismatch(path)


def read_state(folder: Path, manifest: Manifest) -> dict[str, torch.Tensor]:
    """The first value of each state tensor that the model owns.

    This may be long after loading, so the files are checked again.
    """
    state = {name: state_files.read(folder / file) for name, file in manifest.buffers.items()}
    for file in (folder / file for file in manifest.buffers.values()):
        for part in (file, state_files.data_file(file)):
            checksums.check(part, manifest.digests.get(part.name))
    return state


def nodes(graph: onnx.GraphProto) -> Iterator[Any]:
    """Every node of a graph, including those in subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def op_of(node: onnx.NodeProto) -> bytes:
    """The serialised op in a node's "op" attribute, without any TensorRT tactics after it."""
    text = b"".join(attribute.s for attribute in node.attribute if attribute.name == "op")
    return decode(text.partition(b",")[0])


def ops(model: onnx.ModelProto) -> dict[str, Op]:
    """The op of each kernship node, by the node's name. Reading an op verifies it."""
    parse = functools.cache(Op)
    return {n.name: parse(op_of(n)) for n in nodes(model.graph) if n.domain == DOMAIN}


def is_random(model: onnx.ModelProto) -> bool:
    """Whether any node draws random numbers."""
    found = {op_of(node) for node in nodes(model.graph) if node.domain == DOMAIN}
    # Format 1 has no random state, so those ops need not be parsed.
    return any(data[4:8] != b"\1\0\0\0" and _native.Op.parse(data).is_random() for data in found)
