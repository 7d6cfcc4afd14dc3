"""A hook for all modules is Python state like any other."""

import pytest
import torch
from support import refused_at
from torch.nn.modules import module as modules

import kernship as ks

X, LAYER = torch.ones(2), torch.nn.Identity()


@pytest.fixture(autouse=True)
def no_hooks(emulated):
    yield
    modules._global_forward_hooks.clear()
    modules._global_forward_pre_hooks.clear()


def doubles(module, args, result=None):
    return args[0] * 2 if result is None else result * 2


def registers_before(x):
    modules.register_module_forward_hook(doubles)  # refused
    return LAYER(x + 1)


def registers_after(x):
    y = LAYER(x + 1)
    modules.register_module_forward_pre_hook(doubles)  # refused
    return y


@pytest.mark.parametrize("function", [registers_before, registers_after])
def test_an_export_refuses_a_hook_that_later_calls_would_run(function):
    with refused_at(function, "changes PyTorch's global hooks"):
        ks.capture(function, (X,))
    assert LAYER(X).tolist() == [1, 1]


def test_an_export_refuses_to_remove_one():
    def removes(x):
        y = LAYER(x + 1)
        handle.remove()  # refused
        return y

    handle = modules.register_module_forward_hook(doubles)
    with refused_at(removes, "changes PyTorch's global hooks"):
        ks.capture(removes, (X,))
    assert LAYER(X).tolist() == [2, 2]


def test_a_hook_that_lasts_for_the_call_is_captured():
    def scoped(x):
        with modules.register_module_forward_hook(doubles):
            return LAYER(x + 1)

    assert ks.capture(scoped, (X,))(X).tolist() == [4, 4]
    assert LAYER(X).tolist() == [1, 1]


@pytest.mark.runs_python
def test_each_jitted_call_registers_one_hook():
    fast = ks.jit(registers_before)
    assert [fast(X)[0] for _ in range(3)] == [4, 8, 16]
