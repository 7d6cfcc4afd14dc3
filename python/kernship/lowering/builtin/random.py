"""The random operators of `tracing/seeded.py`, in terms of draws that Inductor can fuse."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...tracing import seeded
from ..primitives import CannotLowerError, decomposes, launch, primitive
from . import random_kernels
from .common import computed_in, require
from .random_internals import draw_floats, draw_integers

type _Shape = Sequence[Any]

_MAX_DRAWS = 2**32  # Inductor numbers the draws of one seed with 32 bits
_BLOCK = 128
_INVALID_WEIGHTS = (
    "invalid multinomial distribution: the probability tensor contains either inf, nan or an "
    "element < 0, or its sum is 0"
)


def _checked(sizes: _Shape) -> list[Any]:
    if math.prod(sizes) > _MAX_DRAWS:
        raise CannotLowerError("draws more than 2**32 numbers at once; draw them in parts")
    return [*sizes]


def _unit(seed: Tensor, sizes: _Shape, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), in the precision in which results of `dtype` are computed."""
    if dtype == torch.float64:
        return draw_integers(0, 2**53, _checked(sizes), seed).to(dtype) * 2.0**-53
    return draw_floats(_checked(sizes), seed, "rand")


def _standard_exponential(seed: Tensor, sizes: _Shape, dtype: torch.dtype) -> Tensor:
    """It is never 0, even in `dtype`, since samplers divide by it and take its logarithm."""
    least = {torch.float16: 2.0**-24, torch.float64: 2.0**-54}.get(dtype, 2.0**-32)
    return -torch.log1p(-_unit(seed, sizes, dtype).clamp_min(least))


def _standard_normal(seed: Tensor, sizes: _Shape, dtype: torch.dtype) -> Tensor:
    if dtype != torch.float64:
        return draw_floats(_checked(sizes), seed, "randn")
    # The Box-Muller transform. Philox gives unrelated numbers for any two different seeds.
    radius = torch.sqrt(2 * _standard_exponential(seed, sizes, dtype))
    return radius * torch.cos(math.tau * _unit(~seed, sizes, dtype))


@decomposes(seeded.uniform)
def _uniform(seed: Tensor, sizes: _Shape, dtype: torch.dtype, low: float, high: float) -> Tensor:
    unit = _unit(seed, sizes, dtype)
    if (low, high) == (0, 1) and unit.dtype == dtype:
        return unit
    value = unit * (high - low) + low
    # What would round up to the open end becomes the other end, as in eager.
    limit = high if unit.dtype == dtype else high - _gap_below(high, dtype) / 2
    return torch.where(value >= limit, low, value).to(dtype)


def _gap_below(number: float, dtype: torch.dtype) -> float:
    """The distance from a value of `dtype` to the next lower one."""
    limits, (_, exponent) = torch.finfo(dtype), math.frexp(math.nextafter(number, -math.inf))
    return max(2.0 ** (exponent - 1), limits.tiny) * limits.eps


@decomposes(seeded.integers)
def _integers(seed: Tensor, sizes: _Shape, dtype: torch.dtype, low: int, high: int) -> Tensor:
    return draw_integers(low, high, _checked(sizes), seed).to(dtype)


@decomposes(seeded.normal)
def _normal(seed: Tensor, sizes: _Shape, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return (_standard_normal(seed, sizes, dtype) * std + mean).to(dtype)


@decomposes(seeded.normal_of)
def _normal_of(seed: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    require(std >= 0, "normal expects all elements of std >= 0.0")
    return (_standard_normal(seed, std.shape, dtype) * std).to(dtype)


@decomposes(seeded.log_normal)
def _log_normal(seed: Tensor, sizes: _Shape, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return torch.exp(_standard_normal(seed, sizes, dtype) * std + mean).to(dtype)


@decomposes(seeded.cauchy)
def _cauchy(seed: Tensor, sizes: _Shape, dtype: torch.dtype, median: float, sigma: float) -> Tensor:
    unit = _unit(seed, sizes, dtype)
    margin = torch.finfo(unit.dtype).eps  # keeps the angle on this side of the tangent's poles
    angle = math.pi * (unit.clamp(margin, 1 - margin) - 0.5)
    return (torch.tan(angle) * sigma + median).to(dtype)


@decomposes(seeded.exponential)
def _exponential(seed: Tensor, sizes: _Shape, dtype: torch.dtype, rate: float) -> Tensor:
    return (_standard_exponential(seed, sizes, dtype) * (1 / rate)).to(dtype)


@decomposes(seeded.geometric)
def _geometric(seed: Tensor, sizes: _Shape, dtype: torch.dtype, p: float) -> Tensor:
    trials = _standard_exponential(seed, sizes, dtype) * (-1 / math.log1p(-p))
    return torch.ceil(trials).to(dtype)


@decomposes(seeded.bernoulli)
def _bernoulli(seed: Tensor, sizes: _Shape, dtype: torch.dtype, p: float) -> Tensor:
    return (_unit(seed, sizes, dtype) < p).to(dtype)


@decomposes(seeded.bernoulli_of)
def _bernoulli_of(seed: Tensor, p: Tensor, dtype: torch.dtype) -> Tensor:
    require((p >= 0) & (p <= 1), "bernoulli expects probabilities from 0 to 1")
    unit = _unit(seed, p.shape, p.dtype)
    return (unit < p.to(unit.dtype)).to(dtype)


@decomposes(seeded.multinomial)
def _multinomial(seed: Tensor, weights: Tensor, count: int, replacement: bool) -> Tensor:
    weights = weights.to(computed_in(weights.dtype))
    valid = (weights >= 0) & (weights < math.inf)
    single = isinstance(count, int) and count == 1
    # Each category arrives after an exponential time, and the first to arrive are drawn.
    scores = weights / _standard_exponential(seed, weights.shape, weights.dtype)
    if single and weights.dtype == torch.float32:
        return _highest(scores, valid)
    largest = torch.where(valid, weights, math.nan).amax(-1, keepdim=True)
    require(largest > 0, _INVALID_WEIGHTS)
    if replacement and not single:
        return _with_replacement(seed, torch.where(largest > 0, weights / largest, 1), count)
    return scores.argmax(-1, keepdim=True) if single else scores.topk(count).indices


def _highest(scores: Tensor, valid: Tensor) -> Tensor:
    """The argmax of float32 scores, and the check of their rows, as one maximum of integers.

    Inductor shares a long row's maximum among many blocks, and leaves an argmax to one.
    """
    invalid = 2**31 - 1
    bits = torch.where(valid, scores.view(torch.int32), invalid)  # they ascend as the floats do
    index = torch.arange(scores.shape[-1], device=scores.device)
    best = (bits.to(torch.int64) * 2**32 + index).amax(-1, keepdim=True)
    require((best >= 2**32) & (best < invalid * 2**32), _INVALID_WEIGHTS)
    return best & invalid


def _with_replacement(seed: Tensor, shares: Tensor, count: int) -> Tensor:
    """Inverts the distribution function. `shares` are at most 1, in rows of at most 2**24."""
    # A parallel sum of floats does not always ascend, and could select a category of weight 0.
    ends = (shares * 2.0**38).to(torch.int64).cumsum(-1)
    total = ends[..., -1:]
    unit = _unit(seed, [*shares.shape[:-1], count], torch.float64)
    points = torch.minimum((unit * total).to(torch.int64), total - 1)
    return torch.searchsorted(ends, points, right=True)


# Rejection sampling needs a loop, and so kernels of our own.


def _sample(kernel: Any, seed: Tensor, *parameters: Tensor) -> Tensor:
    result = torch.empty(parameters[0].shape, dtype=torch.float64, device=seed.device)
    grid = ((result.numel() + _BLOCK - 1) // _BLOCK,)
    strides = [tensor.stride(0) for tensor in parameters]
    launch(kernel, grid, seed, result, result.numel(), *parameters, *strides, BLOCK=_BLOCK)
    return result


@primitive
def sample_poisson(seed: Tensor, rate: Tensor) -> Tensor:
    return _sample(random_kernels.kernship_poisson, seed, rate)


@primitive
def sample_gamma(seed: Tensor, alpha: Tensor) -> Tensor:
    return _sample(random_kernels.kernship_gamma, seed, alpha)


@primitive
def sample_binomial(seed: Tensor, count: Tensor, p: Tensor) -> Tensor:
    return _sample(random_kernels.kernship_binomial, seed, count, p)


@decomposes(seeded.poisson)
def _poisson(seed: Tensor, rate: Tensor) -> Tensor:
    require(rate >= 0, "invalid Poisson rate, expected rate to be non-negative")
    counts: Tensor = sample_poisson(seed, rate.flatten())
    return counts.view(rate.shape).to(rate.dtype)


@decomposes(seeded.gamma)
def _gamma(seed: Tensor, alpha: Tensor) -> Tensor:
    values: Tensor = sample_gamma(seed, alpha.flatten()).view(alpha.shape)
    return values.clamp_min(torch.finfo(alpha.dtype).tiny).to(alpha.dtype)


@decomposes(seeded.binomial)
def _binomial(seed: Tensor, count: Tensor, p: Tensor) -> Tensor:
    successes: Tensor = sample_binomial(seed, count.flatten(), p.flatten())
    return successes.view(count.shape).to(count.dtype)
