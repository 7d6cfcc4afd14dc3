"""Writes merged terms as an ONNX graph."""

import base64
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import sympy
import torch

from .. import _native
from .._native import Access
from ..assembly.analysis import Analysis
from ..assembly.assembler import Assembly, TracedVariant
from ..errors import Error, located
from ..ir.events import Copy, Source
from ..ir.ops import Place, Port
from ..serving.bundle import DOMAIN, MAX_IN_PLACE
from ..symbolic.domain import Region
from .builder import cast, describe, onnx_dtype, op, record, recording, stored
from .carriers import Carrier
from .functional import ValueProgram
from .locating import dense_view
from .node_dtypes import NodeDtypes, bits
from .nodes import NodeOp, OpNode, dense_port
from .sizes import SizeGraph
from .terms import Term
from .translate import Translator


@dataclass
class Branch:
    """Traces with the same products, which share one graph. If nodes choose among branches."""

    programs: Sequence[ValueProgram]
    results: Sequence[Term]  # the outputs, then the final state
    asserting: Sequence[Term]  # an output of each node that must run because it has an assertion


def _node_of(term: Term) -> tuple[OpNode, int]:
    """The node that makes a merged "result" term, and the slot of that output."""
    node: tuple[OpNode, int] = term.detail[1]
    return node


def _in_order(roots: Sequence[Term]) -> Iterator[Term]:
    """All terms that `roots` depend on, children first. A node's inputs come before its results."""
    done: set[Term] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        term, ready = pending.pop()
        if term in done:
            continue
        if ready:
            done.add(term)
            yield term
            continue
        needs = _node_of(term)[0].inputs if term.kind == "result" else term.children
        pending += [(term, True), *((child, False) for child in reversed(needs))]


class GraphWriter:
    """Writes the ONNX nodes for a model's branches.

    `sources` holds the ONNX values of the graph's inputs and initializers.
    """

    def __init__(
        self,
        analysis: Analysis,
        sources: Mapping[Source, Any],
        weights: Mapping[Source, torch.Tensor],
        scalars: Mapping[sympy.Symbol, Carrier],
        node_dtypes: NodeDtypes,
    ) -> None:
        self._analysis, self._sources, self._weights = analysis, sources, weights
        self._scalars, self._node_dtypes = scalars, node_dtypes
        signature = analysis.job.signature
        self._domain = signature.domain
        self._casts: list[ir.Node] = []
        self._inputs: dict[Port, Any] = {}
        self._origins: dict[sympy.Symbol, tuple[Any, int]] = {}
        for i, spec in enumerate(signature.tensors):
            value, dtype = sources[Source(True, i)], node_dtypes.widened(spec.dtype)
            sized = {size: (value, dim) for dim, size in enumerate(spec.sizes) if size.is_Symbol}
            self._origins = sized | self._origins
            if dtype != spec.dtype:
                with recording() as nodes:
                    value = cast(value, dtype)
                self._casts += nodes
            port = dense_port(spec.name, *stored(dtype, spec.sizes))
            self._inputs[dataclasses.replace(port, access=Access.ShapeOnly)] = value
        self.has_float64 = False
        """Whether an ONNX operator gives one of the model's tensors in float64."""
        self._count = 0

    def check_nodes(self, name: str) -> list[ir.Node]:
        """The check node, which refuses inputs outside the declared ranges, after its input casts.

        Every other kernship node waits for the check node.
        """
        assembly = Assembly(
            self._analysis, name, [*self._inputs], [], self._analysis.refusals(), takes_scalars=True
        )
        assembly.add(TracedVariant((), self._analysis.job.signature.example, [], {}))
        return [*self._casts, self.node(assembly, [], name="check")]

    def node(
        self, assembly: Assembly, inputs: Sequence[Any], in_place: int = 0, name: str = ""
    ) -> ir.Node:
        """Finish an op, and wrap it in an ONNX node of kernship's domain.

        The first `in_place` inputs are updated in place. After `inputs`, the node also takes any
        graph inputs that the op needs only for their shapes, to learn sizes and scalars.
        """
        built: _native.Op = assembly.finish(carriers=[*self._inputs])
        carriers = [self._inputs[port] for port in assembly.inputs[len(inputs) :]]
        self._count += 1
        name = f"{name or assembly.name}_{self._count}"
        outputs = [
            describe(ir.Value(name=f"{name}.{port.name}"), port.dtype, port.sizes, self._domain)
            for port in assembly.outputs
        ]
        workspace = ir.val(f"{name}.workspace", ir.DataType.INT32, [None])
        scalars = [value for carrier in self._scalars.values() for value in carrier.values]
        node = ir.Node(
            DOMAIN,
            f"Op{min(in_place, MAX_IN_PLACE) or ''}",
            [*inputs, *carriers, *(scalars if assembly.takes_scalars else ())],
            [
                ir.AttrString("op", base64.b64encode(built.serialize()).decode()),
                ir.AttrString("plugin_namespace", DOMAIN),
                ir.AttrInt64("aliased", 0),
            ],
            outputs=[*outputs, workspace],
            name=name,
        )
        node.meta["in_place"], node.meta["reads"] = in_place, len(inputs)
        return node

    def copy(self, value: Any, like: Term) -> ir.Node:
        """A kernship node that copies a value, which has the dtype and sizes of `like`."""
        job = self._analysis.job
        inputs, outputs = [[dense_port(name, like.dtype, like.sizes)] for name in ("in0", "out0")]
        assembly = Assembly(self._analysis, "commit", inputs, outputs)
        target, origin = (dense_view(like.dtype, like.sizes) for _ in range(2))
        places = {origin.buffer: Place("input", 0), target.buffer: Place("output", 0)}
        steps = [Copy(target, origin, job.site)]
        assembly.add(TracedVariant((), job.signature.example, steps, places))
        return self.node(assembly, [value])

    def write(
        self, branches: Sequence[Branch], checked: Any, given: Region = ()
    ) -> tuple[list[ir.Node], list[Any]]:
        """Return the branches' ONNX nodes, and a distinct ONNX value for each result.

        `checked` is the check node's output. `given` holds the conditions that the enclosing If
        nodes have established.
        """
        sizes = SizeGraph(self._domain, self._origins, self._scalars)
        with recording() as nodes:
            if len(branches) == 1 or not branches[0].results:
                values = self._write_terms(branches[0], checked, sizes)
            else:
                values = self._write_choice(branches, checked, given, sizes)
            results: list[Any] = []
            # State comes last, and must not be the one that is duplicated, or it would be copied.
            for value, term in reversed([*zip(values, branches[0].results, strict=True)]):
                if value.producer() is None or value in results:
                    value = self._duplicate(value, term, checked)
                results.append(value)
        return nodes, results[::-1]

    @contextlib.contextmanager
    def _locating(self) -> Iterator[None]:
        """Name the model in an error about a size that ONNX cannot compute."""
        try:
            yield
        except Error as error:
            raise located(error, self._analysis.job.site) from None

    def _duplicate(self, value: Any, term: Term, checked: Any) -> Any:
        if term.dtype.is_floating_point and term.dtype.itemsize == 1:  # Identity takes no fp8
            wait_for(node := record(self.copy(value, term)), [checked])
            return node.outputs[0]
        result = op.Identity(value)
        result.dtype, result.shape = value.dtype, value.shape
        return result

    def _write_choice(
        self, branches: Sequence[Branch], checked: Any, given: Region, sizes: SizeGraph
    ) -> list[Any]:
        """Write an If node that chooses between two halves, which keeps the nesting shallow."""
        half = len(branches) // 2
        regions = [p.trace.region for branch in branches[:half] for p in branch.programs]
        taken = self._domain.simplified(regions, given)
        sides = {
            "then_branch": (branches[:half], (*given, taken)),
            "else_branch": (branches[half:], (*given, sympy.Not(taken))),
        }
        graphs = {}
        for name, (side, known) in sides.items():
            nodes, results = self.write(side, checked, known)
            graphs[name] = ir.Graph([], results, nodes=nodes, name=name)
        with self._locating():
            condition = sizes.condition(taken)
        outputs: list[Any] = op.If(condition, outputs=len(results), **graphs)
        for output, term in zip(outputs, branches[0].results, strict=True):
            output.dtype, output.shape = onnx_dtype(term.dtype), ir.Shape([None] * len(term.sizes))
        return outputs

    def _write_terms(self, branch: Branch, checked: Any, sizes: SizeGraph) -> list[Any]:
        region = (self._domain.union(program.trace.region for program in branch.programs),)
        translate = Translator(self._domain, region, sizes, self._weights)
        terms = [*_in_order([*branch.results, *branch.asserting])]
        exposed = {*branch.results, *(child for term in terms for child in term.children)}
        self._node_dtypes.note_private(t for t in terms if t.kind == "result" and t not in exposed)
        used: dict[OpNode, set[int]] = {}
        for node, slot in (_node_of(term) for term in terms if term.kind == "result"):
            used.setdefault(node, set()).add(slot)
        ops = {
            node: NodeOp(node, slots, self._analysis, self._node_dtypes)
            for node, slots in used.items()
        }
        values: dict[Term, Any] = {}
        written: dict[OpNode, ir.Node] = {}
        passed: dict[Term, Any] = {}  # values in the dtypes that `NodeDtypes` chose for them

        def entering(term: Term) -> Any:
            dtype, _ = self._node_dtypes.entering(term)
            if term not in passed and dtype != term.dtype:
                convert = bits if self._node_dtypes.as_bits(term) else cast
                passed[term] = convert(values[term], dtype)
            return passed.get(term, values[term])

        for term in terms:
            if term.kind == "source":
                assert isinstance(term.detail, Source)
                values[term] = self._sources[term.detail]
            elif term.kind == "result":
                node, slot = _node_of(term)
                if node not in written:
                    inputs = [entering(node.inputs[i]) for i in ops[node].input_slots]
                    written[node] = self.node(ops[node].assembly, inputs, ops[node].in_place)
                    wait_for(written[node], [checked])
                    record(written[node])
                values[term] = written[node].outputs[ops[node].output_slots.index(slot)]
                passed[term] = values[term]
                if self._node_dtypes.widened(term.dtype) != term.dtype and term in exposed:
                    values[term] = cast(values[term], term.dtype)
            else:
                self.has_float64 |= term.dtype == torch.float64
                with self._locating():
                    values[term] = translate(term, [values[child] for child in term.children])
        results = [values[term] for term in branch.results]
        needed = {_node_of(term)[0] for term in _in_order(branch.results) if term.kind == "result"}
        unneeded = [term for term in branch.asserting if _node_of(term)[0] not in needed]
        if unneeded and results:
            # A host may drop a node on which no result depends.
            last = record(self.copy(results[-1], branch.results[-1]))
            wait_for(last, [values[term] for term in unneeded])
            results[-1] = last.outputs[0]
        return results


def wait_for(node: ir.Node, values: Sequence[Any]) -> None:
    """Make `node` run after the producers of `values`, by adding inputs that its op ignores."""
    present, first = set(node.inputs), len(node.inputs)
    added = [value for value in dict.fromkeys(values) if value not in present]
    node.resize_inputs(first + len(added))
    for index, value in enumerate(added, first):
        node.replace_input_with(index, value)
