"""An ONNX Runtime session that runs on PyTorch's buffers, in order with the caller's stream."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir.tensor_adapters
import torch

from ..errors import ExecutionError, UnavailableError, UnsupportedError
from ..runtime import random
from ..support import forks, interrupts, log
from ..support.installation import ONNXRUNTIME_LIBRARY
from . import precision

MAX_GRAPHS = 32


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UnavailableError(
            "ONNX Runtime is not installed; pip install 'kernship[ort]'"
        ) from None
    return onnxruntime


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Turn ONNX Runtime's exceptions into `ExecutionError`."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no other base
        if interrupts.is_from_handler(error):
            raise
        text = str(error).strip()
        if "cannot use the graph capture feature" in text:
            text += ". The model has an If node or copies a value from the host; omit cuda_graph"
        raise ExecutionError(f"ONNX Runtime: {text}") from None


def can_run_on(device: torch.device) -> bool:
    providers = import_onnxruntime().get_available_providers()
    return device.type != "cuda" or "CUDAExecutionProvider" in providers


def _options(ort: Any) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 2 if log.is_verbose() else 4
    # Outside emulation the CPU computes only sizes. And a forked child that frees a session would
    # wait for ever for the threads of its pool.
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(str(ONNXRUNTIME_LIBRARY))
    return options


def open_without_cuda(path: Path) -> None:
    """Have ONNX Runtime load a model as far as its CPU provider can, and raise if it is invalid."""
    ort = import_onnxruntime()
    try:
        with _refusing():
            options = _options(ort)
            # Both would read every weight, and neither says anything about the CUDA provider.
            options.add_session_config_entry("session.disable_prepacking", "1")
            ort.InferenceSession(
                str(path),
                options,
                ["CPUExecutionProvider"],
                enable_fallback=False,
                disabled_optimizers=["ConstantFolding"],
            )
    except ExecutionError as error:
        # Kernels are chosen only after the graph and its types have been checked.
        if not any(
            lack in str(error) for lack in ("NOT_IMPLEMENTED", "needs CUDAExecutionProvider")
        ):
            raise
        log.detail(f"the CPU provider can check only the graph: {error}")


class OnnxSession:
    """Runs an exported model on one device, optionally through ONNX Runtime's CUDA graphs."""

    def __init__(
        self,
        path: Path,
        device: torch.device,
        cuda_graph: bool,
        only_ops: bool,
        tf32: bool = False,
        is_random: bool = False,
    ) -> None:
        """`only_ops` says that all nodes are kernship's, and `is_random` that some of them draw."""
        self._new_random_state = random.state_maker(device) if is_random else None
        self._only_ops = only_ops
        self._ort = ort = import_onnxruntime()
        self._device, self._lock = device, forks.lock()
        self._graphs: dict[Hashable, tuple[Any, int]] | None = {} if cuda_graph else None
        self._stream: torch.cuda.Stream | None = None
        options = _options(ort)
        provider: tuple[str, dict[str, str]] = ("CPUExecutionProvider", {})
        if device.type == "cuda":
            if not can_run_on(device):
                raise UnavailableError(
                    "this ONNX Runtime has no CUDA provider; replace it with onnxruntime-gpu"
                )
            # A session's stream cannot be changed, so it gets its own. In each run that stream
            # waits for the caller's, and the caller's then waits for it.
            self._stream = torch.cuda.Stream(device)
            settings = {
                "device_id": device.index,
                "user_compute_stream": self._stream.cuda_stream,
                "enable_cuda_graph": int(cuda_graph),
                "use_tf32": int(tf32),
            }
            provider = (
                "CUDAExecutionProvider",
                {key: str(value) for key, value in settings.items()},
            )
        with _refusing(), tempfile.TemporaryDirectory(prefix="kernship-") as folder:
            self._session = ort.InferenceSession(
                str(path if self._stream else precision.for_cpu(path, Path(folder))),
                options,
                [provider],
                enable_fallback=False,
            )
        if self._stream:
            # A session must outlive the work and the callbacks that it has enqueued.
            weakref.finalize(
                self, lambda stream, _: stream.synchronize(), self._stream, self._session
            )
        # An address for empty tensors: ONNX Runtime treats a null one as an error even for them.
        self._nowhere = torch.empty(16, device=device)
        # CUDA graphs keep this address, so each run's state is copied here.
        with torch.inference_mode(False):
            self._random_state = torch.empty(2, dtype=torch.int64, device=device)

    def run(
        self,
        inputs: Mapping[str, torch.Tensor],
        carriers: Mapping[str, tuple[int, int]],
        outputs: Mapping[str, torch.Tensor],
        state: Sequence[torch.Tensor],
    ) -> None:
        """Run the model, writing into `outputs`.

        All tensors are contiguous; those in `state` are both inputs and outputs. `carriers` gives
        the shapes of the empty inputs that carry scalars (see `scalars.py`).
        """
        if not outputs:  # ONNX Runtime refuses to run a model that returns and writes no tensor
            return
        if self._stream is None:
            with random.lending(self._new_random_state() if self._new_random_state else None):
                self._enqueue(self._bind(inputs, carriers, outputs), None)
            return
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a session's memory is not safe in your CUDA graph; pass cuda_graph=True"
            )
        caller = torch.cuda.current_stream(self._device)
        with self._lock, torch.cuda.device(self._device), random.lending(self._random_state):
            self._stream.wait_stream(caller)
            try:
                if self._new_random_state:
                    with torch.cuda.stream(self._stream):
                        self._random_state.copy_(self._new_random_state())
                    state = [*state, self._random_state]
                if self._graphs is None:
                    self._enqueue(self._bind(inputs, carriers, outputs), None)
                    return
                # Replaying a CUDA graph skips the ops' guards, so a graph is reused only for a call
                # with the same thread, scalars, addresses and shapes.
                where = [(t.data_ptr(), t.shape) for t in (*inputs.values(), *outputs.values())]
                key = (threading.get_ident(), *carriers.values(), *where)
                if key in self._graphs:
                    self._enqueue(*self._graphs[key], replay=True)
                else:
                    self._capture(key, self._bind(inputs, carriers, outputs), state)
            finally:
                caller.wait_stream(self._stream)

    def _bind(
        self,
        inputs: Mapping[str, torch.Tensor],
        carriers: Mapping[str, tuple[int, int]],
        outputs: Mapping[str, torch.Tensor],
    ) -> Any:
        """An IO binding that points at the tensors' memory, without copying or owning it."""
        binding, kind, index = (
            self._session.io_binding(),
            self._device.type,
            self._device.index or 0,
        )
        with _refusing():
            for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for name, tensor in tensors.items():
                    dtype = int(onnx_ir.tensor_adapters.from_torch_dtype(tensor.dtype))
                    address = tensor.data_ptr() or self._nowhere.data_ptr()
                    bind(name, kind, index, dtype, tensor.shape, address)
            for name, shape in carriers.items():
                dtype = int(onnx_ir.DataType.FLOAT)
                binding.bind_input(name, kind, index, dtype, shape, self._nowhere.data_ptr())
        return binding

    def _capture(self, key: Hashable, binding: Any, state: Sequence[torch.Tensor]) -> None:
        """Record a CUDA graph for this call and run it. Past `MAX_GRAPHS`, run without one."""
        assert self._graphs is not None
        if len(self._graphs) >= MAX_GRAPHS:
            self._enqueue(binding, -1)
            return
        # To capture, ONNX Runtime runs the model several times, which would advance the state.
        number = len(self._graphs) + 1
        with torch.cuda.stream(self._stream):
            saved = [tensor.detach().clone() for tensor in state]
            try:
                self._enqueue(binding, number)
            finally:
                for tensor, old in zip(state, saved, strict=True):
                    tensor.detach().copy_(old)
        self._graphs[key] = (binding, number)
        self._enqueue(binding, number)

    def _enqueue(self, binding: Any, graph: int | None, replay: bool = False) -> None:
        options = self._ort.RunOptions()
        # Some of ONNX Runtime's kernels borrow pinned memory, which only a run that waits for the
        # GPU gives back. Left to the session's destructor, that can abort the process.
        if replay or self._only_ops:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        if graph is not None:
            options.add_run_config_entry("gpu_graph_id", str(graph))
        with _refusing():
            self._session.run_with_iobinding(binding, options)

    @property
    def graph_count(self) -> int:
        return len(self._graphs or ())
