"""Which ordinary operators a trace may hand to lowering."""

import torch

from ..tracing import internals
from ..tracing.internals import Operator

aten = torch.ops.aten

# Composite operators that lowering takes whole. The trace decomposes all others.
_WHOLE = {aten.quantile, aten.nanquantile, aten.scaled_dot_product_attention}
_WHOLE |= {aten.cov, aten.combinations}
_WHOLE |= {
    getattr(aten, f"{name}{rank}d")
    for name in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
}
_TORCHVISION = {f"torchvision::{name}" for name in ("roi_align", "roi_pool", "deform_conv2d")}
# Operators that take a tensor wherever they take a number, with the overload that does so.
TENSOR_OVERLOADS = {
    **{
        packet: packet.Tensor
        for packet in (
            *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.fmod, aten.remainder),
            *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
            *(aten.clamp, aten.clamp_min, aten.clamp_max, aten.masked_fill),
        )
    },
    aten.pow: aten.pow.Tensor_Tensor,
    aten.lerp: aten.lerp.Tensor,
    aten.xlogy: aten.xlogy.Tensor,
    aten.floor_divide: aten.floor_divide.default,
}


class LoweredOperators:
    """The `OperatorSet` of an op. Lowering may still refuse an operator, with the user's line."""

    holds_data = True

    def supports(self, operator: Operator) -> bool:
        if operator.overloadpacket in _WHOLE or operator.name() in _TORCHVISION:
            return True
        known = operator.namespace in ("aten", "prims", "quantized_decomposed")
        return known and not internals.is_composite(operator)

    def takes_variable(self, operator: Operator, position: int | str) -> bool:
        return operator.overloadpacket in TENSOR_OVERLOADS and position != "alpha"

    def why_not(self, called: Operator, operator: Operator) -> str:
        return f"{called} is neither one of PyTorch's own operators nor made of kernel launches"


class OpOperators(LoweredOperators):
    """For a standalone op, whose code makes its own literals."""

    holds_data = False
