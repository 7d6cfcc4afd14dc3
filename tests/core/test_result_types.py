"""Results keep their Python types, and arguments' fields and keys are checked."""

import collections
import dataclasses
import enum
import math
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import export, refused_at
from test_result_sharing import eager

import kernship as ks
from kernship.errors import GuardError, UnavailableError, UnsupportedError, VerificationError
from kernship.runtime import containers, names
from kernship.testing.conformance.kernels import affine

Pair = collections.namedtuple("Pair", "first second")
Swapped = collections.namedtuple("Swapped", "second first")
Other = collections.namedtuple("Other", "low high")


class Mode(enum.IntEnum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Scaled:
    values: torch.Tensor
    count: int = 1

    def __post_init__(self):
        object.__setattr__(self, "count", self.count + 1)


@dataclasses.dataclass(slots=True)
class Slotted:
    values: list


class Fields(collections.OrderedDict):
    """Holds each item as an attribute too, as the outputs of transformers do."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Plain:
    def __init__(self, value):
        self.value = value


def outline(value):
    """A value's types, order and contents, in a form that == compares strictly."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    state = {name: getattr(value, name) for name in getattr(value, "__slots__", ())}
    if isinstance(value, Scaled | Fields | Plain | types.SimpleNamespace):
        state = vars(value)
    if isinstance(value, dict):
        items = [[*map(outline, item)] for item in value.items()]
        items.append(getattr(value, "default_factory", None))
    else:
        items = [*map(outline, value)] if isinstance(value, tuple | list) else None
    shown = repr(value) if items is None and not state else None
    return type(value), shown, items, {name: outline(item) for name, item in state.items()}


def many_types(x):
    class Local(NamedTuple):
        only: int

    y = affine(x, 2.0, 1.0)
    moved = collections.OrderedDict(a=1, b=y)
    moved.move_to_end("a")
    return [
        (Pair(y, [y]), x.max(0), torch.Size([2, 3]), moved, collections.defaultdict(list, k=[])),
        {2: True, 1: 1, (0, "t"): 1.0, None: -0.0, Mode.FAST: math.inf, torch.half: math.nan},
        (Scaled(y), Slotted([y]), Fields(last=y), types.SimpleNamespace(z=y, a=None)),
        ("text", b"bytes", 1j, torch.int8, Mode.FAST, np.float32(2), range(3), Pair, affine),
        Local(4).only,
    ]


@pytest.fixture(params=["jit", "op", "model"])
def capture(request):
    """Captures a function for the example inputs, in each of the three ways."""
    kind = request.param
    return lambda f, *inputs: ks.jit(f) if kind == "jit" else export(kind, f, *inputs)


def test_types_and_order_are_kept(device, capture):
    x = torch.randn(5, device=device)
    run = capture(many_types, x)
    expected = outline(eager(many_types)(x))
    for _ in range(3):
        result = run(x)
        assert outline(result) == expected
        # Nothing of this may show in the next call.
        result[0][0].second.append(1)
        result[0][4]["k"].append(1)
        result[1].clear()
        result[2][1].values.pop()


def test_classes_that_are_defined_in_a_function(emulated, capture):
    def make():
        @dataclasses.dataclass
        class Twin:
            value: torch.Tensor

        return Twin

    def wrapper(x):
        y = affine(x, 2.0, 0.0)
        return one(y), other(y), collections.namedtuple("Inner", "value")(y)

    one, other, x = make(), make(), torch.ones(3)
    a, b, c = capture(wrapper, x)(x)
    assert (type(a), type(b), c._fields, c.value.tolist()) == (one, other, ("value",), [2] * 3)


def test_a_process_without_the_classes_gets_the_same_fields(emulated, kind, monkeypatch):
    def wrapper(x):
        y = affine(x, 2.0, 0.0)
        return Pair(y, 1), Scaled(y), Fields(last=y)

    def reopened(run):
        return ks.Op(bytes(run)) if kind == "op" else ks.load(run.out_dir)

    x = torch.ones(3)
    made, with_enum = export(kind, wrapper, x), export(kind, lambda x: (x + 1, Mode.FAST), x)
    monkeypatch.delitem(sys.modules, __name__)
    pair, scaled, fields = reopened(made)(x)
    assert type(pair) is not Pair
    assert pair.first is scaled.values is fields.last is fields["last"]
    assert (pair.first.tolist(), pair.second, scaled.count) == ([2] * 3, 1, 2)
    with pytest.raises(UnavailableError, match=f"Mode from the module {__name__}"):
        reopened(with_enum)(x)


def test_finding_a_name_imports_nothing():
    assert names.find("this:s") is None
    assert "this" not in sys.modules


def test_attributes_that_repeat_items_add_no_outputs(emulated):
    compiled = export("model", lambda x: Fields(last=affine(x, 2.0, 0.0)), torch.ones(3))
    assert compiled.manifest.outputs == ["output"]


def test_verify_looks_inside_a_dataclass(emulated):
    scale = [2.0]
    compiled = export("model", lambda x: Scaled(affine(x, scale[0], 0.0)), torch.ones(3))
    scale[0] = 3.0
    with pytest.raises(VerificationError):
        compiled.verify()


def test_a_gradient_is_not_dropped_inside_a_dataclass(emulated):
    x = torch.ones(3)
    result = export("op", lambda x: Scaled(affine(x, 2.0, 0.0)), x)(x.requires_grad_())
    with pytest.raises(ks.Error, match="no backward pass"):
        (result.values + x).sum().backward()


def test_jit_returns_objects_sizes_and_one_list_twice(device):
    def wrapper(x, n):
        kept = [affine(x, 2.0, 0.0)]
        return kept, Plain(kept), x.shape, n + 1, len(x) > 3, {"a"}

    fast = ks.jit(wrapper)
    for rows, n in ((5, 2), (5, 2), (2, 2), (5, 7)):
        kept, plain, *rest = fast(torch.ones(rows, device=device), n)
        assert type(plain) is Plain and plain.value is kept
        assert outline(rest) == outline([torch.Size([rows]), n + 1, rows > 3, {"a"}])
    assert len(fast.ops) == 3


SETTINGS = {"mode": "fast"}


def with_attribute(x):
    y = affine(x, 2.0, 0.0)
    y.scale = 2.0
    return y


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (lambda x: (x, lambda: x), "result.1 is a local function"),
        (lambda x: {"rows": iter([x])}, "result.rows is a list_iterator"),
        (lambda x: torch.view_as_complex(x).conj(), "lazily conjugated"),
        (with_attribute, "the attribute .scale"),
    ],
)
@pytest.mark.runs_python
def test_jit_does_not_capture_what_it_cannot_rebuild(emulated, wrapper, cause):
    with pytest.raises(UnsupportedError, match=cause):
        ks.jit(wrapper, strict=True)(torch.ones(2))


def test_jit_returns_a_lasting_dict_and_a_device(device):
    fast, x = ks.jit(lambda x: (SETTINGS, x.device)), torch.ones(2, device=device)
    for settings, place in (fast(x), fast(x)):
        assert settings is SETTINGS and place == x.device


@pytest.mark.runs_python
def test_jit_returns_the_callers_own_objects(emulated):
    x, kept = torch.ones(2), Plain(1)
    given = [x]
    for wrapper, argument in (
        (lambda x, a: (x, Plain(a)), given),
        (lambda x, a: (x, Plain(a)), kept),
    ):
        fast = ks.jit(wrapper)
        assert all(fast(x, argument)[1].value is argument for _ in range(3))
    fast = ks.jit(lambda x: (x, SETTINGS, with_attribute(x)))
    assert all(fast(x)[1] is SETTINGS and fast(x)[2].scale == 2 for _ in range(2))


def test_an_export_holds_only_plain_data(emulated, kind):
    def wrapper(x):  # refused
        return {"layer": Plain(affine(x, 2.0, 0.0))}

    with refused_at(wrapper, "result.layer is a Plain"):
        export(kind, wrapper, torch.ones(2))


def test_replacing_tensors_keeps_other_objects():
    x = torch.ones(1)
    result = containers.with_tensors([Scaled(x), SETTINGS, x], lambda tensor: [tensor.item()])
    assert outline(result) == outline([Scaled([1.0]), SETTINGS, [1.0]])
    assert result[1] is SETTINGS and result[0].values is result[2]


def difference(pair, weights):
    first, second = weights.values()
    return affine(pair.first - pair.second, 1.0, 0.0) + first - 2 * second


def test_fields_and_keys_must_be_the_examples(emulated, kind):
    a, b = torch.tensor([[1.0, 2.0], [10.0, 30.0]])
    weights = {"a": a, "b": b}
    made = export(kind, difference, Pair(a.clone(), b.clone()), weights)
    for run in (made, ks.Op(bytes(made)) if kind == "op" else ks.load(made.out_dir)):
        for pair in (Pair(a, b), (a, b), collections.namedtuple("Alike", "first second")(a, b)):
            assert run(pair, weights).tolist() == [-28, -86]
        for pair in (Swapped(first=a, second=b), Other(a, b)):
            with pytest.raises(GuardError, match=r"pair must have the fields \['first', 'sec"):
                run(pair, weights)
        moved = collections.OrderedDict(weights)
        moved.move_to_end("a")
        for other in ({"b": b, "a": a}, moved):
            with pytest.raises(GuardError, match=r"weights must have the keys \['a', 'b'\] in"):
                run((a, b), other)


def test_under_jit_other_fields_and_keys_are_another_call(emulated):
    fast, (a, b) = ks.jit(difference), torch.tensor([[1.0, 2.0], [10.0, 30.0]])
    for _ in range(2):
        assert fast(Pair(a, b), {"a": a, "b": b}).tolist() == [-28, -86]
        assert fast(Swapped(a, b), {"a": a, "b": b}).tolist() == [-10, -30]
        assert fast(Pair(a, b), {"b": b, "a": a}).tolist() == [-1, -2]
