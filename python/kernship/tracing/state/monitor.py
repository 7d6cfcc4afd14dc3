"""Follows what some functions do, through `sys.monitoring`."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._native import Fetch
from ...errors import UnavailableError, refusal
from . import turns, values
from .changes import Changes

_TOOL_IDS = (3, 4, 5, 2, 1, 0)  # the others are meant for debuggers, coverage and profilers
_EVENTS = sys.monitoring.events


class CallMonitor:
    """Calls `report(code, offset, function, first_argument)` for this thread's calls.

    It calls `report_line(code, line)` before each line of the functions added `with_lines`. Other
    threads that run the functions take turns with this one, so that they do not see its `changes`.
    """

    def __init__(
        self,
        changes: Changes,
        report: Callable[[types.CodeType, int, Any, object], None],
        report_line: Callable[[types.CodeType, int], None] = lambda *_: None,
    ) -> None:
        monitoring, thread = sys.monitoring, threading.get_ident()
        tool = next((i for i in _TOOL_IDS if monitoring.get_tool(i) is None), None)
        if tool is None:
            raise refusal("all of sys.monitoring's tool ids are in use", kind=UnavailableError)

        # These come after an instruction's own `step`, and let Python switch threads again.
        def on_call(code: types.CodeType, offset: int, function: Any, first: object) -> None:
            if threading.get_ident() == thread:
                report(code, offset, function, first)
            turns.step()

        def on_line(code: types.CodeType, line: int) -> None:
            if threading.get_ident() == thread:
                report_line(code, line)

        self._tool, self._snapshot, self.turns = tool, changes.snapshot, turns.Turns(changes)
        self._codes: list[types.CodeType] = []
        self._searched = 0  # how many of the snapshot's tables
        monitoring.use_tool_id(tool, "kernship")
        monitoring.register_callback(tool, _EVENTS.CALL, on_call)
        monitoring.register_callback(tool, _EVENTS.LINE, on_line)
        monitoring.register_callback(tool, _EVENTS.INSTRUCTION, turns.step)
        self.take_turns_in(torch.nn.Module.__getattr__.__code__)
        self.take_turns_in(torch.nn.Module.__setattr__.__code__)

    def add(self, code: types.CodeType, with_lines: bool = False) -> None:
        self._enable(code, _EVENTS.CALL | (_EVENTS.LINE * with_lines))
        self.take_turns_in(code)

    def take_turns_in(self, code: types.CodeType) -> None:
        if self.turns.is_needed:
            self._enable(code, _EVENTS.INSTRUCTION)

    def add_methods(self) -> None:
        """Take turns in the methods of the classes that the snapshot has gained.

        Another thread may use the model through a method that this one never calls.
        """
        tables = [*self._snapshot.tables.values()][self._searched :] if self.turns.is_needed else []
        self._searched += len(tables)
        for table in tables:
            for name, value in table.before.items() if table.read.fetch is Fetch.ClassDict else ():
                method = value.fget if type(value) is property else value
                while type(method) is types.FunctionType and "__wrapped__" in vars(method):
                    method = vars(method)["__wrapped__"]
                if type(method) is types.FunctionType and (
                    name == "forward" or values.is_user_function(method)
                ):
                    self.take_turns_in(method.__code__)

    def _enable(self, code: types.CodeType, events: int) -> None:
        self._codes.append(code)
        events |= sys.monitoring.get_local_events(self._tool, code)
        # Python 3.12 forgets a function's INSTRUCTION events when a second tool, as for a profile
        # hook, shares another event. So they are set anew, with no thread switch in between.
        [*map(functools.partial(sys.monitoring.set_local_events, self._tool, code), (0, events))]

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Stop monitoring after the block, which is to undo the changes."""
        try:
            with self.turns.ending():
                yield
        finally:
            for code in self._codes:
                sys.monitoring.set_local_events(self._tool, code, 0)
            for event in (_EVENTS.CALL, _EVENTS.LINE, _EVENTS.INSTRUCTION):
                sys.monitoring.register_callback(self._tool, event, None)
            sys.monitoring.free_tool_id(self._tool)
