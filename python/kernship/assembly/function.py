"""Assembles a whole function as one op."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native
from .._native import Access, SymbolKind
from ..errors import refusal
from ..ir.events import Buffer, Copy, Source, Trace, View
from ..ir.ops import HeldTensor, Place, Port
from ..lowering.supported import OpOperators
from ..runtime.op import Op
from ..symbolic.domain import Domain
from ..symbolic.functions import ZERO, Sizes, free_symbols
from ..tracing.complex_views import as_pairs
from ..tracing.memory import strides_in
from ..tracing.options import AS_GIVEN, SizeRule, TraceOptions
from .analysis import Analysis
from .assembler import Assembly, TracedVariant
from .held import held_buffers, held_tensors, used_constants
from .merging import common_result, merge_sizes
from .sharing import SharedOutputs, fills_buffer, memory_order, stored_sharing


def op_options(sizes: SizeRule, archs: Any = None) -> TraceOptions:
    """The options for tracing a function that `assemble` will turn into one op."""
    return TraceOptions(OpOperators(), sizes, AS_GIVEN, archs)


def assemble(analysis: Analysis, name: str, *, holds: bool = False) -> Op:
    """The op of a traced function.

    With `holds`, the tensors of `held.used_constants` become its weights and state. Otherwise
    a function that uses such tensors is refused.
    """
    if not holds:
        _refuse_held(analysis)
    numbers = {index: number for number, index in enumerate(used_constants(analysis))}
    op = FunctionAssembler(analysis, name, numbers).op(held_tensors(analysis), {})
    return Op(op.serialize())


def _refuse_held(analysis: Analysis) -> None:
    for trace in analysis.paths.traces:
        uses = [(view, event.site) for event in trace.events for view in event.views]
        for view, site in (*uses, *((view, analysis.job.site) for view in trace.outputs)):
            if view.buffer.source and not view.buffer.source.is_input:
                raise refusal(
                    "this uses a tensor that is not among the inputs, and a captured op holds no "
                    "data; pass it as an input, or export the op and its weights "
                    "with kernship.compile",
                    site,
                )


class FunctionAssembler:
    """Works out the inputs, outputs and variants of one op from a function's traces.

    `held` has the number in the op of each held tensor, by its index in `job.constants`.
    """

    def __init__(self, analysis: Analysis, name: str, held: Mapping[int, int]) -> None:
        self._analysis, self._name, self._held = analysis, name, held
        self._signature, self._traces = analysis.job.signature, analysis.paths.traces
        self._domain: Domain = self._signature.domain
        self._events = {trace: [*trace.events] for trace in self._traces}
        self._places: dict[Trace, dict[Buffer, Place]] = {
            trace: {
                view.buffer: Place("input", i) for i, view in reversed([*enumerate(trace.inputs)])
            }
            for trace in self._traces
        }
        self._sources = {Source(True, i): i for i in range(len(self._signature.tensors))}
        for trace, places in self._places.items():
            for index, buffer in held_buffers(trace).items():
                places[buffer] = Place("held", self._held[index])

    def op(self, held: Sequence[HeldTensor], more: Mapping[str, Any]) -> _native.Op:
        """`more` has further entries for the metadata."""
        analysis, signature = self._analysis, self._signature
        result = common_result(self._traces, self._domain, analysis.job.site)
        inputs = self._inputs()
        indices = range(len(self._traces[0].outputs))
        if analysis.job.options.sizes.one_path:
            # Only Python calls a jitted op, so its outputs can be views just as the results were.
            (trace,) = self._traces
            own = [Source(False, index) for index in self._held]
            shared = SharedOutputs([trace], self._domain, self._sources, len(inputs), indices, own)
            self._places[trace] |= shared.places
            outputs, sharing = shared.ports, [{"objects": trace.result.objects}]
        else:
            outputs = [*map(self._output, indices)]
            sharing = self._sharing(inputs)
        assembly = Assembly(
            analysis,
            self._name,
            inputs,
            outputs,
            analysis.refusals(),
            takes_scalars=True,
            with_libraries=True,
            held=held,
        )
        for trace in self._traces:
            assembly.add(
                TracedVariant(trace.region, trace.point, self._events[trace], self._places[trace])
            )
        stored = {"arguments": signature.trees, "result": result, "sharing": sharing}
        metadata = json.dumps({**stored, **analysis.call_rules(), **more})
        return assembly.finish(metadata=metadata)

    def _inputs(self) -> list[Port]:
        inputs = [
            Port(t.name, t.dtype, t.sizes, t.strides, storage=t.storage, same_as=t.same_as)
            for t in self._signature.tensors
        ]
        for index in (source.index for source in self._analysis.written if source.is_input):
            inputs[index] = dataclasses.replace(inputs[index], access=Access.Write)
        return inputs

    def _sharing(self, inputs: Sequence[Port]) -> list[dict[str, Any]]:
        return stored_sharing(self._analysis, self._name, inputs, self._sources, views_inputs=True)

    def _order_of(self, output: View) -> Sequence[int]:
        """A new output has its dimensions in the same order as in the first, most typical trace."""
        return memory_order(output, self._domain, self._traces[0])

    def _merged(self, exprs: Sequence[Sizes]) -> Sizes:
        """Merge one tuple of sizes per trace into one tuple that is right for every trace."""
        merged = merge_sizes(dict(zip(self._traces, exprs, strict=True)), self._domain)
        if free_symbols(merged) & set(self._domain.of_kind(SymbolKind.Arch)):
            raise refusal(
                "the shape of a result depends on the GPU's architecture", self._analysis.job.site
            )
        return merged

    def _output(self, index: int) -> Port:
        """Describe output `index`, as a view of an input if it is one in every trace.

        Otherwise the output is a new tensor. A trace writes straight into it if the layouts match,
        and else gets a final copy appended to its events.
        """
        views = [trace.outputs[index] for trace in self._traces]
        lead, name = views[0], f"out{index}"
        sizes = self._merged([view.sizes for view in views])
        source = lead.buffer.source
        if source and source.is_input and all(view.buffer.source == source for view in views):
            layout = self._merged([(view.offset, *view.strides) for view in views])
            return Port(name, lead.dtype, sizes, layout[1:], view_of=source.index, offset=layout[0])
        order = tuple(self._order_of(lead))
        strides = strides_in(order, sizes)
        for trace, view in zip(self._traces, views, strict=True):
            buffer = Buffer(view.dtype, view.sizes, order)
            final = View(buffer, view.dtype, ZERO, view.sizes, strides)
            places = self._places[trace]
            if view.buffer in places or not fills_buffer(view, order, self._domain, trace):
                copy = Copy(as_pairs(final), as_pairs(view), self._analysis.job.site)
                self._events[trace].append(copy)
                view = final
            places[view.buffer] = Place("output", index)
        return Port(name, lead.dtype, sizes, strides)
