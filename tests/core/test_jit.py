"""`ks.jit` gives what the wrapper gives, and runs its Python only to capture."""

import collections
import copy
import enum
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import agree, compile_onnx, python_calls, refused_at
from torch._subclasses.fake_tensor import is_fake

import kernship as ks
from kernship.runtime import internals
from kernship.runtime.callee import framework
from kernship.testing.conformance.kernels import affine, affine_into, matmul, row_sum


def test_one_capture_serves_other_sizes_and_numbers(device):
    fast = ks.jit(affine)
    for length, scale in ((1024, 2.0), (1, -3.5), (17, 0.25), (5000, float("inf")), (70000, 1.5)):
        agree(fast, affine, torch.randn(length), scale, 1.0, device=device)
    assert len(fast.ops) == 1


def test_later_calls_run_no_python(device):
    fast, x = ks.jit(affine), torch.randn(3, 40, device=device)
    assert python_calls(fast, x, 2.0, shift=1) != []
    assert python_calls(fast, x[:2], 3.0, shift=7) == []
    assert python_calls(fast, torch.nn.Parameter(x, requires_grad=False), 3.0, shift=7) != []
    assert python_calls(fast, torch.nn.Parameter(x, requires_grad=False), 3.0, shift=7) == []


def test_each_kind_of_miss_captures_and_says_why(device, capfd, monkeypatch):
    def wrapper(x, negate=False):
        return affine(x, -1.0 if negate else 1.0, 5.0 if len(x) > 100 else 0.0)

    fast = ks.jit(wrapper)
    agree(fast, wrapper, torch.randn(50), device=device)
    monkeypatch.setenv("KERNSHIP_DEBUG", "1")
    misses = [
        ((torch.randn(101),), "x_0 = 101"),
        ((torch.randn(50).half(),), "must have dtype float32, got float16"),
        ((torch.randn(5, 6),), "must have rank 1"),
        ((torch.randn(0),), "is 0, outside the range"),
        ((torch.randn(50), True), "it takes (x=Tensor)"),
    ]
    for count, (inputs, reason) in enumerate(misses, 2):
        agree(fast, wrapper, *inputs, device=device)
        assert len(fast.ops) == count
        assert reason in capfd.readouterr().err
    for inputs, _ in misses:
        agree(fast, wrapper, *inputs, device=device)
    assert len(fast.ops) == count


def test_sizes_that_were_equal_by_chance(device):
    fast = ks.jit(matmul)
    for m, k, n in ((32, 32, 32), (33, 48, 16), (5, 17, 130), (64, 64, 64)):
        a, b = torch.randn(m, k).half(), torch.randn(k, n).half()
        agree(fast, matmul, a, b, 2, device=device, tolerance=2e-3)
    assert len(fast.ops) == 2


@triton.jit
def sum_kernel(x, y, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = tl.program_id(0)
    tl.store(y + row, tl.sum(tl.load(x + row * width + column, column < width, 0.0)))


def one_block_sum(x):
    y = x.new_empty(len(x))
    sum_kernel[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


def test_a_constexpr_is_guarded_and_compiled_for_its_value_alone(device):
    fast = ks.jit(one_block_sum)
    for rows, width, variants in ((3, 100, 1), (9, 128, 1), (4, 65, 1), (4, 129, 2), (2, 64, 3)):
        agree(fast, one_block_sum, torch.randn(rows, width), device=device)
        assert len(fast.ops) == variants
    assert len(fast.ops[0].summary()["binaries"]) <= 3


def test_layouts_alignment_and_sharing(device):
    def wrapper(x, y):
        affine_into(y, y, 2.0, 0.0 if y.data_ptr() % 16 else 1.0)
        return row_sum(x)

    fast, base = ks.jit(wrapper), torch.randn(400)
    grid = base[:360].view(12, 30)
    for x in (grid, grid.T, grid[:, ::2], grid[1:, 3:], grid[:1].expand(5, 30)):
        for y in (torch.randn(9)[1:], torch.randn(8), base[30:60], base[364:]):
            agree(fast, wrapper, x, y, device=device)


def test_one_tensor_twice_and_then_two(device):
    fast, x, y = ks.jit(affine_into), torch.randn(9), torch.randn(9)
    for pair in ((x, x), (x, y), (x, x)):
        agree(fast, affine_into, *pair, 2.0, 1.0, device=device)
    assert len(fast.ops) == 2


def test_a_tensor_that_overlaps_two_others(device):
    def wrapper(a, b, both):
        affine_into(both, both, 2.0, 0.0)
        return affine(a, 1.0, 1.0), affine(b, 1.0, 1.0)

    both = torch.randn(9)
    agree(ks.jit(wrapper), wrapper, both[:4], both[4:], both, device=device)


Pair = collections.namedtuple("Pair", "scale shift")
Mode = enum.Enum("Mode", "KEEP NEGATE")


def test_keywords_none_tuples_and_constants(device):
    def wrapper(xs, bias=None, *, pair, mode=Mode.KEEP, options, dtype=torch.float32, **rest):
        sign = -1.0 if mode is Mode.NEGATE else 1.0
        ys = [affine(x, pair.scale * sign, pair.shift + options["n"]).to(dtype) for x in xs]
        return {"ys": ys, "bias": bias, "label": (rest.get("label"), 3)}

    fast = ks.jit(wrapper)
    xs = (torch.randn(5, device=device), torch.randn(3, 2, device=device))
    calls = [
        {"pair": Pair(2.0, 1), "options": {"n": 3}},
        {"pair": Pair(-0.5, 9), "options": {"n": 4}},
        {"options": {"n": -4}, "pair": Pair(2.0, 0), "mode": Mode.NEGATE},
        {"pair": Pair(2.0, 1), "options": {"n": 3}, "dtype": torch.half, "label": "a"},
        {"pair": Pair(2.0, 1), "options": {"n": 3}, "dtype": torch.half, "label": "b"},
        {"pair": Pair(2.0, 1), "options": {"n": 3}, "bias": None},
    ]
    for keywords in calls * 2:
        actual, expected = fast(xs, **keywords), wrapper(xs, **keywords)
        assert actual.pop("label") == expected.pop("label")
        torch.testing.assert_close(actual, expected)
    assert len(fast.ops) == 5
    for keywords in calls[:2]:  # NumPy's numbers compute differently, so they get a variant
        pair = Pair(np.float32(keywords["pair"].scale), np.int32(keywords["pair"].shift))
        numpys = fast(xs, **keywords | {"pair": pair})
        torch.testing.assert_close(numpys["ys"], wrapper(xs, **keywords)["ys"])
    assert len(fast.ops) == 6


def test_numbers_that_the_code_branches_on_or_that_look_equal(device):
    def wrapper(x, value):
        return affine(x, 2.0 if value > 0 else 3.0, float(isinstance(value, float)))

    fast = ks.jit(wrapper)
    for value in (1, 1.0, True, -1.0, 0, -7, 2**40, 2**70, float("nan"), 0.0) * 2:
        agree(fast, wrapper, torch.ones(4), value, device=device)


def test_keys_that_look_equal(device):
    def wrapper(x, table):
        return affine(x, 1.0, float(len(repr(table))))

    fast, items = ks.jit(wrapper), (1, True, 1.0, 0.0, -0.0)
    for _ in range(2):
        keys = [key for item in items for key in (("a", (item,)), frozenset([item]))]
        for key in keys:
            agree(fast, wrapper, torch.ones(4), {key: None}, device=device)
    assert len(fast.ops) == len(keys)


@pytest.mark.parametrize(
    "key", [torch.nn.Identity(), torch.ones(1), ("a", (object(),)), frozenset([object()])]
)
def test_a_key_that_could_change_is_refused(device, key):
    fast = ks.jit(lambda x, tables: affine(x, 1.0, 2.0), strict=True)
    with pytest.raises(ks.Error, match=r"test_jit.py:.* tables\.0 has a \w+ in a key, which could"):
        fast(torch.ones(4, device=device), [{key: None}])


def test_a_size_that_is_returned_or_looped_over(device):
    def wrapper(x):
        for _ in range(len(x)):
            x = affine(x, 2.0, 0.0)
        return x, x.shape[1]

    fast = ks.jit(wrapper)
    for shape in ((2, 5), (3, 5), (2, 6), (2, 5)):
        agree(fast, wrapper, torch.ones(shape), device=device)
    assert len(fast.ops) == 3


def test_results_are_the_frameworks_own_tensors(device, reader):
    fast, x = ks.jit(affine_into), torch.ones(4, 6, device=device)
    out = torch.empty_like(x)
    assert [fast(x, out, 2.0, 0.0) is out for _ in range(2)] == [True, True]
    fast = ks.jit(lambda x: (affine(x.T, 2.0, 0.0), x[1:]))
    for _ in range(2):
        fresh, view = fast(x)
        assert fresh.stride() == (1, 6) and fresh.untyped_storage().resizable()
        assert view.data_ptr() == x[1:].data_ptr()


def test_autograd_hears_of_the_writes_that_it_would_hear_of(device):
    def wrapper(x, y):
        affine_into(x, x, 1.0, 1.0)
        y.zero_()

    fast, x, y = ks.jit(wrapper), torch.ones(3, device=device), torch.ones(3, device=device)
    for count in (1, 2):
        fast(x, y)
        assert (x._version, y._version) == (0, count)


@pytest.mark.runs_python
def test_past_the_limit_the_wrapper_runs(device, capfd):
    fast = ks.jit(max_variants=2)(one_block_sum)
    for width in (2, 4, 8, 16, 4):
        agree(fast, one_block_sum, torch.randn(3, width), device=device)
    assert len(fast.ops) == 2
    assert capfd.readouterr().err.count("limit of 2 variants") == 1


SHIFT = 1.0


def test_a_changed_global_captures_again_and_reset_forgets(device, monkeypatch):
    fast, x = ks.jit(lambda x: affine(x, 0.0, SHIFT)), torch.ones(2, device=device)
    assert fast(x)[0] == 1
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    assert (fast(x)[0], len(fast.ops)) == (5, 2)
    fast.reset()
    assert (fast(x)[0], len(fast.ops)) == (5, 1)


@pytest.fixture
def autocast():
    yield lambda on: torch.set_autocast_enabled("cuda", on)
    torch.set_autocast_enabled("cuda", False)


@pytest.mark.runs_python
def test_autocast_matters_only_to_code_that_asks(device, autocast):
    def asks(x):
        return affine(x, 1.0, 5.0 if torch.is_autocast_enabled("cuda") else 0.0)

    asking, blind, x = ks.jit(asks), ks.jit(affine), torch.zeros(2, device=device)
    for on in (True, False, True):
        autocast(on)
        assert (asking(x)[0], blind(x, 1.0, 2.0)[0]) == (5 * on, 2)
    assert python_calls(blind, x, 1.0, 2.0) == []


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], ["count"],
                 reset_to_zero=["total"])  # fmt: skip
@triton.jit
def count_kernel(x, total, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + index, index < count, 0.0)))


def test_tuning_changes_no_tensor_and_goes_by_powers_of_four(device):
    @ks.jit
    def add_up(x, total):
        count_kernel[lambda c: (triton.cdiv(len(x), c["BLOCK"]),)](x, total, len(x))

    for length, variants in ((100, 1), (256, 1), (65, 1), (1000, 2), (64, 3), (100, 3)):
        total = torch.full((1,), 7.0, device=device)
        add_up(torch.ones(length, device=device), total)
        assert (total.item(), len(add_up.ops)) == (length + 7, variants)


@pytest.fixture(params=["unwrapped", "exchange table"])
def reader(request):
    """Both ways in which the extension reads a tensor."""
    found = internals.unwrapped_functions()
    assert all(found)
    framework().unwrap(*(found if request.param == "unwrapped" else (0,) * len(found)))
    yield
    framework().unwrap(*found)


@pytest.mark.runs_python
def test_a_dense_argument_that_is_lazily_negated_is_not_read_as_plain(device, reader):
    fast, x = ks.jit(lambda x: x * 2), torch.ones(4, device=device)
    native = ks.compile(lambda x: x * 2, (x,), backends=["native"])
    for _ in range(2):
        assert fast(x).tolist() == native(x).tolist() == [2] * 4
    assert fast(torch._neg_view(x)).tolist() == [-2] * 4
    with pytest.raises(ks.Error, match="neg"):
        native(torch._neg_view(x))


def test_gradients_are_refused_but_a_function_may_give_them(device, reader):
    fast, x = ks.jit(affine, strict=True), torch.ones(3, device=device, requires_grad=True)

    def use():
        return fast(x, 2.0, 0.0)  # refused

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return fast(x, 2.0, 0.0)

        @staticmethod
        def backward(ctx, gradient):
            return fast(gradient.contiguous(), 2.0, 0.0)

    for count in (1, 2):
        with refused_at(use, "x needs a gradient"):
            use()
        Double.apply(x).sum().backward()
        assert x.grad.tolist() == [2 * count] * 3


@torch.no_grad()
def test_code_that_asks_for_requires_grad_gets_the_truth(device, reader):
    def wrapper(x, y):
        asked = (x, y, x[1:].view(-1, 1), x.detach()[1:], x.clone())
        return affine(y, 0.0, sum(2.0**i for i, t in enumerate(asked) if t.requires_grad))

    fast = ks.jit(wrapper)
    for flags, expected in (((0, 0), 0), ((1, 0), 5), ((0, 1), 2)) * 2:
        x, y = (torch.ones(3, device=device, requires_grad=bool(flag)) for flag in flags)
        assert fast(x, y)[0] == wrapper(x, y)[0] == expected
    assert len(fast.ops) == 3


def test_the_wrappers_own_exception_reaches_its_caller(device):
    @ks.jit
    def checked(x):
        if len(x) % 2:
            raise ValueError(f"{len(x)} is odd")
        return affine(x, 2.0, 0.0)

    assert checked(torch.ones(4, device=device)).sum() == 8
    with pytest.raises(ValueError, match=r"^5 is odd$"):
        checked(torch.ones(5, device=device))


def test_what_cannot_be_an_argument(device, reader):
    fast, x = ks.jit(affine, strict=True), torch.ones(4, device=device)
    fast(x[::2], 2.0, 0.0)
    bad = {
        "lazily negated": torch.ones(2, dtype=torch.complex64, device=device).conj().imag,
        "sparse": x.to_sparse(),
        "lazily conjugated": x.to(torch.complex64).conj(),
        "bits16": x.view(torch.bits16),
        "on device meta": x.to("meta"),
    }
    for cause, value in bad.items():
        with pytest.raises(ks.Error, match=f"test_jit.py:.*{cause}"):
            fast(value, 2.0, 0.0)
    with pytest.raises(ks.Error, match="missing 1 required positional argument: 'shift'"):
        fast(x, 2.0)
    with pytest.raises(ks.Error, match="takes the function that launches kernels"):
        ks.jit(sum_kernel)


def test_a_variant_does_not_outlive_emulation():
    fast, x = ks.jit(affine, strict=True), torch.ones(3)
    with ks.emulate():
        fast(x, 2.0, 0.0)
    with pytest.raises(ks.Error, match="must be on a CUDA device"):
        fast(x, 2.0, 0.0)


@ks.jit
def doubled(x):
    """Twice x."""
    return affine(x, 2.0, 0.0)


def test_it_passes_for_a_function():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert pickle.loads(pickle.dumps(doubled)) is copy.deepcopy(doubled) is doubled


def test_nothing_keeps_it_or_its_arguments_alive(device):
    fast, x = ks.jit(affine), torch.ones(3, device=device)
    results = [weakref.ref(fast(x, 2.0, 0.0)) for _ in range(2)]
    kept = weakref.ref(x)
    del x
    gc.collect()
    assert [ref() for ref in (kept, *results)] == [None] * 3
    kept = weakref.ref(fast)
    del fast
    gc.collect()
    assert kept() is None


def test_inside_a_capture_and_another_jit(device, kind):
    inner = ks.jit(affine_into)

    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(2, device=device))

        def forward(self, x):
            return doubled(x) + inner(self.count, self.count, 1.0, 1.0)

    model, x = Counter(), torch.ones(2, device=device)
    model(x)
    if kind == "model":
        run = compile_onnx(model, (x,))
        assert [run(x)[0].item() for _ in range(2)] == [4, 5]
        assert model.count[0] == 1
    else:
        outer = ks.jit(lambda x: doubled(doubled(x)))
        assert outer(x)[0] == ks.capture(outer, (x,))(x)[0] == 4
        assert len(outer.ops[0].summary()["variants"][0]["steps"]) == 2


def test_a_capture_leaves_other_threads_the_real_answers(emulated):
    def answers():
        return torch.cuda.device_count(), isinstance(torch.cuda.device(-1), torch.cuda.device)

    seen, real = [], answers()

    def wrapper(x):
        other = threading.Thread(target=lambda: seen.append((answers(), torch.cuda.is_available())))
        other.start()
        other.join()
        assert torch.cuda.is_available()
        return affine(x, 2.0, 0.0)

    ks.capture(wrapper, (torch.ones(2),))
    assert set(seen) == {(real, torch.cuda.is_available())}


def test_numpy_arrays_go_through_plain_dlpack(emulated):
    x, out = np.arange(6, dtype=np.float32), np.zeros(6, np.float32)
    result = doubled(x)
    assert isinstance(result, np.ndarray) and result.tolist() == (2 * x).tolist()
    assert ks.jit(affine_into)(x, out, 3.0, 0.0) is out and out.tolist() == (3 * x).tolist()
    with pytest.raises(ks.Error, match="negative stride"):
        doubled(x[::-1])
    out.flags.writeable = False
    with pytest.raises(ks.Error, match="writes y, which is immutable"):
        ks.jit(affine_into)(x, out, 3.0, 0.0)


def test_the_code_is_not_told_that_its_tensors_are_fake(device):
    def function(x):
        from torch._guards import detect_fake_mode

        fakes = torch._subclasses.fake_tensor
        modes = fakes.maybe_get_fake_mode(x), detect_fake_mode([x])
        return x + sum([is_fake(x * 2), fakes.is_fake(x), *map(bool, modes)])

    fast, x = ks.jit(function, strict=True), torch.ones(4, device=device)
    for _ in range(2):
        assert torch.equal(fast(x), x)
    assert len(fast.ops) == 1
