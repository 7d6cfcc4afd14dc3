"""Accounts for tensors that a launch reaches through addresses which an earlier launch saved.

A grouped GEMM, for instance, may be given only a table of pointers that a small kernel has filled.
The tensors behind those pointers must stay alive, and in place, for as long as the table is used.
"""

import dataclasses
from collections.abc import Mapping

from ..ir.events import Buffer, LaunchEvent, Trace, View
from .compiling import Kernels

type _Saved = Mapping[View, LaunchEvent]  # each saved tensor, and the launch that saved it


def add_reached_tensors(trace: Trace, kernels: Kernels) -> None:
    """Give each launch that is passed a table of addresses the tensors in that table too."""
    last_use = {view.buffer: i for i, event in enumerate(trace.events) for view in event.views}
    tables: dict[Buffer, _Saved] = {}
    for index, event in enumerate(trace.events):
        saved = {v: by for view in event.views for v, by in tables.get(view.buffer, {}).items()}
        # Only integers can hold addresses. What is computed from a table may be another table.
        holders = {
            buffer
            for buffer in kernels.written(event)
            if not buffer.dtype.is_floating_point and last_use.get(buffer, index) > index
        }
        for buffer in holders if saved else ():
            tables[buffer] = saved
        if not isinstance(event, LaunchEvent):
            continue
        if saved:
            event = trace.events[index] = dataclasses.replace(
                event, views=(*event.views, *saved), reached=tuple(saved.items())
            )
        for alternative in kernels.alternatives(event.request) if holders else ():
            for holder, slot in alternative.saved_addresses():
                buffer = event.views[holder].buffer
                tables[buffer] = {**tables.get(buffer, {}), event.views[slot]: event}
