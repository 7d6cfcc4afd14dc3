"""Lowers the events of one path through the user's code."""

from collections.abc import Collection, Sequence

from ..errors import refusal
from ..ir.events import Buffer, Compute, Copy, Event, Fill, LaunchEvent
from ..symbolic.domain import Domain, Point, Region
from . import transfers
from .transfers import DenseTransfer

# What the runtime can execute: a kernel launch, or a memcpy or memset.
type Step = LaunchEvent | DenseTransfer


def lower(
    events: Sequence[Event], kept: Collection[Buffer], domain: Domain, region: Region, point: Point
) -> list[tuple[Event, Step]]:
    """The steps for every call in `region`, each with the event that it carries out.

    `kept` holds the buffers that outlive the steps. `point` is a typical call, which may decide
    what is fast but never what is right. An event that has no lowering is an error.
    """
    return [(event, _step(event, domain, region, point)) for event in _live(events, kept)]


def _step(event: Event, domain: Domain, region: Region, point: Point) -> Step:
    if isinstance(event, LaunchEvent):
        return event
    if isinstance(event, Fill | Copy):
        return transfers.lower(event, domain, region, point)
    what = event.operator if isinstance(event, Compute) else f"a {type(event).__name__} event"
    raise refusal(f"{what} cannot be turned into steps of an op", event.site)


def _live(events: Sequence[Event], kept: Collection[Buffer]) -> list[Event]:
    """The events, minus fills and copies into buffers that are neither kept nor used later."""
    used, live = set(kept), []
    for event in reversed(events):
        if not isinstance(event, Fill | Copy) or event.target.buffer in used:
            used.update(view.buffer for view in event.views)
            live.append(event)
    return live[::-1]
