"""Works around ONNX Runtime's missing 16-bit kernels by casting to float32 and back.

`for_cpu` also makes the CPU provider, which emulation uses, compute what the CUDA provider does.
"""

from collections.abc import Callable, Collection
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass

_BF16, _F16, _F32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT16, ir.DataType.FLOAT

# For these operators, every execution provider either accepts bfloat16 or removes the node.
_ANYWHERE = {"Cast", "Constant", "If"}
# The operators that each provider implements in bfloat16 at opset 18. Any other is widened to
# float32, to be safe. The lists are written out because asking ONNX Runtime for them crashes its
# GPU build on a machine without a driver.
_ON_CPU = {
    *("Concat", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
}
_ON_CUDA = _ON_CPU | {
    *("Add", "Div", "Expand", "Gemm", "MatMul", "Mul", "Relu", "Sigmoid", "Softmax", "Sub", "Tanh"),
    *("LayerNormalization", "Sum"),
}


def cuda_has(op_type: str) -> bool:
    return op_type in _ON_CUDA


def _cast(value: ir.Value, to: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(to)})
    node.outputs[0].dtype, node.outputs[0].shape = to, value.shape
    return node


def widen(
    model: ir.Model, has_kernel: Callable[[str], bool], dtypes: Collection[ir.DataType] = (_BF16,)
) -> list[str]:
    """Put casts around each standard operator on `dtypes` for which `has_kernel` is false.

    Changes `model` in place, so that those operators run in float32, and returns their types.
    """

    def is_narrow(value: ir.Value | None) -> bool:
        return value is not None and value.dtype in dtypes

    nodes = [*model.graph.all_nodes()]
    if not any(is_narrow(value) for node in nodes for value in (*node.inputs, *node.outputs)):
        return []
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    changed = set()
    for node in nodes:
        graph = node.graph
        if node.domain or node.op_type in _ANYWHERE or has_kernel(node.op_type) or graph is None:
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and is_narrow(value):
                graph.insert_before(node, up := _cast(value, _F32))
                node.replace_input_with(index, up.outputs[0])
                changed.add(node.op_type)
        for value in filter(is_narrow, node.outputs):
            down = _cast(value, value.dtype or _BF16)
            value.replace_all_uses_with(down.outputs[0], replace_graph_outputs=True)
            down.replace_input_with(0, value)
            graph.insert_after(node, down)
            down.outputs[0].name, value.name = value.name, f"{value.name}.float32"
            value.type = ir.TensorType(_F32)
            if node.op_type == "ConstantOfShape":
                filler = node.attributes["value"].as_tensor().numpy().astype("float32")
                node.attributes["value"] = ir.AttrTensor("value", ir.tensor(filler))
            changed.add(node.op_type)
    NameFixPass()(model)
    return sorted(changed)


def _zero_appended(value: ir.Value | None, axis: int) -> list[ir.Node]:
    """Nodes that append a zero along an axis which is counted from the end.

    The Pad gets an amount for every axis, since ONNX Runtime's optimiser overlooks a list of axes.
    """
    sizes = ir.node("Shape", [value])
    zeros = ir.node("Sub", [*sizes.outputs] * 2)
    none = ir.node("Concat", [*zeros.outputs] * 2, {"axis": 0})
    at, one = (ir.node("Constant", [], {"value_ints": [n]}) for n in (axis, 1))
    amounts = ir.node("ScatterElements", [*none.outputs, *at.outputs, *one.outputs])
    return [sizes, zeros, none, at, one, amounts, ir.node("Pad", [value, *amounts.outputs])]


def _pad_empty_products(model: ir.Model) -> bool:
    """Append a zero to each inner dimension that may be empty. Returns whether there was one.

    For a batch of products over nothing, the CPU provider clears only the first result.
    """
    products = [node for node in model.graph.all_nodes() if node.op_type == "MatMul"]
    if products:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    changed = False
    for node in products:
        shape = node.inputs[1].shape if node.inputs[1] else None
        inner = shape[-2:][0] if shape else None
        if (shape and len(shape) < 3) or (isinstance(inner, int) and inner > 0) or not node.graph:
            continue
        for index, axis in enumerate((-1, -2)):
            padding = _zero_appended(node.inputs[index], axis)
            node.graph.insert_before(node, padding)
            node.replace_input_with(index, padding[-1].outputs[0])
        changed = True
    return changed


def for_cpu(path: Path, folder: Path) -> Path:
    """For emulation: the model itself, or a copy in `folder` that the CPU provider runs rightly.

    Left to itself, that provider would not round float16 values between operators.
    """
    model = ir.load(path)
    padded = _pad_empty_products(model)
    if not widen(model, _ON_CPU.__contains__, (_BF16, _F16)) and not padded:
        return path
    NameFixPass()(model)
    ir.save(model, folder / path.name, external_data="weights")
    return folder / path.name
