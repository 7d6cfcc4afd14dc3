"""Keeps other configs of the autotuners as tactics, for TensorRT to time.

Each is a whole export of its own with the tuners pinned, so it is checked as the first one was. Its
ops then join the nodes that they can stand in for.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import onnx_ir as ir

from .. import _native
from ..errors import Error
from ..frontends.triton import tuning
from ..serving.bundle import DOMAIN
from ..support import log
from ..tracing.driver import Analysis
from .model import Exported

type Build = Callable[[], AbstractContextManager[tuple[Analysis, Exported]]]


def add_tactics(analysis: Analysis, exported: Exported, build: Build, count: int) -> None:
    gaps, graph = _gaps(analysis), [*_outline(exported.model)]
    for position in range(count):
        with tuning.pinned(position) as pin:
            try:
                with build() as (other_analysis, other):
                    if lost := _gaps(other_analysis) - gaps:
                        raise Error(f"it cannot run where {min(lost)}")
                if [*_outline(other.model)] != graph:
                    raise Error("it changes the graph around the nodes")
                _join(exported.model, other.model)
            except Error as error:
                log.note(f"config {position} of the autotuners is not kept as a tactic: {error}")
        if position + 1 >= pin.most_configs:
            return


def _gaps(analysis: Analysis) -> set[str]:
    return {analysis.job.signature.domain.text(gap.region[0]) for gap in analysis.gaps}


def _outline(model: ir.Model) -> Iterator[object]:
    """All of a graph but its ops."""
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
    for node, twin in zip(model.graph.all_nodes(), other.graph.all_nodes(), strict=True):
        if node.domain == DOMAIN:
            ops = [*node.attributes["op"].as_string().split(","), twin.attributes["op"].as_string()]
            node.attributes["op"] = ir.AttrString("op", ",".join(dict.fromkeys(ops)))
