"""The list of what may stay an ONNX node. To take something off it, delete its line or its dtype.

Everything else runs in a kernship node. That includes all that reads indices from a tensor or draws
random numbers, and max pooling, for which ONNX Runtime loses NaN and -inf.
"""

import torch

from . import elementwise, layers, products, recurrent
from .calls import ListEntry, Standing, always, in_halves

aten = torch.ops.aten
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
PRODUCT, FOLDED, FUSED, PLAIN = Standing.PRODUCT, Standing.FOLDED, Standing.FUSED, Standing.PLAIN

# The dtypes that Reshape, Transpose, Slice and Expand may move, and that a fill may have.
MOVABLE = (F16, BF16, F32, F64, torch.int32, torch.int64)
# The conversions that Cast may make.
CASTS = ((F16, F32), (F32, F16), (BF16, F32), (F32, BF16))

ENTRIES = {
    "linear": ListEntry((aten.linear.default,), (F16, BF16, F32, F64), PRODUCT, products.linear),
    "matmul": ListEntry(
        (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default),
        (F16, BF16, F32, F64),
        PRODUCT,
        products.matmul,
    ),
    "add_product": ListEntry(
        (aten.addmm.default, aten.baddbmm.default, aten.addmv.default),
        (F16, BF16, F32, F64),
        PRODUCT,
        products.add_product,
        products.has_plain_factors,
    ),
    "einsum": ListEntry(
        (aten.einsum.default,),
        (F16, BF16, F32, F64),
        PRODUCT,
        products.einsum,
        products.is_chain_of_products,
    ),
    "convolution": ListEntry(
        (aten.convolution.default,),
        (F16, BF16, F32),
        PRODUCT,
        products.convolution,
        products.is_plain_convolution,
    ),
    "recurrent": ListEntry(
        (aten.lstm.input, aten.gru.input),
        (F16, BF16, F32),
        PRODUCT,
        recurrent.layers,
        recurrent.is_plain,
        results=3,
    ),
    "batch_norm": ListEntry(
        (aten._native_batch_norm_legit_no_training.default,),
        (F16, BF16, F32),
        FOLDED,
        layers.batch_norm,
        layers.is_plain_batch_norm,
        layers.needs_casts,
    ),
    "add": ListEntry(
        (aten.add.Tensor, aten.sub.Tensor),
        (F16, BF16, F32, F64),
        FUSED,
        elementwise.arithmetic,
        elementwise.is_plain_arithmetic,
    ),
    "multiply": ListEntry(
        (aten.mul.Tensor, aten.div.Tensor),
        (F16, BF16, F32, F64),
        PLAIN,
        elementwise.arithmetic,
        elementwise.is_plain_arithmetic,
    ),
    "negate": ListEntry((aten.neg.default,), (F16, F32), PLAIN, elementwise.unary),
    "relu": ListEntry((aten.relu.default,), (F16, BF16, F32), FUSED, elementwise.unary),
    "tanh": ListEntry((aten.tanh.default,), (F16, BF16, F32), FUSED, elementwise.unary),
    "leaky_relu": ListEntry(
        (aten.leaky_relu.default,),
        (F16, F32),
        FUSED,
        elementwise.leaky_relu,
        elementwise.has_exact_slope,
    ),
    "hardtanh": ListEntry(
        (aten.hardtanh.default,),
        (F16, F32),
        FUSED,
        elementwise.hardtanh,
        elementwise.has_exact_bounds,
        always,
    ),
    "sigmoid": ListEntry(
        (aten.sigmoid.default,), (F16, BF16, F32), FUSED, elementwise.sigmoid, is_compound=always
    ),
    "silu": ListEntry(
        (aten.silu.default,), (F16, BF16, F32), FUSED, elementwise.silu, is_compound=always
    ),
    "gelu": ListEntry(
        (aten.gelu.default,),
        (F16, BF16, F32),
        FUSED,
        elementwise.gelu,
        elementwise.is_exact_gelu,
        in_halves,
    ),
    "softmax": ListEntry(
        (aten._softmax.default,), (F16, BF16, F32), PLAIN, layers.softmax, layers.has_an_axis
    ),
    "layer_norm": ListEntry(
        (aten.native_layer_norm.default,),
        (F16, BF16, F32),
        PLAIN,
        layers.layer_norm,
        layers.is_plain_layer_norm,
    ),
    "average_pool": ListEntry(
        (aten.avg_pool2d.default,),
        (F16, F32),
        PLAIN,
        layers.average_pool,
        layers.is_plain_average_pool,
    ),
    "mean_of_images": ListEntry(
        (aten.mean.dim,), (F16, F32), PLAIN, layers.mean_of_images, layers.is_mean_of_images
    ),
    "cat": ListEntry((aten.cat.default,), (F16, BF16, F32), PLAIN, layers.cat, layers.has_one_rank),
}
BY_OPERATOR = {operator: entry for entry in ENTRIES.values() for operator in entry.operators}
