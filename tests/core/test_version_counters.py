"""A jitted call advances a tensor's version counter only where eager does."""

import pytest
import torch

import kernship as ks

pytestmark = pytest.mark.usefixtures("emulated")


@pytest.mark.parametrize(
    ("write", "advances"),
    [
        (lambda w: w.data.clamp_(-1, 1).sum(), False),
        (lambda w: w.data[1:].zero_().sum(), False),
        (lambda w: w.detach().clamp_(-1, 1).sum(), True),
        (lambda w: w.copy_(w.data.mul_(2) + 1).sum(), True),
    ],
)
def test_a_write_through_data_is_hidden_from_autograd(write, advances):
    values = []
    for function in (write, ks.jit(write, strict=True)):
        w = torch.nn.Parameter(torch.full((2,), 3.0))
        with torch.no_grad():
            function(w)
        assert bool(w._version) == advances
        values.append(w.tolist())
    assert values[0] == values[1]
