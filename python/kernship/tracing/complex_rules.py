"""The ATen operators that take or give complex numbers, in terms of real ones.

A rule gets `Parts` in place of each argument that holds values, whether it was a complex tensor, a
real tensor or a number. It returns `Parts` or a real tensor for each of the operator's results.
"""

import math
import operator as python
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import refusal
from ..support import trees
from . import complex_math as cm
from .complex_math import Parts
from .internals import Operator

aten = torch.ops.aten

# The arguments that are tensors or numbers, but do not hold values.
NOT_VALUES = {"index", "indices", "mask", "condition", "ord", "p", "correction", "maxnorm"}

# Operators that only move or add values, and so apply to each part alone.
LINEAR = {
    *("cat", "stack", "_chunk_cat", "block_diag", "repeat", "roll", "flip", "rot90"),
    *("index", "_unsafe_index", "_unsafe_masked_index", "index_select", "gather", "take"),
    *("index_put", "_unsafe_index_put", "_unsafe_masked_index_put_accumulate", "put"),
    *("index_copy", "index_fill", "scatter", "scatter_add", "embedding"),
    *("where", "masked_fill", "masked_scatter", "fill", "zero", "tril", "triu", "diag_embed"),
    *("slice_scatter", "select_scatter", "diagonal_scatter"),
    *("constant_pad_nd", "im2col", "col2im", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *(f"{view}_copy" for view in ("alias", "diagonal", "expand", "narrow", "permute", "select")),
    *(f"{view}_copy" for view in ("slice", "split", "split_with_sizes", "squeeze", "t")),
    *(f"{view}_copy" for view in ("transpose", "unbind", "unfold", "unsqueeze", "view")),
    *("sum", "mean", "cumsum", "trace", "linspace", "nan_to_num"),
}


def on_each_part(operator: Operator, named: dict[str, Any]) -> Any:
    """Apply a `LINEAR` operator."""
    if named.get("reduce") not in (None, "add", "sum"):
        raise refusal(f"{operator} cannot reduce complex numbers by {named['reduce']!r}")

    def run(part: str) -> Any:
        pick = python.attrgetter(part)

        def argument(value: Any) -> Any:
            if isinstance(value, list):
                return [*map(argument, value)]
            return pick(value) if isinstance(value, Parts) else value

        return operator(**{name: argument(value) for name, value in named.items()})

    re, im = run("re"), run("im")
    return [*map(Parts, trees.leaves(re), trees.leaves(im))]


def _divide(a: Parts, b: Parts, rounding_mode: str | None = None) -> Parts:
    if rounding_mode is not None:
        raise RuntimeError("complex numbers cannot be divided with a rounding mode")
    return a / b


def _lerp(start: Parts, end: Parts, weight: Parts) -> Parts:
    span, rest = end - start, weight.constant(1) - weight
    return cm.choose(cm.magnitude(weight) < 0.5, start + weight * span, end - span * rest)


def _sinc(z: Parts) -> Parts:
    arc = z.scaled(math.pi)
    return cm.choose(cm.is_nonzero(z), cm.sinh(arc.swapped()).swapped() / arc, z.constant(1))


def _circular(hyperbolic: Callable[[Parts], Parts]) -> Callable[[Parts], Parts]:
    return lambda z: hyperbolic(z.swapped()).swapped()


def _scaled_sum(x: Parts, product: Parts, beta: Parts, alpha: Parts) -> Parts:
    """`beta * x + alpha * product`. With a `beta` of 0, NaNs in `x` are ignored."""
    product = product if alpha.number == 1 else alpha * product
    if beta.number == 0:
        return product
    return (x if beta.number == 1 else beta * x) + product


def _adding(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Parts]:
    return lambda x, a, b, beta, alpha: _scaled_sum(x, cm.bilinear(product, a, b), beta, alpha)


def _convolution(x: Parts, weight: Parts, bias: Parts | None, *options: Any) -> Parts:
    result = cm.bilinear(lambda a, b: aten.convolution(a, b, None, *options[:6]), x, weight)
    if bias is None:
        return result
    shape = (-1, *[1] * (x.re.dim() - 2))
    return result + Parts(bias.re.reshape(shape), bias.im.reshape(shape))


def _index_add(x: Parts, dim: int, index: Tensor, source: Parts, alpha: Parts) -> Parts:
    source = source if alpha.number == 1 else alpha * source
    return Parts(x.re.index_add(dim, index, source.re), x.im.index_add(dim, index, source.im))


def _in_polar_form(z: Parts, multiply: Any, add: Any) -> Parts:
    """A product of many factors, as the product of their lengths and the sum of their angles.

    The sum may grow large, so it is taken in float64.
    """
    wide = Parts(z.re.double(), z.im.double())
    length, turn = multiply(cm.magnitude(wide)), add(cm.angle(wide))
    return Parts(length * turn.cos(), torch.where(turn == 0, turn, length * turn.sin()))


def _prod(z: Parts, *options: Any) -> Parts:
    axis = options[:-1]  # nothing, or the dimension and `keepdim`
    return _in_polar_form(z, lambda x: x.prod(*axis), lambda x: x.sum(*axis))


def _variance(z: Parts, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    re, im = (aten.var.correction(x, dim, correction=correction, keepdim=keepdim) for x in _two(z))
    total: Tensor = re + im
    return total


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(z: Parts, dim: Any, correction: Any, keepdim: bool) -> list[Any]:
        mean = Parts(*(x.mean(dim, keepdim) for x in _two(z)))
        return [spread(z, dim, correction, keepdim), mean]

    return rule


def _deviation(*arguments: Any) -> Tensor:
    return _variance(*arguments).sqrt()


def _two(z: Parts) -> tuple[Tensor, Tensor]:
    return z.re, z.im


def _norm(z: Parts, order: Any = None, dim: Any = None, keepdim: bool = False, *_: Any) -> Tensor:
    dims = dim if isinstance(dim, list | tuple) and dim else None
    order = 2 if order is None else order
    norm: Tensor = torch.linalg.vector_norm(cm.magnitude(z), order, dims, keepdim)
    return norm


def _renorm(z: Parts, order: Any, dim: int, limit: Any) -> Parts:
    norm = _norm(z, order, [d for d in range(z.re.dim()) if d != dim % z.re.dim()], True)
    factor = torch.where(norm > limit, limit / (norm + 1e-7), 1.0)
    return z * Parts(factor, torch.zeros_like(factor))


def _logsumexp(z: Parts, dims: list[int], keepdim: bool) -> Parts:
    # The real logsumexp serves as the shift, since unlike a maximum it takes empty tensors.
    shift = z.re.logsumexp(dims, True).nan_to_num(0.0, 0.0, 0.0)
    total = cm.log(Parts(*(x.sum(dims, keepdim) for x in _two(cm.exp(Parts(z.re - shift, z.im))))))
    return Parts(total.re + shift.reshape(total.re.shape), total.im)


def _nansum(z: Parts, dim: Any, keepdim: bool, _: Any) -> Parts:
    return Parts(*(x.sum(dim, keepdim) for x in _two(cm.choose(cm.is_nan(z), z.constant(0), z))))


def _logical(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *given: function(*(cm.is_nonzero(x) if type(x) is Parts else x for x in given))


def _logspace(start: Parts, end: Parts, steps: int, base: float, *_: Any) -> Parts:
    ends = zip(_two(start), _two(end), strict=True)
    exponents = Parts(*(torch.linspace(a, b, steps, dtype=a.dtype) for a, b in ends))
    if steps > 1:  # eager's step is a complex quotient, in which an infinite end leaves a NaN
        exponents += (end - start) * start.constant(0)
    return cm.power(start.constant(base), exponents)


def _eye(*arguments: Any) -> Tensor:
    *sizes, dtype, _layout, _device, _pinned = arguments
    return torch.eye(*sizes, dtype=dtype)


# Each takes the operator's arguments by position, in the order of its schema.
RULES: dict[str, Callable[..., Any]] = {
    "complex": lambda re, im: Parts(re.re, im.re),
    "polar": lambda length, turn: Parts(turn.re.cos(), turn.re.sin()).scaled(length.re),
    "eye": _eye,
    # Arithmetic. Eager multiplies by `alpha` even if it is 1.
    "neg": python.neg,
    "_conj_physical": Parts.conj,
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "rsub": lambda a, b, alpha: b - alpha * a,
    "mul": python.mul,
    "div": _divide,
    "reciprocal": cm.reciprocal,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * (a / b),
    "lerp": _lerp,
    "abs": cm.magnitude,
    "angle": cm.angle,
    "sgn": cm.sgn,
    # Tests
    "eq": lambda a, b: (a.re == b.re) & (a.im == b.im),
    "ne": lambda a, b: (a.re != b.re) | (a.im != b.im),
    "isnan": cm.is_nan,
    "isinf": cm.is_inf,
    **{
        name: _logical(getattr(aten, name))
        for name in ("logical_not", "logical_and", "logical_or", "logical_xor", "any", "all")
    },
    "count_nonzero": _logical(aten.count_nonzero),
    # Functions
    "exp": cm.exp,
    "exp2": lambda z: cm.exp(z.scaled(math.log(2))),
    "expm1": cm.expm1,
    "log": cm.log,
    "log2": lambda z: cm.log(z).scaled(1 / math.log(2)),
    "log10": lambda z: cm.log(z).scaled(1 / math.log(10)),
    "log1p": cm.log1p,
    "sqrt": cm.sqrt,
    "rsqrt": cm.rsqrt,
    "pow": cm.power,
    "ldexp": lambda z, exponent: z * cm.power(z.constant(2), exponent),
    "logaddexp": cm.logaddexp,
    "logspace": _logspace,
    "sigmoid": lambda z: z.constant(1) / (z.constant(1) + cm.exp(-z)),
    "silu": lambda z: z / (z.constant(1) + cm.exp(-z)),
    "sinh": cm.sinh,
    "cosh": cm.cosh,
    "tanh": cm.tanh,
    "sin": _circular(cm.sinh),
    "cos": lambda z: cm.cosh(z.swapped()).conj(),
    "tan": _circular(cm.tanh),
    "sinc": _sinc,
    "asin": cm.asin,
    "acos": cm.acos,
    "atan": _circular(cm.atanh),
    "asinh": _circular(cm.asin),
    "acosh": cm.acosh,
    "atanh": cm.atanh,
    # Reductions
    "index_add": _index_add,
    "nansum": _nansum,
    "prod": _prod,
    "cumprod": lambda z, dim, _: _in_polar_form(
        z, lambda x: x.cumprod(dim), lambda x: x.cumsum(dim)
    ),
    "var": _variance,
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "renorm": _renorm,
    "logsumexp": _logsumexp,
    "dist": lambda a, b, order: _norm(a - a.constant(1) * b, order),
    # Products
    "mm": lambda a, b: cm.bilinear(torch.mm, a, b),
    "bmm": lambda a, b: cm.bilinear(torch.bmm, a, b),
    "mv": lambda a, b: cm.bilinear(torch.mv, a, b),
    "dot": lambda a, b: cm.bilinear(torch.dot, a, b),
    "vdot": lambda a, b: cm.bilinear(torch.dot, a.conj(), b),
    "linalg_cross": lambda a, b, dim: cm.bilinear(lambda x, y: x.cross(y, dim), a, b),
    "addmm": _adding(torch.mm),
    "baddbmm": _adding(torch.bmm),
    "addbmm": _adding(lambda a, b: torch.bmm(a, b).sum(0)),
    "addmv": _adding(torch.mv),
    "addr": _adding(torch.outer),
    "convolution": _convolution,
    "_convolution": _convolution,
}
