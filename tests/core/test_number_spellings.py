"""An int for a float, or one of NumPy's scalars, gives eager's result or is refused."""

import math

import numpy as np
import pytest
import torch
from support import export

from kernship.errors import GuardError

pytestmark = pytest.mark.usefixtures("emulated")

X = torch.ones(2, dtype=torch.float64)


@pytest.mark.parametrize(
    ("number", "told", "taken"),
    [
        (lambda k: -k, 0, [3, -3]),
        (lambda k: k * -2, 0, [3]),
        (lambda k: -abs(k - 1), 1, []),
        (lambda k: k + 1 - k, 2**53, [0, 3]),
    ],
)
def test_an_int_that_computes_otherwise_than_a_float_is_refused(kind, number, told, taken):
    def function(x, k):
        return x / (x * number(k))

    run = export(kind, function, X, 2.5)
    assert not torch.equal(function(X, told), function(X, float(told)))
    for k in (float(told), *taken):
        assert torch.equal(run(X, k), function(X, k))
    with pytest.raises(GuardError, match=r"k must be a float.*test_number_spellings"):
        run(X, told)


def test_any_int_will_do_once_it_has_met_a_float(kind):
    def function(x, k):
        return x / (x * -(k * 0.5))

    assert torch.equal(export(kind, function, X, 2.5)(X, 0), function(X, 0))


@pytest.mark.parametrize(
    ("test", "plain", "told"),
    [
        (lambda k: isinstance(k + 1, int), 1, np.int64),
        (lambda k: (k > 0) is True, 1, np.uint8),
        (lambda k: isinstance(k * 2, float), 0.5, np.float32),
        (lambda k: type(k * 2) is float, 0.5, np.float64),
    ],
)
def test_a_numpy_scalar_is_told_by_what_is_computed_from_it(kind, test, plain, told):
    def function(x, k, other):
        return x + other if test(k) else x - other

    run = export(kind, function, X, plain, 7)
    assert not torch.equal(function(X, told(plain), 7), function(X, plain, 7))
    assert torch.equal(run(X, plain, np.int64(7)), function(X, plain, 7))
    with pytest.raises(GuardError, match=r"k must be Python's .*test_number_spellings"):
        run(X, told(plain), 7)


@pytest.mark.parametrize(
    ("number", "told"),
    [
        (lambda k: int(k * 10), np.float32(0.7)),
        (lambda k: math.floor(k * 10), np.float32(0.7)),
        (lambda k: k * 10 // 1, np.float32(0.7)),
        (lambda k: 2 if k > 0.1 else 3, np.float32(0.1)),
        (lambda k: k * 0.1, np.float16(0.7)),
    ],
)
def test_a_short_float_whose_rounding_shows_is_refused(kind, number, told):
    def function(x, k):
        return x * number(k)

    run = export(kind, function, X, float(told))
    assert not torch.equal(function(X, told), function(X, float(told)))
    assert torch.equal(run(X, float(told)), function(X, float(told)))
    with pytest.raises(GuardError, match=r"k must be Python's float.*test_number_spellings"):
        run(X, told)


def test_a_float32_will_do_for_plain_arithmetic(kind):
    def function(x, k):
        return x * (1 - k) if k > 0 else x

    assert export(kind, function, X, 0.25)(X, np.float32(0.25)).tolist() == [0.75] * 2
