# mypy: allow-untyped-defs, allow-incomplete-defs
"""Functions related to the gamma function. They compute in float64, whatever they are given."""

import functools
import math
from fractions import Fraction

import triton
import triton.language as tl
from triton.language.extra import libdevice

_PI = tl.constexpr(math.pi)
_EULER = tl.constexpr(0.5772156649015329)
_EPSILON = tl.constexpr(2.0**-53)


@functools.cache
def _bernoulli(n):
    if n == 0:
        return Fraction(1)
    return -sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n)) / (n + 1)


_EVEN_BERNOULLI = tl.constexpr(tuple(float(_bernoulli(2 * k)) for k in range(13)))
# Riemann's zeta function at 2 to 8: the terms below 1000, and Euler-Maclaurin for the rest.
_ZETA = tl.constexpr(
    tuple(
        math.fsum(n**-k for n in range(1, 1000)) + 1000**-k * (1000 / (k - 1) + 0.5 + k / 12000)
        for k in range(2, 9)
    )
)


@triton.jit
def any_of(mask):
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def digamma(x, unused):
    x = x.to(tl.float64)
    # Reflect negative arguments, then step up to where the asymptotic series is accurate.
    z = tl.where(x < 0, 1 - x, x)
    total = tl.where(x < 0, -1 / libdevice.tan((x - libdevice.rint(x)) * _PI) * _PI, 0)
    for _ in range(10):
        total = tl.where(z < 10, total - 1 / z, total)
        z = tl.where(z < 10, z + 1, z)
    series = tl.zeros_like(z)
    for k in tl.static_range(8, 0, -1):
        series = (series + _EVEN_BERNOULLI[k] / (2 * k)) * (1 / (z * z))
    total += libdevice.log(z) - 0.5 / z - series
    return tl.where((x < 0) & (x == libdevice.floor(x)), float("nan"), total)


@triton.jit
def zeta(s, q):
    """Hurwitz's zeta function: the first terms of its sum, and Euler-Maclaurin for the rest."""
    s, q = s.to(tl.float64), q.to(tl.float64)
    pole = (q <= 0) & (q == libdevice.floor(q))
    undefined = (q <= 0) & (s != libdevice.floor(s))
    total, a = libdevice.pow(q, -s), q
    last = total
    unsettled = ~(s <= 1) & ~pole & ~undefined
    stepping = unsettled
    while any_of(stepping):
        a = tl.where(stepping, a + 1, a)
        last = libdevice.pow(a, -s)
        total = tl.where(stepping, total + last, total)
        unsettled &= ~(tl.abs(last) < total * _EPSILON)
        stepping &= unsettled & ((a < 10) | (a - q < 10)) & (a + 1 != a)

    rest = last * a / (s - 1) - 0.5 * last
    factor = last * s / (2 * a)
    for k in tl.static_range(1, 13):
        rest += factor * _EVEN_BERNOULLI[k]
        factor *= (s + (2 * k - 1)) * (s + 2 * k) / (a * a * ((2 * k + 1) * (2 * k + 2)))
    total = tl.where(unsettled, total + rest, total)
    total = tl.where(pole, float("inf"), tl.where(undefined, float("nan"), total))
    return tl.where(s == 1, float("inf"), tl.where(s < 1, float("nan"), total))


@triton.jit
def trigamma(x, unused):
    # PyTorch takes this sine in the input's precision, so the poles are large but finite.
    sine = libdevice.sin(x * _PI).to(tl.float64)
    z = tl.where(x < 0.5, 1 - x.to(tl.float64), x.to(tl.float64))
    value = tl.where(z == float("inf"), 0, zeta(tl.zeros_like(z) + 2, z))
    return tl.where(x < 0.5, 1 / (sine * sine) * _PI * _PI - value, value)


@triton.jit
def polygamma(x, n):
    """For n of at least 2."""
    n = n.to(tl.float64)
    value = libdevice.exp(libdevice.lgamma(n + 1)) * zeta(n + 1, x)
    return tl.where(n.to(tl.int64) % 2 == 1, value, -value)


@triton.jit
def _lower_series(a, x, going):
    """The sum over n of x**n / ((a + 1) ... (a + n))."""
    term = tl.zeros_like(a) + 1
    total = term
    while any_of(going):
        a += 1
        term *= x / a
        total += term
        going &= term > total * _EPSILON
    return total


@triton.jit
def _upper_fraction(a, x, going):
    """Legendre's continued fraction for the upper function, by Lentz's method."""
    b = x + 1 - a
    c, d = tl.zeros_like(x) + float("inf"), 1 / b
    total, n = d, tl.zeros_like(x)
    while any_of(going):
        n += 1
        b += 2
        d = 1 / (n * (a - n) * d + b)
        c = b + n * (a - n) / c
        total = tl.where(going, total * c * d, total)
        going &= (tl.abs(c * d - 1) > 8 * _EPSILON) & (n < 2000)
    return total


@triton.jit
def _for_large_a(a, x, UPPER: tl.constexpr):
    """Temme's uniform expansion, to its second term."""
    mu = (x - a) / a
    eta = libdevice.sqrt(2 * tl.abs(mu - libdevice.log1p(mu)))
    eta = tl.where(mu < 0, -eta, eta)
    second = 1 / (eta * eta * eta) - 1 / (mu * mu * mu) - 1 / (mu * mu) - 1 / (12 * mu)
    near = (((eta / 2835 + 1 / 864) * eta - 2 / 135) * eta + 1 / 12) * eta - 1 / 3
    terms = tl.where(
        tl.abs(eta) < 0.01, near - (eta / 288 + 1 / 540) / a, 1 / mu - 1 / eta + second / a
    )
    rest = libdevice.exp(-0.5 * a * eta * eta) / libdevice.sqrt(2 * a * _PI) * terms
    sign: tl.constexpr = 1 if UPPER else -1
    return 0.5 * libdevice.erfc(sign * eta * libdevice.sqrt(a / 2)) + sign * rest


@triton.jit
def _upper_for_tiny_a(a, x):
    """One minus the lower function would cancel here, so this works with its logarithm."""
    term, total = tl.zeros_like(x) + 1, tl.zeros_like(x)
    for n in range(1, 20):
        term *= -x / n
        total += term / (a + n)
    log_factorial = tl.zeros_like(a)  # by its Taylor series, as 1 + a would round
    for k in tl.static_range(8, 1, -1):
        log_factorial = (log_factorial + _ZETA[k - 2] / k) * -a
    log_factorial = (log_factorial + _EULER) * -a
    return -libdevice.expm1(a * libdevice.log(x) - log_factorial + libdevice.log1p(a * total))


@triton.jit
def _incomplete_gamma(a, x, UPPER: tl.constexpr):
    a, x = a.to(tl.float64), x.to(tl.float64)
    ordinary = (a > 0) & (a <= 1e4) & (x > 0) & (x < float("inf"))
    below = x < a + 1
    series = _lower_series(a, x, ordinary & below)
    fraction = _upper_fraction(a, x, ordinary & ~below)
    scale = libdevice.exp(a * libdevice.log(x) - x - libdevice.lgamma(a + 1))
    direct = scale * tl.where(below, series, a * fraction)
    value = tl.where(below != UPPER, direct, 1 - direct)
    if UPPER:
        value = tl.where(below & (a < 0.01), _upper_for_tiny_a(a, x), value)
    value = tl.where(a > 1e4, _for_large_a(a, x, UPPER), value)

    empty = (x == 0) | (a == float("inf"))  # the lower function is 0
    full = (x == float("inf")) | ((a == 0) & (x > 0))
    value = tl.where(empty | full, (full != UPPER).to(tl.float64), value)
    undefined = (a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | (empty & full)
    return tl.where(undefined, float("nan"), value)


@triton.jit
def igamma(a, x):
    return _incomplete_gamma(a, x, False)


@triton.jit
def igammac(a, x):
    return _incomplete_gamma(a, x, True)
