"""A model takes any layout of an input, unless eager's result would depend on it."""

import pytest
import torch

import kernship as ks
from kernship.errors import GuardError


def transposed(device):
    return torch.randn(3, 4, device=device).t()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.contiguous().add_(1) * 2,
        lambda x: (x.reshape(-1).mul_(2), x + 1)[1],
        lambda x: x.as_strided((2, 2), (1, 2)) * 2,
    ],
)
@pytest.mark.parametrize("example_is_transposed", [False, True])
def test_another_layout_is_refused(device, model, example_is_transposed):
    example, other = transposed(device), transposed(device).contiguous()
    if not example_is_transposed:
        example, other = other, example
    compiled = ks.compile(model, (example,), backends=["onnx"])
    ours, theirs = example.clone(), example.clone()
    torch.testing.assert_close((compiled(ours), ours), (model(theirs), theirs))
    with pytest.raises(GuardError, match="x must be laid out as in the example"):
        compiled(other)


@pytest.mark.parametrize("model", [lambda x: x.reshape(-1) * 2, lambda x: x.add_(1) * 2])
def test_another_layout_is_taken(device, model):
    compiled = ks.compile(model, (torch.randn(4, 3, device=device),), backends=["onnx"])
    theirs = (ours := transposed(device)).clone()
    torch.testing.assert_close((compiled(ours), ours), (model(theirs), theirs))


def test_a_returned_buffer_is_verified(device):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(3, device=device))

        def forward(self, x):
            return self.count.add_(x)

    compiled = ks.compile(Counter(), (torch.ones(3, device=device),), backends=["onnx"])
    assert compiled.verify().checked
