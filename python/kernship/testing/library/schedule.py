"""Runs tasks in this process or in worker processes. A task that is timed has the GPU to itself."""

import collections
import dataclasses
import os
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from multiprocessing import connection
from pathlib import Path

from .tasks import Performer, Settings, Task, TaskOutcome
from .worker import Worker

# How many configs are warmed up per worker between two passes of timing. A larger number wastes
# less time waiting for the slowest worker; a smaller one loses less work when a run is cut short.
_WAVE = 5


def run(
    tasks: Sequence[Task], settings: Settings, jobs: int | None = None, timeout: float = 300
) -> Generator[TaskOutcome]:
    """Run the tasks in `jobs` workers, or in this process, and yield each outcome as it arrives.

    A "warm" task that passes is followed by a "time" task, whose outcome is yielded in its place.
    The first such outcome is preceded by that of one extra "ceilings" task.
    """
    if jobs is None:
        yield from _here(tasks, Performer(settings))
        return
    with tempfile.TemporaryDirectory(prefix="kernship-") as folder:
        settings = dataclasses.replace(settings, lock=Path(folder) / "lock")
        count = min(jobs, len(tasks))
        threads = max(len(os.sched_getaffinity(0)) // max(count, 1), 1)
        workers = [Worker(settings, threads, timeout) for _ in range(count)]
        try:
            yield from _Pool(workers, tasks).outcomes()
        finally:
            for end in (Worker.kill, Worker.stop):  # kill all first, so they exit in parallel
                for worker in workers:
                    end(worker)


def _is_ready(outcome: TaskOutcome) -> bool:
    """Whether the outcome's case is warmed up, and so ready to be timed."""
    return outcome.task.action == "warm" and outcome.status == "passed"


def _here(tasks: Sequence[Task], performer: Performer) -> Iterator[TaskOutcome]:
    lost, has_ceilings = False, False
    for task in tasks:
        if lost:
            reason = "not run: an earlier fault broke the CUDA context; --jobs 1 would go on"
            yield TaskOutcome(task, "skipped", reason)
            continue
        outcome = performer.perform(task)
        if _is_ready(outcome):
            if not has_ceilings:
                yield performer.perform(Task("ceilings"))
                has_ceilings = True
            outcome = performer.perform(task.then("time"))
        lost = outcome.fatal
        yield outcome


class _Pool:
    """Spreads tasks over workers. Benchmarks are warmed up in parallel, and timed one at a time."""

    def __init__(self, workers: Sequence[Worker], tasks: Sequence[Task]) -> None:
        self._workers, self._pending = workers, [*tasks]
        self._ready: dict[Worker, list[Task]] = {worker: [] for worker in workers}
        self._has_ceilings = False

    def outcomes(self) -> Iterator[TaskOutcome]:
        while self._pending:
            timed = self._pending[0].action == "warm"
            quota = _WAVE * len(self._workers) if timed else len(self._pending)
            yield from self._together(self._pending, self._workers, quota)
            yield from self._timings()

    def _together(
        self, tasks: list[Task], workers: Sequence[Worker], quota: int
    ) -> Iterator[TaskOutcome]:
        """Remove up to `quota` tasks from `tasks`, and run them in parallel.

        Tasks that run out of memory are retried with fewer workers. A task that a baseline brought
        down is queued again without that baseline.
        """
        busy: list[Worker] = []
        crowded: list[Task] = []
        while busy or (tasks and quota):
            for worker in workers:
                if worker not in busy and tasks and quota:
                    worker.send(tasks.pop(_choice(tasks, worker, busy)))
                    busy.append(worker)
                    quota -= 1
            for worker, outcome in self._wait(busy):
                busy.remove(worker)
                task = outcome.task
                if outcome.lacked_memory and len(workers) > 1:
                    crowded.append(task)
                elif outcome.fatal and worker.baseline is not None:
                    failed = task.failed_baselines | {worker.baseline: outcome.detail}
                    self._pending.append(dataclasses.replace(task, failed_baselines=failed))
                elif _is_ready(outcome):
                    self._ready[worker].append(task)
                else:
                    yield outcome
        if crowded:
            yield from self._together(crowded, workers[: max(len(workers) // 4, 1)], len(crowded))

    def _timings(self) -> Iterator[TaskOutcome]:
        for worker, ready in self._ready.items():
            while ready:
                task = ready.pop(0).then("time") if self._has_ceilings else Task("ceilings")
                self._has_ceilings = True
                worker.send(task)
                yield self._wait([worker])[0][1]

    def _wait(self, busy: Sequence[Worker]) -> list[tuple[Worker, TaskOutcome]]:
        while True:
            patience = min(worker.deadline for worker in busy) - time.monotonic()
            connection.wait([worker.connection for worker in busy], min(max(patience, 0), 60))
            ended = [(worker, outcome) for worker in busy if (outcome := worker.poll())]
            for worker, outcome in ended:
                if outcome.fatal:  # the worker's compiled code is gone, so warm its cases up again
                    self._pending += self._ready[worker]
                    self._ready[worker].clear()
            if ended:
                return ended


def _choice(tasks: Sequence[Task], worker: Worker, busy: Sequence[Worker]) -> int:
    """The index of the task that `worker` should run next.

    A worker stays with the kernel that it has already compiled. When that kernel has no tasks left,
    it takes the kernel with the fewest workers, and among those the one with the most tasks.
    """
    left = collections.Counter(task.kernel for task in tasks)
    helpers = collections.Counter(other.task.kernel for other in busy)
    kernel = worker.task.kernel
    if kernel not in left:
        kernel = max(left, key=lambda name: (-helpers[name], left[name]))
    return next(index for index, task in enumerate(tasks) if task.kernel == kernel)
