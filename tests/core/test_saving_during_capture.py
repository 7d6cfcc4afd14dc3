"""Library code that copies or saves a model on another thread sees none of a capture's writes."""

import copy
import functools
import io
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernship as ks
from kernship.tracing.tracer import Tracer

X = torch.ones(2)


def saved(pool, state):
    pool.submit(torch.save, state, file := io.BytesIO()).result(30)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickled(pool, state):
    return pickle.loads(pool.submit(pickle.dumps, state).result(30))


def copied(pool, state):
    return pool.submit(copy.deepcopy, state).result(30)


def export_beside(monkeypatch, function, visit):
    """What `visit(pool)` gives at the end of each run, while the run's writes are in place."""

    def visit_and_conclude(*args):
        seen.append(visit(pool))
        conclude(*args)

    seen, conclude = [], Tracer._conclude
    monkeypatch.setattr(Tracer, "_conclude", visit_and_conclude)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threading.get_ident).result()
        assert ks.capture(function, (X,))(X).tolist() == [0, 1]
    return seen


@pytest.mark.parametrize("way", [saved, pickled, copied])
def test_a_copy_has_no_traced_tensor(emulated, monkeypatch, way):
    state = types.SimpleNamespace(weight=torch.ones(2), tables={})

    def function(x):
        if not state.tables:
            state.tables["table"] = torch.arange(2.0)
        return x * state.tables["table"]

    seen = export_beside(monkeypatch, function, functools.partial(way, state=state))
    assert {len(other.tables) for other in seen} == {0}


def test_a_state_dict_has_no_traced_tensor(emulated, monkeypatch):
    layer = torch.nn.Identity()
    layer.register_buffer("table", None)

    def function(x):
        if layer.table is None:
            layer.table = torch.arange(2.0)
        return x * layer.table

    seen = export_beside(monkeypatch, function, lambda pool: pool.submit(layer.state_dict).result())
    assert {*map(len, seen)} == {0}
