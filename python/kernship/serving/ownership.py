"""Tells the files of an earlier export, even a damaged one, from a user's files of those names."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from .. import _native
from ..errors import FileError, FormatError, refusal
from ..runtime.op import manifest_text
from ..support import disk
from ..support.installation import ONNXRUNTIME_LIBRARY
from . import exports
from .manifest import MANIFEST
from .staging import ID, matching

_MANIFEST_KEYS = {"archs", "arguments", "scalars", "aligned", "signature", "kernship"}


def check_replaceable(folder: Path, name: str, backends: Collection[str]) -> None:
    """Check that an export for these back ends would overwrite no file of the user's."""
    advice = "move it, or give the export another name or folder"
    _check(folder / MANIFEST, _is_our_manifest, "move it, or export to another folder")
    if "native" in backends:
        _check(folder / f"{name}.ksop", _is_our_op, advice)
    if {*backends} - {"native"}:
        _check(folder / f"{name}.onnx", _is_our_model, advice)


def _check(path: Path, is_ours: Callable[[bytes], bool], advice: str) -> None:
    """Refuse to replace a user's file. `is_ours` raises if the file cannot be understood."""
    with disk.refusing_os_errors(f"export to {path.parent}"):
        if not path.is_file() or not (data := path.read_bytes()):
            return
        try:
            may_replace = is_ours(data)
        except (ValueError, RecursionError, FormatError):
            may_replace = _has_held_export(path.parent)  # then it is taken for a damaged one
    if not may_replace:
        raise refusal(
            f"the export would overwrite {path}, which kernship did not write; {advice}",
            kind=FileError,
        )


def _has_held_export(folder: Path) -> bool:
    return (
        (folder / ONNXRUNTIME_LIBRARY.name).exists()
        or bool(matching(folder, rf".+\.{ID}\.safetensors"))
        or any(map(exports.id_of_op, folder.glob("*.ksop")))
        or _has_our_manifest(folder)
    )


def _has_our_manifest(folder: Path) -> bool:
    try:
        return _is_our_manifest((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return False


def _is_our_manifest(data: bytes) -> bool:
    fields = json.loads(data)
    # Damage may have changed some of the keys.
    return isinstance(fields, dict) and 2 * len(_MANIFEST_KEYS & {*fields}) > len(_MANIFEST_KEYS)


def _is_our_op(data: bytes) -> bool:
    """An op that the user has saved is theirs."""
    if not data.startswith((b"KSOP", b"\0")):
        return False
    return manifest_text(_native.Op.parse(data)) is not None


def _is_our_model(data: bytes) -> bool:
    import onnx  # which a native export does without
    from google.protobuf.message import DecodeError

    start = onnx.ModelProto(ir_version=10, producer_name="kernship").SerializeToString()
    if data.startswith(start):  # this spares parsing the weights
        return True
    # A damaged file of ours still has our name in it, or starts with zeros.
    if b"kernship" not in data and not data.startswith(b"\0"):
        return False
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ValueError("it is not a whole model") from None
    if not model.HasField("graph"):
        raise ValueError("it is not a whole model")
    marks = (model.producer_name, *(entry.key for entry in model.metadata_props))
    return any(str(mark).startswith("kernship") for mark in marks)
