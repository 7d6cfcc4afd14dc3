"""Chooses the sets of facts for which a launch is compiled, so that together they serve any call.

Only speed hangs on this choice: each fact of a chosen set is then proved or guarded.
"""

import functools
from collections.abc import Iterator, Sequence

import sympy

from ...symbolic.functions import FALSE, TRUE, ZERO, Expr, divisible, free_symbols
from ..recorder import Recorder
from .arguments import Array
from .facts import MULTIPLE, Fact, Kind, candidates

type TileFacts = frozenset[Fact]


def plan(recorder: Recorder, arrays: Sequence[Array]) -> list[TileFacts]:
    """Fastest first: from what cuTile assumes at round sizes, to what holds in every call."""

    @functools.cache
    def occurs(condition: Expr) -> bool:
        if condition in (TRUE, FALSE):
            return condition is TRUE
        return recorder.nearest(condition, ZERO, 0) is not None

    every = {fact: fact.condition(recorder, arrays) for fact in candidates(recorder, arrays)}
    certain = frozenset(fact for fact, holds in every.items() if not occurs(sympy.Not(holds)))
    # A binary for a dynamic size of 1 would serve too few calls.
    doubtful = {
        fact: holds
        for fact, holds in every.items()
        if fact not in certain
        and fact.kind not in (Kind.UNIT_SIZE, Kind.UNIT_STRIDE)
        and occurs(holds)
    }

    def widens_access(fact: Fact) -> bool:
        unit = Fact(fact.array, Kind.UNIT_STRIDE, fact.dims)
        return fact.kind is not Kind.ROUND_SIZE or unit in certain

    # TMA needs round strides, but takes any sizes.
    of_layout = frozenset(fact for fact in doubtful if fact.kind is not Kind.ROUND_SIZE)
    # These ask nothing of outer sizes, so that each also serves an odd row count.
    useful = {fact: holds for fact, holds in doubtful.items() if widens_access(fact)}
    partial = _despite_one_odd_size(recorder, useful)
    extras = sorted(
        [frozenset(doubtful), frozenset(useful), of_layout, *partial],
        key=lambda facts: (-len(facts & of_layout), -len(facts)),
    )
    levels = [certain | s for s in extras if occurs(sympy.And(*(doubtful[fact] for fact in s)))]
    general = frozenset(fact for fact in certain if fact.kind is not Kind.ALIGNED)
    return [*dict.fromkeys([*levels, certain, general])]


def _despite_one_odd_size(recorder: Recorder, facts: dict[Fact, Expr]) -> Iterator[TileFacts]:
    domain, symbols = recorder.domain, sorted(free_symbols(facts.values()), key=str)
    for odd in symbols if len(symbols) > 1 else ():
        others = (divisible(symbol, MULTIPLE) for symbol in symbols if symbol != odd)
        premises = [*filter(domain.possible, others)]
        yield frozenset(
            fact
            for fact, holds in facts.items()
            if fact.kind is Kind.DISJOINT or domain.proves(holds, premises)
        )
