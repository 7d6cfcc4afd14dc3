"""The dtypes in which tensors enter and leave kernship nodes.

TensorRT cannot pass every dtype to a plugin. A constant of such a dtype, or a tensor that only goes
from one node to others, is reinterpreted as a supported dtype, which costs nothing at run time. A
bool or uint8 tensor that is no constant is cast to a wider dtype outside the node, and converted
back inside it.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import onnx_ir as ir
import torch

from ..ir.events import Source
from ..serving.bundle import DOMAIN
from ..symbolic.functions import ONE, Sizes
from . import builder
from .builder import onnx_dtype
from .terms import Term

# TensorRT casts uint8 only to and from floats.
_WIDER = {torch.bool: torch.int32, torch.uint8: torch.float16}
_BITS = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.float8_e5m2), torch.int8),
    **dict.fromkeys((torch.int16, torch.uint16), torch.float16),
    **dict.fromkeys((torch.uint32, torch.int64, torch.uint64, torch.float64), torch.int32),
}


def _as_bits(dtype: torch.dtype, sizes: Sizes) -> tuple[torch.dtype, Sizes]:
    if dtype.itemsize == _BITS[dtype].itemsize:
        return _BITS[dtype], sizes
    *outer, inner = sizes or (ONE,)
    return _BITS[dtype], (*outer, 2 * inner)


class NodeDtypes:
    """Chooses the dtype of each edge, which is an input or output of a kernship node.

    Unless `for_tensorrt` is set, every tensor keeps its dtype.
    """

    def __init__(self, for_tensorrt: bool, constants: Collection[Source]) -> None:
        self._wider = _WIDER if for_tensorrt else {}
        self._constants = constants if for_tensorrt else ()
        self._for_tensorrt = for_tensorrt
        self._private: set[Hashable] = set()  # as (node, output slot)

    def note_private(self, results: Iterable[Term]) -> None:
        """Note outputs of nodes that only other nodes read."""
        for term in results if self._for_tensorrt else ():
            if term.dtype in _BITS and term.dtype not in _WIDER:
                self._private.add(term.detail[1])

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        return self._wider.get(dtype, dtype)

    def as_bits(self, term: Term) -> bool:
        """Whether the term enters nodes reinterpreted as another dtype."""
        if term.kind == "result":
            return term.detail[1] in self._private
        return term.kind == "source" and term.detail in self._constants and term.dtype in _BITS

    def entering(self, term: Term) -> tuple[torch.dtype, Sizes]:
        """The dtype and sizes in which the term is passed to a node."""
        if self.as_bits(term):
            return _as_bits(term.dtype, term.sizes)
        return self.widened(term.dtype), term.sizes

    def leaving(
        self, output: Hashable, dtype: torch.dtype, sizes: Sizes
    ) -> tuple[torch.dtype, Sizes]:
        """The dtype and sizes in which a node gives an output, which is (node, slot)."""
        return _as_bits(dtype, sizes) if output in self._private else (self.widened(dtype), sizes)

    def widen_ordering_inputs(self, graph: ir.Graph) -> None:
        """Also cast the inputs whose data a node does not read, such as those from `wait_for`."""
        wider = {onnx_dtype(narrow): wide for narrow, wide in self._wider.items()}
        for node in [node for node in graph if node.domain == DOMAIN]:
            for index, value in [*enumerate(node.inputs)][node.meta["reads"] :]:
                if value is not None and value.dtype in wider:
                    with builder.recording() as widening:
                        node.replace_input_with(index, builder.cast(value, wider[value.dtype]))
                    graph.insert_before(node, widening)


def bits(constant: Any, dtype: torch.dtype) -> Any:
    """A constant with the bytes of `constant`, reinterpreted as `dtype`."""
    data = constant.const_value.numpy()
    if data.itemsize != dtype.itemsize:
        data = data.reshape(data.shape or 1)
    tensor = ir.Tensor(data.view(onnx_dtype(dtype).numpy()))
    result = builder.op.Constant(value=tensor)
    result.name, result.dtype, result.shape = f"{constant.name}.bits", tensor.dtype, tensor.shape
    return result
