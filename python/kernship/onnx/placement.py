"""Decides which events of the traces stay ONNX nodes, and which run in kernship nodes.

Listed products and convolutions always stay. They cut a trace into *stretches*. In each stretch,
everything from the first to the last event that needs a kernship node becomes one node. If that
node starts or ends with generated kernels, it also takes in the listed operators next to them,
which are then fused at no cost.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..assembly.analysis import Analysis
from ..errors import refusal
from ..ir.events import Buffer, Compute, Copy, Event, Fill, LaunchEvent, Source, Trace, View
from .listed import table
from .listed.calls import MAX_RANK, OperatorCall, Standing, TensorOperand, named


@dataclass
class Stretch:
    """The events between two products. `events[first:end]` make one kernship node."""

    events: list[Event]
    first: int
    end: int

    @property
    def outside(self) -> list[Event]:
        return self.events[: self.first] + self.events[self.end :]


class Placement:
    """One trace, cut into `stretches` with one of the `products` after each but the last.

    `weights` holds the model's own tensors that no trace writes.
    """

    def __init__(
        self,
        trace: Trace,
        analysis: Analysis,
        weights: Mapping[Source, torch.Tensor],
        for_tensorrt: bool,
    ) -> None:
        self.trace, self._weights, self._for_tensorrt = trace, weights, for_tensorrt
        self._domain, self._written = analysis.job.signature.domain, analysis.kernels.written
        self._used = {view.buffer for event in trace.events for view in event.views}
        self._used |= {view.buffer for view in trace.outputs}
        self._holds_constant: dict[Buffer, bool] = {}  # for the buffers written so far
        self._standing: dict[int, Standing] = {}  # of the listed operators, by the event's id
        self._on_constants: set[int] = set()
        self.products: list[Compute] = []
        cuts: list[list[Event]] = [[]]
        for event in trace.events:
            if self._classify(event) is Standing.PRODUCT:
                assert isinstance(event, Compute)
                self.products.append(event)
                cuts.append(self._deferred(cuts[-1], event))
            else:
                cuts[-1].append(event)
        for events in cuts:
            _check_saved_addresses(events)
        self.stretches = [*map(self._stretch, cuts)]

    def _is_constant(self, view: View) -> bool:
        source = view.buffer.source
        return self._holds_constant.get(view.buffer, source is None or source in self._weights)

    def _classify(self, event: Event) -> Standing | None:
        """Look the next event up in the list, and note whether it has only constant operands."""
        standing = self._look_up(event) if isinstance(event, Compute) else None
        if standing:
            self._standing[id(event)] = standing
        read = event.views if isinstance(event, Compute) else event.views[1:]
        is_constant = not self._needs_node(event) and all(map(self._is_constant, read))
        self._holds_constant |= dict.fromkeys(self._written(event), is_constant)
        if is_constant:
            self._on_constants.add(id(event))
        return standing

    def _look_up(self, event: Compute) -> Standing | None:
        entry = table.BY_OPERATOR.get(event.operator)
        if entry is None or any(number.free_symbols for number in event.numbers):
            return None
        results = [view for view in event.results[: entry.results] if view]
        dtype = results[0].dtype
        if (
            dtype not in entry.dtypes
            or (dtype == torch.float64 and self._for_tensorrt)
            or any(v.dtype != dtype or len(v.sizes) > MAX_RANK for v in (*event.views, *results))
            or any(view and view.buffer in self._used for view in event.results[entry.results :])
        ):
            return None
        tensors = [
            TensorOperand(v.dtype, v.sizes, None, self._is_constant(v), self._weight(v))
            for v in event.views
        ]
        numbers = [self._domain.value(number, {}) for number in event.numbers]
        arguments = named(event.operator, event.arguments, tensors, numbers)
        call = OperatorCall(event.operator, arguments, dtype, self._domain, self.trace.region)
        stays = entry.accepts(call) and (self._for_tensorrt or not entry.is_compound(call))
        return entry.standing if stays else None

    def _weight(self, view: View) -> torch.Tensor | None:
        source = view.buffer.source
        return self._weights.get(source) if source and view.dtype == view.buffer.dtype else None

    def _deferred(self, before: list[Event], product: Compute) -> list[Event]:
        """Remove and return the last events of `before`, as far as the product does not need them.

        This puts products side by side, so that `silu(gate(x)) * up(x)` takes only one node.
        """
        read, end = {view.buffer for view in product.views}, len(before)
        while end and read.isdisjoint(self._written(before[end - 1])):
            end -= 1
        # An operator that the host fuses with the product before it stays next to that product.
        end = max(end, self._epilogue(before, (Standing.FOLDED,)))
        deferred, before[end:] = before[end:], []
        return deferred

    def _needs_node(self, event: Event) -> bool:
        if isinstance(event, Compute):
            return id(event) not in self._standing
        if isinstance(event, LaunchEvent) or not event.target.is_whole:
            return True
        if isinstance(event, Fill):
            return False
        source, target = event.source, event.target.dtype
        if source.dtype != source.buffer.dtype or source.dtype not in table.MOVABLE:
            return True
        return source.dtype != target and (source.dtype, target) not in table.CASTS

    def _epilogue(self, events: Sequence[Event], standings: Sequence[Standing]) -> int:
        """How many of the first events of a stretch the host can fuse with a product."""
        made = {view.buffer for event in self.products for view in event.results if view}
        count = 0
        for index, event in enumerate(events):
            if self._needs_node(event) or made.isdisjoint(view.buffer for view in event.views):
                break
            if self._standing.get(id(event)) in standings:
                count = index + 1
            elif not _writes_back(event, made):
                break
            elif count == index > 0:
                count += 1
            made |= self._written(event)
        return count

    def _stretch(self, events: list[Event], take_all: bool = False) -> Stretch:
        results = {
            v.buffer for event in events if isinstance(event, Compute) for v in event.results if v
        }
        # The operators that will be generated kernels, and the copies of an operator's result into
        # state, which only a node can make in place.
        generated = [
            index
            for index, event in enumerate(events)
            if (isinstance(event, Compute) and (take_all or self._needs_node(event)))
            or (
                isinstance(event, Copy)
                and event.target.buffer.source
                and event.source.buffer in results
            )
        ]
        inside = sorted({*generated, *(i for i, e in enumerate(events) if self._needs_node(e))})
        if not inside:
            return Stretch(events, len(events), len(events))
        first, end = inside[0], inside[-1] + 1
        launches = [i for i, event in enumerate(events) if isinstance(event, LaunchEvent)]
        if generated and all(generated[0] < launch for launch in launches):
            fused = (Standing.FOLDED, *[Standing.FUSED] * self._for_tensorrt)
            start = self._epilogue(events, fused)
            first = next(
                (i for i in range(start, first) if id(events[i]) not in self._on_constants), first
            )
        if generated and all(launch < generated[-1] for launch in launches):
            later = [i for i in range(end, len(events)) if id(events[i]) not in self._on_constants]
            end = later[-1] + 1 if later else end
        return Stretch(events, first, end)

    def take_all(self, index: int) -> None:
        """Move every operator of a stretch into its kernship node."""
        self.stretches[index] = self._stretch(self.stretches[index].events, take_all=True)


def _check_saved_addresses(events: Sequence[Event]) -> None:
    """Refuse a launch that uses an address from another node, since the host may move tensors."""
    here = {*map(id, events)}
    for event in events:
        for _, saver in event.reached if isinstance(event, LaunchEvent) else ():
            if id(saver) not in here:
                raise refusal(
                    f"this launch reads addresses that the one at {saver.site.short} saved, but a "
                    "matrix product or convolution runs between them, and tensors may move there",
                    event.site,
                )


def _writes_back(event: Event, made: set[Buffer]) -> bool:
    """Whether the event is the copy that ends an in-place operator, such as relu_."""
    return isinstance(event, Copy) and all(view.buffer in made for view in event.views)


def _outline(events: Sequence[Event], exact: bool) -> Hashable:
    """What must be equal for the operators among two traces' events to share ONNX nodes.

    With `exact`, that includes which sizes are constants, since a form may depend on them.
    """

    def operand(view: View) -> Hashable:
        source = view.buffer.source
        sizes = tuple(size if exact and size.is_Integer else None for size in view.sizes)
        return view.dtype, sizes, None if source is None or source.is_input else source

    return tuple(
        (event.operator, event.arguments, event.numbers, *map(operand, event.views))
        for event in events
        if isinstance(event, Compute)
    )


def grouped(placements: Sequence[Placement]) -> list[list[Placement]]:
    """Group the traces that have the same products, and give each group the same ONNX operators."""
    groups: dict[Hashable, list[Placement]] = {}
    for placement in placements:
        groups.setdefault(_outline(placement.products, exact=False), []).append(placement)
    for group in groups.values():
        for index in range(len(group[0].stretches)):
            if len({_outline(p.stretches[index].outside, exact=True) for p in group}) > 1:
                for placement in group:
                    placement.take_all(index)
    return [*groups.values()]
