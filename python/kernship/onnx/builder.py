"""Creates ONNX nodes and values. Within `recording()`, `op.Add(a, b)` appends an Add node."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import onnx_ir.tensor_adapters
import sympy
import torch

from ..symbolic.domain import Domain
from ..symbolic.functions import Expr, Sizes

OPSET = 18
_nodes = contextvars.ContextVar[list[ir.Node]]("nodes")


@contextlib.contextmanager
def recording() -> Iterator[list[ir.Node]]:
    """Yields the list that collects the nodes which are made within the block."""
    token = _nodes.set(nodes := list[ir.Node]())
    try:
        yield nodes
    finally:
        _nodes.reset(token)


def record(node: ir.Node) -> ir.Node:
    _nodes.get().append(node)
    return node


class NodeFactory:
    """Each attribute is the standard operator of that name, which returns its output.

    A list of integers among the inputs becomes a constant. With `outputs=n`, the operator returns a
    list of n outputs.
    """

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def make(*inputs: Any, outputs: int = 0, **attributes: Any) -> Any:
            values = [constant(item) if isinstance(item, list) else item for item in inputs]
            node = record(ir.node(op_type, values, attributes, num_outputs=outputs or 1))
            return [*node.outputs] if outputs else node.outputs[0]

        return make


op = NodeFactory()


def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    return onnx_ir.tensor_adapters.from_torch_dtype(dtype)


def constant(value: Any, dtype: torch.dtype = torch.int64) -> Any:
    tensor = ir.tensor(torch.as_tensor(value, dtype=dtype, device="cpu"))
    result = op.Constant(value=tensor)
    result.dtype, result.shape = tensor.dtype, tensor.shape
    return result


def cast(value: Any, dtype: torch.dtype) -> Any:
    result = op.Cast(value, to=int(onnx_dtype(dtype)))
    result.dtype, result.shape = onnx_dtype(dtype), value.shape
    return result


def stored(dtype: torch.dtype, sizes: Sequence[Expr]) -> tuple[torch.dtype, Sizes]:
    """A tensor's dtype and sizes in the graph, where a complex number is a pair of real ones."""
    if dtype.is_complex:
        return dtype.to_real(), (*sizes, sympy.Integer(2))
    return dtype, tuple(sizes)


def describe(value: Any, dtype: torch.dtype, sizes: Sequence[Expr], domain: Domain) -> Any:
    """Set the dtype and shape of an ONNX value, and return the value.

    A dynamic dimension is named by its expression, so that equal names mean equal sizes.
    """
    dtype, sizes = stored(dtype, sizes)
    value.dtype = onnx_dtype(dtype)
    value.shape = ir.Shape([int(size) if size.is_Integer else domain.text(size) for size in sizes])
    return value
