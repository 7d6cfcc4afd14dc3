"""Finds out whether a tensor's layout changes values, although the code never asks about it.

`y.flatten()` is a view in one layout and a copy in another, so a write to it may or may not reach
`y`. And `as_strided` reads memory in the order in which it lies.
"""

import collections
from collections.abc import Hashable, Iterator, Mapping

from ..errors import Site
from ..ir.events import (
    Buffer,
    Compute,
    Copy,
    Event,
    LaunchEvent,
    LayoutCall,
    LayoutEffect,
    Trace,
    View,
    Written,
)
from ..symbolic.domain import Domain, Point
from .resemblance import asked_about


def telling_calls(trace: Trace, written: Written) -> Iterator[LayoutCall]:
    """The calls through which a layout could change values. Most code has none."""
    steps: dict[Buffer, list[int]] = collections.defaultdict(list)
    for position, event in enumerate(trace.events):
        for view in () if isinstance(event, Compute) else event.views:
            steps[view.buffer].append(position)
    for call in trace.layout_calls:
        start = trace.journal[call.entries - 1].events if call.entries else 0
        later = ((b, i) for b in (call.given.buffer, call.made) for i in steps[b] if i >= start)
        if call.effect is LayoutEffect.ADDRESSES or any(
            buffer in written(trace.events[i]) for buffer, i in later
        ):
            yield call


def suspects(trace: Trace, written: Written) -> Iterator[tuple[View, Site]]:
    """The tensors whose layout could change values, each with the line for a message."""
    yield from ((call.given, call.site) for call in telling_calls(trace, written))
    yield from sorted(asked_about(trace), key=lambda question: str(question[1]))


def acted_on(call: LayoutCall) -> Iterator[View]:
    """The tensors whose layout bears on a call. `as_strided` of a slice may reach beyond it."""
    yield (view := call.given)
    while call.effect is LayoutEffect.ADDRESSES and (step := view.derivation):
        if step.kind not in ("slice", "select"):
            return
        yield (view := step.parent)


def changes_values(
    domain: Domain, point: Point, trace: Trace, probe: Trace, written: Written
) -> bool:
    """Whether two runs that make the same calls in other layouts may compute other values."""

    def steps(call: LayoutCall) -> list[object]:
        strides = (p for view in acted_on(call) for p in zip(view.sizes, view.strides, strict=True))
        return [domain.value(s, point) for size, s in strides if domain.value(size, point) != 1]

    ours, theirs = _by_place(trace), _by_place(probe)
    for place, call in ours.items():
        is_strided = call.effect is LayoutEffect.ADDRESSES and place in theirs
        if is_strided and steps(call) != steps(theirs[place]):
            return True
    # A probe's kernels are not compiled, but they write what the trace's do.
    launches = ([e for e in t.events if isinstance(e, LaunchEvent)] for t in (probe, trace))
    twins = {id(launch): twin for launch, twin in zip(*launches, strict=False)}

    def written_in_probe(event: Event) -> set[Buffer]:
        if not isinstance(event, LaunchEvent):
            return written(event)
        twin = twins[id(event)]
        views = zip(event.views, twin.views, strict=False)
        return {view.buffer for view, same in views if same.buffer in written(twin)}

    return _reads_stale(trace, _own_copies(ours, theirs), written) or _reads_stale(
        probe, _own_copies(theirs, ours), written_in_probe
    )


def _by_place(trace: Trace) -> dict[Hashable, LayoutCall]:
    """Each call by its place in the run. The code may skip a `contiguous` that it does not need."""
    others = [0]
    for entry in trace.journal:
        others.append(others[-1] + (entry.name != "contiguous"))
    counts, calls = collections.Counter[Hashable](), dict[Hashable, LayoutCall]()
    for call in trace.layout_calls:
        line = others[call.entries], call.site
        counts[line] += 1
        calls[line, counts[line]] = call
    return calls


def _own_copies(
    calls: Mapping[Hashable, LayoutCall], others: Mapping[Hashable, LayoutCall]
) -> dict[Buffer, Buffer]:
    """The copies that only the run with `calls` makes, each with the buffer that it copies."""
    shared = {place for place, call in others.items() if call.made is not call.given.buffer}
    own = (call for place, call in calls.items() if place not in shared)
    return {call.made: call.given.buffer for call in own if call.made is not call.given.buffer}


def _reads_stale(trace: Trace, copies: Mapping[Buffer, Buffer], written: Written) -> bool:
    """Whether the code uses a buffer after it has written a copy of it, or the reverse."""
    families: dict[Buffer, set[Buffer]] = {}  # the buffers that are one in the other run
    stale = set[Buffer]()
    for event in trace.events:
        used = {view.buffer for view in event.views}
        if used & stale:
            return True
        if isinstance(event, Copy) and (made := event.target.buffer) in copies.keys() - families:
            families[made] = families.setdefault(copies[made], {copies[made]})
            families[made].add(made)
        elif not isinstance(event, Compute) and used & families.keys():
            for buffer in written(event) & families.keys():
                stale |= families[buffer] - {buffer}
            if used & stale:  # a kernel may read what it writes
                return True
    return any(b.source for b in stale) or any(view.buffer in stale for view in trace.outputs)
