"""Writes merged terms as an ONNX graph."""

import base64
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
from ..errors import Error, located, refusal, root_cause, summary
from ..ir.events import Source
from ..ir.ops import Port
from ..serving.bundle import DOMAIN, MAX_IN_PLACE
from ..symbolic.domain import Region
from . import torchlib
from .carriers import Carrier
from .functional import ValueProgram
from .node_dtypes import NodeDtypes, bits, cast
from .nodes import NodeOp, OpNode, dense_port
from .sizes import SizeGraph
from .terms import Term
from .torchlib import opset as op
from .translate import Translator, describe


@dataclass
class Branch:
    """Traces that share one graph. A model with several branches chooses among them by If nodes."""

    programs: Sequence[ValueProgram]
    results: Sequence[Term]  # the outputs, then the final state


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
        scalars: Mapping[sympy.Symbol, Carrier],
        node_dtypes: NodeDtypes,
    ) -> None:
        self._analysis, self._sources = analysis, sources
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
                self._casts.append(cast(value, dtype))
                value = self._casts[-1].outputs[0]
            port = dense_port(spec.name, dtype, spec.sizes)
            self._inputs[dataclasses.replace(port, access=Access.ShapeOnly)] = value
        self.has_float64 = False
        """Whether an ordinary operator gives one of the model's tensors in float64."""
        self.functions: dict[Any, ir.Function] = {}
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
            describe(
                torchlib.new_value(f"{name}.{port.name}"), port.dtype, port.sizes, self._domain
            )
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

    def write(
        self, branches: Sequence[Branch], checked: Any, given: Region = ()
    ) -> tuple[list[ir.Node], list[Any]]:
        """Return the branches' ONNX nodes, and a distinct ONNX value for each result.

        `checked` is the check node's output. `given` holds the conditions that the enclosing If
        nodes have established.
        """
        recorder = torchlib.NodeRecorder()
        sizes = SizeGraph(self._domain, self._origins, self._scalars)
        with recorder.active():
            if len(branches) == 1:
                values = self._write_terms(
                    branches[0], checked, recorder, Translator(self._domain, sizes)
                )
            else:
                values = self._write_choice(branches, checked, given, recorder, sizes)
            results = [op.Identity(value) for value in values]
        for result, value in zip(results, values, strict=True):
            result.dtype, result.shape = value.dtype, value.shape
        self.functions |= {function.identifier(): function for function in recorder.ir_functions()}
        return recorder.nodes, results

    def _write_choice(
        self,
        branches: Sequence[Branch],
        checked: Any,
        given: Region,
        recorder: torchlib.NodeRecorder,
        sizes: SizeGraph,
    ) -> list[Any]:
        """Write an If node that chooses between the first branch and all the others."""
        taken = self._domain.simplified(
            [program.trace.region for program in branches[0].programs], given
        )
        try:
            condition = sizes.condition(taken)
        except Error as error:
            raise located(error, self._analysis.job.site) from None
        sides = {
            "then_branch": (branches[:1], given),
            "else_branch": (branches[1:], (*given, sympy.Not(taken))),
        }
        attributes = []
        for name, (side, known) in sides.items():
            nodes, results = self.write(side, checked, known)
            attributes.append(ir.AttrGraph(name, ir.Graph([], results, nodes=nodes, name=name)))
        outputs = [torchlib.new_value() for _ in branches[0].results]
        for output, term in zip(outputs, branches[0].results, strict=True):
            output.dtype, output.shape = (
                torchlib.onnx_dtype(term.dtype),
                ir.Shape([None] * len(term.sizes)),
            )
        recorder.nodes.append(ir.Node("", "If", [condition], attributes, outputs=outputs))
        return outputs

    def _write_terms(
        self, branch: Branch, checked: Any, recorder: torchlib.NodeRecorder, translate: Translator
    ) -> list[Any]:
        terms = [*_in_order(branch.results)]
        used: dict[OpNode, set[int]] = {}
        for node, slot in (_node_of(term) for term in terms if term.kind == "result"):
            used.setdefault(node, set()).add(slot)
        ops = {
            node: NodeOp(node, slots, self._analysis, self._node_dtypes)
            for node, slots in used.items()
        }
        values: dict[Term, Any] = {}
        written: dict[OpNode, ir.Node] = {}
        passed: dict[Term, Any] = {}  # values in the dtypes that `Edges` chose for them
        sites = branch.programs[0].sites

        def entering(term: Term) -> Any:
            dtype = self._node_dtypes.entering(term)
            if term not in passed and dtype != term.dtype:
                convert = bits if self._node_dtypes.as_bits(term) else cast
                recorder.nodes.append(convert(values[term], dtype))
                passed[term] = recorder.nodes[-1].outputs[0]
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
                    recorder.nodes.append(written[node])
                values[term] = written[node].outputs[ops[node].output_slots.index(slot)]
                if self._node_dtypes.widened(term.dtype) != term.dtype:
                    passed[term] = values[term]
                    recorder.nodes.append(cast(values[term], term.dtype))
                    values[term] = recorder.nodes[-1].outputs[0]
            else:
                self.has_float64 |= term.dtype == torch.float64
                try:
                    values[term] = translate(term, [values[child] for child in term.children])
                except Exception as error:
                    computes = term.kind == "compute"
                    site = sites[term.time // 2] if computes else self._user_of(term, terms, sites)
                    name, cause = term.detail[1] if computes else "this", summary(root_cause(error))
                    raise refusal(f"{name} cannot be written as ONNX: {cause}", site) from error
        return [values[term] for term in branch.results]

    def _user_of(self, term: Term, terms: Sequence[Term], sites: Sequence[Any]) -> Any:
        """The source line of the first operator that depends on `term`, for an error message."""
        tainted = {term}
        for later in terms:
            if tainted.intersection(later.children):
                if later.kind == "compute":
                    return sites[later.time // 2]
                tainted.add(later)
        return self._analysis.job.site


def wait_for(node: ir.Node, values: Sequence[Any]) -> None:
    """Make `node` run after the producers of `values`, by adding inputs that its op ignores."""
    for value in values:
        if value not in node.inputs:
            node.resize_inputs(len(node.inputs) + 1)
            node.replace_input_with(len(node.inputs) - 1, value)
