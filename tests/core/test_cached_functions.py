"""Functions under `lru_cache` give captured code, and all later code, what they give in Python."""

import functools
import random
import types

import pytest
import torch
import triton
from support import ROWS, python_calls, refused_at

import kernship as ks
from kernship.testing.conformance.kernels import affine, affine_into

STATE = types.SimpleNamespace(factor=1)


@functools.cache
def scale(n):
    return STATE.factor * n


@functools.lru_cache(3)
def recent(n, shift=0):
    return STATE.factor * n + shift


@functools.cache
def nested(n):
    return scale(n) + 1


@functools.cache
def settings(n):
    return {"scale": STATE.factor * n, "config": triton.Config({"BLOCK": 64})}


@functools.cache
def closure(n):
    value = STATE.factor * n
    return lambda: value


@functools.lru_cache
def block(n):
    return max(triton.next_power_of_2(n), 16)


@pytest.fixture(autouse=True)
def fresh(emulated):
    reset()


def reset():
    STATE.factor = 1
    for cached in (scale, recent, nested, settings, closure, block):
        cached.cache_clear()


def scaled(x):
    return affine(x, 1.0 * scale(x.shape[0]), 0.0)


def first(function, n, *rest):
    return function(torch.ones(n), *rest)[0].item()


def test_an_entry_outlasts_the_state_that_it_was_made_from():
    fast = ks.jit(scaled, strict=True)
    assert [first(fast, n) for n in (4, 5, 6, 5)] == [4, 5, 6, 5]
    assert (len(fast.ops), scale.cache_info().currsize) == (1, 3)
    assert "__call__" not in python_calls(fast, torch.ones(6))
    STATE.factor = 10
    assert [first(fast, n) for n in (7, 4, 8, 4)] == [70, 4, 80, 4]
    assert [*map(scale, (2, 5, 6))] == [20, 5, 6]


def by_number(x, given):
    return affine(x, 1.0 * recent(given["k"], shift=1), 0.0)


def by_constant(x, given):
    return affine(x, 1.0 * recent(2), 0.0)


def by_size(x, given):
    return affine(x, 1.0 * recent(len(x)), 0.0)


def through_another(x, given):
    return affine(x, 1.0 * nested(len(x)), 0.0)


def in_a_dict(x, given):
    return affine(x, 1.0 * settings(len(x))["scale"], 0.0)


@pytest.mark.parametrize("function", [by_number, by_constant, by_size, through_another, in_a_dict])
def test_random_calls_and_changes(function):
    def history(call):
        reset()
        rng, seen = random.Random(1), []
        for step in range(60):
            n = rng.randint(2, 6)
            STATE.factor = 1 + step // 30
            if rng.random() < 0.5:
                seen.append(first(call, n, {"k": n + 1}))
            else:
                seen.append(rng.choice([recent, recent, scale])(n))
        return seen, [f.cache_info().currsize for f in (scale, recent, nested, settings)]

    assert history(ks.jit(function, strict=True)) == history(function)


def test_a_captured_call_keeps_its_entry_from_being_dropped():
    fast = ks.jit(by_constant, strict=True)
    for n in range(2, 5):
        recent(n)
    for _ in range(2):  # the first call captures
        recent(3), recent(4), first(fast, 4, {})
    STATE.factor = 10
    assert [*map(recent, (5, 2, 3))] == [50, 2, 30]


def test_a_result_that_cannot_be_compared():
    fast = ks.jit(lambda x: affine(x, 1.0 * closure(len(x))(), 0.0), strict=True)
    assert [first(fast, n) for n in (4, 5)] == [4, 5]
    STATE.factor = 10
    assert [first(fast, n) for n in (4, 6)] == [4, 60]


def test_tensors_as_keys():
    weights, width = [torch.ones(2), torch.ones(3)], functools.lru_cache(lambda w: w.shape[0])
    assert [*map(width, weights)] == [2, 3]
    fast = ks.jit(lambda x: affine(x, 1.0 * width(weights[0]) * width(weights[1]), 0), strict=True)
    assert [first(fast, n) for n in (4, 4, 5)] == [6] * 3


def test_arithmetic_on_sizes_costs_a_call_nothing():
    fast = ks.jit(lambda x: affine_into(x, torch.empty_like(x), 2.0, 0.0, block(len(x))))
    assert [first(fast, n) for n in (5, 6)] == [2, 2]
    assert not python_calls(fast, torch.ones(7))


def test_under_torch_compile():
    fast = ks.jit(scaled, strict=True)
    compiled = torch.compile(lambda x: fast(x), backend="eager", dynamic=True, fullgraph=True)
    scale(6)
    STATE.factor = 10
    assert [first(compiled, n) for n in (4, 5, 6)] == [40, 50, 6]
    STATE.factor = 100
    assert scale(5) == 50


def test_an_export_has_the_entries_that_the_cache_had():
    scale(6)
    STATE.factor = 10
    scale(7)
    op = ks.capture(scaled, (torch.ones(4),), ROWS)
    assert [first(op, n) for n in (4, 6, 7, 9)] == [40, 6, 70, 90]
    assert scale.cache_info().currsize == 2


def changes_the_result(x):
    chosen = settings(len(x))  # refused
    chosen["scale"] += 1
    return affine(x, 1.0 * chosen["scale"], 0.0)


@pytest.mark.runs_python
def test_a_change_to_a_cached_result():
    with refused_at(changes_the_result, "gets from the cache of settings"):
        ks.capture(changes_the_result, (torch.ones(4),), ROWS)
    fast = ks.jit(changes_the_result)
    assert [first(fast, 4) for _ in range(3)] == [5, 6, 7]


def takes_from_the_result(x):
    return x * settings(len(x)).pop("scale", 1)


def flips_a_flag(x):
    chosen = settings(3)
    factor, chosen["scale"] = chosen["scale"], 1
    return x * factor


def changes_the_result_for_a_while(x):
    chosen = settings(len(x))
    old, chosen["scale"] = chosen["scale"], 9
    factor, chosen["scale"] = settings(len(x))["scale"], old
    return x * factor


@pytest.mark.runs_python
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (takes_from_the_result, [2, 1, 3]),
        (flips_a_flag, [3, 1, 1]),
        (changes_the_result_for_a_while, [9, 9, 9]),
    ],
)
def test_a_change_to_a_new_entry(function, expected):
    fast = ks.jit(function)
    assert [first(fast, n) for n in (2, 2, 3)] == expected


@pytest.mark.runs_python
def test_a_flag_in_a_cached_class():
    single = functools.cache(type("Single", (), {"factor": 2}))

    def function(x):
        factor, single().factor = single().factor, 3
        return x * factor

    fast = ks.jit(function)
    assert [first(fast, 2) for _ in range(3)] == [2, 3, 3]


@pytest.mark.runs_python
def test_a_call_that_pushes_out_an_entry_that_it_used():
    recent(4)
    STATE.factor = 10
    fast = ks.jit(lambda x: x * (recent(len(x) + 2) + recent(1) + recent(2) + recent(3)))
    assert [first(fast, 2) for _ in range(2)] == [64, 100]


def up_to_a_limit(n):
    if n > 6 // STATE.factor:
        raise ValueError
    return STATE.factor * n


def catching(cached):
    def function(x):
        try:
            return x * cached(len(x))
        except ValueError:
            return x * 0

    return function


@pytest.mark.runs_python
def test_a_function_that_raises_where_it_has_no_entry():
    function = catching(functools.cache(up_to_a_limit))
    fast = ks.jit(function)
    assert [first(fast, n) for STATE.factor, n in [(1, 5), (2, 7), (2, 5)]] == [5, 0, 5]
    op = ks.capture(function, (torch.ones(4),), ROWS)
    assert [first(op, n) for n in (3, 4, 5, 6)] == [6, 0, 5, 0]


def two_sizes(cached):
    return lambda x: x * (cached(len(x) + 1) + 100 * cached(len(x)))


def a_size_between_constants(cached):
    return lambda x: x * (cached(2) + 100 * cached(len(x)) + 10000 * cached(3))


@pytest.mark.runs_python
@pytest.mark.parametrize("seed", range(12, 18))
def test_random_histories_of_small_caches(seed):
    def history(wrap):
        rng, seen = random.Random(seed), []
        STATE.factor = 1
        make = (two_sizes, a_size_between_constants, catching)[seed % 3]
        body = up_to_a_limit if make is catching else scale.__wrapped__
        cached = functools.lru_cache(rng.choice([1, 2, 3, 4, 5, None]))(body)
        call = wrap(make(cached))
        for _ in range(24):
            n, action = rng.randint(2, 5), rng.random()
            if action < 0.2:
                STATE.factor = 3 - STATE.factor
            elif action < 0.25:
                cached.cache_clear()
            else:
                seen.append(first(call if action < 0.7 else catching(cached), n))
        return seen

    assert history(ks.jit) == history(lambda function: function)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attribute = functools.cache(lambda n: n * 4)
        enclosed = functools.cache(lambda n: n * 5)
        self.closure = lambda n: enclosed(n)

    @staticmethod
    @functools.cache
    def static(n):
        return n

    @classmethod
    @functools.cache
    def of_class(cls, n):
        return n * 2

    @functools.cache  # noqa: B019
    def method(self, n):
        return n * 3

    def forward(self, x):
        n = len(x)
        total = self.static(n) + self.of_class(n) + self.method(n)
        return x * (total + self.attribute(n) + self.closure(n))


def test_sizes_vary_wherever_the_function_is_kept():
    layer, before = Layer(), dict(vars(Layer))
    fast, op = ks.jit(layer, strict=True), ks.capture(layer, (torch.ones(4),), ROWS)
    assert [first(call, n) for call in (fast, op) for n in (3, 5)] == [45, 75] * 2
    assert len(fast.ops) == 1 and vars(Layer) == before
    assert type(layer.attribute) is type(layer.closure.__closure__[0].cell_contents) is type(scale)


def test_a_function_in_a_list_gets_plain_sizes():
    functions = [scale]
    fast = ks.jit(lambda x: x * functions[0](len(x)), strict=True)
    assert [first(fast, n) for n in (3, 5)] == [3, 5]


def test_code_that_stores_a_cached_function():
    chosen = {}

    def function(x):
        return x * chosen.setdefault("scale", scale)(len(x))

    op = ks.capture(function, (torch.ones(4),))
    assert chosen.pop("scale") is scale
    fast = ks.jit(function, strict=True)
    assert [first(call, 4) for call in (op, fast, fast)] == [4] * 3
    assert chosen["scale"] is scale
