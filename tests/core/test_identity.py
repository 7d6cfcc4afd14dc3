"""With warm caches, whatever changes a kernel's meaning shows in the result."""

import importlib
import itertools
import queue
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl
from support import export

import kernship as ks
from kernship.frontends.triton import internals

HELPER = """
import triton

@triton.jit
def helper(value):
    return value * {factor}
"""
KERNEL = """
import triton
import triton.language as tl
from {helper} import helper

SHIFT = tl.constexpr({shift})

@triton.jit
def kernel(y):
    tl.store(y, helper(tl.load(y)) + SHIFT + {literal})

def wrapper(y):
    kernel[(1,)](y)
    return y
"""
_numbers = itertools.count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def make(factor=1, shift=0, literal=0):
        helper, name = (f"identity_{next(_numbers)}" for _ in range(2))
        (tmp_path / f"{helper}.py").write_text(HELPER.format(factor=factor))
        (tmp_path / f"{name}.py").write_text(
            KERNEL.format(helper=helper, shift=shift, literal=literal)
        )
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return make


def digest(op):
    return op.summary()["binaries"][0]["digest"]


def test_source_helpers_and_globals(device, module):
    made = [module(), module(factor=2), module(shift=10), module(literal=100)]
    ops = [ks.capture(item.wrapper, (torch.ones(1),)) for item in made]
    assert [op(torch.ones(1, device=device)).item() for op in ops] == [1, 2, 11, 101]
    made[0].SHIFT = tl.constexpr(5)
    changed = ks.capture(made[0].wrapper, (torch.ones(1),))
    assert [op(torch.ones(1, device=device)).item() for op in (changed, ops[0])] == [6, 1]
    assert len({*map(digest, [*ops, changed])}) == 5


def closure_over(value):
    @triton.jit
    def kernel(y):
        tl.store(y, tl.load(y) * value + 1)

    return kernel


def test_two_kernels_of_one_name_in_one_export(device, kind):
    first, second = closure_over(tl.constexpr(2)), closure_over(tl.constexpr(3))

    def wrapper(y):
        first[(1,)](y)
        second[(1,)](y)
        return y

    assert export(kind, wrapper, torch.ones(1))(torch.ones(1, device=device)).item() == 10


def test_hashing_on_another_thread_leaves_a_traces_hooks_in_place(emulated, monkeypatch):
    kernel, read, hooks = closure_over(tl.constexpr(3)), internals._values_read, queue.SimpleQueue()

    def watch(function):
        if threading.current_thread().name == "hasher":
            hooks.put(triton.JITFunction.run)
        return read(function)

    def wrapper(y):
        other = threading.Thread(target=hash, args=[closure_over(tl.constexpr(2))], name="hasher")
        other.start()
        other.join()
        hooks.put(triton.JITFunction.run)
        hooks.put(None)
        kernel[(1,)](y)

    monkeypatch.setattr(internals, "_values_read", watch)
    before = triton.JITFunction.run
    ks.capture(wrapper, (torch.ones(1),))
    assert not hooks.empty()
    while not hooks.empty():  # in each trace, both threads saw the same hook
        seen = [*iter(hooks.get, None)]
        assert len(seen) > 1 and len({*seen}) == 1 and before not in seen
    assert triton.JITFunction.run is before


def test_a_dict_still_finds_its_kernels_during_a_capture(emulated):
    kernel = closure_over(tl.constexpr(3))
    grids = {kernel: (1,)}
    op = ks.capture(lambda y: kernel[grids.get(kernel, (0,))](y) and y, (torch.ones(1),))
    assert op(torch.ones(1)).item() == 4


def test_a_flag_and_the_compiler_release(emulated, monkeypatch):
    kernel = closure_over(tl.constexpr(3))

    def captured(**flags):
        return ks.capture(lambda y: kernel[(1,)](y, **flags) and y, (torch.ones(1),))

    assert digest(captured()) == digest(captured()) != digest(captured(enable_fp_fusion=False))
    hits = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    captured()
    monkeypatch.setattr(triton.runtime.cache, "triton_key", lambda: str(torch.seed()))
    captured()
    assert (hits[0], hits[-1]) == (True, False)
