"""Makes CPU tensors look like CUDA tensors, and answers device queries for the target GPU."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import emulation
from ..errors import ArgumentError, UnavailableError, refusal
from ..frontends.recorder import current_recorder
from ..support import trees
from ..support.archs import ARCHS
from ..support.patching import Patches

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
MULTIPROCESSORS = "the number of multiprocessors"
CAPABILITY = "the GPU's compute capability"


class PretendCuda(TorchFunctionMode):
    """Reports CPU tensors as CUDA tensors, so that code takes the branches it would on a GPU."""

    def __init__(self, gpu: torch.device = CUDA) -> None:
        super().__init__()
        self._answers = {
            torch.Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
            torch.Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
            torch.Tensor.device.__get__: gpu,
            torch.Tensor.get_device: gpu.index,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._answers:
            return self._answers[func]
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if torch.is_autocast_enabled("cuda") and any(map(torch.is_tensor, trees.leaves(args))):
            return self.call_under_autocast(func, args, kwargs)
        return self._call_on_cpu(func, args, kwargs)

    def call_under_autocast(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise refusal("torch.autocast cannot be exported; cast the model and its inputs instead")

    def _call_on_cpu(self, func: Any, args: Any, kwargs: Any) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if (
            func is torch.Tensor.to
            and len(args) > 1
            and isinstance(args[1], torch.device | str | int)
        ):
            args = (args[0], CPU, *args[2:])
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def multiprocessors(device: torch.device | str | int | None = None) -> Any:
    """The GPU's number of multiprocessors. In an op it is that of whichever GPU runs the op."""
    if recorder := current_recorder():
        return recorder.multiprocessor_symbol()
    if arch := emulation.active_arch():
        return ARCHS[arch].multiprocessors
    if not torch.cuda.is_available():
        raise refusal("there is no GPU to count the multiprocessors of", kind=UnavailableError)
    try:
        return torch.cuda.get_device_properties(device).multi_processor_count
    except (AssertionError, RuntimeError, ValueError):
        raise refusal(f"{device!r} is not one of this machine's GPUs", kind=ArgumentError) from None


def tf32_settings() -> tuple[object, ...]:
    """All of PyTorch's settings that decide whether a float32 operator may use TF32."""
    cudnn: Any = torch.backends.cudnn
    kinds = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    return cudnn.enabled, *(kind.fp32_precision for kind in kinds)


class _DeviceScope(contextlib.nullcontext[None]):
    """Replaces torch.cuda.device and torch.cuda.device_of, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()


def answer_queries(
    patches: Patches,
    arch: Callable[[], int],
    multiprocessors: Callable[[], int],
    estimated: Callable[[str, Any], Any] = lambda _, value: value,
    gpu: Any = None,
) -> None:
    """Patch torch.cuda's query functions to describe the target GPU.

    `arch` and `multiprocessors` are called only when the user's code reads a value that depends on
    them, because calling them may tie the trace to one architecture. `estimated` is as in
    `Recorder`, and `gpu` holds the properties of the GPU at hand, if there is one.
    """

    def card(what: str, name: str, typical: object) -> Any:
        at_hand = gpu is not None and divmod(arch(), 10) == (gpu.major, gpu.minor)
        return estimated(what, getattr(gpu, name) if at_hand else typical)

    class Properties:
        major = property(lambda _: arch() // 10)
        minor = property(lambda _: arch() % 10)
        name = property(lambda _: card("the GPU's name", "name", ARCHS[arch()].card))
        multi_processor_count = property(lambda _: multiprocessors())
        shared_memory_per_block_optin = property(lambda _: ARCHS[arch()].shared_bytes)
        shared_memory_per_multiprocessor = property(lambda _: ARCHS[arch()].shared_bytes + 1024)
        shared_memory_per_block = 48 * 1024
        regs_per_multiprocessor = 65536
        warp_size = 32
        total_memory = property(lambda _: card("the GPU's memory", "total_memory", 80 << 30))

        def __getattr__(self, name: str) -> Any:
            raise refusal(f"the device property {name} is not known during capture")

    def no_stream(*_: object, **__: object) -> Any:
        raise refusal("an op runs on one stream, so code that creates its own cannot be exported")

    answers: dict[str, Callable[[], object]] = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda: None,
        "synchronize": lambda: None,
        "current_stream": lambda: types.SimpleNamespace(cuda_stream=0, device=CUDA),
        "get_device_capability": lambda: divmod(arch(), 10),
        "get_device_name": lambda: Properties().name,
        "get_device_properties": Properties,
    }
    replacements: dict[str, object] = {
        name: lambda *_, answer=answer, **__: answer() for name, answer in answers.items()
    }
    replacements |= {"device": _DeviceScope, "device_of": _DeviceScope, "stream": no_stream}
    originals = {name: getattr(torch.cuda, name) for name in replacements}
    for name, ours in replacements.items():
        patches.set(
            torch.cuda, name, patches.confined(ours, functools.partial(originals.get, name))
        )
