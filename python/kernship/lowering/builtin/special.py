"""Elementwise functions that Inductor lacks, or computes unlike eager at the edges."""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..primitives import decomposes, launch, primitive
from . import bessel_kernels as bessel
from . import gamma_kernels as gamma
from . import special_kernels as special
from .common import aten, blocks, fixed, layout

_BLOCK = 128

# By operator, the device function of two operands and its compile-time options.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "digamma": (gamma.digamma,),
    "igamma": (gamma.igamma,),
    "igammac": (gamma.igammac,),
    "special_zeta": (gamma.zeta,),
    "special_ndtri": (special.ndtri,),
    "special_airy_ai": (bessel.airy_ai,),
    "i0": (bessel.growing, 0),
    "special_i1": (bessel.growing, 1),
    "special_modified_bessel_i0": (bessel.growing, 0),
    "special_modified_bessel_i1": (bessel.growing, 1),
    "special_bessel_j0": (bessel.oscillating, "j0"),
    "special_bessel_j1": (bessel.oscillating, "j1"),
    "special_bessel_y0": (bessel.oscillating, "y0"),
    "special_bessel_y1": (bessel.oscillating, "y1"),
    "special_i0e": (bessel.i0e,),
    "special_i1e": (bessel.i1e,),
    "special_modified_bessel_k0": (bessel.modified_bessel_k0,),
    "special_modified_bessel_k1": (bessel.modified_bessel_k1,),
    "special_scaled_modified_bessel_k0": (bessel.scaled_modified_bessel_k0,),
    "special_scaled_modified_bessel_k1": (bessel.scaled_modified_bessel_k1,),
    "special_spherical_bessel_j0": (bessel.spherical_bessel_j0,),
    "special_chebyshev_polynomial_t": (special.chebyshev, "t", False, 6),
    "special_chebyshev_polynomial_u": (special.chebyshev, "u", False, 8),
    "special_chebyshev_polynomial_v": (special.chebyshev, "v", False, 8),
    "special_chebyshev_polynomial_w": (special.chebyshev, "w", False, 8),
    "special_shifted_chebyshev_polynomial_t": (special.chebyshev, "t", True, 6),
    "special_shifted_chebyshev_polynomial_u": (special.chebyshev, "u", True, 6),
    "special_shifted_chebyshev_polynomial_v": (special.chebyshev, "v", True, 6),
    "special_shifted_chebyshev_polynomial_w": (special.chebyshev, "w", True, 4),
    "special_hermite_polynomial_h": (special.hermite, "hermite_h"),
    "special_hermite_polynomial_he": (special.hermite, "hermite_he"),
    "special_laguerre_polynomial_l": (special.laguerre,),
    "special_legendre_polynomial_p": (special.legendre,),
}
# Those whose operators have decompositions of their own below.
_OTHERS = {"gcd": (special.gcd,), "trigamma": (gamma.trigamma,), "polygamma": (gamma.polygamma,)}


@primitive
def special_function(name: str, a: Tensor, b: Tensor) -> Tensor:
    """Apply a function to operands of one shape and dtype. A unary function ignores `b`."""
    function, *options = (_FUNCTIONS | _OTHERS)[name]
    out = a.new_empty(a.shape)
    launch(
        special.kernship_elementwise,
        (blocks(out.numel(), _BLOCK),),
        *(a, b, out, out.numel(), *map(fixed, (*layout(a), layout(b)[1]))),
        tuple(map(tl.constexpr, options)),
        FUNCTION=function,
        BLOCK=_BLOCK,
        enable_reflect_ftz=False,
    )
    return out


def _apply(name: str, dtype: torch.dtype, a: Any, b: Any) -> Tensor:
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    device = max(tensors, key=Tensor.dim).device
    operands = (
        x.to(device, dtype)
        if isinstance(x, Tensor)
        else torch.scalar_tensor(x, dtype=dtype, device=device)
        for x in (a, b)
    )
    out: Tensor = special_function(name, *torch.broadcast_tensors(*operands))
    return out


def _as_float(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _of_floats(name: str, *operands: Any) -> Tensor:
    a, b = operands[0], operands[-1]
    return _apply(name, _as_float(torch.result_type(a, b)), a, b)


def _register(name: str) -> None:
    packet = getattr(aten, name)
    overloads = [getattr(packet, each) for each in packet.overloads() if not each.endswith("out")]
    decomposes(*overloads)(functools.partial(_of_floats, name))


for _name in _FUNCTIONS:
    _register(_name)


@decomposes(aten.polygamma.default)
def polygamma(n: int, x: Tensor) -> Tensor:
    dtype = _as_float(x.dtype)
    if n < 2:
        return _apply(("digamma", "trigamma")[n], dtype, x, x)
    return _apply("polygamma", torch.float64, x.to(dtype), n).to(dtype)


@decomposes(aten.gcd.default)
def gcd(a: Tensor, b: Tensor) -> Tensor:
    return _apply("gcd", torch.result_type(a, b), a, b)


@decomposes(aten.lcm.default)
def lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = gcd(a, b)
    wide = torch.promote_types(divisor.dtype, torch.int32)  # as C++ multiplies them
    a, b, by = (x.to(divisor.dtype).to(wide) for x in (a, b, divisor))
    return (a.div(torch.where(by == 0, 1, by), rounding_mode="trunc") * b).abs().to(divisor.dtype)
