"""Conversions between dtypes as eager makes them, and operators on 8-bit floats.

Triton lacks some 8-bit floats on every GPU, and others on older ones. So generated code holds all
of them as `uint8`, and converts with integer arithmetic where the GPU has no instruction.
"""

import contextvars
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, where

from ...support import trees
from ...tracing import internals
from ..primitives import CannotLowerError, decomposes
from ..transfers import bytes_of, is_byte_float, rounds_once
from .common import computed_in

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True)
class _Format:
    """A signed 8-bit float."""

    mantissa_bits: int
    bias: int
    nan: int  # 0x80 in the formats that have no negative zero


_FORMATS = {
    torch.float8_e4m3fn: _Format(3, 7, 0x7F),
    torch.float8_e5m2: _Format(2, 15, 0x7F),
    torch.float8_e4m3fnuz: _Format(3, 8, 0x80),
    torch.float8_e5m2fnuz: _Format(2, 16, 0x80),
}
# CUDA C++ converts a float to a wider integer first, and keeps the low bits of that.
_THROUGH = {
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.uint8: torch.int64,
    torch.uint16: torch.uint32,
}
# Floats convert to these directly. Each has the signed dtype of its width.
_SATURATING = {
    **dict.fromkeys((torch.int32, torch.uint32), torch.int32),
    **dict.fromkeys((torch.int64, torch.uint64), torch.int64),
}
# These only move elements, so they can work on the bits.
_MOVES = {
    *(aten.cat, aten.stack, aten.repeat, aten.roll, aten.flip, aten.where, aten.tril, aten.triu),
    *(aten.index, aten._unsafe_index, aten.index_select, aten.gather, aten.take, aten.embedding),
    *(aten.index_put, aten._unsafe_index_put, aten.index_copy, aten.index_fill, aten.scatter),
    *(aten.masked_fill, aten.masked_scatter, aten.slice_scatter, aten.select_scatter),
    *(aten.constant_pad_nd, aten.pixel_shuffle, aten.pixel_unshuffle),
}

_in_hardware = contextvars.ContextVar("in_hardware", default=False)


def held_as(dtype: Any) -> Any:
    """The dtype that generated code uses for the elements of a tensor."""
    return torch.uint8 if is_byte_float(dtype) else dtype


def convert(x: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
    """Convert values from `source` to `target`. Both `x` and the result are as `held_as` says."""
    if source == target:
        return x
    if torch.float4_e2m1fn_x2 in (source, target):
        raise CannotLowerError("cannot convert packed 4-bit floats, and neither can PyTorch")
    if is_byte_float(source):
        x = _decoded(x, source)
    if is_byte_float(target):
        return _encoded(_rounded_to_odd(x) if rounds_once(source, target) else x.float(), target)
    return x if x.dtype == target else prims.convert_element_type(x, target)


def reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.view(dtype)`. Generated code holds a boolean in one bit, and not in a byte."""
    x = x.to(torch.uint8) if x.dtype == torch.bool else x
    return x.view(torch.uint8) != 0 if dtype == torch.bool else x.view(dtype)


@decomposes(prims.convert_element_type.default)
def convert_element_type(x: Tensor, dtype: torch.dtype) -> Any:
    if _in_hardware.get() or x.dtype == dtype:
        return NotImplemented
    if is_byte_float(x.dtype) or is_byte_float(dtype):
        return convert(x.view(held_as(x.dtype)), x.dtype, dtype).view(dtype)
    is_half = dtype in (torch.float16, torch.bfloat16)
    if is_half and x.dtype == torch.float64:
        return (_rounded_to_odd(x) if rounds_once(x.dtype, dtype) else x.float()).to(dtype)
    if is_half and x.itemsize >= 4 and not x.is_floating_point():
        return (x.float() + 0.0).to(dtype)  # the sum keeps Triton from merging the two roundings
    if x.is_floating_point() and dtype in _THROUGH:
        return x.to(_THROUGH[dtype]).to(dtype)
    if x.is_floating_point() and dtype in _SATURATING:
        return _saturated(x, dtype)
    return NotImplemented


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What the GPU's instruction gives for floats that an integer cannot hold.

    If the compiler can see such a value, it takes the conversion as undefined and drops it.
    """
    limits, wide = torch.iinfo(dtype), x.to(computed_in(x.dtype))
    signed = _SATURATING[dtype]  # the choices are made in this dtype, which has more operators
    bits = by_instruction(wide, dtype).view(signed)
    bits = where(wide >= float(limits.max + 1), limits.max if dtype == signed else -1, bits)
    bits = where(wide <= float(limits.min), limits.min, bits)
    for_nan = torch.iinfo(signed).min if 8 in (wide.itemsize, dtype.itemsize) else 0
    return where(wide.isnan(), for_nan, bits).view(dtype)


def _rounded_to_odd(x: Tensor) -> Tensor:
    """A float32 that rounds to any narrower float just as the float64 `x` would."""
    nearest = x.float()
    truncated = nearest.view(torch.int32) - (nearest.double().abs() > x.abs()).int()
    return (truncated | (nearest.double() != x).int()).view(torch.float32)


def _has_instruction(dtype: torch.dtype, since: tuple[int, int]) -> bool:
    usual = dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    return usual and torch.cuda.get_device_capability() >= since


def by_instruction(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The GPU's own conversion. To an integer, it is defined only for values that fit."""
    token = _in_hardware.set(True)
    try:
        converted: Tensor = prims.convert_element_type(x, dtype)
        return converted
    finally:
        _in_hardware.reset(token)


@functools.cache
def _eager_code(number: float, dtype: torch.dtype) -> int:
    """The byte that the installed PyTorch makes of a number. Releases differ at the extremes."""
    with internals.unobserved():
        one = torch.tensor(number, dtype=torch.float32, device="cpu")
        return int(one.to(dtype).view(torch.uint8))


def _decoded(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The float32 values of 8-bit floats."""
    if dtype == torch.float8_e5m2:  # the upper half of a float16
        return (codes.short() << 8).view(torch.float16).float()
    if _has_instruction(dtype, since=(8, 9)):
        return by_instruction(codes.view(dtype), torch.float32)
    wide = codes.int()
    if dtype == torch.float8_e8m0fnu:  # only an exponent; 0 stands for a subnormal float32
        powers = where(wide == 0, 1 << 22, wide << 23).view(torch.float32)
        return where(wide == 0xFF, math.nan, powers)
    form = _FORMATS[dtype]
    bits = ((wide & 0x80) << 24) | ((wide & 0x7F) << (23 - form.mantissa_bits))
    is_nan = (wide if form.nan == 0x80 else wide & 0x7F) == form.nan
    return where(is_nan, math.nan, bits.view(torch.float32) * 2.0 ** (127 - form.bias))


def _encoded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of the 8-bit floats nearest to float32 values."""
    if dtype == torch.float8_e8m0fnu:
        return _encoded_exponent(x)
    form = _FORMATS[dtype]
    # For sm_89, Triton truncates to float16 first, which rounds values just above a tie wrongly.
    encode = _size_by_instruction if _has_instruction(dtype, since=(9, 0)) else _size_by_arithmetic
    codes = where(x.isnan(), form.nan, encode(x.abs(), dtype))
    signed = codes | ((x.view(torch.int32) >> 24) & 0x80)
    return (where(codes == 0, 0, signed) if form.nan == 0x80 else signed).to(torch.uint8)


def _size_by_instruction(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The int32 codes of values that are not negative.

    The codes are read off the rounded values. ptxas miscompiles integer arithmetic on the bytes
    that the instruction itself gives: every second one is lost.
    """
    form, top = _FORMATS[dtype], torch.finfo(dtype).max
    rounded = by_instruction(by_instruction(size, dtype), torch.float32)
    codes = (rounded * 2.0 ** (form.bias - 127)).view(torch.int32) >> (23 - form.mantissa_bits)
    largest, overflow = _eager_code(top, dtype), _eager_code(math.inf, dtype)
    if overflow == largest:
        return codes
    # The instruction saturates. A value overflows from halfway to the next step on, and the tie
    # goes to the even code.
    halfway = top + 2.0 ** (math.floor(math.log2(top)) - form.mantissa_bits - 1)
    return where(size >= halfway if largest % 2 else size > halfway, overflow, codes)


def _size_by_arithmetic(size: Tensor, dtype: torch.dtype) -> Tensor:
    """As `_size_by_instruction`, on any GPU."""
    form, overflow = _FORMATS[dtype], _eager_code(math.inf, dtype)
    bits, dropped = size.view(torch.int32), 23 - form.mantissa_bits
    rounded = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped
    normal = rounded - ((127 - form.bias) << form.mantissa_bits)
    subnormal = (size * 2.0 ** (form.bias - 1 + form.mantissa_bits)).round().int()
    return where(size < 2.0 ** (1 - form.bias), subnormal, normal.clamp_max(overflow))


def _encoded_exponent(x: Tensor) -> Tensor:
    """The nearest power of two, ignoring the sign."""
    bits = x.abs().view(torch.int32)
    # The least subnormal that rounds up: just above 2**-127, or in later releases 1.5 times that.
    first_up = 0x400001 if _eager_code(1.25 * 2.0**-127, torch.float8_e8m0fnu) else 0x600000
    nearest = (bits.clamp_max(0xFF << 23) + (1 << 22)) >> 23
    return where(bits < first_up, 0, nearest).to(torch.uint8)


def full(sizes: list[Any], number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.full`, for a result that is as `held_as` says."""
    if not is_byte_float(dtype):
        return torch.full(sizes, number, dtype=dtype, device=device)
    if isinstance(number, internals.SYMBOLIC):
        floats = aten.full(sizes, number, dtype=torch.float32, device=device)
        return convert(floats, torch.float32, dtype)
    return torch.full(sizes, bytes_of(number, dtype)[0], dtype=torch.uint8, device=device)


def call_with_byte_floats(operator: Any, named: dict[str, Any], dtypes: dict[int, Any]) -> Any:
    """Call an operator whose tensors are as `held_as` says. `dtypes` has their true dtypes, by id.

    Its 8-bit results come back as bytes, or as floats that are still to be rounded.
    """
    floats = {dtype for dtype in dtypes.values() if dtype.is_floating_point}
    number = named.get("value")
    moves = operator.overloadpacket in _MOVES and not (named.get("accumulate") or "reduce" in named)
    if moves and len(floats) == 1 and isinstance(number, int | float | None):
        code = {} if number is None else {"value": bytes_of(number, *floats)[0]}
        return operator(**(named | code))

    def widened(x: Any) -> Any:
        dtype = dtypes.get(id(x))
        if not (dtype and is_byte_float(dtype)):
            return x
        is_product = operator is aten._scaled_mm.default  # its result depends on the dtypes
        return x.view(dtype) if is_product else convert(x, dtype, torch.float32)

    return operator(**trees.map_leaves(named, widened))


def cancel_bit_casts(graph: torch.fx.Graph) -> None:
    """Drop each view of bytes as 8-bit floats that is only viewed as bytes again."""
    for outer in graph.find_nodes(op="call_function", target=aten.view.dtype):
        inner: Any = outer.args[0]
        if inner.target is aten.view.dtype and inner.args[0].meta["val"].dtype == outer.args[1]:
            outer.replace_all_uses_with(inner.args[0])
