"""Runs of ordinary operators inside an op give what eager gives, at every size."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import refused_at
from torch.export import Dim

import kernship as ks
from kernship.errors import ExecutionError, GuardError
from kernship.lowering.inductor import codegen
from kernship.support import cache, settings
from kernship.testing.conformance.kernels import add_one

ROWS, COLUMNS = Dim("rows", min=0, max=1000), Dim("columns", min=0, max=1000)
SIZES = [(5, 7), (1, 3), (3, 1), (1, 1), (0, 2), (2, 0), (33, 17)]
INF, NAN = math.inf, math.nan


def copies(arguments):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]


def agree(run, function, *arguments, **tolerances):
    """Compares the results, and the arguments afterwards."""
    ours, theirs = copies(arguments), copies(arguments)
    got, want = (run(*ours), ours), (function(*theirs), theirs)
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def captured_agrees(function, *arguments, **tolerances):
    agree(ks.capture(function, arguments), function, *arguments, **tolerances)


def launches(op):
    (variant,) = [v for v in op._native.data().variants if not v.refusal]
    return len(variant.steps)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sum(0), x.mean(1), x.softmax(1)),
        lambda x: torch.cat([x.t(), -x.t()], 1) * x.shape[0],
        lambda x: add_one(x * 2).flip(0) + x,
    ],
)
def test_every_declared_size(device, function):
    op = ks.capture(function, (torch.randn(5, 7, device=device),), ({0: ROWS, 1: COLUMNS},))
    for sizes in SIZES:
        agree(op, function, torch.randn(sizes, device=device))


def rms_norm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * (1 + weight)


def test_a_norm_is_one_launch_and_its_float_may_change(device):
    fast = ks.jit(rms_norm)
    for rows, eps in [(4, 1e-6), (9, 0.5)]:
        x, weight = torch.randn(rows + 1, 48, device=device).bfloat16().split([rows, 1])
        agree(fast, rms_norm, x, weight[0], eps)
    (op,) = fast.ops
    assert launches(op) == 1


def test_equal_layers_are_lowered_once(device, monkeypatch):
    calls, generate = [], codegen.generate
    monkeypatch.setattr(codegen, "generate", lambda *a: calls.append(a) or generate(*a))

    def layers(x, weights):
        for weight in weights:
            x = add_one(x.tanh() * weight)
        return x

    captured_agrees(layers, torch.randn(3, 8, device=device), torch.randn(4, 8, device=device))
    assert len(calls) == 1


def shifts(x):
    x[1:] = x[:-1] * 2


def transposes(x):
    x.copy_(x.t() + 1)


def keeps_the_old_value(x):
    old = x.clone()
    x += 1
    return old, old * x


def fills_a_part(x):
    y = x * 2
    y[0] = 5
    y.diagonal().add_(1)
    return y.sum(0), y


def scales_a_list(x):
    torch._foreach_mul_([x[0], x[2]], 2.0)


def permutes_rows(x):
    x[torch.arange(39, -1, -1, device=x.device)] = x + 1


@pytest.mark.parametrize(
    "function",
    [shifts, transposes, keeps_the_old_value, fills_a_part, scales_a_list, permutes_rows],
)
def test_writes_in_place(device, function):
    captured_agrees(function, torch.randn(40, 40, device=device))


def test_arguments_that_overlap(device):
    def function(a, b):
        a.copy_(b * 2)
        return b + 1

    fast, ours = ks.jit(function), torch.randn(3000, device=device)
    theirs = ours.clone()
    got, want = fast(ours[1:], ours[:-1]), function(theirs[1:], theirs[:-1])
    torch.testing.assert_close((got, ours), (want, theirs))


def test_a_cache_is_updated_without_a_copy_of_it(device):
    def append(cache, positions, new):
        cache.index_copy_(1, positions, new * 2)

    cache, new = torch.randn(2, 64, 8, device=device), torch.randn(2, 3, 8, device=device)
    arguments = cache, torch.tensor([9, 4, 63], device=device), new
    op = ks.capture(append, arguments)
    agree(op, append, *arguments)
    assert launches(op) == 1


def test_batch_norm_in_training_updates_its_statistics(device):
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    statistics = torch.zeros(3, device=device), torch.ones(3, device=device)
    captured_agrees(function, torch.randn(4, 3, 5, device=device), *statistics)


def test_literal_tensors(device):
    def function(x):
        return x[:, [2, 0, -1]] * torch.tensor([0.5, -2.0, 1e-30], device=x.device)

    captured_agrees(function, torch.randn(4, 5, device=device), rtol=1e-6, atol=0)


def test_integers_made_from_positions_keep_their_width(device):
    def function(x):
        counts = torch.arange(x.shape[0], device=x.device)
        steps = torch.arange(0, x.shape[0] << 28, 1 << 28, device=x.device)
        narrow = counts.to(torch.int8) + x, counts.bool().long()
        return (counts * 100_000) * (counts * 100_000), steps, *narrow, torch.fmod(counts - 9, 4)

    captured_agrees(function, torch.zeros(300, dtype=torch.int64, device=device))


def test_exact_arithmetic(device):
    def on_floats(a, b):
        signs = (-a).signbit(), (a.clamp(max=9) * -0.0).signbit(), a.double().signbit()
        return a // b, a % b, a / b, a * a.new_zeros(()), *signs

    def on_integers(a, b):
        return a << b, a >> b, a**b, a**40, 3 ** b.abs()

    a = torch.tensor([1, 0, -0.0, 1e30, -7.5, 5, 1e-42, INF, 3], device=device)
    b = torch.tensor([0.1, 3, 2, 7, 2, 0, 2, 2, -INF], device=device)
    ours, theirs = ks.capture(on_floats, (a, b))(a, b), on_floats(a.cpu(), b.cpu())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_device=False)
    a, b = torch.tensor([[5, -5, 1, -1, 2**40, -3], [64, 70, -1, -3, 3, 5]], device=device)
    captured_agrees(on_integers, a, b)


@pytest.mark.parametrize(
    "function", [lambda x, n: x.masked_fill(x > 0, n), lambda x, n: torch.full_like(x, n)]
)
def test_a_varying_integer_that_overflows_a_fill_is_an_error(device, function):
    fast, x = ks.jit(function, strict=True), torch.ones(4, dtype=torch.uint8, device=device)
    for fitting in (7, 255):
        agree(fast, function, x, fitting)
    with pytest.raises(ks.Error, match="overflow"):
        fast(x, 300)


def test_repeated_squaring_takes_linear_time_to_lower(device):
    def function(x):
        for _ in range(40):
            x = x * x
        return x

    captured_agrees(function, torch.tensor([-1.0, 0.5, 2.0], device=device))


def test_a_number_is_not_rounded_to_sixteen_bits(device):
    x = torch.tensor([1e-3, 0.25], dtype=torch.float16, device=device)

    def function(x, scale):
        return x * 1e5, x * scale, x * torch.tensor(1e10).sqrt()

    captured_agrees(function, x, 1e5, rtol=0, atol=0)


def test_a_jitted_call_that_breaks_a_kernels_assumption_gets_another_op(device):
    def function(x):
        return F.adaptive_avg_pool2d(x, 2)

    for _ in range(2):  # the second function finds each op in the cache
        fast = ks.jit(function)
        for size in (4, 5, 6):
            agree(fast, function, torch.randn(3, size, size, device=device))


BAD_INDICES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "index_copy": lambda x, i: x.index_copy_(0, i, x[:1] + 1),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x[:1], i),
    "assertion": lambda x, i: torch._assert_async(((i >= 0) & (i < 4)).all(), "it's \\ {bad}") or x,
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_out_of_range_is_an_error(emulated, name):
    function, x = BAD_INDICES[name], torch.randn(4, 4)
    op = ks.capture(function, (x, torch.tensor([3])))
    agree(op, function, x, torch.tensor([3]))
    for index in (4, -1, 2**32 + 1):
        before = x.clone()
        with pytest.raises(ExecutionError, match="assertion failed"):
            op(x, torch.tensor([index]))
        assert torch.equal(x, before)


def test_an_index_that_is_made_from_nan_is_checked(emulated):
    def function(x, positions):
        return x[positions.clamp(0, 3).long()]

    op = ks.capture(function, (torch.randn(4), torch.zeros(2)))
    with pytest.raises(ExecutionError, match="assertion failed"):
        op(torch.randn(4), torch.tensor([1, NAN]))


def test_values_at_the_edges(device):
    def function(x):
        alone = F.layer_norm(x[:, None], (1,)), x[:, None].var(1, correction=0)
        alone += torch.var_mean(x[:0], correction=-1)
        return *alone, *x.frexp(), x.frac()

    x = torch.tensor([NAN, INF, -0.0, 1e-42, -6.5], device=device)
    captured_agrees(function, x)


def from_the_start_of_storage(x):
    return x.as_strided((2,), (1,), 3) * 2  # refused


def test_a_strided_view_stays_inside_its_argument(device):
    def function(x):
        return torch.as_strided_copy(x, (2, 2), (1, 2), x.storage_offset() + 3)

    x = torch.arange(20.0, device=device)
    op = ks.capture(function, (x[:10],), ({0: ROWS},))
    torch.testing.assert_close(op(x[5:15]), function(x[5:15]))
    with pytest.raises(GuardError, match="reaches outside"):
        op(x[:6])
    with refused_at(from_the_start_of_storage, "start of a storage"):
        ks.capture(from_the_start_of_storage, (x,))


def factorises(x):
    return torch.linalg.qr(x * 2)[0]  # refused


def test_a_refusal_names_the_line():
    with refused_at(factorises, "linalg_qr.* no kernel"):
        ks.capture(factorises, (torch.ones(4, 4),), archs="sm_90")


def test_a_size_at_which_eager_fails_is_refused(device):
    x = torch.randn(3, 4, device=device)
    op = ks.capture(lambda x: x.amax(0), (x,), ({0: ROWS},))
    agree(op, lambda x: x.amax(0), x)
    with pytest.raises(GuardError, match="amax"):
        op(x[:0])


def test_a_small_example_does_not_give_tiny_blocks():
    op = ks.capture(
        lambda x: x.sin(), (torch.ones(2),), ({0: Dim("n", min=1, max=2**20)},), "sm_90"
    )
    (block,) = set(re.findall(r"grid \[\(n \+ \d+\) // (\d+)", op.describe()))
    assert int(block) >= 256


@pytest.mark.gpu
@pytest.mark.cold_cache
def test_block_sizes_are_tuned_on_a_gpu():
    x = torch.randn(512, 8192, device="cuda")
    captured_agrees(lambda x: x.sin(), x)
    (result,) = (settings.cache_dir() / cache.TUNING.folder).iterdir()
    assert "fused" in result.read_text()
