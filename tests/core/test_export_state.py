"""An export refuses Python state that a later call would read, and leaves the model as it was."""

import collections
import functools
import io
import os
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import compile_onnx, refused_at

import kernship as ks
from kernship.testing.conformance.kernels import affine, affine_into


class Model(torch.nn.Module):
    kept = None

    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.past, self.table, self.big = step, 0, [], {}, False
        self.older = None

    def forward(self, x):
        return self.step(self, x)


def starts_as_none(self, x):
    self.kept = x * 2 if self.kept is None else self.kept + x  # refused
    return self.kept


def appends(self, x):
    self.past.append(x * 2)  # refused
    return torch.stack(self.past).sum(0)


def counts(self, x):
    self.count += 1  # refused
    return affine(x, float(self.count), 0.0)


def warms_up(self, x):
    self.count += 1  # refused
    return x * (2 if self.count > 1000 else 3)


def measures_its_history(self, x):
    self.past.append(None)  # refused
    return x * (2 if len(self.past) > 1000 else 3)


def has_a_first_call(self, x):
    first, self.big = not self.big, True  # refused
    return x * 2 if first else x


def remembers_a_size(self, x):
    factor = 2 if self.count in (0, len(x)) else 3
    self.count = len(x)  # refused
    return x * factor


def remembers_a_path(self, x):
    y = x * (2 if self.big and len(x) <= 10 else 3)
    if len(x) > 10:
        self.big = True  # refused
    return y


def delays(self, x):
    y = x if self.older is None else self.older
    self.older, self.kept = self.kept, x * 2  # refused
    return y + 1


def makes_a_buffer(self, x):
    if self.kept is None:
        self.kept = torch.zeros(1)  # refused
    return x + affine_into(self.kept, self.kept, 1.0, 1.0)


def keeps_its_first_input(self, x):
    if "mean" not in self.table:
        self.table["mean"] = x.sum()  # refused
    return x - self.table["mean"]


def draws_once(self, x):
    if self.kept is None:
        self.kept = torch.rand(1)  # refused
    return x + self.kept


def fills_by_its_first_path(self, x):
    if self.kept is None:
        self.kept = torch.full((1,), 2.0 if len(x) > 10 else 3.0)  # refused
    return x + self.kept


def makes_a_counter(self, x):
    if self.kept is None:
        self.kept = types.SimpleNamespace(calls=0)  # refused
    self.kept.calls += 1
    return x * (2 if self.kept.calls > 100 else 3)


def makes_a_generator(self, x):
    if self.kept is None:
        self.kept = random.Random(0)  # refused
    return x * (2 if self.kept.random() < 1e-9 else 3)


def export(function, *inputs):
    sizes = ({0: torch.export.Dim("n", min=2, max=64)}, *[None] * (len(inputs) - 1))
    return ks.compile(function, inputs, backends=["onnx"], dynamic_shapes=sizes)


@pytest.mark.parametrize(
    "step",
    [
        starts_as_none,
        appends,
        counts,
        warms_up,
        measures_its_history,
        has_a_first_call,
        remembers_a_size,
        remembers_a_path,
        delays,
        makes_a_buffer,
        keeps_its_first_input,
        draws_once,
        fills_by_its_first_path,
        makes_a_counter,
        makes_a_generator,
    ],
)
def test_state_that_a_later_call_reads_is_refused(emulated, step):
    model = Model(step)
    before = repr(vars(model))
    with refused_at(step, r"this changes self\..* a later call depends on that"):
        export(model, torch.ones(8))
    assert repr(vars(model)) == before


def keeps_its_last_input(self, x, position):
    earlier, self.kept = x if self.kept is None else self.kept, x
    return x - earlier


def is_a_delay_line(self, x, position):
    self.line.append(x)
    oldest = self.line.pop(0)
    return x if oldest is None else x - oldest


def rotates_flags(self, x, position):
    self.line[:] = [*self.line[1:], True]
    return x * 2 if self.line[0] else x + 1


def caches_by_an_operator(self, x, position):
    self.kept = torch.empty(4) if self.kept is None else self.kept
    return self.kept.index_copy_(0, position, x[:1]) * 2


@triton.jit
def append_kernel(cache, x, position):
    tl.store(cache + tl.load(position), tl.load(x))


def caches_by_a_kernel(self, x, position):
    self.kept = torch.empty(4) if self.kept is None else self.kept
    append_kernel[(1,)](self.kept, x, position)
    return self.kept * 2


def steps_a_scheduler(self, x, position):
    self.scheduler.step()
    return x * self.scheduler.get_last_lr()[0]


def goes_round(self, x, position):
    self.pool.move_to_end(key := next(iter(self.pool)))
    return x * self.pool[key]


def empties_a_pool(self, x, position):
    return x * self.pool.popitem(last=False)[1]


def extends_bytes(self, x, position):
    self.text.extend(b"a")
    return x * (1 + len(self.text) // 20)


@pytest.mark.parametrize(
    "step",
    [
        *(keeps_its_last_input, is_a_delay_line, rotates_flags, caches_by_an_operator),
        *(caches_by_a_kernel, steps_a_scheduler, goes_round, empties_a_pool, extends_bytes),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_state_that_shows_only_after_some_calls(emulated, step):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
    model = types.SimpleNamespace(kept=None, line=[None] * 12, text=bytearray())
    model.pool = collections.OrderedDict((i, 1 + i // 10) for i in range(12))
    model.pool.move_to_end(0)
    model.scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [20])
    before = repr((model, model.scheduler.state_dict()))
    with pytest.raises(ks.Error, match=r"this (changes|reorders) .*\.\w+"):
        ks.capture(functools.partial(step, model), (torch.ones(4), torch.tensor([0])))
    assert repr((model, model.scheduler.state_dict())) == before


def test_an_argument_that_a_cached_object_keeps(emulated):
    registry = functools.cache(dict)
    with pytest.raises(ks.Error, match="a later call depends on that"):
        ks.capture(lambda x: registry().setdefault("first", x)[1:], (torch.ones(4),))


def takes_the_next(x, items):
    return x + items["queue"].pop(0)


def reads_what_it_added(x, items):
    y = x + items.get("last", x)
    items["last"] = y
    return y, items


@pytest.mark.parametrize("step", [takes_the_next, reads_what_it_added])
def test_an_edit_of_an_argument_that_another_call_would_see(emulated, step):
    x = torch.ones(2)
    with pytest.raises(ks.Error, match="another call with the same object depends on that"):
        ks.capture(step, (x, {"queue": [x + 1, x + 2]}))


def test_edits_of_an_argument_that_no_other_call_depends_on(emulated):
    def step(batch, history):
        batch.pop("labels", None)
        batch["y"] = batch["x"][1:]
        history.append(batch["y"])
        return batch, history

    x = torch.arange(3.0)
    op = ks.capture(step, ({"x": x, "labels": x + 1}, [x + 2]))
    torch.testing.assert_close(*(f({"x": x, "labels": x}, [x]) for f in (op, step)))


def keeps_records(self, x):
    self.count += 1
    self.past.append(x.shape)
    self.table["last"] = self.kept = x * 2
    return self.kept + 1


def fills_a_cache(self, x):
    if self.kept is None:
        self.kept, self.big = torch.arange(64.0).cos(), True
    return affine(self.kept[: len(x)], 2.0, 0.0) + x


def uses_a_scratch_list(self, x):
    self.past.clear()
    self.past.append(x * 2)
    return self.past[0] + 1


def keeps_a_workspace(self, x):
    if self.kept is None:
        self.kept = torch.empty(64)
    return affine_into(x, self.kept[: len(x)], 2.0, 0.0) + 1


@pytest.mark.parametrize(
    "step", [keeps_a_workspace, keeps_records, fills_a_cache, uses_a_scratch_list]
)
def test_writes_that_change_no_result_are_exported(emulated, step):
    model, eager = Model(step), Model(step)
    before = repr(vars(model))
    compiled = export(model, torch.ones(8))
    assert repr(vars(model)) == before
    for x in (torch.randn(8), torch.randn(20), torch.randn(3)):
        torch.testing.assert_close(compiled(x), step(eager, x))


TOTAL = 0


def test_globals_and_closures_count_too(emulated):
    total = None

    def in_a_global(x):
        global TOTAL
        TOTAL += 1  # refused
        return x * TOTAL

    def in_a_closure(x):
        nonlocal total
        total = x if total is None else total + x  # refused
        return total * 2

    def in_a_cache():
        @functools.cache  # refused
        def state():
            return torch.zeros(8)

        return lambda x: state().add_(x) * 2

    with refused_at(in_a_cache, "changes the cache of state"):
        ks.capture(in_a_cache(), (torch.ones(8),))
    for function in (in_a_global, in_a_closure):
        with refused_at(function, "a later call depends on that"):
            ks.capture(function, (torch.ones(8),))
    assert (TOTAL, total) == (0, None)


def test_state_in_the_environment_or_in_a_tensors_properties(emulated, monkeypatch):
    weight, lock = torch.nn.Parameter(torch.ones(8)), threading.Lock()

    def in_the_environment(x):
        os.environ["SOME_COUNT"] += "1"  # refused
        return x * (2 if len(os.environ["SOME_COUNT"]) > 100 else 3)

    def in_a_gradient(x):
        lock.acquire()
        weight.grad = x if weight.grad is None else weight.grad + x  # refused
        lock.release()
        return weight.grad * 2

    def in_a_shape(x):
        return x + weight.unsqueeze_(0)  # refused

    monkeypatch.setenv("SOME_COUNT", "")
    for function in (in_the_environment, in_a_gradient, in_a_shape):
        with refused_at(function, "this (changes|sets)"):
            compile_onnx(function, (torch.ones(8),))
    assert (os.getenv("SOME_COUNT"), weight.grad, weight.shape) == ("", None, (8,))
    assert not lock.locked()


def test_state_in_a_stream_an_array_or_a_cached_object(emulated):
    stream, array = io.StringIO("1112"), np.zeros(8, np.float32)
    cached = functools.cache(lambda: {"calls": 0})

    def in_a_stream(x):
        return x * int(stream.read(1))  # refused

    def in_an_array(x):
        return x + torch.from_numpy(array).add_(1)  # refused

    def in_a_cached_object(x):
        cached()["calls"] += 1  # refused
        return x * (2 if cached()["calls"] > 100 else 3)

    for function in (in_a_stream, in_an_array, in_a_cached_object):
        with refused_at(function, "this (changes|uses up)"):
            compile_onnx(function, (torch.ones(8),))
    assert (stream.tell(), array.any()) == (0, False)


def in_a_list_by_step(self, x):
    self.past[len(x)] = x[:1] * 2  # refused
    return x * 1 if self.past[len(x) - 1] is None else x + self.past[len(x) - 1]


def in_a_dict_by_parity(self, x):
    self.table[len(x) % 2] = x[:1] * 2  # refused
    return x + self.table.get(1 - len(x) % 2, 0)


def in_a_dict_by_pair(self, x):
    self.table["step", len(x)] = True  # refused
    return x * (2 if ("step", len(x) - 1) in self.table else 3)


def in_a_dict_by_text(self, x):
    self.table[f"step {len(x)}"] = x[:1] * 2  # refused
    return x + self.table.get(f"step {len(x) - 1}", 0)


def in_attributes_by_text(self, x):
    setattr(self, f"step_{len(x)}", x[:1] * 2)  # refused
    return x + getattr(self, f"step_{len(x) - 1}", 0)


@pytest.mark.parametrize(
    "step",
    [
        in_a_list_by_step,
        in_a_dict_by_parity,
        in_a_dict_by_pair,
        in_a_dict_by_text,
        in_attributes_by_text,
    ],
)
def test_a_place_that_another_size_reads(emulated, step):
    model, shapes = Model(step), ({0: torch.export.Dim("n", min=2, max=4)},)
    model.past = [None] * 5
    with refused_at(step, "a later call depends on that"):
        ks.compile(model, (torch.ones(2),), backends=["onnx"], dynamic_shapes=shapes)
    assert (model.past, model.table) == ([None] * 5, {})


def test_a_table_for_each_size(emulated):
    def step(self, x):
        if len(x) not in self.table:
            self.table[len(x)] = torch.arange(len(x)) * 2
        return x + self.table[len(x)]

    shapes = ({0: torch.export.Dim("n", min=2, max=4)},)
    made = ks.compile(Model(step), (torch.ones(2),), backends=["onnx"], dynamic_shapes=shapes)
    assert [made(torch.ones(n)).tolist() for n in (3, 2)] == [[1, 3, 5], [1, 3]]


def test_a_setting_that_is_kept_under_the_text_of_a_size(emulated):
    def step(self, x):
        if f"{len(x)}" not in self.table:
            self.table[f"{len(x)}"] = 2
        return x * self.table[f"{len(x)}"] * self.table.get(f"{len(x)}")

    shapes = ({0: torch.export.Dim("n", min=2, max=4000)},)
    made = ks.compile(Model(step), (torch.ones(2),), backends=["onnx"], dynamic_shapes=shapes)
    assert made(torch.ones(3)).tolist() == [4] * 3


def test_a_scratch_list_with_fixed_sizes(emulated):
    op = ks.capture(Model(uses_a_scratch_list), (torch.ones(2),))
    assert op(torch.ones(2)).tolist() == [3, 3]


def test_work_that_must_happen_once_does(emulated):
    done = set()

    @functools.cache
    def factor():
        return 2.0

    def function(x):
        if "registered" not in done:
            torch.library.define("export_state::once", "(Tensor x) -> Tensor")
            done.add("registered")
        return x * factor()

    assert export(function, torch.ones(8))(torch.ones(3)).tolist() == [2] * 3


def test_a_change_to_an_argument(emulated):
    def stores(x, cache):
        cache["k"] = cache["k"] + x[:1]  # refused
        return x * 2

    def returns(x, cache):
        cache["y"] = x * cache.pop("k")
        return cache

    def replaces(x, cache):
        cache["k"] = cache["k"] + x[:1]  # refused
        return cache

    x, cache = torch.ones(8), {"k": torch.full((1,), 2.0)}
    for function in (stores, replaces):
        with refused_at(function, r"changes the argument cache\['k'\]"):
            ks.capture(function, (x, cache))
    assert ks.capture(returns, (x, cache))(x, cache)["y"].tolist() == [2] * 8


def drops_layers(x):
    return x if random.random() < 1e-9 else x * 2  # refused


def reads_the_time(x):
    return x * (2 if time.time() > 0 else 3)  # refused


@pytest.mark.parametrize("function", [drops_layers, reads_the_time])
def test_random_and_clock_values_are_refused(emulated, function):
    with refused_at(function, "an export would keep this one"):
        export(function, torch.ones(8))


def test_another_threads_writes_are_kept(emulated):
    def serve():
        model.count += 1
        model.past.append(model.count)
        model.table[model.count] = None

    def step(self, x):
        self.kept = x + 1
        self.past.append("traced")
        if self.count < 0 or self.table is None:
            return x
        (thread := threading.Thread(target=serve)).start()
        thread.join()
        return self.kept

    model = Model(step)
    (idle := threading.Thread(target=(done := threading.Event()).wait)).start()
    try:
        assert export(model, torch.ones(8))(torch.ones(3)).tolist() == [2] * 3
    finally:
        done.set()
        idle.join()
    assert model.count > 1 and model.kept is None
    assert model.past == [*model.table] == [*range(1, model.count + 1)]
