"""Watches Triton launches from below, so that wrappers, heuristics and hooks run unchanged."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import sympy

from ...archs import ARCHS
from ...errors import refusal
from ...patching import LOCK, Patches
from ...symbolic.functions import TRUE, equal
from .. import Choice, Recorder
from . import binaries, internals, tuning
from .alternatives import problem_at
from .request import RequestBuilder, TritonRequest, bind

type Launch = Callable[..., Any]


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
        self._unpatched: Callable[[], Any] = contextlib.nullcontext
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(internals.fresh_compilation(lambda: self._unpatched()))
        self._stack.enter_context(binaries.compiling())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def watching(
        self,
        recorder: Recorder,
        unpatched: Callable[[], Any],
        patches: Patches,
        symbolic_power_of_2: Callable[[Any], Any],
    ) -> Iterator[None]:
        """Report this thread's launches to `recorder`. `unpatched` lifts `patches` for a while."""
        watcher = _Watcher(recorder, self.winners, unpatched)
        internals.replace_next_power_of_2(patches, symbolic_power_of_2)
        internals.replace_driver(patches, _TargetDriver(recorder))
        _intercept(patches, watcher.launch, watcher.tune, threading.get_ident())
        self._unpatched = unpatched
        try:
            yield
        finally:
            self._unpatched = contextlib.nullcontext

    @contextlib.contextmanager
    def tuning(self) -> Iterator[None]:
        """Remember what the tuners pick while the user's code runs on a real GPU."""

        def tune(original: Launch, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(tuner, *args, **kwargs)
            key = tuning.key_of(tuner, args, kwargs, int)
            self.winners.configs[key] = getattr(tuner, "best_config", None)
            return result

        with Patches() as patches:
            _intercept(patches, lambda run, *a, **k: run(*a, **k), tune, threading.get_ident())
            yield


class _TargetDriver:
    """Answers the questions that wrappers put to triton.runtime.driver.active."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.utils = self

    def get_current_target(self) -> Any:
        return internals.target(self._recorder.target_arch())

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": ARCHS[self._recorder.target_arch()].shared_bytes,
            "max_num_regs": 65536,
            "multiprocessor_count": self._recorder.multiprocessors(),
            "warpSize": 32,
        }

    def __getattr__(self, name: str) -> Any:
        raise refusal(f"Triton's driver.{name} cannot be used during capture")


class _Launched:
    """What a launch returns during capture, in place of a compiled kernel."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise refusal(f"reading .{name} of a compiled kernel cannot be exported yet")

    def __getitem__(self, grid: object) -> Any:
        raise refusal("launching a compiled kernel directly cannot be exported yet")


class _Watcher:
    def __init__(
        self, recorder: Recorder, winners: tuning.Winners, unpatched: Callable[[], Any]
    ) -> None:
        self._recorder, self._winners, self._unpatched = recorder, winners, unpatched
        self._collected: list[Choice] | None = None

    def launch(
        self, _: Launch, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> _Launched:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        if not warmup:
            builder = RequestBuilder(self._recorder, kernel)
            choice = Choice(TRUE, builder.build(*bind(kernel, args, kwargs), grid), builder.tensors)
            if self._collected is None:
                self._recorder.launch([choice])
            else:
                self._collected.append(choice)
        return _Launched()

    def tune(self, _: Launch, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            return _Launched()
        recorder, configs = self._recorder, internals.allowed_configs(tuner, args, kwargs)
        run = functools.partial(tuning.run_config, tuner, args=args, kwargs=kwargs)
        if len(configs) == 1 or self._collected is not None:
            return run(configs[0])
        # A pre_hook acts on tensors, so it must run once, in a trace of its own architecture.
        hooked = any(config.pre_hook for config in configs)
        archs = (recorder.target_arch(),) if hooked else recorder.archs

        def pick() -> dict[int, int]:
            name = tuning.kernel_of(tuner).__name__
            key = tuning.key_of(tuner, args, kwargs, self._example_value)
            winner = self._winners.position(key, configs)
            if winner is None:
                recorder.note(f"{name} was not tuned; it takes the first config that fits")
            order = [winner or 0, *range(len(configs))]
            return {arch: self._first_fit(name, run, configs, order, arch) for arch in archs}

        picks = recorder.settled(pick)
        if len(set(picks.values())) == 1:
            return run(configs[picks[archs[0]]])
        recorder.launch(
            [
                dataclasses.replace(
                    self._collect(run, configs[position]),
                    condition=equal(recorder.arch, sympy.Integer(arch)),
                )
                for arch, position in picks.items()
            ]
        )
        return _Launched()

    def _example_value(self, number: Any) -> object:
        return self._recorder.domain.value(self._recorder.expr(number), self._recorder.example)

    def _collect(self, run: Launch, config: Any) -> Choice:
        self._collected = []
        try:
            run(config)
            return self._collected[-1]
        finally:
            self._collected = None

    def _first_fit(
        self, name: str, run: Launch, configs: list[Any], order: list[int], arch: int
    ) -> int:
        recorder, problems = self._recorder, []
        for position in order:
            with recorder.rehearsal():
                request = self._collect(run, configs[position]).request
            assert isinstance(request, TritonRequest)
            with self._unpatched():
                problem = problem_at(request, recorder.domain, recorder.example, arch)
            if problem is None:
                return position
            problems.append(problem)
        raise refusal(f"no config of {name} fits sm_{arch}; with the first, {problems[0]}")
