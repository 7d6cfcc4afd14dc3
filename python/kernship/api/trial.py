"""Tries a staged export in its hosts, before it takes the place of an earlier one."""

import contextlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import emulation
from ..errors import Error, UnavailableError, UserCodeError, located, summary
from ..runtime.tensors import arch_of
from ..support import log, patching, settings
from .compiled import Compiled
from .verify import Reference

# How ONNX Runtime, TensorRT and NVIDIA's libraries say that the GPU is full.
_NO_MEMORY = ("out of memory", "outofmemory", "failed to allocate", "alloc_failed")


def try_out(path: Path, reference: Reference, backends: Sequence[str]) -> None:
    """Open the export at `path` in these back ends, and on a GPU compare the example with eager."""
    if settings.switch("CHECK_EXPORT") is False:
        return
    try:
        compiled = Compiled(path, reference)
        device = _device_for(compiled, reference)
        for backend in backends:
            _try_backend(compiled, reference, backend, device)
    except Error as error:
        message = (
            f"{error}\nThe new export failed its check, so it was not saved and any earlier one is "
            "unchanged. KERNSHIP_CHECK_EXPORT=0 skips the check."
        )
        raise located(type(error)(message)) from error.__cause__


def _device_for(compiled: Compiled, reference: Reference) -> torch.device | None:
    """The GPU on which to run the example, or None if there is none that the export is for."""
    if emulation.active_arch() is not None or not torch.cuda.is_available():
        return None
    gpu = reference.example_gpu() or torch.device("cuda", torch.cuda.current_device())
    return gpu if f"sm_{arch_of(gpu)}" in compiled.manifest.archs else None


def _try_backend(
    compiled: Compiled, reference: Reference, backend: str, device: torch.device | None
) -> None:
    if backend == "onnx":
        if not importlib.util.find_spec("onnxruntime"):
            return
        from ..serving import session

        if device is None or not session.can_run_on(device):
            _open_on_the_cpu(compiled.onnx_path)
            return
    elif device is None or (backend == "tensorrt" and not compiled._export.engines()):
        return  # the op was verified as it was read, and building an engine was TensorRT's check
    log.detail(f"checking {compiled.name} on the back end '{backend}'")
    try:
        reference.check_example(
            lambda args, state: compiled._run(args, state, backend, False),
            device,
            compiled._may_use_tf32(backend, reference),
        )
    except (Error, torch.OutOfMemoryError) as error:
        # These say nothing about the export. For example, a model that was written for the CPU
        # exports, and may not run on a GPU in eager.
        excused = isinstance(error, UserCodeError | UnavailableError | torch.OutOfMemoryError)
        if not excused and not any(sign in str(error).lower() for sign in _NO_MEMORY):
            assert isinstance(error, Error)
            raise type(error)(f"on the back end '{backend}', {error}") from error.__cause__
        log.note(f"{compiled.name} was not compared with eager on '{backend}': {summary(error)}")
        if backend == "onnx":
            _open_on_the_cpu(compiled.onnx_path)
    finally:
        compiled._close()


def _open_on_the_cpu(path: Path) -> None:
    from ..serving import session

    with patching.LOCK, contextlib.ExitStack() as stack:
        # Emulation is process-wide, so it would disturb other threads that use a GPU.
        if emulation.active_arch() is None and not torch.cuda.is_available():
            stack.enter_context(emulation.emulated_driver(None))
        session.open_without_cuda(path)
