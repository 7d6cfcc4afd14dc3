# mypy: allow-untyped-defs, allow-incomplete-defs
"""Samplers that loop until a candidate is accepted. They take vectors, and compute in float64."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# Bounds each loop. With valid parameters, the chance of reaching it is below 1e-30.
ROUNDS = tl.constexpr(100)


@triton.jit
def _open_unit(high, low):
    """Uniform in (0, 1), from 52 of two words' bits."""
    bits = high.to(tl.int64) << 20 | (low >> 12).to(tl.int64)
    return (bits.to(tl.float64) + 0.5) * 2.0**-52


@triton.jit
def _two_uniforms(seed, index, draw):
    """Independent for each element `index` and each value of `draw`."""
    zero = tl.zeros(index.shape, tl.uint32)
    low, high = index.to(tl.uint32), (index >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(seed, low, high, (zero + draw).to(tl.uint32), zero)
    return _open_unit(a, b), _open_unit(c, d)


@triton.jit
def _any(mask):
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _by_inversion(unit, mass, growth, decay, pending):
    """Walks up the distribution function of a count whose mean is below 10.

    `mass` is the chance of 0, and the chance of k is that of k - 1 times `growth / k - decay`.
    """
    k = tl.zeros(unit.shape, tl.float64)
    pending = pending & (unit > mass)
    rounds = 0
    while _any(pending) & (rounds < ROUNDS):
        unit -= mass
        mass *= growth / (k + 1) - decay
        k = tl.where(pending & (mass > 0), k + 1, k)
        pending = pending & (unit > mass) & (mass > 0)
        rounds += 1
    return k


@triton.jit
def kernship_poisson(seed, result, size, rates, stride, BLOCK: tl.constexpr):
    """From a rate of 10 on, this is Hörmann's transformed rejection, PTRS (1993)."""
    seed = tl.load(seed)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rate = tl.load(rates + index * stride, index < size, 0).to(tl.float64)
    first, _unused = _two_uniforms(seed, index, 0)
    counted = _by_inversion(first, tl.exp(-rate), rate, 0.0, rate < 10)
    value = tl.where(rate < 10, counted, rate)
    pending = (rate >= 10) & (rate < float("inf"))
    b = 0.931 + 2.53 * tl.sqrt(rate)
    a = -0.059 + 0.02483 * b
    draw = 1
    while _any(pending) & (draw < ROUNDS):
        u, v = _two_uniforms(seed, index, draw)
        edge = 0.5 - tl.abs(u - 0.5)
        k = tl.floor((2 * a / edge + b) * (u - 0.5) + rate + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        below = tl.log(height) <= k * tl.log(rate) - rate - libdevice.lgamma(k + 1)
        surely = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        accepted = pending & (k >= 0) & (surely | below)
        value = tl.where(accepted, k, value)
        pending = pending & ~accepted
        draw += 1
    tl.store(result + index, value, index < size)


@triton.jit
def kernship_binomial(
    seed, result, size, counts, chances, count_stride, chance_stride, BLOCK: tl.constexpr
):
    """Counts the rarer outcome. From a mean of 10 on, this is Hörmann's BTRS (1993)."""
    seed = tl.load(seed)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    n = tl.load(counts + index * count_stride, index < size, 0).to(tl.float64)
    chance = tl.load(chances + index * chance_stride, index < size, 0).to(tl.float64)
    p = tl.where(chance > 0.5, 1 - chance, chance)
    odds, mean = p / (1 - p), n * p
    first, _unused = _two_uniforms(seed, index, 0)
    none = tl.exp(n * libdevice.log1p(-p))
    counted = _by_inversion(first, none, (n + 1) * odds, odds, (p > 0) & (mean < 10))
    value = tl.where(mean < 10, counted, mean)
    pending = (n > 0) & (mean >= 10) & (mean < float("inf"))
    spread = tl.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    mode = tl.floor((n + 1) * p)
    peak = libdevice.lgamma(mode + 1) + libdevice.lgamma(n - mode + 1)
    draw = 1
    while _any(pending) & (draw < ROUNDS):
        u, v = _two_uniforms(seed, index, draw)
        edge = 0.5 - tl.abs(u - 0.5)
        k = tl.floor((2 * a / edge + b) * (u - 0.5) + mean + 0.5)
        height = v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b)
        ways = peak - libdevice.lgamma(k + 1) - libdevice.lgamma(n - k + 1)
        below = tl.log(height) <= ways + (k - mode) * tl.log(odds)
        surely = (edge >= 0.07) & (v <= 0.92 - 4.2 / b)
        accepted = pending & (k >= 0) & (k <= n) & (surely | below)
        value = tl.where(accepted, k, value)
        pending = pending & ~accepted
        draw += 1
    value = tl.where(chance >= 1, n, tl.where(chance > 0.5, n - value, value))
    tl.store(result + index, tl.where((n <= 0) | (chance <= 0), 0.0, value), index < size)


@triton.jit
def kernship_gamma(seed, result, size, alphas, stride, BLOCK: tl.constexpr):
    """Marsaglia and Tsang's method (2000). A shape below 1 is drawn as one above, and scaled."""
    seed = tl.load(seed)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    alpha = tl.load(alphas + index * stride, index < size, 1).to(tl.float64)
    first, _unused = _two_uniforms(seed, index, 0)
    scale = tl.where(alpha < 1, tl.exp(tl.log(first) / alpha), 1.0)
    d = (3 * tl.where(alpha < 1, alpha + 1, alpha) - 1) / 3
    value = d
    pending = (d > 0) & (d < float("inf"))
    draw = 1
    while _any(pending) & (draw < ROUNDS):
        radius, turn = _two_uniforms(seed, index, 2 * draw)
        u, _unused = _two_uniforms(seed, index, 2 * draw + 1)
        x = tl.sqrt(-2 * tl.log(radius)) * tl.cos(6.283185307179586 * turn)
        y = 1 + x / tl.sqrt(9 * d)
        cube = y * y * y
        accepted = pending & (y > 0) & (tl.log(u) < 0.5 * x * x + d * (1 - cube + tl.log(cube)))
        value = tl.where(accepted, d * cube, value)
        pending = pending & ~accepted
        draw += 1
    tl.store(result + index, value * scale, index < size)
