"""Keeps what a run writes to Python state from the program's other threads.

The run's writes are real until they are undone. So each thread stops at `step` before each
instruction of the user's code. While the run has written nothing, the others go on at once. After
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
from typing import Protocol

from ...errors import is_user_file
from ...support import interrupts
from .helpers import is_outsider
from .libraries import is_stdlib
from .snapshot import Snapshot
from .stops import Stops
from .values import is_our_thread

# After this long the run is taken to be waiting for the thread, whatever it seems to be doing.
_LONGEST_WAIT_SECONDS = 60.0
_BLOCKING = {"wait", "acquire", "join", "_wait_for_tstate_lock"}  # in Python's library

_current: "Turns | None" = None


class Layer(Protocol):
    """Some writes that other threads must not see. The members are those of `Changes`."""

    snapshot: Snapshot
    codes: list[types.CodeType]

    def has_written(self) -> bool: ...

    def lift(self) -> Callable[[], None]: ...


def step(code: types.CodeType | None = None, _offset: int = 0) -> object:
    """Return when the state is as this thread should see it. `code` is what the caller runs.

    Python switches threads only at calls and jumps backwards. There is neither between the last
    test here and the instruction that follows.
    """
    thread, key = threading.get_ident(), id(code)
    while (turns := _current) and (turns.is_asked if thread == turns.thread else not turns.is_open):
        if thread == turns.thread:
            turns.take_back()
        elif turns.concerns(sys._getframe(1) if code else None):
            turns.wait()
        else:
            break
    if code and turns and (stops := turns.stops) and key not in stops.own:
        # The instruction runs at full speed until the run takes its next step.
        stops.skipped[key], turns.is_asked = code, True
        return sys.monitoring.DISABLE
    return None


def join(layer: Layer, has_threads: bool) -> "Turns":
    """Keep these writes of this thread's from the others, until `Turns.ending`."""
    global _current
    turns = _current if _current and _current.thread == threading.get_ident() else Turns()
    with turns.alone():
        if has_threads and _current is None:
            turns.stops, _current = Stops(step), turns
            turns.stops.open()
        turns.layers.append(layer)
    return turns


class Turns:
    """Whose turn it is to use the state: this thread's, or that of all others."""

    def __init__(self) -> None:
        self.thread, self._process = threading.get_ident(), os.getpid()
        self.layers: list[Layer] = []  # each was written on top of the ones before it
        self.stops: Stops | None = None  # None if there is nobody to take turns with
        self.is_asked = False  # another thread is looking at the state, or has done so
        self.is_open = False  # the state is free of the run's writes
        self._put_backs: list[Callable[[], None]] = []
        self.lock, self._over = threading.RLock(), threading.Event()

    def concerns(self, frame: types.FrameType | None) -> bool:
        """Whether another thread, which is in this frame, must not see the writes."""
        if is_our_thread(threading.current_thread()):  # a compiler, which works for the run
            return False
        layers = self.layers[:]
        if not (frame and layers):
            return True
        return any(is_outsider(frame, layer.snapshot, layer.codes) for layer in layers)

    def wait(self) -> None:
        """On another thread, wait until the run's writes are out of the way."""
        deadline, was_waiting = time.monotonic() + _LONGEST_WAIT_SECONDS, False
        while True:
            with self.lock:
                if self.is_open:
                    return
                self.is_asked = True
                is_waiting = self._is_run_waiting()
                may_lift = (was_waiting and is_waiting) or time.monotonic() > deadline
                if may_lift or not any(layer.has_written() for layer in self.layers):
                    self._put_backs = [layer.lift() for layer in reversed(self.layers)]
                    self.is_open = True
                    return
            was_waiting = is_waiting
            self._over.wait(interrupts.POLL_SECONDS)

    def _is_run_waiting(self) -> bool:
        """Whether the run is blocked, in the user's code, or in Python's library on its behalf.

        It spends next to no time there unless it waits, and it is then not using the state.
        """
        frames = interrupts.outwards(sys._current_frames().get(self.thread))
        codes = [frame.f_code for frame in frames]
        if any(c.co_name in _BLOCKING and is_stdlib(c.co_filename) for c in codes[:1]):
            return True
        files = (code.co_filename for code in codes)
        outer = itertools.dropwhile(lambda file: file == __file__ or is_stdlib(file), files)
        return any(map(is_user_file, itertools.islice(outer, 1)))

    def take_back(self) -> None:
        """On the run's thread, end the turn of the others."""
        with self.lock:
            self._close()

    def _close(self) -> None:
        self.is_asked = self.is_open = False
        if self.stops:
            self.stops.renew()
        while self._put_backs:
            self._put_backs.pop()()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keep the others waiting, for a block in which kernship itself changes the state."""
        with self.lock:
            self._close()
            yield

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """The block undoes the latest layer's writes. If that was the only one, nobody waits on."""
        global _current
        if os.getpid() != self._process:  # a thread that the fork has left behind may hold these
            self.lock, self._over = threading.RLock(), threading.Event()
            if self.stops:
                self.stops.lock = threading.RLock()
        with self.lock:
            try:
                self._close()
                yield
            finally:
                self.layers.pop()
                if not self.layers:
                    _current, self.is_open = None if _current is self else _current, True
                    self._over.set()
                    if self.stops:
                        self.stops.close()


def _forget_in_child() -> None:
    """A run that was ending at the time of a fork never finishes in the child."""
    global _current
    _current = None


os.register_at_fork(after_in_child=_forget_in_child)
