"""Builds a traced model for each back end of one `kernship.compile`, and writes the files."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import _native
from ..assembly.analysis import Analysis
from ..assembly.interface import ModelInterface
from ..assembly.native import assemble_model, native_options
from ..errors import Error, refusal
from ..ir.events import Compute
from ..serving import checksums, exports, op_file, weights
from ..serving.manifest import Manifest
from ..tracing.options import SizeRule, TraceOptions

if TYPE_CHECKING:
    from ..onnx.model import Exported

_RECURRENT = (torch.ops.aten.lstm.input, torch.ops.aten.gru.input)


def trace_options(backends: Sequence[str], sizes: SizeRule, archs: Any) -> TraceOptions:
    """The options of the one trace from which all these back ends are built."""
    if {*backends} == {"native"}:
        return native_options(sizes, archs)
    from ..onnx.model import onnx_options

    return onnx_options(sizes, archs)


def build_graph(interface: ModelInterface, backends: Sequence[str]) -> "Exported":
    from ..onnx.model import ModelBuilder  # a native export does without ONNX

    return ModelBuilder(interface, "tensorrt" in backends).build()


class ExportBuild:
    """The back ends of a new export, and the model in the form that each of them needs.

    With `is_default`, the user did not choose them. Then one that cannot take the model is left
    out, with a note, as long as another remains.
    """

    def __init__(self, backends: Sequence[str], is_default: bool) -> None:
        self.backends, self._is_default = [*dict.fromkeys(backends)], is_default
        self.graph: Exported | None = None
        self._native: op_file.NativeModel | None = None
        self._notes: list[str] = []

    @contextlib.contextmanager
    def attempt(self, *backends: str) -> Iterator[None]:
        """Leave these back ends out if the block fails, or else pass its error on."""
        try:
            yield
        except Error as error:
            remaining = [name for name in self.backends if name not in backends]
            if not (self._is_default and remaining):
                raise
            self.backends = remaining
            self._notes.append(f"it has no back end '{backends[0]}': {error}")

    def build(self, interface: ModelInterface) -> Manifest:
        """Call this within the model's `analyse`. Returns the manifest, as yet without files."""
        if self.backends != ["native"]:
            with self.attempt("onnx", "tensorrt"):
                self.graph = build_graph(interface, self.backends)
        if "native" in self.backends:
            with self.attempt("native"):
                if self._is_default and self.graph:
                    _refuse_recurrent(interface.analysis)
                interface.analysis.progress("assembling the native op")
                self._native = assemble_model(interface)
        return self.graph.manifest if self.graph else interface.manifest()

    def described(self, manifest: Manifest) -> Manifest:
        """The manifest, with the back ends that remain and the notes on the others."""
        native = self._native if "native" in self.backends else None
        return dataclasses.replace(
            manifest,
            backends=self.backends,
            libraries=native.op.libraries() if native else [],
            notes=[*manifest.notes, *self._notes],
        )

    def write(self, manifest: Manifest, interface: ModelInterface, folder: Path) -> Path:
        """Write the export's files into a staging folder, and return the main one."""
        native = self._native if "native" in manifest.backends else None
        op, model = (folder / f"{manifest.name}{suffix}" for suffix in (".ksop", ".onnx"))
        stored = [folder / op_file.weights_name(manifest)] if native and native.tensors else []
        if native and stored:
            weights.write(stored[0], native.tensors)
            manifest = dataclasses.replace(
                manifest,
                buffers=dict.fromkeys(interface.buffers, stored[0].name),
                digests={stored[0].name: checksums.of_file(stored[0])},
            )
        if self.graph:
            from ..serving import bundle

            shared = self.graph.shared_with(native) if native else {}
            manifest = bundle.write(model, self.graph.model, manifest, interface.buffers, shared)
        if not native:
            return model
        manifest = manifest.with_files(*stored)
        manifest.digests[exports.OP_DIGEST] = _native.digest(native.op.serialize())
        if self.graph:
            manifest.digests[exports.ONNX_DIGEST] = checksums.of_file(model)
        op_file.write(op, native.op, manifest)
        return op


def _refuse_recurrent(analysis: Analysis) -> None:
    """An op would unroll such a layer, and be far slower to export and to run than ONNX's node."""
    for event in (event for trace in analysis.paths.traces for event in trace.events):
        if isinstance(event, Compute) and event.operator in _RECURRENT:
            raise refusal(
                "it would unroll this recurrent layer; name that back end to have it anyway",
                event.site,
            )
