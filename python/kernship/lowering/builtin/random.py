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

type Sizes = Sequence[Any]

_MAX_DRAWS = 2**32  # Inductor numbers the draws of one seed with 32 bits
_BLOCK = 128


def _checked(sizes: Sizes) -> list[Any]:
    if math.prod(sizes) > _MAX_DRAWS:
        raise CannotLowerError("draws more than 2**32 numbers at once; draw them in parts")
    return [*sizes]


def _unit(seed: Tensor, sizes: Sizes, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), in the precision in which results of `dtype` are computed."""
    if dtype == torch.float64:
        return draw_integers(0, 2**53, _checked(sizes), seed).to(dtype) * 2.0**-53
    return draw_floats(_checked(sizes), seed, "rand")


def _standard_exponential(seed: Tensor, sizes: Sizes, dtype: torch.dtype) -> Tensor:
    """It is never 0, even in `dtype`, since samplers divide by it and take its logarithm."""
    least = {torch.float16: 2.0**-24, torch.float64: 2.0**-54}.get(dtype, 2.0**-32)
    return -torch.log1p(-_unit(seed, sizes, dtype).clamp_min(least))


def _standard_normal(seed: Tensor, sizes: Sizes, dtype: torch.dtype) -> Tensor:
    if dtype != torch.float64:
        return draw_floats(_checked(sizes), seed, "randn")
    # The Box-Muller transform. Philox gives unrelated numbers for any two different seeds.
    radius = torch.sqrt(2 * _standard_exponential(seed, sizes, dtype))
    return radius * torch.cos(math.tau * _unit(~seed, sizes, dtype))


@decomposes(seeded.uniform)
def _uniform(seed: Tensor, sizes: Sizes, dtype: torch.dtype, low: float, high: float) -> Tensor:
    unit = _unit(seed, sizes, dtype)
    if (low, high) == (0, 1) and unit.dtype == dtype:
        return unit
    value = (unit * (high - low) + low).to(dtype)
    return torch.where(value >= high, low, value)  # rounding can reach the open end


@decomposes(seeded.integers)
def _integers(seed: Tensor, sizes: Sizes, dtype: torch.dtype, low: int, high: int) -> Tensor:
    return draw_integers(low, high, _checked(sizes), seed).to(dtype)


@decomposes(seeded.normal)
def _normal(seed: Tensor, sizes: Sizes, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return (_standard_normal(seed, sizes, dtype) * std + mean).to(dtype)


@decomposes(seeded.normal_of)
def _normal_of(seed: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    require(std >= 0, "normal expects all elements of std >= 0.0")
    return (_standard_normal(seed, std.shape, dtype) * std).to(dtype)


@decomposes(seeded.log_normal)
def _log_normal(seed: Tensor, sizes: Sizes, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return torch.exp(_standard_normal(seed, sizes, dtype) * std + mean).to(dtype)


@decomposes(seeded.cauchy)
def _cauchy(seed: Tensor, sizes: Sizes, dtype: torch.dtype, median: float, sigma: float) -> Tensor:
    unit = _unit(seed, sizes, dtype)
    margin = torch.finfo(unit.dtype).eps  # keeps the angle on this side of the tangent's poles
    angle = math.pi * (unit.clamp(margin, 1 - margin) - 0.5)
    return (torch.tan(angle) * sigma + median).to(dtype)


@decomposes(seeded.exponential)
def _exponential(seed: Tensor, sizes: Sizes, dtype: torch.dtype, rate: float) -> Tensor:
    return (_standard_exponential(seed, sizes, dtype) * (1 / rate)).to(dtype)


@decomposes(seeded.geometric)
def _geometric(seed: Tensor, sizes: Sizes, dtype: torch.dtype, p: float) -> Tensor:
    trials = _standard_exponential(seed, sizes, dtype) * (-1 / math.log1p(-p))
    return torch.ceil(trials).to(dtype)


@decomposes(seeded.bernoulli)
def _bernoulli(seed: Tensor, sizes: Sizes, dtype: torch.dtype, p: float) -> Tensor:
    return (_unit(seed, sizes, dtype) < p).to(dtype)


@decomposes(seeded.bernoulli_of)
def _bernoulli_of(seed: Tensor, p: Tensor, dtype: torch.dtype) -> Tensor:
    require((p >= 0) & (p <= 1), "bernoulli expects probabilities from 0 to 1")
    unit = _unit(seed, p.shape, p.dtype)
    return (unit < p.to(unit.dtype)).to(dtype)


@decomposes(seeded.multinomial)
def _multinomial(seed: Tensor, weights: Tensor, count: int, replacement: bool) -> Tensor:
    weights = weights.to(computed_in(weights.dtype))
    # The maximum of a row is then positive exactly if the row is valid.
    valid = torch.where((weights >= 0) & (weights < math.inf), weights, math.nan)
    largest = valid.amax(-1, keepdim=True)
    require(
        largest > 0,
        "invalid multinomial distribution: the probability tensor contains either inf, nan or an "
        "element < 0, or its sum is 0",
    )
    single = isinstance(count, int) and count == 1
    if replacement and not single:
        return _with_replacement(seed, torch.where(largest > 0, weights / largest, 1), count)
    # Each category arrives after an exponential time, and the first to arrive are drawn.
    scores = weights / _standard_exponential(seed, weights.shape, weights.dtype)
    return scores.argmax(-1, keepdim=True) if single else scores.topk(count).indices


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
