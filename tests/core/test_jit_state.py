"""After any change to Python state, `ks.jit` gives what the plain function gives."""

import abc
import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import decimal
import enum
import functools
import gc
import logging
import operator
import os
import pickle
import sys
import threading
import types
import typing
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import python_calls

import kernship as ks
from kernship.testing.conformance.kernels import affine

FACTOR = 2.0
TABLE = {"s": 2.0, "other": 0}
VARIABLE = contextvars.ContextVar("variable", default=2.0)


def scaled(x, factor):
    return affine(x, float(factor), 0.0)


def helper():
    return FACTOR


class Plain:
    shared = 2.0

    def __init__(self):
        self.s = 2.0

    @property
    def through(self):
        return self.s

    def method(self):
        return self.s

    @classmethod
    def of_class(cls):
        return cls.shared


class Slotted:
    __slots__ = ("s",)


@dataclasses.dataclass
class Config:
    s: float = 2.0


class Forwarding:
    def __init__(self):
        self.__dict__["values"] = {"s": 2.0}

    def __getattr__(self, name):
        return self.values[name]


class Mode(enum.Enum):
    A = 2.0
    B = 3.0


def cases(patch):
    """Each gives a function that reads 2 from somewhere, and then makes that 3."""
    here = sys.modules[__name__]

    def global_value():
        return lambda: FACTOR, lambda: patch.setattr(here, "FACTOR", 3.0)

    def global_of_a_helper():
        return lambda: helper(), lambda: patch.setattr(here, "FACTOR", 3.0)

    def replaced_function():
        return lambda: helper(), lambda: patch.setattr(here, "helper", lambda: 3.0)

    def replaced_code():
        return lambda: helper(), lambda: patch.setattr(helper, "__code__", (lambda: 3.0).__code__)

    def shadowed_builtin():
        return lambda: abs(2), lambda: patch.setattr(here, "abs", lambda _: 3, raising=False)

    def globals_by_name():
        name = "".join(["FAC", "TOR"])
        return lambda: globals()[name], lambda: patch.setattr(here, "FACTOR", 3.0)

    def evaluated():
        return lambda: eval("FACTOR"), lambda: patch.setattr(here, "FACTOR", 3.0)

    def item():
        return lambda: TABLE["s"], lambda: patch.setitem(TABLE, "s", 3.0)

    def new_item():
        return lambda: TABLE.get("new", 2.0), lambda: patch.setitem(TABLE, "new", 3.0)

    def length():
        return lambda: len(TABLE), lambda: patch.setitem(TABLE, 7, None)

    def order():
        table = collections.OrderedDict(a=2.0, b=3.0)
        return lambda: next(iter(table.values())), lambda: table.move_to_end("a")

    def cell():
        value = 2.0

        def change():
            nonlocal value
            value = 3.0

        return lambda: value, change

    def default():
        def read(value=2.0):
            return value

        return read, lambda: setattr(read, "__defaults__", (3.0,))

    def keyword_default():
        def read(*, value=2.0):
            return value

        return read, lambda: read.__kwdefaults__.update(value=3.0)

    def function_attribute():
        def read():
            return getattr(read, "s", 2.0)

        return read, lambda: setattr(read, "s", 3.0)

    def list_item():
        items = [1.0, [2.0]]
        return lambda: items[1][0], lambda: items[1].__setitem__(0, 3.0)

    def list_length():
        items = [0, 0]
        return lambda: len(items), lambda: items.append(0)

    def set_member():
        members = {"a"}
        return lambda: 2 + ("b" in members), lambda: members.add("b")

    def deque():
        items = collections.deque([2.0], maxlen=1)
        return lambda: items[0], lambda: items.append(3.0)

    def array():
        items = np.array([2.0])
        return lambda: items[0], lambda: items.fill(3.0)

    def attribute():
        owner = Plain()
        return lambda: owner.s, lambda: setattr(owner, "s", 3.0)

    def attribute_in_a_loop():
        owner = Plain()

        def change():  # the interpreter specialises a store that it has run often
            for value in [2.0] * 100 + [3.0]:
                owner.s = value

        return lambda: owner.s, change

    def a_property():
        owner = Plain()
        return lambda: owner.through, lambda: setattr(owner, "s", 3.0)

    def bound_method():
        owner = Plain()
        return owner.method, lambda: setattr(owner, "s", 3.0)

    def class_attribute():
        owner = Plain()
        return lambda: owner.of_class(), lambda: patch.setattr(Plain, "shared", 3.0)

    def shadowed_class_attribute():
        owner = Plain()
        return lambda: owner.shared, lambda: setattr(owner, "shared", 3.0)

    def new_class():
        owner, other = Plain(), type("Other", (Plain,), {"shared": 3.0})
        return lambda: owner.shared, lambda: setattr(owner, "__class__", other)

    def new_base():
        cls, other = (type("Derived", (Plain,), names) for names in ({}, {"shared": 3.0}))
        return lambda: cls.shared, lambda: setattr(cls, "__bases__", (other,))

    def new_dict():
        owner = Plain()
        kept = vars(owner)
        return lambda: owner.s, lambda: setattr(owner, "__dict__", {**kept, "s": 3.0})

    def slot():
        owner = Slotted()
        return lambda: getattr(owner, "s", 2.0), lambda: setattr(owner, "s", 3.0)

    def computed_name():
        owner = types.SimpleNamespace(layer_1=2.0)
        return lambda: getattr(owner, f"layer_{1}"), lambda: vars(owner).update(layer_1=3.0)

    def all_attributes():
        owner = argparse.Namespace(anything=2.0)
        return lambda: sum(vars(owner).values()), lambda: setattr(owner, "more", 1.0)

    def own_dict():
        owner = Plain()
        return lambda: sum(owner.__dict__.values()), lambda: setattr(owner, "more", 1.0)

    def as_tuple():
        owner = dataclasses.make_dataclass("Owner", ["unnamed"])(2.0)
        return lambda: dataclasses.astuple(owner)[0], lambda: setattr(owner, "unnamed", 3.0)

    def formatted():
        owner = types.SimpleNamespace(unnamed=2.0)
        return lambda: "{0.unnamed}".format(owner), lambda: vars(owner).update(unnamed=3.0)  # noqa: UP030,UP032

    def by_a_path():
        owner, path = Plain(), ".".join(["inner", "deep"])
        owner.inner = Plain()
        owner.inner.deep = 2.0
        return (
            lambda: functools.reduce(getattr, path.split("."), owner),
            lambda: setattr(owner.inner, "".join(["de", "ep"]), 3.0),
        )

    def by_a_getter():
        owner, get = Plain(), operator.attrgetter("inner.s")
        owner.inner = Plain()
        return lambda: get(owner), lambda: setattr(owner.inner, "s", 3.0)

    def equal_namespaces():
        a, b = types.SimpleNamespace(v=1), types.SimpleNamespace(v=1)
        return lambda: 3 - (a == b), lambda: setattr(a, "v", 2)

    def process_group():
        distributed = torch.distributed
        return (
            lambda: 2 + distributed.is_initialized(),
            lambda: patch.setattr(distributed.distributed_c10d._world, "_default_pg", object()),
        )

    def tensor_method():
        return (
            lambda: 2 + hasattr(torch.Tensor, "some_method"),
            lambda: patch.setattr(torch.Tensor, "some_method", None, raising=False),
        )

    def constructor():
        def setting(value):
            return lambda self: setattr(self, "s", value)

        cls = type("Made", (), {"__init__": setting(2.0)})
        return lambda: cls().s, lambda: setattr(cls, "__init__", setting(3.0))

    def flag_of_a_parameter():
        weight = torch.nn.Parameter(torch.ones(1))
        return lambda: 3 - weight.requires_grad, lambda: weight.requires_grad_(False)

    def abstract_class():
        abstract, owner = abc.ABCMeta("Abstract", (), {"__module__": __name__}), Plain()
        return lambda: 2 + isinstance(owner, abstract), lambda: abstract.register(Plain)

    def builtin():
        return lambda: round(2.2), lambda: patch.setattr("builtins.round", lambda *_: 3)

    def forwarded():
        owner = Forwarding()
        return lambda: owner.s, lambda: owner.values.update(s=3.0)

    def user_dict():
        owner = collections.ChainMap({}, collections.UserDict(s=2.0))
        return lambda: owner["s"], lambda: owner.maps[1].update(s=3.0)

    def an_enum():
        owner = types.SimpleNamespace(mode=Mode.A)
        return lambda: owner.mode.value, lambda: setattr(owner, "mode", Mode.B)

    def identity():
        owner = types.SimpleNamespace(a=[], b=[])
        return lambda: 2 + (owner.a is owner.b), lambda: setattr(owner, "a", owner.b)

    def zero_sign():
        owner = types.SimpleNamespace(s=0.0)
        return lambda: 2 + (str(owner.s) != "0.0"), lambda: setattr(owner, "s", -0.0)

    def one_as_true():
        owner = types.SimpleNamespace(s=1)
        return lambda: 2 + (owner.s is True), lambda: setattr(owner, "s", True)

    def partial():
        read = functools.partial(lambda value: value, value=2.0)
        return read, lambda: read.keywords.update(value=3.0)

    def weak():
        owner = Plain()
        reference = weakref.ref(owner)
        return lambda: reference().s, lambda: setattr(owner, "s", 3.0)

    def cached_object():
        get = functools.lru_cache(lambda: Config())
        return lambda: get().s, lambda: setattr(get(), "s", 3.0)

    def cleared_cache():
        owner = Plain()
        get = functools.cache(lambda: owner.s)
        get()
        return get, lambda: (setattr(owner, "s", 3.0), get.cache_clear())

    def context_variable():
        variable = contextvars.ContextVar("variable", default=2.0)
        return lambda: variable.get(), lambda: variable.set(3.0)

    def thread_local():
        local = threading.local()
        return lambda: getattr(local, "s", 2.0), lambda: setattr(local, "s", 3.0)

    def imported():
        patch.setitem(sys.modules, "some_settings", module := types.ModuleType("some_settings"))
        module.S = 2.0

        def read():
            from some_settings import S

            return S

        return read, lambda: setattr(module, "S", 3.0)

    def environment():
        return lambda: os.getenv("SOME_FACTOR", "2"), lambda: patch.setenv("SOME_FACTOR", "3")

    def forwarding_module():
        module, table = types.ModuleType("forwarding"), collections.defaultdict(str, s=2.0)
        module.__getattr__ = table.__getitem__
        return lambda: module.s, lambda: table.update(s=3.0)

    def threads_name():
        thread = threading.current_thread()
        return (
            lambda: 2 + (threading.current_thread().name == "other"),
            lambda: patch.setattr(thread, "name", "other"),
        )

    def state_of_pytorchs():
        return (
            lambda: 2 + torch.__future__.get_swap_module_params_on_conversion(),
            lambda: patch.setattr(torch.__future__, "_swap_module_params_on_conversion", True),
        )

    def loggers_level():
        logger = logging.getLogger("some.model")
        patch.setattr(logger, "level", 2)
        return (
            lambda: logging.getLogger("some.model").level,
            lambda: patch.setattr(logger, "level", 3),
        )

    def functions_name():
        return (
            lambda: len(helper.__name__) - 4,
            lambda: patch.setattr(helper, "__name__", "helpers"),
        )

    def class_name():
        cls = type("Ab", (), {})
        return lambda: len(cls.__name__), lambda: setattr(cls, "__name__", "Abc")

    def native_field():
        options = torch._C._distributed_c10d.BroadcastOptions()
        options.rootRank = 2
        return lambda: options.rootRank, lambda: setattr(options, "rootRank", 3)

    def class_pattern():
        cls = dataclasses.make_dataclass("Owner", ["unnamed"])
        owner = cls(2.0)

        def read():
            match owner:
                case cls(value):
                    return value

        return read, lambda: vars(owner).update(unnamed=3.0)

    def protocol():
        @typing.runtime_checkable
        class HasRank(typing.Protocol):
            unnamed: int

        owner = Plain()
        return lambda: 2 + isinstance(owner, HasRank), lambda: vars(owner).update(unnamed=1)

    def annotations():
        def annotated(value: 2): ...

        notes = annotated.__annotations__
        return lambda: annotated.__annotations__["value"], lambda: notes.update(value=3)

    def type_hints():
        notes = {"a": int}
        cls = type("Annotated", (), {"__annotations__": notes})
        return lambda: 1 + len(typing.get_type_hints(cls)), lambda: notes.update(b=int)

    def index_of_an_object():
        class Count(Plain):
            def __index__(self):
                return int(self.s)

        count = Count()
        return lambda: len(torch.empty(9)[:count]), lambda: setattr(count, "s", 3)

    def scheduler():
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 2.0)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.5)
        return lambda: schedule.get_last_lr()[0], lambda: (optimizer.step(), schedule.step())

    def shape_of_a_tensor():
        weight = torch.ones(2)
        return lambda: weight.shape[0], lambda: weight.resize_(3)

    def seed():
        torch.manual_seed(2)
        return lambda: torch.initial_seed(), lambda: torch.manual_seed(3)

    def tf32():
        matmul = torch.backends.cuda.matmul
        return lambda: 2 + matmul.allow_tf32, lambda: setattr(matmul, "allow_tf32", True)

    def cudnn():
        backend = torch.backends.cudnn
        return lambda: 2 + backend.benchmark, lambda: setattr(backend, "benchmark", True)

    return {name: case for name, case in locals().items() if isinstance(case, types.FunctionType)}


@pytest.mark.parametrize("name", cases(None))
def test_a_change_is_seen(emulated, monkeypatch, backend_settings, name):
    read, change = cases(monkeypatch)[name]()
    fast, x = ks.jit(lambda x: scaled(x, read()), strict=True), torch.ones(2)
    assert fast(x)[0] == 2
    assert python_calls(fast, x) == []
    change()
    assert fast(x)[0] == 3
    assert python_calls(fast, x) == []


def replaced_environment(value):
    added = {**os.environ, "SOME_FACTOR": value}
    return mock.patch("os.environ", added) if value else contextlib.nullcontext()


def parents_level(level):
    return mock.patch.object(logging.getLogger("some"), "level", level)


def precision(digits):
    return decimal.localcontext(prec=digits)


@contextlib.contextmanager
def recursion_limit(limit):
    earlier = sys.getrecursionlimit()
    sys.setrecursionlimit(limit)
    yield
    sys.setrecursionlimit(earlier)


@pytest.mark.parametrize(
    ("read", "setting", "values"),
    [
        (lambda: float(decimal.Decimal(1) / 3), precision, (2, 5)),
        (lambda: os.getenv("SOME_FACTOR"), replaced_environment, (None, "3")),
        (logging.getLogger("some.layer").getEffectiveLevel, parents_level, (10, 20)),
        (sys.getrecursionlimit, recursion_limit, (3000, 4000)),
        (lambda: np.geterr()["over"], lambda how: np.errstate(over=how), ("ignore", "raise")),
        (lambda: str(np.ones(1) / 3), lambda n: np.printoptions(precision=n), (2, 5)),
    ],
)
def test_a_setting_that_a_library_keeps(emulated, read, setting, values):
    fast, results = ks.jit(lambda x: read(), strict=True), set()
    for value in values * 2:
        with setting(value):
            results.add(result := fast(torch.ones(1)))
            assert result == read()
    assert len(results) == 2


@pytest.mark.runs_python
def test_numpy_raises_once_it_is_told_to(emulated):
    fast = ks.jit(lambda x: float(np.float64(1) / 0))
    with np.errstate(divide="ignore"):
        assert fast(torch.ones(1)) == float("inf") and len(fast.ops) == 1
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        fast(torch.ones(1))


def test_the_name_in_an_error_that_is_not_raised_costs_nothing(emulated):
    def checks(x):
        if x.dim() != 1:
            raise ValueError(f"{helper.__name__} of {Plain.__name__} needs a vector")
        return helper(), Plain.shared

    functions = [ks.jit(f, strict=True) for f in (checks, lambda x: (helper(), Plain.shared))]
    assert [f(torch.ones(1)) for f in functions] == [(2, 2)] * 2
    assert len({f._variants.captured[0].guard.native.num_polled for f in functions}) == 1


class Layer(torch.nn.Module):
    def __init__(self, temperature=2.0):
        super().__init__()
        self.temperature = temperature

    def forward(self, x):
        return scaled(x, 0.5 if self.training else self.temperature)


def test_a_module(device):
    model = torch.nn.Sequential(Layer(), Layer(3.0))
    fast, x = ks.jit(model, strict=True), torch.ones(2, device=device)
    hooks = []
    changes = [
        model.eval,
        model.train,
        model[1].eval,
        lambda: setattr(model[1], "temperature", 5.0),
        lambda: model.append(Layer()),
        lambda: hooks.append(model[0].register_forward_hook(lambda m, a, y: scaled(y, 7))),
        lambda: hooks.pop().remove(),
        lambda: hooks.append(
            torch.nn.modules.module.register_module_forward_hook(lambda m, a, y: scaled(y, 2))
        ),
    ]
    try:
        for change in [lambda: None, *changes]:
            change()
            assert torch.equal(fast(x), model(x))
    finally:
        for hook in hooks:
            hook.remove()
    assert len(fast.ops) == 7  # two of the changes bring back an earlier state


def test_thousands_of_attributes_cost_a_call_nothing(emulated):
    class Wide(torch.nn.Module):
        def forward(self, x):
            return sum(getattr(self, f"a{i}") for i in range(self.count)), x

    polled = []
    for count in (1, 3000):
        model, x = Wide(), torch.ones(2)
        vars(model).update({f"a{i}": 1 for i in range(count)}, count=count)
        fast = ks.jit(model, strict=True)
        assert fast(x)[0] == count
        guard = fast._jitted_call._variants.captured[0].guard.native
        fast(x)
        passes = guard.full_passes
        assert [fast(x)[0] for _ in range(3)] == [count] * 3
        assert guard.full_passes == passes
        polled.append(guard.num_polled)
        model.a0 = 5
        assert fast(x)[0] == count + 4
    assert polled[0] == polled[1] < 20


def test_state_that_the_code_does_not_read_may_change(emulated, monkeypatch):
    owner, x = Plain(), torch.ones(2)
    fast = ks.jit(lambda x: scaled(x, owner.s * TABLE["s"]))
    fast(x)
    for step in range(3):
        owner.step = step
        monkeypatch.setitem(TABLE, "other", step)
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", step)
        monkeypatch.setenv("SOME_FACTOR", str(step))
        assert python_calls(fast, x) == []


def test_objects_as_arguments_count_by_their_state(device):
    class Model(Layer):
        @ks.jit(strict=True)
        def forward(self, x, extra):
            return scaled(x, self.temperature * extra["config"].s * extra["act"](1))

    x = torch.ones(2, device=device)
    for temperature, s, k in [(2.0, 3.0, 1), (2.0, 3.0, 1), (5.0, 3.0, 1), (2.0, 3.0, 7)] * 2:
        extra = {"config": Config(s), "act": lambda v, k=k: v * k}
        assert Model(temperature)(x, extra)[0] == temperature * s * k
    assert len(Model.forward.ops) == 3


def cached_method():
    class Scaling(Plain):
        @functools.cache  # noqa: B019
        def scale(self):
            return self.s

    return Scaling, lambda owner: owner.scale()


def key_of_a_cache():
    wrapped = dataclasses.make_dataclass("Wrapped", ["inner"], frozen=True)
    get = functools.lru_cache(lambda pair: pair[0].inner.s)
    return Plain, lambda owner: get((wrapped(owner), 1))


def method_as_key():
    call = functools.cache(lambda method: method())
    return Plain, lambda owner: call(owner.method)


@pytest.mark.parametrize("case", [cached_method, key_of_a_cache, method_as_key])
def test_objects_that_a_cache_tells_apart(emulated, case):
    cls, read = case()
    fast, owners = ks.jit(lambda x, owner: read(owner), strict=True), [cls() for _ in range(3)]
    for s, owner in enumerate(owners):
        owner.s = s
    assert [fast(torch.ones(1), owner) for owner in owners * 2] == [0, 1, 2] * 2


def test_text_that_shows_an_objects_address(emulated):
    owners = [Plain(), Plain()]
    for wrapper in (lambda x, owner: f"{owner}", lambda x, owner: str(owner)):
        fast = ks.jit(wrapper, strict=True)
        assert [fast(torch.ones(1), owner) for owner in owners] == [*map(str, owners)]


def test_an_operator_or_a_module_that_appears_later(emulated, tmp_path, monkeypatch):
    def wrapper(x):
        try:
            import some_extension  # noqa: F401
        except ImportError:
            return hasattr(torch.ops.later_test, "norm"), False
        return hasattr(torch.ops.later_test, "norm"), True

    fast, x = ks.jit(wrapper, strict=True), torch.ones(1)
    assert fast(x) == (False, False)
    with torch.library._scoped_library("later_test", "DEF") as library:
        library.define("norm(Tensor x) -> Tensor")
        assert fast(x) == (True, False)
        (tmp_path / "some_extension.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        assert fast(x) == (True, True)
    del sys.modules["some_extension"]


def test_the_python_body_of_a_composite_operator(emulated):
    owner = Plain()
    with torch.library._scoped_library("composite_test", "DEF") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: scaled(x, owner.s))
        fast = ks.jit(lambda x: torch.ops.composite_test.scale(x), strict=True)
        assert [fast(torch.ones(1)).item() for owner.s in (2, 3)] == [2, 3]


@pytest.mark.runs_python
@pytest.mark.parametrize(
    "asks",
    [
        lambda x: isinstance(x, torch.nn.Buffer),
        lambda x: "_is_buffer" in x.__dict__,
        lambda x: "_is_buffer" in vars(x),
        lambda x: x._is_view(),
    ],
)
def test_what_else_an_argument_may_be(emulated, asks):
    fast, tensors = ks.jit(asks), [torch.ones(2), torch.nn.Buffer(torch.ones(2)), torch.ones(3)[1:]]
    assert [*map(fast, tensors)] == [*map(asks, tensors)]


def test_a_numpy_array_beside_tensors_is_an_object(device):
    fast, array = ks.jit(lambda x, array: scaled(x, array[0]), strict=True), np.zeros(1)
    for array[0] in (2, 3):
        assert fast(torch.ones(1, device=device), array).item() == array[0]


def test_a_module_that_is_first_imported_by_the_call_gets_real_tensors(
    device, tmp_path, monkeypatch
):
    (tmp_path / "some_tables.py").write_text("import torch\nS = 2.0\nTABLE = torch.arange(3)")
    monkeypatch.syspath_prepend(tmp_path)

    def wrapper(x):
        import some_tables

        return scaled(x, some_tables.S)

    fast, x = ks.jit(wrapper, strict=True), torch.ones(1, device=device)
    assert fast(x) == 2
    module = sys.modules["some_tables"]
    module.S = 3.0
    assert fast(x) == 3
    assert module.TABLE.tolist() == [0, 1, 2] and not module.TABLE.is_inference()
    del sys.modules["some_tables"]


def test_a_guard_lets_a_timeout_through(emulated, monkeypatch):
    logger = logging.getLogger("some.guarded.model")
    fast, x = ks.jit(lambda x: logger.isEnabledFor(logging.INFO), strict=True), torch.ones(1)
    assert fast(x) is False
    # The guard asks the logger again, and an alarm's handler may raise at that moment.
    monkeypatch.setattr(
        logger, "_cache", mock.MagicMock(**{"__getitem__.side_effect": TimeoutError})
    )
    with pytest.raises(TimeoutError):
        fast._variants.captured[0].guard.objection((x,), (x,))


def test_settings_that_a_framework_computes_on_demand(emulated, monkeypatch):
    def wrapper(x):
        return triton.knobs.language.fp32_default, torch._dynamo.config.recompile_limit

    fast, x = ks.jit(wrapper, strict=True), torch.ones(1)
    assert fast(x) == wrapper(x)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert fast(x) == wrapper(x)
    with torch._dynamo.config.patch(recompile_limit=3):
        assert fast(x) == ("ieee", 3)


def test_variants_that_look_for_different_attributes_do_not_share_a_guard(emulated):
    owner = Plain()

    def wrapper(x):
        def read():
            return getattr(owner, "extra", 2)

        return read() if len(x) > 4 else getattr(owner, "other", 1)

    ks.jit(wrapper, strict=True)(torch.ones(2))  # a first capture also imports, and so guards more
    fast = ks.jit(wrapper, strict=True)
    assert [fast(torch.ones(n)) for n in (2, 8)] == [1, 2]
    owner.extra = 3
    assert fast(torch.ones(8)) == 3


def test_guards_keep_no_object_alive(emulated):
    model, x = Layer(), torch.ones(2)
    model.weight = torch.ones(3)
    model.forward = ks.jit(model.forward, strict=True)
    by_argument = ks.jit(lambda x, owner: scaled(x, len(owner.weight)), strict=True)
    assert (model(x)[0], by_argument(x, model)[0]) == (0.5, 3)
    kept = [weakref.ref(model), weakref.ref(model.weight)]
    del model
    gc.collect()
    assert [reference() for reference in kept] == [None, None]


@pytest.mark.runs_python
@pytest.mark.parametrize("falls_back", [False, True])
def test_a_first_call_keeps_nothing_alive(emulated, falls_back):
    owner, x, thresholds = types.SimpleNamespace(old=Plain()), torch.ones(2), gc.get_threshold()
    kept = [weakref.ref(x), weakref.ref(owner.old)]
    fast = ks.jit(lambda x: scaled(x, owner.old.s + (x.sum().item() if falls_back else 0)))
    fast(x)
    del x, owner.old
    assert [reference() for reference in kept] == [None, None]
    assert (len(fast.ops), gc.get_threshold()) == (1 - falls_back, thresholds)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_model_runs_on_its_own_attributes(emulated, duplicate):
    model, x = Layer().eval(), torch.ones(2)
    model.forward = ks.jit(model.forward, strict=True)
    model(x)
    other = duplicate(model)
    other.temperature = 3.0
    assert (model(x)[0], other(x)[0]) == (2, 3)


def test_the_default_dtype(device):
    def makes(x):
        return torch.full((2,), 1.5, device=x.device)

    def promotes(x):
        return x / 2

    x = torch.ones(2, dtype=torch.int32, device=device)
    functions = [ks.jit(f, strict=True) for f in (makes, promotes)]
    try:
        for dtype in (torch.float32, torch.float16, torch.float32):
            torch.set_default_dtype(dtype)
            assert [f(x).dtype for f in functions] == [dtype] * 2
    finally:
        torch.set_default_dtype(torch.float32)


def test_grad_mode_and_inference_mode_are_the_callers(device):
    def wrapper(x):
        with torch.no_grad():
            inner = torch.is_grad_enabled()
        return scaled(
            x, 1 + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled() + inner
        )

    fast, x = ks.jit(wrapper, strict=True), torch.ones(2, device=device)
    for mode, expected in [
        (torch.enable_grad, 2),
        (torch.no_grad, 1),
        (torch.inference_mode, 3),
    ] * 2:
        with mode():
            assert fast(x)[0] == expected
    assert len(fast.ops) == 3


@pytest.mark.parametrize("inside", [False, True])
def test_results_are_made_in_the_functions_own_inference_mode(device, inside):
    @torch.inference_mode(inside)
    def wrapper(x):
        return scaled(x, 2 + torch.is_inference_mode_enabled())[1:]

    fast, x = ks.jit(wrapper, strict=True), torch.ones(2, device=device)
    for outside in (False, True) * 2:
        with torch.inference_mode(outside):
            result = fast(x)
        assert (result.is_inference(), result.item()) == (inside, 2 + inside)


def test_numpy_numbers_keep_their_types(emulated):
    def asks(x, n):
        return x[: 1 + isinstance(n, int)]

    def rounds(x, factor):
        return torch.full((), 3 * factor, dtype=torch.float64, device=x.device).view(torch.int64)

    x = torch.ones(5)
    for wrapper, values in [
        (asks, (2, np.int64(2), np.int32(2), 2)),
        (rounds, (np.float32(7), np.float32(0.1), 0.1)),
        (lambda x, n: n, (np.int64(2), 2, np.float64(2), 2.0)),
    ]:
        fast = ks.jit(wrapper, strict=True)
        assert [repr(fast(x, v)) for v in values] == [repr(wrapper(x, v)) for v in values]
    narrow = ks.jit(lambda x, n: x[: n * 2], strict=True)
    assert len(narrow(x, np.int8(1))) == 2
    with np.errstate(over="ignore"):
        assert len(narrow(x, np.int8(127))) == len(x[:-2])
    varying = ks.jit(lambda x, n: x[:n], strict=True)
    assert [len(varying(x, np.int64(n))) for n in (2, 3, 4)] == [2, 3, 4]
    assert len(varying.ops) == 1


def by_isinstance(x):
    return isinstance(x, torch.nn.Parameter)


def by_type(x):
    return type(x) is not torch.Tensor


def by_attribute(x):
    return x.__class__.__name__ == "Parameter"


def by_match(x):
    match x:
        case torch.nn.Parameter():
            return True
    return False


@pytest.mark.parametrize("asks", [by_isinstance, by_type, by_attribute, by_match])
def test_an_arguments_class(emulated, asks):
    fast, x = ks.jit(lambda x: scaled(x, 2 + asks(x)), strict=True), torch.ones(2)
    for _ in range(2):
        assert (fast(x)[0], fast(torch.nn.Parameter(x, requires_grad=False))[0]) == (2, 3)


def test_code_that_asks_for_a_class_still_sees_the_device_and_the_flag(emulated):
    def wrapper(x):
        return x.__class__.__name__, x.device.type, x.requires_grad

    with torch.no_grad():
        seen = ks.jit(wrapper, strict=True)(torch.nn.Parameter(torch.ones(2)))
    assert seen == ("Parameter", "cuda", True)


@pytest.mark.runs_python
def test_an_attribute_that_an_earlier_argument_lacked(emulated):
    fast, x, y = ks.jit(lambda x: scaled(x, getattr(x, "s", 2))), torch.ones(2), torch.ones(2)
    y.s = 3
    assert [fast(t)[0] for t in (x, y, x, y)] == [2, 3, 2, 3]
    assert len(fast.ops) == 1


def test_a_tuners_configs_and_heuristics(device):
    settings = {"value": 2}

    @triton.heuristics({"VALUE": lambda _: settings["value"]})
    @triton.autotune([triton.Config({"SHIFT": 0})], [])
    @triton.jit
    def kernel(y, VALUE: tl.constexpr, SHIFT: tl.constexpr):
        tl.store(y, VALUE + SHIFT)

    @ks.jit(strict=True)
    def fill(y):
        kernel[(1,)](y)
        return y

    y = torch.zeros(1, device=device)
    assert fill(y) == 2
    settings["value"] = 3
    assert fill(y) == 3
    kernel.fn.configs[0].kwargs["SHIFT"] = 10
    assert fill(y) == 13


def test_an_autograd_function_and_a_custom_operator(emulated):
    owner = Plain()

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(x, owner.s)

    with torch.library._scoped_library("state_test", "FRAGMENT"):

        @torch.library.custom_op("state_test::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return scaled(x, owner.shared)

        fast = ks.jit(lambda x: torch.ops.state_test.scale(Function.apply(x)), strict=True)
        for owner.s, owner.shared in ((2, 2), (3, 2), (3, 5)):
            assert fast(torch.ones(2))[0] == owner.s * owner.shared
        scale.register_kernel("cuda")(lambda x: scaled(x, 7))
        assert fast(torch.ones(2))[0] == owner.s * 7
        with scale.set_kernel_enabled("cuda", False):
            assert fast(torch.ones(2))[0] == owner.s * owner.shared


def test_each_thread_sees_its_own_state(emulated):
    local, x, results = threading.local(), torch.ones(2), {}
    fast = ks.jit(lambda x: scaled(x, local.s * VARIABLE.get()), strict=True)

    def run(s):
        local.s = s
        results[s] = fast(x)[0]

    for s in (2, 3, 2):
        thread = threading.Thread(target=run, args=(s,))
        thread.start()
        thread.join()
    assert results == {2: 4, 3: 6}
