"""A capture does not repeat for each layer what it has worked out for the first."""

import gc
import sys

import pytest
import torch
from support import output_of
from torch import nn
from torch.nn import functional

import kernship as ks
from kernship.frontends.triton import binaries
from kernship.testing.conformance.kernels import affine
from kernship.tracing import fixed_inputs
from kernship.tracing.memory import Memory
from kernship.tracing.shims import Shims
from kernship.tracing.tracer import Tracer

pytestmark = pytest.mark.usefixtures("emulated")


def counted(monkeypatch, owner, name):
    """A list that gets the arguments of each call of this method."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_equal_layers_fake_no_further_operators(monkeypatch):
    calls = counted(monkeypatch, Memory, "_run")

    def faked(layers):
        calls.clear()
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        ks.compile(model, (torch.randn(3, 8),), backends=["onnx"], dynamic_shapes=True)
        return len(calls)

    assert faked(2) == faked(6)


def test_calls_that_differ_only_slightly_have_their_own_results():
    def layouts(x):
        whole = x.long()
        made = [
            whole + 1,
            whole + 1.0,
            whole + True,
            x[1:],
            x[1:][1:],
            x[:-1][1:],
            x.t() * 2,
            x * 2,
        ]
        made += [x.sum(0), x.sum(0, keepdim=True), x.sum(0, dtype=torch.float64)]
        return [(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in made]

    def function(x):
        assert layouts(x + 0) == layouts(x + 0) == expected
        return x + 1

    x = torch.randn(4, 4)
    expected = layouts(x)
    torch.testing.assert_close(ks.capture(function, (x,))(x), x + 1)


def test_a_remembered_result_is_a_view_only_where_the_first_was():
    def function(x):
        a, b = x + 1, x + 1
        for tensor in (a, b):
            functional.dropout(tensor, training=False)[1:].mul_(2)
        a.add_(1)
        return a, b

    x = torch.randn(4, 4)
    torch.testing.assert_close(ks.capture(function, (x,))(x), function(x))


def test_the_profile_hook_sees_little_of_our_own_code(monkeypatch):
    events = counted(monkeypatch, Shims, "_on_event")

    def seen(steps):
        def function(x):
            for _ in range(steps):
                x = x.t()
            return x

        events.clear()
        ks.capture(function, (torch.randn(4, 4),))
        ours = [frame.f_code.co_name for _, frame, event, _ in events if event == "call"]
        return len(ours), ours.count("__torch_function__")

    (few, few_steps), (many, many_steps) = seen(2), seen(12)
    assert 0 < many - few <= 6 * (many_steps - few_steps)


def test_a_capture_puts_the_garbage_collectors_settings_back():
    before = gc.get_threshold()
    ks.capture(lambda x: x.t(), (torch.randn(4, 4),))
    assert gc.get_threshold() == before


def test_a_launch_among_temporaries_is_not_compiled_for_misaligned_ones(monkeypatch):
    def function(x):
        inner = affine(x, 2, 1).sin()
        return affine(inner, 3, 1).cos()

    submitted = counted(monkeypatch, binaries.Compiler, "submit")
    x = torch.randn(4097)
    op = ks.capture(function, (x[:-1],))
    names = [call.name for _, call, *_ in submitted]
    assert [sum(name.endswith(end) for name in names) for end in ("sin", "cos")] == [1, 2]
    for given in (x[:-1], x[1:]):
        torch.testing.assert_close(op(given), function(given))


def test_a_square_of_the_length_leaves_a_jitted_function_its_wide_range(monkeypatch):
    def function(x):
        return (x[:, None] * x[None, :]).sum(1)

    fast = ks.jit(function, strict=True)
    fast(torch.randn(8))
    runs = counted(monkeypatch, Tracer, "run")
    x = torch.randn(200)
    torch.testing.assert_close(fast(x), function(x))
    assert not runs


def test_a_jitted_function_is_rerun_once_at_each_point(monkeypatch):
    runs = counted(monkeypatch, Tracer, "run")
    ks.jit(lambda x: x.t(), strict=True)(torch.randn(1, 1))
    assert [tracer.path.symbolic for (tracer,) in runs] == [True, False]


def test_a_long_trace_ends_soon_after_it_has_fixed_a_size(monkeypatch):
    def function(x):
        x = x.view(3, 4)
        for _ in range(100):
            x = x.t()
        return x

    monkeypatch.setattr(fixed_inputs, "STEPS_PER_CHECK", 10)
    runs = counted(monkeypatch, Tracer, "run")
    x = torch.randn(12)
    torch.testing.assert_close(ks.jit(function, strict=True)(x), function(x))
    first, second = (len(tracer.trace.journal) for (tracer,) in runs if tracer.path.symbolic)
    assert first == 10 and second > 100


@pytest.mark.cold_cache
def test_generated_kernels_compile_while_a_jitted_function_is_rerun(monkeypatch):
    submitted, run, started = counted(monkeypatch, binaries.Compiler, "submit"), Tracer.run, []
    monkeypatch.setattr(Tracer, "run", lambda self: started.append(bool(submitted)) or run(self))
    ks.jit(lambda x: x.sin(), strict=True)(torch.randn(8))
    assert started == [False, False, True, True, True]  # at 8 twice, then at 1, 2 and the largest


@pytest.mark.cold_cache
def test_a_rerun_that_was_put_off_still_narrows_the_range():
    def function(x):
        n = x.shape[0]
        return x + 2 if n.__class__ is int and n > 100 else x + 1

    fast = ks.jit(function)
    fast(torch.randn(8))
    x = torch.randn(200)
    torch.testing.assert_close(fast(x), x + 2)


def test_the_profile_hook_does_not_see_a_launch_being_recorded(monkeypatch):
    events = counted(monkeypatch, Shims, "_on_event")
    ks.capture(lambda x: affine(x, 2, 1), (torch.randn(4),))
    names = {frame.f_code.co_qualname for _, frame, *_ in events}
    assert "TritonWatcher.launch" in names and "CallBuilder.build" not in names


@pytest.mark.cold_cache
def test_a_first_capture_skips_setup_that_it_does_not_need():
    code = """
import sys, threading, jinja2, torch, kernship as ks

compiled, original = [], jinja2.Environment.from_string
jinja2.Environment.from_string = lambda *a: compiled.append(a) or original(*a)
ks.capture(torch.sin, (torch.ones(8),), archs="sm_90")
assert not compiled and "triton.runtime.interpreter" not in sys.modules
assert threading.active_count() == 1, threading.enumerate()

from torch._inductor.kernel.mm import mm_template
assert mm_template.template.render and len(compiled) == 1  # as torch.compile would use it
"""
    output_of(sys.executable, "-c", code)
