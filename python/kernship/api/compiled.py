"""An exported model, ready to run."""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import _native, emulation
from ..errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    GuardError,
    MissingFileError,
    located,
    refusal,
)
from ..runtime import callee, calling, gradients
from ..runtime.tensors import (
    described,
    device_of,
    input_dtypes,
    output_dtypes,
    overlapping,
    real_pairs,
)
from ..serving import bundle
from ..serving.scalars import shapes
from ..serving.session import OnnxSession
from ..serving.tf32 import Tf32Rule
from ..support import disk, forks, interrupts, settings, spellings
from ..tensorrt import plugin
from ..tensorrt.engine import Engine
from . import unnamed

if TYPE_CHECKING:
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


class Compiled:
    """An exported model that can be run; `kernship.compile` and `kernship.load` return one."""

    def __init__(self, path: str | os.PathLike[str], reference: "Reference | None" = None) -> None:
        path = spellings.path(path, "the export's file").absolute()
        self.onnx_path, self._reference = path, reference
        self._identities = {path: _identity(path)}  # before reading, so that no change goes unseen
        model, self.manifest = bundle.read_checked(path)
        self._identities |= {f: _identity(f) for f in map(path.with_name, self.manifest.files)}
        self._only_ops = all(node.domain == bundle.DOMAIN for node in model.graph.node)
        self._tf32, self._is_random = Tf32Rule(model), bundle.is_random(model)
        signature = self.manifest.signature_op()
        self._binding = _native.Binding(signature)
        data = signature.data()
        self._convention = calling.Convention(self.manifest.arguments, self.manifest.result, data)
        self._dtypes = output_dtypes(data)
        self.input_dtypes = input_dtypes(data)
        """The dtype of each tensor argument, by name and in order."""
        self._sessions: dict[tuple[torch.device, int | None, bool, bool], OnnxSession] = {}
        self._engines: dict[tuple[torch.device, int | None, bool], Engine] = {}
        self._lock = forks.lock()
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
        """The export's remarks on ranges it assumed, sizes that cannot run, and state it copies."""
        return self.manifest.notes

    def __repr__(self) -> str:
        return f"<kernship.Compiled {self.name} in {self.out_dir}>"

    def __reduce__(self) -> tuple[Callable[..., "Compiled"], tuple[Path, str, bytes]]:
        """A pickle names the export's folder, and holds the values of `state`."""
        # As tensors, the state would be shared with a process that multiprocessing starts.
        state = {name: tensor.detach().cpu() for name, tensor in self.state.items()}
        torch.save(state, stored := io.BytesIO())
        return _reopen, (self.onnx_path, self.manifest.id, stored.getvalue())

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
            self.state = bundle.read_state(self.out_dir, self.manifest)

    def run(self, inputs: Any, backend: str | None = None, cuda_graph: bool = False) -> Any:
        """Run the model, ordered with the current stream; by default on its first back end.

        Contiguous tensors are used in place; others are copied. With `cuda_graph`, a call with the
        same shapes and addresses as an earlier call replays that call's CUDA graph.
        """
        return self._run(inputs, self.state, self._backend(backend), bool(cuda_graph))

    def _backend(self, backend: str | None) -> str:
        return spellings.backend(self.manifest.backends[0] if backend is None else backend)

    @property
    def engine_path(self) -> Path:
        """The TensorRT engine for the current GPU, which is built if there is none."""
        return self._engine(device_of([], [])).path

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named:
            inputs = self._convention.in_order(inputs, named)
        return self.run(inputs)

    def _run(
        self, inputs: Any, buffers: dict[str, torch.Tensor], backend: str, cuda_graph: bool
    ) -> Any:
        manifest = self.manifest
        tensors, scalars = self._convention.flatten(
            inputs if isinstance(inputs, tuple | list) else (inputs,)
        )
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
        if cuda_graph and backend != "onnx":
            raise refusal("cuda_graph=True is for the back end 'onnx'", kind=ArgumentError)
        self._move(buffers, device)
        held = given | buffers
        writes = [index for index, name in enumerate(held) if name in manifest.state]
        if barrier := gradients.barrier(self.name, [*held], [*held.values()], writes):
            given = dict(zip(given, barrier.tensors, strict=False))
        bound = {name: self._usable(name, tensor) for name, tensor in given.items()}
        try:
            layouts = self._binding.infer(described([*bound.values()]), scalars)
            session = (
                self._session(device, cuda_graph) if backend == "onnx" else self._engine(device)
            )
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
            read = {name: real_pairs(tensor) for name, tensor in bound.items()}
            made = {name: real_pairs(tensor) for name, tensor in (outputs | state).items()}
            with emulation.running():
                session.run(read, shapes(manifest.scalars, scalars), made, [made[n] for n in state])
        except Error as error:
            raise located(error) from None
        written = [name for name in manifest.state if name in given]
        for name in written:
            if bound[name] is not given[name]:
                given[name].detach().copy_(bound[name])
            outputs[manifest.state[name]] = given[name]
        torch.autograd.graph.increment_version(held[name] for name in manifest.state)
        callee.check_updates(tensors, self._convention.updated)
        separate, used = [outputs[name] for name in manifest.outputs], [bound[n] for n in given]
        shared = self._convention.sharing.restore(
            separate, [*given.values()], used, scalars, buffers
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

    def _usable(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy if it is not contiguous or lacks an alignment that it needs."""
        if tensor.data_ptr() % 16 and name in self.manifest.aligned:
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous()

    def _session(self, device: torch.device, cuda_graph: bool) -> OnnxSession:
        # A session keeps its precision, so a change of PyTorch's settings needs another one.
        cuda_graph, tf32 = cuda_graph and device.type == "cuda", self._tf32.allows()
        key = (device, emulation.active_arch(), cuda_graph, tf32)
        with self._lock:
            if key not in self._sessions:
                self._sessions[key] = self._open(
                    OnnxSession, device, cuda_graph, self._only_ops, tf32, self._is_random
                )
            return self._sessions[key]

    def _engine(self, device: torch.device) -> Engine:
        tf32 = self._tf32.allows()
        key = (device, emulation.active_arch(), tf32)
        with self._lock:
            if key not in self._engines:
                self._engines[key] = self._open(Engine, device, tf32, self._is_random)
            return self._engines[key]

    def _open[Host](self, host: Callable[..., Host], *arguments: object) -> Host:
        """Create an ONNX Runtime session or a TensorRT engine for this export.

        The host reads the .onnx file again, and another process may replace the file meanwhile. So
        the file is checked both before and after.
        """
        self._check_unchanged()
        try:
            with interrupts.deferred():
                return host(self.onnx_path, *arguments)
        finally:
            self._check_unchanged()

    def _close(self) -> None:
        """Free the sessions and engines. A later run opens them again."""
        with self._lock:
            self._sessions.clear()
            self._engines.clear()

    def _check_unchanged(self) -> None:
        for path, identity in self._identities.items():
            if _identity(path) != identity:
                raise bundle.replaced(path)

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

            reference = reference_for(model, inputs, dynamic_shapes, self.manifest)
        elif reference is None or model is not None or inputs is not None:
            raise refusal(
                "verify needs both the eager model and example inputs: verify(model, inputs)",
                kind=ArgumentTypeError,
            )
        return reference.verify(
            lambda args, state: self._run(args, state, chosen, False),
            tolerance,
            self._tf32.eager_may_use_it(),
        )


def _reopen(path: Path, export_id: str, state: bytes) -> Compiled:
    compiled = Compiled(path)
    if compiled.manifest.id != export_id:
        raise located(bundle.replaced(path))
    with torch.inference_mode(False):
        compiled.state = torch.load(io.BytesIO(state), weights_only=True)
    return compiled


def load(name_or_dir: str | os.PathLike[str]) -> Compiled:
    """Open an export by its folder, its .onnx file, or the name that it has in the cache.

    If unnamed exports share the name of their class or function, that name opens the latest.
    """
    return Compiled(find(name_or_dir))


def find(name_or_dir: object) -> Path:
    """The .onnx file of the export that `load` opens."""
    given, cache = spellings.path(name_or_dir, "the export"), settings.cache_dir()
    with disk.refusing_os_errors(f"read {given}"):
        if given.suffix == ".ksop" and given.is_file():
            raise refusal(
                f"{given} is an op and not a model; open it with kernship.Op.load",
                kind=ArgumentError,
            )
        if given.is_file() or (given / bundle.MANIFEST).exists():
            return bundle.find(given)
        others = unnamed.exports_of(str(given)) if bundle.is_name(str(given)) else []
        if cached := [f for f in (cache / given, *others) if (f / bundle.MANIFEST).exists()]:
            return bundle.find(max(cached, key=lambda f: (f / bundle.MANIFEST).stat().st_mtime_ns))
        for path in (cache / given, given):
            if path.exists():
                return bundle.find(path)
    raise refusal(
        f"there is no export at {given}, nor of that name in {cache}", kind=MissingFileError
    )


def as_compiled(model: Compiled | str | os.PathLike[str]) -> Compiled:
    """An export, which is loaded first if it is given by name or path."""
    if not isinstance(model, Compiled | str | bytes | os.PathLike):
        raise refusal(
            f"expected the result of kernship.compile, or an export's name or path; got "
            f"{type(model).__name__}",
            kind=ArgumentTypeError,
        )
    return model if isinstance(model, Compiled) else load(model)


def run(model: Compiled | str | os.PathLike[str], inputs: Any, backend: str | None = None) -> Any:
    """Run an export, loading it first if it is given by name or path."""
    return as_compiled(model).run(inputs, backend)


def extract_libs(
    compiled_model: Compiled | str | os.PathLike[str],
    dest_dir: str | os.PathLike[str],
    libs: Sequence[str] | None = None,
) -> list[str]:
    """Copy the files needed to serve an export to another folder, and return the new paths."""
    if libs is not None:
        libs = [lib if lib == "all" else spellings.backend(lib) for lib in spellings.items(libs)]
    model, folder = as_compiled(compiled_model), spellings.path(dest_dir, "dest_dir")
    more = []
    if libs is None or {"all", "tensorrt"} & set(libs):
        more = bundle.engines(model.out_dir, model.manifest)
        libraries = {path.name: path for path in model.out_dir.glob(f"{plugin.PREFIX}*.so")}
        if "tensorrt" in (libs or ()):
            libraries |= {path.name: path for path in plugin.libraries()}
        more += libraries.values()
    copied = bundle.copy(model.onnx_path, model.manifest, folder, more)
    return [*map(str, copied)]
