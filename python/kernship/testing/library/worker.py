"""A process that performs tasks, and that may die or hang without ending the run."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from multiprocessing.connection import Connection

import torch

from ... import emulation
from ...api.emulate import emulate
from ...support import log
from .tasks import Performer, Settings, Task, TaskOutcome


class Worker:
    """The parent's handle on one worker process.

    The process starts with the first task, and starts again with the next task after a fatal one.
    """

    def __init__(self, settings: Settings, threads: int, timeout: float) -> None:
        self._arguments = (settings, threads, emulation.active_arch(), log.is_verbose())
        self._timeout = timeout
        self._process: multiprocessing.process.BaseProcess | None = None
        self.connection: Connection
        self.task = Task("test")  # the task that was sent last
        # The baseline that is running, or that was running when the task ended fatally.
        self.baseline: str | None = None
        self.deadline = 0.0

    def send(self, task: Task) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        self.task, self.baseline, self.deadline = task, None, time.monotonic() + self._timeout
        with contextlib.suppress(OSError):  # if the process has died, `poll` reports it
            self.connection.send(task)

    def poll(self) -> TaskOutcome | None:
        """The outcome of the latest task, if it has ended."""
        assert self._process is not None
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, TaskOutcome):
                    if message.fatal:
                        self.stop()
                    return message
                self.baseline = message
            if time.monotonic() < self.deadline:
                return None
            reason = f"it took over {self._timeout:g} s"
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            reason = f"its process ended with {f'signal {-code}' if code < 0 else f'status {code}'}"
        self.stop()
        return TaskOutcome(self.task, "failed", reason, fatal=True)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.connection.close()
            self._process = None


def _serve(
    connection: Connection, settings: Settings, threads: int, arch: int | None, verbose: bool
) -> None:
    os.dup2(2, 1)  # standard output is for the parent's results
    sys.stdout = sys.stderr
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Workers end by being killed. With the inherited start method, "spawn", a multiprocessing lock
    # such as tqdm's would outlive the worker.
    multiprocessing.set_start_method("fork", force=True)
    # Otherwise Inductor would start, in every worker, a compiler pool as large as the machine.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(threads)
    log.set_verbose(verbose)
    performer = Performer(settings, connection.send)
    machine = emulate(f"sm_{arch}") if arch else contextlib.nullcontext()
    with machine, contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            connection.send(performer.perform(connection.recv()))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
