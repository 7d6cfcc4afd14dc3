"""Reports each call that some functions make, through `sys.monitoring`."""

import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from ...errors import UnavailableError, refusal

_TOOL_IDS = (3, 4, 5, 2, 1, 0)  # the others are meant for debuggers, coverage and profilers


class CallMonitor:
    """Calls `report(code, offset, function, first_argument)` for this thread's calls."""

    def __init__(self, report: Callable[[types.CodeType, int, Any, object], None]) -> None:
        monitoring, thread = sys.monitoring, threading.get_ident()
        tool = next((i for i in _TOOL_IDS if monitoring.get_tool(i) is None), None)
        if tool is None:
            raise refusal("all of sys.monitoring's tool ids are in use", kind=UnavailableError)

        def on_call(code: types.CodeType, offset: int, function: Any, first: object) -> None:
            if threading.get_ident() == thread:
                report(code, offset, function, first)

        self._tool = tool
        self._codes: list[types.CodeType] = []
        monitoring.use_tool_id(tool, "kernship")
        monitoring.register_callback(tool, monitoring.events.CALL, on_call)

    def add(self, code: types.CodeType) -> None:
        self._codes.append(code)
        sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.CALL)

    def close(self) -> None:
        for code in self._codes:
            sys.monitoring.set_local_events(self._tool, code, 0)
        sys.monitoring.register_callback(self._tool, sys.monitoring.events.CALL, None)
        sys.monitoring.free_tool_id(self._tool)
