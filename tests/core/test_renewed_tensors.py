"""Tensors that each call stores anew are exported, unless a later call uses an earlier one's."""

import pytest
import torch
from torch import nn

import kernship as ks


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_an_lstm_whose_weight_is_computed_in_each_call(emulated, norm):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = norm(nn.LSTM(4, 4), "weight_hh_l0")

        def forward(self, x):
            return self.lstm(x)[0]

    model, x = Model().eval(), torch.randn(2, 1, 4)
    compiled = ks.compile(model, (x,), backends=["onnx"])
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(x), model(x))


def delays(depth):
    def step(x, line):
        if not line:
            line += [torch.zeros(2)] * depth
        y = x + line[0]
        line[:] = [*line[1:], x * 2]
        return y

    return step


def counts_on_a_tensor(x, line):
    y = x * 2
    y.count = line[0].count + 1 if line else 0
    line[:] = [y]
    return x * (2 if y.count > 100 else 3)


@pytest.mark.parametrize("step", [*map(delays, (1, 2, 3, 12)), counts_on_a_tensor])
def test_a_tensor_that_a_later_call_uses(emulated, step):
    line = []
    with pytest.raises(ks.Error, match="changes line, and a later call depends on that"):
        ks.capture(lambda x: step(x, line), (torch.ones(2),))
