"""The ONNX forms of matrix products and convolutions."""

import operator
import string
from collections.abc import Sequence
from typing import Any

import torch

from ...symbolic.functions import ONE, ZERO, Expr, Sizes, equal, product
from ..builder import constant, op
from .calls import MAX_RANK, OperatorCall, TensorOperand

_LAST_HALF_STEP = 32  # between the two largest float16 numbers


def _has_moved_first_axis(value: Any) -> bool:
    """Whether ONNX Runtime may fuse a Transpose of the first axis into a product of `value`."""
    nodes = [value.producer()]
    for node in nodes:
        if node and node.op_type == "Transpose" and node.attributes["perm"].value[0] != 0:
            return True
        if node and node.op_type in ("Transpose", "Cast", "Mul", "Div", "Identity"):
            nodes.extend({given.producer() for given in node.inputs}.difference(nodes))
    return False


def _unfused(call: OperatorCall, value: Any, sizes: Sizes) -> Any:
    """Such a fused product divides by the size of that axis, so a 0 would end the process."""
    if len(sizes) < 3 or call.never_zero(*sizes[-2:]) or not _has_moved_first_axis(value):
        return value
    return op.Reshape(value, call.shape(sizes), allowzero=1)


def _multiply(call: OperatorCall, left: Any, right: Any, a: Sizes, b: Sizes) -> Any:
    """torch.matmul of two values, whose sizes are `a` and `b`."""
    # A vector becomes a matrix here, since fusing a Transpose into MatMul assumes matrices.
    dropped = [-2] * (len(a) == 1) + [-1] * (len(b) == 1)
    if len(a) == 1:
        left, a = op.Unsqueeze(left, [0]), (ONE, *a)
    if len(b) == 1:
        right, b = op.Unsqueeze(right, [1]), (*b, ONE)
    left, right = _unfused(call, left, a), _unfused(call, right, b)
    # MatMul cannot broadcast 1 against 0, and with an empty inner dimension it does not broadcast
    # the left side at all.
    if len(b) > 2 and not call.never_zero(*a[:-2], *b[:-1]):
        rank = max(len(a), len(b)) - 2
        ours, theirs = ((*[ONE] * rank, *sizes[:-2])[-rank:] for sizes in (a, b))
        if len(a) != len(b) or not all(map(call.same, ours, theirs)):
            left = op.Expand(left, call.shape([*theirs, ONE, ONE]))
            right = op.Expand(right, call.shape([*ours, ONE, ONE]))
    result = op.MatMul(left, right)
    return op.Squeeze(result, dropped) if dropped else result


def matmul(call: OperatorCall) -> Any:
    left, right = call.arguments.values()
    return _multiply(call, left.value, right.value, left.sizes, right.sizes)


def _may_round_before(bias: TensorOperand) -> bool:
    """Whether a product may be rounded to its dtype before this bias is added.

    PyTorch adds first, so a bias can bring a product back into float16's range. One that is within
    the last step of that range can do so only by a rounding.
    """
    if bias.dtype != torch.float16:
        return True
    return bias.weight is not None and bool((bias.weight.abs() <= _LAST_HALF_STEP).all())


def linear(call: OperatorCall) -> Any:
    x, weight, bias = call["input"], call["weight"], call["bias"]
    widens = bias is not None and not _may_round_before(bias)
    value = call.wide if widens else operator.attrgetter("value")
    matrix = op.Transpose(value(weight), perm=[1, 0]) if weight.rank == 2 else value(weight)
    result = _multiply(call, value(x), matrix, x.sizes, weight.sizes[::-1])
    result = result if bias is None else op.Add(result, value(bias))
    return call.narrow(result) if widens else result


def has_plain_factors(call: OperatorCall) -> bool:
    """cuBLAS skips a product whose factor is 0, and takes its factors in single precision."""
    factors = [call["alpha"], call["beta"]]
    if any(isinstance(factor, complex) for factor in factors):
        return False
    exact = torch.tensor(factors, dtype=torch.float32).tolist() == factors
    return 2**-60 < abs(call["alpha"]) < 2**60 and (exact or call.dtype != torch.float64)


def add_product(call: OperatorCall) -> Any:
    """addmm and its relatives: beta * self + alpha * (left @ right)."""
    bias, left, right = [*call.arguments.values()][:3]
    alpha, beta = call["alpha"], call["beta"]
    if alpha == 1 and (beta == 0 or (beta == 1 and _may_round_before(bias))):
        result = _multiply(call, left.value, right.value, left.sizes, right.sizes)
        return op.Add(result, bias.value) if beta else result
    # PyTorch scales and adds before it rounds, so a 16-bit product must not overflow first.
    result = _multiply(call, call.wide(left), call.wide(right), left.sizes, right.sizes)
    result = op.Mul(result, constant(alpha, call.wide_dtype))
    if beta:
        result = op.Add(result, op.Mul(call.wide(bias), constant(beta, call.wide_dtype)))
    return call.narrow(result)


def _subscripts(call: OperatorCall) -> tuple[list[str], str]:
    """Each operand's letters in an einsum, and the result's. Digits stand for an ellipsis."""
    given, arrow, wanted = call["equation"].replace(" ", "").partition("->")
    terms, longest = [], ""
    for term, operand in zip(given.split(","), call["tensors"], strict=True):
        dots = string.digits[: operand.rank - len(term.replace("...", ""))][::-1]
        terms.append(term.replace("...", dots))
        longest = max(longest, dots, key=len)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    return terms, wanted.replace("...", longest)


def is_chain_of_products(call: OperatorCall) -> bool:
    """Whether an einsum needs no diagonal, no sum within one operand and no broadcast in a sum."""
    terms, wanted = _subscripts(call)
    sizes: dict[str, list[Expr]] = {}
    for term, operand in zip(terms, call["tensors"], strict=True):
        for letter, size in zip(term, operand.sizes, strict=True):
            sizes.setdefault(letter, []).append(size)
    summed = [found for letter, found in sizes.items() if letter not in wanted]
    return (
        bool(summed)
        and len(sizes) + 2 <= MAX_RANK + len(summed)
        and all(len(set(term)) == len(term) for term in terms)
        and all(len(found) > 1 for found in summed)
        and all(call.same(found[0], size) for found in summed for size in found)
        and all(len({size for size in found if size != 1}) <= 1 for found in sizes.values())
    )


def _arranged(call: OperatorCall, value: Any, sizes: dict[str, Expr], groups: Sequence[str]) -> Any:
    """A value whose dimensions are `sizes`, with each group of letters made one dimension."""
    order = [[*sizes].index(letter) for letter in "".join(groups)]
    if order != sorted(order):
        value = op.Transpose(value, perm=order)
    wanted = tuple(product(sizes[letter] for letter in group) for group in groups)
    if any(len(group) != 1 for group in groups):
        value = op.Reshape(value, call.shape(wanted), allowzero=1)
    return value, wanted


def einsum(call: OperatorCall) -> Any:
    """Contracts the operands from left to right, each time with one batched product."""
    terms, wanted = _subscripts(call)
    operands: list[TensorOperand] = call["tensors"]
    value, ours = operands[0].value, dict(zip(terms[0], operands[0].sizes, strict=True))
    for index, operand in enumerate(operands[1:], 1):
        theirs = dict(zip(terms[index], operand.sizes, strict=True))
        needed = wanted + "".join(terms[index + 1 :])
        batch = [c for c in ours if c in theirs and c in needed]
        inner = "".join(c for c in ours if c in theirs and c not in needed)
        rows = "".join(c for c in ours if c not in theirs)
        columns = "".join(c for c in theirs if c not in ours)
        left, a = _arranged(call, value, ours, [*batch, rows, inner])
        right, b = _arranged(call, operand.value, theirs, [*batch, inner, columns])
        value = _multiply(call, left, right, a, b)
        every = theirs | {c: size for c, size in ours.items() if size != 1 or c not in theirs}
        ours = {c: every[c] for c in (*batch, *rows, *columns)}
        if len(rows) != 1 or len(columns) != 1:
            value = op.Reshape(value, call.shape([*ours.values()]), allowzero=1)
    return _arranged(call, value, ours, [*wanted])[0]


def is_plain_convolution(call: OperatorCall) -> bool:
    x, weight = call["input"], call["weight"]
    count = x.rank - 2
    if not (1 <= count <= 3 and call.never_zero(*weight.sizes)):
        return False
    # ConvTranspose rejects an empty image, which padding can leave of one that is not empty.
    names = ("stride", "padding", "dilation", "output_padding")
    settings = (call.per_dimension(name, count) for name in names)
    axes = zip(x.sizes[2:], weight.sizes[2:], *settings, strict=True) if call["transposed"] else ()
    for size, width, stride, pad, dilation, extra in axes:
        made = (size - 1) * stride - 2 * pad + dilation * (width - 1) + extra + 1
        if extra >= stride or not call.proves(equal(size, ZERO) | ~equal(made, ZERO)):
            return False
    return True


def convolution(call: OperatorCall) -> Any:
    count = call["input"].rank - 2
    operands = [call[name].value for name in ("input", "weight", "bias") if call[name] is not None]
    attributes = {
        "strides": call.per_dimension("stride", count),
        "dilations": call.per_dimension("dilation", count),
        "pads": call.per_dimension("padding", count) * 2,
        "group": call["groups"],
    }
    if not call["transposed"]:
        return op.Conv(*operands, **attributes)
    extra = call.per_dimension("output_padding", count)
    return op.ConvTranspose(*operands, output_padding=extra, **attributes)
