"""Elementwise operators for which Inductor has no code, or code that differs from eager's."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..primitives import decomposes, launch, primitive
from .common import aten, blocks, computed_in, fixed, layout
from .elementwise_kernels import power_by_squaring

prims = torch.ops.prims

_BLOCK = 512


def _promoted(a: Any, b: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    """Two tensors or numbers as tensors in the dtype that eager computes in, and the result's."""
    dtype = _result_type(a, b)
    device, wide = (a if isinstance(a, Tensor) else b).device, computed_in(dtype)
    x, y = (
        v.to(dtype).to(wide)
        if isinstance(v, Tensor)
        else torch.full((), v, dtype=wide, device=device)
        for v in (a, b)
    )
    return x, y, dtype


def _result_type(a: Any, b: Any) -> torch.dtype:
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0}
    return torch.result_type(*(stand_ins.get(type(v), v) for v in (a, b)))


@decomposes(aten.neg.default, prims.neg.default)
def _negate(x: Tensor) -> Any:
    """Triton computes 0 - x, which loses the sign of a zero."""
    return x * -1.0 if x.is_floating_point() else NotImplemented


@decomposes(prims.iota.default)
def _iota(length: Any, *, start: Any, step: Any, dtype: torch.dtype, **others: Any) -> Any:
    """Inductor would compute start + i * step in the 32 bits that it uses for indices."""
    if isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1):
        return NotImplemented
    counts = prims.iota(length, start=0, step=1, dtype=torch.int64, **others)
    return (counts * step + start).to(dtype)


# Inductor knows these only under ATen's names.
for _name in ("floor", "mul", "pow", "round", "where"):
    decomposes(getattr(prims, _name).default)(getattr(torch, _name))


@decomposes(aten.frac.default)
def _fraction(x: Tensor) -> Any:
    return x - x.trunc()


@decomposes(aten.softshrink.default)
def _shrink(x: Tensor, lambd: float = 0.5) -> Any:
    """PyTorch's Python form gives -0.0 for a small negative value."""
    edge = x.new_full((), lambd)
    return torch.where(x.abs() <= edge, 0.0, torch.where(x > edge, x - edge, x + edge))


@decomposes(aten.frexp.Tensor)
def _mantissa_and_exponent(x: Tensor) -> Any:
    """Inductor's exponent is wrong for NaN and the infinities."""
    wide = x.double()
    tiny = wide.abs() < torch.finfo(torch.float64).tiny
    bits = torch.where(tiny, wide * 2.0**64, wide).view(torch.int64)
    exponent = ((bits >> 52) & 0x7FF) - 1022 - 64 * tiny
    mantissa = ((bits & ~(0x7FF << 52)) | (1022 << 52)).view(torch.float64)
    regular = x.isfinite() & (x != 0)
    return torch.where(regular, mantissa.to(x.dtype), x), torch.where(regular, exponent, 0).int()


@decomposes(aten.signbit.default, prims.signbit.default)
def _sign_bit(x: Tensor) -> Any:
    if not x.is_floating_point():
        return x < 0
    return x.view(torch.int64) < 0 if x.dtype == torch.float64 else x.float().view(torch.int32) < 0


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(a: Any, b: Any) -> Any:
    """Triton's % on floats is not exact."""
    x, y, dtype = _promoted(a, b)
    x, y = (v.to(dtype).to(v.dtype) for v in (x, y))  # here eager rounds a number to 16 bits too
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((y < 0) != (rest < 0)), rest + y, rest).to(dtype)


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode != "floor" or not _result_type(a, b).is_floating_point:
        return NotImplemented
    # Python's floor division. The floor of the rounded quotient would give 10 for 1 // 0.1.
    x, y, dtype = _promoted(a, b)
    rest = torch.fmod(x, y)
    quotient = (x - rest) / y
    quotient = torch.where((rest != 0) & ((y < 0) != (rest < 0)), quotient - 1, quotient)
    whole = quotient.floor()
    whole = torch.where(quotient - whole > 0.5, whole + 1, whole)
    whole = torch.where(quotient == 0, torch.copysign(torch.zeros_like(whole), x / y), whole)
    return torch.where(y == 0, x / y, whole).to(dtype)


@decomposes(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(a: Any, b: Any) -> Any:
    """Inductor has no integer powers, except for constant exponents."""
    if _result_type(a, b).is_floating_point or (type(b) is int and b >= 0):
        return NotImplemented
    base, exponent, dtype = _promoted(a, b)
    if dtype == torch.bool:
        return base | ~exponent
    return integer_power(*torch.broadcast_tensors(base, exponent))


@primitive
def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    result = base.new_empty(base.shape)
    count, sizes = result.numel(), layout(result)[0]
    strides = fixed(layout(base)[1]), fixed(layout(exponent)[1])
    grid = (blocks(count, _BLOCK),)
    launch(power_by_squaring, grid, result, base, exponent, count, fixed(sizes), *strides, _BLOCK)
    return result


def _shift(a: Any, b: Any, left: bool) -> Tensor:
    """A shift by a negative count, or by the width or more, is undefined in Triton."""
    x, count, dtype = _promoted(a, b)
    fits = (count >= 0) & (count < 8 * dtype.itemsize)
    shifted = (aten.__lshift__ if left else aten.__rshift__).Tensor(x, count)
    return torch.where(fits, shifted, 0 if left or not dtype.is_signed else -(x < 0).to(dtype))


for _packet, _left in ((aten.bitwise_left_shift, True), (aten.bitwise_right_shift, False)):
    _overloads = (_packet.Tensor, _packet.Tensor_Scalar, _packet.Scalar_Tensor)
    decomposes(*_overloads)(functools.partial(_shift, left=_left))
