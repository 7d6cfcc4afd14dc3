"""A setter that changes nothing during a capture must still act in later calls."""

from unittest import mock

import pytest
import torch

import kernship as ks

X = torch.ones(3)
SETTINGS = {
    "gradients": (torch.set_grad_enabled, torch.is_grad_enabled),
    "flash": (torch.backends.cuda.enable_flash_sdp, torch.backends.cuda.flash_sdp_enabled),
    "autocast": (
        lambda on: torch.set_autocast_enabled("cpu", on),
        lambda: torch.is_autocast_enabled("cpu"),
    ),
    "denormals": (
        lambda on: torch.set_flush_denormal(on),
        lambda: (torch.tensor([1e-39]) * 1).item() == 0,
    ),
}


@pytest.mark.runs_python
@pytest.mark.parametrize("value", [False, True])
@pytest.mark.parametrize(("put", "get"), SETTINGS.values(), ids=SETTINGS)
def test_a_setter_acts_in_every_call(emulated, put, get, value):
    @ks.jit
    def sets(x):
        put(value)
        return x[1:]

    before = get()
    try:
        for given in (value, value, not value):
            put(given)
            sets(X)
            assert get() == value
    finally:
        put(before)


def test_a_replaced_operator_of_tensors_is_seen(emulated):
    subtracts = ks.jit(lambda x: x - 2)
    assert subtracts(X).tolist() == [-1] * 3
    with mock.patch.object(torch.Tensor, "__sub__", lambda x, _: x * 3):
        assert subtracts(X).tolist() == [3] * 3
