# mypy: allow-untyped-defs, allow-incomplete-defs
"""Bessel and Airy functions. Most compute in float64, whatever they are given."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .gamma_kernels import any_of

_PI = tl.constexpr(math.pi)
_EULER = tl.constexpr(0.5772156649015329)
_AIRY_AT_ZERO = tl.constexpr(3 ** (-2 / 3) / math.gamma(2 / 3))
_AIRY_SLOPE_AT_ZERO = tl.constexpr(-(3 ** (-1 / 3)) / math.gamma(1 / 3))


@triton.jit
def _scaled_i(x, ORDER: tl.constexpr):
    """exp(-x) I(x) for x >= 0. Far out, where I overflows, it is the asymptotic series."""
    near = libdevice.cyl_bessel_i0(x) if ORDER == 0 else libdevice.cyl_bessel_i1(x)
    term = 1 / (libdevice.sqrt(x) * (2 * _PI) ** 0.5)
    far = term
    for k in range(1, 10):
        term *= ((2 * k - 1) * (2 * k - 1) - 4 * ORDER) / (8 * k * x)
        far += term
    return tl.where(x > 100, far, near * libdevice.exp(-x))


@triton.jit
def i0e(x, unused):
    return _scaled_i(tl.abs(x).to(tl.float64), 0)


@triton.jit
def i1e(x, unused):
    value = _scaled_i(tl.abs(x).to(tl.float64), 1)
    return tl.where(x < 0, value * -1, value)


@triton.jit
def growing(x, unused, ORDER: tl.constexpr):
    """I(x). As in PyTorch, it overflows when exp(|x|) does, and is NaN at infinity."""
    return libdevice.exp(tl.abs(x)) * (i0e(x, unused) if ORDER == 0 else i1e(x, unused))


@triton.jit
def oscillating(x, unused, NAME: tl.constexpr):
    """J(x) or Y(x). As in PyTorch, it is NaN at infinity."""
    if NAME == "j0":
        value = libdevice.j0(x)
    elif NAME == "j1":
        value = libdevice.j1(x)
    elif NAME == "y0":
        value = libdevice.y0(x)
    else:
        value = libdevice.y1(x)
    return tl.where(tl.abs(x) == float("inf"), float("nan"), value)


@triton.jit
def _k_integral(x, going, ORDER: tl.constexpr):
    """exp(x) K(x), as the integral of exp(-x (cosh t - 1)) cosh(ORDER t) over t > 0.

    The trapezoidal rule converges geometrically on it.
    """
    step = 0.5 / libdevice.sqrt(x + 6.25)
    total, t = tl.zeros_like(x) + 0.5, step
    while any_of(going):
        half = libdevice.sinh(t / 2)
        term = libdevice.exp(-2 * (x * half * half)) * libdevice.cosh(ORDER * t)
        total = tl.where(going, total + term, total)
        going &= term > 1e-17 * total
        t += step
    return total * step


@triton.jit
def _scaled_k(x, ORDER: tl.constexpr):
    x = x.to(tl.float64)
    leading = -libdevice.log(x / 2) - _EULER if ORDER == 0 else 1 / x
    integral = _k_integral(x, (x >= 1e-9) & (x < float("inf")), ORDER)
    value = tl.where(x < 1e-9, leading * (1 + x), integral)
    return tl.where(x == 0, float("inf"), tl.where(x < 0, float("nan"), value))


@triton.jit
def scaled_modified_bessel_k0(x, unused):
    return _scaled_k(x, 0)


@triton.jit
def scaled_modified_bessel_k1(x, unused):
    return _scaled_k(x, 1)


@triton.jit
def modified_bessel_k0(x, unused):
    return _scaled_k(x, 0) * libdevice.exp(-x.to(tl.float64))


@triton.jit
def modified_bessel_k1(x, unused):
    return _scaled_k(x, 1) * libdevice.exp(-x.to(tl.float64))


@triton.jit
def spherical_bessel_j0(x, unused):
    x = x.to(tl.float64)
    return tl.where(x == 0, 1, tl.where(tl.abs(x) == float("inf"), 0, libdevice.sin(x) / x))


@triton.jit
def airy_ai(x, unused):
    x = x.to(tl.float64)
    root = libdevice.sqrt(tl.abs(x))
    zeta = 2 * tl.abs(x) * root / 3

    # Near zero, the Taylor series.
    even, odd = tl.zeros_like(x) + _AIRY_AT_ZERO, x * _AIRY_SLOPE_AT_ZERO
    near = even + odd
    for k in range(3, 120, 3):
        even *= x * x * x / (k * (k - 1))
        odd *= x * x * x / (k * (k + 1))
        near += even + odd

    # To the right, by way of the Bessel function K of order 1/3.
    integral = _k_integral(zeta, (x > 2) & (x < 200), 1 / 3)
    right = tl.where(x < 200, root / (_PI * 3**0.5) * libdevice.exp(-zeta) * integral, 0)

    # To the left, the asymptotic series. Each term's phase is a quarter turn behind the last's.
    wave, lagging = libdevice.cos(zeta - _PI / 4), libdevice.sin(zeta - _PI / 4)
    term, left = tl.zeros_like(x) + 1, wave
    for k in range(1, 24):
        term *= ((6 * k - 5) * (6 * k - 1)) / (72 * k * zeta)
        wave, lagging = lagging, -wave
        left += term * wave
    left /= libdevice.sqrt(root * _PI)

    value = tl.where(x > 2, right, tl.where(x < -7, left, near))
    return tl.where(tl.abs(x) == float("inf"), float("nan"), value)
