# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernel that applies a function to each element, with orthogonal polynomials and others."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .common import unspecialised
from .common_kernels import block_indices, offset_of, widened
from .gamma_kernels import any_of


@unspecialised
def kernship_elementwise(
    a,
    b,
    out,
    count: tl.int64,
    sizes,
    a_strides,
    b_strides,
    constants,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = block_indices(BLOCK)
    first = widened(tl.load(a + offset_of(index, sizes, a_strides), index < count, 1))
    second = widened(tl.load(b + offset_of(index, sizes, b_strides), index < count, 1))
    value = FUNCTION(first, second, *constants)
    tl.store(out + index, value.to(first.dtype), index < count)


@triton.jit
def ndtri(p, unused):
    return libdevice.normcdfinv(p.to(tl.float64))


@triton.jit
def gcd(a, b):
    a, b = tl.abs(a), tl.abs(b)
    while any_of(a != 0):
        # Dividing the lowest integer by -1 overflows, and the remainder by 1 is the same.
        rest = b % tl.where((a == 0) | (a.to(tl.int64) == -1), 1, a)
        a, b = rest, tl.where(a != 0, a, b)
    return b


@triton.jit
def _recurrence(x, first, n, FAMILY: tl.constexpr):
    """The polynomial of degree `n`, from those of degree 0 and 1, which are 1 and `first`."""
    before, value, degree = tl.zeros_like(x) + 1, first, tl.zeros_like(n) + 1
    going = (degree < n) & (value == value)
    while any_of(going):
        k = degree.to(x.dtype)
        if FAMILY == "chebyshev":
            after = (x + x) * value - before
        elif FAMILY == "hermite_h":
            after = (x + x) * value - 2 * k * before
        elif FAMILY == "hermite_he":
            after = x * value - k * before
        elif FAMILY == "laguerre":
            after = _over((2 * k + (1 - x)) * value - k * before, k + 1)
        else:
            after = _over((2 * k + 1) * x * value - k * before, k + 1)
        before, value = value, tl.where(going, after, value)
        degree += 1
        going &= (degree < n) & (value == value)
    return tl.where(n == 0, 1, value)


@triton.jit
def _over(a, b):
    """An exactly rounded quotient, which Triton's own is not for float32."""
    return (a.to(tl.float64) / b.to(tl.float64)).to(a.dtype)


@triton.jit
def chebyshev(x, degree, KIND: tl.constexpr, SHIFTED: tl.constexpr, STEPS: tl.constexpr):
    """Inside (-1, 1), a degree above STEPS takes the trigonometric form, as in PyTorch."""
    n = degree.to(tl.int64)
    k = n.to(x.dtype)
    if SHIFTED:
        x = x + x - 1
    angle = libdevice.acos(x)
    sign = (1 - 2 * (n & 1)).to(x.dtype)
    if KIND == "t":
        first, at_one, at_minus_one = x, tl.zeros_like(x) + 1, sign
        inside = libdevice.cos(k * angle)
    elif KIND == "u":
        first, at_one, at_minus_one = x + x, k + 1, sign * (k + 1)
        inside = libdevice.sin((k + 1) * angle) / libdevice.sin(angle)
    elif KIND == "v":
        first, at_one, at_minus_one = x + x - 1, tl.zeros_like(x) + 1, sign * (2 * k + 1)
        inside = libdevice.cos((k + 0.5) * angle) / libdevice.cos(angle / 2)
        inside = tl.where(libdevice.sin(angle / 2) == 1, at_minus_one, inside)
    else:
        first, at_one, at_minus_one = x + x + 1, 2 * k + 1, sign
        inside = libdevice.sin((k + 0.5) * angle) / libdevice.sin(angle / 2)
        inside = tl.where(libdevice.cos(angle / 2) == 1, sign if SHIFTED else at_one, inside)
    closed = (tl.abs(x) == 1) | ((tl.abs(x) < 1) & (n > STEPS))
    stepped = _recurrence(x, first, tl.where(closed, 0, n), "chebyshev")
    value = tl.where(x == 1, at_one, tl.where(x == -1, at_minus_one, inside))
    return tl.where(n < 0, 0, tl.where(closed, value, stepped))


@triton.jit
def hermite(x, degree, FAMILY: tl.constexpr):
    LIMIT: tl.constexpr = 512 if x.dtype == tl.float64 else 128  # PyTorch gives NaN above it
    n = degree.to(tl.int64)
    value = _recurrence(x, x + x if FAMILY == "hermite_h" else x, tl.minimum(n, LIMIT), FAMILY)
    return tl.where(n < 0, 0, tl.where(n > LIMIT, float("nan"), value))


@triton.jit
def laguerre(x, degree):
    n = degree.to(tl.int64)
    return tl.where(n < 0, 0, _recurrence(x, 1 - x, tl.where(x == 0, 0, n), "laguerre"))


@triton.jit
def legendre(x, degree):
    n = degree.to(tl.int64)
    return tl.where(n < 0, 0, _recurrence(x, x, tl.where(tl.abs(x) == 1, n & 1, n), "legendre"))
