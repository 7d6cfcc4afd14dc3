"""Patches Triton's lowest launch methods, so wrappers, heuristics and hooks run unchanged."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...errors import refusal
from ...support.archs import ARCHS
from ...support.patching import LOCK, Patches
from ...symbolic.domain import Point
from ...symbolic.functions import NextPow2
from .. import substitutes
from ..plugins import Original, Watch
from ..sessions import Session
from . import binaries, choices, internals, tuning
from .call import bind
from .watcher import TritonWatcher


def _intercept(
    patches: Patches, launch: Original, tune: Original, thread: int | None = None
) -> None:
    """Route kernel launches to `launch` and autotuner calls to `tune`.

    If `thread` is given, only that thread's calls are routed.
    """

    def routed(original: Original, ours: Original) -> Original:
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
    """A context in which eager launches are interpreted, and tuners take their first config."""
    from .interpreter import run_eager

    def launch(
        _: Original, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> None:
        bound, options = bind(kernel, args, kwargs)
        if not warmup:
            with LOCK:
                run_eager(kernel, bound, options, grid(bound) if callable(grid) else grid)

    def tune(_: Original, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = tuner.best_config = internals.allowed_configs(tuner, args, kwargs)[0]
        return tuning.run_config(tuner, config, args, kwargs)

    with Patches() as patches:
        _intercept(patches, launch, tune)
        yield


def _launch_on_copies(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Launch without PyTorch's function modes, whose cost per tensor would blur a tuner's timings.

    Tensors within other arguments are left to the mode that passes their copies.
    """
    nested = (tuple, internals.TensorDescriptor, internals.TensorWrapper)
    if not substitutes.are_in_use() or any(
        isinstance(a, nested) for a in (*args, *kwargs.values())
    ):
        return original(*args, **kwargs)
    named = {name: substitutes.of(value) for name, value in kwargs.items()}
    with torch._C.DisableTorchFunction():
        return original(*map(substitutes.of, args), **named)


class TritonSession(Session):
    """Triton's state for one capture: the background compiler and the autotuners' results."""

    def __init__(self) -> None:
        self.winners = tuning.Winners()
        self._thread = threading.get_ident()
        # During a trace, `watch` sets this to a function that suspends it.
        self.aside: Callable[[], Any] = contextlib.nullcontext

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with internals.fresh_compilation(self._unpatched), binaries.compiling():
            yield

    def _unpatched(self) -> Any:
        """A context that suspends the trace on the tracing thread, and does nothing on others.

        Compiler threads also hash kernels while the trace runs. If they lifted its patches, the
        trace would miss launches, and they could put the patches back after it had ended.
        """
        return self.aside() if threading.get_ident() == self._thread else contextlib.nullcontext()

    def restart(self, guessing: bool) -> None:
        self.winners.restart(guessing)

    def is_untuned(self, arch: int) -> bool:
        return self.winners.lacks(arch)

    def next_point(self, arch: int) -> Point | None:
        return self.winners.next_point(arch)

    @contextlib.contextmanager
    def tuning(self, arch: int) -> Iterator[None]:
        """Keep what the tuners pick while the user's code runs on a real GPU."""

        def tune(original: Original, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(tuner, *args, **kwargs)
            self.winners.observe(tuner, tuning.key_of(tuner, args, kwargs), arch)
            return result

        with Patches() as patches:
            _intercept(patches, _launch_on_copies, tune, threading.get_ident())
            yield


def watch(trace: Watch) -> None:
    """Patch Triton for one trace, so that the traced thread's launches are recorded."""
    session, recorder, patches = trace.session, trace.recorder, trace.patches
    assert isinstance(session, TritonSession)
    watcher = TritonWatcher(recorder, session.winners, trace.aside)

    def symbolic(plain: Callable[[int], int]) -> Callable[[Any], Any]:
        def next_power_of_2(n: Any) -> Any:
            if isinstance(n, torch.SymInt):
                return recorder.number(NextPow2(recorder.expr(n)))
            return plain(n)

        return next_power_of_2

    patches.set(session, "aside", trace.aside)
    internals.replace_next_power_of_2(patches, symbolic)
    answer_queries(patches, recorder.reported_arch, recorder.multiprocessors)
    choices.answer_queries(patches, watcher.chosen)
    internals.intercept_compiled(patches, watcher.direct, threading.get_ident())
    trace.intercept(internals.JITFunction, "run", watcher.launch)
    for tuner in internals.tuner_classes():
        trace.intercept(tuner, "run", watcher.tune)


class _TargetDriver:
    """Stands in for Triton's active driver, and describes the target GPU without needing one."""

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
