"""`kernship.capture`: a whole wrapper as one op."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

from .._native import Access, SymbolKind
from ..errors import refusal
from ..frontends.plugins import as_function
from ..ir.events import Buffer, Compute, Copy, Step, Trace, View
from ..ir.writer import Place, Port
from ..lowering.transfers import same_elements
from ..runtime.op import Op
from ..support import log
from ..symbolic.domain import Domain
from ..symbolic.functions import ZERO, Sizes, free_symbols
from ..tracing.driver import Analysis, analyse
from ..tracing.memory import strides_in
from .assembler import Assembly, Variant
from .merging import common_result, merge_sizes


def capture(
    wrapper: Callable[..., Any],
    inputs: tuple[Any, ...],
    dynamic_shapes: Any = None,
    archs: Sequence[str] | None = None,
    name: str | None = None,
) -> Op:
    """Trace a function that allocates, views, fills, copies and launches kernels into one op.

    `inputs` are example arguments; CPU tensors will do. Floats among them may change between calls,
    and so may the sizes and integers that `dynamic_shapes` declares. `archs` defaults to this GPU.
    """
    wrapper = as_function(wrapper)
    with analyse(wrapper, inputs, dynamic_shapes, archs, host=None) as analysis:
        title = name or getattr(wrapper, "__name__", type(wrapper).__name__)
        op = assemble(analysis, title)
        for note in analysis.notes():
            log.note(f"{title}: {note}")
    return op


def assemble(analysis: Analysis, name: str) -> Op:
    return _Capture(analysis, name).op()


class _Capture:
    def __init__(self, analysis: Analysis, name: str) -> None:
        self._analysis, self._name = analysis, name
        self._signature, self._traces = analysis.job.signature, analysis.paths.traces
        self._domain: Domain = self._signature.domain
        self._steps = {trace: self._steps_of(trace) for trace in self._traces}
        self._places: dict[Trace, dict[Buffer, Place]] = {
            trace: {
                view.buffer: Place("input", i) for i, view in reversed([*enumerate(trace.inputs)])
            }
            for trace in self._traces
        }

    def _steps_of(self, trace: Trace) -> list[Step]:
        steps = [event for event in trace.events if not isinstance(event, Compute)]
        uses = [(view, step.site) for step in steps for view in step.views]
        for view, site in (*uses, *((view, self._analysis.job.site) for view in trace.outputs)):
            if view.buffer.source and not view.buffer.source.is_input:
                raise refusal(
                    "this uses a tensor that is not among the inputs, and an op holds no data; "
                    "pass it as an input, or export a model with kernship.compile",
                    site,
                )
        return steps

    def op(self) -> Op:
        analysis, signature = self._analysis, self._signature
        result = common_result(self._traces, self._domain, analysis.job.site)
        written = {
            buffer.source.index
            for steps in self._steps.values()
            for step in steps
            for buffer in analysis.kernels.written(step)
            if buffer.source
        }
        inputs = [
            Port(t.name, t.dtype, t.sizes, t.strides, storage=t.storage, same_as=t.same_as)
            for t in signature.tensors
        ]
        for index in written:
            inputs[index] = dataclasses.replace(inputs[index], access=Access.Write)
        outputs = [self._output(index) for index in range(len(self._traces[0].outputs))]
        assembly = Assembly(analysis, self._name, inputs, outputs, analysis.refusals())
        for trace in self._traces:
            assembly.add(
                Variant(trace.region, trace.point, self._steps[trace], self._places[trace])
            )
        metadata = json.dumps({"arguments": signature.trees, "result": result})
        return Op(assembly.finish(metadata=metadata).serialize())

    def _merged(self, exprs: Sequence[Sizes]) -> Sizes:
        merged = merge_sizes(dict(zip(self._traces, exprs, strict=True)), self._domain)
        if free_symbols(merged) & set(self._domain.of_kind(SymbolKind.Arch)):
            raise refusal(
                "the shape of a result depends on the GPU's architecture", self._analysis.job.site
            )
        return merged

    def _output(self, index: int) -> Port:
        views = [trace.outputs[index] for trace in self._traces]
        lead, name = views[0], f"out{index}"
        sizes = self._merged([view.sizes for view in views])
        if lead.buffer.source and all(view.buffer.source == lead.buffer.source for view in views):
            layout = self._merged([(view.offset, *view.strides) for view in views])
            source = lead.buffer.source.index
            return Port(name, lead.dtype, sizes, layout[1:], view_of=source, offset=layout[0])
        # A new output has no gaps, and lies in the order that the typical trace gave it.
        steps = [self._domain.value(stride, self._traces[0].point) or 0 for stride in lead.strides]
        order = sorted(range(len(sizes)), key=lambda dim: 0 if 0 in steps else -steps[dim])
        strides = strides_in(order, sizes)
        for trace, view in zip(self._traces, views, strict=True):
            buffer = Buffer(view.dtype, view.sizes, ())
            final = View(buffer, view.dtype, ZERO, view.sizes, strides)
            places = self._places[trace]
            fills_it = view.buffer not in places and self._domain.equal(
                view.buffer.bytes, buffer.bytes, trace.region
            )
            if not (fills_it and same_elements(view, final, self._domain, trace.region)):
                self._steps[trace].append(Copy(final, view, self._analysis.job.site))
                view = final
            places[view.buffer] = Place("output", index)
        return Port(name, lead.dtype, sizes, strides)
