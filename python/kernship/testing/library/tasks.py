"""The tasks of a test, build or benchmark run, as plain data, and the object that performs them."""

import dataclasses
import gc
import time
import unittest
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from ...errors import ArgumentError
from ...runtime import timing
from ...support.archs import parse_arch
from . import benching, building, checking, data, failures, registry
from .protocol import KernelCase, ModuleSource

# A benchmark is two tasks in the same process: "warm" checks and compiles a case, and "time"
# measures it. "ceilings" measures the GPU's peak bandwidth and FLOP rate.
type Action = Literal["test", "build", "warm", "time", "ceilings"]
type Status = Literal["passed", "failed", "skipped"]

_HELD_BYTES = 128 << 20


@dataclass(frozen=True)
class Settings:
    """The options that all tasks of a run share."""

    major: int | None = None  # the major compute capability of the GPU, real or emulated
    archs: tuple[str, ...] = ()
    or_own_archs: bool = False  # build a kernel that fits none of `archs` for its own archs
    out: Path = Path()
    rep_ms: float = 50
    clock: Callable[[], timing.Clock] = timing.CudaClock
    copy_bytes: int = 1 << 30
    matmul_size: int = 8192
    lock: Path | None = None


@dataclass(frozen=True)
class Task:
    """One action on one case, in a form that can be sent to a worker process."""

    action: Action
    kernel: str = ""
    label: str = ""
    source: ModuleSource | None = None
    failed_baselines: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, action: Action, case: KernelCase) -> "Task":
        return cls(action, case.kernel.name, case.label, case.kernel.source)

    def then(self, action: Action) -> "Task":
        return dataclasses.replace(self, action=action)


@dataclass(frozen=True)
class TaskOutcome:
    """How a task ended. `detail` says why it failed or was skipped; `data` holds its results."""

    task: Task
    status: Status
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    fatal: bool = False  # the process can run nothing more

    @property
    def lacked_memory(self) -> bool:
        texts = (self.detail, *self.data.get("failed_baselines", {}).values())
        return any(map(failures.is_out_of_memory, texts))


class Performer:
    """Performs tasks in the current process, and keeps each warmed-up case until it is timed."""

    def __init__(
        self, settings: Settings, announce: Callable[[str | None], None] = lambda _: None
    ) -> None:
        self._settings, self._announce = settings, announce
        self._contests: dict[tuple[str, str], benching.Contest] = {}

    def perform(self, task: Task) -> TaskOutcome:
        began = time.perf_counter()
        try:
            outcome = TaskOutcome(task, "passed", data=self._data(task))
        except unittest.SkipTest as reason:
            outcome = TaskOutcome(task, "skipped", str(reason))
        except (Exception, SystemExit) as failure:
            detail = failures.describe(failure)
            outcome = TaskOutcome(task, "failed", detail, fatal=failures.context_is_lost())
        if data.has_used_gpu() and not outcome.fatal:
            # Release GPU memory for the other workers. Garbage collection is slow, so skip it when
            # little is held, and after timing, which makes no reference cycles.
            if task.action != "time" and torch.cuda.memory_allocated() > _HELD_BYTES:
                gc.collect()
            torch.cuda.empty_cache()
        return dataclasses.replace(outcome, seconds=time.perf_counter() - began)

    def _data(self, task: Task) -> dict[str, Any]:
        settings, key = self._settings, (task.kernel, task.label)
        if task.action == "ceilings":
            return benching.ceilings(settings.clock(), settings.copy_bytes, settings.matmul_size)
        if task.action == "time":
            return self._contests.pop(key).time(settings.clock(), settings.rep_ms)
        case = _case_of(task)
        too_old = unittest.SkipTest(f"needs {case.kernel.needs}")
        if task.action == "build":
            archs = [arch for arch in settings.archs if case.kernel.builds_for(parse_arch(arch))]
            if not archs and settings.or_own_archs:
                archs = [f"sm_{arch}" for arch in case.kernel.own_archs]
            if not archs:
                raise too_old
            files = building.save(case, building.build(case, archs), settings.out)
            return {"paths": [*map(str, files)], "archs": archs}
        if settings.major is not None and not case.kernel.runs_on(settings.major):
            raise too_old
        checking.check(case, settings.lock)
        if task.action == "test":
            return {}
        contest = benching.Contest(case, task.failed_baselines)
        contest.warm_up(self._announce)
        self._contests[key] = contest
        return {"failed_baselines": contest.failed}


def _case_of(task: Task) -> KernelCase:
    kernel = registry.load(task.source) if task.source else None
    for case in kernel.cases(bench=task.action == "warm") if kernel else ():
        if case.label == task.label:
            return case
    raise ArgumentError(f"{task.kernel} has no config {task.label!r} when it is imported again")
