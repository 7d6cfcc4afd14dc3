"""What `ks.jit` returns stands for the module, function or other callable that it was given."""

import abc
import asyncio
import copy
import functools
import gc
import inspect
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
from support import python_calls
from torch import nn
from torch.nn.utils import parametrize

import kernship as ks
from kernship.testing.conformance.kernels import affine

X = torch.arange(6.0)
pytestmark = pytest.mark.usefixtures("emulated")


class Skip(nn.Module):
    def __init__(self, k=1):
        super().__init__()
        self.k = k

    def forward(self, x):
        return x[self.k :] if self.training else x[: self.k]

    def twice(self, x):
        return self(self(x))

    def wider_by(self, more):
        return self.k + more

    def wider(self):
        return type(self)(self.wider_by(1))


class Counted(nn.Linear):
    """Overrides what PyTorch calls on a child."""

    def __init__(self):
        super().__init__(6, 2)
        self.register_buffer("seen", torch.zeros(()))
        self.modes, self.note = [], "old"

    def train(self, mode=True):
        self.modes.append(mode)
        return super().train(mode)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.runs_python
def test_a_jitted_child_stays_in_the_tree():
    parent, other = nn.Sequential(nn.Dropout(1.0), Counted()), nn.Sequential(Skip(), Counted())
    inner, keys, text = parent[1], list(parent.state_dict()), repr(parent)
    parent[0], parent[1] = ks.jit(parent[0]), ks.jit(inner)
    assert (list(parent.state_dict()), repr(parent)) == (keys, text)
    assert dict(parent.named_modules())["1"] is parent[1]
    assert isinstance(parent[1], Counted)
    assert isinstance(parent[1], ks.Jitted)
    assert [*map(id, parent.parameters())] == [id(inner.weight), id(inner.bias)]
    other[1].note = "new"
    parent.load_state_dict(other.state_dict())
    parent.eval().double()
    assert (inner.modes, inner.note, inner.seen.dtype) == ([False], "new", torch.float64)
    torch.testing.assert_close(parent(X.double()), other[1](X).double())
    parent(X.double()).sum().backward()
    assert inner.bias.grad.tolist() == [1, 1]


class Scale(nn.Module):
    def forward(self, x, shift):
        return affine(x, 2.0, shift)


def test_a_call_that_fits_runs_no_python():
    module = Scale()
    fast = ks.jit(module)
    assert fast(X, shift=1.0).tolist() == (2 * X + 1).tolist()
    assert python_calls(fast, X, shift=3.0) == []
    assert type(module) is Scale
    assert python_calls(module, X, shift=3.0) != []


def test_attributes_and_modes_are_shared():
    module = Skip()
    fast = ks.jit(module, strict=True)
    assert fast(X).tolist() == X[1:].tolist()
    fast.k = 2
    assert (module.k, fast(X).tolist()) == (2, X[2:].tolist())
    module.k = 3
    assert fast.eval() is fast
    assert (fast.k, module.training, fast(X).tolist()) == (3, False, X[:3].tolist())
    assert len(fast.ops) == 3
    fast.reset()
    assert fast.ops == []
    fast.gain = nn.Parameter(torch.ones(1))
    assert list(module.state_dict()) == ["gain"]
    del fast.k, fast.gain
    assert vars(fast) == vars(module)
    assert not any(hasattr(m, name) for m in (fast, module) for name in ("k", "gain"))


@pytest.mark.runs_python
def test_hooks_on_either_run_once():
    module = Skip(0)
    fast = ks.jit(module, strict=True)
    fast(X)
    handles = [m.register_forward_hook(lambda _, args, out: out[1:]) for m in (module, fast)]
    assert fast(X).tolist() == module(X).tolist() == X[2:].tolist()
    handles[1].remove()
    assert fast(X).tolist() == X[1:].tolist()

    parent, seen = nn.Sequential(ks.jit(Skip())), []
    names = {child: name for name, child in parent.named_modules()}
    parent[0].register_forward_pre_hook(lambda child, args: seen.append(names[child]))
    parent(X), parent(X)
    assert seen == ["0", "0"]


def test_containers_and_custom_methods():
    layers = nn.Sequential(Skip(1), Skip(2))
    fast = ks.jit(layers, strict=True)
    assert (len(fast), list(fast), fast[1]) == (2, list(layers), layers[1])
    assert type(fast[1:]) is nn.Sequential
    assert fast(X).tolist() == X[3:].tolist()
    del fast[0]
    assert fast.append(Skip(3)) is fast
    assert (len(layers), fast(X).tolist()) == (2, X[5:].tolist())

    fast = ks.jit(Skip(), strict=True)
    assert fast.twice(X).tolist() == fast.wider()(X).tolist() == X[2:].tolist()
    assert fast.ops
    assert type(fast._replicate_for_data_parallel()) is Skip


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_jitted_and_separate(duplicate):
    fast = ks.jit(Skip(), strict=True)
    fast(X)
    again = duplicate(fast)
    again.k = 2
    assert (fast(X).tolist(), again(X).tolist()) == (X[1:].tolist(), X[2:].tolist())
    assert len(again.ops) == len(fast.ops) == 1


def test_a_copy_of_both_keeps_them_together():
    module = Skip()
    module, fast = copy.deepcopy([module, ks.jit(module)])
    module.k = 4
    assert fast.k == 4


def test_the_modules_own_ops_and_reset_come_first():
    class Cell(Skip):
        def reset(self):
            self.k = 0

    module = Cell()
    module.ops = nn.ModuleList([Skip()])
    fast = ks.jit(module, strict=True)
    fast(X)
    fast.reset()
    assert (module.k, fast.ops, len(ks.Jitted.ops.fget(fast))) == (0, module.ops, 1)
    ks.Jitted.reset(fast)
    assert ks.Jitted.ops.fget(fast) == []


@pytest.mark.runs_python
def test_the_class_may_change_later():
    lazy = ks.jit(nn.LazyLinear(2))
    assert lazy(X).shape == (2,)
    assert lazy.__class__ is nn.Linear
    parametrize.register_parametrization(lazy, "weight", nn.ReLU())
    assert lazy.weight.min() >= 0
    torch.testing.assert_close(copy.deepcopy(lazy)(X), lazy.weight @ X + lazy.bias)
    parametrize.remove_parametrizations(lazy, "weight")
    assert sorted(lazy.state_dict()) == ["bias", "weight"]


@pytest.mark.parametrize("through", [0, 1], ids=["plain", "jitted"])
def test_a_new_class_or_dict_reaches_both(through):
    class Thrice(Skip):
        def twice(self, x):
            return self(super().twice(x))

    module = Skip()
    fast = ks.jit(module)
    (module, fast)[through].__class__ = Thrice
    assert fast.twice(X).tolist() == module.twice(X).tolist() == X[3:].tolist()
    (module, fast)[through].__dict__ = vars(Skip(2))
    assert (fast.k, module.k, fast(X).tolist()) == (2, 2, X[2:].tolist())


@pytest.mark.parametrize("name", ["forward", "__call__"])
@pytest.mark.parametrize("bases", [(), (abc.ABC,)])
def test_a_patch_of_its_class_reaches_calls_and_can_be_undone(name, bases):
    class Layer(Skip, *bases):
        def forward(self, x):
            return x[2:]

    module = Layer()
    fast, members = ks.jit(module, strict=True), dict(vars(Layer))
    assert len(fast(X)) == 4
    old = getattr(type(fast), name)
    with mock.patch.object(type(fast), name, lambda self, x: old(self, x)[1:]):
        assert len(fast(X)) == len(module(X)) == 3
    assert (len(fast(X)), len(fast.ops), vars(Layer)) == (4, 2, members)
    del type(fast).forward
    assert len(fast(X)) == 5


def test_its_class_stands_for_the_plain_one():
    class Layer(nn.Module):
        start = 1

        @classmethod
        def configure(cls, start):
            cls.start = start

        def forward(self, x):
            return x[self.start :]

    module = Layer()
    fast = ks.jit(module, strict=True)
    assert isinstance(module, type(fast))
    assert len(fast(X)) == 5
    fast.configure(2)
    assert len(fast(X)) == 4

    class Derived(type(fast)):
        start = 3

    fast.__class__ = Derived
    assert len(fast(X)) == len(module(X)) == 3


def test_a_graph_module_may_be_compiled_again():
    module = torch.fx.symbolic_trace(lambda x: x[1:])
    fast = ks.jit(module, strict=True)
    assert len(fast(X)) == 5
    given, sliced, _ = fast.graph.nodes
    for start, either in ((2, fast), (3, module), (4, fast)):
        sliced.args = given, slice(start, None)
        either.recompile()
        assert fast(X).tolist() == module(X).tolist() == X[start:].tolist()
    assert len(fast.ops) == 4


@pytest.mark.runs_python
def test_a_write_to_a_jitted_child_is_made_once_per_call():
    class Parent(nn.Module):
        def forward(self, x):
            self.child.k += 1
            return self.child(x)

    parent = Parent()
    parent.child = ks.jit(Skip(0))
    fast = ks.jit(parent)
    assert [len(fast(X)) for _ in range(3)] == [5, 4, 3]


def test_unusual_classes():
    events = []

    class Base(Skip, abc.ABC):
        __slots__ = ("k",)

        def __init_subclass__(cls, *, key):
            events.append(key)

        def __del__(self):
            events.append("gone")

    class Layer(Base, key="layer"):
        pass

    module = Layer(2)
    fast = ks.jit(module)
    assert (fast.k, fast(X).tolist()) == (2, X[2:].tolist())
    del fast
    gc.collect()
    assert events == ["layer"]

    class Table(nn.Module, dict):
        pass

    with pytest.raises(ks.Error, match=r"test_jit_modules.py:.*on its forward"):
        ks.jit(Table())


def test_weights_go_with_the_last_reference():
    fast = ks.jit(nn.Linear(2, 2))
    weight = weakref.ref(fast.weight)
    del fast
    assert weight() is None


def test_inside_another_jit_and_a_capture():
    child = ks.jit(Skip())
    parent = ks.jit(nn.Sequential(child, ks.jit(child)), strict=True)
    for child.k in (1, 2):
        assert parent(X).tolist() == X[2 * child.k :].tolist()
    assert parent.eval()(X).tolist() == X[:2].tolist()
    assert ks.capture(child, (X,))(X + 1).tolist() == [1, 2]


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("by", torch.ones(6))

    def forward(self, x):
        return x + self.by


def test_inside_an_export(tmp_path):
    model = nn.Sequential(ks.jit(Shift()))
    for given, name in ((model, b"0.by"), (model[0], b"by")):
        compiled = ks.compile(given, (X,), out_dir=tmp_path / name.decode())
        assert compiled(X).tolist() == (X + 1).tolist()
        assert name in compiled.onnx_path.read_bytes()


def test_inside_torch_compile():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = ks.jit(Skip())

        def forward(self, x):
            return self.child(x) * self.child.wider_by(self.child.k) / 2

    parent = Parent()
    whole, alone = (
        torch.compile(m, backend="eager", fullgraph=True) for m in (parent, parent.child)
    )
    for parent.child.k in (1, 2):
        k = parent.child.k
        assert (whole(X).tolist(), alone(X).tolist()) == ((X[k:] * k).tolist(), X[k:].tolist())
    assert whole.eval()(X).tolist() == [0, 2]
    assert len(parent.child.ops) == 3


class Negate(nn.Module):
    def forward(self, x):
        return -x


def test_inside_fxs_tracer():
    model = nn.Sequential(ks.jit(nn.LeakyReLU(0.5, inplace=True)), ks.jit(Negate()))
    assert torch.fx.symbolic_trace(model)(-X).tolist() == (X / 2).tolist()


def test_inside_torch_export():
    model = nn.Sequential(ks.jit(Negate()), ks.jit(Shift()))
    program = torch.export.export(model, (X,))
    assert list(program.state_dict) == ["1.by"]
    assert "kernship.Negate" in str(program.graph)
    assert program.module()(X + 1).tolist() == (-X).tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inside_torchscripts_tracer():
    model = nn.Sequential(ks.jit(Negate()))
    for _ in ("before it has a variant", "and after"):
        traced = torch.jit.trace(model, X, check_trace=False)
        assert traced(X + 1).tolist() == model(X + 1).tolist() == (-X - 1).tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_compiles_the_plain_code():
    def negate(x):
        return -x

    for jitted in (nn.Sequential(ks.jit(Negate())), ks.jit(Negate()), ks.jit(negate)):
        assert torch.jit.script(jitted)(X).tolist() == jitted(X).tolist() == (-X).tolist()


@pytest.mark.runs_python
def test_attributes_of_a_function():
    def by_either_name(x, end=None):
        return x[fast.start + by_either_name.start : end]

    by_either_name.start = 0
    fast = ks.jit(by_either_name, strict=True)
    assert fast(X).tolist() == X.tolist()
    fast.start = 1
    assert fast(X).tolist() == X[2:].tolist()
    by_either_name.start, fast.__defaults__ = 2, (5,)
    assert fast(X).tolist() == [4]
    del fast.start
    assert not hasattr(by_either_name, "start")
    vars(fast)["start"] = 1
    fast.start += 1
    assert fast.start == 2

    @ks.jit
    def counts(x):
        counts.calls += 1
        return x[counts.calls :]

    counts.calls = 0
    assert [len(counts(X)) for _ in range(3)] == [5, 4, 3]


class Steps(list):
    first = 0

    def __call__(self, x):
        for step in self[self.first :]:
            x = step(x)
        return x


def test_a_callable_that_is_a_list():
    steps = Steps([Skip(1)])
    fast = ks.jit(steps, strict=True)
    assert fast(X).tolist() == X[1:].tolist()
    fast.append(Skip(2))
    assert (len(fast), fast[1], list(fast)) == (2, steps[1], steps)
    assert fast(X).tolist() == X[3:].tolist()
    fast.first = 1
    assert (steps.first, fast(X).tolist()) == (1, X[2:].tolist())
    assert not hasattr(ks.jit(lambda x: x), "__len__")


def test_only_what_python_would_bind_is_bound():
    class Owner:
        steps = ks.jit(Steps([Skip(1)]))
        module = ks.jit(Skip(2))

    assert (len(Owner().steps(X)), len(Owner().module(X))) == (5, 4)


def test_a_cuda_kernel_is_refused():
    with pytest.raises(ks.Error, match="takes the function that launches kernels"):
        ks.jit(ks.cuda("__global__ void k() {}", "k"))


async def awaited(x):
    return x[1:]


def generated(x):
    yield x[1:]


async def streamed(x):
    yield x[1:]


class Handler:
    async def __call__(self, x):
        return x[1:]


async def first_of(stream):
    return await anext(stream)


@pytest.mark.parametrize(
    ("function", "finish"),
    [
        (awaited, asyncio.run),
        (functools.partial(awaited), asyncio.run),
        (torch.no_grad()(awaited), asyncio.run),
        (Handler(), asyncio.run),
        (generated, next),
        (streamed, lambda stream: asyncio.run(first_of(stream))),
    ],
)
@pytest.mark.runs_python
def test_generators_and_async_functions_run_as_python(function, finish, capfd):
    fast = ks.jit(function)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        assert [finish(fast(X)).tolist() for _ in range(2)] == [X[1:].tolist()] * 2
        with pytest.raises(ks.Error, match=r"test_jit_modules.py:.*a generator or an async"):
            ks.jit(function, strict=True)(X)
    assert not shown
    assert capfd.readouterr().err.count("runs as plain Python") == 1


def test_inspect_knows_the_kind_of_function():
    assert inspect.iscoroutinefunction(ks.jit(awaited))
    assert inspect.isgeneratorfunction(ks.jit(generated))
