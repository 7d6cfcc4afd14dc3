"""A `Compiled` can be copied and sent elsewhere, and unnamed ones keep out of each other's way."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from support import agree

import kernship as ks
from kernship.serving import bundle, state_files
from kernship.support import settings

X = torch.ones(2, 4)


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        self.total.copy_(self.total + x)
        return self.total + x


def folders():
    return sorted((settings.cache_dir() / "unnamed").iterdir())


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_copy_goes_on_from_the_same_state_by_itself(device, duplicate):
    x = X.to(device)
    first = ks.compile(Total().to(device), (x,))
    first(x)
    second = duplicate(first)
    assert [c(x).max().item() for c in (second, second, first)] == [3, 4, 3]
    second.reset_state()
    assert second(x).max().item() == 2


def test_a_copy_can_still_be_verified(emulated):
    assert copy.deepcopy({"model": ks.compile(Total(), (X,))})["model"].verify().checked


def elsewhere(linear, total):
    """Another process can emulate ONNX nodes, but not kernels, so `total` is not run."""
    with ks.emulate():
        return linear(X).tolist(), total.state["total"].add_(10).max().item()


def test_a_spawned_process_gets_its_own_state(emulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled = ks.compile(Total(), (X,), backends="onnx", out_dir="relative")
    compiled(X)
    monkeypatch.chdir(tmp_path / "relative")
    linear = ks.compile(torch.nn.Linear(4, 2), (X,), backends="onnx")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(elsewhere, linear, compiled).result() == (linear(X).tolist(), 11)
    assert compiled(X).max().item() == 3


def test_a_pickle_never_opens_another_export(emulated):
    stored = pickle.dumps(ks.compile(torch.nn.Linear(4, 2), (X,), "layer"))
    ks.compile(torch.nn.Linear(4, 2), (X,), "layer")
    with pytest.raises(ks.errors.FileError, match="was replaced"):
        pickle.loads(stored)


def total_from(value):
    model = Total()
    model.total.fill_(value)
    return model


PAIRS = {
    "lambdas": lambda: (lambda x: x + x, lambda x: x - x),
    "sequences": lambda: (
        torch.nn.Sequential(torch.nn.ReLU()),
        torch.nn.Sequential(torch.nn.Tanh()),
    ),
    "weights": lambda: (torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)),
    "state": lambda: (total_from(1), total_from(2)),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_unnamed_models_do_not_evict_each_other(emulated, pair):
    models = PAIRS[pair]()
    exports = [ks.compile(model, (X,)) for model in models]
    assert exports[0].name == exports[1].name
    assert ks.load(exports[0].name).out_dir == exports[1].out_dir
    for model, compiled in zip(models, exports, strict=True):
        agree(compiled, copy.deepcopy(model), X)
        agree(ks.load(compiled.out_dir), model, X)


@pytest.mark.parametrize("inline_bytes", [0, 1 << 20])
def test_the_same_model_takes_no_more_room(emulated, monkeypatch, inline_bytes):
    monkeypatch.setattr(bundle, "_INLINE_BYTES", inline_bytes)
    model, other = torch.nn.Linear(4, 128), torch.nn.Linear(4, 128)
    first, between, again = (ks.compile(m, (X,)) for m in (model, other, model))
    assert folders() == sorted([first.out_dir, between.out_dir])
    assert ks.load("Linear").out_dir == again.out_dir == first.out_dir
    agree(first, model, X)


def test_large_state_tells_models_apart_by_its_values_alone(emulated, monkeypatch):
    monkeypatch.setattr(state_files, "_INLINE_BYTES", 0)
    first, other, again = (ks.compile(total_from(value), (X,)).out_dir for value in (1, 2, 1))
    assert first == again != other


def test_an_unnamed_model_leaves_a_named_one_alone(emulated):
    model = torch.nn.Linear(4, 2)
    named = ks.compile(model, (X,), "Linear")
    ks.compile(torch.nn.Linear(4, 2), (X,))
    agree(named, model, X)


def test_a_damaged_twin_is_not_reused(emulated):
    model = torch.nn.Linear(4, 2)
    ks.compile(model, (X,)).onnx_path.write_bytes(b"damaged")
    agree(ks.compile(model, (X,)), model, X)
    agree(ks.load("Linear"), model, X)


def test_a_failed_export_leaves_no_folder(emulated, monkeypatch):
    def refuse(*_):
        raise ks.VerificationError("differs")

    monkeypatch.setattr("kernship.api.compiler.try_out", refuse)
    with pytest.raises(ks.VerificationError):
        ks.compile(torch.nn.Linear(4, 2), (X,))
    assert folders() == []
