"""Assembles a whole model as the one op of a native export."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ..ir.events import Source, View
from ..ir.ops import Port
from ..lowering.supported import OpOperators
from ..runtime.tensors import allows_tf32, real_pairs
from ..serving.op_file import NativeModel
from ..tracing import tf32
from ..tracing.options import DENSE, SizeRule, TraceOptions
from .function import FunctionAssembler
from .held import held_buffers, held_tensors, used_constants
from .interface import ModelInterface


def native_options(sizes: SizeRule, archs: Any = None) -> TraceOptions:
    """How to trace a model that has no other back end. A trace for ONNX will do as well."""
    return TraceOptions(OpOperators(), sizes, DENSE, archs)


def assemble_model(interface: ModelInterface) -> NativeModel:
    """The op holds the model's weights first, and then its state."""
    analysis = interface.analysis
    used = used_constants(analysis)
    names = {index: interface.names[Source(False, index)] for index in used}
    described = dict(zip(used, held_tensors(analysis, [*names.values()]), strict=True))
    orders = {i: b.order for t in analysis.paths.traces for i, b in held_buffers(t).items()}
    tensors = analysis.job.constants.tensors
    # Weights may be tied by their memory, without being one object.
    firsts: dict[object, int] = {}
    kept = {index: firsts.setdefault(_memory_of(tensors[index]), index) for index in used}
    held = sorted(firsts.values(), key=lambda index: described[index].written)
    numbers = {index: number for number, index in enumerate(held)}
    layouts = {names[index]: orders[index][: tensors[index].dim()] for index in held}
    assembler = _ModelAssembler(interface, {index: numbers[kept[index]] for index in used})
    op = assembler.op([described[index] for index in held], _for_python(interface, layouts))
    return NativeModel(
        op,
        {names[i]: real_pairs(tensors[i]).detach().permute(orders[i]) for i in held},
        {names[index]: names[first] for index, first in kept.items() if first != index},
    )


def _memory_of(tensor: torch.Tensor) -> object:
    """Equal for two tensors that are the same view of the same elements."""
    where = (tensor.device, tensor.data_ptr()) if tensor.numel() else id(tensor)
    return where, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _for_python(interface: ModelInterface, held: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """The metadata with which `serving.native` fits a caller's tensors to the op."""
    specs = zip(interface.inputs, interface.analysis.job.signature.tensors, strict=True)
    orders = {port.name: spec.order for port, spec in specs}
    orders |= {name: held[name] for name in interface.buffers}
    rounding = tf32.kinds_that_round(interface.analysis.paths.traces)
    return {
        "tf32": sorted(filter(allows_tf32, rounding)),  # the others are the model's own choice
        "orders": {name: order for name, order in orders.items() if [*order] != sorted(order)},
        "aligned": [*interface.buffers, *(orders if interface.tests_alignment else ())],
        "complex": [name for name, tensor in interface.buffers.items() if tensor.is_complex()],
    }


class _ModelAssembler(FunctionAssembler):
    """Gives the op the names and the contiguous outputs that the other back ends have."""

    def __init__(self, interface: ModelInterface, held: dict[int, int]) -> None:
        super().__init__(interface.analysis, interface.name, held)
        self._interface = interface

    def _inputs(self) -> list[Port]:
        # Arguments that were one tensor in the example were traced as separate ones.
        ports = enumerate(zip(super()._inputs(), self._interface.inputs, strict=True))
        return [
            dataclasses.replace(port, name=named.name, storage=index, same_as=-1)
            for index, (port, named) in ports
        ]

    def _output(self, index: int) -> Port:
        return dataclasses.replace(super()._output(index), name=self._interface.outputs[index].name)

    def _order_of(self, output: View) -> Sequence[int]:
        return range(len(output.sizes))

    def _sharing(self, inputs: Sequence[Port]) -> list[dict[str, Any]]:
        sources = (view.buffer.source for trace in self._traces for view in trace.outputs)
        if any(s and not s.is_input and s in self._interface.state for s in sources):
            return self._interface.sharing  # which alone knows that a result views the state
        return super()._sharing(inputs)
