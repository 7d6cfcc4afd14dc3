"""What other threads, and forked children, see while one thread captures."""

import contextlib
import contextvars
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from interrupts import Counting, changes_since, shift, shift_kernel, surroundings
from support import ROWS

import kernship as ks
from kernship import emulation
from kernship.frontends import plugins, substitutes
from kernship.frontends.triton import internals
from kernship.lowering.inductor import codegen
from kernship.support import forks
from kernship.tracing import eager
from kernship.tracing.state import changes
from kernship.tracing.state.watch import Footprint

pytestmark = [
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.script"),
]

X = torch.arange(8.0)
SHARED = [None]


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_a_child(function):
    """The exit status of a forked child that runs `function`. A child that hangs is ended."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitpid(child, 0)[1]


def works_as(before):
    """A check, for a child, that it is unpatched and can compute and capture on any thread."""

    def check():
        assert not changes_since(before)
        assert (torch.ones(2, requires_grad=True) * 3).grad_fn is not None
        assert shift(X).tolist() == (X + 1.5).tolist()
        op = on_another_thread(lambda: ks.capture(shift, (X,)))
        assert torch.equal(op(X), X + 1.5)
        assert torch.equal(ks.jit(shift)(X), X + 1.5)
        assert not changes_since(before)

    return check


@contextlib.contextmanager
def stopped(work):
    """Runs `work(stop)` on another thread, which stays in its first `stop()` during the block."""
    inside, release = threading.Event(), threading.Event()

    def stop():
        inside.set()
        assert release.wait(120)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, stop)
        future.add_done_callback(lambda _: inside.set())
        try:
            inside.wait()
            assert not future.done(), future.result()
            yield
        finally:
            release.set()
        future.result()


def capture_that_stops(stop):
    def wrapper(x):
        y = shift(x)
        stop()
        return y

    ks.capture(wrapper, (X,), ROWS, archs=["sm_90"])


@pytest.fixture
def before(emulated):
    ks.capture(shift, (X,))(X)
    return surroundings()


def test_a_child_forked_during_another_threads_trace_is_free_of_it(before):
    with stopped(capture_that_stops):
        assert in_a_child(works_as(before)) == 0
    assert not changes_since(before)


def test_a_child_forked_during_another_threads_lowering_is_free_of_it(before, monkeypatch):
    def lowering(stop):
        monkeypatch.setattr(codegen, "generate", lambda *a: (stop(), generate(*a))[1])
        ks.capture(lambda x: x.sin(), (X,))

    generate = codegen.generate
    ks.capture(lambda x: x.sin(), (X,))
    before, rounding = surroundings(), torch._inductor.config.emulate_precision_casts
    with stopped(lowering):
        assert torch._inductor.config.emulate_precision_casts == rounding
        assert in_a_child(works_as(before)) == 0


def test_a_child_forked_by_traced_code_is_free_of_the_trace(before):
    statuses = []

    def wrapper(x):
        if not statuses:
            statuses.append(in_a_child(works_as(before)))
        return shift(x)

    assert torch.equal(ks.capture(wrapper, (X,))(X), X + 1.5)
    assert statuses == [0]


def test_a_child_cannot_finish_its_parents_capture(before):
    parent = os.getpid()

    def wrapper(x):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        return x

    try:
        ks.capture(wrapper, (X,))
    except BaseException as error:
        if os.getpid() == parent:
            raise
        os._exit("forked during a capture" not in str(error) or bool(changes_since(before)))
    if os.getpid() != parent:
        os._exit(1)


def test_a_fork_waits_for_the_compiler(before, monkeypatch):
    compiling, running, compile_kernel = threading.Event(), [], internals.compile_kernel

    def slow(*args):
        running.append(None)
        compiling.set()
        time.sleep(0.3)
        running.pop()
        return compile_kernel(*args)

    def check():
        assert not running

    monkeypatch.setattr(internals, "compile_kernel", slow)
    with ThreadPoolExecutor(1) as pool:
        op = pool.submit(ks.capture, shift, (X,))
        assert compiling.wait(120)
        assert in_a_child(check) == 0
    assert torch.equal(op.result()(X), X + 1.5)


def test_a_child_can_free_a_session_that_it_inherits(emulated):
    compiled = ks.compile(lambda x: shift(x), (X,), backends=["onnx"])
    compiled(X)
    assert in_a_child(compiled._close) == 0


def test_a_lock_that_another_thread_holds_is_free_in_a_child():
    lock = forks.lock()

    def hold(stop):
        with lock:
            stop()

    with stopped(hold):
        assert in_a_child(lock.acquire) == 0
        assert lock.locked()


def test_another_thread_uses_the_model_and_pytorch_during_a_trace():
    model, has_gpu = torch.nn.Linear(8, 2), torch.cuda.is_available()
    expected = model(X)

    def export(stop):
        ks.compile(lambda x: (model(x), stop())[0], (X,), "m", ["onnx"], archs=["sm_90"])

    with stopped(export):
        assert torch.cuda.is_available() == has_gpu
        result = model(X)
        assert torch.equal(result, expected)
        result.sum().backward()
    assert torch.equal(model.bias.grad, torch.ones(2))


def test_emulation_may_begin_during_another_threads_trace_and_end_after_it():
    before = surroundings()
    with contextlib.ExitStack() as stack:
        with stopped(capture_that_stops):
            stack.enter_context(ks.emulate())
        assert torch.equal(shift(X), X + 1.5)
    assert not changes_since(before)


def test_threads_may_leave_emulation_in_any_order():
    def emulate(stop):
        with ks.emulate("sm_80"):
            stop()

    before = surroundings()
    with contextlib.ExitStack() as stack:
        with stopped(emulate):
            stack.enter_context(ks.emulate("sm_89"))
        assert emulation.active_arch() == 89
        assert torch.equal(shift(X), X + 1.5)
    assert emulation.active_arch() is None
    assert not changes_since(before)


def add_by_operator(model):
    model.calls += 1


def add_by_view(model):
    model.calls[:1].add_(1)


def add_by_kernel(model):
    shift_kernel[(1,)](model.calls, model.calls, 1.0, 1, BLOCK=32)


@torch.library.custom_op("other_threads::add_to_shared", mutates_args=())
def add_to_shared(x: torch.Tensor) -> torch.Tensor:
    SHARED[0].add_(1)
    return x.clone()


def add_by_custom_op(model):
    SHARED[0] = model.calls
    add_to_shared(model.calls)


def add_by_script(model):
    model.script(model.calls)


def add_one(calls: torch.Tensor) -> torch.Tensor:
    return calls.add_(1)


class Updating(Counting):
    def __init__(self, add):
        super().__init__()
        self.add, self.script = add, torch.jit.script(add_one) if add is add_by_script else None

    def forward(self, x):
        self.add(self)
        return x * self.calls


@pytest.mark.parametrize(
    "add", [add_by_operator, add_by_view, add_by_kernel, add_by_custom_op, add_by_script]
)
def test_verify_keeps_its_copies_of_the_state_from_other_threads(device, add):
    model, seen = Updating(add).to(device), []
    compiled, calls = ks.compile(model, (X.to(device),), backends=["onnx"]), model.calls
    own = (True, calls.data_ptr(), 0.0, torch.cuda.is_available())

    def look():
        seen.append(
            (model.calls is calls, calls.data_ptr(), calls.item(), torch.cuda.is_available())
        )

    model.register_forward_hook(lambda *_: on_another_thread(look))
    compiled.verify()
    look()
    assert len(seen) > 1
    assert set(seen) == {own}


def test_verify_keeps_what_another_thread_writes_to_the_state(device):
    model = Counting().to(device)
    compiled = ks.compile(model, (X.to(device),), backends=["onnx"])

    def write():
        model.calls.fill_(7)

    model.register_forward_hook(lambda *_: on_another_thread(write))
    with contextlib.suppress(ks.VerificationError):  # the export ran on the later state
        compiled.verify()
    assert model.calls == 7


def test_a_cuda_launch_gets_the_copy_only_on_the_thread_that_asks(emulated):
    kernel, addresses = ks.cuda("__global__ void substituted(float* x) {}", "substituted"), []
    emulation.register_stand_in("substituted", lambda launch: addresses.append(launch.param(0, 8)))
    original, copy = torch.zeros(1), torch.zeros(1)
    with substitutes.using({id(original): copy}):
        kernel[1, 1](original)
        on_another_thread(lambda: kernel[1, 1](original))
    assert addresses == [t.data_ptr().to_bytes(8, "little") for t in (copy, original)]


def test_verify_does_not_make_another_thread_draw_its_numbers_again(device):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    def draw():
        drawn.append(tuple(torch.rand(4, device=device).tolist()))

    model, drawn = Noisy(), []
    compiled = ks.compile(model, (X.to(device),), backends=["onnx"])
    model.register_forward_hook(lambda *_: on_another_thread(draw))
    compiled.verify()
    compiled.verify()
    assert len(set(drawn)) == len(drawn) > 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(8, 4),
        lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda: torch.nn.BatchNorm1d(3),
        lambda: torch.compile(torch.nn.Linear(8, 2), backend="eager"),
    ],
    ids=["lstm", "transformer", "batch_norm", "compiled"],
)
def test_layers_read_only_the_copies_of_their_weights(make):
    model, x = make(), torch.randn(2, 3, 8)
    held = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    expected = model(x)
    with eager.on_copies(Footprint(), held, held, torch.device("cpu"), plugins.Sessions(None)):
        on_another_thread(lambda: [tensor.data.fill_(torch.nan) for tensor in held])
        actual = model(x)
    torch.testing.assert_close(actual, expected)
    assert all(tensor.isnan().all() for tensor in held)


def test_another_threads_turn_does_not_make_a_context_variable_seem_changed():
    depth = contextvars.ContextVar("depth", default=0)

    def capture(stop):
        def wrapper(x):
            token = depth.set(1)
            stop()
            depth.reset(token)
            return shift(x) if depth.get() else x + 1

        with ks.emulate():
            assert torch.equal(ks.capture(wrapper, (X,))(X), X + 1)

    with stopped(capture):
        assert depth.get() == 0


def test_a_thread_may_ask_for_its_turn_while_the_run_reads_its_own_writes():
    state, reading, is_source = {}, threading.Event(), changes._is_source

    def slow_is_source(file):
        if threading.current_thread() is threading.main_thread() and not reading.is_set():
            reading.set()
            time.sleep(0.3)
        return is_source(file)

    def function(x):
        state["seen"] = True
        return shift(x, 1.0)

    def bystander():
        reading.wait()
        return state

    def capture():
        changes._is_source = slow_is_source
        threading.Thread(target=bystander, daemon=True).start()
        ks.capture(function, (X,), archs=["sm_90"])
        assert reading.is_set()

    assert in_a_child(capture) == 0
