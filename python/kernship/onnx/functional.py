"""Rewrites one trace, with its views and in-place writes, as immutable values (terms) and nodes.

Ordinary PyTorch operators split a trace into stretches of launches, copies and fills. Some of those
steps need real memory: a launch, or a write to part of a buffer. In each stretch, everything from
the first such step to the last becomes one kernship node. A copy or fill of a whole buffer outside
that range needs no node, and only gives the buffer a new value.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..assembly.compiling import Kernels
from ..errors import Site
from ..ir.events import Buffer, Compute, Copy, Fill, LaunchEvent, MemoryEvent, Trace, View
from ..symbolic.functions import floor_div, product
from ..tracing.memory import root_view
from .terms import Term, Terms, inverse


@dataclass
class Run:
    """One trace's part of a kernship node: its steps, and the buffers that they read and write."""

    steps: list[MemoryEvent] = field(default_factory=list)
    inputs: dict[Buffer, Term] = field(default_factory=dict)  # dimensions in memory order
    written: set[Buffer] = field(default_factory=set)


class ValueProgram:
    """A trace in functional form.

    `outputs` holds the term of each result, and `state` the final term of each input or constant
    that the trace writes. `computes` and `sites` have an entry for each ordinary operator.
    """

    def __init__(self, trace: Trace, terms: Terms, kernels: Kernels) -> None:
        self.trace, self._terms, self._kernels = trace, terms, kernels
        self.runs: dict[int, Run] = {}  # by the number of operators before the run
        self.computes: list[Term] = []
        self.items: dict[Hashable, Term] = {}  # by (operator's position, result's index)
        self.sites: list[Site] = []
        self._contents: dict[Buffer, Term] = {}
        steps: list[MemoryEvent] = []
        for event in trace.events:
            if isinstance(event, Compute):
                self._add_run(steps)
                self._add_compute(event)
                steps = []
            else:
                steps.append(event)
        self._add_run(steps)
        self.outputs = [self._read(view) for view in trace.outputs]
        self.state = {
            b.source: t for b, t in self._contents.items() if b.source and t is not self._initial(b)
        }

    def operators(self) -> tuple[object, ...]:
        return tuple(event.operator for event in self.trace.events if isinstance(event, Compute))

    def _initial(self, buffer: Buffer) -> Term:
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
        self.sites.append(event.site)
        for index, view in enumerate(event.results):
            if view:
                item = self._terms.make("item", view.dtype, view.sizes, [call], index)
                self._contents[view.buffer] = self.items[position, index] = item

    def _add_run(self, steps: list[MemoryEvent]) -> None:
        """Add the steps that lie between two operators, as values and at most one node."""
        anchors = [i for i, step in enumerate(steps) if _needs_memory(step)]
        first, end = (anchors[0], anchors[-1] + 1) if anchors else (len(steps), len(steps))
        for step in steps[:first]:
            self._add_value(step)
        if anchors:
            self._add_node(steps[first:end])
        for step in steps[end:]:
            self._add_value(step)

    def _add_value(self, step: MemoryEvent) -> None:
        """Add a copy or fill of a whole buffer, which only replaces the buffer's term."""
        assert not isinstance(step, LaunchEvent)
        target = step.target
        if isinstance(step, Copy):
            value = self._terms.cast(self._read(step.source), target.dtype)
        else:
            value = self._terms.make("full", target.dtype, target.sizes, numbers=(step.value,))
        self._write_whole(target, value)

    def _add_node(self, steps: list[MemoryEvent]) -> None:
        position = len(self.computes)
        run = self.runs[position] = Run()
        first_uses = {view.buffer: step for step in reversed(steps) for view in step.views}
        for buffer in dict.fromkeys(view.buffer for step in steps for view in step.views):
            content, step = self._in_memory(buffer), first_uses[buffer]
            overwritten = (
                not _needs_memory(step)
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


def _needs_memory(step: MemoryEvent) -> bool:
    """Whether the step must run inside a kernship node, instead of becoming a term."""
    if isinstance(step, LaunchEvent):
        return True
    # A copy from a view with another dtype counts too, since ONNX Runtime cannot reinterpret bits.
    return not step.target.is_whole or (
        isinstance(step, Copy) and step.source.dtype != step.source.buffer.dtype
    )
