"""A call that is spelled differently from the example gives eager's result, or is refused."""

import collections
import enum
import functools
import json
import logging
import math
import types

import numpy as np
import pytest
import torch
from support import ROWS, Tally, dim, export, refused_at
from test_result_types import Fields, Pair, outline

import kernship as ks
from kernship.errors import FormatError, GuardError
from kernship.runtime import calling
from kernship.testing.conformance.kernels import add_one, affine
from kernship.tracing import leeway
from kernship.tracing.autocast import casting_to

pytestmark = pytest.mark.usefixtures("emulated")

X, Y = torch.arange(8.0).reshape(2, 2, 2)  # views, at the offsets 0 and 4
ONE = (1,)
Alike = collections.namedtuple("Alike", "first second")


class Twice(Pair):
    def factor(self):
        return 2


class Thrice(Pair):
    def factor(self):
        return 3


class Level(enum.IntEnum):
    HIGH = 2


class Name(str):
    __slots__ = ()


class Marked(torch.nn.Parameter):
    pass


def marked(tensor, **attributes):
    tensor = tensor.clone()
    vars(tensor).update(attributes)
    return tensor


def matched(p):
    match p:
        case Alike():
            return p[0]
    return p[1]


def looked_up(d):
    try:
        return d["x"] + d["offset"]
    except KeyError:
        return d["x"] + 1


def reopened(made):
    return ks.Op(bytes(made)) if isinstance(made, ks.Op) else ks.load(made.out_dir)


# A function, its example, calls that must give eager's result, and calls that must be refused.
CASES = {
    "only taken apart": (
        lambda p, d: torch.cat(p) + d["k"][0].sum(),
        ([X, Y], {"k": (X,)}),
        [((X, Y), collections.UserDict(k=[X])), (Pair(X, Y), collections.OrderedDict(k=(X,)))],
        [],
    ),
    "tuples that are compared": (
        lambda x, p, q: x + (p == q),
        (X, ONE, ONE),
        [],
        [(X, ONE, [1]), (X, [1], ONE)],
    ),
    "tuples in one list that are compared": (
        lambda x, p: x + (p[0] == p[2]),
        (X, [(1,), (2,), (1,)]),
        [],
        [(X, [(1,), (2,), [1]]), (X, [[1], (2,), (1,)])],
    ),
    "NumPy's numbers where the class is tested": (
        lambda x, n, f, m: x * f + isinstance(n, int) + 2 * isinstance(f, float) + m,
        (X, 3, 2.0, 4),
        [(X, 3, np.float64(2), np.int64(4))],
        [(X, np.int64(3), 2.0, 4), (X, 3, np.float32(2), 4)],
    ),
    "NumPy's numbers where the exact class is tested": (
        lambda x, f, n: x * f + (type(f) is float) + 2 * isinstance(n, int | np.integer),
        (X, 2.0, 3),
        [(X, 2.0, np.int32(3))],
        [(X, np.float64(2), 3)],
    ),
    "NumPy's bools": (
        lambda x, a, b: x + (a is True) + 2 * (b is True),
        (X, True, False),
        [(X, True, np.False_)],
        [(X, np.True_, False)],
    ),
    "an index": (
        lambda x, p, q: x[p] * q[0],
        (X, [0, 1], [Y]),
        [(X, [0, 1], (Y,))],
        [(X, (0, 1), [Y])],
    ),
    "a test for list": (
        lambda p: p[0] if isinstance(p, list) else p[1],
        ((X, Y),),
        [(Pair(X, Y),)],
        [([X, Y],)],
    ),
    "two tests": (
        lambda p, q: p[isinstance(p, list) and isinstance(q, list)],
        ((X, Y), (Y,)),
        [],
        [([X, Y], [Y])],
    ),
    "a test for NaN": (lambda x, a: x if a != a else x * a, (X, 2.0), [], [(X, math.nan)]),
    "NaN": (lambda x, a: x * a if a == a else x, (X, math.nan), [], [(X, 2.0)]),
    "compared": (lambda x, p: x + (p == (1, 2)), (X, (1, 2)), [], [(X, [1, 2])]),
    "returned": (lambda p: p, ([X, Y],), [], [((X, Y),), (Pair(X, Y),)]),
    "the example's class": (
        lambda p: p[0] if isinstance(p, Pair) else p[1],
        (Pair(X, Y),),
        [],
        [((X, Y),), (Alike(X, Y),)],
    ),
    "another class": (
        lambda p: p[0] if isinstance(p, Alike) else p[1],
        ((X, Y),),
        [([X, Y],)],
        [(Alike(X, Y),)],
    ),
    "a match": (matched, (Pair(X, Y),), [((X, Y),)], [(Alike(X, Y),)]),
    "fields": (lambda p: p[hasattr(p, "_fields")], ((X, Y),), [([X, Y],)], [(Pair(X, Y),)]),
    "a method": (lambda p: p.first * p.factor(), (Twice(X, Y),), [], [(Thrice(X, Y),)]),
    "a subclass of dict": (
        lambda d: d.x * (2 if isinstance(d, Fields) else 3),
        (Fields(x=X),),
        [],
        [(collections.OrderedDict(x=X),)],
    ),
    "an OrderedDict": (lambda d: d, (collections.OrderedDict(x=X),), [], [({"x": X},)]),
    "a UserDict": (
        lambda d: d["x"] + isinstance(d, dict),
        (collections.UserDict(x=X),),
        [],
        [({"x": X},)],
    ),
    "a default": (looked_up, ({"x": X},), [], [(collections.defaultdict(int, x=X),)]),
    "a Size": (lambda x, s: x + isinstance(s, torch.Size), (X, X.shape), [], [(X, (2, 2))]),
    "ints for floats": (lambda x, a, b: affine(x, a, b) * a, (X, 0.5, 2.0), [(X, 2, 1)], []),
    "an int tensor": (
        lambda n, x, a, b: (n * a, x * b),
        (X.long(), X, 2.0, 2.0),
        [(X.long(), X, np.float32(2), 3)],
        [(X.long(), X, 2, 2.0), (X.long(), X, np.int64(2), 2.0)],
    ),
    "a large int": (lambda n, a: n == a, (X.long(), 2.0), [], [(X.long() + 2**24, 2**24 + 1)]),
    "a kernel on ints": (lambda n, a: affine(n, a, 0), (X.int(), 2.0), [], [(X.int(), 2)]),
    "a test for float": (lambda x, a: x + isinstance(a, float), (X, 2.0), [], [(X, 2)]),
    "fixed numbers": (
        lambda x, n, a: (x + n) / (a if a <= 0 else 1),
        (X, 1, 0.0),
        [],
        [(X, True, 0.0), (X, 1.0, 0.0), (X, 1, -0.0), (X, 1, 0)],
    ),
    "a subclass of str": (
        lambda x, s, a: x * a + isinstance(s, Name),
        (X, "a", 2.0),
        [(X, "a", 3)],
        [(X, Name("a"), 2.0)],
    ),
    "never compared": (lambda a, b: a - b if a is not X.dtype else a, (X, Y), [(X, X)], []),
    "is": (lambda a, b, c: a + c if a is b else a - b, (X, Y, Y + 1), [(X, Y, X)], [(X, X, Y)]),
    "is, of items": (lambda p: p[0] + (p[0] is p[-1]), ([X, Y],), [], [([X, X],)]),
    "is, in a loop": (lambda a, p: a + any(a is b for b in p), (X, [Y]), [], [(X, [X])]),
    "is, of lists": (lambda p, q: p[0] + (p is q), ([X], [Y]), [([X], [X])], [([X],) * 2]),
    "id": (lambda a, b: a + (id(a) == id(b)), (X, Y), [], [(X, X)]),
    "a set": (lambda a, b: a + len({a, b}), (X, Y), [], [(X, X)]),
    "id, unused": (lambda a, b: a - b if id(a) else a, (X, Y), [(X, X)], []),
    "a Parameter": (
        lambda w: w + isinstance(w, torch.nn.Parameter),
        (torch.nn.Parameter(X),),
        [],
        [(X,)],
    ),
    "a subclass of Tensor": (
        lambda x: x + isinstance(x, Marked),
        (X,),
        [(torch.nn.Parameter(X),)],
        [(Marked(X),)],
    ),
    "requires_grad": (
        lambda a, b: (b.requires_grad, a + a[0].requires_grad)[1] + b,
        (X, Y),
        [(X, torch.nn.Parameter(Y))],
        [(torch.nn.Parameter(X), Y)],
    ),
    "an offset": (lambda a, b: b + a.storage_offset(), (X, Y), [(X, X)], [(Y, Y)]),
    "as_strided": (
        lambda x: (
            x.as_strided((2,), (1,), x.storage_offset() + 1)
            + torch.as_strided(x, (2,), (2,), storage_offset=x[:, 1].storage_offset())
        ),
        (X,),
        [(Y,)],
        [],
    ),
    "a base": (lambda x: x + (x._base is None), (X.clone(),), [], [(X,), (X.clone()[:],)]),
    "a storage": (lambda x: x + x.untyped_storage().size(), (X.clone(),), [], [(X.detach(),)]),
    "an attribute": (lambda x: x * getattr(x, "scale", 2), (X,), [], [(marked(X, scale=3),)]),
}
IN_MODELS_TOO = ["only taken apart", "an index", "an int tensor", "is", "id", "a Parameter"]


@pytest.mark.parametrize(
    ("kind", "case"), [*(("op", c) for c in CASES), *(("model", c) for c in IN_MODELS_TOO)]
)
def test_a_call_is_right_or_refused(kind, case):
    function, example, allowed, refused = CASES[case]
    made = reopened(export(kind, function, *example))
    with torch.no_grad():
        for call in (example, *allowed, example):
            with ks.target("sm_90"):
                expected = function(*call)
            assert outline(made(*call)) == outline(expected)
        for call in refused:
            with pytest.raises(ks.Error, match=r"since \w+.py:\d+ dep|was fixed to"):
                made(*call)


def test_an_enum_is_no_dynamic_int_where_the_code_can_tell():
    op = ks.capture(lambda x, n: x * n + (n is Level.HIGH), (X, 3), (None, dim("n")))
    assert op(X, 2).tolist() == (X * 2).tolist()
    with pytest.raises(GuardError, match="n must have the example's class int and not Level"):
        op(X, Level.HIGH)


def test_a_class_that_cannot_be_rebuilt_is_refused_only_if_it_matters():
    def tested(d):
        return d["x"] + isinstance(d, dict)

    proxy = types.MappingProxyType({"x": X})
    assert ks.capture(lambda d: d["x"] + 1, (proxy,))(proxy).tolist() == (X + 1).tolist()
    with pytest.raises(ks.Error, match="more of the mappingproxy d than its items"):
        ks.capture(tested, (proxy,))


def test_a_containers_own_attributes_are_not_dropped():
    given = collections.OrderedDict(x=X)
    given.scale = 3
    assert ks.capture(lambda d: d["x"] + 1, (given,))(given).tolist() == (X + 1).tolist()
    with pytest.raises(ks.Error, match="more of the OrderedDict d than its items"):
        ks.capture(lambda d: d["x"] * getattr(d, "scale", 2), (given,))
    with pytest.raises(ks.Error, match="more of the defaultdict d than its items"):
        ks.capture(looked_up, (collections.defaultdict(int, x=X),))


def compared(a, b):
    return a + 1 if a is b else a - b  # refused


def test_one_tensor_twice_in_the_example():
    op = ks.capture(compared, (X, X))
    assert op(Y, Y).tolist() == (Y + 1).tolist()
    with pytest.raises(GuardError, match="b must be the same object as a"):
        op(Y, Y.view(2, 2))
    with refused_at(compared, "takes them as separate inputs"):
        ks.compile(compared, (X, X))


def test_pytorchs_own_attention_takes_one_tensor_thrice():
    attention = torch.nn.MultiheadAttention(2, 1).eval()
    made = ks.compile(attention, (X, Y, Y.clone()))
    with torch.no_grad():
        torch.testing.assert_close(made(X, X, X), attention(X, X, X))


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(X.clone())

    def forward(self, x):
        return x + (x is self.weight)  # refused


def test_an_argument_cannot_be_compared_with_a_held_tensor():
    holder = Holder()
    with refused_at(Holder.forward, "whether the argument x is a tensor that the code holds"):
        ks.compile(holder, (Y,))
    with pytest.raises(ks.Error, match="is a tensor that the code holds"):
        ks.capture(lambda x: x + any(x is p for p in holder.parameters()), (Y,))


@pytest.mark.parametrize("default", [(1, 2), [1, 2], {"a": 1}])
@pytest.mark.parametrize("is_default", [True, False])
def test_an_argument_cannot_be_compared_with_a_held_container(default, is_default):
    def directly(x, given):
        return x + (given is default)  # refused

    def indirectly(x, given):
        return x + (next(iter([given])) is next(iter([default])))  # refused

    given = default if is_default else type(default)(json.loads(json.dumps(default)))
    for function in (directly, indirectly):
        with refused_at(function, f"argument given is a {type(given).__name__} that the code"):
            ks.capture(function, (X, given))


def test_an_argument_may_be_compared_with_a_container_that_no_call_can_pass():
    everything = ()
    op = ks.capture(lambda x, cut: x + 1 if cut is everything else x[cut[0] :] + 1, (X, (1,)))
    assert torch.equal(op(X, (1,)), X[1:] + 1)


CHANGES = {
    "unsqueeze_": lambda x: x.unsqueeze_(0),
    "t_": lambda x: x.t_(),
    "as_strided_": lambda x: x.as_strided_((2,), (2,)),
    "resize_": lambda x: x.resize_(4),
    "set_": lambda x: x.set_(x + 1),
    "data": lambda x: setattr(x, "data", x + 1),
    "requires_grad_": lambda x: x.requires_grad_(),
    "requires_grad": lambda x: setattr(x, "requires_grad", True),
    "grad": lambda x: setattr(x, "grad", x + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_a_call_would_not_repeat_is_refused(change):
    held, line = X.clone(), CHANGES[change].__code__.co_firstlineno
    with pytest.raises(ks.Error, match=f"test_call_spellings.py:{line}: "):
        ks.capture(lambda x: (CHANGES[change](x), x + 1)[1], (X.clone(),))
    with pytest.raises(ks.Error, match=f"test_call_spellings.py:{line}: "):
        ks.compile(lambda x: (CHANGES[change](held), x + 1)[1], (X,))
    assert (held.tolist(), held.requires_grad) == (X.tolist(), False)


def test_changes_that_leave_an_argument_as_it_was_are_exported():
    def function(x):
        y = x.requires_grad_(False).unsqueeze_(0) + 1
        return y.squeeze_(0) + x.squeeze_(0).detach().t_()

    assert ks.capture(function, (X.clone(),))(Y).tolist() == function(Y).tolist()


def test_attributes_of_an_argument_are_neither_set_nor_read():
    with pytest.raises(ks.Error, match=r"gives x the attribute \.seen"):
        ks.capture(lambda x: setattr(x, "seen", True) or x + 1, (X,))
    with pytest.raises(ks.Error, match=r"cannot read \.scale of x"):
        ks.capture(lambda x: x * getattr(x, "scale", 2), (marked(X, scale=3),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1, str(x)),
        lambda x: (x + 1, f"x is {x.sum():.2f}"),
        lambda x: x + len(repr([x])),
        lambda x: x + ("nan" in f"x is {x}"),
        lambda x: x + (str(x[0]) == "tensor([0., 1.])"),
        lambda x: x + (f"a{x}" == f"a{x + 1}"),
    ],
)
def test_the_text_of_a_tensor_cannot_reach_a_result(function):
    with pytest.raises(ks.Error, match=r"spellings.py:\d+: .*(text of a tensor|tensor's text)"):
        ks.capture(function, (X,))


def test_a_tensor_may_be_printed_and_logged(kind):
    def function(x):
        message = f"{x} has the sum {x.sum():.2f}"
        print(message, x, str(x)[:9])
        logging.getLogger(__name__).warning("got %s", x)
        return add_one(x)

    assert export(kind, function, X)(Y).tolist() == (Y + 1).tolist()


def test_a_weight_reports_its_own_requires_grad():
    weight, frozen = torch.nn.Parameter(X.clone()), torch.nn.Parameter(X.clone(), False)

    def function(x):
        tensors = (weight, weight.t(), weight.detach(), weight + 1, frozen)
        return x + 1, [tensor.requires_grad for tensor in tensors]

    with torch.no_grad():
        assert ks.compile(function, (X,))(X)[1] == function(X)[1]
        jitted = ks.jit(lambda x: (x + 1, weight.t().requires_grad))
        for flag in (True, False):
            weight.requires_grad_(flag)
            assert jitted(X)[1] is flag


def test_verify_meets_the_demands_on_tensors():
    def function(w):
        return w + w.requires_grad + 2 * isinstance(w, torch.nn.Parameter)

    assert ks.compile(function, (torch.nn.Parameter(X),)).verify().checked


def test_spellings_cost_one_run_each_where_they_do_not_matter():
    def runs(*example):
        tally = Tally()
        ks.capture(lambda x, *_: tally.add() or add_one(x), example)
        return len(tally)

    assert runs(X, [(Y, Y)] * 9, {"k": [Y]}, 1.0, 2.0, 3.0) == runs(X) + 2


@pytest.mark.parametrize(
    "damage",
    [
        {"topic": "other"},
        {"path": ["y"]},
        {"path": [[]]},
        {"values": []},
        {"topic": "float"},
        {"topic": "same", "values": [["y"]]},
    ],
)
def test_damaged_demands_are_reported(damage):
    data = ks.capture(lambda x: add_one(x) if hasattr(x, "a") else x, (X,))._data
    stored = json.loads(data.metadata)
    stored["demands"][0] |= damage
    data.metadata = json.dumps(stored)
    with pytest.raises(FormatError, match="demands on the arguments cannot be read"):
        calling.Convention.of(data)


@pytest.mark.parametrize("shape", [(4,), (4, 2)])
def test_a_write_that_overlaps_its_operand_fails_as_in_eager(kind, shape):
    def function(x):
        x[1:] += x[:-1]  # refused
        return x

    with pytest.raises(RuntimeError, match="single memory location"):
        function(torch.ones(shape))
    with refused_at(function, "partly overlaps"):
        export(kind, function, torch.ones(shape), dynamic_shapes=ROWS)


def test_what_a_fake_tensor_lacks_is_not_made_up():
    def share(a, b):
        return a + (a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())  # refused

    def step(x):
        return x if x.grad is None else x - x.grad  # refused

    with refused_at(share, "the address of a storage"):
        ks.capture(share, (X, Y.clone()))
    with refused_at(step, r"cannot read \.grad"):
        ks.capture(step, (X,))


def test_a_subclass_that_takes_part_in_functions_is_refused(kind):
    class Negating(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            func = torch.Tensor.sub if func is torch.Tensor.add else func
            return super().__torch_function__(func, types, args, kwargs)

    class Tagged(torch.Tensor):
        pass

    made = export(kind, lambda x: x + 1, X)
    assert made(X.as_subclass(Tagged)).tolist() == (X + 1).tolist()
    with pytest.raises(ks.Error, match="x is a Negating, whose __torch_function__"):
        made(X.as_subclass(Negating))


def outside_autocast(x):
    with torch.autocast("cuda", enabled=False):
        return x.exp()


@pytest.mark.parametrize(
    ("kind", "function", "x", "refused"),
    [
        ("model", lambda x: x @ x, X, [torch.float16, torch.bfloat16]),
        ("model", lambda x: x @ x, X.half(), [torch.bfloat16]),
        ("op", lambda x: x.exp(), X, []),
        ("op", lambda x: x.exp(), X.half(), [torch.float16, torch.bfloat16]),
        ("op", outside_autocast, X.half(), []),
        ("op", lambda x: x + torch.is_autocast_enabled(), X, [torch.float16, torch.bfloat16]),
    ],
)
def test_a_call_under_autocast_is_refused_if_eager_would_cast(kind, function, x, refused):
    made = export(kind, function, x)
    expected = outline(made(x))
    for dtype in (torch.float16, torch.bfloat16):
        with casting_to(dtype):
            if dtype in refused:
                with pytest.raises(GuardError, match=r"the call must be made outside torch\.auto"):
                    made(x)
            else:
                assert outline(made(x)) == expected


def test_a_models_own_state_is_no_input():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", X.clone())

        def forward(self, x):
            return self.count.add_(1), x @ x

    made = ks.compile(Counter(), (X,))
    with pytest.raises(GuardError, match="overlap in memory, and one is written"):
        made(made(X)[0])


def test_the_place_of_a_view_in_its_storage_is_not_exported():
    def function(x, y=Y):
        return x + y.storage_offset()  # refused

    with refused_at(function, "where a view lies in its storage"):
        ks.capture(function, (X, Y))
    with refused_at(function, "where a view lies in its storage"):
        ks.compile(function, (X,))


class Difference(torch.nn.Module):
    def forward(self, a, b, c):
        return a - 2 * b + c


def hooked(hook):
    module = Difference()
    module.register_forward_pre_hook(lambda _, args: hook(args))
    return module


def decorated(call):
    forward = Difference().forward
    return functools.wraps(forward)(lambda *args, **named: call(forward, args, named))


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (hooked(lambda args: tuple(2 * x for x in args)), 0),
        (hooked(lambda args: (*(2 * x for x in args[:1]), *args[1:])), 2),
        (decorated(lambda f, args, named: f(*args, *named.values())), 1),
        (decorated(lambda f, args, named: f(*args, **named)), 3),
    ],
)
def test_keywords_are_refused_where_a_hook_or_decorator_can_tell(kind, function, most):
    example = {"c": X * Y, "b": Y, "a": X}
    made = reopened(export(kind, function, X, Y, X * Y))
    for count in range(4):
        args, named = [*example.values()][count:][::-1], dict([*example.items()][:count])
        if count <= most:
            assert made(*args, **named).tolist() == function(*args, **named).tolist()
        else:
            with pytest.raises(GuardError, match=r"by position, since test_call_spellings.py:\d+"):
                made(*args, **named)


def test_keywords_cost_a_plain_model_no_probe(monkeypatch):
    probes = []
    monkeypatch.setattr(leeway, "Tracer", lambda *args: probes.append(args))
    for function in (Difference(), torch.no_grad()(Difference().forward)):
        ks.capture(function, (X, Y, X * Y))
    assert not probes
