"""Runs cases in long-lived worker processes, and replaces a worker that dies or hangs.

A task is (operator, dtype, index, target). Only workers import PyTorch, and they are spawned,
because importing OpInfo starts CUDA, which a fork breaks.
"""

import itertools
import multiprocessing
import os
import random
import tempfile
import time
from multiprocessing.connection import wait

from .report import CRASHED, SKIPPED

_STARTUP_SECONDS = 600
_BATCH = 16  # cases


def _serve(connection, options, folder):
    """A worker. It sends each operator's samples, and then answers tasks."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"
    # Imports make locks that no other process uses. Only a spawning process leaves them behind.
    multiprocessing.set_start_method("fork", force=True)
    from .trial import Trials

    with Trials(options, folder, lambda *step: connection.send(("step", step))) as trials:
        if not options.verbose:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        connection.send(("ready", trials.samples()))
        while True:
            record = trials.run(*connection.recv())
            connection.send(("done" if trials.device_works() else "spent", record))


class Worker:
    def __init__(self, options, folder, batch):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        arguments = (theirs, options, tempfile.mkdtemp(dir=folder))
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.deadline = time.monotonic() + _STARTUP_SECONDS
        self.task = self.step = None
        self.batch = batch  # the tasks that it runs next

    def receive(self):
        """The next message, where ("lost", why) stands for one that will never come."""
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            return "lost", f"the process ended with status {self.process.exitcode}"
        return ("lost", "there was no answer in time") if time.monotonic() > self.deadline else None

    def lost_record(self, why):
        if self.step is None:
            raise RuntimeError(f"a worker failed before it began a case ({self.task}): {why}")
        record, doing, is_ours = self.step
        record.outcome, record.detail = CRASHED if is_ours else SKIPPED, f"{doing}: {why}"
        return record

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def _batches(listed, finished, options):
    """Each operator's first few cases, then each one's next few, and so on.

    One worker runs a whole batch, since its cases share samples and compiled kernels.
    """
    chance, queues = random.Random(options.seed), []
    targets = [options.target] if options.target else ["op", "onnx"]
    for operator in chance.sample([*listed], len(listed)):
        tasks = [(operator, *sample, target) for sample in listed[operator] for target in targets]
        chosen = [task for task in tasks if chance.random() < options.share]
        left = [task for task in chosen if task not in finished]
        queues.append([left[at : at + _BATCH] for at in range(0, len(left), _BATCH)])
    return (batch for turn in itertools.zip_longest(*queues) for batch in turn if batch)


def run(options, finished):
    """Yield the record of each selected case as it ends. `finished` holds tasks to leave out."""
    end = time.monotonic() + (options.seconds or float("inf"))
    batches = None
    with tempfile.TemporaryDirectory(prefix="opinfo-") as folder:
        workers = [Worker(options, folder, []) for _ in range(options.jobs)]
        try:
            while workers and time.monotonic() < end:
                wait([worker.connection for worker in workers], timeout=1)
                for worker in [*workers]:
                    if (message := worker.receive()) is None:
                        continue
                    kind, content = message
                    worker.deadline = time.monotonic() + options.timeout
                    if kind == "step":
                        worker.step = content
                        continue
                    if kind == "ready":
                        batches = batches or _batches(content, finished, options)
                    else:
                        yield worker.lost_record(content) if kind == "lost" else content
                    worker.batch = worker.batch or next(batches, [])
                    if worker.batch and kind in ("ready", "done"):
                        worker.task, worker.step = worker.batch.pop(0), None
                        worker.connection.send(worker.task)
                        continue
                    worker.stop()
                    workers.remove(worker)
                    if worker.batch:
                        workers.append(Worker(options, folder, worker.batch))
        finally:
            for worker in workers:
                worker.stop()
