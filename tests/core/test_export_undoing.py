"""A capture leaves large arrays, an object's class and PyTorch's settings as they were."""

import numpy as np
import pytest
import torch
from support import ROWS, refused_at

import kernship as ks
from kernship.tracing.device import tf32_settings

pytestmark = pytest.mark.usefixtures("emulated", "backend_settings")

X = torch.arange(8.0)
LATER = "a later call depends on that"
ARRAYS = {
    "large": lambda: np.zeros(1 << 18),
    "objects": lambda: np.array([0, None]),
    "bytes": lambda: bytearray(1 << 21),
}


class Model(torch.nn.Module):
    def __init__(self, step, array=None):
        super().__init__()
        self.step, self.array = step, array

    def forward(self, x):
        return self.step(self, x)


class Tripling(Model):
    def forward(self, x):
        return x * 3


class Unchanged(Model):
    pass


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_a_counter_in_an_array_is_refused_only_if_it_is_read(make):
    def reads(self, x):
        self.array[0] += 1  # refused
        return x * (2 if self.array[0] < 100 else 3)

    def writes(self, x):
        self.array[0] = 7
        return x * 2

    array = make()
    with refused_at(reads, LATER):
        ks.capture(Model(reads, array), (X,))
    assert torch.equal(ks.capture(Model(writes, array), (X,))(X), X * 2)
    assert array[0] == 0


def test_a_change_of_class_is_undone_and_refused_if_it_matters():
    def become(self, x):
        self.__class__ = self.array  # refused
        return x * 2

    with refused_at(become, f"self.__class__, and {LATER}"):
        ks.capture(model := Model(become, Tripling), (X,))
    assert type(model) is Model
    assert torch.equal(ks.capture(model := Model(become, Unchanged), (X,))(X), X * 2)
    assert type(model) is Model


def by_flag():
    torch.backends.cuda.matmul.allow_tf32 = True


def by_precision():
    torch.set_float32_matmul_precision("high")


def by_new_name():
    torch.backends.cudnn.conv.fp32_precision = "ieee"


@pytest.mark.parametrize("change", [by_flag, by_precision, by_new_name])
def test_export_and_verify_leave_tf32_as_it_was(change):
    def step(self, x):
        change()
        with torch.no_grad():
            return x * 2

    before = tf32_settings()
    compiled = ks.compile(Model(step), (X,), backends=["onnx"])
    assert tf32_settings() == before
    compiled.verify()
    assert tf32_settings() == before
    assert torch.is_grad_enabled()
    assert not torch.backends.cuda.matmul.allow_tf32


def widens(self, x):
    y = x + torch.ones(1)
    torch.set_default_dtype(torch.float64)  # refused
    return y


def tells_another_path(self, x):
    if len(x) > 4:
        torch.backends.cudnn.benchmark = True  # refused
        return x * 2
    return x * (3 if torch.backends.cudnn.benchmark else 4)


@pytest.mark.parametrize("step", [widens, tells_another_path])
def test_a_setting_that_a_later_call_reads_is_refused_and_undone(step):
    with refused_at(step, f"PyTorch's setting .*{LATER}"):
        ks.capture(Model(step), (X,), ROWS)
    assert torch.get_default_dtype() is torch.float32
    assert not torch.backends.cudnn.benchmark


@pytest.mark.runs_python
def test_jit_repeats_a_move_of_an_attribute_that_it_has_undone():
    def moves(x):
        first = model.step
        del model.step
        model.step = first
        return x * 2

    model = Model(None)
    ks.jit(moves)(X)
    assert [*vars(model)][-2:] == ["array", "step"]
