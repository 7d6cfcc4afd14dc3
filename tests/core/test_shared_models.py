"""A thread that uses a model while another captures it sees none of the capture's writes."""

import collections
import functools
import queue
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROWS, python_calls

import kernship as ks
from kernship.tracing.state import turns
from kernship.tracing.tracer import Tracer

X = torch.arange(8.0)
EXPECTED = (X * X).tolist()
PATIENCE = 30


@pytest.fixture
def pool(emulated):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


@pytest.fixture
def visits(pool):
    """Makes `pause()`, in which captured code waits for another thread's `work`, and a log."""
    requests = queue.SimpleQueue()

    def make(work):
        results = []

        def serve():
            for done in iter(requests.get, None):
                try:
                    results.append(work())
                except Exception as failure:
                    results.append(failure)
                done.release()

        def pause():
            if threading.current_thread() is threading.main_thread():
                (done := threading.Lock()).acquire()
                requests.put(done)
                assert done.acquire(timeout=PATIENCE)

        pool.submit(serve)
        return pause, results

    yield make
    requests.put(None)


def in_attribute(self, x):
    if self.table is None:
        self.table = torch.arange(8.0)
    return self.table


def in_buffer(self, x):
    if self.buffer is None:
        self.register_buffer("buffer", torch.arange(8.0))
    return self.buffer


def in_dict(self, x):
    if x.dtype not in self.tables:
        self.tables[x.dtype] = torch.arange(8.0)
    return self.tables[x.dtype]


def under_a_size(self, x):
    if x.shape not in self.tables:
        self.tables[x.shape] = torch.arange(8.0)
    return self.tables[x.shape]


def in_list(self, x):
    if not self.listed:
        self.listed.append(torch.arange(8.0))
    return self.listed[0]


def behind_a_flag(self, x):
    if not self.is_set_up:
        self.is_set_up, self.table = True, torch.arange(8.0)
    return self.table


def in_cell(self, x):
    return self.closure()


def in_lru_cache(self, x):
    return self.cached()


def under_a_lock(self, x):
    with self.lock:
        return in_attribute(self, x)


class Lazy(torch.nn.Module):
    def __init__(self, get):
        super().__init__()
        self.get, self.table, self.tables, self.listed, self.is_set_up = get, None, {}, [], False
        self.lock, self.calls, self.log, self.last = threading.Lock(), 0, [], None
        self.register_buffer("buffer", None)
        table = None

        def closure():
            nonlocal table
            table = torch.arange(8.0) if table is None else table
            return table

        self.closure, self.cached = closure, functools.cache(lambda: torch.arange(8.0))

    def forward(self, x):
        y = x * self.get(self, x)
        self.pause()
        return y

    @torch.no_grad()
    def report(self):
        return self.last


@pytest.mark.parametrize(
    "get",
    [
        in_attribute,
        in_buffer,
        in_dict,
        under_a_size,
        in_list,
        behind_a_flag,
        in_cell,
        in_lru_cache,
        under_a_lock,
    ],
)
def test_another_thread_makes_its_own_table(visits, get):
    model = Lazy(get)
    model.pause, results = visits(lambda: model(X))
    op = ks.compile(model, (X,), backends=["onnx"], dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert results
    assert all(type(result) is torch.Tensor for result in results)
    assert [y.tolist() for y in (*results, op(X))] == [EXPECTED] * (len(results) + 1)
    assert model.get(model, X).tolist() == X.tolist()


def counts_and_logs(self, x):
    self.calls += 1
    self.log.append(x.shape[0])
    self.last = x
    return 2


@pytest.mark.parametrize("verifies", [False, True])
def test_only_the_other_threads_calls_are_counted(visits, verifies):
    model = Lazy(counts_and_logs)
    model.pause, results = visits(lambda: (model.report(), model(X[:3])))
    compiled = ks.compile(model, (X,), backends=["onnx"], dynamic_shapes=ROWS)
    if verifies:
        compiled.verify()
    assert model.calls == len(results) > 1
    assert model.log == [3] * len(results)
    assert [None if last is None else last.tolist() for last, _ in results] == [None] + [
        [0, 1, 2]
    ] * (len(results) - 1)


def test_a_thread_that_holds_a_lock_which_the_trace_needs_goes_on(pool):
    lock, requests, results = threading.Lock(), queue.SimpleQueue(), []

    def serve():
        for holding in iter(requests.get, None):
            with lock:
                holding.release()
                results.append(model(X))

    def pause():
        if threading.current_thread() is threading.main_thread():
            (holding := threading.Lock()).acquire()
            requests.put(holding)
            assert holding.acquire(timeout=PATIENCE)
            with lock:
                pass

    model = Lazy(in_attribute)
    model.pause = pause
    pool.submit(serve)
    try:
        assert ks.compile(model, (X,), backends=["onnx"])(X).tolist() == EXPECTED
    finally:
        requests.put(None)
    assert {(type(y), *y.tolist()) for y in results} == {(torch.Tensor, *EXPECTED)}


@pytest.mark.runs_python
@pytest.mark.parametrize("capture", [lambda f: ks.capture(f, (X,), ROWS), lambda f: ks.jit(f)(X)])
def test_a_thread_that_calls_the_model_all_the_time(pool, capture):
    class Busy(torch.nn.Module):
        def forward(self, x):
            self.last = x + 1
            for _ in range(20):
                x = self.last * 2
            return x

    def serve():
        kinds = set()
        while not done.is_set():
            kinds.add(type(model(X)))
            started.set()
        return kinds

    model, started, done = Busy(), threading.Event(), threading.Event()
    served = pool.submit(serve)
    try:
        assert started.wait(PATIENCE)
        capture(model)
    finally:
        done.set()
    assert served.result(PATIENCE) == {torch.Tensor}


def test_what_another_thread_appends_stays_if_the_trace_skips_its_own_append(visits):
    def wrapper(x):
        pause()
        if x.dim() > 1:
            log.append("call")
        return x + 1

    log = []
    pause, results = visits(lambda: log.append("other"))
    ks.capture(wrapper, (X,))
    assert log == ["other"] * len(results) != []


def test_code_that_writes_nothing_holds_nobody_back(visits, monkeypatch):
    model = Lazy(lambda self, x: x)
    model.pause, results = visits(lambda: model(X))
    monkeypatch.setattr(turns.Turns, "_is_run_waiting", lambda _: False)
    monkeypatch.setattr(turns, "_LONGEST_WAIT_SECONDS", 2 * PATIENCE)
    ks.capture(model, (X,))
    assert {tuple(y.tolist()) for y in results} == {tuple(EXPECTED)}


@pytest.fixture
def after_each_run(pool, monkeypatch):
    """Has the other thread do some work while each run's writes are still in place."""

    def install(work):
        def visit_and_conclude(*args):
            results.append(pool.submit(work).result(PATIENCE))
            conclude(*args)

        results, conclude = [], Tracer._conclude
        monkeypatch.setattr(Tracer, "_conclude", visit_and_conclude)
        return results

    return install


def jit(function):
    return ks.jit(function)(X)


def export(function):
    return ks.capture(function, (X,))(X)


@pytest.mark.runs_python
@pytest.mark.parametrize("call", [jit, export])
def test_code_outside_the_model_sees_no_traced_tensor(after_each_run, call):
    state, tables, lock = types.SimpleNamespace(table=None), {}, threading.Lock()

    def wrapper(x):
        with lock:
            if state.table is None:
                state.table = tables["table"] = torch.arange(8.0)
        return x * state.table

    def look():
        with lock:
            return state.table, tables.get("table")

    seen = after_each_run(look)
    assert call(wrapper).tolist() == EXPECTED
    assert {type(table) for tables in seen for table in tables} == {type(None)}


def test_a_loop_or_generator_that_began_before_the_capture_takes_turns(pool):
    state, seen = types.SimpleNamespace(table=None), []
    requests, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def wrapper(x):
        if state.table is None:
            state.table = torch.arange(8.0)
        for request in ("loop", "generator"):
            (done := threading.Lock()).acquire()
            requests.put((request, done))
            assert done.acquire(timeout=PATIENCE)
        return x * state.table

    def tables():
        while True:
            yield state.table

    def serve():
        answers.put(next(generator := tables()))
        for request, done in iter(requests.get, None):
            seen.append(state.table if request == "loop" else next(generator))
            done.release()

    pool.submit(serve)
    try:
        answers.get(timeout=PATIENCE)
        assert export(wrapper).tolist() == EXPECTED
    finally:
        requests.put(None)
    assert {*map(type, seen)} == {type(None)}


def test_a_generator_that_is_closed_during_the_capture_takes_turns(after_each_run):
    def wrapper(x):
        if state.table is None:
            state.table = torch.arange(8.0)
        return x * state.table

    def clean_up():
        try:
            yield
        finally:
            seen.append(state.table)

    state, seen, generator = types.SimpleNamespace(table=None), [], clean_up()
    next(generator)
    after_each_run(generator.close)
    assert export(wrapper).tolist() == EXPECTED
    assert [*map(type, seen)] == [type(None)]


class Metrics:
    def __init__(self):
        self.counts, self.lock, self.total = collections.Counter(), threading.Lock(), [0]

    def count(self, x):
        with self.lock:
            self.counts["calls"] += 1
        if self.counts["calls"] > 100:
            self.flush()
        return x * x

    def flusher(self):
        return lambda: self.flush()

    def flush(self):
        with self.lock:
            self.total[0] += self.counts.pop("calls", 0)


@pytest.mark.runs_python
def test_a_counter_that_another_thread_flushes_counts_each_call_once(after_each_run):
    metrics = Metrics()
    flushes, fast = after_each_run(metrics.flusher()), ks.jit(metrics.count)
    assert [fast(X).tolist() for _ in range(4)] == [EXPECTED] * 4
    metrics.flush()
    assert flushes
    assert metrics.total == [4]


def test_an_export_adds_nothing_to_a_counter_that_another_thread_flushes(after_each_run):
    def wrapper(x):
        metrics.counts["calls"] += 1
        return x * x

    metrics = Metrics()
    flushes = after_each_run(metrics.flush)
    assert export(wrapper).tolist() == EXPECTED
    metrics.flush()
    assert flushes
    assert metrics.total == [0]


@pytest.mark.runs_python
@pytest.mark.parametrize("other", ["the same", "the same in a cell", "native pop", "native clear"])
def test_another_threads_write_does_not_hide_the_calls_own(after_each_run, other):
    marks, flag = {}, False

    def mark():
        nonlocal flag
        if other == "the same in a cell":
            flag = True
        else:
            marks["used"] = True

    def wrapper(x):
        mark()
        return x * x

    native = {"native pop": functools.partial(marks.pop, "used", 0), "native clear": marks.clear}
    visits = after_each_run(native.get(other, mark))
    fast = ks.jit(wrapper)
    fast(X)
    assert len(visits) == 1  # the write was noticed, and so nothing was traced again
    assert flag or marks


def test_a_cache_of_constants_is_captured_beside_a_thread_that_looks_at_it(after_each_run):
    scales = {}

    def wrapper(x):
        if "scale" not in scales:
            scales["scale"] = 2.0
        return x * scales["scale"]

    seen, fast = after_each_run(lambda: scales.get("scale")), ks.jit(wrapper)
    assert fast(X).tolist() == (X * 2).tolist()
    assert seen[:2] == [None, None]  # neither the first run's write, nor its trial
    assert scales == {"scale": 2.0}
    assert not python_calls(fast, X)


def test_trying_out_a_write_to_a_list_loses_nothing_that_another_thread_appends(after_each_run):
    def wrapper(x):
        if not state.is_set_up:
            state.is_set_up = True
            log.append("setup")
        return x * x

    state, log = types.SimpleNamespace(is_set_up=False), []
    visits = after_each_run(lambda: log.append("other"))
    assert export(wrapper).tolist() == EXPECTED
    assert log.count("other") == len(visits) > 1


def test_an_export_beside_an_idle_thread_leaves_a_closures_list_as_it_was(pool):
    def wrapper(x):
        log.append(1)
        return x * x

    log = original = []
    assert export(wrapper).tolist() == EXPECTED
    assert log is original
    assert not log


def test_a_helper_thread_sees_what_the_traced_code_has_prepared(pool):
    state = types.SimpleNamespace(scale=1.0)

    def read():
        return state.scale

    def helper(results, done):
        results.append(read())
        done.release()

    def wrapper(x):
        state.scale, results = 2.0, []
        (done := threading.Lock()).acquire()
        threading.Thread(target=helper, args=(results, done)).start()
        assert done.acquire(timeout=PATIENCE)
        state.scale = 1.0
        return x * results[0]

    assert export(wrapper).tolist() == (X * 2).tolist()


def test_another_threads_loop_runs_freely_while_nothing_is_written(after_each_run, monkeypatch):
    def spin():
        for _ in range(100_000):
            pass

    def counting(*args):
        if threading.current_thread() is not threading.main_thread():
            stops.append(None)
        return step(*args)

    stops, step = [], turns.step
    monkeypatch.setattr(turns, "step", counting)
    spins = after_each_run(spin)
    export(lambda x: x * x)
    assert 0 < len(stops) < 5000 * len(spins)
