"""Keeps an upsampling as one operator.

`F.interpolate` calls overloads named "vec". PyTorch's Python forms of those spell the interpolation
out in arithmetic that differs from eager's, so the trace calls the plain overload, as eager does.
"""

from typing import Any

import torch

from .internals import Operator


def takes_scale_factors(name: str, operator: Operator) -> bool:
    return name.lstrip("_").startswith("upsample_") and operator.name().endswith(".vec")


def plain_arguments(x: Any, output_size: Any, *rest: Any) -> tuple[Any, ...]:
    """The arguments for the plain overload, given those for "vec"."""
    *flags, factors = rest
    if (output_size is None) == (factors is None):
        raise RuntimeError("Must specify exactly one of output_size and scale_factors")
    if factors is None:
        return x, output_size, *flags
    sizes = [
        size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)
        for size, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return x, sizes, *flags, *factors
