"""Builds the ONNX model and its manifest from the traces."""

import base64
import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import sympy
import torch

from .. import _native
from ..assembly.analysis import Analysis
from ..assembly.assembler import Assembly, TracedVariant
from ..assembly.merging import common_result, merge_sizes
from ..assembly.sharing import stored_sharing
from ..errors import refusal
from ..ir.events import LaunchEvent, Source
from ..ir.ops import Port
from ..runtime.tensors import overlapping, real_pairs
from ..serving import precision
from ..serving.bundle import DOMAIN, Manifest
from ..tracing.options import DENSE, SizeRule, TraceOptions
from . import state
from .builder import OPSET, describe, stored
from .carriers import carriers
from .functional import ValueProgram
from .graph import Branch, GraphWriter
from .listed import table
from .merge import Merger
from .node_dtypes import NodeDtypes
from .nodes import dense_port
from .operators import OnnxOperators
from .placement import Placement, grouped
from .rows.proof import batching_obstacle
from .terms import Term, Terms
from .translate import keep_sums_apart


def onnx_options(sizes: SizeRule, archs: Any = None) -> TraceOptions:
    """How to trace a model for a `ModelBuilder`."""
    return TraceOptions(OnnxOperators(), sizes, DENSE, archs)


@dataclass
class Exported:
    """An exported model in memory, before it is saved to a folder."""

    model: ir.Model
    manifest: Manifest
    buffers: dict[str, torch.Tensor]  # the model's own tensors that it updates, by input name


class ModelBuilder:
    """Turns the analysed traces of one model into an `Exported`.

    The model's "state" is every argument or tensor of its own that it writes. Each becomes a graph
    input, and a graph output "<name>.new" that holds the value after the run.
    """

    def __init__(self, analysis: Analysis, name: str, for_tensorrt: bool = False) -> None:
        self._analysis, self._name, self._job = analysis, name, analysis.job
        self._signature, self._domain = self._job.signature, self._job.signature.domain
        self._traces = analysis.paths.traces
        self._terms = Terms()
        events = [event for trace in self._traces for event in trace.events]
        written = {buffer.source for event in events for buffer in analysis.kernels.written(event)}
        held = {Source(False, i): tensor for i, tensor in enumerate(self._job.constants.tensors)}
        weights = {source: real_pairs(t) for source, t in held.items() if source not in written}
        self._weights = weights
        # ONNX may not transpose these weights, so the graph holds them as they lie in memory.
        self._orders = {
            view.buffer.source: view.buffer.order
            for event in events
            for view in event.views
            if view.buffer.source in weights and view.buffer.dtype not in table.MOVABLE
        }
        placements = [Placement(trace, analysis, weights, for_tensorrt) for trace in self._traces]
        self._groups = [
            [ValueProgram(p, self._terms, analysis.kernels, self._orders) for p in group]
            for group in grouped(placements)
        ]
        changed = {source for group in self._groups for p in group for source in p.state}
        self._state = sorted(changed, key=lambda source: (not source.is_input, source.index))
        self._notes: list[str] = []
        self._scalars = carriers(self._signature)
        self._carriers = [value for scalar in self._scalars.values() for value in scalar.values]
        self._names = self._name_sources()
        constants = {s for s in self._names if not s.is_input and s not in self._state}
        self._node_dtypes = NodeDtypes(for_tensorrt, constants)

    def _tensor(self, source: Source) -> torch.Tensor:
        return (self._signature.examples if source.is_input else self._job.constants.tensors)[
            source.index
        ]

    def _initial(self, source: Source) -> Term:
        """The term for the value that an input or constant has when a run starts."""
        tensor = self._tensor(source)
        sizes = (
            self._signature.tensors[source.index].sizes
            if source.is_input
            else map(sympy.Integer, tensor.shape)
        )
        return self._terms.make("source", *stored(tensor.dtype, tuple(sizes)), detail=source)

    def _name_sources(self) -> dict[Source, str]:
        """A unique ONNX name for each input and constant, from its argument or module attribute."""
        model = getattr(self._job.function, "__self__", self._job.function)
        known: dict[int, str] = {}
        for prefix, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
            own = (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
                *vars(module).items(),
            )
            known = {id(value): f"{prefix}.{key}".lstrip(".") for key, value in own} | known
        wanted = {Source(True, i): spec.name for i, spec in enumerate(self._signature.tensors)}
        for i, tensor in enumerate(self._job.constants.tensors):
            wanted[Source(False, i)] = known.get(id(tensor), f"constant{i}")
        names, taken = {}, {"output", *(value.name for value in self._carriers)}
        taken |= {f"output{i}" for i in range(len(self._traces[0].outputs))}
        for source, name in wanted.items():
            while name in taken:
                name += "_"
            names[source] = name
            taken |= {name, f"{name}.new"}
        return names

    def _check_state(self) -> None:
        """Refuse a written tensor that Python also reads, or that shares memory with another."""
        site = self._job.site
        for source in self._state:
            name = self._names[source]
            if not source.is_input and source.index in self._job.constants.inspected:
                raise refusal(
                    f"{name} is both written and read into Python, which would freeze it", site
                )
        for pair in overlapping({source: self._tensor(source) for source in self._names}):
            written, other = pair if pair[0] in self._state else reversed(pair)
            if written in self._state:
                raise refusal(
                    f"{self._names[written]} is written and shares memory with "
                    f"{self._names[other]}; pass their common base once, and take the views inside",
                    site,
                )

    def _merge(self, programs: Sequence[ValueProgram]) -> Branch:
        columns = [
            [*p.outputs, *(p.state.get(s) or self._initial(s) for s in self._state)]
            for p in programs
        ]
        traces = [program.trace for program in programs]
        merger = Merger(programs, self._terms, self._domain, self._job.site)
        rows = zip(*columns, strict=True)
        results = [merger.merge(dict(zip(traces, row, strict=True))) for row in rows]
        return Branch(programs, results, merger.asserting())

    def _branches(self) -> list[Branch]:
        branches = [*map(self._merge, self._groups)]
        if others := [program.trace.region for group in self._groups[1:] for program in group]:
            where = self._domain.text(self._domain.simplified(others))
            self._notes.append(
                f"the matrix products or convolutions differ where {where}, "
                "so the graph has an If node, which rules out CUDA graphs"
            )
        return branches

    def build(self) -> Exported:
        if not self._signature.tensors:
            raise refusal("a model needs at least one tensor among its inputs", self._job.site)
        result = common_result(self._traces, self._domain, self._job.site)
        self._check_state()
        self._analysis.progress("merging the traces into one graph")
        branches = self._branches()
        values = {source: self._source_value(source) for source in self._names}
        self._analysis.progress("writing ONNX")
        writer = GraphWriter(
            self._analysis, values, self._weights, self._scalars, self._node_dtypes
        )
        *casts, check = writer.check_nodes(self._name)
        nodes, results = writer.write(branches, check.outputs[0])
        returned = self._returned_state()
        outputs = [value for i, value in enumerate(results) if i not in returned]
        graph = ir.Graph(
            [*(v for v in values.values() if v.const_value is None), *self._carriers],
            # The check node would count as unused if no other node waits for it, so its result is a
            # graph output until the graph has been cleaned up.
            [*outputs, check.outputs[0]],
            nodes=[*casts, check, *nodes],
            initializers=[value for value in values.values() if value.const_value is not None],
            opset_imports={"": OPSET, DOMAIN: 1},
            name=self._name,
        )
        model = ir.Model(
            graph, ir_version=10, producer_name="kernship", producer_version=_native.version
        )
        _clean_up(model)
        if widened := precision.widen(model, precision.cuda_has):
            self._notes.append(
                f"ONNX Runtime lacks {', '.join(widened)} in bfloat16, "
                "so they run in float32 between casts"
            )
        graph.outputs.pop()
        first = len(outputs) - len(self._state)
        pairs = [(values[source], first + i) for i, source in enumerate(self._state)]
        copied = state.protect(
            graph, pairs, lambda i, new: writer.copy(new, self._initial(self._state[i]))
        )
        self._node_dtypes.widen_ordering_inputs(graph)
        self._notes += [
            f"each run copies the whole of {self._names[source]}, "
            "because no kernel updates it last and in place"
            for source, copy in zip(self._state, copied, strict=True)
            if copy
        ]
        exported = self._finish(model, result, returned, values)
        exported.manifest.has_float64 = writer.has_float64
        return exported

    def _fixed_layouts(self) -> dict[str, list[int]]:
        """The inputs for which another layout would change the result, with the example's order.

        For instance, `x.contiguous().add_(1)` writes the caller's tensor only if it is contiguous.
        """
        fixed = {}
        for trace in self._traces:
            written = map(self._analysis.kernels.written, trace.events)
            writes = collections.Counter(buffer for buffers in written for buffer in buffers)
            for given, made in trace.layout_uses:
                # Making a copy is its first write.
                if made is None or writes[given] or writes[made] > 1:
                    assert given.source
                    fixed[self._names[given.source]] = [*given.order]
        return fixed

    def _ranges(self) -> dict[str, list[list[int]]]:
        """The smallest, the example's and the largest shape of each dynamic graph input."""
        variables = self._domain.variables
        points = (
            {symbol: variable.low for symbol, variable in variables.items()},
            self._signature.example,
            {symbol: variable.high for symbol, variable in variables.items()},
        )
        ranges = {
            self._names[Source(True, i)]: [
                [
                    max(int(self._domain.value(size, point) or 0), 0)
                    for size in stored(spec.dtype, spec.sizes)[1]
                ]
                for point in points
            ]
            for i, spec in enumerate(self._signature.tensors)
            if not all(size.is_Integer for size in spec.sizes)
        }
        for scalar in self._scalars.values():
            for value, extents in zip(scalar.values, scalar.extents, strict=True):
                ranges[value.name] = [[0, extent] for extent in extents]
        return ranges

    def _source_value(self, source: Source) -> Any:
        """The ONNX value of a source: an initializer for an unwritten constant, else an input."""
        term, value = self._initial(source), ir.Value(name=self._names[source])
        order = self._orders.get(source, range(len(term.sizes)))
        describe(value, term.dtype, [term.sizes[dim] for dim in order], self._domain)
        if not source.is_input and source not in self._state:
            data = real_pairs(self._tensor(source)).detach().cpu().permute(tuple(order))
            data = data.contiguous().resolve_neg()
            value.const_value = ir.tensor(data, name=value.name)
        return value

    def _returned_state(self) -> dict[int, Source]:
        """The outputs, by position, that are an input tensor which the model wrote and returned."""
        returned = {}
        for index in range(len(self._traces[0].outputs)):
            source = self._traces[0].outputs[index].buffer.source
            if (
                source
                and source.is_input
                and source in self._state
                and all(
                    trace.outputs[index] == trace.inputs[source.index] for trace in self._traces
                )
            ):
                returned[index] = source
        return returned

    def _sharing(self, arguments: Sequence[Port]) -> list[dict[str, Any]]:
        """How the results share memory with each other, the arguments and the model's state."""
        ports = {Source(True, i): port for i, port in enumerate(arguments)}
        orders = [spec.order for spec in self._signature.tensors]
        for buffer in (view.buffer for trace in self._traces for view in trace.outputs):
            if (source := buffer.source) and source in self._state and source not in ports:
                tensor = self._tensor(source)
                sizes = tuple(map(sympy.Integer, tensor.shape))
                ports[source] = dense_port(self._names[source], tensor.dtype, sizes)
                orders.append(buffer.order[: len(sizes)])
        sources = {source: index for index, source in enumerate(ports)}
        uses = (given.source for trace in self._traces for given, _ in trace.layout_uses)
        layouts = {"orders": orders, "copied": sorted({use.index for use in uses if use})}
        cases = stored_sharing(
            self._analysis, self._name, [*ports.values()], sources, views_inputs=False
        )
        return [case | layouts if "layouts" in case else case for case in cases]

    def _finish(
        self,
        model: ir.Model,
        result: dict[str, Any],
        returned: dict[int, Source],
        values: dict[Source, Any],
    ) -> Exported:
        """Name and type the graph's outputs, and build the manifest."""
        lead = self._traces[0].outputs
        outputs = []
        for index, view in enumerate(lead):
            sizes = merge_sizes({t: t.outputs[index].sizes for t in self._traces}, self._domain)
            name = "output" if len(lead) == 1 else f"output{index}"
            outputs.append(
                dense_port(
                    f"{self._names[returned[index]]}.new" if index in returned else name,
                    view.dtype,
                    sizes,
                )
            )
        finals = [
            dense_port(f"{self._names[s]}.new", self._initial(s).dtype, self._initial(s).sizes)
            for s in self._state
        ]
        ports = [*(port for i, port in enumerate(outputs) if i not in returned), *finals]
        for value, port in zip(model.graph.outputs, ports, strict=True):
            value.name = port.name
            describe(value, port.dtype, port.sizes, self._domain)
        passes.NameFixPass()(model)
        inputs = [
            dense_port(self._names[Source(True, i)], t.dtype, t.sizes)
            for i, t in enumerate(self._signature.tensors)
        ]
        signature = Assembly(
            self._analysis,
            self._name,
            inputs,
            outputs,
            self._analysis.refusals(),
            takes_scalars=True,
        )
        signature.add(TracedVariant((), self._signature.example, [], {}))
        aligned = [
            v.name for v in model.graph.inputs if any(n.domain != DOMAIN for n in state.readers(v))
        ]
        launches = (e for trace in self._traces for e in trace.events if isinstance(e, LaunchEvent))
        if any(view.buffer.alignment > 1 for launch in launches for view in launch.views):
            aligned = [value.name for value in model.graph.inputs]
        metadata = json.dumps({"sharing": self._sharing(inputs)} | self._analysis.call_rules())
        manifest = Manifest(
            name=self._name,
            archs=[f"sm_{arch}" for arch in self._signature.archs],
            arguments=self._signature.trees,
            result=result,
            inputs=[port.name for port in inputs],
            scalars={
                self._domain.variables[symbol].name: {
                    "inputs": [value.name for value in scalar.values],
                    "origin": scalar.origin,
                }
                for symbol, scalar in self._scalars.items()
            },
            ranges=self._ranges(),
            outputs=[port.name for port in outputs],
            state={
                self._names[source]: port.name
                for source, port in zip(self._state, finals, strict=True)
            },
            aligned=[name for name in aligned if name],
            layouts=self._fixed_layouts(),
            batching_obstacle=batching_obstacle(
                self._signature, self._traces, self._analysis.refusals(), self._job.site
            ),
            notes=[*self._analysis.notes(), *self._notes],
            signature=base64.b64encode(signature.finish(metadata=metadata).serialize()).decode(),
        )
        return Exported(
            model,
            manifest,
            {self._names[s]: self._tensor(s) for s in self._state if not s.is_input},
        )


def _clean_up(model: ir.Model) -> None:
    """Name all values, drop unused ones, and make constants initializers. No result changes."""
    keep_sums_apart(model.graph)
    passes.NameFixPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
