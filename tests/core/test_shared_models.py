"""A thread that uses a model while another captures it sees none of the capture's writes."""

import functools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROWS

import kernship as ks
from kernship.tracing.state import turns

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
