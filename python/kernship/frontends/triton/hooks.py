"""Watches Triton launches from below, so that wrappers, heuristics and hooks run unchanged."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from ...errors import refusal
from ...support.archs import ARCHS
from ...support.patching import LOCK, Patches
from .. import Recorder
from . import binaries, internals, tuning
from .call import bind
from .watcher import Launch, Watcher


def _intercept(patches: Patches, launch: Launch, tune: Launch, thread: int | None = None) -> None:
    """Route launches to `launch` and tuners to `tune`: those of one thread, or of all."""

    def routed(original: Launch, ours: Launch) -> Launch:
        @functools.wraps(original)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            if thread in (None, threading.get_ident()):
                return ours(original, self, *args, **kwargs)
            return original(self, *args, **kwargs)

        return run

    patches.set(internals.JITFunction, "run", routed(internals.JITFunction.run, launch))
    for cls in internals.tuner_classes():
        patches.set(cls, "run", routed(vars(cls)["run"], tune))


@contextlib.contextmanager
def interpreted_launches() -> Iterator[None]:
    """Eager launches run in the interpreter, and tuners take their first config."""
    from .interpreter import run_eager

    def launch(
        _: Launch, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> None:
        bound = bind(kernel, args, kwargs)[0]
        if not warmup:
            with LOCK:
                run_eager(kernel, bound, grid(bound) if callable(grid) else grid)

    def tune(_: Launch, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = internals.allowed_configs(tuner, args, kwargs)[0]
        return tuning.run_config(tuner, config, args, kwargs)

    with Patches() as patches:
        _intercept(patches, launch, tune)
        yield


class Session:
    """The front end's state during one capture."""

    def __init__(self) -> None:
        self.winners = tuning.Winners()
        self._thread = threading.get_ident()
        self._lift: Callable[[], Any] = contextlib.nullcontext
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(internals.fresh_compilation(self._unpatched))
        self._stack.enter_context(binaries.compiling())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _unpatched(self) -> Any:
        """Compilers hash kernels on their own threads while a trace runs.

        If those lifted its patches, it would miss launches, and they would put the patches back
        after it had ended.
        """
        return self._lift() if threading.get_ident() == self._thread else contextlib.nullcontext()

    @contextlib.contextmanager
    def watching(
        self,
        recorder: Recorder,
        unpatched: Callable[[], Any],
        patches: Patches,
        symbolic_power_of_2: Callable[[Any], Any],
    ) -> Iterator[None]:
        """Report this thread's launches to `recorder`. `unpatched` lifts `patches` for a while."""
        watcher = Watcher(recorder, self.winners, unpatched)
        internals.replace_next_power_of_2(patches, symbolic_power_of_2)
        answer_queries(patches, recorder.target_arch, recorder.multiprocessors)
        internals.intercept_compiled(patches, watcher.direct, threading.get_ident())
        _intercept(patches, watcher.launch, watcher.tune, threading.get_ident())
        self._lift = unpatched
        try:
            yield
        finally:
            self._lift = contextlib.nullcontext

    @contextlib.contextmanager
    def tuning(self, arch: int) -> Iterator[None]:
        """Keep what the tuners pick while the user's code runs on a real GPU."""

        def tune(original: Launch, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(tuner, *args, **kwargs)
            self.winners.observe(tuner, tuning.key_of(tuner, args, kwargs), arch)
            return result

        with Patches() as patches:
            _intercept(patches, lambda run, *a, **k: run(*a, **k), tune, threading.get_ident())
            yield


class _TargetDriver:
    def __init__(self, arch: Callable[[], int], multiprocessors: Callable[[], int]) -> None:
        self._arch, self._multiprocessors = arch, multiprocessors
        self.utils = self

    def get_current_target(self) -> Any:
        return internals.target(self._arch())

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": ARCHS[self._arch()].shared_bytes,
            "max_num_regs": 65536,
            "multiprocessor_count": self._multiprocessors(),
            "warpSize": 32,
        }

    def __getattr__(self, name: str) -> Any:
        raise refusal(f"Triton's driver.{name} needs a GPU, and cannot be used here")


def answer_queries(
    patches: Patches, arch: Callable[[], int], multiprocessors: Callable[[], int]
) -> None:
    """Answer the questions that wrappers put to triton.runtime.driver.active."""
    internals.replace_driver(patches, _TargetDriver(arch, multiprocessors))
