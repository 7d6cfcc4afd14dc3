"""Has every thread call a function before each instruction of the user's code."""

import functools
import sys
import threading
import types
from collections.abc import Callable

from ...errors import is_user_file
from ...support import interrupts
from . import tool_ids
from .libraries import walks_objects

_EVENTS = sys.monitoring.events
_STARTS = (_EVENTS.PY_START, _EVENTS.PY_RESUME)


class Stops:
    """Calls `step(code, offset)` in the user's code, and in library code that uses its objects.

    `step` may switch an instruction's call off until `renew`, by listing the code in `skipped` and
    returning `sys.monitoring.DISABLE`. That holds for all threads, so it must not do so for code in
    `own`, which the thread that made this object has run. That thread also calls `step()` as it
    starts a function.
    """

    def __init__(self, step: Callable[..., object]) -> None:
        self._step, self._thread = step, threading.get_ident()
        self._tool, self._spare = tool_ids.claim(2)
        self._codes: dict[int, types.CodeType] = {}  # these three go by the code's id
        self.skipped: dict[int, types.CodeType] = {}
        self.own: set[int] = set()
        self.lock, self._is_closed = threading.RLock(), False

    def open(self) -> None:
        sys.monitoring.register_callback(self._tool, _EVENTS.INSTRUCTION, self._step)
        for event in _STARTS:
            sys.monitoring.register_callback(self._tool, event, self._on_start)
        sys.monitoring.register_callback(self._tool, _EVENTS.PY_THROW, self._on_throw)
        sys.monitoring.set_events(self._tool, sum(_STARTS) | _EVENTS.PY_THROW)
        for thread, innermost in sys._current_frames().items():
            for frame in interrupts.outwards(innermost) if thread != self._thread else ():
                if _has_stops(frame.f_code):
                    self._add(frame.f_code)

    def _on_start(self, code: types.CodeType, _offset: int) -> object:
        if id(code) not in self._codes:
            if not _has_stops(code):
                return sys.monitoring.DISABLE
            self._add(code)
        if threading.get_ident() == self._thread:
            self.own.add(id(code))
            self._step()
        return None

    def _on_throw(self, code: types.CodeType, offset: int, _error: BaseException) -> None:
        """A generator is closed, or a coroutine is cancelled. This event cannot be disabled."""
        self._on_start(code, offset)

    def _add(self, code: types.CodeType) -> None:
        with self.lock:
            if not self._is_closed:
                # Python 3.12 forgets a function's INSTRUCTION events when two tools first share
                # another event, as ours and a profile hook do. So two share one from the start.
                sys.monitoring.set_local_events(self._spare, code, _EVENTS.PY_START)
                sys.monitoring.set_local_events(self._tool, code, _EVENTS.INSTRUCTION)
                self._codes[id(code)] = code

    def renew(self) -> None:
        """Bring back the calls that `step` has switched off."""
        while self.skipped:
            _, code = self.skipped.popitem()
            set_events = functools.partial(sys.monitoring.set_local_events, self._tool, code)
            [*map(set_events, (0, _EVENTS.INSTRUCTION))]  # with no thread switch in between

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            sys.monitoring.set_events(self._tool, 0)
            for event in (_EVENTS.INSTRUCTION, _EVENTS.PY_THROW, *_STARTS):
                sys.monitoring.register_callback(self._tool, event, None)
            for tool in (self._tool, self._spare):
                for code in self._codes.values():
                    sys.monitoring.set_local_events(tool, code, 0)
                sys.monitoring.free_tool_id(tool)


def _has_stops(code: types.CodeType) -> bool:
    return is_user_file(code.co_filename) or code.co_name == "forward" or walks_objects(code)
