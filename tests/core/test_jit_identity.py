"""`ks.jit` on code that depends on which object a weight is."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

import kernship as ks

X = torch.arange(4.0)
pytestmark = pytest.mark.usefixtures("emulated")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Holder(nn.Module):
    """Skips an item if `knows(self.weight, self.notes)`."""

    def __init__(self, remember, knows):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.notes = {"memory": remember(self.weight)}
        self.knows = knows

    def forward(self, x):
        return x[1:] if self.knows(self.weight, self.notes) else x[2:]


def has(weight, notes):
    return weight in notes["memory"]


# How to remember a weight, and how to recognise it.
MEMORIES = {
    "is": (lambda w: w, lambda w, notes: notes["memory"] is w),
    "set": (lambda w: {w}, has),
    "frozenset": (lambda w: frozenset([w]), has),
    "dict": (lambda w: {w: 1}, lambda w, notes: notes["memory"].get(w, 0)),
    "keys": (lambda w: {w: 1}.keys(), has),
    "method": (lambda w: {w: 1}.get, lambda w, notes: notes["memory"](w)),
    "pair": (lambda w: {(w, 1)}, lambda w, notes: (w, 1) in notes["memory"]),
    "weak reference": (weakref.ref, lambda w, notes: notes["memory"]() is w),
    "weak ids": (lambda w: WeakIdKeyDictionary({w: 1}), has),
    "weak values": (
        lambda w: weakref.WeakValueDictionary(a=w),
        lambda w, notes: notes["memory"].get("a") is w,
    ),
    "id": (id, lambda w, notes: notes["memory"] == id(w)),
    "hash": (hash, lambda w, notes: notes["memory"] == hash(w)),
    "__hash__": (hash, lambda w, notes: notes["memory"] == w.__hash__()),
    "hash of a pair": (lambda w: hash((w, 1)), lambda w, notes: notes["memory"] == hash((w, 1))),
    "kept id": (
        lambda w: (id, [id(w)]),
        lambda w, notes: notes["memory"][1] == [*map(notes["memory"][0], [w])],
    ),
    "mapped id": (lambda w: [id(w)], lambda w, notes: notes["memory"] == [*map(id, [w])]),
}


@pytest.mark.parametrize("name", MEMORIES)
def test_a_remembered_weight_is_told_from_another(name):
    model = Holder(*MEMORIES[name])
    fast, first, second = ks.jit(model, strict=True), model.weight, nn.Parameter(torch.ones(4))
    for model.weight, length in ((first, 3), (second, 2), (first, 3)):
        assert len(fast(X)) == len(model(X)) == length


@pytest.mark.parametrize("kind", [set, weakref.WeakSet, dict.fromkeys])
def test_equal_layers_are_told_apart_by_a_set(kind):
    layers = [nn.Identity(), nn.Identity()]
    chosen = kind(layers[:1])
    fast = ks.jit(lambda layer, x: x[1:] if layer in chosen else x[2:], strict=True)
    assert [len(fast(layer, X)) for layer in layers * 2] == [3, 2, 3, 2]


def test_a_method_stays_with_the_dict_that_it_came_from():
    model = nn.Module()
    old = model.table = {"start": 1}
    model.methods = [[old.get]]
    fast = ks.jit(lambda x: x[model.table["start"] + model.methods[0][0]("start") :], strict=True)
    assert len(fast(X)) == 2
    model.table, old["start"] = {"start": 1}, 2
    assert len(fast(X)) == 1


@pytest.mark.runs_python
@pytest.mark.parametrize("key", [lambda w: w.data_ptr(), lambda w: w._version, lambda w: w._cdata])
def test_a_key_that_no_guard_covers_runs_as_python(key):
    model = Holder(key, lambda w, notes: notes["memory"] == key(w))
    fast = ks.jit(model)
    assert len(fast(X)) == 3
    model.weight = nn.Parameter(torch.ones(4)).add_(1)
    assert len(fast(X)) == 2


@pytest.mark.runs_python
@pytest.mark.parametrize("name", ["set", "dict", "weak ids", "id", "hash", "__hash__", "mapped id"])
def test_a_remembered_argument_is_told_from_another(name):
    remember, knows = MEMORIES[name]
    notes = {"memory": remember(X)}
    for order in ((X, X + 1), (X + 1, X)):
        fast = ks.jit(lambda x: x[1:] if knows(x, notes) else x[2:])
        assert [len(fast(x)) for x in order] == [3 if x is X else 2 for x in order]


@pytest.mark.runs_python
def test_a_recurrent_layer_notices_a_replaced_parameter():
    model, x = nn.RNN(2, 2), torch.randn(1, 1, 2)
    fast = ks.jit(model)
    fast(x)
    assert fast.ops
    given = {"weight_ih_l0": torch.randn(2, 2)}
    got, expected = (torch.func.functional_call(m, given, (x,)) for m in (fast, model))
    torch.testing.assert_close(got, expected)
    for _ in range(2):
        fast(x), fast(x)
        model.register_parameter("weight_ih_l0", nn.Parameter(torch.randn(2, 2)))
        torch.testing.assert_close(fast(x), model(x))


def test_an_item_of_a_parameter_list_is_found_by_its_computed_name():
    first = nn.Parameter(torch.ones(4))
    weights = nn.ParameterList([first])
    fast = ks.jit(lambda x: x[1:] if weights[0] is first else x[2:], strict=True)
    assert len(fast(X)) == 3
    weights[0] = nn.Parameter(torch.ones(4))
    assert len(fast(X)) == 2
