"""Code that tests a tensor's contents unless it is being compiled."""

import copy
import io
import itertools
import logging
import os
import types

import pytest
import torch
import torch.nn.functional as F
from support import refused_at
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.compiler import is_compiling

import kernship as ks
from kernship.testing.conformance.kernels import add_one

UNPROVEN = "could not be shown to give the same results"


def same(fast, plain, *args):
    torch.testing.assert_close(fast(*args), plain(*args), equal_nan=True)


def _is_traced():
    return torch.compiler.is_compiling()


def all_masks(device, length=3):
    bits = itertools.product((True, False), repeat=length)
    return [torch.tensor([mask], device=device) for mask in bits]


def _masked(x, mask):
    if not _is_traced() and mask.all():
        return x
    return x * mask


def test_only_a_question_that_leads_to_a_test_of_contents_is_told_of_a_compiler(device):
    def function(x, mask):
        return _masked(x, mask) + (100 if _is_traced() else 1)

    fast, x = ks.jit(function, strict=True), torch.randn(8, device=device)
    for mask in (x > -100, x > 0):
        same(fast, function, x, mask)
    assert len(fast.ops) == 1


def test_a_number_from_contents_is_never_avoided(device):
    def function(x):
        return x if _is_traced() else x * x.sum().item()

    with pytest.raises(ks.Error, match="reads a tensor's value"):
        ks.jit(function, strict=True)(torch.ones(8, device=device))


# Each gives two conditions, which are both true if all of the mask is, and only then.
IS_FULL = {
    "all": lambda mask: (mask.all(), True),
    "count": lambda mask: (mask.sum() == mask.numel(), True),
    "none missing": lambda mask: (~(~mask).any(), True),
    "zero missing": lambda mask: (mask.logical_not().sum() == 0, True),
    "equal": lambda mask: (torch.all(mask == 1), True),
    "running count": lambda mask: (((~mask).cumsum(-1)[:, -1] == 0).all(), True),
    "two parts": lambda mask: (mask[:, :1].all(), mask[:, 1:].all()),
}
# Each is true of a full mask, and of some others.
SEEMS_FULL = {
    "any": lambda mask: (mask.any(), True),
    "all but one": lambda mask: (mask.sum() >= mask.numel() - 1, True),
    "the end": lambda mask: (mask[:, 1:].all(), True),
    "every other": lambda mask: (mask[:, ::2].all(), True),
    "both ends": lambda mask: (mask[:, :1].all(), mask[:, 2:].all()),
    "early count": lambda mask: (((~mask).cumsum(-1)[:, 1] == 0).all(), True),
    "either": lambda mask: ((mask | mask.flip(-1)).all(), True),
}
# Each leaves `x` as it is under a full mask.
APPLIED = {
    "product": lambda x, mask: mask * x,
    "where": lambda x, mask: torch.where(mask, x, -1.0),
    "fill": lambda x, mask: x.masked_fill(~mask, -torch.inf),
    "bias": lambda x, mask: x + (1.0 - mask.to(x.dtype)) * -1e4,
}


def with_shortcut(conditions, applied):
    def function(x, mask):
        first, second = conditions(mask)
        is_full = not _is_traced() and bool(first) and bool(second)  # refused
        return (x if is_full else applied(x, mask)).exp()

    return function


@pytest.mark.parametrize(("test", "applied"), [*zip(IS_FULL, itertools.cycle(APPLIED))])
def test_a_shortcut_for_a_full_mask_is_proved(device, test, applied):
    function = with_shortcut(IS_FULL[test], APPLIED[applied])
    fast, x = ks.jit(function, strict=True), torch.randn(1, 3, device=device)
    for mask in all_masks(device):
        same(fast, function, x, mask)


@pytest.mark.parametrize("test", SEEMS_FULL)
def test_a_shortcut_that_other_masks_take_too_is_refused(device, test):
    function = with_shortcut(SEEMS_FULL[test], APPLIED["product"])
    with refused_at(function, UNPROVEN):
        ks.jit(function, strict=True)(torch.randn(1, 3, device=device), all_masks(device)[0])


@pytest.mark.runs_python
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_numbers_that_are_all_true_need_not_be_ones(device, dtype):
    def function(x, mask):
        return -_masked(x, mask)

    fast, x = ks.jit(function), torch.randn(4, device=device)
    for value in (1, 2):
        same(fast, function, x, torch.full([4], value, dtype=dtype, device=device))


def _differs_when_full(x, mask):
    if not _is_traced() and mask.all():  # refused
        return x * 1
    return (x * mask).cumsum(0)


def _differs_when_padded(x, mask):
    if _is_traced() or mask.all():  # refused
        return x * 1
    return x * mask


@pytest.mark.runs_python
@pytest.mark.parametrize("function", [_differs_when_full, _differs_when_padded])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("last", [0, 1])
def test_a_compilers_path_with_other_results_is_found_from_any_mask(device, function, dtype, last):
    x = torch.randn(4, device=device)
    masks = [torch.tensor([1, 1, 1, n], dtype=dtype, device=device) for n in (last, 1 - last)]
    with refused_at(function, UNPROVEN):
        ks.jit(function, strict=True)(x, masks[0])
    fast = ks.jit(function)
    for mask in masks:
        same(fast, function, x, mask)
    assert [int(mask[-1]) for mask in masks] == [last, 1 - last]


def _mends_nan(x):
    if not _is_traced() and x.isnan().any():  # refused
        return x.nan_to_num()
    return x * 1


@pytest.mark.runs_python
def test_a_repair_of_rare_floats_is_never_left_out(device):
    fast, x = ks.jit(_mends_nan), torch.randn(4, device=device)
    with refused_at(_mends_nan, UNPROVEN):
        ks.jit(_mends_nan, strict=True)(x)
    for given in (x, x.log() + torch.nan):
        same(fast, _mends_nan, given)


def _computed_mask(x, ids):
    return _differs_when_full(x, ids != 0)


def _mask_from_lengths(x, ids):
    return _differs_when_full(x, torch.arange(4, device=x.device) < ids.sum())


def _two_masks(x, ids):
    left, right = ids[:2] != 0, ids[2:] != 0
    return x + 1 if not _is_traced() and left.all() and not right.all() else x * 1


def _empty_mask(x, ids):
    return x * 1 if not _is_traced() and not ids.any() else x * (ids != 0)


def _differs_for_other_floats(x, ids):
    return x * 2 if not _is_traced() and ids.all() else x * (ids != 0)


@pytest.mark.runs_python
@pytest.mark.parametrize(
    "function",
    [_computed_mask, _mask_from_lengths, _two_masks, _empty_mask, _differs_for_other_floats],
)
def test_the_first_calls_values_do_not_matter(device, function):
    fast = ks.jit(function)
    same(fast, function, torch.zeros(4, device=device), torch.tensor([0, 1, 1, 0], device=device))
    for ids in all_masks(device, 4):
        same(fast, function, torch.randn(4, device=device), ids[0].long())


def _differs_when_long(x, mask):
    if not _is_traced() and mask.all():  # refused
        return x.flip(0) if len(x) > 40 else x.clone()
    return x * mask


@pytest.mark.runs_python
def test_a_shortcut_is_checked_at_all_sizes_that_the_op_takes(device):
    fast = ks.jit(_differs_when_long)
    for length in (4, 41):
        x = torch.randn(length, device=device)
        same(fast, _differs_when_long, x, x < 100)
    assert len(fast.ops) == 1


@pytest.mark.runs_python
@pytest.mark.parametrize("place", ["attribute", "environment"])
def test_state_that_only_a_shortcut_reads_is_guarded(device, monkeypatch, place):
    settings = types.SimpleNamespace(doubles=False)

    def shortcut(x):
        return x * 2 if settings.doubles or os.environ.get("DOUBLES") else x.clone()

    def function(x, mask):
        return shortcut(x) if not _is_traced() and mask.all() else x * mask

    fast, x = ks.jit(function), torch.randn(4, device=device)
    same(fast, function, x, x < 100)
    assert len(fast.ops) == 1
    if place == "attribute":
        settings.doubles = True
    else:
        monkeypatch.setenv("DOUBLES", "1")
    same(fast, function, x, x < 100)


def _copies(x, mask):
    return copy.deepcopy(x) * 5 if not _is_traced() and mask.all() else x * mask


def _fails_unforeseen(x, mask):
    if not _is_traced() and mask.all():
        return x.view(-7) if vars(x) else x * 5  # only a fake tensor has attributes
    return x * mask


def _loops(x, mask):
    while not _is_traced() and (x > 2).any():
        x = x / 2
    return x * mask


@pytest.mark.runs_python
@pytest.mark.parametrize("function", [_copies, _fails_unforeseen, _loops])
def test_a_plain_path_that_cannot_be_traced_runs_as_python(device, function):
    x = torch.arange(6.0, device=device)
    same(ks.jit(function), function, x, x < 6)


@pytest.mark.runs_python
def test_a_shortcut_that_returns_its_argument_still_does(device):
    x = torch.ones(4, device=device)
    assert ks.jit(_masked)(x, x > 0) is x


@pytest.mark.runs_python
def test_a_shortcuts_result_keeps_its_layout(device):
    def function(x, mask):
        return x * 2 if not _is_traced() and mask.all() else mask * x * 2

    x, mask = torch.randn(3, 2, device=device).t(), torch.ones(2, 3, device=device).bool()
    torch.testing.assert_close(ks.jit(function)(x, mask), function(x, mask), check_stride=True)


@pytest.mark.runs_python
@pytest.mark.parametrize(
    "applied",
    [lambda x, mask: x + ~mask * 1.0, lambda x, mask: x - ~mask * -1.0],
)
def test_the_sign_of_zero_counts(device, applied):
    def function(x, mask):
        y = x if not _is_traced() and mask.all() else applied(x, mask)
        return y.atan2(x - 1)

    x = torch.tensor([-0.0, 0.0], device=device)
    same(ks.jit(function), function, x, x < 1)


@pytest.mark.parametrize(
    "used",
    [
        lambda x, add: add(x).softmax(-1),
        lambda x, add: add(x).log_softmax(-1),
        lambda x, add: add(x.view(2, 2, 3)).view(4, 3).double().softmax(-1),
        lambda x, add: (x + add(x * 2).t().t() * 0.5).softmax(-1),
        lambda x, add: F.scaled_dot_product_attention(x[None], x[None, 1:], x[None, 1:], add(x)),
    ],
)
def test_a_softmax_cannot_tell_that_zeros_were_added(device, used):
    def function(x, mask):
        if not _is_traced() and mask.all():
            return used(x, lambda scores: scores)
        return used(x, lambda scores: scores + torch.where(mask[0], 0.0, -1e9))

    fast, x = ks.jit(function, strict=True), torch.randn(4, 3, device=device)
    x[0] = -0.0
    for mask in all_masks(device)[:-1]:
        same(fast, function, x, mask)


@pytest.mark.runs_python
@pytest.mark.parametrize("told", [lambda y: 1 / y, lambda y: y.atan2(y * 0 - 1), torch.signbit])
def test_the_sign_of_zero_counts_on_the_way_to_a_softmax(device, told):
    def function(x, mask):
        y = x if not _is_traced() and mask.all() else x + ~mask * 1.0
        return told(y).float().clamp(-4, 4).softmax(-1)

    x = torch.tensor([-0.0, 0.0], device=device)
    same(ks.jit(function), function, x, x < 1)


def test_ordinary_spellings_are_proved(device):
    def function(x, mask):
        if not is_compiling() and mask.all().item():
            return x.exp()
        return x.masked_fill(mask == 0, 0).exp()

    fast, x = ks.jit(function, strict=True), torch.randn(1, 3, device=device)
    for mask in all_masks(device):
        same(fast, function, x, mask * 2)


def _raising(ids):
    if not isinstance(ids, FakeTensor) and not _is_traced() and (ids < 0).any():  # refused
        raise ValueError("negative")
    return ids + 1


def _checking(ids):
    if not isinstance(ids, FakeTensor) and not _is_traced():
        torch._check_value(bool((ids >= 0).all()), lambda: "negative")  # refused
    return ids + 1


@pytest.mark.runs_python
@pytest.mark.parametrize("function", [_raising, _checking])
def test_input_that_the_plain_call_rejects_gets_no_result(device, function):
    fast, ids = ks.jit(function), torch.tensor([2, 1], device=device)
    same(fast, function, ids)
    with pytest.raises(ValueError, match="negative"):
        fast(-ids)
    with refused_at(function, UNPROVEN):
        ks.compile(function, (ids,), backends=["native"])


def test_a_size_that_only_the_plain_call_rejects_gets_no_result(device):
    def function(x, mask):
        if not _is_traced() and mask.all():  # refused
            if len(x) >= 40:
                raise ValueError("too long")
            return x.exp()
        return (x * mask).exp()

    fast, x = ks.jit(function, strict=True), torch.ones(40, device=device)
    same(fast, function, x[:8], x[:8] > 0)
    with refused_at(function, UNPROVEN):
        fast(x, x > 0)


def test_a_path_that_no_call_has_taken_warns_of_nothing(device):
    logger, shown = logging.Logger("checks"), io.StringIO()
    logger.addHandler(logging.StreamHandler(shown))

    def function(ids):
        if not _is_traced() and (ids > 9).any():
            logger.warning("large")
        return ids + 1

    same(ks.jit(function, strict=True), function, torch.tensor([2, 1], device=device))
    assert not shown.getvalue()


def test_the_comparison_leaves_state_and_arguments_alone(device):
    total, x = torch.zeros(8, device=device), torch.ones(8, device=device)

    def function(x, mask):
        total.add_(_masked(x, mask))
        return x.mul_(2)

    ks.jit(function, strict=True)(x, x > 0)
    assert (total.tolist(), x.tolist()) == ([1] * 8, [2] * 8)


@pytest.mark.runs_python
def test_paths_that_round_differently_are_told_apart(device):
    def function(x, mask):
        if not _is_traced() and mask.all():
            return (x + 100) - 100
        return x * mask

    x = torch.randn(64, device=device).bfloat16()
    assert torch.equal(ks.jit(function)(x, x < 100), function(x, x < 100))


@pytest.mark.runs_python
def test_a_yes_is_not_left_in_the_model(device):
    class Remembers(nn.Module):
        compiled = None

        def forward(self, x, mask):
            if self.compiled is None:
                self.compiled = _is_traced()
            return x if not self.compiled and mask.all() else x * mask

    model, x = Remembers(), torch.randn(8, device=device)
    assert torch.equal(ks.jit(model)(x, x > 0), x * (x > 0))
    assert model.compiled is False


@pytest.mark.runs_python
@pytest.mark.parametrize("kind", ["tensor", "statistics", "generator", "list", "print"])
def test_an_effect_of_the_plain_path_alone_happens_just_as_in_eager(device, capsys, kind):
    def run(prepare):
        total, norm, seen = torch.zeros(2, 4, device=device), nn.BatchNorm1d(4).to(device), []
        generator = torch.Generator().manual_seed(0)

        def function(x, mask):
            if not _is_traced() and mask.all():
                if kind == "tensor":
                    total.view(-1).add_(x.flatten())
                elif kind == "statistics":
                    F.batch_norm(x, norm.running_mean, norm.running_var, training=True)
                elif kind == "generator":
                    torch.rand(1, generator=generator)
                elif kind == "print":
                    print("full")
                else:
                    seen.append(1)
            return x * mask

        fast, x = prepare(function), torch.arange(8.0, device=device).view(2, 4)
        for mask in (x > 0, x >= 0, x > 0):
            fast(x, mask)
        return (
            total,
            norm.running_mean,
            generator.get_state(),
            len(seen),
            len(capsys.readouterr().out),
        )

    torch.testing.assert_close(run(ks.jit), run(lambda function: function))


@pytest.mark.runs_python
@pytest.mark.parametrize(
    "function",
    [
        lambda x, batch: _differs_when_full(x, batch.mask),
        lambda x, batch: _differs_when_full(x, batch.mask).masked_fill(x == 0, -1e9),
        lambda x, batch: (x + 1, 1 if not _is_traced() and batch.mask.all() else 2),
    ],
)
def test_other_results_are_found_through_objects_bans_and_numbers(device, function):
    fast, x = ks.jit(function), torch.arange(6.0, device=device)
    for mask in (x < 5, x < 6):
        same(fast, function, x, types.SimpleNamespace(mask=mask))
    assert not fast.ops


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_kernels_and_layers_that_only_read_their_weights_are_taken(device, mode):
    weight, layer = torch.randn(8, device=device), nn.Linear(8, 8).to(device)

    def function(x, mask):
        return layer(_masked(x, mask) + add_one(weight)).relu_() * torch.tensor(2.0).mul_(2)

    with mode():
        x = torch.randn(8, device=device)
        same(ks.jit(function, strict=True), function, x, x > 0)


def test_an_export_refuses_only_the_sizes_at_which_the_paths_differ(device):
    def function(x, mask):
        if not isinstance(x, FakeTensor) and mask.all():
            return x.flip(0) if len(x) > 40 else x
        return x * mask

    x, shape = torch.randn(41, device=device), {0: torch.export.Dim("n", max=64)}
    example = x[:8], x[:8] > 0
    compiled = ks.compile(function, example, dynamic_shapes=(shape, shape), backends=["native"])
    same(compiled, function, x[:40], x[:40] < 100)
    with pytest.raises(ks.Error, match=UNPROVEN):
        compiled(x, x < 100)


@pytest.mark.parametrize("asks", [lambda x: is_fake(x), lambda x: isinstance(x, FakeTensor)])
def test_an_export_follows_the_plain_call_where_it_can(device, asks):
    def function(x):
        return torch.empty_like(x) if asks(x) else x + 1

    x = torch.randn(8, device=device)
    same(ks.compile(function, (x,), backends=["native"]), function, x)
