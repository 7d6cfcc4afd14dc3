"""A size that the user's code makes a key of is a plain int there, or is not there at all."""

import collections
import contextlib
import weakref

import pytest
import torch

import kernship as ks

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.runs_python]


class Recent(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > 2:
            self.popitem(last=False)


class Factor(float):
    """A number that can be held weakly."""


FACTORS = [Factor(n) for n in range(9)]


def fills(table, n):
    if n not in table:
        table[n] = FACTORS[n]
    return table[n]


def fills_by_pair(table, n):
    return table.setdefault((n, "rows"), n * 2)


def moves_to_the_end(table, n):
    table[n] = table.pop(n, FACTORS[n])
    return table[n]


def fills_if_in_a_set(table, n):
    return fills(table, n) if n in {3, 4} else 1


def adds(members, n):
    members.discard(n)
    members.add(n)
    return 2


CASES = [
    (collections.OrderedDict, fills),
    (collections.OrderedDict, fills_by_pair),
    (collections.OrderedDict, moves_to_the_end),
    (Recent, fills),
    (dict, moves_to_the_end),
    (lambda items: collections.defaultdict(int, items), moves_to_the_end),
    (collections.Counter, fills),
    (weakref.WeakValueDictionary, fills_if_in_a_set),
    (set, adds),
]


def made(kind, use):
    table = kind({3: FACTORS[7], 6: FACTORS[8]})
    return table, lambda x: x * float(use(table, len(x)))


@pytest.mark.parametrize(("kind", "use"), CASES)
def test_jit(kind, use):
    def history(wrap):
        table, function = made(kind, use)
        call = wrap(function)
        results = [call(torch.ones(n)).tolist() for n in (3, 4, 4)]
        return results, repr([*table] if kind is set else [*table.items()])

    assert history(ks.jit) == history(lambda function: function)


@pytest.mark.parametrize(("kind", "use"), CASES)
def test_export(kind, use):
    (table, function), (_, plain) = made(kind, use), made(kind, use)
    calls, sizes = [function], ({0: torch.export.Dim("n", min=3, max=4)},)
    with contextlib.suppress(ks.Error):
        calls.insert(0, ks.capture(function, (torch.ones(3),), sizes))
    assert "SymInt" not in repr([*map(type, table)]) and repr([*table][:2]) == "[3, 6]"
    for call in calls:
        for n in (3, 4):
            assert call(torch.ones(n)).tolist() == plain(torch.ones(n)).tolist()
