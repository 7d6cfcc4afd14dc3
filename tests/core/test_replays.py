"""Repeated calls of a model: what may change between them, and when they run as a graph."""

import threading

import pytest
import torch
from torch import nn

import kernship as ks
from kernship import emulation


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def _move_storage(weight):
    values = weight.clone()
    weight.untyped_storage().resize_(2**16)
    weight.copy_(values + 1)


# None of these tells Python that anything has changed. The weight views a larger storage.
SILENT_CHANGES = {
    "offset": lambda w: w.set_(w.untyped_storage(), 16, w.shape, w.stride()),
    "strides": lambda w: w.transpose_(-1, -2),
    "sizes": lambda w: w.resize_(*w.shape[:-2], 1, 4),
    "dtype": lambda w: setattr(w, "data", w.view(torch.int32)),
    "storage": _move_storage,
}


@pytest.mark.parametrize("rank", [2, 7])
@pytest.mark.parametrize("change", SILENT_CHANGES)
def test_a_weight_that_changes_in_place_is_seen(device, change, rank):
    weight = torch.rand(32, device=device)[:16].view(*[1] * (rank - 2), 4, 4).detach()

    def scale(x):
        return x * weight

    fast, x = ks.jit(scale, strict=True), torch.rand(4, device=device)
    for turn in range(4):
        if turn == 2:
            SILENT_CHANGES[change](weight)
        torch.testing.assert_close(fast(x), scale(x))


@pytest.mark.runs_python
def test_a_weight_that_becomes_lazily_negated_is_seen(device):
    model, x = _two_layers(device), torch.randn(3, 8, device=device)
    fast = ks.jit(model)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        model[0].bias = nn.Parameter(torch._neg_view(model[0].bias))


def _two_layers(device):
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(device)


def test_products_follow_moving_inputs_results_and_weights(device):
    model = _two_layers(device)
    fast, calls = ks.jit(model, strict=True), []
    for turn in range(24):
        if turn % 8 == 7:
            model[2].weight.data = torch.randn(8, 8, device=device)
        x = torch.randn(3 + turn // 12, 8, device=device)
        calls.append((x, fast(x), model(x)))
    for _, actual, expected in calls:
        torch.testing.assert_close(actual, expected)


def test_nothing_is_captured_while_a_thread_waits_for_the_device(emulated, monkeypatch):
    entered, finished = threading.Event(), threading.Lock()
    namespace = {"entered": entered, "finished": finished}
    exec("def synchronize(): entered.set(); finished.acquire()", namespace)
    model, x = _two_layers("cpu"), torch.randn(3, 8)
    fast = ks.jit(lambda x: model(x + 1) + 1, strict=True)
    handle, in_graph = emulation.handle_launch, []
    monkeypatch.setattr(
        emulation, "handle_launch", lambda x: in_graph.append(x.in_graph) or handle(x)
    )
    # The CPU's allocator gives results one of four alignments, and each has a graph of its own.
    with finished:
        waiting = threading.Thread(target=namespace["synchronize"])
        waiting.start()
        entered.wait()
        for _ in range(5):
            fast(x)
        assert not any(in_graph)
    waiting.join()
    for _ in range(5):
        torch.testing.assert_close(fast(x), model(x + 1) + 1)
    assert any(in_graph)
