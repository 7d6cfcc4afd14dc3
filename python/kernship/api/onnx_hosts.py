"""Runs the .onnx file of an export, in ONNX Runtime or in TensorRT."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _native, emulation
from ..runtime.tensors import described, output_dtypes, real_pairs
from ..serving import bundle
from ..serving.exports import StoredExport
from ..serving.scalars import shapes
from ..serving.session import OnnxSession
from ..serving.tf32 import Tf32Rule
from ..support import forks
from ..tensorrt.engine import Engine


class OnnxHosts:
    """The sessions and engines of one `Compiled`.

    `opening` surrounds each reading of the export's files, and raises if one has been replaced.
    """

    def __init__(
        self, export: StoredExport, opening: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        assert export.onnx_path
        self._path, self._manifest, self._opening = export.onnx_path, export.manifest, opening
        if (model := export.model) is None:
            with opening():
                model = bundle.read(self._path)[0]
        self._only_ops = all(node.domain == bundle.DOMAIN for node in model.graph.node)
        self.tf32, self._is_random = Tf32Rule(model), bundle.is_random(model)
        signature = self._manifest.signature_op()
        self._binding, self._dtypes = _native.Binding(signature), output_dtypes(signature.data())
        self.sessions: dict[tuple[torch.device, int | None, bool, bool], OnnxSession] = {}
        self._engines: dict[tuple[torch.device, int | None, bool], Engine] = {}
        self._lock = forks.lock()

    def outputs(
        self,
        inputs: Mapping[str, torch.Tensor],
        scalars: Sequence[Any],
        buffers: Mapping[str, torch.Tensor],
        backend: str,
        cuda_graph: bool,
    ) -> list[torch.Tensor]:
        """Run on contiguous tensors, and return a list of the model's outputs."""
        manifest, tensors = self._manifest, [*inputs.values()]
        layouts, device = self._binding.infer(described(tensors), [*scalars]), tensors[0].device
        host = self._session(device, cuda_graph) if backend == "onnx" else self.engine(device)
        bound = {**inputs, **buffers}
        state = {new: bound[old] for old, new in manifest.state.items()}
        outputs = {
            name: state[name] if name in state else torch.empty(sizes, dtype=dtype, device=device)
            for name, dtype, (sizes, _, _) in zip(
                manifest.outputs, self._dtypes, layouts, strict=True
            )
        }
        read = {name: real_pairs(tensor) for name, tensor in bound.items()}
        made = {name: real_pairs(tensor) for name, tensor in (outputs | state).items()}
        with emulation.running():
            host.run(read, shapes(manifest.scalars, scalars), made, [made[n] for n in state])
        return [outputs[name] for name in manifest.outputs]

    def _session(self, device: torch.device, cuda_graph: bool) -> OnnxSession:
        # A session keeps its precision, so a change of PyTorch's settings needs another one.
        cuda_graph, tf32 = cuda_graph and device.type == "cuda", self.tf32.allows()
        key = (device, emulation.active_arch(), cuda_graph, tf32)
        with self._lock:
            if key not in self.sessions:
                self.sessions[key] = self._open(
                    OnnxSession, device, cuda_graph, self._only_ops, tf32, self._is_random
                )
            return self.sessions[key]

    def engine(self, device: torch.device) -> Engine:
        tf32 = self.tf32.allows()
        key = (device, emulation.active_arch(), tf32)
        with self._lock:
            if key not in self._engines:
                self._engines[key] = self._open(Engine, device, tf32, self._is_random)
            return self._engines[key]

    def _open[Host](self, host: Callable[..., Host], *arguments: object) -> Host:
        with self._opening():
            return host(self._path, *arguments)

    def close(self) -> None:
        with self._lock:
            self.sessions.clear()
            self._engines.clear()
