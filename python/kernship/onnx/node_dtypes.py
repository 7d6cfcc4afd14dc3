"""The dtypes in which tensors enter and leave kernship nodes.

TensorRT cannot pass every dtype to a plugin. A constant of such a dtype is reinterpreted as a
supported dtype of the same width, which costs nothing at run time. Any other bool or uint8 tensor
is cast to a wider dtype outside the node, and converted back inside it.
"""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir
import torch

from ..ir.events import Source
from ..serving.bundle import DOMAIN
from . import builder
from .builder import onnx_dtype
from .terms import Term

# TensorRT casts uint8 only to and from floats.
_WIDER = {torch.bool: torch.int32, torch.uint8: torch.float16}
_SAME_WIDTH = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.float8_e5m2), torch.int8),
    **dict.fromkeys((torch.int16, torch.uint16), torch.float16),
    torch.uint32: torch.int32,
    **dict.fromkeys((torch.uint64, torch.float64), torch.int64),
}


class NodeDtypes:
    """Chooses the dtype of each edge, which is an input or output of a kernship node.

    Unless `for_tensorrt` is set, every tensor keeps its dtype.
    """

    def __init__(self, for_tensorrt: bool, constants: Collection[Source]) -> None:
        self._wider = _WIDER if for_tensorrt else {}
        self._constants = constants if for_tensorrt else ()

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        return self._wider.get(dtype, dtype)

    def as_bits(self, term: Term) -> bool:
        """Whether the term is a constant that enters nodes reinterpreted as another dtype."""
        constant = term.kind == "source" and term.detail in self._constants
        return constant and term.dtype in _SAME_WIDTH

    def entering(self, term: Term) -> torch.dtype:
        """The dtype in which the term is passed to a node."""
        return _SAME_WIDTH[term.dtype] if self.as_bits(term) else self.widened(term.dtype)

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
    tensor = ir.Tensor(constant.const_value.numpy().view(onnx_dtype(dtype).numpy()))
    result = builder.op.Constant(value=tensor)
    result.name, result.dtype, result.shape = f"{constant.name}.bits", tensor.dtype, constant.shape
    return result
