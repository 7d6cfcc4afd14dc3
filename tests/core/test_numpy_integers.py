"""NumPy's integers wrap around. A call with them gives eager's result, or is refused."""

import numpy as np
import pytest
import torch
from support import dim, export

import kernship as ks
from kernship.errors import GuardError

pytestmark = [
    pytest.mark.usefixtures("emulated"),
    pytest.mark.filterwarnings("ignore:overflow encountered"),
]

X = torch.ones(2)
WRAPS = r"must be Python's int and not a \w+, which may wrap around, since test_numpy_integers.py"


@pytest.mark.parametrize(
    ("function", "kind", "calls"),
    [
        (lambda x, a, b: x + (a - b), np.uint32, [(5, 3), (3, 5), (9, 2)]),
        (lambda x, a, b: x + (a - b) // 2, np.uint64, [(5, 3), (3, 5)]),
        (lambda x, a, b: x + (a - b) * 2**20, np.int32, [(5, 3), (2**12, 1)]),
        (lambda x, a: x + a * 100 // 100, np.uint8, [(2,), (3,)]),
        (lambda x, a: x + abs(a), np.int8, [(-3,), (-128,)]),
    ],
)
def test_jit_wraps_around_as_eager_does(function, kind, calls):
    fast = ks.jit(function, strict=True)
    for numbers in calls:
        assert torch.equal(fast(X, *map(kind, numbers)), function(X, *map(kind, numbers)))


@pytest.mark.parametrize("kind", [np.int32, np.int64, np.uint16])
def test_one_variant_serves_the_numbers_that_do_not_wrap(kind):
    fast = ks.jit(lambda x, n: x + (n * 3 + len(x)), strict=True)
    assert [fast(X, kind(n))[0].item() for n in (2, 7, 9000)] == [9, 24, 27003]
    assert len(fast.ops) == 1


@pytest.mark.parametrize("kind", ["op", "model"])
def test_an_export_refuses_only_the_numbers_that_may_wrap(kind):
    shapes = (None, dim("s", 110))
    run = export(kind, lambda x, s: x * (s * 100), X, 5, dynamic_shapes=shapes)
    for number in (np.uint8(2), np.int8(1), np.int16(110), np.int32(5), np.int64(5), np.uint64(5)):
        assert run(X, number).tolist() == [int(number) * 100] * 2
    for number in (np.uint8(3), np.int8(2)):
        with pytest.raises(GuardError, match=WRAPS):
            run(X, number)


@pytest.mark.parametrize(
    ("function", "example", "right", "wrong"),
    [
        (lambda x, s: x * (s * 100), 5, np.int32, np.uint8),
        (lambda x, s: x * -s, 5, np.int8, np.uint64),
        (lambda x, s: x * (s * len(x)), 5, np.int16, np.uint8),
        (lambda x, s: x * (s * 100), 5.0, np.int64, np.uint8),
    ],
)
def test_constants_and_floats_may_wrap_too(function, example, right, wrong):
    run = export("op", function, X, example, dynamic_shapes=({0: dim("n", 99)}, None))
    assert torch.equal(run(X, right(5)), function(X, right(5)))
    with pytest.raises(GuardError, match=WRAPS):
        run(X, wrong(5))
