"""Builds the ONNX model and its manifest from the traces."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import sympy
import torch

from .. import _native
from ..assembly.interface import ModelInterface, dense_port
from ..ir.events import Source
from ..runtime.tensors import real_pairs
from ..serving import precision, tf32
from ..serving.bundle import DOMAIN
from ..serving.manifest import Manifest
from ..serving.op_file import NativeModel
from ..tracing.options import DENSE, SizeRule, TraceOptions
from . import state
from .builder import OPSET, describe, stored
from .carriers import carriers
from .functional import ValueProgram
from .graph import Branch, GraphWriter
from .listed import table
from .merge import Merger
from .node_dtypes import NodeDtypes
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
    # For each initializer that is one of the model's tensors: its name, and that tensor as it lies
    # in the graph.
    weights: dict[ir.Value, tuple[str, torch.Tensor]]

    def shared_with(self, native: NativeModel) -> dict[ir.Value, str]:
        """The initializers that are stored just as a tensor of the native op, with its name."""
        found = {}
        for value, (name, ours) in self.weights.items():
            key = native.twins.get(name, name)
            theirs = native.tensors.get(key)
            if theirs is not None and (ours.shape, ours.stride()) == (
                theirs.shape,
                theirs.stride(),
            ):
                found[value] = key
        return found


class ModelBuilder:
    """Turns the analysed traces of one model into an `Exported`.

    Each tensor of the model's state becomes a graph input, and a graph output "<name>.new".
    """

    def __init__(self, interface: ModelInterface, for_tensorrt: bool = False) -> None:
        self._interface, self._analysis = interface, interface.analysis
        analysis, self._job = interface.analysis, interface.analysis.job
        self._name, self._names, self._state = interface.name, interface.names, interface.state
        self._signature, self._domain = self._job.signature, self._job.signature.domain
        self._traces = analysis.paths.traces
        self._terms = Terms()
        events = [event for trace in self._traces for event in trace.events]
        held = {Source(False, i): tensor for i, tensor in enumerate(self._job.constants.tensors)}
        weights = {source: real_pairs(t) for source, t in held.items() if source not in self._state}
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
        self._notes: list[str] = []
        self._scalars = carriers(self._signature)
        self._carriers = [value for scalar in self._scalars.values() for value in scalar.values]
        constants = {s for s in self._names if not s.is_input and s not in self._state}
        self._node_dtypes = NodeDtypes(for_tensorrt, constants)

    def _initial(self, source: Source) -> Term:
        """The term for the value that an input or constant has when a run starts."""
        tensor = self._interface.tensor(source)
        sizes = (
            self._signature.tensors[source.index].sizes
            if source.is_input
            else map(sympy.Integer, tensor.shape)
        )
        return self._terms.make("source", *stored(tensor.dtype, tuple(sizes)), detail=source)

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
        self._analysis.progress("merging the traces into one graph")
        branches = self._branches()
        values = {source: self._source_value(source) for source in self._names}
        self._analysis.progress("writing ONNX")
        writer = GraphWriter(
            self._analysis, values, self._weights, self._scalars, self._node_dtypes
        )
        *casts, check = writer.check_nodes(self._name)
        nodes, results = writer.write(branches, check.outputs[0])
        returned = self._interface.returned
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
        if any(trace.sets_tf32 for trace in self._traces):
            model.metadata_props[tf32.SETS_ITS_OWN] = "1"
        self._name_outputs(model)
        weights = {values[s]: (self._names[s], self._as_stored(s)) for s in self._weights}
        return Exported(model, self._manifest(model, writer.has_float64), weights)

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
            data = self._as_stored(source).cpu().contiguous().resolve_neg()
            value.const_value = ir.tensor(data, name=value.name)
        return value

    def _as_stored(self, source: Source) -> torch.Tensor:
        """A view of a weight, with its dimensions in the order that they have in the graph."""
        weight = self._weights[source].detach()
        return weight.permute(self._orders[source]) if source in self._orders else weight

    def _name_outputs(self, model: ir.Model) -> None:
        """Name and type the graph's outputs."""
        outputs, returned = self._interface.outputs, self._interface.returned
        finals = [
            dense_port(f"{self._names[s]}.new", self._initial(s).dtype, self._initial(s).sizes)
            for s in self._state
        ]
        ports = [*(port for i, port in enumerate(outputs) if i not in returned), *finals]
        for value, port in zip(model.graph.outputs, ports, strict=True):
            value.name = port.name
            describe(value, port.dtype, port.sizes, self._domain)
        passes.NameFixPass()(model)

    def _manifest(self, model: ir.Model, has_float64: bool) -> Manifest:
        manifest, everywhere = self._interface.manifest(), self._interface.tests_alignment
        return dataclasses.replace(
            manifest,
            scalars={
                self._domain.variables[symbol].name: {
                    "inputs": [value.name for value in scalar.values],
                    "origin": scalar.origin,
                }
                for symbol, scalar in self._scalars.items()
            },
            ranges=self._ranges(),
            aligned=[
                v.name
                for v in model.graph.inputs
                if v.name and (everywhere or any(n.domain != DOMAIN for n in state.readers(v)))
            ],
            has_float64=has_float64,
            batching_obstacle=batching_obstacle(
                self._signature, self._traces, self._analysis.refusals(), self._job.site
            ),
            notes=[*manifest.notes, *self._notes],
        )


def _clean_up(model: ir.Model) -> None:
    """Name all values, drop unused ones, and make constants initializers. No result changes."""
    keep_sums_apart(model.graph)
    passes.NameFixPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
