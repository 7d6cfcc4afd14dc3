"""Keeps other configs of Triton's autotuners as tactics, which TensorRT times and chooses among.

For each config, the whole model is exported again with the autotuners pinned to that config, so it
gets the same checks as the main export. If the graph is otherwise the same, each new op is added to
the matching node of the main export.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import onnx_ir as ir

from .. import _native
from ..assembly.analysis import Analysis
from ..errors import Error, UnsupportedError
from ..frontends.triton import tuning
from ..serving.bundle import DOMAIN
from ..support import log
from .model import Exported

type Exporter = Callable[[], AbstractContextManager[tuple[Analysis, Exported]]]


def add_tactics(analysis: Analysis, exported: Exported, build: Exporter, count: int) -> None:
    """Add up to `count` tactics to `exported`. Each call of `build` exports the model again."""
    gaps, graph = _gaps(analysis), [*_outline(exported.model)]
    for position in range(count):
        with tuning.pinned(position) as pin:
            try:
                with build() as (other_analysis, other):
                    if lost := _gaps(other_analysis) - gaps:
                        raise UnsupportedError(f"it cannot run where {min(lost)}")
                if [*_outline(other.model)] != graph:
                    raise UnsupportedError("it changes the graph around the nodes")
                _join(exported.model, other.model)
            except Error as error:
                log.note(f"config {position} of the autotuners is not kept as a tactic: {error}")
        if position + 1 >= pin.most_configs:
            return


def _gaps(analysis: Analysis) -> set[str]:
    """The conditions on sizes under which the export refuses to run, as text."""
    return {analysis.job.signature.domain.text(gap.region[0]) for gap in analysis.gaps}


def _outline(model: ir.Model) -> Iterator[object]:
    """A comparable summary of everything in a model except the ops of its kernship nodes."""
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            yield name, str(value.shape), _native.digest(value.const_value.tobytes())
    for node in model.graph.all_nodes():
        values = [v and (v.name, v.dtype, str(v.shape)) for v in (*node.inputs, *node.outputs)]
        yield node.op_type, values, node.meta.get("in_place"), node.meta.get("reads")
        if node.domain != DOMAIN and node.op_type != "If":
            yield [ir.serde.serialize_attribute(item) for item in node.attributes.values()]


def _join(model: ir.Model, other: ir.Model) -> None:
    """Append each op of `other` to the comma-separated ops of the matching node in `model`."""
    for node, twin in zip(model.graph.all_nodes(), other.graph.all_nodes(), strict=True):
        if node.domain == DOMAIN:
            ops = [*node.attributes["op"].as_string().split(","), twin.attributes["op"].as_string()]
            node.attributes["op"] = ir.AttrString("op", ",".join(dict.fromkeys(ops)))
