"""Holds back Ctrl-C until kernship can stop without leaving anything half done.

Python runs a signal handler between any two bytecodes of the main thread, so the handler's
exception (a KeyboardInterrupt, or a timeout from SIGALRM) can skip a clean-up, or pass through C++
code that then aborts. Within `deferred`, handlers still run on time, but their exception is held
until one of these safe points:

- the user's own code, if it was started by `call`
- `check`, which kernship's long loops call
- the end of the outermost `deferred` block

Other threads get no signals, and for them this module does nothing.
"""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ClassVar

from ..errors import is_user_file

POLL_SECONDS = 0.05  # how long a wait may go without a `check`

# Ctrl-C, pressed again after it has been held this long, does not wait for a safe point.
_PATIENCE_SECONDS = 3.0
_SIGNALS = sorted(signal.valid_signals())
_WEAK_MODULES = ("weakref", "_weakrefset", "torch.utils.weak")  # their callbacks cannot raise
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class _Unwinding(KeyboardInterrupt):
    """Carries an interrupt to the end of the outermost block, where the real exception is raised.

    A timeout is often an ordinary Exception, and would be taken for a failure of the traced code.
    """

    def __del__(self) -> None:
        if _held.error is not None:  # something has swallowed this, so try again
            _held.is_due = True
            _watch_for_safe_point(sys._getframe())


class _Held(threading.local):
    is_deferring = False
    error: BaseException | None = None
    since = 0.0
    is_due = False  # whether the user's code has yet to be stopped for `error`
    watcher: "_SafePoints | None" = None
    contexts: tuple[Callable[[], AbstractContextManager[object]], ...] = ()  # see `handlers_within`


_held = _Held()


class _Handler:
    """Stands in for the program's signal handler, and holds the exception that it raises."""

    def __init__(self, original: Callable[[int, FrameType | None], Any]) -> None:
        self.original = original

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            with contextlib.ExitStack() as stack:
                contexts, _held.contexts = _held.contexts, ()  # a further signal may come meanwhile
                stack.callback(setattr, _held, "contexts", contexts)
                for context in reversed(contexts):
                    stack.enter_context(context())
                self.original(number, frame)
            return
        except BaseException as error:
            if not _held.is_deferring:
                raise
            if _held.error is None:
                _held.error, _held.since = error, time.monotonic()
        _held.is_due = True
        insists = number == signal.SIGINT and time.monotonic() - _held.since > _PATIENCE_SECONDS
        if _is_the_users(frame) or (insists and not any(map(_is_cleaning_up, outwards(frame)))):
            _unwind()
        _watch_for_safe_point(frame)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this block, an exception from a signal handler waits for a safe point."""
    if _held.is_deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, _Handler(handler))
        _held.is_deferring = True
        yield
    finally:
        try:
            _stop_watching()
            _restore_handlers()
        except BaseException:  # from a handler that is already restored
            _restore_handlers()
            raise
        finally:
            error, _held.error = _held.error, None
            _held.is_deferring = _held.is_due = False
        if error is not None:
            raise error from None


@contextlib.contextmanager
def shielded(context: AbstractContextManager[None]) -> Iterator[None]:
    """Defer interrupts while `context` is entered and left, but not within the block."""
    with contextlib.ExitStack() as stack:
        with deferred():
            stack.enter_context(context)
        try:
            yield
        finally:
            with deferred():
                stack.close()


@contextlib.contextmanager
def handlers_within(context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Within this block, signal handlers run in `context()`, which sets them apart from a trace."""
    outer = _held.contexts
    _held.contexts = (*outer, context)
    try:
        yield
    finally:
        _held.contexts = outer


def call[T](function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the user's code, which an interrupt may stop at once.

    Where that code calls back into kernship, an interrupt waits until the call returns.
    """
    check()
    result = function(*args, **kwargs)
    check()  # the code may have caught the interrupt, and then its result is not the real one
    return result


def check() -> None:
    """A safe point: stop here if an interrupt is being held."""
    if _held.error is not None and not _is_delicate(sys._getframe(1)):
        _unwind()


def is_pending() -> bool:
    """Whether an interrupt is being held. This is for callbacks that must not raise."""
    return _held.error is not None


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this. It is for code that is too hot to use `deferred`."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(getattr(signal.getsignal(n), "__code__", None) in frames for n in _SIGNALS)


def finished[T](future: futures.Future[T]) -> futures.Future[T]:
    """Wait for a future in a way that can be interrupted, and return it."""
    while not future.done():
        check()
        futures.wait([future], POLL_SECONDS)
    return future


def _unwind() -> None:
    _held.is_due = False
    _stop_watching()
    raise _Unwinding


def _restore_handlers() -> None:
    for number in _SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.original)


def running(code: CodeType) -> FrameType:
    """The innermost frame of this thread that runs `code`."""
    return next(frame for frame in outwards(sys._getframe()) if frame.f_code is code)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame, its caller, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_ours(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_PACKAGE) and not is_user_file(file)


def is_import(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<frozen importlib")


def _is_cleaning_up(frame: FrameType) -> bool:
    """Whether stopping this frame, or what it has called, would do lasting harm.

    Imports count, because a module that is left half imported often cannot be imported again.
    """
    code = frame.f_code
    return (
        code.co_name in ("__exit__", "__del__")
        or is_import(frame)
        or frame.f_globals.get("__name__") in _WEAK_MODULES
        or code is _Handler.__call__.__code__
    )


def _is_delicate(frame: FrameType) -> bool:
    """Whether the user's code, started by `call`, is entering, leaving or importing something."""
    found = False
    for outer in outwards(frame):
        if outer.f_code is call.__code__:
            return found
        found = found or outer.f_code.co_name == "__enter__" or _is_cleaning_up(outer)
    return False


def _is_user_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith("<"):  # typed at a prompt, or generated, as a dataclass's methods are
        return frame.f_globals.get("__name__") == "__main__"
    return is_user_file(file)


def _is_the_users(frame: FrameType | None) -> bool:
    """Whether the frame runs the user's code under `call`, or a library that this code called."""
    frames = [*itertools.takewhile(lambda f: f.f_code is not call.__code__, outwards(frame))]
    if not frames or frames[-1].f_back is None or _is_delicate(frames[0]):
        return False
    # What `call` was given may be a wrapper of ours around the user's function.
    while frames and is_ours(frames[-1]) and frames[-1].f_code.co_name != "__torch_function__":
        frames.pop()
    inner = [*itertools.takewhile(lambda f: not is_ours(f), frames)]
    return bool(inner) and (len(inner) == len(frames) or _is_user_code(inner[-1]))


def _watch_for_safe_point(frame: FrameType | None) -> None:
    """Stop the user's code as soon as control is back in it, even if it then sleeps or spins."""
    free = [tool for tool in (4, 3, 5, 2) if sys.monitoring.get_tool(tool) is None]
    in_call = any(outer.f_code is call.__code__ for outer in outwards(frame))
    if in_call and free and _held.watcher is None:
        _held.watcher = watcher = _SafePoints(free[0])
        watcher.start()


def _stop_watching() -> None:
    watcher, _held.watcher = _held.watcher, None
    if watcher is not None:
        watcher.stop()


class _SafePoints:
    """A sys.monitoring tool that raises the held interrupt in the user's code."""

    running: ClassVar[list["_SafePoints"]] = []  # for a child that another thread forks

    def __init__(self, tool: int) -> None:
        self._tool = tool
        self._loops: set[tuple[CodeType, int]] = set()  # the offsets at which loops begin

    def start(self) -> None:
        events, tool = sys.monitoring.events, self._tool
        sys.monitoring.use_tool_id(tool, "kernship.interrupts")
        self.running.append(self)
        sys.monitoring.register_callback(tool, events.PY_RETURN, self._on_return)
        sys.monitoring.register_callback(tool, events.CALL, self._on_call)
        sys.monitoring.register_callback(tool, events.JUMP, self._on_jump)
        sys.monitoring.register_callback(tool, events.INSTRUCTION, self._on_instruction)
        sys.monitoring.set_events(tool, events.PY_RETURN | events.CALL | events.JUMP)

    def stop(self) -> None:
        sys.monitoring.set_events(self._tool, 0)
        for code, _ in self._loops:
            sys.monitoring.set_local_events(self._tool, code, 0)
        self.running.remove(self)
        sys.monitoring.free_tool_id(self._tool)

    def _on_return(self, code: CodeType, *_: object) -> object:
        """Raise as if the PyTorch call that the interrupt arrived in had raised."""
        if code.co_name != "__torch_function__":
            return sys.monitoring.DISABLE
        if _held.is_due and _is_the_users(sys._getframe(2)):
            _unwind()
        return None

    def _on_call(self, code: CodeType, _: int, callee: object, __: object) -> object:
        """Raise before a call, unless it ends a `with` block."""
        if not is_user_file(code.co_filename):
            return sys.monitoring.DISABLE
        is_safe = _held.is_due and _is_the_users(sys._getframe(1))
        if is_safe and not (inspect.isroutine(callee) and callee.__name__ == "__exit__"):
            _unwind()
        return None

    def _on_jump(self, code: CodeType, source: int, target: int) -> object:
        """Only note a loop: Python 3.12 skips `finally` blocks if this callback raises."""
        if target > source or not is_user_file(code.co_filename):
            return sys.monitoring.DISABLE
        if _held.is_due and (code, target) not in self._loops and _is_the_users(sys._getframe(1)):
            self._loops.add((code, target))
            sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.INSTRUCTION)
        return None

    def _on_instruction(self, code: CodeType, offset: int) -> None:
        if (code, offset) in self._loops and _held.is_due and _is_the_users(sys._getframe(1)):
            _unwind()


def _reset_in_child() -> None:
    """A forked child has the program's own handlers, and none of the parent's interrupts."""
    vars(_held).clear()
    for watcher in [*_SafePoints.running]:
        watcher.stop()
    _restore_handlers()


os.register_at_fork(after_in_child=_reset_in_child)
