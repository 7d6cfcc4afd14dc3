"""`ks.jit` on code that holds tensors: weights and state."""

import abc
import collections
import copy
import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from support import python_calls
from torch import nn

import kernship as ks
from kernship.tracing.tracer import Tracer


class Affine(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, device=device))
        self.bias = nn.Parameter(torch.randn(8, device=device))

    def forward(self, x):
        return x * self.weight + self.bias


@dataclass
class Total:
    sum: torch.Tensor


def accumulate(x, total):
    total.sum += x
    return x * total.sum, total


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """Has an item for each time that the user's code is traced."""
    seen, run = [], Tracer.run

    def counted(self, *args):
        seen.append(None)
        return run(self, *args)

    monkeypatch.setattr(Tracer, "run", counted)
    return seen


def same(fast, plain, *args):
    torch.testing.assert_close(fast(*args), plain(*args))


def _swap(module):
    torch.utils.swap_tensors(module.bias, nn.Parameter(torch.randn_like(module.bias)))


REPLACEMENTS = [
    lambda m: m.weight.mul_(2),
    lambda m: setattr(m, "weight", nn.Parameter(torch.randn_like(m.weight))),
    lambda m: setattr(m.bias, "data", torch.randn_like(m.bias)),
    lambda m: m.load_state_dict(Affine(m.bias.device).state_dict(), assign=True),
    lambda m: m.double().float(),
    _swap,
]


def test_new_weights_are_bound_with_no_trace(device, runs):
    model, x = Affine(device), torch.randn(3, 8, device=device)
    fast = ks.jit(model, strict=True)
    same(fast, model, x)
    runs.clear()
    for replace in REPLACEMENTS:
        replace(model)
        assert python_calls(fast, x) == []
        same(fast, model, x)
    assert not runs


def test_weights_of_another_dtype_or_shape_get_a_variant(device):
    model, x = Affine(device), torch.randn(3, 8, device=device)
    fast = ks.jit(model, strict=True)
    for change in (model.float, model.double, model.float):
        change()
        same(fast, model, x)
    model.bias.data = torch.randn(1, device=device)
    same(fast, model, x)
    assert len(fast.ops) == 3


def test_a_less_aligned_weight_is_right(device):
    model, x = Affine(device), torch.randn(3, 8, device=device)
    fast = ks.jit(model, strict=True)
    same(fast, model, x)
    model.weight.data = torch.randn(9, device=device)[1:]
    same(fast, model, x)


def test_the_disk_cache_tells_layouts_of_weights_apart(device):
    memory, x = torch.randn(65, device=device), torch.randn(8, 8, device=device)
    square = memory[:64].view(8, 8)
    for weight in (square, square.T, memory[1:].view(8, 8), square):
        total = Total(weight)
        fast = ks.jit(lambda x, total: x * total.sum, strict=True)
        torch.testing.assert_close(fast(x, total), x * weight)


def test_complex_weights_and_state(device):
    phases, state = torch.randn(2, 4, 3, dtype=torch.complex64, device=device)
    phases = phases.T

    def turn(x, state):
        return torch.view_as_real(state.mul_(1j).T * phases * x), state[1]

    fast, copied = ks.jit(lambda x: turn(x, state), strict=True), state.clone()
    for x in torch.randn(3, 4, device=device):
        torch.testing.assert_close((*fast(x), state), (*turn(x, copied), copied))


@pytest.mark.parametrize("options", [{"kernel_size": 1}, {"kernel_size": 2, "groups": 4}])
def test_a_weights_strides_at_sizes_of_1_decide_a_convolutions_layout(
    device, backend_settings, options
):
    torch.backends.cudnn.allow_tf32 = False
    conv, x = nn.Conv2d(4, 4, **options).to(device), torch.randn(2, 4, 3, 3, device=device)

    def clip_if_contiguous(x):
        (y := conv(x)).contiguous().relu_()
        return y

    fast = ks.jit(clip_if_contiguous, strict=True)
    for layout in (torch.contiguous_format, torch.channels_last):
        conv.to(memory_format=layout)
        torch.testing.assert_close(fast(x), clip_if_contiguous(x), check_stride=True)
    exported = ks.compile(clip_if_contiguous, (x,), backends=["native"])
    torch.testing.assert_close(exported(x), clip_if_contiguous(x))


def test_equal_layers_share_a_variant(device):
    class Layer(Affine):
        forward = ks.jit(Affine.forward, strict=True)

    x = torch.randn(3, 8, device=device)
    for layer in [Layer(device) for _ in range(3)] * 2:
        torch.testing.assert_close(layer(x), Affine.forward(layer, x))
    assert len(Layer.forward.ops) == 1


def test_tying_and_untying_weights(device):
    model, x = Affine(device), torch.randn(3, 8, device=device)
    fast, own = ks.jit(model, strict=True), model.bias
    for bias in (model.weight, own, model.weight):
        model.bias = bias
        same(fast, model, x)
    assert len(fast.ops) == 2


@pytest.mark.runs_python
def test_code_may_ask_whether_an_argument_is_a_weight(device, runs):
    model = Affine(device)

    def scaled(x):
        weight = model.weight
        return x * weight if x is weight else x + weight

    fast, other = ks.jit(scaled), nn.Parameter(torch.randn(8, device=device))
    same(fast, scaled, other)
    runs.clear()
    model.weight = nn.Parameter(torch.randn(8, device=device))
    assert python_calls(fast, other) == [] and not runs
    same(fast, scaled, model.weight)


def test_state_is_updated_and_its_owner_returned(device, runs):
    fast, x = ks.jit(accumulate, strict=True), torch.randn(8, device=device)
    fast(x, Total(torch.zeros(8, device=device)))
    runs.clear()
    ours = Total(state := torch.randn(8, device=device))
    theirs = copy.deepcopy(ours)
    for _ in range(2):
        version, (result, owner) = state._version, fast(x, ours)
        assert owner is ours and ours.sum is state and state._version > version
        torch.testing.assert_close((result, state), (accumulate(x, theirs)[0], theirs.sum))
    assert python_calls(fast, x, ours) == [] and not runs


@pytest.mark.runs_python
def test_state_that_is_also_an_argument(device):
    fast = ks.jit(accumulate)
    fast(torch.ones(8, device=device), Total(torch.ones(8, device=device)))
    total = Total(torch.ones(8, device=device))
    assert fast(total.sum, total)[0].tolist() == [4] * 8


@pytest.mark.runs_python
def test_an_inference_tensor_is_updated_only_in_that_mode(device):
    fast, x = ks.jit(accumulate), torch.ones(8, device=device)
    fast(x, Total(torch.zeros(8, device=device)))
    with torch.inference_mode():
        total = Total(torch.zeros(8, device=device))
        fast(x, total)
        assert python_calls(fast, x, total) == []
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        fast(x, total)


def test_results_share_with_held_tensors_as_in_eager(device):
    model = Affine(device)

    def parts(x):
        return model.weight, model.bias.add_(x), model.weight[2:], model.weight.view(8)

    fast, x = ks.jit(parts, strict=True), torch.ones(8, device=device)
    for _ in range(2):
        weight, bias, tail, whole = fast(x)
        assert weight is model.weight and bias is model.bias and whole is not weight
        assert tail.data_ptr() == weight[2:].data_ptr() and whole.data_ptr() == weight.data_ptr()
        model.weight = nn.Parameter(torch.randn(8, device=device))


@pytest.mark.runs_python
def test_a_weight_that_needs_a_gradient_means_python(device):
    model, x = Affine(device), torch.randn(3, 8, device=device)
    fast, strict = ks.jit(model), ks.jit(model, strict=True)
    for _ in range(2):  # before there is a variant, and after
        with torch.enable_grad():
            assert fast(x).requires_grad
            with pytest.raises(ks.Error, match=r"self\.weight needs a gradient"):
                strict(x)
        same(fast, strict, x)
    model.requires_grad_(False)
    with torch.enable_grad():
        same(fast, model, x)
        assert python_calls(fast, x) == []


def test_a_flag_that_the_code_reads_is_guarded(device):
    model = Affine(device)

    def scaled(x):
        return x * model.weight if model.weight[1:].requires_grad else x + model.weight

    fast, x = ks.jit(scaled, strict=True), torch.randn(8, device=device)
    for flag in (True, False):
        model.requires_grad_(flag)
        same(fast, scaled, x)


def test_tensors_from_pythons_data(device):
    settings = {"first": 0}

    def shifted(x):
        start = settings["first"]
        return x + torch.tensor([start + i * i for i in range(300)], device=x.device)

    fast, x = ks.jit(shifted, strict=True), torch.randn(300, device=device)
    for settings["first"] in (0, 1, 0):
        same(fast, shifted, x)
    assert [len(op._native.held) for op in fast.ops] == [1, 1]


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.Tensor.mul else result


@pytest.mark.runs_python
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda x: x.repeat(2)[::2], "has gaps or repeats"),
        (lambda x: x[:1].expand(8), "has gaps or repeats"),
        (lambda x: x.as_subclass(Doubling), "__torch_function__"),
        (lambda x: torch.complex(x, x).conj().imag[:1], "lazily negated"),
    ],
)
def test_tensors_that_an_op_cannot_hold(device, make, reason):
    total, x = Total(torch.randn(8, device=device)), torch.randn(8, device=device)

    def scaled(x):
        return x * total.sum

    fast = ks.jit(scaled)
    same(fast, scaled, x)
    total.sum = make(total.sum)
    assert fast(x).tolist() == scaled(x).tolist()
    with pytest.raises(ks.Error, match=reason):
        ks.jit(scaled, strict=True)(x)


@pytest.mark.gpu
@pytest.mark.runs_python
def test_a_scalar_on_the_cpu_means_python():
    scale, x = torch.tensor(2.0), torch.ones(8, device="cuda")

    def scaled(x):
        return x * scale

    fast = ks.jit(scaled)
    for _ in range(2):
        same(fast, scaled, x)
        scale += 1
    with pytest.raises(ks.Error, match="scale is on device cpu"):
        ks.jit(scaled, strict=True)(x)


def test_a_call_without_arguments_is_judged_like_any_other(device):
    model = Affine(device)
    same(ks.jit(lambda: model(model.bias), strict=True), lambda: model(model.bias))
    with pytest.raises(ks.Error, match=r"cannot read \._version"):
        ks.jit(lambda: model.bias * model.bias._version, strict=True)()


def test_variants_keep_no_model_alive(device):
    fast = ks.jit(lambda model, x: model(x), strict=True)
    model, x = Affine(device), torch.randn(3, 8, device=device)
    own = Affine(device)
    own.forward = ks.jit(own.forward, strict=True)
    for _ in range(2):
        fast(model, x), own(x)
    references = [weakref.ref(part) for m in (model, own) for part in (m, m.weight)]
    del model, own
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


Pair = collections.namedtuple("Pair", "weight number")
KEYS = {
    "weight": lambda model: model.weight,
    "module": lambda model: model.inner,
    "tuple": lambda model: (1, (model.weight, "a")),
    "named tuple": lambda model: Pair(model.weight, 1),
    "frozen set": lambda model: frozenset([model.weight]),
}
TABLES = {
    "dict": dict.fromkeys,
    "ordered dict": collections.OrderedDict.fromkeys,
    "set": set,
    "deque": collections.deque,
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_variants_keep_no_key_alive(emulated, key, table):
    def function(model, x):
        return model(x) + sum(1 if isinstance(item, str) else 10 for item in model.table)

    fast, model, x = ks.jit(function, strict=True), Affine("cpu"), torch.randn(3, 8)
    model.inner = nn.Linear(2, 2)
    model.table = table([key(model), "other"])
    for _ in range(2):
        same(fast, function, model, x)
    assert len(fast.ops) == 1
    references = [weakref.ref(part) for part in (model.weight, model.inner.weight)]
    model.weight, model.inner = nn.Parameter(model.weight + 1), nn.Linear(2, 2)
    model.table = table(["one", "other"])
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    same(fast, function, model, x)


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_the_value_under_a_key_that_is_not_kept_alive_is_guarded(emulated, key):
    def function(model, x):
        return model(x) * sum(model.table.values())

    fast, model, x = ks.jit(function, strict=True), Affine("cpu"), torch.randn(3, 8)
    model.inner, model.table = nn.Linear(2, 2), {}
    for value, variants in ((2, 1), (3, 2), (2, 2)):
        model.table[next(iter(model.table), key(model))] = value
        same(fast, function, model, x)
        assert len(fast.ops) == variants


def test_a_member_that_takes_the_address_of_an_earlier_one(emulated):
    class Factor:
        def __init__(self, value):
            self.value = value

        def __hash__(self):
            return 0

    def function(x):
        return x * sum(factor.value for factor in factors)

    fast, x, factors = ks.jit(function, strict=True), torch.ones(8), set()
    for value in range(2, 6):
        factors.clear()
        factors.add(Factor(value))
        for _ in range(2):
            same(fast, function, x)


def test_only_a_registration_that_changes_an_answer_ends_a_variant(device):
    abstract, total = abc.ABCMeta("Abstract", (), {"__module__": __name__}), Total(None)

    def function(x):
        return x + (1 if isinstance(total, abstract) else 2)

    fast, x = ks.jit(function, strict=True), torch.ones(8, device=device)
    for other, variants in ((list, 1), (dict, 1), (Total, 2)):
        abstract.register(other)
        same(fast, function, x)
        assert len(fast.ops) == variants


def test_inside_torch_compile(device):
    model, x = Affine(device), torch.randn(3, 8, device=device)
    fast, wrap = ks.jit(model, strict=True), ks.jit(lambda y: Total(y + 1), strict=True)
    compiled = torch.compile(lambda x: fast(wrap(x).sum) * 2, backend="eager")
    for replace in REPLACEMENTS[:3]:
        replace(model)
        same(compiled, lambda x: model(x + 1) * 2, x)
    whole = torch.compile(lambda x: wrap(x).sum * 2, backend="eager", fullgraph=True)
    same(whole, lambda x: (x + 1) * 2, x)
