"""Rewrites one trace, with its views and in-place writes, as immutable values (terms) and nodes.

`placement` has decided which events run in a kernship node. Any other is an ONNX operator, or a
copy or fill of a whole buffer, which only gives the buffer a new value.
"""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from ..assembly.compiling import Kernels
from ..ir.events import Buffer, Compute, Copy, Event, Fill, Source, View
from ..symbolic.functions import floor_div, product
from ..tracing.complex_views import as_pairs
from ..tracing.memory import root_view
from .listed import table
from .placement import Placement
from .terms import Term, Terms, inverse


@dataclass
class Run:
    """One trace's part of a kernship node: its steps, and the buffers that they read and write."""

    steps: list[Event] = field(default_factory=list)
    inputs: dict[Buffer, Term] = field(default_factory=dict)  # dimensions in memory order
    written: set[Buffer] = field(default_factory=set)


class ValueProgram:
    """A trace in functional form.

    `outputs` holds the term of each result, and `state` the final term of each input or constant
    that the trace writes. `computes` has an entry for each operator that stays ONNX. The graph
    holds the constants in `unpermuted` with their dimensions in memory order.
    """

    def __init__(
        self, placement: Placement, terms: Terms, kernels: Kernels, unpermuted: Collection[Source]
    ) -> None:
        self.trace = trace = placement.trace
        self._terms, self._kernels, self._unpermuted = terms, kernels, unpermuted
        self.runs: dict[int, Run] = {}  # by the number of operators before the run
        self.computes: list[Term] = []
        self.items: dict[Hashable, Term] = {}  # by (operator's position, result's index)
        self._contents: dict[Buffer, Term] = {}
        for index, stretch in enumerate(placement.stretches):
            self._add_values(stretch.events[: stretch.first])
            if stretch.first < stretch.end:
                self._add_node(stretch.events[stretch.first : stretch.end])
            self._add_values(
                [*stretch.events[stretch.end :], *placement.products[index : index + 1]]
            )
        self.outputs = [self._read(as_pairs(view)) for view in trace.outputs]
        self.state = {
            b.source: t for b, t in self._contents.items() if b.source and t is not self._initial(b)
        }

    def _initial(self, buffer: Buffer) -> Term:
        if buffer.source in self._unpermuted:
            sizes = tuple(buffer.sizes[dim] for dim in buffer.order)
            stored = self._terms.make("source", buffer.dtype, sizes, detail=buffer.source)
            return self._terms.permute(stored, inverse(buffer.order))
        kind = "source" if buffer.source else "empty"
        return self._terms.make(kind, buffer.dtype, buffer.sizes, detail=buffer.source)

    def _in_memory(self, buffer: Buffer) -> Term:
        """The buffer's current value, with its dimensions permuted into memory order."""
        return self._terms.permute(self._read(root_view(buffer)), buffer.order)

    def _read(self, view: View) -> Term:
        """The current value of a view, as a term."""
        step, terms = view.derivation, self._terms
        if step is None:
            return self._contents.get(view.buffer) or self._initial(view.buffer)
        if step.kind == "strided":
            memory = self._in_memory(view.buffer)
            flat = terms.reshape(memory, (product(memory.sizes),))
            if view.dtype != flat.dtype:
                flat = terms.make(
                    "bitcast",
                    view.dtype,
                    (floor_div(view.buffer.bytes, view.dtype.itemsize),),
                    [flat],
                )
            numbers = (floor_div(view.offset, view.dtype.itemsize), *view.strides)
            return terms.make("strided", view.dtype, view.sizes, [flat], numbers=numbers)
        parent = self._read(step.parent)
        if step.kind == "bitcast":
            return (
                parent
                if view.dtype == parent.dtype
                else terms.make("bitcast", view.dtype, view.sizes, [parent])
            )
        return terms.derive(step.kind, parent, view.sizes, step.dims, step.numbers)

    def _write_whole(self, view: View, value: Term) -> None:
        """Assign to a view that covers its whole buffer, by undoing its reshapes and permutes."""
        while step := view.derivation:
            view = step.parent
            if step.kind == "permute":
                value = self._terms.permute(value, inverse(step.dims))
            else:
                value = self._terms.reshape(value, view.sizes)
        self._contents[view.buffer] = value

    def _add_compute(self, event: Compute) -> None:
        position, results = len(self.computes), [view for view in event.results if view]
        call = self._terms.make(
            "compute",
            results[0].dtype,
            (),
            [*map(self._read, event.views)],
            (position, event.operator, event.arguments),
            event.numbers,
            time=2 * position + 1,
        )
        self.computes.append(call)
        for index, view in enumerate(event.results[: table.BY_OPERATOR[event.operator].results]):
            if view:
                item = self._terms.make("item", view.dtype, view.sizes, [call], index)
                self._contents[view.buffer] = self.items[position, index] = item

    def _add_values(self, events: Sequence[Event]) -> None:
        """Add events that are outside any kernship node."""
        for event in events:
            if isinstance(event, Compute):
                self._add_compute(event)
            elif isinstance(event, Copy):
                value = self._terms.cast(self._read(event.source), event.target.dtype)
                self._write_whole(event.target, value)
            else:
                assert isinstance(event, Fill)
                target = event.target
                value = self._terms.make("full", target.dtype, target.sizes, numbers=(event.value,))
                self._write_whole(target, value)

    def _add_node(self, steps: Sequence[Event]) -> None:
        position = len(self.computes)
        run = self.runs[position] = Run()
        first_uses = {view.buffer: step for step in reversed(steps) for view in step.views}
        for buffer in dict.fromkeys(view.buffer for step in steps for view in step.views):
            content, step = self._in_memory(buffer), first_uses[buffer]
            overwritten = (
                isinstance(step, Fill | Copy)
                and step.target.is_whole
                and [v.buffer for v in step.views].count(buffer) == 1
                and step.views[0].buffer is buffer
            )
            if content.kind == "full" and not overwritten:
                run.steps.append(Fill(root_view(buffer), content.numbers[0], step.site))
            elif content.kind != "empty" and not overwritten:
                run.inputs[buffer] = content
        run.steps += steps
        run.written = set(itertools.chain.from_iterable(map(self._kernels.written, steps)))
        for buffer in run.written:
            sizes = tuple(buffer.sizes[dim] for dim in buffer.order)
            result = self._terms.make(
                "result", buffer.dtype, sizes, detail=(position, buffer), time=2 * position
            )
            self._contents[buffer] = self._terms.permute(result, inverse(buffer.order))
