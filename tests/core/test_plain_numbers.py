"""Symbolic sizes, ints and floats act in the user's code as the plain numbers do."""

import decimal
import enum
import fractions
import math
import operator
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import ROWS

import kernship as ks
from kernship.testing.conformance.kernels import affine

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.runs_python]


class Mode(enum.IntEnum):
    A = 4
    B = 5


class Bits(enum.IntFlag):
    LOW = 1


class Ratio(float):
    pass


class Anything(int):
    __hash__ = int.__hash__

    def __eq__(self, other):
        return other > 4


@triton.jit
def copy_rows(x, out, stride, width: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, width)
    tl.store(out + row * width + columns, tl.load(x + row * stride + columns))


def caught(compute):
    try:
        return compute()
    except (ArithmeticError, ValueError, IndexError, RuntimeError, TypeError) as error:
        return type(error).__name__


def is_on(flag):
    return flag is True


NAMES = {**globals(), "affine": affine}
NAMES |= {module.__name__: module for module in (decimal, fractions, math, operator)}
CALLS = [(3, 3, 0.5), (5, 5, 1.5), (4, 6, 1.0), (3, 2, 0.0)]


def shown(value):
    if isinstance(value, tuple | list):
        return [*map(shown, value)]
    return (value.shape, value.tolist()) if torch.is_tensor(value) else repr(value)


def compare(expression, calls=CALLS):
    """Check an expression of a tensor x, its size s, an int n and a float p. Returns the ops."""
    plain = eval(f"lambda x, n, p: (x[1:], (lambda s: {expression})(x.shape[0]))", NAMES)
    fast = ks.jit(plain)
    for size, n, p in calls:
        x = torch.arange(20.0)[2 : 2 + size]
        got, expected = (shown(caught(lambda f=f, a=(x, n, p): f(*a))) for f in (fast, plain))
        assert got == expected, f"{expression} at s={size}, n={n!r}, p={p!r}"
    return fast.ops


@pytest.mark.parametrize(
    "expression",
    [
        "n == Mode.B",
        "s in (Mode.A, Mode.B)",
        "x.shape != (Mode.A,)",
        "p == Ratio(1.5)",
        "s == Anything(9)",
        "s - 3 == True",
        "(s > 4) == 1",
        "s == fractions.Fraction(5)",
        "decimal.Decimal(5) == n",
        "n == 5 + 0j",
        "s == np.int64(5)",
        "bool(n & Bits.LOW)",
        "round(n, -1) + round(s * 3, -1) > 15",
        "(n + 2) // 0.1 == 70",
    ],
)
def test_operands_of_other_classes(expression):
    compare(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "1 / (p - 1)",
        "1 / (p - 0.5)",
        "s // (n - 5)",
        "7 % (s - 3)",
        "(s < 3) % (n - 5)",
        "math.pow(s - 4, -1)",
        "divmod(7, s - 4)",
        "math.sqrt(1 - p)",
        "math.log2(s - 3)",
        "math.log(n == 5)",
        "math.log(8, n - 1)",
        "1 / math.log(n - 1)",
        "1 >> (s - 4)",
        "(s - 4) ** -1",
        "math.exp(p * 500)",
        "10.0 ** (p * 300)",
        "int(p * 1.5e308)",
        "math.ceil(p * 1.5e308)",
    ],
)
def test_arithmetic_raises_in_the_same_calls(expression):
    compare(f"caught(lambda: [{expression}, 'fine'][1])")


@pytest.mark.parametrize(
    "expression",
    [
        "is_on(p > 0.7)",
        "is_on(n == 5)",
        "is_on((n == 5) & (s > 2))",
        "(s == 4) is not False",
        "(s == 4) is (n == 6)",
        "operator.is_(n == 5, True)",
        "str(s == 4) == 'True'",
    ],
)
def test_a_comparison_gives_a_true_bool(expression):
    compare(expression)


def test_code_that_gives_a_cached_trace_is_still_rerun():
    compare("False")
    compare("n.__class__ is int and n > 4")


@pytest.mark.parametrize("expression", ["n // 2", "n == 3", "(n > 3) + 1"])
def test_numpy_results_keep_their_classes(expression):
    compare(expression, [(3, np.int64(5), 0.5), (3, np.uint8(3), 0.5)])


@pytest.mark.parametrize(
    "expression",
    ["1 / math.sqrt(s) + s**-0.5", "n // s + s % Mode.A", "1 / p", "math.log(p) / math.log(s + 1)"],
)
def test_ordinary_arithmetic_keeps_one_variant(expression):
    plain = eval(f"lambda x, n, p: (lambda s: affine(x, 1.0 * ({expression}), 0.0))(len(x))", NAMES)
    fast = ks.jit(plain, strict=True)
    for size, n, p in CALLS[:3]:
        x = torch.arange(float(size))
        torch.testing.assert_close(fast(x, n, p), plain(x, n, p))
    assert len(fast.ops) == 1


def test_an_export_takes_the_branches_of_plain_numbers():
    def wrapper(x):
        start = caught(lambda: 2 // (len(x) - 7))
        return x[1 + (len(x) == Mode.B) + 2 * is_on(len(x) == 9) + 3 * isinstance(start, str) :]

    op = ks.capture(wrapper, (torch.arange(8.0),), ROWS)
    for size in range(3, 11):
        x = torch.arange(float(size))
        assert shown(op(x)) == shown(wrapper(x))


def test_an_export_refuses_a_float_that_the_code_cannot_divide_by():
    def wrapper(x, temperature):
        return x[1:] if caught(lambda: 1 / temperature) is None else x[2:]

    x = torch.arange(8.0)
    op = ks.capture(wrapper, (x, 0.5), ({0: torch.export.Dim("n", min=4, max=64)}, None))
    assert shown(op(x, 2.0)) == shown(x[2:])
    with pytest.raises(ks.Error, match=r"test_plain_numbers.py:\d+.*ZeroDivisionError"):
        op(x, 0.0)


@pytest.mark.parametrize(
    "expression",
    [
        "x.select(0, n)",
        "x.select(0, 1 - n)",
        "x[1:].select(0, 2)",
        "x.narrow(0, n - 2, 2)",
        "x.narrow(0, -n, 1)",
        "x.narrow(0, 1, n - 3)",
        "x.unfold(0, n, 1)",
        "x.unfold(0, n - 3, 1)",
        "x.unfold(0, 2, n - 3)",
        "x.expand(2, s).diagonal(n - 3)",
        "x.expand(2, s).diagonal(2 - n)",
        "x.as_strided((n - 3,), (0,))",
        "x.as_strided((2,), (3 - n,))",
        "x.split(n - 3)",
        "x.split([n - 3, 6 - n])",
        "x.split([2, n - 2])",
        "x.chunk(n - 3)",
        "x[:: n - 3]",
        "x.expand(n)",
        "x[:1].expand(n - 4)",
        "x.view(n - 3, -1)",
        "x.unflatten(0, (n - 2, -1))",
    ],
)
def test_views_check_their_bounds(expression):
    calls = [(5, 4, 0.5), (5, 5, 0.5), (3, 7, 0.5), (3, 3, 0.5), (4, 2, 0.5)]
    compare(f"caught(lambda: {expression})", calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:], x.stride()),
        lambda x: x[:, 1:] if x.stride(0) == x.shape[1] else x[:, 2:],
        lambda x: x[:, 1:] if x[:, 1:].stride(0) % 8 else x[:, 2:],
    ],
)
@pytest.mark.parametrize("rows", [(1, 1, 1, 0, 0, 0), (3, 1, 1, 3, 1, 1)])
def test_strides_that_reach_no_element(function, rows):
    fast = ks.jit(function, strict=True)
    for count, width in zip(rows, (4, 10, 16) * 2, strict=True):
        x = torch.arange(3.0 * width).view(3, width)[:count, :4]
        assert shown(fast(x)) == shown(function(x))


def test_torch_compile_guards_a_stride_that_reaches_no_element():
    def wrapper(x):
        return affine(x.contiguous(), 2.0 if x.stride(0) == 4 else 3.0, 0.0)

    fast = ks.jit(wrapper, strict=True)
    compiled = torch.compile(lambda x: fast(x) + 1, backend="aot_eager", fullgraph=True)
    for width in (4, 10, 4, 12):
        x = torch.ones(2, width)[:1, :4]
        assert shown(compiled(x)) == shown(wrapper(x) + 1)


def test_a_stride_that_only_goes_to_a_kernel_needs_no_variant():
    def wrapper(x):
        out = torch.empty(x.shape)
        copy_rows[(len(x),)](x, out, x.stride(0), 4)
        return out

    fast = ks.jit(wrapper, strict=True)
    for count, width in ((3, 4), (1, 10), (1, 16)):
        x = torch.arange(3.0 * width).view(3, width)[:count, :4]
        assert shown(fast(x)) == shown(x)
    assert len(fast.ops) == 1


def random_expression(draw, depth):
    if depth == 0:
        return draw.choice(["s", "n", "p", "s", "n", "3", "0.5", "True", "Mode.B", "(n - 5)"])
    a, b = (random_expression(draw, draw.randrange(depth)) for _ in range(2))
    binary = f"({a} {draw.choice(['+', '-', '*', '/', '//', '%', '==', '<', '>=', '&'])} {b})"
    unary = draw.choice(["abs", "int", "round", "math.sqrt", "math.log", "math.floor", "is_on"])
    return draw.choice([binary, binary, binary, f"{unary}({a})", f"max({a}, {b})"])


@pytest.mark.parametrize("seed", range(12))
def test_random_expressions(seed):
    # A branch fixes less than a result does, so a missing guard can show.
    expression = random_expression(random.Random(seed), 3)
    compare(f"caught(lambda: 1 if {expression} > 1 else 0)")
