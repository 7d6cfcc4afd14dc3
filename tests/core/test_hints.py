"""Code that only helps a profiler or cuDNN does not stand in the way of a trace."""

import pytest
import torch
from support import export

import kernship as ks

pytestmark = pytest.mark.usefixtures("emulated")
X = torch.linspace(-1, 1, 24).reshape(3, 2, 4)


@torch.profiler.record_function("whole")
def profiled(x):
    with torch.profiler.record_function("part"):
        return x + 1


def test_a_profilers_ranges(kind):
    assert torch.equal(export(kind, profiled, X)(X), X + 1)


def test_a_profilers_ranges_under_jit():
    assert torch.equal(ks.jit(profiled, strict=True)(X), X + 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        profiled(X)
    assert {"whole", "part"} <= {event.name for event in profile.events()}


class Flattening(torch.nn.GRU):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)


def assigned():
    lstm = torch.nn.LSTM(4, 4)
    lstm.load_state_dict(torch.nn.LSTM(4, 4).state_dict(), assign=True)
    return lstm


@pytest.mark.parametrize("make", [lambda: Flattening(4, 4), assigned])
def test_recurrent_layers_that_flatten_their_weights(make):
    model = make().eval()
    compiled = ks.compile(model, (X,), backends=["onnx"])
    compiled.verify()
    with torch.no_grad():
        torch.testing.assert_close(compiled(X), model(X))
