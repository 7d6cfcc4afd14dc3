"""Keeps what a run writes to Python state from the other threads that use the same model.

The run's writes are real until they are undone. So each thread stops at `step` before each
instruction of the model's code. While the run has written nothing, the others go on at once. After
that they wait for its end. If the run waits too, as it may for a lock that one of them holds, its
writes are taken out for a while, and it puts them back before its next instruction.
"""

import contextlib
import itertools
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator

from ...errors import is_user_file
from ...support import interrupts
from .changes import Changes
from .libraries import is_stdlib
from .values import is_our_thread

# After this long the run is taken to be waiting for the thread, whatever it seems to be doing.
_LONGEST_WAIT_SECONDS = 60.0

_current: "Turns | None" = None


def step(code: types.CodeType | None = None, _offset: int = 0) -> None:
    """Return when the state is as this thread should see it. `code` is what the caller runs.

    Python switches threads only at calls and jumps backwards. There is neither between the last
    test here and the instruction that follows.
    """
    thread = threading.get_ident()
    while (turns := _current) and (turns.is_asked if thread == turns.thread else not turns.is_open):
        if thread == turns.thread:
            turns.take_back()
        elif is_our_thread(threading.current_thread()):  # a compiler, which works for the run
            return
        elif code is None or turns.concerns(sys._getframe(1)):
            turns.wait()
        else:
            return


class Turns:
    """Whose turn it is to use the state of one snapshot: this thread's, or that of all others."""

    def __init__(self, changes: Changes) -> None:
        global _current
        self._changes, self.thread = changes, threading.get_ident()
        self.is_asked = False  # another thread is looking at the state, or has done so
        self.is_open = False  # the state is free of the run's writes
        self._put_back: Callable[[], None] = lambda: None
        self._process = os.getpid()
        self._lock, self._over = threading.RLock(), threading.Event()
        # A capture within a capture is part of the outer one.
        self.is_needed = changes.snapshot.has_threads and _current is None
        _current = self if self.is_needed else _current

    def concerns(self, frame: types.FrameType) -> bool:
        """Whether another thread's frame is one in which it uses the model."""
        code, snapshot = frame.f_code, self._changes.snapshot
        if not is_user_file(code.co_filename):
            return id(frame.f_locals.get("self")) in snapshot.objects
        # The run may have handed a method that it names to a helper thread, with data to work on.
        return code.co_name not in snapshot.user_names or code in self._changes.codes

    def wait(self) -> None:
        """On another thread, wait until the run's writes are out of the way."""
        deadline, was_waiting = time.monotonic() + _LONGEST_WAIT_SECONDS, False
        while True:
            with self._lock:
                if self.is_open:
                    return
                self.is_asked = self._changes.is_shared = True
                is_waiting = self._is_run_waiting()
                may_lift = (was_waiting and is_waiting) or time.monotonic() > deadline
                if may_lift or not self._changes.has_written():
                    self._put_back, self.is_open = self._changes.lift(), True
                    return
            was_waiting = is_waiting
            self._over.wait(interrupts.POLL_SECONDS)

    def _is_run_waiting(self) -> bool:
        """Whether the run is in the user's code, or in what that has called of Python's library.

        It spends next to no time there unless it waits, and it is then not using the state.
        """
        frames = interrupts.outwards(sys._current_frames().get(self.thread))
        files = (frame.f_code.co_filename for frame in frames)
        outer = itertools.dropwhile(lambda file: file == __file__ or is_stdlib(file), files)
        return any(map(is_user_file, itertools.islice(outer, 1)))

    def take_back(self) -> None:
        """On the run's thread, end the turn of the others."""
        with self._lock:
            self._close()

    def _close(self) -> None:
        was_open, self.is_asked, self.is_open = self.is_open, False, False
        if was_open:
            self._put_back()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keep the others waiting, for a block in which kernship itself changes the state."""
        with self._lock:
            self._close()
            yield

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """The block undoes the run's writes. After it, nobody waits any more."""
        global _current
        if os.getpid() != self._process:  # a thread that the fork has left behind may hold these
            self._lock, self._over = threading.RLock(), threading.Event()
        with self._lock:
            try:
                self._close()
                yield
            finally:
                _current, self.is_open = None if _current is self else _current, True
                self._put_back = lambda: None
                self._over.set()


def _forget_in_child() -> None:
    """A run that was ending at the time of a fork never finishes in the child."""
    global _current
    _current = None


os.register_at_fork(after_in_child=_forget_in_child)
