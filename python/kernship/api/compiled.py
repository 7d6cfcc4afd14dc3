"""An exported model, ready to run."""

import contextlib
import dataclasses
import functools
import io
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    GuardError,
    located,
    refusal,
)
from ..runtime import callee, calling, gradients
from ..runtime.tensors import device_of, input_dtypes, overlapping
from ..serving import checksums, exports
from ..serving.native import NativeHost
from ..support import forks, interrupts, spellings

if TYPE_CHECKING:
    from .onnx_hosts import OnnxHosts
    from .verify import Reference, Report


def _identity(path: Path) -> tuple[int, int] | None:
    """A file's inode and modification time, which show whether it has been replaced.

    The time alone is not enough, since the clock of a file system is coarse.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _check_unchanged(identities: Mapping[Path, object]) -> None:
    for path, identity in identities.items():
        if _identity(path) != identity:
            raise exports.replaced(path)


@contextlib.contextmanager
def _unchanged(identities: Mapping[Path, object]) -> Iterator[None]:
    """Surrounds a host's reading of an export's files, which another process may be replacing."""
    _check_unchanged(identities)
    try:
        with interrupts.deferred():
            yield
    finally:
        _check_unchanged(identities)


def _usable(tensor: torch.Tensor, order: list[int] | None, aligned: bool) -> torch.Tensor:
    """The tensor, or a copy if it lacks the alignment or is not dense in this order."""
    if order and len(order) == tensor.dim():
        if tensor.permute(order).is_contiguous() and not (aligned and tensor.data_ptr() % 16):
            return tensor
        copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(tensor.detach())
    if aligned and tensor.data_ptr() % 16:
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor if tensor.is_contiguous() else tensor.detach().contiguous()


def _as_contiguous(dense: torch.Tensor) -> torch.Tensor:
    """A tensor that has the shape and the address of a dense one, for a check of those alone."""
    if dense.is_contiguous():
        return dense
    return dense.detach().as_strided([dense.numel()], [1]).view(dense.shape)


class Compiled:
    """An exported model that can be run; `kernship.compile` and `kernship.load` return one."""

    def __init__(self, path: str | os.PathLike[str], reference: "Reference | None" = None) -> None:
        path = spellings.path(path, "the export's file").absolute()
        # Before reading, so that no change goes unseen.
        heads = (path, *(path.parent / f"{path.stem}{suffix}" for suffix in (".ksop", ".onnx")))
        before = {file: _identity(file) for file in heads}
        export = exports.read_checked(path)
        # The graph is not kept, since it may hold 64 MiB of weights.
        self._export, self._reference = dataclasses.replace(export, model=None), reference
        self.manifest = export.manifest
        files = (*export.heads, *export.data_files)
        self._identities = {f: before.get(f) or _identity(f) for f in files}
        self._opening = functools.partial(_unchanged, self._identities)
        data = self.manifest.signature_op().data()
        self._convention = calling.Convention(self.manifest.arguments, self.manifest.result, data)
        self.input_dtypes = input_dtypes(data)
        """The dtype of each tensor argument, by name and in order."""
        self._native = export.op and NativeHost(export.op, self.out_dir, self._opening)
        self._onnx: OnnxHosts | None = None
        self._lock = forks.lock()
        self.state: dict[str, torch.Tensor] = {}
        """The buffers that the model updates, by name. They carry over from run to run."""
        if not self._native:
            self._open_onnx(export)
        self.reset_state()

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def out_dir(self) -> Path:
        return self._export.path.parent

    @property
    def op_path(self) -> Path:
        """The .ksop file, which is the whole model as one op."""
        if not self._native:
            raise self._lacks("native")
        return self._export.path

    @property
    def onnx_path(self) -> Path:
        if not self._export.onnx_path:
            raise self._lacks("onnx")
        return self._export.onnx_path

    def _lacks(self, backend: str) -> Error:
        file = "a .ksop" if backend == "native" else "an .onnx"
        return refusal(
            f"this needs {file} file, and {self.name} in {self.out_dir} has none: it is for "
            f"{' and '.join(map(repr, self.manifest.backends))} only. "
            f"Export it again with {backend!r} among its back ends",
            kind=ArgumentError,
        )

    @property
    def notes(self) -> list[str]:
        """The export's remarks on ranges it assumed, sizes that cannot run, and state it copies."""
        return self.manifest.notes

    def __repr__(self) -> str:
        return f"<kernship.Compiled {self.name} in {self.out_dir}>"

    def __reduce__(self) -> tuple[Callable[..., "Compiled"], tuple[Path, str, bytes]]:
        """A pickle names the export's folder, and holds the values of `state`."""
        # As tensors, the state would be shared with a process that multiprocessing starts.
        state = {name: tensor.detach().cpu() for name, tensor in self.state.items()}
        torch.save(state, stored := io.BytesIO())
        return _reopen, (self._export.path, self.manifest.id, stored.getvalue())

    def __copy__(self) -> "Compiled":
        """Another object for the same export, whose state starts as a copy of this one's."""
        reopen, arguments = self.__reduce__()
        copy = reopen(*arguments)
        copy._reference = self._reference
        return copy

    def __deepcopy__(self, _: object) -> "Compiled":
        return self.__copy__()

    def reset_state(self) -> None:
        """Give the model's own buffers the values that they had at export."""
        with torch.inference_mode(False):  # later calls may be outside that mode
            self.state = self._first_state()

    def _first_state(self) -> dict[str, torch.Tensor]:
        if not self.manifest.buffers:
            return {}
        if not self._native:
            from ..serving import bundle

            return bundle.read_state(self.out_dir, self.manifest)
        state, file = self._native.first_state(), self._native.weights_path
        # A file that is gone lives on in its mapping. A checksum would read all the weights too.
        if _identity(file) not in (None, self._identities[file]):
            checksums.check(file, self.manifest.digests.get(file.name))
        return state

    def run(self, inputs: Any, backend: str | None = None, cuda_graph: bool = False) -> Any:
        """Run the model, ordered with the current stream; by default on its first back end.

        Tensors are used in place if their layout suits the back end, and are copied otherwise. With
        `cuda_graph`, ONNX Runtime replays the CUDA graph of an earlier call with the same shapes
        and addresses. The native back end always uses CUDA graphs.
        """
        args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        chosen = self.manifest.backends[0] if backend is None else self._backend(backend)
        if chosen == "native" and self._native:
            if self._native.rounds_too_much():
                chosen = self._float32_backend(backend)
            elif (result := self._native.attempt(args, self.state)) is not NotImplemented:
                return result
        return self._run(args, self.state, chosen, bool(cuda_graph))

    def _float32_backend(self, named: str | None) -> str:
        """ONNX Runtime follows PyTorch's settings for TF32 on each call, and an op cannot."""
        if named is None and "onnx" in self.manifest.backends:
            return "onnx"
        raise refusal(
            f"{self.name} was exported while PyTorch allowed TF32, so its native back end uses it, "
            "and it is now turned off; turn it on again, or export with it off",
            kind=GuardError,
        )

    def _backend(self, backend: str | None) -> str:
        return spellings.backend(self.manifest.backends[0] if backend is None else backend)

    @property
    def engine_path(self) -> Path:
        """The TensorRT engine for the current GPU, which is built if there is none."""
        return self._hosts("tensorrt").engine(device_of([], [])).path

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named:
            inputs = self._convention.in_order(inputs, named)
        return self.run(inputs)

    def _run(
        self, inputs: Any, buffers: dict[str, torch.Tensor], backend: str, cuda_graph: bool
    ) -> Any:
        manifest = self.manifest
        if backend == "native" and not self._native:
            raise self._lacks(backend)
        hosts = None if backend == "native" else self._hosts(backend)
        tensors, scalars = self._convention.flatten(inputs)
        device = device_of(manifest.inputs, tensors)
        callee.admit(tensors)
        self._check_state(buffers)
        given = dict(zip(manifest.inputs, tensors, strict=True))
        for first, second in overlapping(given | buffers) if manifest.state else ():
            if first in manifest.state or second in manifest.state:
                raise refusal(
                    f"{first} and {second} overlap in memory, and one is written", kind=GuardError
                )
        for name, tensor in given.items():
            order = manifest.layouts.get(name)
            if order and len(order) == tensor.dim() and not tensor.permute(order).is_contiguous():
                raise refusal(
                    f"{name} must be laid out as in the example, since the model's result depends "
                    f"on that: dense, with its dimensions in the order {order}",
                    kind=GuardError,
                )
        if cuda_graph and backend == "tensorrt":
            raise refusal("cuda_graph=True is for the back end 'onnx'", kind=ArgumentError)
        self._move(buffers, device)
        held = given | buffers
        writes = [index for index, name in enumerate(held) if name in manifest.state]
        written = [held[name] for name in manifest.state]
        if barrier := gradients.barrier(self.name, [*held], [*held.values()], writes):
            given = dict(zip(given, barrier.tensors, strict=False))
        held = given | buffers
        native = None if hosts else self._native
        orders, aligned = (native.orders, native.aligned) if native else ({}, manifest.aligned)
        bound = {name: _usable(t, orders.get(name), name in aligned) for name, t in held.items()}
        used, state = {name: bound[name] for name in given}, {name: bound[name] for name in buffers}
        copied = [name for name in held if bound[name] is not held[name]]
        if native and native.gives_results and not (copied or barrier):
            return native.call(tensors, scalars, state)
        try:
            if hosts:
                outputs = hosts.outputs(used, scalars, state, backend, cuda_graph)
            else:
                assert native
                outputs = native.outputs([*used.values()], scalars, state)
        except Error as error:
            raise located(error) from None
        for name in manifest.state.keys() & copied:
            held[name].detach().copy_(bound[name])
        torch.autograd.graph.increment_version(written)
        callee.check_updates(tensors, self._convention.updated)
        updated = {manifest.state[name]: given[name] for name in manifest.state if name in given}
        separate = [*map(updated.get, manifest.outputs, outputs)]
        shared = self._convention.sharing.restore(
            separate, [*given.values()], [*map(_as_contiguous, used.values())], scalars, buffers
        )
        return self._convention.result(barrier.close(shared) if barrier else shared)

    def _check_state(self, buffers: dict[str, torch.Tensor]) -> None:
        """The user may have changed the entries of `state`."""
        if buffers.keys() != self.manifest.buffers.keys() or not all(
            torch.is_tensor(tensor) and tensor.is_contiguous() for tensor in buffers.values()
        ):
            raise refusal(
                f"state must hold a contiguous tensor for each of {[*self.manifest.buffers]}, and "
                "nothing else; to start again, call reset_state()",
                kind=ArgumentError,
            )

    def _move(self, buffers: dict[str, torch.Tensor], device: torch.device) -> None:
        """Put the model's state on the device of this call."""
        with self._lock:
            for name, tensor in buffers.items():
                if tensor.device != device:
                    with torch.inference_mode(False):
                        buffers[name] = tensor.to(device)

    def _hosts(self, backend: str) -> "OnnxHosts":
        if not self._export.onnx_path:
            raise self._lacks(backend)
        return self._onnx or self._open_onnx(self._export)

    def _open_onnx(self, export: exports.StoredExport) -> "OnnxHosts":
        from .onnx_hosts import OnnxHosts  # the native back end does without ONNX

        with self._lock:
            self._onnx = self._onnx or OnnxHosts(export, self._opening)
            return self._onnx

    def _close(self) -> None:
        """Free the weights, sessions and engines. A later run opens them again."""
        for host in (self._native, self._onnx):
            if host:
                host.close()

    def _check_unchanged(self) -> None:
        _check_unchanged(self._identities)

    def _may_use_tf32(self, backend: str, reference: "Reference") -> bool:
        """Whether the eager model or this back end may round float32 operands to TF32."""
        if backend == "native":
            return reference.may_use_tf32()
        return self._hosts(backend).tf32.eager_may_use_it()

    def verify(
        self,
        model: Callable[..., Any] | None = None,
        inputs: tuple[Any, ...] | None = None,
        dynamic_shapes: Any = None,
        backend: str | None = None,
        tolerance: float | None = None,
    ) -> "Report":
        """Compare with the eager model at the boundary sizes of every variant.

        Raises VerificationError if they differ. For an export from `load`, pass the arguments that
        were given to `compile`. Neither the model's state nor this object's changes.
        """
        chosen = self._backend(backend)
        tolerance = None if tolerance is None else spellings.amount(tolerance, "tolerance")
        reference = self._reference
        if model is not None and inputs is not None:
            from .verify import reference_for

            reference = reference_for(model, inputs, dynamic_shapes, self.manifest, chosen)
        elif reference is None or model is not None or inputs is not None:
            raise refusal(
                "verify needs both the eager model and example inputs: verify(model, inputs)",
                kind=ArgumentTypeError,
            )
        return reference.verify(
            lambda args, state: self._run(args, state, chosen, False),
            tolerance,
            self._may_use_tf32(chosen, reference),
        )


def _reopen(path: Path, export_id: str, state: bytes) -> Compiled:
    compiled = Compiled(path)
    if compiled.manifest.id != export_id:
        raise located(exports.replaced(path))
    with torch.inference_mode(False):
        compiled.state = torch.load(io.BytesIO(state), weights_only=True)
    return compiled
