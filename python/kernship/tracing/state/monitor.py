"""Reports each call that some functions make, through `sys.monitoring`."""

import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from ...errors import UnavailableError, refusal

_TOOL_IDS = (3, 4, 5, 2, 1, 0)  # the others are meant for debuggers, coverage and profilers


class CallMonitor:
    """Calls `report(code, offset, function, first_argument)` for this thread's calls.

    It calls `report_line(code, line)` before each line of the functions added `with_lines`.
    """

    def __init__(
        self,
        report: Callable[[types.CodeType, int, Any, object], None],
        report_line: Callable[[types.CodeType, int], None] = lambda *_: None,
    ) -> None:
        monitoring, thread = sys.monitoring, threading.get_ident()
        tool = next((i for i in _TOOL_IDS if monitoring.get_tool(i) is None), None)
        if tool is None:
            raise refusal("all of sys.monitoring's tool ids are in use", kind=UnavailableError)

        def on_call(code: types.CodeType, offset: int, function: Any, first: object) -> None:
            if threading.get_ident() == thread:
                report(code, offset, function, first)

        def on_line(code: types.CodeType, line: int) -> None:
            if threading.get_ident() == thread:
                report_line(code, line)

        self._tool = tool
        self._codes: list[types.CodeType] = []
        monitoring.use_tool_id(tool, "kernship")
        monitoring.register_callback(tool, monitoring.events.CALL, on_call)
        monitoring.register_callback(tool, monitoring.events.LINE, on_line)

    def add(self, code: types.CodeType, with_lines: bool = False) -> None:
        self._codes.append(code)
        events = sys.monitoring.events
        sys.monitoring.set_local_events(self._tool, code, events.CALL | (events.LINE * with_lines))

    def close(self) -> None:
        for code in self._codes:
            sys.monitoring.set_local_events(self._tool, code, 0)
        for event in (sys.monitoring.events.CALL, sys.monitoring.events.LINE):
            sys.monitoring.register_callback(self._tool, event, None)
        sys.monitoring.free_tool_id(self._tool)
