"""An exported model, ready to run."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import _native, calling, emulation, settings
from ..errors import Error, refusal
from ..tensors import TORCH_DTYPES, described, device_of, overlapping
from . import bundle
from .session import Session

if TYPE_CHECKING:
    from ..export.verify import Reference, Report


def check_backend(backend: object) -> None:
    if backend == "tensorrt":
        raise refusal("this release of kernship has no TensorRT back end; use 'onnx'")
    if backend != "onnx":
        raise refusal(f"unknown back end {backend!r}; use 'onnx'")


class Compiled:
    """What `kernship.compile` and `kernship.load` return."""

    def __init__(self, path: Path, reference: "Reference | None" = None) -> None:
        self.onnx_path, self._reference = path, reference
        model, self.manifest = bundle.read(path)
        self._only_ops = all(node.domain == bundle.DOMAIN for node in model.graph.node)
        bundle.check_files(path, self.manifest)
        self._written = path.stat().st_mtime_ns
        signature = _native.Op.parse(bundle.decode(self.manifest.signature))
        self._binding = _native.Binding(signature)
        self._dtypes = [TORCH_DTYPES[o.dtype_code, o.dtype_bits] for o in signature.data().outputs]
        self._sessions: dict[tuple[torch.device, int | None, bool], Session] = {}
        self._lock = threading.Lock()
        self.state: dict[str, torch.Tensor] = {}
        """The buffers that the model updates, by name. They carry over from run to run."""
        self.reset_state()

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def out_dir(self) -> Path:
        return self.onnx_path.parent

    @property
    def notes(self) -> list[str]:
        """Assumed ranges, sizes that cannot run, and copies of state."""
        return self.manifest.notes

    def __repr__(self) -> str:
        return f"<kernship.Compiled {self.name} in {self.out_dir}>"

    def reset_state(self) -> None:
        """Give the model's own buffers the values that they had at export."""
        files = self.manifest.buffers
        self.state = {name: bundle.read_buffer(self.out_dir / file) for name, file in files.items()}

    def run(self, inputs: Any, backend: str = "onnx", cuda_graph: bool = False) -> Any:
        """Run in order with the current stream.

        Contiguous tensors are used where they lie; others are copied. With `cuda_graph`, a call
        with the shapes and addresses of an earlier one replays that one's graph.
        """
        check_backend(backend)
        return self._run(inputs, self.state, cuda_graph)

    def __call__(self, *inputs: Any) -> Any:
        return self.run(inputs)

    def _run(self, inputs: Any, buffers: dict[str, torch.Tensor], cuda_graph: bool) -> Any:
        manifest = self.manifest
        tensors, scalars = calling.flatten(
            manifest.arguments, inputs if isinstance(inputs, tuple | list) else (inputs,)
        )
        device = device_of(manifest.inputs, tensors)
        given = dict(zip(manifest.inputs, tensors, strict=True))
        for first, second in overlapping(given) if manifest.state else ():
            if first in manifest.state or second in manifest.state:
                raise refusal(f"{first} and {second} overlap in memory, and one is written")
        if any(isinstance(number, int) and abs(number) > 2**53 for number in scalars):
            raise refusal("an integer scalar of a model must not exceed 2**53")
        bound = {name: self._usable(name, tensor) for name, tensor in given.items()}
        try:
            layouts = self._binding.infer(described([*bound.values()]), scalars)
            session = self._session(device, cuda_graph)
            with self._lock:
                buffers.update({name: tensor.to(device) for name, tensor in buffers.items()})
            bound |= buffers
            state = {new: bound[old] for old, new in manifest.state.items()}
            outputs = {
                name: state[name]
                if name in state
                else torch.empty(sizes, dtype=dtype, device=device)
                for name, dtype, (sizes, _, _) in zip(
                    manifest.outputs, self._dtypes, layouts, strict=True
                )
            }
            session.run(bound, scalars, outputs | state, [*state.values()])
        except Error as error:
            raise refusal(str(error)) from None
        written = [name for name in manifest.state if name in given]
        for name in written:
            if bound[name] is not given[name]:
                given[name].detach().copy_(bound[name])
            outputs[manifest.state[name]] = given[name]
        torch.autograd.graph.increment_version(given[name] for name in written)
        return calling.unflatten(manifest.result, [outputs[name] for name in manifest.outputs])

    def _usable(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.data_ptr() % 16 and name in self.manifest.aligned:
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous()

    def _session(self, device: torch.device, cuda_graph: bool) -> Session:
        key = (device, emulation.active_arch(), cuda_graph and device.type == "cuda")
        with self._lock:
            if key not in self._sessions:
                if (
                    not self.onnx_path.exists()
                    or self.onnx_path.stat().st_mtime_ns != self._written
                ):
                    raise Error(f"{self.onnx_path} was replaced or removed; load the export again")
                self._sessions[key] = Session(self.onnx_path, device, key[2], self._only_ops)
            return self._sessions[key]

    def verify(
        self,
        model: Callable[..., Any] | None = None,
        inputs: tuple[Any, ...] | None = None,
        dynamic_shapes: Any = None,
        backend: str = "onnx",
        tolerance: float | None = None,
    ) -> "Report":
        """Compare with the eager model at the edges of every variant; raises VerificationError.

        After `load`, pass the arguments that were given to `compile`. Neither the model's state nor
        this object's changes.
        """
        check_backend(backend)
        reference = self._reference
        if model is not None and inputs is not None:
            from ..export.compiler import reference_for

            reference = reference_for(model, inputs, dynamic_shapes, self.manifest.archs)
        elif reference is None or model is not None or inputs is not None:
            raise refusal(
                "verify needs both the eager model and example inputs: verify(model, inputs)"
            )
        return reference.verify(lambda args, state: self._run(args, state, False), tolerance)


def load(name_or_dir: str | os.PathLike[str]) -> Compiled:
    """Open an export by its folder, its .onnx file, or the name that it has in the cache."""
    given = Path(name_or_dir)
    cached = settings.cache_dir() / given
    exported = given.is_file() or (given / "manifest.json").exists()
    if not exported and not cached.exists() and not given.exists():
        raise refusal(f"there is no export at {given}, nor of that name in {settings.cache_dir()}")
    return Compiled(bundle.find(cached if not exported and cached.exists() else given).absolute())


def run(model: Compiled | str | os.PathLike[str], inputs: Any, backend: str = "onnx") -> Any:
    """Run an export, loading it first if it is given by name or path."""
    return (model if isinstance(model, Compiled) else load(model)).run(inputs, backend)


def extract_libs(
    compiled_model: Compiled | str | os.PathLike[str],
    dest_dir: str | os.PathLike[str],
    libs: Sequence[str] | None = None,
) -> list[str]:
    """Copy all that serves an export into another folder, and return the new files' paths."""
    for backend in set(libs or ()) - {"all"}:
        check_backend(backend)
    model = compiled_model if isinstance(compiled_model, Compiled) else load(compiled_model)
    return [str(path) for path in bundle.copy(model.onnx_path, model.manifest, Path(dest_dir))]
