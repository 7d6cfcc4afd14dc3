"""What the user does with the tensors of `Compiled.state`."""

import pytest
import torch

import kernship as ks
from kernship.errors import ArgumentError

X = torch.ones(2)


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x)


@pytest.fixture
def compiled(emulated):
    return ks.compile(Total(), (X,), backends=["onnx"])


def test_autograd_sees_a_write_to_state(compiled):
    loss = (torch.ones(2, requires_grad=True) * compiled(X)).sum()
    compiled(X)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_that_no_longer_fits_is_refused(compiled):
    for state in ({}, {"total": None}, {"total": torch.zeros(4)[::2]}, {"total": X + 1, "x": X}):
        compiled.state = state
        with pytest.raises(ArgumentError, match=r"test_compiled_state.*'total'.*reset_state"):
            compiled(X)
    compiled.reset_state()
    assert compiled(X).tolist() == [1, 1]
