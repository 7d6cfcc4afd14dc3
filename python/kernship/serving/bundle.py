"""An export's folder. docs/format.md describes it.

The .onnx file holds the manifest and names its data files, which are new with each export.
Replacing that one file therefore switches from one whole export to the next.
"""

import base64
import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnx_ir.tensor_adapters
import torch
from google.protobuf.message import DecodeError

from .. import _native, paths
from ..calling import Tree
from ..errors import Error
from ..op import Op

DOMAIN = "kernship"
MAX_IN_PLACE = 8
FORMAT = 1
_MANIFEST = "manifest.json"
_METADATA_KEY = "kernship.manifest"
_INLINE_BYTES = 64 << 20


@dataclass
class Manifest:
    name: str
    archs: list[str]
    arguments: dict[str, Tree]
    result: Tree
    inputs: list[str]  # graph inputs, in the order of the arguments' tensors
    scalars: list[str]  # the entries of the graph input "scalars"
    outputs: list[str]  # graph outputs, in the order of the result's tensors
    state: dict[str, str]  # inputs, and the outputs to bind to the same buffers
    aligned: list[str]  # inputs whose address must be a multiple of 16
    notes: list[str]
    signature: str  # an op without steps, in base64, that checks a call and infers its shapes
    buffers: dict[str, str] = field(
        default_factory=dict
    )  # the model's own state: files of first values
    files: dict[str, int] = field(
        default_factory=dict
    )  # what the model needs beside it, with sizes
    format: int = FORMAT
    kernship: str = _native.version


def check_folder(folder: Path) -> None:
    """Fail before any long work."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Error(f"cannot export to {folder}: {existing} is not a folder that can be written")


@contextlib.contextmanager
def _publishing(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yields where to write the .onnx file and its data; on success they move into `folder`."""
    target = folder / f"{manifest.name}.onnx"
    try:
        outdated = set(read(target)[1].files)
    except Error:
        outdated = set()
    with paths.refusing_os_errors(f"export to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            staging = Path(name)
            yield staging / target.name
            shutil.copy(paths.library_path("onnxruntime"), staging)
            (staging / _MANIFEST).write_text(json.dumps(dataclasses.asdict(manifest), indent=1))
            last = [staging / target.name, staging / _MANIFEST]
            for path in (*(set(staging.iterdir()) - set(last)), *last):
                path.replace(folder / path.name)
        for name in outdated - manifest.files.keys():
            (folder / name).unlink(missing_ok=True)


def save(
    folder: Path, model: ir.Model, manifest: Manifest, buffers: Mapping[str, torch.Tensor]
) -> Path:
    with _publishing(folder, manifest) as staged:
        _stage(staged, model, manifest, buffers)
    return folder.absolute() / staged.name


def copy(path: Path, manifest: Manifest, folder: Path) -> list[Path]:
    with _publishing(folder, manifest) as staged:
        shutil.copy(path, staged)
        for name in manifest.files:
            shutil.copy(path.with_name(name), staged.with_name(name))
    library = Path(paths.library_path("onnxruntime")).name
    return [folder / name for name in (staged.name, *manifest.files, library, _MANIFEST)]


def _stage(
    path: Path, model: ir.Model, manifest: Manifest, buffers: Mapping[str, torch.Tensor]
) -> None:
    stem = f"{manifest.name}.{secrets.token_hex(4)}"
    for index, (name, tensor) in enumerate(buffers.items()):
        manifest.buffers[name] = f"{stem}.state{index}.pb"
        proto = ir.serde.serialize_tensor(ir.tensor(tensor.detach().cpu().contiguous(), name=name))
        path.with_name(manifest.buffers[name]).write_bytes(proto.SerializeToString())
    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > _INLINE_BYTES:
        ir.external_data.unload_from_model(
            model, path.parent, f"{stem}.data", size_threshold_bytes=1024
        )
    manifest.files = {file.name: file.stat().st_size for file in path.parent.iterdir()}
    model.metadata_props[_METADATA_KEY] = json.dumps(dataclasses.asdict(manifest))
    ir.save(model, path)


def find(path: Path) -> Path:
    """The .onnx file of an export, from its folder or itself."""
    if not path.is_dir():
        return path
    if not (path / _MANIFEST).exists():
        raise Error(f"{path} holds no export: it has no {_MANIFEST}")
    try:
        return path / Path(f"{json.loads(paths.read_bytes(path / _MANIFEST))['name']}.onnx").name
    except (ValueError, KeyError, TypeError) as error:
        raise Error(f"{path / _MANIFEST} is damaged: {error}") from None


def read(path: Path) -> tuple[onnx.ModelProto, Manifest]:
    """The model without its external weights, and its manifest."""
    try:
        model = onnx.ModelProto.FromString(paths.read_bytes(path))
    except DecodeError:
        raise Error(f"{path} is not a whole ONNX file") from None
    text = next((entry.value for entry in model.metadata_props if entry.key == _METADATA_KEY), None)
    if text is None:
        raise Error(
            f"{path} has no kernship manifest: it is truncated, or kernship did not write it"
        )
    try:
        fields = json.loads(text)
        if fields["format"] != FORMAT:
            raise Error(
                f"{path} has format {fields['format']}, "
                f"and kernship {_native.version} reads {FORMAT}"
            )
        manifest = Manifest(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise Error(f"the manifest in {path} is damaged: {error}") from None
    if any(Path(name).name != name for name in (*manifest.files, *manifest.buffers.values())):
        raise Error(f"the manifest in {path} names a file outside its folder")
    return model, manifest


def check_files(path: Path, manifest: Manifest) -> None:
    for name, size in manifest.files.items():
        with paths.refusing_os_errors(f"read {path.with_name(name)}"):
            actual = path.with_name(name).stat().st_size
        if actual != size:
            raise Error(f"{path.with_name(name)} has {actual} bytes instead of {size}")


def read_buffer(path: Path) -> torch.Tensor:
    tensor = ir.serde.deserialize_tensor(onnx.TensorProto.FromString(paths.read_bytes(path)))
    dtype = ir.tensor_adapters.to_torch_dtype(tensor.dtype)
    data = torch.frombuffer(bytearray(tensor.tobytes()) or bytearray(8), dtype=dtype)
    return data[: tensor.size].reshape(tensor.shape.numpy())


def decode(text: str | bytes) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise Error("an op in the model is damaged: it is not base64") from None


def nodes(graph: onnx.GraphProto) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def ops(model: onnx.ModelProto) -> dict[str, Op]:
    """The op of each kernship node, by the node's name. Reading an op verifies it."""
    ours = (node for node in nodes(model.graph) if node.domain == DOMAIN)
    return {n.name: Op(decode(b"".join(a.s for a in n.attribute if a.name == "op"))) for n in ours}
