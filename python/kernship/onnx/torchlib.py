"""Translates PyTorch operators with torchlib, ONNX Script's library of ONNX implementations.

All uses of private names from torch.onnx and ONNX Script are confined to this module.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnxscript import optimizer, rewriter
from torch.onnx._internal.exporter import _building, _core, _registration, _tensors
from torch.onnx._internal.fx.passes.type_promotion import TypePromotionTable

from ..support.patching import Patches

OPSET = 18
opset: Any = onnxscript.opset18


@functools.cache
def _registry() -> Any:
    with Patches() as patches:
        patches.set(logging.getLogger(_registration.__name__), "disabled", True)
        return _registration.ONNXRegistry.from_torchlib(OPSET)


def optimize(model: ir.Model) -> None:
    """Run ONNX Script's optimiser, without the rewrite rules that have several output nodes.

    The matcher for those rules scans the whole graph for each node.
    """
    rules = [r for r in rewriter._DEFAULT_REWRITE_RULES if r._target_pattern.has_single_output_node]
    with Patches() as patches:
        patches.set(rewriter, "_DEFAULT_REWRITE_RULES", rules)
        optimizer.optimize_ir(model)


@functools.cache
def _rule(operator: Any) -> Any:
    return _promotions().get_rule(operator.overloadpacket)


_promotions = functools.cache(TypePromotionTable)


def function_for(operator: Any) -> Any:
    """The torchlib function that implements an operator for real numbers, or None."""
    real = (entry for entry in _registry().get_decomps(operator) if not entry.is_complex)
    return next((entry.onnx_function for entry in real), None)


class OnnxOperators:
    """The `OperatorSet` of an ONNX model."""

    takes_decompositions = True

    def supports(self, operator: Any) -> bool:
        return function_for(operator) is not None

    def takes_variable(self, operator: Any, position: int | str) -> bool:
        return position in getattr(_rule(operator), "promote_args_positions", ())

    def why_not(self, called: Any, operator: Any) -> str:
        return f"{called} has no ONNX form ({operator} is unsupported)"


def promoted_dtypes(operator: Any, args: Any, kwargs: Any) -> dict[int | str, torch.dtype]:
    """The dtype that type promotion converts each argument to. Tensors may be meta tensors."""
    rule = _rule(operator)
    if rule is None:
        return {}
    snapshot = rule.preview_type_promotion(tuple(args), dict(kwargs))
    return {**snapshot.args_dtypes, **snapshot.kwargs_dtypes}


def takes_tensor(operator: Any, position: int | str) -> bool:
    arguments = operator._schema.arguments
    named = {argument.name: argument for argument in arguments}
    return "Tensor" in str(
        (named[position] if isinstance(position, str) else arguments[position]).type
    )


def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    return _core.torch_dtype_to_onnx_dtype(dtype)


def plain_argument(name: int | str, value: Any) -> Any:
    """Convert a device, layout, memory format or dtype to the form that torchlib takes."""
    if isinstance(value, torch.device | torch.memory_format | torch.layout):
        return str(value)
    if isinstance(value, torch.dtype):
        return onnx_dtype(value)
    return -1 if name == "dtype" and value is None else value


def new_value(name: str | None = None) -> ir.Value:
    """A new ONNX value, of the subclass that torchlib's functions take as a tensor."""
    return _tensors.SymbolicTensor(opset, name=name)


_OpRecorder: Any = _building.OpRecorder


class NodeRecorder(_OpRecorder):
    """While active, collects in `nodes` the ONNX nodes that `opset` and torchlib calls create."""

    def __init__(self) -> None:
        super().__init__(opset, {})

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with onnxscript.evaluator.default_as(self), Patches() as patches:
            patches.set(_core, "current_tracer", self)
            yield

    def ir_functions(self) -> list[ir.Function]:
        return [
            f
            if isinstance(f, ir.Function)
            else ir.serde.deserialize_function(f.to_function_proto())
            for f in self.functions.values()
        ]
