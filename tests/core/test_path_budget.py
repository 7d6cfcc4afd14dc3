"""The work of an export grows like its op, and stops early when it is past the budget."""

import collections
import itertools
import random

import pytest
import sympy
import torch
from support import Tally, agree, dim, export, refused_at
from sympy.core.relational import Relational

import kernship as ks
from kernship._native import SymbolKind
from kernship.symbolic.domain import Domain, Variable
from kernship.symbolic.functions import floor_div, mod
from kernship.testing.conformance.kernels import affine, affine_into

pytestmark = pytest.mark.usefixtures("emulated")

UNBOUNDED = 2**30


def capture(function, *highs, example=2, kind="op"):
    shapes = tuple({0: dim(f"n{i}", high)} for i, high in enumerate(highs))
    return export(kind, function, *(torch.randn(example) for _ in highs), dynamic_shapes=shapes)


@pytest.fixture
def work(monkeypatch):
    """Counts the comparisons that reach the solver."""
    counts, solve = collections.Counter(), Domain._solve

    def counted(self, region, boxes):
        parts = (part for condition in region for part in sympy.preorder_traversal(condition))
        counts["comparisons"] += sum(isinstance(part, Relational) for part in parts)
        return solve(self, region, boxes)

    monkeypatch.setattr(Domain, "_solve", counted)
    return counts


def counted_loop(x):
    y = torch.empty_like(x)
    for turn in range(len(x)):
        affine_into(y if turn else x, y, 0.5, turn)
    return y


def countdown(x):
    y, turn = torch.empty_like(x), 0
    while turn < len(x):
        affine_into(y if turn else x, y, 0.5, turn)
        turn += 1
    return y


@pytest.mark.parametrize("loop", [counted_loop, countdown])
def test_the_solver_works_no_more_for_each_launch_of_a_longer_loop(loop, work):
    per_launch = []
    for high in (6, 18):
        work.clear()
        op = capture(loop, high)
        per_launch.append(work["comparisons"] / sum(range(high + 1)))
    assert per_launch[1] <= per_launch[0]
    for n in range(1, 19):
        agree(op, loop, torch.randn(n))


def test_every_combination_of_independent_branches_is_right(kind):
    def wrapper(a, b, c):
        for turn, x in enumerate((a, b, c)):
            a = affine(a, 2, turn) if len(x) > 3 else affine(a, -1, turn)
        return a

    run = capture(wrapper, 1000, 1000, 1000, kind=kind)
    for sizes in itertools.product((3, 4), repeat=3):
        agree(run, wrapper, *map(torch.randn, sizes))


def test_branches_within_a_loop_over_a_size_are_right(kind):
    def wrapper(x, other):
        for turn in range(len(x)):
            x = affine(x, 2, 1) if len(other) % 3 == turn else affine(x, -1, turn)
        return x

    run = capture(wrapper, 3, 1000, kind=kind)
    for sizes in itertools.product((1, 2, 3), (1, 2, 3, 1000)):
        agree(run, wrapper, *map(torch.randn, sizes))


@pytest.mark.parametrize("example", [2, 100_000])
def test_a_loop_with_no_bound_stops_within_a_few_traces(example):
    turns = Tally()

    def wrapper(x):
        left = len(x)
        while left > 0:  # refused
            turns.add()
            left -= 1
        return affine(x, 1, 1)

    with refused_at(wrapper, "over 128 different paths.*KERNSHIP_MAX_PATHS"):
        capture(wrapper, UNBOUNDED, example=example)
    assert len(turns) < 4 * 128  # tracing the first 128 paths takes 8,256 turns


def test_a_count_with_too_many_values_is_refused_before_the_first_turn():
    turns = Tally()

    def wrapper(x):
        for _ in range(len(x)):  # refused
            turns.add()
        return affine(x, 1, 1)

    with refused_at(wrapper, "needs n0 as a plain number.*over 64 values"):
        capture(wrapper, UNBOUNDED, example=100_000)
    assert len(turns) == 0


def test_nested_loops_are_refused_in_the_second_trace():
    traces = Tally()

    def wrapper(x, other):
        traces.add()
        for _ in range(len(x)):
            for _ in range(len(other)):  # refused
                x = affine(x, 1, 1)
        return x

    with refused_at(wrapper, r"different paths.*followed by test_path_budget.py:\d+\."):
        capture(wrapper, 64, 64)
    assert len(traces) == 2


def test_many_independent_branches_name_their_line():
    traces = Tally()

    def wrapper(*inputs):
        traces.add()
        y = affine(inputs[0], 1, 1) if len(inputs[0]) % 2 else inputs[0]
        for x in inputs:
            if len(x) > 8:  # refused
                y = affine(y, 2, 1)
        return y

    with refused_at(wrapper, "different paths"):
        capture(wrapper, *[64] * 20)
    assert len(traces) < 10


def test_long_paths_are_refused_long_before_the_steps_are_spent(monkeypatch):
    launches = Tally()

    def wrapper(x):
        for _ in range(len(x)):  # refused
            for _ in range(10):
                launches.add()
                affine_into(x, x, 1, 1)
        return x

    monkeypatch.setenv("KERNSHIP_MAX_STEPS", "5000")
    with refused_at(wrapper, "over 5000 launches and PyTorch calls.*KERNSHIP_MAX_STEPS"):
        capture(wrapper, 64)
    assert len(launches) < 5000 / 20


def test_a_loop_that_never_ends_at_some_size_is_refused(monkeypatch):
    def wrapper(x):
        left = len(x)
        while left != 0:  # refused
            x, left = affine(x, 1, 1), left - 2
        return x

    monkeypatch.setenv("KERNSHIP_MAX_STEPS", "100")
    with refused_at(wrapper, "over 100 launches"):
        capture(wrapper, 4)


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_code_that_catches_everything_cannot_hide_the_refusal(caught):
    def wrapper(x):
        try:
            turns = len(range(len(x)))  # refused
        except caught:
            turns = 0
        return affine(x, 1, turns)

    with refused_at(wrapper, "as a plain number"):
        capture(wrapper, 1000)


def test_checks_that_fail_early_and_single_paths_cost_little_of_the_budget(monkeypatch):
    def straight(x):
        for _ in range(20):
            affine_into(x, x, 0.5, 1)
        return x

    def checked(x):
        for size in range(3, 13):
            assert len(x) != size
        return straight(x)

    monkeypatch.setenv("KERNSHIP_MAX_STEPS", "30")
    agree(capture(checked, 64), checked, torch.randn(13))
    monkeypatch.setenv("KERNSHIP_MAX_STEPS", "1")
    agree(capture(straight, 64), straight, torch.randn(13))


def test_the_limit_on_paths_is_exact(monkeypatch):
    monkeypatch.setenv("KERNSHIP_MAX_PATHS", "4")
    agree(capture(countdown, 4), countdown, torch.randn(4))
    with pytest.raises(ks.Error, match="over 4 different paths"):
        capture(countdown, 5)


def test_more_paths_allow_more_values_of_a_plain_number(monkeypatch):
    def wrapper(x):
        return affine_into(x, x, 1, len(range(len(x))) % 3)

    with pytest.raises(ks.Error, match="over 64 values"):
        capture(wrapper, 65)
    monkeypatch.setenv("KERNSHIP_MAX_PATHS", "130")
    op = capture(wrapper, 65)
    for n in range(1, 66):
        agree(op, wrapper, torch.randn(n))


@pytest.mark.parametrize("name", ["KERNSHIP_MAX_PATHS", "KERNSHIP_MAX_STEPS"])
@pytest.mark.parametrize("text", ["0", "-3", "many"])
def test_a_limit_must_be_a_positive_integer(name, text, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(ks.Error, match=f"{name} must be a positive integer, got '{text}'"):
        capture(countdown, 4)


def two_sizes(low, high):
    domain = Domain()
    return domain, *(domain.add(Variable(name, SymbolKind.Size, low, high)) for name in "nm")


@pytest.mark.parametrize("seed", range(4))
def test_a_union_holds_exactly_the_calls_of_its_regions(seed):
    rng, (domain, n, m) = random.Random(seed), two_sizes(0, 5)
    subjects = [n, m, n - 2, 2 * n, 3 - m, n * m, mod(n, 3), floor_div(n, m)]
    points = [{n: a, m: b} for a in range(6) for b in range(6)]

    def condition():
        compare = rng.choice([sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge])
        sides = [rng.choice(subjects), rng.choice([m, *map(sympy.Integer, range(5))])]
        return compare(*rng.sample(sides, 2), evaluate=False)

    for _ in range(40):
        pool = [condition() for _ in range(4)]
        regions = [
            [rng.choice([c, sympy.Not(c)]) for c in rng.sample(pool, rng.randint(2, 4))]
            for _ in range(rng.randint(5, 8))
        ]
        union = domain.union(regions)
        for point in points:
            inside = any(domain.contains(region, point) for region in regions)
            assert domain.contains([union], point) == inside, (regions, point)


def test_the_union_of_a_grid_of_regions_is_short():
    domain, n, m = two_sizes(1, 20)
    grid = [(sympy.Eq(n, a), sympy.Eq(2 * m, 2 * b)) for a in range(5, 21) for b in range(1, 21)]
    assert domain.text(domain.union(grid)) == "5 <= n"
