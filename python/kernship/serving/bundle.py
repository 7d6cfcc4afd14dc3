"""Writes and reads the folder of an exported model. docs/format.md describes its files.

The .onnx file holds the manifest and refers to data files whose names are unique to each export.
Replacing that one file therefore switches from one whole export to the next.
"""

import base64
import contextlib
import dataclasses
import functools
import json
import os
import re
import secrets
import shutil
import stat
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError, EncodeError

from .. import _native
from ..errors import Error, FileError, FormatError, MissingFileError, UnsupportedError
from ..runtime import calling
from ..runtime.calling import Tree
from ..runtime.op import Op
from ..support import disk
from ..support.installation import ONNXRUNTIME_LIBRARY
from . import checksums, ownership, state_files
from .annotations import fits
from .scalars import FLOAT_WORD_BITS, ScalarInputs
from .staging import DATA, ENGINE, ID, matching, staging_folder

DOMAIN = "kernship"
MAX_IN_PLACE = 8  # the largest n of the node types Op<n>, which update n tensors in place
FORMAT = 1
MAX_NAME_BYTES = 128  # leaves room for the rest of an engine's file name
MANIFEST = "manifest.json"
_METADATA_KEY = "kernship.manifest"
_CHECKSUM_KEY = "kernship.checksum"
VARY_WITH_ID = (_METADATA_KEY, _CHECKSUM_KEY)  # entries of the model's metadata
_INLINE_BYTES = 64 << 20
_MAX_ONNX_BYTES = 2**31 - 1  # protobuf's limit
_GRAPH = "graph"


@dataclass
class Manifest:
    """What a host needs to know to call an exported model. Stored as JSON in the .onnx file."""

    name: str
    archs: list[str]
    arguments: dict[str, Tree]
    result: Tree
    inputs: list[str]  # graph inputs, in the order of the arguments' tensors
    scalars: dict[str, ScalarInputs]  # in the order of the arguments
    ranges: dict[str, list[list[int]]]  # per dynamic input: its least, example and greatest shape
    outputs: list[str]  # graph outputs, in the order of the result's tensors
    state: dict[str, str]  # each input that the model updates, and the output to bind to it
    aligned: list[str]  # inputs whose address must be a multiple of 16
    notes: list[str]
    signature: str  # an op without steps, in base64, that checks a call and infers its shapes
    buffers: dict[str, str] = field(
        default_factory=dict
    )  # for each state tensor that the model owns, the file with its initial value
    files: dict[str, int] = field(
        default_factory=dict
    )  # the data files that must be beside the .onnx file, with their sizes in bytes
    digests: dict[str, str] = field(default_factory=dict)  # of each data file, and of the graph
    # For the inputs that must be laid out as in the example: the order of dimensions in memory.
    layouts: dict[str, list[int]] = field(default_factory=dict)
    backends: list[str] = field(default_factory=lambda: ["onnx"])  # the first is the default
    plugin_api: str = "auto"
    has_float64: bool = False  # whether any ordinary operator has a float64 result
    # Why it is not proved that the rows of a batch are independent, or "" if it is.
    batching_obstacle: str = "the release that wrote this export did not look at its rows"
    is_named: bool = True  # False if `name` is only that of the model's class or function
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    format: int = FORMAT
    kernship: str = _native.version

    @property
    def stem(self) -> str:
        """The prefix of the names of this export's data files and engines."""
        return f"{self.name}.{self.id}"

    def signature_op(self) -> _native.Op:
        return _native.Op.parse(decode(self.signature))

    def check(self) -> None:
        """Validate a manifest that was read from a file. Raises ValueError if it is malformed."""
        for name, hint in typing.get_type_hints(Manifest).items():
            if not fits(getattr(self, name), hint):
                raise ValueError(f"its {name} has the wrong type")
        data = re.compile(rf"{re.escape(self.stem)}\.({DATA})")
        named = is_name(self.name) and re.fullmatch(ID, self.id)
        if not named or not all(map(data.fullmatch, (*self.files, *self.buffers.values()))):
            raise ValueError("it names a file that is not the export's own")
        signature = self.signature_op().data()
        calling.Convention(self.arguments, self.result, signature)
        words = {
            _native.SymbolKind.IntScalar: 1,
            _native.SymbolKind.FloatScalar: len(FLOAT_WORD_BITS),
        }
        carriers = [words[symbol.kind] for symbol in signature.symbols if symbol.kind in words]
        if (
            len(set(self.inputs)) != len(signature.inputs)
            or (len(self.inputs), len(self.outputs))
            != (len(signature.inputs), len(signature.outputs))
            or [len(scalar["inputs"]) for scalar in self.scalars.values()] != carriers
            or not self.state.keys() <= {*self.inputs, *self.buffers}
        ):
            raise ValueError("its inputs and outputs are not those of its signature")
        if not self.backends:
            raise ValueError("it has no back end")


def is_name(name: str) -> bool:
    """Whether `name` is allowed for an export, and so is safe to use in file names."""
    return bool(re.fullmatch(r"\w[\w. -]*", name)) and len(name.encode()) <= MAX_NAME_BYTES


def replaced(path: Path) -> FileError:
    return FileError(f"{path} was replaced or removed; load the export again")


def check_folder(folder: Path) -> None:
    """Check that `folder` can be written or created, so that an export fails before long work."""
    with disk.refusing_os_errors(f"export to {folder}"):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise FileError(
            f"cannot export to {folder}: {existing} is not a folder that can be written"
        )


@contextlib.contextmanager
def _publishing(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yield a temporary path for the .onnx file; its data files go beside it.

    If the block succeeds, the files move into `folder`, with the .onnx file and the manifest last.
    Once all that is on the disk, the files of the export that it replaces are deleted.
    """
    with disk.refusing_os_errors(f"export to {folder}"):
        disk.make_folder(folder)
        with disk.locked(folder) as alone:
            model = folder / f"{manifest.name}.onnx"
            ownership.check_replaceable(model, folder / MANIFEST)
            with staging_folder(model, manifest.id, lambda p: read(p)[1].id, alone) as staging:
                yield (staged := staging / model.name)
                shutil.copy(ONNXRUNTIME_LIBRARY, staging)
                (staging / MANIFEST).write_text(json.dumps(dataclasses.asdict(manifest), indent=1))
                last = [staged, staging / MANIFEST]
                first = sorted({*staging.iterdir()} - {*last})
                disk.publish(folder, first, *([path] for path in last))


def engines(folder: Path, manifest: Manifest) -> list[Path]:
    return matching(folder, rf"{re.escape(manifest.stem)}\.{ENGINE}")


def save(
    folder: Path,
    model: ir.Model,
    manifest: Manifest,
    buffers: Mapping[str, torch.Tensor],
    complete: Callable[[Path], None],
) -> Path:
    """Write an export into `folder`, and return the path of its .onnx file.

    `complete` is called with the staged .onnx file before it is published. It may add files beside
    that file, or raise to cancel the export.
    """
    with _publishing(folder, manifest) as staged:
        _stage(staged, model, manifest, buffers)
        try:
            ops(read_checked(staged)[0])
        except Error as error:
            raise UnsupportedError(
                "the new export cannot be read back, so it was not saved and any earlier one is "
                f"unchanged: {error}"
            ) from None
        complete(staged)
    return folder.absolute() / staged.name


def copy(
    path: Path,
    manifest: Manifest,
    folder: Path,
    more: Sequence[Path],
    ready: Callable[[], None] = lambda: None,
) -> list[Path]:
    """Copy the export at `path` and the files in `more` into `folder`. Returns the new paths.

    `ready` is called when the copies have been checked, just before they are published.
    """
    files = [path, *map(path.with_name, manifest.files), *more]

    def check(model: Path) -> None:
        if read_checked(model)[1].id != manifest.id:
            raise replaced(path)
        for file in more:
            checksums.check_engine(model.with_name(file.name))

    check(path)  # so that an error names the user's file, and not its copy
    with _publishing(folder, manifest) as staged:
        for file in files:
            shutil.copy(file, staged.with_name(file.name) if file != path else staged)
        check(staged)
        ready()
    library = ONNXRUNTIME_LIBRARY.name
    names = (staged.name, *(file.name for file in files[1:]), library, MANIFEST)
    return [folder / name for name in names]


def _stage(
    path: Path, model: ir.Model, manifest: Manifest, buffers: Mapping[str, torch.Tensor]
) -> None:
    """Write the model, its weights and its state, and record those files in `manifest`."""
    stem = manifest.stem
    for index, (name, tensor) in enumerate(buffers.items()):
        manifest.buffers[name] = f"{stem}.state{index}.pb"
        state_files.write(path.with_name(manifest.buffers[name]), name, tensor)
    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > _INLINE_BYTES:
        ir.external_data.unload_from_model(
            model, path.parent, f"{stem}.data", size_threshold_bytes=1024
        )
    manifest.files = {file.name: file.stat().st_size for file in path.parent.iterdir()}
    manifest.digests = {name: checksums.of_file(path.with_name(name)) for name in manifest.files}
    try:
        whole = ir.serde.serialize_model(model)
        manifest.digests[_GRAPH] = _graph_checksum(whole)
        whole.metadata_props.add(key=_METADATA_KEY, value=json.dumps(dataclasses.asdict(manifest)))
        whole.metadata_props.add(key=_CHECKSUM_KEY, value=_header_checksum(whole))
        path.write_bytes(whole.SerializeToString())
    except EncodeError as error:
        raise UnsupportedError(
            f"the graph of {manifest.name} does not fit an ONNX file, which holds at most 2 GiB "
            f"besides the weights ({error}); export the model in parts, or for fewer architectures"
        ) from None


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


def find(path: Path) -> Path:
    """The .onnx file of an export, given either the export's folder or that file."""
    with disk.refusing_os_errors(f"read {path}"):
        if not path.is_dir():
            return path
        if not (path / MANIFEST).exists():
            raise MissingFileError(f"{path} holds no export: it has no {MANIFEST}")
    try:
        name = json.loads(disk.read_bytes(path / MANIFEST))["name"]
        if not is_name(name):
            raise ValueError("it names a file that is not the export's own")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path / MANIFEST} is damaged: {error}") from None
    return path / f"{name}.onnx"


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
    try:
        fields = json.loads(text)
        if (version := fields["format"]) == FORMAT:
            manifest = Manifest(**fields)
            manifest.check()
    except (ValueError, KeyError, TypeError, RecursionError, Error) as error:
        raise FormatError(f"the manifest in {path} is damaged: {error}") from None
    if version != FORMAT:
        raise FormatError(
            f"{path} has format {version!r}, and kernship {_native.version} reads {FORMAT}"
            + "; upgrade kernship" * (isinstance(version, int) and version > FORMAT)
        )
    return model, manifest


def _metadata(model: onnx.ModelProto, key: str) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == key), None)


def read_checked(path: Path) -> tuple[onnx.ModelProto, Manifest]:
    """Like `read`, but also compare the size and checksum of every file with the recorded ones.

    An export of an earlier release may lack some checksums.
    """
    model, manifest = read(path)
    for stored, checksum in (
        (_metadata(model, _CHECKSUM_KEY), _header_checksum),
        (manifest.digests.get(_GRAPH), _graph_checksum),
    ):
        if stored is not None and stored != checksum(model):
            raise checksums.mismatch(path)
    for name, size in manifest.files.items():
        with disk.refusing_os_errors(f"read {path.with_name(name)}"):
            actual = path.with_name(name).stat().st_size
        if actual != size:
            raise FormatError(f"{path.with_name(name)} has {actual} bytes instead of {size}")
        checksums.check(path.with_name(name), manifest.digests.get(name))
    return model, manifest


def read_state(folder: Path, manifest: Manifest) -> dict[str, torch.Tensor]:
    """The first value of each state tensor that the model owns.

    This may be long after loading, so the files are checked again.
    """
    state = {name: state_files.read(folder / file) for name, file in manifest.buffers.items()}
    for file in (folder / file for file in manifest.buffers.values()):
        for part in (file, state_files.data_file(file)):
            checksums.check(part, manifest.digests.get(part.name))
    return state


def decode(text: str | bytes) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise FormatError("an op in the model is damaged: it is not base64") from None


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
