"""Works out which results share memory, with each other or with the arguments.

A result is described by a port that is a view of an input or of another output. If no result
covers the whole of a shared buffer, the buffer is one more output, after the results.
"""

import base64
import collections
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from .._native import SymbolKind
from ..errors import refusal
from ..ir import writer
from ..ir.events import Buffer, Source, Trace, View
from ..ir.ops import OpSpec, Place, Port, Variant
from ..lowering.transfers import same_elements
from ..symbolic.domain import Domain
from ..symbolic.functions import ONE, TRUE, ZERO, Expr, Sizes, free_symbols, product
from ..tracing.memory import strides_in
from .analysis import Analysis
from .merging import merge_sizes


def memory_order(view: View, domain: Domain, trace: Trace) -> tuple[int, ...]:
    """The view's dimensions from outermost to innermost. An expanded view counts as contiguous."""
    steps = [domain.value(stride, trace.point) or 0 for stride in view.strides]
    return tuple(sorted(range(len(steps)), key=lambda dim: 0 if 0 in steps else -steps[dim]))


def fills_buffer(view: View, order: Sequence[int], domain: Domain, trace: Trace) -> bool:
    """Whether the view is dense in this order of dimensions, and covers the whole of its buffer."""
    dense = View(view.buffer, view.dtype, ZERO, view.sizes, strides_in(order, view.sizes))
    size = product(view.sizes) * view.dtype.itemsize
    return domain.equal(view.buffer.bytes, size, trace.region) and same_elements(
        view, dense, domain, trace.region
    )


class SharedOutputs:
    """The ports for the results of traces that all share memory in the same way.

    `sources` has the input for each tensor that results may be views of, and there are `inputs`
    inputs. `wanted` are the results to describe. Any other gets a port that has no elements.
    `held` are the op's held tensors, if results may be views of those too.
    """

    def __init__(
        self,
        traces: Sequence[Trace],
        domain: Domain,
        sources: Mapping[Source, int],
        inputs: int,
        wanted: Sequence[int],
        held: Sequence[Source] = (),
    ) -> None:
        self._traces, self._domain = traces, domain
        views = traces[0].outputs
        self.ports = [Port(f"out{i}", view.dtype, (ZERO,), (ONE,)) for i, view in enumerate(views)]
        self.places: dict[Buffer, Place] = {}  # for the buffers of the first trace
        viewers: dict[Buffer, list[int]] = collections.defaultdict(list)
        for index in wanted:
            viewers[views[index].buffer].append(index)
        # Held tensors come last, since their numbers follow those of all outputs.
        for buffer, indices in sorted(viewers.items(), key=lambda item: item[0].source in held):
            if buffer.source and buffer.source in sources:
                base = sources[buffer.source]
            elif buffer.source and buffer.source in held:
                base = inputs + len(self.ports) + held.index(buffer.source)
            else:
                owner = next(filter(self._fills, indices), len(self.ports))
                if owner == len(self.ports):
                    self.ports.append(self._whole_buffer(indices[0]))
                base, self.places[buffer] = inputs + owner, Place("output", owner)
            for index in indices:
                self.ports[index] = self._port(index, -1 if inputs + index == base else base)

    def _merged(self, exprs: Sequence[Sizes]) -> Sizes:
        return merge_sizes(dict(zip(self._traces, exprs, strict=True)), self._domain)

    def _fills(self, index: int) -> bool:
        views = ((trace.outputs[index], trace) for trace in self._traces)
        domain = self._domain
        return all(fills_buffer(v, memory_order(v, domain, t), domain, t) for v, t in views)

    def _whole_buffer(self, index: int) -> Port:
        buffers = [trace.outputs[index].buffer for trace in self._traces]
        sizes = self._merged([(product(buffer.sizes),) for buffer in buffers])
        return Port(f"base{len(self.ports)}", buffers[0].dtype, sizes, (ONE,))

    def _port(self, index: int, base: int) -> Port:
        views = [trace.outputs[index] for trace in self._traces]
        sizes = self._merged([view.sizes for view in views])
        strides = self._merged([view.strides for view in views])
        (offset,) = self._merged([(view.offset,) for view in views]) if base >= 0 else (ZERO,)
        return Port(f"out{index}", views[0].dtype, sizes, strides, view_of=base, offset=offset)


def stored_sharing(
    analysis: Analysis,
    name: str,
    inputs: Sequence[Port],
    sources: Mapping[Source, int],
    views_inputs: bool,
) -> list[dict[str, Any]]:
    """What `runtime.sharing` needs to give separate outputs the sharing that they had in eager.

    There is a case for each way of sharing that some path has. `views_inputs` says that an output
    is a view already if it is one of the same input on every path.
    """
    groups: dict[object, list[Trace]] = collections.defaultdict(list)
    for trace in analysis.paths.traces:
        groups[_way_of_sharing(trace, sources)].append(trace)
    signature, cases = analysis.job.signature, []
    for traces in groups.values():
        lead, count = traces[0], len(signature.tensors)
        # In a trace the outputs are numbered after the arguments, and here after all the inputs.
        objects = [n if n < count else n - count + len(inputs) for n in lead.result.objects]
        case: dict[str, Any] = {"objects": objects}
        wanted = _sharers(lead, sources)
        own = [i for i in wanted if lead.outputs[i].buffer.source not in sources]
        if len(groups) > 1 or (own if views_inputs else wanted):
            ports = SharedOutputs(traces, signature.domain, sources, len(inputs), wanted).ports
            guard = _guard(analysis, traces) if len(groups) > 1 else TRUE
            case["layouts"] = _layout_op(analysis, name, inputs, ports, guard)
        cases.append(case)
    return cases


def _sharers(trace: Trace, sources: Mapping[Source, int]) -> list[int]:
    """The results that share memory with an input, with another tensor, or within themselves."""
    objects = collections.defaultdict(set)
    for view, number in zip(trace.outputs, trace.result.objects, strict=True):
        objects[view.buffer].add(number)

    def is_expanded(view: View) -> bool:
        return any(s == 0 and n != 1 for n, s in zip(view.sizes, view.strides, strict=True))

    return [
        index
        for index, view in enumerate(trace.outputs)
        if view.buffer.source in sources or len(objects[view.buffer]) > 1 or is_expanded(view)
    ]


def _way_of_sharing(trace: Trace, sources: Mapping[Source, int]) -> object:
    """A value that is equal for two traces if the same results share with the same tensors."""
    firsts: dict[Buffer, int] = {}
    shared = []
    for index in _sharers(trace, sources):
        buffer = trace.outputs[index].buffer
        owner = buffer.source if buffer.source in sources else firsts.setdefault(buffer, index)
        shared.append((index, owner, buffer.dtype))
    return trace.result.objects, *shared


def _guard(analysis: Analysis, traces: Sequence[Trace]) -> Expr:
    """The condition for a call to take one of these paths, whichever GPU it runs on."""
    signature = analysis.job.signature
    guard = signature.domain.simplified([trace.region for trace in traces])
    on_each = {guard.subs(signature.arch, arch) for arch in signature.archs}
    on_all = sympy.And(*on_each)
    return on_all if len(on_each) == 1 or signature.domain.proves(on_all, [guard]) else guard


def _layout_op(
    analysis: Analysis, name: str, inputs: Sequence[Port], outputs: Sequence[Port], guard: Expr
) -> str:
    """An op without steps, in base64, from which a call learns the layouts of these outputs."""
    signature = analysis.job.signature
    domain = signature.domain
    used = free_symbols([guard, *(n for p in outputs for n in (*p.sizes, *p.strides, p.offset))])
    if used & {*domain.of_kind(SymbolKind.Arch), *domain.of_kind(SymbolKind.Multiprocessors)}:
        raise refusal(
            "the way in which the results share memory depends on the GPU; return clones of them",
            analysis.job.site,
        )
    variants = [Variant(guard)]
    spec = OpSpec(
        name, signature.archs, domain.variables, signature.scalars, inputs, outputs, variants
    )
    return base64.b64encode(writer.write(spec).serialize()).decode()
