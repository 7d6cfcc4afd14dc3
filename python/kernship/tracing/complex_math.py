"""Complex arithmetic and functions, as real operators on the real and imaginary parts.

Arithmetic follows eager's formulas step by step, so that infinities and NaNs spread as they do
there. The other functions follow C99 on branch cuts and at infinities, and overflow only where
their result does.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, where


@dataclass(frozen=True)
class Parts:
    """Complex numbers, as two real tensors that broadcast together."""

    re: Tensor
    im: Tensor
    # The value, if it is a constant in the user's code.
    number: complex | None = field(default=None, kw_only=True)

    def constant(self, number: complex) -> "Parts":
        """A number in the precision of these parts."""
        return of_number(number, self.re.dtype)

    def __neg__(self) -> "Parts":
        return Parts(-self.re, -self.im)

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Parts") -> "Parts":
        return Parts(self.re - other.re, self.im - other.im)

    def __mul__(self, other: "Parts") -> "Parts":
        return bilinear(torch.mul, self, other)

    def __truediv__(self, other: "Parts") -> "Parts":
        """Smith's method, which divides by the larger part first and so avoids squaring."""
        flat = other.re.abs() >= other.im.abs()
        large, small = where(flat, other.re, other.im), where(flat, other.im, other.re)
        ratio = small / large
        scale = (large + small * ratio).reciprocal()
        a, b = self.re, self.im
        re = where(flat, a + b * ratio, a * ratio + b) * scale
        im = where(flat, b - a * ratio, b * ratio - a) * scale
        return choose(flat & (large == 0), Parts(a * math.inf, b * math.inf), Parts(re, im))

    def scaled(self, factor: Tensor | float) -> "Parts":
        return Parts(self.re * factor, self.im * factor)

    def conj(self) -> "Parts":
        return Parts(self.re, -self.im)

    def swapped(self) -> "Parts":
        """i * conj(z). It turns an odd hyperbolic function into its circular twin, and back."""
        return Parts(self.im, self.re)


def split_number(number: Any) -> tuple[Any, Any]:
    """The parts of a Python or symbolic number."""
    return (number.real, number.imag) if isinstance(number, complex) else (number, 0.0)


def of_number(number: Any, dtype: torch.dtype) -> Parts:
    re, im = (torch.full((), part, dtype=dtype) for part in split_number(number))
    return Parts(re, im, number=number if isinstance(number, int | float | complex) else None)


def bilinear(product: Any, a: Parts, b: Parts) -> Parts:
    """Extend any product of real tensors, such as `torch.mm`, to complex ones."""
    return Parts(
        product(a.re, b.re) - product(a.im, b.im), product(a.re, b.im) + product(a.im, b.re)
    )


def choose(condition: Tensor, a: Parts, b: Parts) -> Parts:
    return Parts(where(condition, a.re, b.re), where(condition, a.im, b.im))


def is_nonzero(z: Parts) -> Tensor:
    return (z.re != 0) | (z.im != 0)


def is_nan(z: Parts) -> Tensor:
    return z.re.isnan() | z.im.isnan()


def is_inf(z: Parts) -> Tensor:
    return z.re.isinf() | z.im.isinf()


def magnitude(z: Parts) -> Tensor:
    return torch.hypot(z.re, z.im)


def angle(z: Parts) -> Tensor:
    return torch.atan2(z.im, z.re)


def sgn(z: Parts) -> Parts:
    length = magnitude(z)
    return choose(length == 0, z.constant(0), z / Parts(length, torch.zeros_like(length)))


def reciprocal(z: Parts) -> Parts:
    one_infinite = (z.re.isinf() != z.im.isinf()) & ~is_nan(z)
    return choose(one_infinite, z.constant(0), z.constant(1) / z)


def _largest(z: Parts) -> Tensor:
    return torch.maximum(z.re.abs(), z.im.abs())


def _is_huge(z: Parts) -> Tensor:
    """Where 1 is lost in rounding next to z."""
    return is_inf(z) | (_largest(z) > 1 / torch.finfo(z.re.dtype).eps)


def _log_magnitude(z: Parts) -> Tensor:
    large, small = _largest(z), torch.minimum(z.re.abs(), z.im.abs())
    ratio = where(large == 0, 0.0, small / large)
    return where(is_inf(z), math.inf, large.log() + 0.5 * (ratio * ratio).log1p())


def log(z: Parts) -> Parts:
    return Parts(_log_magnitude(z), angle(z))


def log1p(z: Parts) -> Parts:
    general = log(Parts(z.re + 1, z.im))
    near_zero = 0.5 * (z.re * (z.re + 2) + z.im * z.im).log1p()
    return Parts(where(_largest(z) < 0.5, near_zero, general.re), general.im)


def _exp_times(x: Tensor, factor: Tensor) -> Tensor:
    """exp(x) * factor, which may be finite although exp(x) is not."""
    large = x > 64
    root = where(large, 0.5 * x, x).exp()
    return where(large, root * factor * root, root * factor)


def exp(z: Parts) -> Parts:
    x, y = z.re, z.im
    no_angle = x.isinf() & ~y.isfinite()
    re = _exp_times(x, where(no_angle, 1.0, y.cos()))
    im = _exp_times(x, where(no_angle & (x < 0), 1.0, y.sin()))
    return Parts(re, where(y == 0, y, im))


def expm1(z: Parts) -> Parts:
    half_sine = (0.5 * z.im).sin()
    return Parts(z.re.expm1() * z.im.cos() - 2 * half_sine * half_sine, z.re.exp() * z.im.sin())


def sqrt(z: Parts) -> Parts:
    # Scale by a power of 4, so that the sum below neither overflows nor is subnormal.
    large = _largest(z)
    root = where(large < 1, 2.0**28, torch.full_like(large, 0.5))
    scaled = z.scaled(root * root)
    major = (0.5 * (scaled.re.abs() + magnitude(scaled))).sqrt() / root
    minor = where(major == 0, 0.0, z.im.abs() / (2 * major))
    left = z.re < 0
    finite = Parts(where(left, minor, major), where(left, major, minor).copysign(z.im))
    return choose(z.im.isinf(), Parts(z.im.abs(), z.im), finite)


def _hyperbolic(x: Tensor, odd: Tensor, even: Tensor) -> tuple[Tensor, Tensor]:
    """sinh(x) * odd and cosh(x) * even, which may be finite although cosh(x) is not."""
    size = x.abs()
    return (
        where(size > 64, _exp_times(size, where(x < 0, -0.5 * odd, 0.5 * odd)), x.sinh() * odd),
        where(size > 64, _exp_times(size, 0.5 * even), x.cosh() * even),
    )


def sinh(z: Parts) -> Parts:
    x, y = z.re, z.im
    re, im = _hyperbolic(x, y.cos(), y.sin())
    return Parts(where(((x == 0) | x.isinf()) & ~y.isfinite(), x, re), where(y == 0, y, im))


def cosh(z: Parts) -> Parts:
    x, y = z.re, z.im
    im, re = _hyperbolic(x, y.sin(), y.cos())
    on_an_axis = ((x == 0) | (y == 0)) & im.isnan()
    zero = where(y == 0, where(x < 0, -y, y), x)
    return Parts(where(x.isinf() & ~y.isfinite(), math.inf, re), where(on_an_axis, zero, im))


def tanh(z: Parts) -> Parts:
    """Kahan's formula, in which nothing cancels near the poles."""
    x, y = z.re, z.im
    tangent, s = y.tan(), x.sinh()
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * s * s
    near = Parts(secant_squared * x.cosh() * s / divisor, tangent / divisor)
    decay = 4 * tangent / secant_squared * (-2 * x.abs()).exp()
    far = Parts(x.sign(), where(x.isinf(), 0.0, decay))
    is_far = x.isinf() | ((x.abs() > 20) & y.isfinite())
    result = choose(is_far, far, near)
    return Parts(where(x == 0, x, result.re), where(y == 0, y, result.im))


def _arc(z: Parts) -> tuple[Tensor, Tensor, Tensor]:
    """The real parts of asin(z) and acos(z), and the size of their imaginary parts.

    These are Kahan's formulas, from the roots of 1 - z and 1 + z.
    """
    x, y, huge = z.re, z.im.abs(), _is_huge(z)
    below, above = sqrt(Parts(1 - x, y)), sqrt(Parts(1 + x, y))
    sine = torch.atan2(x, where(huge, y, below.re * above.re + below.im * above.im))
    cosine = where(huge, torch.atan2(y, x), 2 * torch.atan2(below.re, above.re))
    sine, cosine = where(x == 0, x, sine), where(x == 0, math.pi / 2, cosine)
    height = (below.re * above.im + below.im * above.re).asinh()
    return sine, cosine, where(huge, _log_magnitude(z) + math.log(2), height)


def asin(z: Parts) -> Parts:
    sine, _, height = _arc(z)
    return Parts(sine, height.copysign(z.im))


def acos(z: Parts) -> Parts:
    _, cosine, height = _arc(z)
    return Parts(cosine, -height.copysign(z.im))


def acosh(z: Parts) -> Parts:
    _, cosine, height = _arc(z)
    return Parts(height, cosine.copysign(z.im))


def atanh(z: Parts) -> Parts:
    x, y, huge = z.re.abs(), z.im, _is_huge(z)
    to_pole, length = torch.hypot(1 - x, y), magnitude(z)
    near_pole = 0.5 * (torch.hypot(1 + x, y).log() - to_pole.log())
    re = where(to_pole < 0.5, near_pole, 0.25 * (4 * x / (to_pole * to_pole)).log1p())
    re = where(is_inf(z) | (x == 0), 0.0, where(huge, x / length / length, re))
    im = 0.5 * torch.atan2(2 * y, (1 - x) * (1 + x) - y * y)
    im = where(huge & ~y.isnan(), torch.full_like(y, math.pi / 2).copysign(y), im)
    return Parts(re.copysign(z.re), im)


def rsqrt(z: Parts) -> Parts:
    return z.constant(1) / sqrt(z)


def logaddexp(a: Parts, b: Parts) -> Parts:
    larger, smaller = choose(a.re < b.re, b, a), choose(a.re < b.re, a, b)
    # Two equal infinities have no difference. Either both terms vanish, or both are infinite.
    infinite = choose(smaller.re < 0, smaller, log(exp(a) + exp(b)))
    is_infinite = smaller.re.isinf() & (smaller.re == larger.re)
    return choose(is_infinite, infinite, log1p(exp(smaller - larger)) + larger)


def power(base: Parts, exponent: Parts) -> Parts:
    """`base ** exponent`, with eager's shortcuts for constants."""
    if base.number == 1 or exponent.number == 0:
        return base.constant(1)
    shortcuts: dict[complex | None, Any] = {
        1: lambda z: z,
        2: lambda z: z * z,
        0.5: sqrt,
        -0.5: rsqrt,
        -1: reciprocal,
    }
    if shortcut := shortcuts.get(exponent.number):
        result: Parts = shortcut(base)
        return result
    return exp(exponent * log(base))
