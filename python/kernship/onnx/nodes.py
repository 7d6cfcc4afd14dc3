"""A node of the merged graph, and the op that carries it out."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .._native import Access
from ..assembly.analysis import Analysis
from ..assembly.assembler import Assembly, TracedVariant
from ..assembly.interface import dense_port
from ..errors import Site
from ..ir.events import Buffer, Compute, Copy, Event, LaunchEvent, Trace, View
from ..ir.ops import Place
from ..lowering.transfers import same_elements
from ..symbolic.domain import Domain
from ..symbolic.functions import Sizes, product
from ..tracing.memory import root_view
from .locating import dense_view
from .node_dtypes import NodeDtypes
from .terms import Term

if TYPE_CHECKING:
    from .functional import Run


@dataclass(frozen=True)
class NodeOutput:
    """One output of an `OpNode`."""

    dtype: torch.dtype
    sizes: Sizes
    # The output's value in each trace: a view of one of the trace's buffers, or the slot of a node
    # input that is passed through unchanged.
    contents: Mapping[Trace, View | int]


class OpNode:
    """A kernship node: the steps of all traces between the same two ONNX operators.

    `position` is the number of operators before the node, and `runs` holds the steps of each trace
    that has any there. A slot is an index into `inputs` or `outputs`. For each trace, `slots` says
    which input provides the initial contents of each buffer.
    """

    def __init__(
        self, position: int, runs: Mapping[Trace, "Run"], traces: Sequence[Trace], site: Site
    ) -> None:
        self.position, self.runs, self.traces = position, runs, traces
        self.inputs: list[Term] = []
        self.outputs: list[NodeOutput] = []
        self._input_slots: dict[Term, int] = {}
        self._output_slots: dict[Hashable, int] = {}
        self.slots: dict[Trace, dict[Buffer, int]] = {trace: {} for trace in traces}
        steps = [step for run in runs.values() for step in run.steps]
        launches = [step for step in steps if isinstance(step, LaunchEvent)]
        computes = [step for step in steps if isinstance(step, Compute)]
        names = [launch.request.name for launch in launches]
        names = [*dict.fromkeys(names or [c.operator.overloadpacket.__name__ for c in computes])]
        self.name = "+".join(names[:3]) + ("+..." if names[3:] else "") or "update"
        self.asserts = any(not compute.results for compute in computes)
        self.site = (launches or steps)[0].site if steps else site

    def input_slot(self, term: Term) -> int:
        """The slot of this input, which is added if the node does not have it yet."""
        if term not in self._input_slots:
            self._input_slots[term] = len(self.inputs)
            self.inputs.append(term)
        return self._input_slots[term]

    def output_slot(
        self, dtype: torch.dtype, sizes: Sizes, contents: Mapping[Trace, View | int]
    ) -> tuple["OpNode", int]:
        """This node and the slot of the output, which is added if the node does not have it yet."""
        key = (dtype, sizes, frozenset(contents.items()))
        if key not in self._output_slots:
            self._output_slots[key] = len(self.outputs)
            self.outputs.append(NodeOutput(dtype, sizes, contents))
        return self, self._output_slots[key]

    def inputs_for(self, outputs: Collection[int]) -> list[int]:
        """The input slots that the steps read, and those that these outputs pass through."""
        passed = (
            c for o in outputs for c in self.outputs[o].contents.values() if isinstance(c, int)
        )
        return sorted(
            {*passed, *(slot for slots in self.slots.values() for slot in slots.values())}
        )


class NodeOp:
    """The op that computes the `used` outputs of an `OpNode`, with a variant for each trace.

    A node's inputs are immutable values. So an input that any trace writes must either be an
    in-place output in every trace, or be copied before the first step. The op lists the in-place
    inputs and outputs first; `in_place` is their count.
    """

    def __init__(
        self, node: OpNode, used: Collection[int], analysis: Analysis, node_dtypes: NodeDtypes
    ) -> None:
        self._node, self._node_dtypes = node, node_dtypes
        self._domain: Domain = analysis.job.signature.domain
        self._in_place: dict[int, int] = {}  # from output slot to input slot
        # For each trace and input slot: the buffers that start as that input, and whether an output
        # passes it through.
        self._buffers: dict[tuple[Trace, int], list[Buffer]] = {}
        for trace, slots in node.slots.items():
            for buffer, there in slots.items():
                self._buffers.setdefault((trace, there), []).append(buffer)
        contents = (item for output in used for item in node.outputs[output].contents.items())
        self._passed_on = {(trace, c) for trace, c in contents if isinstance(c, int)}
        free = set(node.inputs_for(used))
        for output in sorted(used):
            candidates = sorted(self._related_inputs(output) & free)
            slot = next((slot for slot in candidates if self._can_update(output, slot)), None)
            if slot is not None:
                self._in_place[output] = slot
                free.remove(slot)
        self.output_slots = [*dict.fromkeys((*self._in_place, *sorted(used)))]
        self.input_slots = [*dict.fromkeys((*self._in_place.values(), *node.inputs_for(used)))]
        self.in_place = len(self._in_place)
        inputs, outputs = [], []
        for i, slot in enumerate(self.input_slots):
            port = dense_port(f"in{i}", *node_dtypes.entering(node.inputs[slot]))
            access = Access.Write if i < self.in_place else Access.Read
            inputs.append(dataclasses.replace(port, access=access, storage=i))
        for i, slot in enumerate(self.output_slots):
            port = dense_port(f"out{i}", *self._leaving(slot))
            outputs.append(dataclasses.replace(port, view_of=i if i < self.in_place else -1))
        self.assembly = Assembly(analysis, node.name, inputs, outputs)
        for trace in node.traces:
            self.assembly.add(self._variant(trace))

    def _leaving(self, slot: int) -> tuple[torch.dtype, Sizes]:
        output = self._node.outputs[slot]
        return self._node_dtypes.leaving((self._node, slot), output.dtype, output.sizes)

    def _is_all_of_buffer(self, view: View, trace: Trace) -> bool:
        whole = dense_view(view.dtype, view.sizes)
        return self._domain.equal(
            whole.buffer.bytes, view.buffer.bytes, trace.region
        ) and same_elements(view, whole, self._domain, trace.region)

    def _related_inputs(self, output: int) -> set[int]:
        """The input slots that hold `output` in some trace, or that a trace without it reads.

        An input that is updated in place is written in some trace, so it has to be one of these.
        """
        related: set[int] = set()
        for trace, slots in self._node.slots.items():
            content = self._node.outputs[output].contents.get(trace)
            if content is None:
                related.update(slots.values())
            elif isinstance(content, int):
                related.add(content)
            elif content.buffer in slots:
                related.add(slots[content.buffer])
        return related

    def _can_update(self, output: int, slot: int) -> bool:
        """Whether `output` can reuse the memory of the input in `slot`, in every trace."""
        node = self._node
        wanted, given = node.outputs[output], node.inputs[slot]
        on_edges = {self._node_dtypes.entering(given)[0], self._leaving(output)[0]}
        if not wanted.contents or on_edges != {given.dtype}:
            return False
        written_somewhere = False
        for trace in node.traces:
            buffers = self._buffers.get((trace, slot), [])
            written = any(buffer in node.runs[trace].written for buffer in buffers)
            written_somewhere |= written
            passed_on = (trace, slot) in self._passed_on
            content = wanted.contents.get(trace)
            if isinstance(content, View):
                fits = buffers == [content.buffer] and self._is_all_of_buffer(content, trace)
                fits |= not buffers and not passed_on
            else:
                fits = content in (None, slot) or (not buffers and not passed_on)
            same_size = self._domain.equal(
                product(wanted.sizes), product(given.sizes), trace.region
            )
            if not (fits and same_size) or (written and (len(buffers) > 1 or passed_on)):
                return False
        return written_somewhere and wanted.dtype == given.dtype

    def _variant(self, trace: Trace) -> TracedVariant:
        """The trace's steps, between the copies that fit its buffers to the node's ports."""
        node, site = self._node, self._node.site
        run = node.runs.get(trace)
        places: dict[Buffer, Place] = {}
        before: list[Event] = []
        after: list[Event] = []

        def converted(slot: int) -> bool:
            term = node.inputs[slot]
            widened = self._node_dtypes.widened(term.dtype) != term.dtype
            return widened and not self._node_dtypes.as_bits(term)

        def entering(slot: int, like: Buffer) -> View:
            """A node input, as a buffer with the layout of `like`."""
            dtype = self._node_dtypes.widened(like.dtype) if converted(slot) else like.dtype
            view = root_view(Buffer(dtype, like.sizes, like.order))
            places[view.buffer] = Place("input", self.input_slots.index(slot))
            return view

        for buffer, slot in node.slots[trace].items():
            written = run and buffer in run.written and slot not in self._in_place.values()
            if written or converted(slot):
                before.append(Copy(root_view(buffer), entering(slot, buffer), site))
            else:
                places[buffer] = Place("input", self.input_slots.index(slot))
        for i, slot in enumerate(self.output_slots):
            output, place = node.outputs[slot], Place("input" if i < self.in_place else "output", i)
            content = output.contents.get(trace)
            if content is None or (i < self.in_place and content == self._in_place[slot]):
                continue
            view = (
                content
                if isinstance(content, View)
                else entering(content, dense_view(output.dtype, output.sizes).buffer)
            )
            dtype = self._node_dtypes.widened(view.dtype)
            elsewhere = places.get(view.buffer, place) != place
            if elsewhere or dtype != view.dtype or not self._is_all_of_buffer(view, trace):
                after.append(Copy(target := dense_view(dtype, view.sizes), view, site))
                view = target
            places[view.buffer] = place
        return TracedVariant(
            trace.region, trace.point, [*before, *(run.steps if run else ()), *after], places
        )
