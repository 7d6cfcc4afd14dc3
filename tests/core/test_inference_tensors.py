"""A write to an inference tensor outside inference mode raises where eager's does."""

import pytest
import torch
from support import export

import kernship as ks
from kernship.testing.conformance.kernels import affine_kernel


@pytest.fixture(params=["jit", "op", "model"])
def captured(request, emulated):
    if request.param == "jit":
        return ks.jit(strict=True)
    return lambda function: export(request.param, function, torch.ones(4), torch.ones(4))


def inference_ones():
    with torch.inference_mode():
        return torch.ones(4)


@pytest.mark.parametrize("function", [lambda x, y: y.add_(x), lambda x, y: y[1:].fill_(2) + x[1:]])
def test_an_operator_may_not_write_one(captured, function):
    run, y = captured(function), torch.ones(4)
    run(inference_ones(), y)
    assert y[-1] == 2
    for call in (function, run):
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            call(torch.ones(4), inference_ones())
    with torch.inference_mode():
        run(torch.ones(4), y := inference_ones())
    assert y[-1] == 2


@torch.inference_mode()
def in_its_own_mode(x, y):
    y.add_(x)


def by_a_kernel(x, y):
    affine_kernel[(1,)](x, y, 4, 2.0, 0.0, BLOCK=4)


@pytest.mark.parametrize("function", [in_its_own_mode, by_a_kernel])
def test_a_write_that_eager_allows(captured, function):
    captured(function)(torch.ones(4), y := inference_ones())
    assert y.tolist() == [2] * 4
