"""What `ks.jit` cannot capture runs as plain Python, with its side effects exactly once."""

import collections
import csv
import ctypes
import datetime
import functools
import io
import itertools
import logging
import os
import queue
import random
import sys
import threading
import time
import types
import uuid
import warnings
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from support import python_calls, refused_at

import kernship as ks
from kernship.testing.conformance.kernels import affine

pytestmark = pytest.mark.runs_python

HELD = torch.tensor(2.0)
NUMBERS = itertools.count()


def python_random(x):
    return affine(x, random.uniform(1, 2), 0.0)  # refused


def numpy_random(x):
    return affine(x, np.random.rand(), 0.0)  # refused


def unseeded(x):
    return affine(x, np.random.default_rng().random(), 0.0)  # refused


def unique(x):
    return affine(x, uuid.uuid4().int / 2**128, 0.0)  # refused


def clock(x):
    return affine(x, time.perf_counter_ns() % 10**6 / 7, 0.0)  # refused


def date(x):
    return affine(x, datetime.datetime.now().microsecond / 7, 0.0)  # refused


def iterator(x):
    return affine(x, float(next(NUMBERS)), 0.0)  # refused


def native(x):
    return affine(x, ctypes.pythonapi.rand() / 2**31, 0.0)  # refused


def held_value(x):
    return affine(x, HELD.item(), 0.0)  # refused


def argument_value(x):
    return affine(x, x[0].item(), 0.0)  # refused


def caught(x):
    try:
        return affine(x, random.random(), 0.0)  # refused
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (python_random, "gives a random value"),
        (numpy_random, "gives a random value"),
        (unseeded, "with no seed"),
        (unique, "gives a random value"),
        (clock, "reads a clock"),
        (date, "reads a clock"),
        (native, "native code"),
        (held_value, "reads a tensor's value"),
        (argument_value, "reads a tensor's value"),
        (caught, "gives a random value"),
    ],
)
def test_values_that_vary(emulated, capfd, function, cause):
    fast, x, results = ks.jit(function), torch.ones(2), set()
    for _ in range(5):
        results.add(fast(x.add_(1))[0].item() / x[0].item())
        HELD.add_(1)
    assert len(results) == 5
    messages = [m for m in capfd.readouterr().err.splitlines() if "runs as plain Python" in m]
    assert len(messages) == 1, messages
    (message,) = messages
    assert cause in message and __file__ in message
    with refused_at(function, cause):
        ks.jit(function, strict=True)(x)


def test_a_capture_draws_no_random_number_and_takes_no_item(emulated):
    x = torch.ones(2)
    random.seed(5)
    expected = [python_random(x)[0] for _ in range(3)]
    random.seed(5)
    fast = ks.jit(python_random)
    assert [fast(x)[0] for _ in range(3)] == expected
    fast, first = ks.jit(iterator), next(NUMBERS)
    assert [fast(x)[0] - first for _ in range(3)] == [1, 2, 3]


def test_a_generator_with_its_own_seed_is_captured(emulated):
    def wrapper(x):
        return affine(x, random.Random(1).random(), np.random.default_rng(2).random())

    assert torch.equal(ks.jit(wrapper, strict=True)(torch.ones(2)), wrapper(torch.ones(2)))


def test_a_first_call_flag_is_consumed_once(device):
    state = types.SimpleNamespace(first=True)

    def wrapper(x):
        first, state.first = state.first, False
        return affine(x, 5.0 if first else 2.0, 0.0)

    fast, x = ks.jit(wrapper), torch.ones(2, device=device)
    assert [fast(x)[0] for _ in range(3)] == [5, 2, 2]
    assert python_calls(fast, x) == []
    state.first = True
    assert [fast(x)[0] for _ in range(2)] == [5, 2]


def test_a_cache_that_fills_on_first_use_is_no_obstacle(emulated):
    cache, setups = {}, collections.Counter()

    def wrapper(x):
        if x.dtype not in cache:
            setups[x.dtype] += 1
            cache[x.dtype] = x.element_size()
        return affine(x, float(cache[x.dtype]), 0.0)

    assert ks.jit(wrapper, strict=True)(torch.ones(2))[0] == 4
    assert (cache, setups) == ({torch.float32: 4}, {torch.float32: 1})


def test_each_write_happens_once_for_each_call(device, capfd):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.seen = 0, []

        def forward(self, x):
            self.calls += 1  # refused
            self.seen += [affine(x, float(self.calls), 0.0)]
            self.last = self.seen[-1]
            return self.last

    model, x = Model(), torch.ones(2, device=device)
    fast = ks.jit(model)
    results = [fast(x) for _ in range(8)]
    assert [y[0] for y in results] == [*range(1, 9)]
    assert model.calls == 8 and [*map(id, model.seen)] == [*map(id, results)]
    assert capfd.readouterr().err.count("this changes self.calls") == 1
    with refused_at(Model.forward, "this changes self.calls"):
        ks.jit(model, strict=True)(x)
    assert (model.calls, len(model.seen), model.last) == (8, 8, results[-1])


def test_effects_outside_python_happen_once_for_each_call(emulated, capfd, tmp_path, monkeypatch):
    def prints(x):
        print("called")

    logger, logged = logging.getLogger(str(tmp_path)), io.StringIO()
    logger.addHandler(logging.StreamHandler(logged))

    def logs(x):
        logger.info("called")

    def writes(x):
        with (tmp_path / "log").open("a") as file:
            file.write("called")

    def counts(x):
        os.environ["SOME_COUNT"] += "called"

    monkeypatch.setenv("SOME_COUNT", "")
    functions, x = [*map(ks.jit, (prints, logs, writes, counts))], torch.ones(2)
    functions[1](x)  # nothing is logged at this level, so this call is captured
    assert len(functions[1].ops) == 1
    logger.setLevel(logging.INFO)
    for function in functions * 3:
        function(x)
    texts = (capfd.readouterr().out, (tmp_path / "log").read_text(), os.environ["SOME_COUNT"])
    assert [text.count("called") for text in (*texts, logged.getvalue())] == [3] * 4


def test_code_that_searches_the_environment(emulated, monkeypatch):
    fast = ks.jit(lambda x: x + any(name.startswith("SOME_") for name in os.environ))
    assert fast(torch.ones(1)) == 1
    monkeypatch.setenv("SOME_FACTOR", "")
    assert fast(torch.ones(1)) == 2


def test_a_setting_that_the_code_changes(emulated, backend_settings):
    def wrapper(x):
        factor = 2.0 + torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True
        return affine(x, factor, 0.0)

    fast, x = ks.jit(wrapper), torch.ones(2)
    for _ in range(2):
        torch.backends.cudnn.benchmark = False
        assert [fast(x)[0] for _ in range(3)] == [2, 3, 3]


def test_the_callers_own_containers_and_tensors_are_changed(emulated):
    def wrapper(x, kept):
        kept.append(y := affine(x, 2.0, 0.0))
        return y

    def marks(x):
        y = affine(x, 2.0, 0.0)
        y.scale = 2.0
        return y

    fast, x, kept = ks.jit(wrapper), torch.ones(2), []
    assert [id(fast(x, kept)) for _ in range(2)] == [*map(id, kept)]
    assert ks.jit(marks)(x).scale == 2.0
    kept.append(kept)
    assert fast(x, kept)[0] == 2 and len(kept) == 4


def test_a_needed_gradient(device, capfd):
    def inside(x):
        with torch.enable_grad():
            return x * 3

    x = torch.ones(2, device=device)
    fast, inner = ks.jit(lambda x: x * 2), ks.jit(inside)
    assert (fast(x)[0], inner(x)[0]) == (2, 3)
    x.requires_grad_()
    with torch.no_grad():
        y = inner(x)
    (fast(x) + fast(x) + y).sum().backward()
    assert x.grad.tolist() == [7, 7]
    assert capfd.readouterr().err.count("x needs a gradient") == 1
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        assert torch.autograd.forward_ad.unpack_dual(fast(dual)).tangent.tolist() == [2, 2]


def test_a_tensor_subclass_keeps_its_class(emulated):
    class Tagged(torch.Tensor):
        pass

    fast, x = ks.jit(lambda x: x * 2), torch.ones(2)
    ks.capture(lambda x: x * 2, (x,))(x.as_subclass(Tagged))
    assert [type(fast(t)) for t in (x, x.as_subclass(Tagged))] == [torch.Tensor, Tagged]


def test_a_lookup_by_an_argument_itself(emulated):
    a, b = torch.ones(2), torch.ones(2)
    by_id, by_tensor = {id(a): 2.0, id(b): 3.0}, {a: 2.0, b: 3.0}
    for read in (lambda x: by_id.get(id(x), 0.0), lambda x: by_tensor.get(x, 0.0)):
        fast = ks.jit(lambda x, read=read: affine(x, read(x), 0.0))
        assert [fast(x)[0] for x in (a, b, a)] == [2, 3, 2]


def test_a_later_argument_that_is_one_of_the_codes_own_tensors(emulated):
    own, other = torch.ones(2), torch.ones(2)
    table, weak = {own: 1}, torch.utils.weak.WeakIdKeyDictionary({own: 1})
    for read in (lambda x: table.get(x, 0), lambda x: weak.get(x, 0), lambda x: int(x is own)):
        fast = ks.jit(lambda x, read=read: read(x))
        assert [fast(x) for x in (other, own, other)] == [0, 1, 0]


def test_a_later_argument_that_is_another_list_or_dict_too(emulated):
    shared, x = {"v": 1}, torch.ones(1)

    def for_a_while(x, given):
        shared["v"] = 5
        seen, shared["v"] = given["v"], 1
        return seen

    fast, same = ks.jit(for_a_while), ks.jit(lambda x, a, b: a is b[0])
    assert [fast(x, given) for given in ({"v": 1}, shared, {"v": 1})] == [1, 5, 1]
    one = [None]
    assert [same(x, one, (other,)) for other in ([None], one, [None])] == [False, True, False]
    assert (len(fast.ops), len(same.ops)) == (1, 1)


def test_objects_that_only_native_code_sees_into(emulated):
    store, lines, x = torch.distributed.HashStore(), io.StringIO("1\n2\n3\n"), torch.ones(1)
    message = onnx.TensorShapeProto()
    dims = message.dim

    def first_line(x):
        for line in lines:
            return int(line)
        return None

    functions = [*map(ks.jit, (lambda x: int(store.get("n")), first_line, lambda x: len(dims)))]
    for n in (1, 2, 3):
        store.set("n", str(n))
        dims.add()
        assert [function(x) for function in functions] == [n] * 3


def test_code_that_asks_who_called_it(emulated):
    fast = ks.jit(lambda x: sys._getframe(1).f_code.co_name, strict=True)
    with pytest.raises(ks.Error, match="_getframe, which gives other values"):
        fast(torch.ones(1))


def test_warnings_are_shown_as_often_as_in_python(emulated):
    def wrapper(x):
        warnings.warn("slow path", stacklevel=1)
        return x[1:]

    for action, count, variants in (("always", 4, 0), ("default", 1, 1), ("ignore", 0, 1)):
        fast = ks.jit(wrapper)
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            for _ in range(4):
                fast(torch.ones(2))
        assert (sum("slow path" in str(w.message) for w in shown), len(fast.ops)) == (
            count,
            variants,
        )


def test_changes_to_other_tensors_and_generators_recur(emulated):
    weight, generator = torch.nn.Parameter(torch.ones(2)), torch.Generator()

    def clears(x):
        weight.grad = None

    def seeds(x):
        generator.manual_seed(1)

    layer = torch.nn.Linear(1, 1)
    functions = [ks.jit(clears), ks.jit(seeds), ks.jit(lambda x: layer.zero_grad())]
    for _ in range(3):
        weight.grad, layer.bias.grad = torch.ones(2), torch.ones(1)
        generator.manual_seed(2)
        for function in functions:
            function(torch.ones(2))
        assert (weight.grad, layer.bias.grad, generator.initial_seed()) == (None, None, 1)


def test_text_and_modes_see_real_tensors(emulated):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result / 2 if func is torch.exp else result

    fast, x = ks.jit(lambda x: torch.exp(x)), torch.zeros(2)
    assert fast(x)[0] == 1
    with Halving():
        assert fast(x)[0] == 0.5
    view, seen = ks.jit(lambda x: x[1:]), []
    view(x)
    with Halving(), mock.patch.object(Halving, "__torch_function__", lambda *_: seen):
        assert view(x) is seen
    assert ks.jit(lambda x: str(x))(x) == str(x)
    assert ks.jit(lambda x: str(HELD))(x) == str(HELD)


def test_a_dispatch_mode_that_is_entered_later_sees_the_views(emulated):
    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    fast, x, seen = ks.jit(lambda x: x[1:]), torch.zeros(2), []
    fast(x)
    with Counting():
        fast(x)
    assert seen == [torch.ops.aten.slice.Tensor]
    assert fast(x).shape == (1,) and len(fast.ops) == 1


def test_a_kernel_of_the_library_refuses_to_drop_a_gradient(emulated):
    from kernship.kernels import silu_and_mul

    with pytest.raises(ks.Error, match=r"test_jit_fallback\.py:\d+: an argument needs a gradient"):
        silu_and_mul(torch.ones(2, 16, requires_grad=True))


def effects():
    """Each gives something to do in a call, and a function that counts how often it was done."""

    def native_method():
        writer = csv.writer(text := io.StringIO())
        return lambda: writer.writerow([1]), lambda: text.getvalue().count("1")

    def librarys_list():
        def count():
            found = [entry for entry in sys.path if entry == "some folder"]
            sys.path[:] = [entry for entry in sys.path if entry not in found]
            return len(found)

        return lambda: sys.path.append("some folder"), count

    def consumed_queue():
        items, taken = queue.Queue(), []
        consumer = threading.Thread(target=lambda: taken.extend(iter(items.get, None)))
        consumer.start()
        return lambda: items.put(1), lambda: items.put(None) or consumer.join() or len(taken)

    def cached_tensor():
        total = functools.cache(lambda: torch.zeros(()))
        return lambda: total().add_(1), lambda: total().item()

    def numpys_memory():
        array = np.zeros(1)
        return lambda: torch.from_numpy(array).add_(1), lambda: array[0]

    def rotation():
        table = dict.fromkeys(range(9))
        return lambda: table.update({(key := next(iter(table))): table.pop(key)}), lambda: next(
            iter(table)
        )

    def functions_defaults():
        def counter(count=0):
            return count

        def act():
            counter.__defaults__ = (counter() + 1,)

        return act, counter

    def arrays_shape():
        array = np.zeros(1)

        def act():
            array.shape = (*array.shape, 1)

        return act, lambda: array.ndim - 1

    def destructor():
        class Closing:
            def __del__(self):
                closed.append(1)

        closed, owner = [], types.SimpleNamespace(held=Closing())
        return lambda: setattr(owner, "held", Closing()), lambda: len(closed)

    def through_aliases():
        rows, array, cell = [[0]], np.zeros(2), [0]

        def bump(table, view):
            table[0][0] += 1
            view += 1
            last()[0] += 1

        def last():
            return cell

        return lambda: bump(rows, array[1:]), lambda: max(rows[0][0], array[1], cell[0])

    def numpys_out():
        array = np.zeros(1)
        return lambda: np.add(array, 1, out=array).size, lambda: array[0]

    def singleton():
        class Single:
            made = None

            def __new__(cls):
                if cls.made is None:
                    cls.made = super().__new__(cls)
                    cls.made.count = 0
                return cls.made

        def act():
            Single().count += 1

        return act, lambda: Single().count

    def class_attribute():
        cls = type("Counting", (), {"count": 0})
        return lambda: setattr(cls, "count", cls.count + 1) or cls.count, lambda: cls.count

    def lock_and_counter():
        lock, state = threading.Lock(), types.SimpleNamespace(count=0)

        def act():
            lock.acquire()
            state.count += int(HELD.item() > 0)
            lock.release()

        return act, lambda: state.count

    def retry_loop():
        state = types.SimpleNamespace(count=0)

        def act():
            while True:
                try:
                    state.count += int(HELD.item() > 0)
                    return
                except Exception:
                    continue

        return act, lambda: state.count

    return locals()


@pytest.fixture(params=["alone", "beside an idle thread"])
def company(request):
    done = threading.Event()
    if request.param != "alone":
        threading.Thread(target=done.wait).start()
    yield
    done.set()


@pytest.mark.parametrize("name", effects())
def test_an_effect_happens_once_for_each_call(emulated, company, name):
    act, count = effects()[name]()
    fast = ks.jit(lambda x: (act(), x)[1])
    for _ in range(6):
        fast(torch.ones(2))
    assert count() == 6


def test_the_effect_of_a_cached_setup_is_not_lost(emulated):
    done = {}

    @functools.cache
    def setup():
        done["setup"] = done.get("setup", 0) + 1

    def wrapper(x):
        setup()
        sys.exit(done.setdefault("exit", 1))

    with pytest.raises(SystemExit):
        ks.jit(wrapper)(torch.ones(2))
    assert done == {"setup": 1, "exit": 1}


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("size", [None, 4, 128])
def test_a_capture_loses_no_entry_of_a_cache(emulated, size, typed):
    @functools.lru_cache(size, typed)
    def workspace(*args, **kwargs):
        return torch.zeros(1 + typed)

    def older():
        return [workspace(1), workspace((1, 2), "a"), workspace(), workspace(1.0, a=2, b=3)]

    before = older()
    with pytest.raises(ks.Error, match="keeps a tensor in the cache of workspace"):
        ks.jit(lambda x: x + workspace("new"), strict=True)(torch.ones(2))
    assert [*map(id, older())] == [*map(id, before)]
    assert workspace.cache_info().currsize == 4
    assert workspace("new").tolist() == [0] * (1 + typed)


def test_a_result_that_a_full_cache_has_computed_anew(emulated):
    state = types.SimpleNamespace(factor=0)
    read = functools.lru_cache(1)(lambda _: state.factor)
    fast = ks.jit(lambda x: read("used"), strict=True)
    for state.factor in range(3):
        read("another")
        assert [fast(torch.ones(1)) for _ in range(2)] == [state.factor] * 2


def test_a_first_call_does_not_wait_for_another_threads_capture(emulated):
    lock, started, x = threading.Lock(), queue.SimpleQueue(), torch.ones(2)

    def wrapper(x):
        started.put(None)
        with lock:
            return x + 1

    with lock:
        (other := threading.Thread(target=ks.capture, args=(wrapper, (x,)))).start()
        started.get()
        assert ks.jit(lambda x: x * 2)(x)[0] == 2
    other.join()


def test_a_counter_that_another_thread_shares(emulated):
    state, lock, turn = types.SimpleNamespace(count=0), threading.Lock(), threading.Event()

    def wrapper(x):
        with lock:
            state.count += 1
        for _ in range(200_000):
            pass

    def count():
        while not turn.wait(0.001):
            with lock:
                state.count += 1000

    (other := threading.Thread(target=count)).start()
    ks.jit(wrapper)(torch.ones(1))
    turn.set()
    other.join()
    assert state.count % 1000 == 1


def test_captures_become_rare_when_they_keep_failing_or_go_unused(emulated, monkeypatch):
    from kernship.api.jit import specialise

    tries, original = [], specialise.specialise
    monkeypatch.setattr(specialise, "specialise", lambda *a: tries.append(1) or original(*a))
    state, x = types.SimpleNamespace(step=0, calls=0), torch.ones(2)

    def counts(x):
        state.calls += 1

    for function, most in ((counts, 6), (lambda x: x[: state.step % 2], 13), (clock, 1)):
        fast = ks.jit(function)
        tries.clear()
        for state.step in range(100):
            fast(x)
        assert 1 <= len(tries) <= most
    assert state.calls == 100


def test_capturing_resumes_when_the_obstacle_is_gone(emulated):
    state, x = types.SimpleNamespace(training=True), torch.ones(2)
    fast = ks.jit(lambda x: python_random(x) if state.training else affine(x, 3.0, 0.0))
    for _ in range(30):
        fast(x)
    state.training = False
    assert fast(x)[0] == 3 and python_calls(fast, x) == []


def test_the_functions_own_error_is_raised_after_its_side_effects(emulated, capfd):
    calls = []

    def wrapper(x):
        calls.append(1)
        return x.view(7)

    with pytest.raises(RuntimeError, match="invalid for input of size 2"):
        ks.jit(wrapper)(torch.ones(2))
    assert calls == [1] and capfd.readouterr().err == ""
