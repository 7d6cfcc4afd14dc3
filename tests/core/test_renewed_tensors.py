"""Tensors that each call stores anew are exported, unless a later call uses an earlier one's."""

import pytest
import torch
from support import ROWS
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


@pytest.mark.parametrize("count", [2, 4, 100])
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x * 2, lambda x: (x, 1), len])
def test_a_list_that_is_used_once_it_is_long_enough(emulated, keep, count):
    def step(x):
        line.append(keep(x))
        return x * (2 if len(line) > count else 3)

    line = []
    with pytest.raises(ks.Error, match="changes line, and a later call depends on that"):
        ks.capture(step, (torch.ones(2),), ROWS)


def test_a_list_that_is_only_added_to(emulated):
    line = []
    op = ks.capture(lambda x: line.append(x) or x * 2, (torch.ones(2),), ROWS)
    assert (op(torch.ones(3)).tolist(), line) == ([2] * 3, [])
