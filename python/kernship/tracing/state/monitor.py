"""Follows what some functions do, through `sys.monitoring`."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from . import tool_ids, turns
from .changes import Changes

_EVENTS = sys.monitoring.events


class CallMonitor:
    """Calls `report(code, offset, function, first_argument)` for this thread's calls.

    It calls `report_line(code, line)` before each line of the functions added `with_lines`. Other
    threads take turns with this one, so that they do not see its `changes`.
    """

    def __init__(
        self,
        changes: Changes,
        report: Callable[[types.CodeType, int, Any, object], None],
        report_line: Callable[[types.CodeType, int], None] = lambda *_: None,
    ) -> None:
        monitoring, thread = sys.monitoring, threading.get_ident()
        (tool,) = tool_ids.claim(1)

        # These come after an instruction's own `step`, and let Python switch threads again.
        def on_call(code: types.CodeType, offset: int, function: Any, first: object) -> None:
            if threading.get_ident() == thread:
                report(code, offset, function, first)
            turns.step()

        def on_line(code: types.CodeType, line: int) -> None:
            if threading.get_ident() == thread:
                report_line(code, line)

        try:
            self.turns = turns.join(changes, changes.snapshot.has_threads)
        except BaseException:
            monitoring.free_tool_id(tool)
            raise
        # Each thread may need one of these while it holds the other, so two locks would deadlock.
        changes.reading = self.turns.lock
        self._tool = tool
        self._codes: list[types.CodeType] = []
        monitoring.register_callback(tool, _EVENTS.CALL, on_call)
        monitoring.register_callback(tool, _EVENTS.LINE, on_line)

    def add(self, code: types.CodeType, with_lines: bool = False) -> None:
        self._codes.append(code)
        events = sys.monitoring.get_local_events(self._tool, code) | _EVENTS.CALL
        sys.monitoring.set_local_events(self._tool, code, events | (_EVENTS.LINE * with_lines))

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Stop monitoring after the block, which is to undo the changes."""
        try:
            with self.turns.ending():
                yield
        finally:
            for code in self._codes:
                sys.monitoring.set_local_events(self._tool, code, 0)
            for event in (_EVENTS.CALL, _EVENTS.LINE):
                sys.monitoring.register_callback(self._tool, event, None)
            sys.monitoring.free_tool_id(self._tool)
