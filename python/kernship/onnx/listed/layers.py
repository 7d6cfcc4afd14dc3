"""The ONNX forms of softmax, normalisation, pooling and concatenation."""

from typing import Any

import torch

from ...symbolic.functions import at_most, product
from ..builder import constant, op
from .calls import HALVES, OperatorCall

_CUDNN_MAX_BATCH = 65535


def has_an_axis(call: OperatorCall) -> bool:
    return bool(call["self"].rank > 0)


def softmax(call: OperatorCall) -> Any:
    return op.Softmax(call["self"].value, axis=call["dim"] % call["self"].rank)


def is_plain_layer_norm(call: OperatorCall) -> bool:
    return bool(min(call["normalized_shape"]) > 0 and 2**-64 < call["eps"] < 2**64)


def layer_norm(call: OperatorCall) -> Any:
    shape, weight, bias = call["normalized_shape"], call["weight"], call["bias"]
    return op.LayerNormalization(
        call["input"].value,
        constant(torch.ones(shape), call.dtype) if weight is None else weight.value,
        constant(torch.zeros(shape), call.dtype) if bias is None else bias.value,
        axis=-len(shape),
        epsilon=float(call["eps"]),
    )


def is_plain_batch_norm(call: OperatorCall) -> bool:
    """The optimiser folds it into the weights before it, which takes a finite scale."""
    channels = call["input"].sizes[1]
    return bool(channels.is_Integer and channels > 0 and 1e-7 <= call["eps"] <= 1)


def _cudnn_takes(call: OperatorCall) -> bool:
    sizes = call["input"].sizes
    small = call.proves(at_most(sizes[0], _CUDNN_MAX_BATCH))
    return len(sizes) <= 5 and small and call.never_zero(*sizes)


def needs_casts(call: OperatorCall) -> bool:
    return call.dtype == torch.bfloat16 or (call.dtype in HALVES and not _cudnn_takes(call))


def batch_norm(call: OperatorCall) -> Any:
    x, mean, variance = call["input"], call["running_mean"], call["running_var"]
    weight, bias, channels = call["weight"], call["bias"], int(x.sizes[1])
    if _cudnn_takes(call):
        return op.BatchNormalization(
            x.value,
            constant([1] * channels, call.dtype) if weight is None else weight.value,
            constant([0] * channels, call.dtype) if bias is None else bias.value,
            mean.value,
            variance.value,
            epsilon=float(call["eps"]),
        )

    def per_channel(value: Any) -> Any:
        return op.Reshape(value, [channels, *[1] * (x.rank - 2)])

    scale = op.Reciprocal(
        op.Sqrt(op.Add(call.wide(variance), constant(call["eps"], call.wide_dtype)))
    )
    if weight is not None:
        scale = op.Mul(scale, call.wide(weight))
    result = op.Mul(op.Add(call.wide(x), per_channel(op.Neg(call.wide(mean)))), per_channel(scale))
    return call.narrow(result if bias is None else op.Add(result, per_channel(call.wide(bias))))


def is_plain_average_pool(call: OperatorCall) -> bool:
    x = call["self"]
    plain = not call["ceil_mode"] and call["divisor_override"] is None
    return plain and x.rank == 4 and call.never_zero(*x.sizes[1:])


def average_pool(call: OperatorCall) -> Any:
    window = call.per_dimension("kernel_size", 2)
    return op.AveragePool(
        call["self"].value,
        kernel_shape=window,
        strides=call.per_dimension("stride", 2) or window,
        pads=call.per_dimension("padding", 2) * 2,
        count_include_pad=int(call["count_include_pad"]),
    )


def is_mean_of_images(call: OperatorCall) -> bool:
    x = call["self"]
    over_pixels = x.rank == 4 and sorted(dim % 4 for dim in call["dim"] or ()) == [2, 3]
    return over_pixels and call.never_zero(product(x.sizes[1:]))


def mean_of_images(call: OperatorCall) -> Any:
    result = op.GlobalAveragePool(call["self"].value)
    return result if call["keepdim"] else op.Squeeze(result, [2, 3])


def has_one_rank(call: OperatorCall) -> bool:
    return len({operand.rank for operand in call["tensors"]}) == 1 and not all(
        operand.sizes == (0,) for operand in call["tensors"]
    )


def cat(call: OperatorCall) -> Any:
    operands = call["tensors"]
    return op.Concat(*(operand.value for operand in operands), axis=call["dim"] % operands[0].rank)
