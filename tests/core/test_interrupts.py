"""Ctrl-C and timeouts stop a capture soon, and leave the process as it was."""

import contextlib
import os
import signal
import threading
import time

import interrupts
import pytest
import torch
import triton
import triton.language as tl
from interrupts import Counting, Timeout, changes_since, shift, surroundings
from support import ROWS

import kernship as ks
from kernship.frontends.triton import internals
from kernship.support.patching import LOCK

pytestmark = pytest.mark.usefixtures("emulated")

FOREVER = 60  # seconds. Code that gets to the end of such a wait was not interrupted.
X = torch.arange(8.0)


@contextlib.contextmanager
def timing_out():
    """Expects the block to end with the Timeout that SIGALRM raises, and to change nothing."""

    def handler(*_):
        raise Timeout

    outer = signal.signal(signal.SIGALRM, handler)
    try:
        before = surroundings()
        with pytest.raises(Timeout):
            yield
        assert not changes_since(before)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, outer)


def alarm_soon():
    signal.setitimer(signal.ITIMER_REAL, 0.05)


class Alarming:
    """Gets the signal while it is being entered, where an interrupt has to wait."""

    def __enter__(self):
        signal.raise_signal(signal.SIGALRM)
        mark(b"(")

    def __exit__(self, *_):
        mark(b")")


def mark(text):
    """Traced code's writes to Python objects are undone, so it leaves its marks in a file."""
    os.write(1, text)


def test_timed_interrupts_leave_a_working_process(tmp_path):
    assert interrupts.run(30, 0, "cpu", tmp_path).total() == 30


@pytest.mark.parametrize(
    "step",
    [lambda x: x.relu(), lambda x: len(x) * 2 + 1, shift, lambda x: time.sleep(FOREVER), id],
    ids=["operators", "sizes", "launches", "sleep", "python"],
)
def test_an_endless_loop_in_traced_code_is_stopped(step, capfd):
    def endless(x):
        alarm_soon()
        for _ in range(10**9):
            step(x)
        mark(b"end")

    with timing_out():
        ks.capture(endless, (X,), ROWS)
    assert not capfd.readouterr().out


@pytest.mark.parametrize("spins", [False, True])
def test_a_held_interrupt_comes_as_soon_as_it_is_safe(spins, capfd):
    def wrapper(x):
        with Alarming():
            if spins:
                turns = 0
                while turns < 10**8:
                    turns += 1
            else:
                time.sleep(FOREVER)
            mark(b"end")

    with timing_out():
        ks.capture(wrapper, (X,))
    assert capfd.readouterr().out == "()"


def test_an_interrupt_that_is_swallowed_comes_again(capfd):
    def wrapper(x):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGALRM)
        time.sleep(FOREVER)
        mark(b"end")

    with timing_out():
        ks.capture(wrapper, (X,))
    assert not capfd.readouterr().out


def test_an_interrupt_that_traced_code_catches_leaves_no_variant():
    @ks.jit
    def wrapper(x):
        try:
            for _ in range(10**9):
                pass
        except BaseException:
            return shift(x, 100.0)
        return shift(x)

    with timing_out():
        signal.setitimer(signal.ITIMER_REAL, 1)
        wrapper(X)
    assert not wrapper.ops


def test_a_handler_that_does_not_raise_runs_at_once_and_is_not_traced(capfd):
    class Job:
        factor, total = 1.5, 0

    job = Job()

    def wrapper(x):
        with Alarming():
            return shift(x, job.factor)

    def handler(*_):
        mark(b"!")
        job.total, job.stopped_at = job.total + X.sum().item(), time.time()

    outer = signal.signal(signal.SIGALRM, handler)
    try:
        assert torch.equal(ks.capture(wrapper, (X,))(X), X + 1.5)
        assert signal.getsignal(signal.SIGALRM) is handler
    finally:
        signal.signal(signal.SIGALRM, outer)
    marks = capfd.readouterr().out
    assert marks == "!()" * marks.count("!")
    assert job.total == 28 * marks.count("!") > 0


def test_a_long_compilation_is_left_behind(monkeypatch):
    release, ends, compile_kernel = threading.Event(), [], internals.compile_kernel

    def slow(*args):
        alarm_soon()
        ends.append(release.wait(FOREVER))
        return compile_kernel(*args)

    @triton.jit
    def doubling_kernel(x):
        tl.store(x, 2 * tl.load(x))

    def double_first(x):
        doubling_kernel[(1,)](x)

    with monkeypatch.context() as patches, timing_out():
        patches.setattr(internals, "compile_kernel", slow)
        ks.capture(double_first, (X,))
    assert not ends
    release.set()
    ks.capture(double_first, (X,))(x := torch.ones(8))
    assert x[0] == 2


def test_waiting_for_another_threads_capture_is_stopped():
    held, release, ends = threading.Event(), threading.Event(), []

    def hold():
        with LOCK:
            held.set()
            ends.append(release.wait(FOREVER))

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    with timing_out():
        alarm_soon()
        ks.capture(shift, (X,))
    release.set()
    thread.join()
    assert ends == [True]


@triton.jit
def waiting_kernel(flag):
    turns = 0
    while (tl.load(flag) == 0) & (turns < 1000000):
        turns += 1
    tl.store(flag, 2)


@pytest.mark.parametrize("how", ["eager", "jit", "op", "model"])
def test_an_emulated_launch_is_stopped_with_the_handlers_exception(how):
    def wait(flag):
        waiting_kernel[(1,)](flag)

    flag = torch.ones(1, dtype=torch.int32)
    makers = {
        "eager": lambda: wait,
        "jit": lambda: ks.jit(wait),
        "op": lambda: ks.capture(wait, (flag,)),
        "model": lambda: ks.compile(wait, (flag,), backends=["onnx"]),
    }
    (waiter := makers[how]())(flag)
    flag.zero_()
    with timing_out():
        alarm_soon()
        waiter(flag)
    assert flag == 0


def test_a_timeout_in_verify_is_not_blamed_on_the_model():
    model = Counting()
    compiled = ks.compile(model, (X,), backends=["onnx"])
    model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGALRM))
    with timing_out():
        compiled.verify()
    assert model.calls == 0


def test_a_timeout_in_a_run_is_not_blamed_on_onnx_runtime(monkeypatch):
    compiled = ks.compile(lambda x: shift(x), (X,), backends=["onnx"])
    compiled(X)
    monkeypatch.setattr(
        "onnxruntime.IOBinding.bind_input", lambda *_, **__: signal.raise_signal(signal.SIGALRM)
    )
    monkeypatch.setattr("kernship.emulation.running", contextlib.nullcontext)  # as on a GPU
    with timing_out():
        compiled(X)


def test_ctrl_c_pressed_again_does_not_wait_for_a_safe_point(monkeypatch):
    outer, passed = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def press_twice():
        with LOCK:
            signal.raise_signal(signal.SIGINT)
            passed.append("first")
            monkeypatch.setattr("kernship.support.interrupts._PATIENCE_SECONDS", -1)
            signal.raise_signal(signal.SIGINT)
            passed.append("second")

    try:
        with pytest.raises(KeyboardInterrupt):
            press_twice()
    finally:
        signal.signal(signal.SIGINT, outer)
    assert passed == ["first"]
    assert LOCK.owner is None
