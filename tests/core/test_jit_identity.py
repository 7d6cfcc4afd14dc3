"""`ks.jit` on code that depends on which object a weight is."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import operator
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
@pytest.mark.parametrize(
    "name", ["set", "dict", "pair", "weak ids", "id", "hash", "__hash__", "mapped id"]
)
def test_a_remembered_argument_is_told_from_another(name):
    remember, knows = MEMORIES[name]
    notes = {"memory": remember(X)}
    for order in ((X, X + 1), (X + 1, X)):
        fast = ks.jit(lambda x: x[1:] if knows(x, notes) else x[2:])
        assert [len(fast(x)) for x in order] == [3 if x is X else 2 for x in order]


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.runs_python
@pytest.mark.parametrize("table", [set, frozenset, dict.fromkeys])
@pytest.mark.parametrize("key", [lambda x: (x, "a"), lambda x: Pair(1, (x,))])
def test_an_argument_is_found_inside_a_key(table, key):
    known = table([key(X)])
    for order in ((X, X + 1), (X + 1, X)):
        made = ks.jit(lambda x: x[1:] if key(x) in known else x[2:])
        given = ks.jit(lambda x, k: x[1:] if k in known else x[2:])
        for x in order:
            assert len(made(x)) == len(given(X * 2, key(x))) == (3 if x is X else 2)


class Wrapped:
    def __init__(self, tensor):
        self.tensor = tensor

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return self.tensor in {other.tensor}


@pytest.mark.runs_python
@pytest.mark.parametrize(
    "table", [weakref.WeakSet, lambda keys: weakref.WeakKeyDictionary(dict.fromkeys(keys))]
)
def test_an_argument_is_found_inside_a_weak_key(table):
    known = table(keys := [Wrapped(X)])
    for order in ((X, X + 1), (X + 1, X)):
        fast = ks.jit(lambda x: x[1:] if Wrapped(x) in known else x[2:])
        assert [len(fast(x)) for x in order] == [3 if x is keys[0].tensor else 2 for x in order]


@pytest.mark.runs_python
@pytest.mark.parametrize("first", [(1, 2), Pair(1, 2), (nn.Identity(), 1)])
@pytest.mark.parametrize("table", [list, set])
def test_a_tuple_is_told_from_an_equal_one(first, table):
    def by_argument(x, given):
        return x[1:] if next(iter(known)) is given else x[2:]

    def by_state(x):
        return x[1:] if next(iter(known)) is notes["other"] else x[2:]

    known, notes, equal = table([first]), {}, tuple.__new__(type(first), [*first])
    for order in ((first, equal), (equal, first)):
        given, held = ks.jit(by_argument), ks.jit(by_state)
        for notes["other"] in order:
            wanted = 3 if notes["other"] is first else 2
            assert len(given(X, notes["other"])) == len(held(X)) == wanted


IDENTITY_TESTS = [
    lambda a, b: a is b,
    lambda a, b: next(iter([a])) is next(iter([b])),
    lambda a, b: operator.is_(a, b),
    lambda a, b: id(a) == id(b),
    lambda a, b: eval("a is b"),
    functools.partial(operator.is_),
]


@pytest.mark.parametrize(
    "is_same",
    [
        *IDENTITY_TESTS,
        lambda a, b: object.__eq__(a, b) is True,
        lambda a, b: object.__hash__(a) == object.__hash__(b),
        lambda a, b: object.__repr__(a) == object.__repr__(b),
    ],
)
@pytest.mark.parametrize("first", [(1, 2), Pair(1, 2), torch.Size([1, 2])])
@pytest.mark.runs_python
def test_a_tuple_argument_is_told_from_an_equal_one_in_any_spelling(first, is_same):
    equal = Pair(*first) if type(first) is Pair else type(first)([*first])
    for order in ((first, equal), (equal, first)):
        fast = ks.jit(lambda x, given: x[1:] if is_same(given, first) else x[2:])
        assert [len(fast(X, t)) for t in order] == [3 if t is first else 2 for t in order]


@pytest.mark.parametrize("is_same", IDENTITY_TESTS)
@pytest.mark.parametrize(
    ("table", "put"),
    [
        ([], list.append),
        (set(), set.add),
        ({}, dict.setdefault),
        (collections.deque(), collections.deque.append),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_guard_tells_equal_tuples_apart(table, put, nested, is_same):
    def function(x):
        kept = next(iter(table))
        return x[1:] if is_same(kept[0] if nested else kept, first) else x[2:]

    first, fast = (1, 2), ks.jit(function, strict=True)
    for chosen in (first, (*first,), (*first,), first):
        table.clear()
        put(table, (chosen,) if nested else chosen)
        assert [len(fast(X)), len(fast(X))] == [3 if chosen is first else 2] * 2


@pytest.mark.parametrize("table", [dict.fromkeys, frozenset])
@pytest.mark.runs_python
def test_a_key_of_an_argument_is_told_from_an_equal_one(table):
    first, fast = (1, 2), ks.jit(lambda x, given: x[1:] if next(iter(given)) is first else x[2:])
    assert [len(fast(X, table([key]))) for key in (first, (*first,))] == [3, 2]


def test_a_context_variables_tuple_is_told_from_an_equal_one():
    first, variable = (1, 2), contextvars.ContextVar("variable")
    fast = ks.jit(lambda x: x[1:] if variable.get() is first else x[2:], strict=True)
    for chosen, length in ((first, 3), ((*first,), 2), (first, 3)):
        variable.set(chosen)
        assert len(fast(X)) == length


@pytest.mark.parametrize("is_same", IDENTITY_TESTS)
@pytest.mark.runs_python
def test_an_argument_is_told_from_a_weight_in_any_spelling(is_same):
    for order in ((X, X + 0), (X + 0, X)):
        fast = ks.jit(lambda x: x[1:] if is_same(x, X) else x[2:])
        assert [len(fast(x)) for x in order] == [3 if x is X else 2 for x in order]


@pytest.mark.parametrize("is_same", IDENTITY_TESTS)
@pytest.mark.runs_python
def test_a_tuple_of_tensors_is_told_from_an_equal_one(is_same):
    first, other = (X, X + 1), (X + 2, X + 3)
    for order in itertools.permutations((first, (*first,), other)):
        held = ks.jit(lambda a: a[0][1:] if is_same(a, first) else a[0][2:])
        given = ks.jit(lambda a, b: a[0][1:] if is_same(a, b) else a[0][2:])
        for chosen in order:
            assert len(held(chosen)) == len(given(chosen, first)) == (3 if chosen is first else 2)


def test_the_tensors_of_a_tuple_may_be_compared_in_a_loop():
    def function(tensors):
        is_apart = all(a is not b for a, b in itertools.combinations(tensors, 2))
        return tensors[0][1:] if is_apart else tensors[0][2:]

    fast = ks.jit(function, strict=True)
    assert [len(fast(pair)) for pair in ((X, X + 1), (X, X))] == [3, 2]


def test_a_dataclass_may_be_compared_in_a_call_with_a_tuple():
    kind = dataclasses.make_dataclass("Kind", ["number"])
    one, other = kind(1), kind(1)
    fast = ks.jit(lambda x, cut: x[cut[0] :] if one == other else x, strict=True)
    assert len(fast(X, (1,))) == 3


@pytest.mark.parametrize(("last", "most"), [(Pair(1, 3), 2), (Pair(1, 2), 3)])
def test_a_choice_among_named_tuples(last, most):
    small, large, notes = Pair(1, 2), Pair(1, 3), {}

    def function(x):
        chosen = notes["chosen"]
        return x[1:] if chosen is small else x[2:]

    fast = ks.jit(function)
    calls = (small, 3, 1), (large, 2, 2), (last, 2, most), (small, 3, most)
    for notes["chosen"], length, ops in calls:
        assert (len(fast(X)), len(fast.ops)) == (length, ops)


def test_a_tuple_may_be_told_from_another_kind_of_object():
    missing = nn.Identity()
    fast = ks.jit(lambda x, cut: x if cut is missing else x[cut[0] :], strict=True)
    assert [len(fast(X, cut)) for cut in ((1,), missing)] == [3, 4]


@pytest.mark.parametrize(
    ("base", "items", "name", "use"),
    [
        (Pair, (1, 1), "__getitem__", lambda x: x[1]),
        (dict, ({1: 1},), "__getitem__", lambda x: x[1]),
        (list, ([1],), "__contains__", lambda x: 1 + (2 in x)),
        (tuple, ([1],), "__eq__", lambda x: 1 + bool(x == ())),
        (list, ([1],), "__radd__", lambda x: y if isinstance(y := [] + x, int) else 1),  # noqa: RUF005
        (object, (), "__eq__", lambda x: 1 + bool(x == 0)),
    ],
)
def test_a_class_gains_a_special_method(base, items, name, use):
    kind = type("Kind", (base,), {"__module__": __name__})
    value = kind(*items)
    fast = ks.jit(lambda x: x[use(value) :], strict=True)
    assert len(fast(X)) == len(fast(X)) == 3
    setattr(kind, name, lambda *_: 2)
    assert len(fast(X)) == 2


def test_an_op_keeps_the_class_that_its_function_has_made():
    def function(x):
        return collections.namedtuple("Made", "doubled")(x * 2)

    fast = ks.jit(function, strict=True)
    kind, (op,) = weakref.ref(type(fast(X))), fast.ops
    fast.reset()
    gc.collect()
    assert type(op(X)) is kind()


def test_a_returned_class_is_not_kept_for_ever():
    kinds = [type("Kind", (), {"__module__": __name__})]
    fast, reference = ks.jit(lambda x: (x + 1, kinds[0]), strict=True), weakref.ref(kinds[0])
    assert fast(X)[1] is fast(X)[1] is kinds[0]
    kinds.clear()
    fast.reset()
    gc.collect()
    assert reference() is None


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
