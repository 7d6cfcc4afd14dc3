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
