"""Python that computes with sizes or branches on them."""

import functools
import math
import pickle
from math import sqrt

import pytest
import torch
import triton
import triton.language as tl
from support import ROWS, agree, dim, export, refused_at

import kernship as ks
from kernship.testing.conformance.kernels import add_one, affine, affine_into

pytestmark = pytest.mark.usefixtures("emulated")


@functools.cache
def cached_scale(n):
    return n + 2


BUCKET_OF = {n: (n > 2) + (n > 16) + (n % 1000 == 7) for n in range(3000)}
GROUP_OF = [n // 2000 for n in range(5001)]
SCALES = {
    "len": lambda x: len(x),
    "int": lambda x: int(x.shape[0] / 3) + int(x.shape[0]),
    "float": lambda x: float(x.shape[0]) * 0.1 * 3,
    "isinstance": lambda x: 2 if isinstance(x.shape[0], int) else 3,
    "sqrt": lambda x: 1 / math.sqrt(len(x)) + sqrt(len(x)),
    "log": lambda x: 2 ** math.ceil(math.log2(len(x))) + math.log(len(x), 3),
    "bit_length": lambda x: 1 << (len(x) - 1).bit_length(),
    "next_power_of_2": lambda x: triton.next_power_of_2(len(x)),
    "min_max": lambda x: min(len(x), 20) + max(3, len(x) % 7, len(x) // 9),
    "negative_division": lambda x: (len(x) - 10) // 4 + (len(x) - 10) % 4 + -len(x) // 3,
    "divmod": lambda x: sum(divmod(len(x), 3)) + sum(divmod(100, len(x))),
    "bits": lambda x: (len(x) & 5) + (len(x) | 2) + (len(x) >> 1) + abs(len(x) - 9),
    "round": lambda x: round(len(x) / 2) + math.floor(len(x) * 0.3),
    "lookup": lambda x: {0: 5, 1: 6, 2: 7}[len(x) % 3],
    "table": lambda x: BUCKET_OF[len(x)] if len(x) in BUCKET_OF else BUCKET_OF.get(len(x), -1),
    "list": lambda x: GROUP_OF[len(x)],
    "cache": lambda x: cached_scale(len(x)),
    "chunks": lambda x: sum(start + 1 for start in range(0, len(x), 2000)),
    "equals_one": lambda x: 5 if len(x) == 1 else 7,
}


@pytest.mark.parametrize("name", SCALES)
def test_arithmetic_on_a_size(name):
    def wrapper(x):
        return affine(x, SCALES[name](x), 0)

    op = ks.capture(wrapper, (torch.randn(8),), ({0: dim("n", 5000)},))
    for n in (1, 2, 7, 16, 17, 4099):
        agree(op, wrapper, torch.randn(n), tolerance=0)


@pytest.mark.parametrize("name", sorted(set(SCALES) - {"log"}))
def test_size_arithmetic_in_an_onnx_operator(name):
    def model(x):
        return add_one(x) * SCALES[name](x)

    compiled = export("model", model, torch.randn(8), dynamic_shapes=({0: dim("n", 5000)},))
    for n in (1, 2, 7, 16, 17, 2049):
        agree(compiled, model, torch.randn(n))


def test_capture_leaves_the_module_as_it_was():
    def wrapper(x):
        return affine(x, cached_scale(len(x)) + int(math.sqrt(len(x))), 0)

    before = dict(globals())
    ks.capture(wrapper, (torch.randn(8),), ROWS)
    assert globals().keys() == before.keys()
    assert all(globals()[name] is value for name, value in before.items())
    assert type(cached_scale(8)) is int


def test_code_that_tells_a_symbolic_size_from_an_integer_is_refused():
    def wrapper(x):
        scale = 2 if len(x).__class__ is int else 3
        return torch.full_like(x, scale)  # refused

    with refused_at(wrapper, "of full_like is 2, and the trace has 3"):
        ks.capture(wrapper, (torch.randn(8),), ROWS)


def test_a_loop_over_a_size_unrolls_or_is_refused(kind):
    def wrapper(x):
        for _ in range(len(x)):  # refused
            x = add_one(x)
        return x

    run = export(kind, wrapper, torch.randn(2), dynamic_shapes=({0: dim("n", 4)},))
    for n in range(1, 5):
        agree(run, wrapper, torch.randn(n))
    with refused_at(wrapper, "needs n as a plain number"):
        export(kind, wrapper, torch.randn(2), dynamic_shapes=({0: dim("n", 1000)},))


def test_sizes_that_the_code_rejects_are_listed_and_refused(kind, capsys):
    def wrapper(x):
        assert len(x) % 4 == 0, "needs whole groups"
        return add_one(x)

    run = export(kind, wrapper, torch.randn(8), dynamic_shapes=ROWS)
    assert "cannot run where rows % 4 != 0" in capsys.readouterr().err
    agree(run, wrapper, torch.randn(12))
    with pytest.raises(ks.Error, match=r"test_sizes.py:\d+: AssertionError: needs whole groups"):
        run(torch.randn(6))


def test_a_size_as_a_tensor(kind):
    def wrapper(x):
        return add_one(torch.tensor(len(x), device=x.device))

    run = export(kind, wrapper, torch.randn(8), dynamic_shapes=({0: dim("n", 5000)},))
    torch.testing.assert_close(run(torch.randn(4321)), torch.tensor(4322))


def test_a_comparison_as_a_flag():
    def model(x):
        return add_one(x).cumsum(0).sum(0, keepdim=len(x) > 100)

    agree(export("model", model, torch.randn(8), dynamic_shapes=ROWS), model, torch.randn(3))


def test_a_failure_of_symbolic_sizes_alone_is_no_gap():
    def wrapper(x):
        return add_one(x) if len(x) > 4 else affine(x, len(f"{len(x):d}"), 0)  # refused

    with refused_at(wrapper, "cannot take a dynamic size"):
        ks.capture(wrapper, (torch.randn(8),), ROWS)


def test_a_branch_that_divides_by_zero_at_some_size(capsys):
    def wrapper(x):
        return affine(x, 2 if 12 % (len(x) - 3) else 3, 0)

    op = ks.capture(wrapper, (torch.randn(8),), ROWS)
    assert "cannot run where rows - 3 == 0" in capsys.readouterr().err
    with pytest.raises(ks.Error, match="ZeroDivisionError"):
        op(torch.randn(3))
    agree(op, wrapper, torch.randn(7))


def by_choice(condition):
    return lambda n, y: affine(y, 2, 0) if condition(n) else add_one(add_one(y))


GUARDED = {
    "or": by_choice(lambda n: n == 0 or 12 % n == 0),
    "and": by_choice(lambda n: n and 12 // n > 2),
    "float": by_choice(lambda n: not n or 12.0 / float(n) > 2.5),
    "log": by_choice(lambda n: not n or math.log2(n) < 2.5),
    "sqrt": by_choice(lambda n: n < 2 or math.sqrt(n - 2) < 2.5),
    "scalar": lambda n, y: affine(y, 12 // n if n else 5, 0),
    "size": lambda n, y: add_one(y.new_zeros(100 // n if n else 5)),
}
GUARDED_OPERATORS = {
    "branch": lambda n, y: add_one(y).sin() if n == 0 or 12 % n == 0 else add_one(y).cos(),
    "factor": lambda n, y: add_one(y) * (12 // n if n else 5),
    "shape": lambda n, y: add_one(y).repeat(100 // n if n else 5),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("op", name) for name in GUARDED), *(("model", n) for n in GUARDED | GUARDED_OPERATORS)],
)
def test_arithmetic_that_a_branch_keeps_defined(kind, name):
    def wrapper(x, y):
        return (GUARDED | GUARDED_OPERATORS)[name](len(x), y)

    y = torch.randn(4)
    run = export(kind, wrapper, torch.ones(7), y, dynamic_shapes=({0: dim("n", 100, low=0)}, None))
    for n in (0, 1, 3, 5, 12, 40):
        agree(run, wrapper, torch.ones(n), y)


def test_a_rejected_size_stays_rejected_where_its_test_would_divide_by_zero(kind):
    def wrapper(x, y):
        if len(x) == 0 or 12 % len(x):
            raise ValueError("must divide 12")
        return add_one(y)

    y = torch.randn(4)
    run = export(kind, wrapper, torch.ones(3), y, dynamic_shapes=({0: dim("n", low=0)}, None))
    agree(run, wrapper, torch.ones(6), y)
    for n in (0, 5):
        with pytest.raises(ks.Error, match="must divide 12"):
            run(torch.ones(n), y)


def test_a_division_by_zero_in_the_branch_that_is_taken_fails():
    def model(x, y):
        return add_one(y) * (12 // (len(x) - 5) if len(x) > 2 else 5)

    y = torch.randn(4)
    run = export("model", model, torch.ones(7), y, dynamic_shapes=(*ROWS, None))
    agree(run, model, torch.ones(8), y)
    with pytest.raises(ks.Error, match=r"test_sizes.py:\d+: ZeroDivisionError.*rows = 5"):
        run(torch.ones(5), y)


def test_an_example_that_fails_is_refused(kind):
    def wrapper(x):
        return x.view(3, 3)  # refused

    with refused_at(wrapper, "the example fails"):
        export(kind, wrapper, torch.randn(8))


def test_many_dynamic_dimensions(kind):
    def wrapper(x):
        return add_one(x.view(-1)).view(x.shape)

    shapes = ([dim(name, 6, low=0) for name in "abcdef"],)
    run = export(kind, wrapper, torch.randn(2, 2, 2, 2, 2, 2), dynamic_shapes=shapes)
    for sizes in ((1, 1, 1, 1, 1, 1), (3, 1, 2, 1, 5, 2), (3, 0, 2, 1, 5, 2)):
        torch.testing.assert_close(run(torch.ones(sizes)), torch.full(sizes, 2.0))


def returns_early(x):
    out = x.new_empty(x.shape)
    return out if x.numel() == 0 else affine(x.contiguous(), 2, 1)


MAY_BE_EMPTY = {
    "early return": returns_early,
    "is_contiguous": lambda x: affine(x, 2 if x.is_contiguous() else 3, 1),
    "strides": lambda x: affine(x, 2 if not x.numel() or x.stride(0) == x[0].numel() else 3, 1),
    "rows": lambda x: add_one(x.flatten(0, 2)).view(x.shape),
    "transposed": lambda x: add_one(x.transpose(1, 2).contiguous()).transpose(1, 2).flatten(2),
}


@pytest.mark.parametrize("name", MAY_BE_EMPTY)
def test_wide_ranges_that_start_at_zero(name, kind):
    wrapper = MAY_BE_EMPTY[name]
    shapes = ({0: dim("b", 4096, low=0), 1: dim("t", 2**22, low=0), 2: dim("h", 4096, low=0)},)
    run = export(kind, wrapper, torch.randn(2, 3, 5, 4), dynamic_shapes=shapes)
    for sizes in (1, 1, 1), (3, 70, 2), (0, 2, 2), (2, 0, 2), (2, 2, 0):
        agree(run, wrapper, torch.randn(*sizes, 4))


def test_the_stride_of_an_empty_tensor_that_the_code_uses(kind):
    def wrapper(x, y):
        return affine(y, float(x.stride(0)), 0)

    shapes = ({1: dim("t", 64, low=0)}, None)
    run = export(kind, wrapper, torch.randn(2, 3), torch.ones(4), dynamic_shapes=shapes)
    with pytest.raises(ks.Error, match=r"x must have the strides \(0, 1\)"):
        run(torch.empty(2, 0), torch.ones(4))


@pytest.mark.parametrize("length", [lambda n: min(n, 1), lambda n: 1 + 1 // max(n, 1)])
def test_a_size_that_is_1_except_at_small_sizes_does_not_broadcast_there(length):
    def model(x):
        return add_one(x.new_ones(length(len(x))) * 3)

    run = export("model", model, torch.randn(8), dynamic_shapes=({0: dim("n", low=0)},))
    for n in (0, 1, 2, 9):
        agree(run, model, torch.randn(n))


def test_a_size_that_no_input_of_the_node_has(kind):
    def wrapper(x, other):
        return affine(x, other.shape[1], 0)

    shapes = (None, {1: dim("m")})
    run = export(kind, wrapper, torch.randn(8), torch.randn(2, 3), dynamic_shapes=shapes)
    agree(run, wrapper, torch.randn(8), torch.randn(2, 11))


@triton.jit
def constant_kernel(y, N: tl.constexpr, UNREAD: tl.constexpr):
    tl.store(y, (N - 10) // 4 + (N - 10) % 4 * 1000)


@triton.jit
def arange_kernel(y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), 1.0)


@triton.jit
def plain_constant_kernel(y, N: tl.constexpr):
    tl.store(y, N * 3 + N // 2)


def with_constants(first, second):
    def wrapper(x):
        y = x.new_empty(1)
        constant_kernel[(1,)](y, first(len(x)), second(len(x)))
        return y

    return wrapper


def test_an_unread_constexpr_fixes_nothing():
    wrapper = with_constants(lambda n: 50, lambda n: n)
    op = ks.capture(wrapper, (torch.randn(8),), ({0: dim("n", 5000)},))
    assert len(op.summary()["binaries"]) == 1
    agree(op, wrapper, torch.randn(4321))


def test_a_constexpr_with_few_values_is_split():
    wrapper = with_constants(triton.next_power_of_2, lambda n: 0)
    op = ks.capture(wrapper, (torch.randn(8),), ROWS)
    assert len(op.summary()["variants"]) == 1
    for n in (1, 2, 3, 8, 9, 64):
        agree(op, wrapper, torch.randn(n))


def test_a_constexpr_with_many_values_is_passed_at_run_time():
    def wrapper(x):
        y = x.new_empty(1)
        plain_constant_kernel[(1,)](y, len(x))
        return y

    op = ks.capture(wrapper, (torch.randn(8),), ({0: dim("n", 5000)},))
    assert len(op.summary()["binaries"]) == 1
    for n in (1, 7, 4321):
        agree(op, wrapper, torch.randn(n))


def test_a_constexpr_stays_one_where_run_time_division_would_round_otherwise():
    wrapper = with_constants(lambda n: n, lambda n: 0)
    with pytest.raises(ks.Error, match=r"rounds .* A range of 1 to 32 for n would work"):
        ks.capture(wrapper, (torch.randn(8),), ({0: dim("n", 5000)},))
    agree(
        ks.capture(wrapper, (torch.randn(18),), ({0: dim("n", 5000, low=10)},)),
        wrapper,
        torch.randn(77),
    )


def test_a_constexpr_that_must_stay_one_is_refused_with_a_range():
    def wrapper(x):
        arange_kernel[(1,)](x, len(x))  # refused

    with refused_at(wrapper, "A range of 1 to 32 for n would work"):
        ks.capture(wrapper, (torch.randn(8),), ({0: dim("n", 5000)},))


def test_values_that_do_not_compile_are_listed_and_refused():
    def wrapper(x):
        arange_kernel[(1,)](x, len(x))

    op = ks.capture(wrapper, (torch.randn(4),), ({0: dim("n", 4)},))
    agree(op, wrapper, torch.randn(2))
    with pytest.raises(ks.Error, match="power of 2"):
        op(torch.randn(3))


def test_a_float_that_the_code_branches_on_is_fixed(kind):
    def wrapper(x, scale, shift):
        return affine(x, scale if scale > 0 else 1.0, shift)

    run = export(kind, wrapper, torch.randn(8), 2.0, 3.0)
    agree(run, wrapper, torch.randn(8), 2.0, -5.0)
    with pytest.raises(ks.Error, match=r"scale was fixed to 2\.0"):
        run(torch.randn(8), -1.0, 3.0)


def test_a_device_query_is_answered_for_each_architecture(kind):
    def wrapper(x):
        assert x.is_cuda and x.device.type == "cuda"
        with torch.cuda.device(x.device):
            y = torch.empty(x.shape, device="cuda")
        return affine_into(x, y, torch.cuda.get_device_capability()[0], 0)

    run = export(kind, wrapper, torch.ones(4), archs=["sm_80", "sm_90"])
    assert run(torch.ones(4)).tolist() == [9] * 4
    with ks.emulate("sm_86"):
        assert run(torch.ones(4)).tolist() == [8] * 4


def test_an_op_pickles():
    op = pickle.loads(pickle.dumps(ks.capture(add_one, (torch.randn(8),), ROWS)))
    agree(op, add_one, torch.randn(5))
    assert "def affine_kernel" in op.source()
