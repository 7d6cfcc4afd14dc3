"""Tensors that are made of NumPy arrays, or share their memory."""

import numpy as np
import pytest
import torch
from support import refused_at

import kernship as ks

X = torch.ones(2)
COPIES = {
    "tensor": lambda a, x: torch.tensor(a),
    "clone": lambda a, x: torch.from_numpy(a).clone(),
    "as_tensor": lambda a, x: torch.as_tensor(a, device=x.device),
    "to a device": lambda a, x: torch.from_numpy(a).to(x.device),
    "to a tensor": lambda a, x: torch.from_numpy(a).to(x),
    "cuda": lambda a, x: torch.from_numpy(a).cuda(),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_has_the_values_that_the_array_had_then(emulated, copy):
    staging = np.zeros(4, np.float32)

    def uploads(x):
        copies = []
        for value in (2, 3):
            staging[:] = value
            copies.append(copy(staging[::2], x))
        return x * copies[0].add_(5) * copies[1]

    assert ks.compile(uploads, (X,), backends=["onnx"])(X).tolist() == [21, 21]


def test_an_array_as_an_index(emulated):
    def gathers(x):
        index, parts = np.arange(2), []
        for _ in range(2):
            parts.append(x[index])
            index += 2
        return torch.cat(parts)

    x = torch.arange(4.0)
    assert ks.compile(gathers, (x,), backends=["onnx"])(x).tolist() == x.tolist()


def test_shared_memory_that_is_only_read(emulated):
    array = np.full(2, 3, np.float32)
    tensor = torch.from_numpy(array)

    def reads(x):
        return x * tensor * torch.from_numpy(array) * float(array[0])

    assert ks.compile(reads, (X,), backends=["onnx"])(X).tolist() == [27, 27]


def test_a_write_that_the_other_would_see_is_refused(emulated):
    lasting = torch.zeros(2)
    view = lasting.numpy()

    def uses_it_later(x):
        array = np.ones(2, np.float32)
        tensor = torch.from_numpy(array)
        array *= 3
        return x * tensor  # refused

    def returns_it_later(x):  # refused
        array = np.ones(2, np.float32)
        tensor = torch.from_numpy(array)
        array *= 3
        return x + 1, tensor

    def writes_the_tensor(x):
        array = np.ones(2, np.float32)
        torch.from_numpy(array).mul_(3)  # refused
        return x * float(array[0])

    def writes_a_lasting_array(x):
        view[:] = 2  # refused
        return x * lasting

    def puts_it_back(x):
        view[:] = 2
        y = x * lasting  # refused
        view[:] = 0
        return y

    def writes_a_lasting_tensor(x):
        lasting.add_(1)  # refused
        return x * float(view[0])

    for function in (
        *(uses_it_later, returns_it_later, writes_the_tensor),
        *(writes_a_lasting_array, puts_it_back, writes_a_lasting_tensor),
    ):
        with refused_at(function, "array"):
            ks.compile(function, (X,), backends=["onnx"])
    assert not view.any()


@pytest.mark.runs_python
def test_a_jitted_write_to_an_argument_shows_in_its_array(emulated):
    tensor = torch.ones(1)
    array = tensor.numpy()
    counts = ks.jit(lambda x, t: (t.add_(1), x * float(array[0]))[1])
    assert [counts(X, tensor)[0].item() for _ in range(3)] == [2, 3, 4]
