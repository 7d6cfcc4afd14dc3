"""Code that tests a stride or a property of the GPU at a value which no fixed sample has."""

import pytest
import torch
from support import compile_onnx, dim, export

import kernship as ks
from kernship.errors import GuardError
from kernship.testing.conformance.kernels import affine, row_sum, row_sum_kernel

ROW = torch.arange(4.0)
SCALES = {114: 2.0}
SLOW_CARDS = ("NVIDIA A30",)


def rows(count, stride):
    return torch.arange(count * stride + 4.0).as_strided((count, 4), (stride, 1))


def after_an_assertion(x):
    is_far = bool(x.stride(0) > 5000)
    assert x.stride(0) % 10 == 4
    return -x if is_far else x + x


# Each gives another result for this stride than for 4.
ODD_ONES_OUT = [
    (lambda x: -x if x.stride(0) > 5000 else x + x, 5004),
    (lambda x: -x if x.stride(0) % 48 == 6 else x + x, 54),
    (lambda x: -x if x.stride(0) > 5000 and x.stride(0) % 7 == 3 else x + x, 5008),
    (lambda x: x * (x.stride(0) // 5000), 5004),
    (lambda x: affine(x.contiguous(), 1.0, max(x.stride(0), 5000) / 2), 5004),
    (after_an_assertion, 5004),
]


@pytest.mark.parametrize(("function", "stride"), ODD_ONES_OUT)
def test_a_model_requires_a_layout_that_one_stride_tells(emulated, function, stride):
    compiled = ks.compile(function, (rows(2, 4),), backends=["onnx"])
    assert torch.equal(compiled(rows(2, 4)), function(rows(2, 4)))
    assert not torch.equal(function(rows(2, stride)), function(rows(2, stride).contiguous()))
    with pytest.raises(GuardError, match="x must be laid out as in the example"):
        compiled(rows(2, stride))


@pytest.mark.parametrize(("function", "stride"), ODD_ONES_OUT)
def test_a_jitted_function_is_told_a_stride_that_reaches_no_element(emulated, function, stride):
    jitted = ks.jit(function, strict=True)
    for x in (rows(1, 4), rows(1, stride)):
        assert torch.equal(jitted(x), function(x))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("function", [lambda x: x * x.stride(0), ODD_ONES_OUT[0][0]])
def test_an_export_checks_a_stride_that_reaches_no_element(emulated, kind, function, count):
    shapes = ({0: dim("n")},) if count > 1 else None
    run = export(kind, function, rows(count, 4), dynamic_shapes=shapes)
    assert torch.equal(run(rows(1, 4)), function(rows(1, 4)))
    with pytest.raises(GuardError, match=r"x must have the strides \(4, 1\).*test_open_guesses"):
        run(rows(1, 5004))


@pytest.mark.parametrize(
    "copy",
    [
        torch.empty_like,
        lambda x: x.half().clone(),
        lambda x: x.new_empty_strided(x.shape, x.stride()),
    ],
)
def test_a_copy_keeps_a_stride_that_reaches_no_element(emulated, copy):
    def function(x):
        return x * copy(x).stride(0)

    jitted, op = ks.jit(function, strict=True), ks.capture(function, (rows(1, 4),))
    for x in (rows(1, 4), rows(1, 10)):
        assert torch.equal(jitted(x), x * x.stride(0))
    with pytest.raises(GuardError, match="x must have the strides"):
        op(rows(1, 10))


def test_a_copy_with_such_a_stride_is_computed_with(emulated, kind):
    def function(x):
        last = x[:, -1:].clone().add_(1)
        return last, row_sum(torch.ones_like(last[0]).mul_(last[0]))

    x = torch.arange(12.0).view(1, 3, 4)
    for run in (export(kind, function, x), ks.jit(function, strict=True)):
        assert [y.tolist() for y in run(x)] == [[[[9, 10, 11, 12]]], [42]]


def test_strides_that_follow_a_dynamic_size_are_checked(emulated, kind):
    run = export(kind, lambda x: x * x.stride(0), ROW[None], dynamic_shapes=({1: dim("n")},))
    assert run(torch.ones(1, 6)).tolist() == [[6.0] * 6]
    with pytest.raises(GuardError, match=r"the strides \(3, 1\) and not \(6, 1\)"):
        run(torch.ones(2, 6)[:1, :3])


def test_an_example_with_such_a_stride_is_refused(emulated, kind):
    with pytest.raises(ks.Error, match=r"test_open_guesses.*depends on the strides of x"):
        export(kind, lambda x: x * x.stride(0), rows(1, 10))


def test_a_stride_that_is_checked_and_passed_on_may_be_any(emulated, kind):
    def total(x):
        assert x.stride(0) < 2**20
        return row_sum(x if x.stride(1) == 1 else x.contiguous())

    run = export(kind, total, rows(3, 4), dynamic_shapes=({0: dim("n")},))
    assert run(rows(1, 77)).tolist() == [6.0]


def test_a_stride_may_go_to_a_kernel_with_a_view_that_lacks_it(emulated, kind):
    def total(x):
        y = x.new_empty(1)
        row_sum_kernel[(1,)](x[0], y, 4, *x.stride(), BLOCK=32)
        return y

    assert export(kind, total, rows(1, 4))(rows(1, 77)).tolist() == [6.0]


def properties():
    return torch.cuda.get_device_properties(0)


def count():
    return properties().multi_processor_count


def is_pcie(multiprocessors):
    return multiprocessors == 114


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x if is_pcie(count()) else x + x,
        lambda x: x * SCALES.get(count(), 1.0),
        lambda x: -x if count() % 12 == 6 else x + x,
        lambda x: affine(x, 1.0, (count() % 12 // 6) / 2),
    ],
)
def test_a_test_for_one_count_ties_an_export_to_its_own(function):
    with ks.emulate("sm_80"):
        op = ks.capture(function, (ROW,))
        with ks.target("sm_80"):
            expected = function(ROW)
        assert torch.equal(op(ROW), expected)
    with ks.emulate("sm_90"), pytest.raises(ks.Error, match="multiprocessors, which was 108"):
        op(ROW)


def is_slow(name):
    return name in SLOW_CARDS


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x if properties().total_memory >> 30 == 40 else x + x,
        lambda x: -x if is_slow(properties().name) else x + x,
        lambda x: -x if properties().name.split()[-1:] == ["H200"] else x + x,
    ],
)
def test_a_test_for_one_card_is_refused(emulated, function):
    with pytest.raises(ks.Error, match="what the code computes depends on the GPU's"):
        ks.capture(function, (ROW,))


def test_a_property_that_is_only_logged_is_no_obstacle(emulated):
    def logged(x):
        print(f"{properties().total_memory / 2**30:.1f} GiB, {count():3d} multiprocessors")
        return x + x

    assert torch.equal(ks.capture(logged, (ROW,))(ROW), ROW + ROW)


def shifted(elements):
    room = torch.arange(128.0)
    return room[-room.data_ptr() % 256 // 4 + elements :][:4]


@pytest.mark.parametrize("multiple", [16, 128])
def test_a_model_requires_an_alignment_that_changes_its_result(emulated, multiple):
    compiled = compile_onnx(lambda x: -x if x.data_ptr() % multiple else x + x, (shifted(0),))
    x = shifted(multiple // 4)
    assert torch.equal(compiled(x), x + x)
    with pytest.raises(GuardError, match=f"multiple of {multiple} .*test_open_guesses"):
        compiled(shifted(multiple // 8))


def test_a_model_that_only_copies_a_misaligned_input_takes_any(emulated):
    compiled = compile_onnx(
        lambda x: affine(x.clone() if x.data_ptr() % 16 else x, 2.0, 0.0), (ROW,)
    )
    x = shifted(1)
    assert torch.equal(compiled(x), x + x)
