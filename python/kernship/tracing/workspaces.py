"""Shows that a call reads no part of a buffer which it has not written first.

Such a buffer is a workspace: it may be kept from call to call, but carries nothing between them.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import sympy

from ..ir.events import Buffer, Copy, Event, Fill, LaunchEvent, Trace, View
from ..ir.launches import Alternative, Patch, Request
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import ONE, ZERO, Expr, at_most, equal

type Alternatives = Callable[[Request], Sequence[Alternative]]


def is_workspace(
    buffer: Buffer, events: Iterable[Event], trace: Trace, domain: Domain, compiled: Alternatives
) -> bool:
    """Whether these events of `trace`, and its results, read only what the events have written."""
    written = _Written(domain, trace.region)
    for event in events:
        if isinstance(event, LaunchEvent):
            if not _follow_launch(event, buffer, written, compiled):
                return False
            continue
        is_store = isinstance(event, Fill | Copy)
        if not all(written.has(_patch(v)) for v in event.views[is_store:] if v.buffer is buffer):
            return False
        if is_store and event.views[0].buffer is buffer:
            written.add(_patch(event.views[0]))
    return all(written.has(_patch(view)) for view in trace.outputs if view.buffer is buffer)


def _patch(view: View) -> Patch:
    strides = (stride * view.dtype.itemsize for stride in view.strides)
    return Patch(view.offset, view.dtype.itemsize, tuple(zip(view.sizes, strides, strict=True)))


def _follow_launch(
    event: LaunchEvent, buffer: Buffer, written: "_Written", compiled: Alternatives
) -> bool:
    """Add what a launch is sure to write. False if it may read something else than `written`."""
    views = {slot: _patch(view) for slot, view in enumerate(event.views) if view.buffer is buffer}
    unwritten = [slot for slot, patch in views.items() if not written.has(patch)]
    outcomes, candidates = [], [*views.values()]
    for alternative in compiled(event.request) if unwritten else ():
        if not written.domain.possible(*written.region, *alternative.guard):
            continue
        stores = alternative.sole_stores()
        if not stores.keys() >= {*unwritten}:
            return False
        if not all(written.domain.proves(at_most(1, n), written.region) for n in alternative.grid):
            # Where no program runs, only a patch that is then empty is as the kernel says.
            stores = {s: [*_if_launched(stores[s], alternative, written)] for s in unwritten}
        outcomes.append(outcome := written.within(alternative.guard))
        for patch in (patch for slot in unwritten for patch in stores[slot]):
            candidates += [patch] * outcome.add(patch)
    for patch in dict.fromkeys(candidates) if outcomes else ():
        plain = Patch(patch.offset, patch.bytes, patch.axes)
        if not written.has(plain) and all(outcome.has(plain) for outcome in outcomes):
            written.add(plain)
    return True


def _if_launched(
    patches: Iterable[Patch], alternative: Alternative, written: "_Written"
) -> Iterable[Patch]:
    launched = sympy.And(*(at_most(1, n) for n in alternative.grid))
    region = (*written.region, *alternative.guard)
    return (p for p in patches if written.domain.proves(launched | _is_empty(p), region))


def _is_empty(patch: Patch) -> Expr:
    return sympy.Or(*(at_most(count, 0) for count, _ in patch.axes))


class _Written:
    """The bytes of a buffer that have been written so far, in all calls in `region`."""

    def __init__(self, domain: Domain, region: Region) -> None:
        self.domain, self.region = domain, region
        self._patches: list[Patch] = []
        self._ranges: list[tuple[Expr, Expr]] = []  # the start and end of each that has no gaps

    def within(self, conditions: Region) -> "_Written":
        """A copy for the calls that also meet these conditions."""
        narrower = _Written(self.domain, (*self.region, *conditions))
        narrower._patches, narrower._ranges = [*self._patches], [*self._ranges]
        return narrower

    def add(self, patch: Patch) -> bool:
        """Add a patch, unless it cannot be shown to meet its conditions."""
        counts = ((ZERO, count) for count, _ in patch.axes)
        if not all(itertools.starmap(self._at_most, (*patch.conditions, *counts))):
            return False
        self._patches.append(patch)
        if (length := self._length(patch)) is not None:
            self._ranges.append((patch.offset, patch.offset + length))
        return True

    def has(self, patch: Patch) -> bool:
        if self.domain.proves(_is_empty(patch), self.region):
            return True
        narrower = self.within((sympy.Not(_is_empty(patch)),))
        return narrower._spans(patch) or any(narrower._is_part(patch, p) for p in self._patches)

    def _at_most(self, a: Expr, b: Expr) -> bool:
        return self.domain.proves(at_most(sympy.expand(a - b), 0), self.region)

    def _same(self, a: Expr, b: Expr) -> bool:
        return self.domain.proves(equal(sympy.expand(a - b), ZERO), self.region)

    def _long_axes(self, patch: Patch) -> list[tuple[Expr, Expr]]:
        return [axis for axis in patch.axes if not self._same(axis[0], ONE)]

    def _length(self, patch: Patch) -> Expr | None:
        """The patch's size in bytes, or None if it may have gaps."""
        axes, length = self._long_axes(patch), ZERO + patch.bytes
        filled = self.within((sympy.Not(_is_empty(patch)),))
        while axis := next((axis for axis in axes if filled._same(axis[1], length)), None):
            axes.remove(axis)
            length *= axis[0]
        return None if axes else length

    def _spans(self, patch: Patch) -> bool:
        """Whether all is written from the patch's first byte to its last."""
        if not all(self._at_most(ZERO, stride) for _, stride in patch.axes):
            return False
        end = patch.offset + patch.bytes + sum((n - 1) * stride for n, stride in patch.axes)
        reached, ranges = patch.offset, [*self._ranges]
        while not self._at_most(end, reached):
            touching = (
                r for r in ranges if self._at_most(r[0], reached) and self._at_most(reached, r[1])
            )
            if (found := next(touching, None)) is None:
                return False
            ranges.remove(found)
            reached = found[1]
        return True

    def _is_part(self, patch: Patch, whole: Patch) -> bool:
        """Whether `patch` starts where `whole` does, and goes no further along any axis."""
        if patch.bytes != whole.bytes or not self._same(patch.offset, whole.offset):
            return False
        free = [*whole.axes]
        for count, stride in self._long_axes(patch):
            fitting = (a for a in free if self._same(stride, a[1]) and self._at_most(count, a[0]))
            if (axis := next(fitting, None)) is None:
                return False
            free.remove(axis)
        return all(self._at_most(ONE, count) for count, _ in free)
