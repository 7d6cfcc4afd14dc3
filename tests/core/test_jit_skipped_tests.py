"""`ks.jit` on code that tests a tensor's contents unless it is being compiled."""

import types

import pytest
import torch
import torch.nn.functional as F
from support import refused_at
from torch import nn

import kernship as ks
from kernship.testing.conformance.kernels import add_one


def same(fast, plain, *args):
    torch.testing.assert_close(fast(*args), plain(*args))


def _is_traced():
    return torch.compiler.is_compiling()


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


def _differs_when_full(x, mask):
    if not _is_traced() and mask.all():  # refused
        return x
    return (x * mask).cumsum(0)


def _differs_when_padded(x, mask):
    if _is_traced() or mask.all():  # refused
        return x
    return x * mask


@pytest.mark.runs_python
@pytest.mark.parametrize("function", [_differs_when_full, _differs_when_padded])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("last", [0, 1])
def test_a_compilers_path_with_other_results_is_found_from_any_mask(device, function, dtype, last):
    x = torch.randn(4, device=device)
    masks = [torch.tensor([1, 1, 1, n], dtype=dtype, device=device) for n in (last, 1 - last)]
    with refused_at(function, "then gives other results"):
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
def test_a_test_of_floats_is_never_left_out(device):
    fast, x = ks.jit(_mends_nan), torch.randn(4, device=device)
    with refused_at(_mends_nan, "for some floats"):
        ks.jit(_mends_nan, strict=True)(x)
    for given in (x, x.log() + torch.nan):
        same(fast, _mends_nan, given)


@pytest.mark.runs_python
def test_a_check_that_the_first_call_fails_raises_its_own_error(device):
    def function(ids):
        if not _is_traced() and (ids < 0).any():
            raise ValueError("negative")
        return ids + 1

    with pytest.raises(ValueError, match="negative"):
        ks.jit(function)(torch.tensor([2, -1], device=device))


def test_the_comparison_leaves_state_and_arguments_alone(device):
    total, x = torch.zeros(8, device=device), torch.ones(8, device=device)

    def function(x, mask):
        total.add_(_masked(x, mask))
        return x.mul_(2)

    ks.jit(function, strict=True)(x, x > 0)
    assert (total.tolist(), x.tolist()) == ([1] * 8, [2] * 8)


def test_paths_that_round_differently_are_taken(device):
    def function(x, mask):
        if not _is_traced() and mask.all():
            return (x + 100) - 100
        return x * mask

    fast, x = ks.jit(function, strict=True), torch.randn(64, device=device).bfloat16()
    assert torch.equal(fast(x, x < 100), x)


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
@pytest.mark.parametrize("kind", ["tensor", "statistics", "generator", "list"])
def test_an_effect_of_the_plain_path_alone_happens_just_as_in_eager(device, kind):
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
                else:
                    seen.append(1)
            return x * mask

        fast, x = prepare(function), torch.arange(8.0, device=device).view(2, 4)
        for mask in (x > 0, x >= 0, x > 0):
            fast(x, mask)
        return total, norm.running_mean, generator.get_state(), len(seen)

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
