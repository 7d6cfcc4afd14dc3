"""In-place and out= operators, and fills, give eager's result or fail where eager does."""

import math

import pytest
import torch
from support import ROWS, agree, dim, export, refused_at

import kernship as ks


def adds_its_neighbour(x):
    x[1:] += x[:-1]  # refused


def takes_its_neighbour(x):
    x[1:] = x[:-1]  # refused


def subtracts_its_first_row(x):
    x -= x[0]  # refused


def adds_its_transpose(x):
    x += x.t()  # refused


def writes_out_over_an_operand(x):
    torch.mul(x[:-1], 2, out=x[1:])  # refused


def adds_to_an_expanded_row(x):
    x[0].expand(4, 4).add_(x * 2)  # refused


def stores_a_fraction_in_integers(x):
    return x.int().add_(0.5)  # refused


def masks_with_too_little(x):
    return x.half().masked_fill(x > 0, -1e9)  # refused


def fills_with_too_much(x):
    return torch.full_like(x, 70000, dtype=torch.float16)  # refused


def pads_with_too_much(x):
    return torch.nn.functional.pad(x.bfloat16(), (1, 1), value=3.4e38)  # refused


def masks_integers_with_infinity(x):
    return x.int().masked_fill_(x > 0, -math.inf)  # refused


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (adds_its_neighbour, "partly overlaps"),
        (takes_its_neighbour, "partly overlaps"),
        (subtracts_its_first_row, "partly overlaps"),
        (adds_its_transpose, "partly overlaps"),
        (writes_out_over_an_operand, "partly overlaps"),
        (adds_to_an_expanded_row, "share memory"),
        (stores_a_fraction_in_integers, "cannot be cast"),
        (masks_with_too_little, "overflow"),
        (fills_with_too_much, "overflow"),
        (pads_with_too_much, "overflow"),
        (masks_integers_with_infinity, "overflow"),
    ],
)
def test_what_eager_rejects_is_not_exported(emulated, kind, function, cause):
    with pytest.raises(RuntimeError):
        function(torch.randn(4, 4))
    with refused_at(function, cause):
        export(kind, function, torch.randn(4, 4))


def test_an_overlap_at_some_sizes_refuses_only_those(device):
    def add(x):
        x[4:] += x[:-4]

    op = ks.capture(add, (torch.randn(6),), ({0: dim("n", low=5)},))
    agree(op, add, torch.randn(8), device=device)
    with pytest.raises(ks.Error, match="partly overlaps"):
        op(torch.randn(9, device=device))


def test_a_written_argument_may_not_be_expanded_later(device):
    def bump(x):
        x.add_(1)

    op = ks.capture(bump, (torch.randn(3, 8)[:, :5],), ({1: dim("n")},))
    agree(op, bump, torch.randn(3, 9)[:, :4], device=device)
    with pytest.raises(ks.Error, match="share memory"):
        op(torch.randn(4, device=device).expand(3, 4))


@pytest.mark.parametrize("repeat", [lambda x: x.expand(3, 4), lambda x: x.unfold(0, 2, 1)])
def test_a_masked_write_to_repeated_elements_is_refused(emulated, repeat):
    def mask(x):
        repeat(x).masked_fill_(repeat(x) > 0, 1)  # refused

    with refused_at(mask, "share memory"):
        ks.capture(mask, (torch.randn(4),))


def test_parts_of_one_tensor_that_lie_apart_can_be_combined(device, kind):
    def mix(x):
        x[:, 0] += x[:, 1]
        x[:, :2] = x[:, 2:]
        x.mul_(x)

    run = export(kind, mix, torch.randn(3, 4), dynamic_shapes=ROWS)
    for rows in (1, 5):
        agree(run, mix, torch.randn(rows, 4), device=device)


def test_a_copy_within_a_tensor_reads_before_it_writes(device, kind):
    # Eager does not check views with gaps. Its result then depends on the order of its threads.
    def shift(x):
        x[:, 1:] = x[:, :-1]

    x = torch.arange(6000.0, device=device).view(2, -1)
    expected = torch.cat([x[:, :1], x[:, :-1]], 1)
    export(kind, shift, x.clone())(x)
    assert torch.equal(x, expected)


def test_a_result_is_computed_in_the_dtype_of_out(device):
    def totals(x):
        wide = torch.sum(x, 0, out=x.new_empty((), dtype=torch.float32))
        tenths = torch.full((2,), 0.1, out=x.new_empty(2, dtype=torch.float64))
        return (
            wide,
            tenths * 10 == 1,
            torch.cumsum(x / 40000, 0, out=x.new_empty(4, dtype=torch.int32)),
        )

    x = torch.full((4,), 60000.0, dtype=torch.float16)
    agree(ks.capture(totals, (x,)), totals, x, device=device)


def test_a_scalar_tensor_is_cast_and_not_checked(device):
    def spread(x):
        return x.copy_(torch.tensor(1e9)), torch.where(x > 0, -1e9, x)

    x = torch.ones(4, dtype=torch.float16)
    filled, chosen = ks.capture(spread, (x,))(x.to(device))
    assert filled.isposinf().all() and chosen.isneginf().all()


def test_a_known_scalar_is_forgotten_when_its_alias_is_written(device):
    def update(a, b, out):
        a.fill_(1)
        b.add_(1)
        out.copy_(a)

    x = torch.zeros(1)
    inputs = (x[0], x, torch.zeros(2))
    agree(ks.capture(update, inputs), update, *inputs, device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
def test_a_varying_float_that_overflows_a_fill_is_refused(device, kind, dtype):
    def fill(x, value):
        return torch.full_like(x, value)

    x = torch.zeros(4, dtype=dtype)
    run = export(kind, fill, x, 1.0)
    special = [math.inf, -math.inf, math.nan]
    for value in [-65504.0, 2.5, *special * dtype.is_floating_point]:
        agree(run, fill, x, value, device=device)
    for value in [-1e10, 1e10, *special * (not dtype.is_floating_point)]:
        with pytest.raises(ks.Error, match=r"test_writes\.py:\d+: .*overflow"):
            run(x.to(device), value)


def test_jit_does_not_reuse_a_variant_for_a_float_that_overflows(device):
    mask = ks.jit(lambda x, value: x.masked_fill(x > 0, value))
    x = torch.ones(4, dtype=torch.float16, device=device)
    assert [mask(x, value)[0].item() for value in (2.0, -math.inf)] == [2, -math.inf]
    assert len(mask.ops) == 1
    with pytest.raises((ks.Error, RuntimeError), match="overflow"):
        mask(x, -1e9)


def test_atomic_sums_are_refused_when_results_must_repeat(emulated):
    def total(x, index):
        return x.new_zeros(2).index_add_(0, index, x)  # refused

    torch.use_deterministic_algorithms(True)
    try:
        with refused_at(total, "no fixed order"):
            ks.capture(total, (torch.randn(3), torch.tensor([0, 1, 0])))
    finally:
        torch.use_deterministic_algorithms(False)
