"""Hands out the ids under which `sys.monitoring` knows its tools."""

import sys

from ...errors import UnavailableError, refusal

_IDS = (3, 4, 5, 2, 1, 0)  # the last three are meant for profilers, coverage and debuggers


def claim(count: int) -> list[int]:
    """Take this many ids. The caller gives each back with `sys.monitoring.free_tool_id`."""
    free = [tool for tool in _IDS if sys.monitoring.get_tool(tool) is None]
    if len(free) < count:
        raise refusal("all of sys.monitoring's tool ids are in use", kind=UnavailableError)
    for tool in free[:count]:
        sys.monitoring.use_tool_id(tool, "kernship")
    return free[:count]
