"""The units of a run, as plain data, and the process-side object that carries them out."""

import dataclasses
import gc
import time
import unittest
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from ...errors import Error
from ...runtime import timing
from ...support.archs import parse_arch
from . import benching, building, checking, failures, registry
from .protocol import Case, Source

# A benchmark is "warm", which checks and compiles, and then "time" in the same process.
type Action = Literal["test", "build", "warm", "time", "ceilings"]
type Status = Literal["passed", "failed", "skipped"]

_HELD_BYTES = 128 << 20


@dataclass(frozen=True)
class Settings:
    major: int | None = None  # of the GPU, real or emulated
    archs: tuple[str, ...] = ()
    or_own_archs: bool = False  # for a kernel that fits none of `archs`
    out: Path = Path()
    rep_ms: float = 50
    clock: Callable[[], timing.Clock] = timing.CudaClock
    copy_bytes: int = 1 << 30
    matmul_size: int = 8192
    lock: Path | None = None


@dataclass(frozen=True)
class Task:
    action: Action
    kernel: str = ""
    label: str = ""
    source: Source | None = None
    failed_baselines: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, action: Action, case: Case) -> "Task":
        return cls(action, case.kernel.name, case.label, case.kernel.source)

    def then(self, action: Action) -> "Task":
        return dataclasses.replace(self, action=action)


@dataclass(frozen=True)
class Outcome:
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
    def __init__(
        self, settings: Settings, announce: Callable[[str | None], None] = lambda _: None
    ) -> None:
        self._settings, self._announce = settings, announce
        self._contests: dict[tuple[str, str], benching.Contest] = {}

    def perform(self, task: Task) -> Outcome:
        began = time.perf_counter()
        try:
            outcome = Outcome(task, "passed", data=self._data(task))
        except unittest.SkipTest as reason:
            outcome = Outcome(task, "skipped", str(reason))
        except (Exception, SystemExit) as failure:
            detail = failures.describe(failure)
            outcome = Outcome(task, "failed", detail, fatal=failures.context_is_lost())
        if torch.cuda.is_initialized() and not outcome.fatal:
            # Other processes need the memory. Collecting is slow, and timing makes no cycles.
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


def _case_of(task: Task) -> Case:
    kernel = registry.load(task.source) if task.source else None
    for case in kernel.cases(bench=task.action == "warm") if kernel else ():
        if case.label == task.label:
            return case
    raise Error(f"{task.kernel} has no config {task.label!r} when it is imported again")
