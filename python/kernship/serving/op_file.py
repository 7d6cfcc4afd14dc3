"""Writes and reads the .ksop file of a native export: the model's op, with the manifest."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import _native
from ..errors import ArgumentError, FormatError, refusal
from ..runtime.op import MANIFEST_KEY, manifest_text
from ..support import disk
from .manifest import Manifest


@dataclass
class NativeModel:
    """A model as one op in memory, before it is saved to a folder."""

    op: _native.Op
    # The values of its held tensors by name, with their dimensions in memory order.
    tensors: dict[str, torch.Tensor]
    # The other names of each tensor that the model has several times, with the one that is stored.
    twins: dict[str, str]


def weights_name(manifest: Manifest) -> str:
    return f"{manifest.stem}.safetensors"


def write(path: Path, op: _native.Op, manifest: Manifest) -> None:
    """Write the op, which then names its weights file and holds the manifest."""
    data = op.data()
    data.metadata = json.dumps(json.loads(data.metadata) | {MANIFEST_KEY: manifest.text()})
    if data.held:
        data.weights_file = weights_name(manifest)
        data.weights_checksum = manifest.digests[data.weights_file]
    path.write_bytes(_native.Op.build(data).serialize())


def read(path: Path) -> tuple[_native.Op, Manifest]:
    """The op, whose checksum covers its manifest too. No other file is read."""
    with disk.refusing_os_errors(f"read {path}"):
        path.stat()  # tells a missing file from one that cannot be read
    op = _native.Op.load(os.fsencode(path))
    if (text := manifest_text(op)) is None:
        raise refusal(
            f"{path} is an op and not a model; open it with kernship.Op.load", kind=ArgumentError
        )
    manifest = Manifest.parse(text, path)
    state = {tensor.name for tensor in op.held if tensor.written}
    if state != manifest.buffers.keys() or (op.held and op.weights_file not in manifest.files):
        raise FormatError(f"the manifest in {path} is damaged: it does not describe that op")
    return op, manifest
