"""Tells the files of an earlier export, even a damaged one, from a user's files of those names."""

import json
from collections.abc import Callable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..errors import FileError, refusal
from ..support import disk
from ..support.installation import ONNXRUNTIME_LIBRARY

_MANIFEST_KEYS = {"archs", "arguments", "scalars", "aligned", "signature", "kernship"}
_MODEL_START = onnx.ModelProto(ir_version=10, producer_name="kernship").SerializeToString()


def check_replaceable(model: Path, manifest: Path) -> None:
    """Check that an export would overwrite no file of the user's at these two paths."""
    _check(manifest, _is_our_manifest, "move it, or export to another folder")
    _check(model, _is_our_model, "move it, or give the export another name or folder")


def _check(path: Path, is_ours: Callable[[bytes], bool], advice: str) -> None:
    """Refuse to replace a user's file. `is_ours` raises if the file cannot be understood."""
    with disk.refusing_os_errors(f"export to {path.parent}"):
        if not path.is_file() or not (data := path.read_bytes()):
            return
        try:
            may_replace = is_ours(data)
        except (ValueError, RecursionError, DecodeError):
            # It is taken for a damaged file of ours if the folder has held an export.
            may_replace = path.with_name(ONNXRUNTIME_LIBRARY.name).exists()
    if not may_replace:
        raise refusal(
            f"the export would overwrite {path}, which kernship did not write; {advice}",
            kind=FileError,
        )


def _is_our_manifest(data: bytes) -> bool:
    fields = json.loads(data)
    # Damage may have changed some of the keys.
    return isinstance(fields, dict) and 2 * len(_MANIFEST_KEYS & {*fields}) > len(_MANIFEST_KEYS)


def _is_our_model(data: bytes) -> bool:
    if data.startswith(_MODEL_START):  # this spares parsing the weights
        return True
    # A damaged file of ours still has our name in it, or starts with zeros.
    if b"kernship" not in data and not data.startswith(b"\0"):
        return False
    model = onnx.ModelProto.FromString(data)
    if not model.HasField("graph"):
        raise ValueError("it is not a whole model")
    marks = (model.producer_name, *(entry.key for entry in model.metadata_props))
    return any(str(mark).startswith("kernship") for mark in marks)
