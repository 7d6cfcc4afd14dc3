"""The operators that random ones are recorded as. Each is a pure function of its `seed`.

A seed is an int64 tensor with no dimensions, and no two operators of a trace get the same one. So
merging equal values, or lowering equal layers once, can never make two draws alike.
`lowering/builtin/random.py` implements these operators.
"""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "kernship_random"
_library = torch.library.Library(NAMESPACE, "DEF")


def _define(name: str, parameters: str, result: Callable[..., tuple[Any, torch.dtype]]) -> Any:
    """`result` takes the arguments after the seed, and gives the result's sizes and dtype."""

    def fake(seed: torch.Tensor, *args: Any) -> torch.Tensor:
        sizes, dtype = result(*args)
        return seed.new_empty(sizes, dtype=dtype)

    _library.define(f"{name}(Tensor seed, {parameters}) -> Tensor")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _filler(name: str, parameters: str) -> Any:
    """An operator whose elements all follow one distribution."""
    parameters = f"SymInt[] sizes, ScalarType dtype, {parameters}"
    return _define(name, parameters, lambda sizes, dtype, *_: (sizes, dtype))


def _like(tensor: torch.Tensor, *_: Any) -> tuple[Any, torch.dtype]:
    return tensor.shape, tensor.dtype


uniform = _filler("uniform", "float low, float high")  # both are values of the dtype
integers = _filler("integers", "SymInt low, SymInt high")  # `high` itself is never drawn
normal = _filler("normal", "float mean, float std")
log_normal = _filler("log_normal", "float mean, float std")
cauchy = _filler("cauchy", "float median, float sigma")
exponential = _filler("exponential", "float rate")
geometric = _filler("geometric", "float p")
bernoulli = _filler("bernoulli", "float p")

# These have a tensor of parameters, whose values are checked when the op runs.
bernoulli_of = _define("bernoulli_of", "Tensor p, ScalarType dtype", lambda p, d: (p.shape, d))
normal_of = _define("normal_of", "Tensor std, ScalarType dtype", lambda std, d: (std.shape, d))
poisson = _define("poisson", "Tensor rate", _like)
gamma = _define("gamma", "Tensor alpha", _like)
binomial = _define("binomial", "Tensor count, Tensor p", _like)
multinomial = _define(
    "multinomial",
    "Tensor weights, SymInt count, bool replacement",
    lambda weights, count, _: ([*weights.shape[:-1], count], torch.int64),
)

# `scaled_dot_product_attention` with dropout, which `lowering/builtin/attention.py` implements.
attention = _define(
    "attention",
    "SymInt[] sizes, Tensor query, Tensor key, Tensor value, Tensor? mask, float p, bool causal, "
    "float? scale, bool grouped",
    lambda sizes, query, *_: (sizes, query.dtype),
)
