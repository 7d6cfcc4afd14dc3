"""Finds out whether strides at sizes of 1 change values, through an operator's memory format.

A convolution, a pooling and many other operators make their result channels-last if an operand
looks so. PyTorch judges that by all of its strides, even those that reach no element. A call may
have any such strides, and a trace does not always know those of an operator's result. So a probe
gives such operands each format in turn. See `probes`.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

import torch

from ..errors import Site, refusal
from ..ir.events import Buffer, Compute, LayoutEffect, Trace, View, Written
from ..symbolic.functions import ONE, Expr, Sizes, equal
from . import aliasing
from .memory import CHANNELS_LAST, strides_in
from .probe_run import run_layout_probe
from .resemblance import ProbeOutcome
from .tracer import TraceJob


class MemoryFormats:
    """The memory formats in one trace."""

    def __init__(self, job: TraceJob, trace: Trace, written: Written) -> None:
        self._job, self._trace, self._written = job, trace, written
        self._domain, self._point = job.signature.domain, {**job.signature.example, **trace.point}
        # For each buffer that may take on the strides of some inputs, the indices of those.
        self._origins = {view.buffer: {index} for index, view in enumerate(trace.inputs)}
        self._unsure = set[Buffer]()  # in eager, these may have other strides at sizes of 1
        self._usual: list[tuple[Expr, Expr]] = []  # the others are sure while these are equal
        for event in trace.events:
            for buffer in (view.buffer for view in event.views):
                if buffer.made_like:
                    self._pass_on(buffer.made_like, buffer)
            if isinstance(event, Compute):
                self._follow(event)

    def minded_inputs(self) -> dict[int, Site]:
        """The inputs whose strides at sizes of 1 may change values, each with a line for that."""
        minded = self._minded(self._origins.keys())
        return {index: site for buffer, site in minded.items() for index in self._origins[buffer]}

    def check_known(self) -> None:
        """Refuse code whose values may depend on strides that the trace does not know."""
        for site in self._minded(self._unsure).values():
            raise refusal(
                "this depends on whether a tensor is channels-last, which PyTorch decides here by "
                "the stride of a dimension of size 1; clone it with a memory_format first",
                site,
            )

    def conditions(self) -> list[Expr]:
        """What a call's own strides at sizes of 1 must meet, for `check_known` to hold for it."""
        free = {s for s, variable in self._domain.variables.items() if variable.is_free_stride}
        return [*dict.fromkeys(equal(a, b) for a, b in self._usual if a.free_symbols & free)]

    def _pass_on(self, source: Buffer, buffer: Buffer) -> None:
        if source in self._origins:
            self._origins.setdefault(buffer, set()).update(self._origins[source])
        if source in self._unsure:
            self._unsure.add(buffer)

    def _follow(self, event: Compute) -> None:
        for result, view in itertools.product(filter(None, event.results), event.views):
            if len(view.sizes) != len(result.sizes):
                continue
            self._pass_on(view.buffer, result.buffer)
            sizes = self._plain(view.sizes)
            is_broadcast = _is_pointwise(event) and sizes != self._plain(result.sizes)
            if 1 in sizes and not (is_broadcast or _convolves(event)):
                if usual := self._usual_strides(view):
                    self._usual += zip(view.strides, usual, strict=True)
                else:
                    self._unsure.add(result.buffer)

    def _usual_strides(self, view: View) -> Sizes | None:
        """Those of a new tensor in one format and not in both, if the view has them."""
        sizes = self._plain(view.sizes)
        orders: list[Sequence[int]] = [range(len(sizes))]
        if len(sizes) in CHANNELS_LAST and sizes[1] != 1 and {*sizes[2:]} != {1}:
            orders.append(CHANNELS_LAST[len(sizes)])
        usual = (strides_in(order, view.sizes) for order in orders)
        return next((s for s in usual if self._plain(s) == self._plain(view.strides)), None)

    def _minded(self, buffers: Collection[Buffer]) -> dict[Buffer, Site]:
        """Those of the buffers whose format may change values, each with a line for that."""
        found: dict[Buffer, Site] = {}
        # No probe reaches `to`, which copies unless its operand looks as if it had the format.
        if any(call.effect is LayoutEffect.FORMAT for call in self._trace.layout_calls):
            for call in aliasing.telling_calls(self._trace, self._written):
                view, order = call.given, CHANNELS_LAST.get(len(call.given.sizes), ())
                is_open = view.buffer in buffers and self._may_look_so(view, order)
                if is_open and call.effect is LayoutEffect.FORMAT:
                    found[view.buffer] = call.site
        operands = [*self._open_operands(buffers)]
        if operands and (site := self._first_use()) and self._formats_matter(operands):
            found |= {view.buffer: site for _, view, _ in operands}
        return found

    def _first_use(self) -> Site | None:
        """A line at which the layout of a new tensor could change values."""
        uses = aliasing.suspects(self._trace, self._written)
        return next((site for view, site in uses if not view.buffer.source), None)

    def _formats_matter(self, operands: Sequence[tuple[object, View, Sequence[int]]]) -> bool:
        for is_last in (True, False):
            formats = {}
            for operator, view, order in operands:
                strides = strides_in(order if is_last else sorted(order), view.sizes)
                if self._plain(strides) != self._plain(view.strides):
                    formats[operator, self._plain(view.sizes)] = strides
            job = dataclasses.replace(self._job, formats=formats)
            outcome = formats and run_layout_probe(job, self._trace, {}, self._written)
            if outcome is ProbeOutcome.DIFFERENT:
                return True
        return False

    def _open_operands(
        self, buffers: Collection[Buffer]
    ) -> Iterator[tuple[object, View, Sequence[int]]]:
        """Views of these that may look channels-last or not: the operator, the view, that order."""
        for event in self._trace.events:
            if isinstance(event, Compute) and not _is_pointwise(event):
                # A convolution in one dimension runs as one in two.
                orders = CHANNELS_LAST | ({3: (0, 2, 1)} if _convolves(event) else {})
                for view in (view for view in event.views if view.buffer in buffers):
                    if self._may_look_so(view, order := orders.get(len(view.sizes), ())):
                        yield event.operator, view, order

    def _may_look_so(self, view: View, order: Sequence[int]) -> bool:
        """Whether strides at sizes of 1 can make the dimensions seem to lie in `order`."""
        region = self._trace.region
        free = {dim for dim in order if self._domain.possible(*region, equal(view.sizes[dim], ONE))}
        strides = self._plain([view.strides[dim] for dim in order if dim not in free])
        return bool(free) and [*strides] == sorted(strides, reverse=True)

    def _plain(self, numbers: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(int(self._domain.value(n, self._point) or 0) for n in numbers)


def _is_pointwise(event: Compute) -> bool:
    return torch.Tag.pointwise in getattr(event.operator, "tags", ())


def _convolves(event: Compute) -> bool:
    return "conv" in str(event.operator)
