# mypy: allow-untyped-defs, allow-incomplete-defs
"""Triton kernels for `elementwise`."""

import triton.language as tl

from .common import unspecialised
from .common_kernels import offset_of


@unspecialised
def power_by_squaring(
    result, bases, exponents, count, sizes, base_strides, exponent_strides, BLOCK: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    base = tl.load(bases + offset_of(index, sizes, base_strides), index < count).to(tl.int64)
    exponent = tl.load(exponents + offset_of(index, sizes, exponent_strides), index < count, 0)
    exponent = exponent.to(tl.int64)
    # The reciprocal of an integer rounds to 0, unless the integer is 1 or -1.
    power = tl.where((exponent < 0) & (base != 1) & (base != -1), 0, 1).to(tl.int64)
    left = tl.where(exponent < 0, exponent & 1, exponent)
    while tl.max(left) > 0:
        power = tl.where(left & 1 != 0, power * base, power)
        base *= base
        left >>= 1
    tl.store(result + index, power, index < count)
