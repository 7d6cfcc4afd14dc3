"""Records PyTorch's random operators as the pure operators of `seeded`, and ordinary ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import refusal
from . import internals, seeded
from .internals import Operator
from .memory import Memory
from .seeds import Seeds

aten = torch.ops.aten

# For each distribution with plain numbers as parameters: its operator, and those arguments' names.
_PLAIN = {
    "cauchy": (seeded.cauchy, ("median", "sigma")),
    "exponential": (seeded.exponential, ("lambd",)),
    "geometric": (seeded.geometric, ("p",)),
    "log_normal": (seeded.log_normal, ("mean", "std")),
}
# PyTorch writes these in terms of the other random operators.
_COMPOSITES = {"alpha_dropout", "dropout", "feature_alpha_dropout", "feature_dropout", "rrelu"}
_MAX_CATEGORIES = 2**24  # eager's limit for multinomial


@dataclass(frozen=True)
class _RandomCall:
    """A call of a random operator."""

    name: str  # without the underscore of an in-place form
    named: dict[str, Any]  # its arguments, with defaults
    dtype: torch.dtype | None  # as given by `dtype=` or `out=`


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _check_as_eager(name: str, dtype: torch.dtype, *parameters: Any) -> None:
    """Raise what eager raises for these parameters, by drawing once from a spare generator."""
    with internals.unobserved():
        one = torch.empty(1, dtype=dtype, device="cpu")
        getattr(one, f"{name}_")(*parameters, generator=torch.Generator())


def _rounded(number: float, dtype: torch.dtype) -> float:
    with internals.unobserved():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _digits(dtype: torch.dtype) -> int:
    """The bits of a float's significand."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _exact_integers(dtype: torch.dtype) -> tuple[int, int]:
    """The first and last integer of the range in which `dtype` holds every one."""
    if dtype.is_floating_point:
        return -(2 ** _digits(dtype)), 2 ** _digits(dtype)
    if dtype == torch.bool:
        return 0, 1
    return torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 1)


def _floor_to(number: int, dtype: torch.dtype) -> int:
    """The greatest value of a float dtype that is at most `number`."""
    dropped = max(abs(number).bit_length() - _digits(dtype), 0)
    return number >> dropped << dropped


class Draws:
    """Records random operators. A method named `_draw_<name>` gives that operator's result.

    `call` runs and records any operator, `compute` records one as it is, and `decompose` records a
    composite one's parts. The last two take the operator, its arguments and its keyword arguments.
    """

    def __init__(
        self,
        memory: Memory,
        call: Callable[..., Any],
        compute: Callable[[Operator, Any, Any], Any],
        decompose: Callable[[Operator, Any, Any], Any],
    ) -> None:
        self._memory, self._call, self._compute, self._decompose = memory, call, compute, decompose
        self.seeds = Seeds(memory, call)

    def record(self, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Record the ATen operator `name` if it is a random one, or else return NotImplemented."""
        if not name or torch.Tag.nondeterministic_seeded not in operator.tags:
            return NotImplemented
        named, plain = internals.named_arguments(operator, args, kwargs), name.removesuffix("_")
        if named.get("generator") is not None:
            raise refusal(
                f"{name} is given a generator, and an op can follow only PyTorch's default one; "
                "leave out `generator`, and call torch.manual_seed before the call"
            )
        if name == "scaled_dot_product_attention" and named["dropout_p"]:
            return self._attention(operator, named)
        if plain in _COMPOSITES or named.get("dropout_p"):
            return self._composite(name, operator, args, kwargs)
        method = self._draw_plain if plain in _PLAIN else getattr(self, f"_draw_{plain}", None)
        if method is None:
            return NotImplemented
        if named.get("names") or named.get("layout") not in (None, torch.strided):
            raise refusal(f"{name} is asked for a named or sparse tensor, which is not supported")
        out = named.get("out")
        result = method(
            _RandomCall(plain, named, kwargs.get("dtype") if out is None else out.dtype)
        )
        target = named["self"] if name != plain else out
        if target is None:
            return result
        if target.shape != result.shape:
            raise refusal(f"{operator} would have to resize the tensor that it writes")
        return self._call(aten.copy_.default, target, result)

    def _composite(self, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        if not internals.is_composite(operator):
            return NotImplemented
        if "dropout" in name:
            tensor, p, train = internals.named_arguments(operator, args, kwargs).values()
            _require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
            if p == 0 or not train:
                return tensor
            if p == 1:  # a product, as in eager, so that NaN stays
                zero = self._call(aten.zeros.default, [], dtype=tensor.dtype)
                return self._call(
                    (aten.mul_ if name.endswith("_") else aten.mul).Tensor, tensor, zero
                )
            if name == "dropout":  # as on CUDA, which rounds once
                return self._call(aten.native_dropout.default, tensor, p, True)[0]
        return self._decompose(operator, args, kwargs)

    def _attention(self, operator: Operator, named: dict[str, Any]) -> Any:
        *tensors, p, causal, scale, grouped = named.values()
        _require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
        # This call checks the arguments and gives the sizes. Nothing reads its result.
        sizes = self._call(operator, *tensors, 0.0, causal, scale=scale, enable_gqa=grouped).shape
        return self._seeded(seeded.attention, [*sizes], *tensors, p, causal, scale, grouped)

    def _seeded(self, operator: Operator, *args: Any) -> Any:
        return self._compute(operator, (self.seeds.take(), *args), {})

    # Distributions with plain numbers as parameters

    def _blank(self, call: _RandomCall, default: torch.dtype | None = None) -> Any:
        """An unwritten tensor with the sizes, dtype and layout of the call's result."""
        if "size" in call.named:
            sizes = call.named["size"]
            return self._call(aten.empty.memory_format, sizes, dtype=call.dtype or default)
        options = {"dtype": call.dtype, "memory_format": call.named.get("memory_format")}
        return self._call(aten.empty_like.default, call.named["self"], **options)

    def _like(self, blank: Any, operator: Operator, *parameters: Any) -> Any:
        """Draw a tensor with the sizes, dtype and order of dimensions of `blank`."""
        # The buffer of a complex tensor has one more dimension, for the two parts.
        order = [dim for dim in self._memory.view(blank).buffer.order if dim < blank.dim()]
        sizes, dtype = [blank.shape[dim] for dim in order], blank.dtype
        if dtype.is_complex:
            parts = (self._seeded(operator, sizes, dtype.to_real(), *parameters) for _ in range(2))
            result = self._call(aten.complex.default, *parts)
        else:
            result = self._seeded(operator, sizes, dtype, *parameters)
        if order == sorted(order):
            return result
        return self._call(aten.permute.default, result, [*map(order.index, sorted(order))])

    def _draw_plain(self, call: _RandomCall) -> Any:
        (operator, names), blank = _PLAIN[call.name], self._blank(call)
        parameters = [call.named[name] for name in names]
        _check_as_eager(call.name, blank.dtype, *parameters)
        return self._like(blank, operator, *parameters)

    def _uniform(self, blank: Any, low: float, high: float) -> Any:
        _check_as_eager("uniform", blank.dtype, low, high)
        bounds = (_rounded(bound, blank.dtype.to_real()) for bound in (low, high))
        return self._like(blank, seeded.uniform, *bounds)

    def _draw_uniform(self, call: _RandomCall) -> Any:
        low, high = call.named.get("from", 0.0), call.named.get("to", 1.0)
        return self._uniform(self._blank(call), low, high)

    _draw_rand = _draw_rand_like = _draw_uniform

    def _normal(self, blank: Any, mean: float, std: float) -> Any:
        _check_as_eager("normal", blank.dtype, mean, std)
        share = math.sqrt(0.5) if blank.dtype.is_complex else 1.0
        return self._like(blank, seeded.normal, mean, std * share)

    def _draw_normal(self, call: _RandomCall) -> Any:
        mean, std = call.named.get("mean", 0.0), call.named.get("std", 1.0)
        tensors = [item for item in (mean, std) if isinstance(item, torch.Tensor)]
        if not tensors:
            return self._normal(self._blank(call), mean, std)
        dtype = call.dtype or tensors[0].dtype
        sizes = self._memory.run(aten.broadcast_tensors.default, (tensors,), {})[0].shape
        if isinstance(std, torch.Tensor):
            _check_as_eager("normal", dtype)
            if dtype.is_complex or std.dtype.is_complex:
                raise refusal("normal cannot take complex tensors together with a tensor for std")
            spread = self._call(aten.expand.default, std, sizes)
            noise = self._seeded(seeded.normal_of, spread, dtype)
        else:
            noise = self._normal(self._call(aten.empty.memory_format, sizes, dtype=dtype), 0.0, std)
        return self._call(aten.add.Tensor, noise, mean)

    _draw_randn = _draw_randn_like = _draw_normal_functional = _draw_normal

    def _draw_random(self, call: _RandomCall) -> Any:
        named, blank = call.named, self._blank(call, torch.int64)
        low, high = named.get("low", named.get("from", 0)), named.get("high", named.get("to"))
        if isinstance(high, torch.Tensor):
            high = self._call(aten.item.default, high)
        dtype = blank.dtype
        _check_as_eager("random", dtype)
        first, last = _exact_integers(dtype)
        high = last + 1 if high is None else high
        _require(low < high, "random_ expects 'from' to be less than 'to'")
        if low < first or high - 1 > last:
            _check_as_eager("random", dtype, low := int(low), high := int(high))
            # Past that range, no integer may round to a float outside of the bounds.
            low, high = -_floor_to(-low, dtype), _floor_to(high - 1, dtype) + 1
        if isinstance(high, int) and high == 2**63:  # one more than an argument can hold
            below = self._like(blank, seeded.integers, max(low - 1, first), high - 1)
            return self._call(aten.add.Tensor, below, 1)
        return self._like(blank, seeded.integers, low, high)

    _draw_randint = _draw_randint_like = _draw_random

    def _draw_randperm(self, call: _RandomCall) -> Any:
        count, dtype = call.named["n"], call.dtype or torch.int64
        _require(count >= 0, "randperm: n must be non-negative")
        _require(count - 1 <= _exact_integers(dtype)[1], f"randperm: n is too large for {dtype}")
        keys = self._seeded(seeded.integers, [count], torch.int64, 0, 2**63 - 1)
        order = self._call(aten.sort.default, keys)[1]
        return (
            order if dtype == order.dtype else self._call(aten._to_copy.default, order, dtype=dtype)
        )

    # Distributions with tensors as parameters

    def _draw_bernoulli(self, call: _RandomCall) -> Any:
        tensor = call.named["self"]
        p, dtype = call.named.get("p", tensor), call.dtype or tensor.dtype
        if not isinstance(p, torch.Tensor):
            _check_as_eager("bernoulli", dtype, p)
            return self._seeded(seeded.bernoulli, tensor.shape, dtype, p)
        _check_as_eager("bernoulli", dtype)
        _require(p.dtype.is_floating_point, "expected probabilities tensor to have floating type")
        p = self._call(aten.expand.default, p, tensor.shape)
        return self._seeded(seeded.bernoulli_of, p, dtype)

    def _draw_multinomial(self, call: _RandomCall) -> Any:
        weights, count = call.named["self"], call.named["num_samples"]
        replacement = call.named["replacement"]
        _require(weights.dim() in (1, 2), "prob_dist must be 1 or 2 dim")
        _require(weights.dtype.is_floating_point, "multinomial only supports floating-point dtypes")
        _require(count > 0, "cannot sample n_sample <= 0 samples")
        categories = weights.shape[-1]
        _require(
            categories >= (1 if replacement else count),
            "cannot sample n_sample > prob_dist.size(-1) samples without replacement",
        )
        _require(categories <= _MAX_CATEGORIES, "number of categories cannot exceed 2^24")
        return self._seeded(seeded.multinomial, weights, count, replacement)

    def _of_floats(self, call: _RandomCall, operator: Operator, *tensors: Any) -> Any:
        for tensor in tensors:
            _require(tensor.dtype.is_floating_point, f"{call.name} takes no {tensor.dtype}")
        return self._seeded(operator, *tensors)

    def _draw_poisson(self, call: _RandomCall) -> Any:
        return self._of_floats(call, seeded.poisson, call.named["self"])

    def _draw__standard_gamma(self, call: _RandomCall) -> Any:
        return self._of_floats(call, seeded.gamma, call.named["self"])

    def _draw__sample_dirichlet(self, call: _RandomCall) -> Any:
        gamma = self._draw__standard_gamma(call)
        total = self._call(aten.sum.dim_IntList, gamma, [-1], True)
        limits = torch.finfo(gamma.dtype)
        shares = self._call(aten.div.Tensor, gamma, total)
        return self._call(aten.clamp.default, shares, limits.tiny, 1 - limits.eps)

    def _draw_binomial(self, call: _RandomCall) -> Any:
        count, p = call.named["count"], call.named["prob"]
        _require(count.dtype == p.dtype, "binomial takes count and prob of one dtype")
        sizes = self._memory.run(aten.broadcast_tensors.default, ([count, p],), {})[0].shape
        tensors = (self._call(aten.expand.default, tensor, sizes) for tensor in (count, p))
        return self._of_floats(call, seeded.binomial, *tensors)

    # Layers

    def _draw_native_dropout(self, call: _RandomCall) -> Any:
        tensor, p, train = (call.named[name] for name in ("input", "p", "train"))
        if train is False:
            kept = self._call(aten.ones_like.default, tensor, dtype=torch.bool)
            return self._call(aten.clone.default, tensor), kept
        _check_as_eager("bernoulli", torch.bool, p)
        blank = self._call(aten.empty_like.default, tensor, dtype=torch.bool)
        kept = self._like(blank, seeded.bernoulli, 1 - p)
        if p == 1:
            return self._call(aten.zeros_like.default, tensor), kept
        _require(tensor.dtype.is_floating_point, f"dropout takes no {tensor.dtype}")
        masked = self._call(aten.mul.Tensor, tensor, kept)
        return self._call(aten.mul.Tensor, masked, 1 / (1 - p)), kept

    def _draw_rrelu_with_noise(self, call: _RandomCall) -> Any:
        tensor, low, high = (call.named[name] for name in ("self", "lower", "upper"))
        if not call.named["training"]:
            return self._call(aten.leaky_relu.default, tensor, (low + high) / 2)
        blank = self._call(aten.empty_like.default, tensor)
        drawn = self._uniform(blank, float(low), float(high))
        is_negative = self._call(aten.le.Scalar, tensor, 0)
        ones = self._call(aten.ones_like.default, tensor)
        slopes = self._call(aten.where.self, is_negative, drawn, ones)
        self._call(aten.copy_.default, call.named["noise"], slopes)
        return self._call(aten.mul.Tensor, tensor, slopes)
