"""Joins many regions into few, in time that grows with their total length.

The paths of a loop have regions such as `n == 3`, `n == 4` and `n == 5`, and independent branches
give every combination of their conditions. The solver would need very long to find the short form
of such a union, although it can be read off the conditions.

Each condition is read as a set of values of one *subject*: `n - 3 > 0` says that `n` is 4 or more.
A condition of any other form is its own subject, with the values 0 and 1. Regions that differ in
only one subject are joined by uniting its values.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import sympy
from sympy.core.relational import Relational

from .functions import Expr, at_most, equal, hazards

type Spans = tuple[tuple[float, float], ...]  # inclusive ranges of integers, sorted and disjoint
type Box = dict[Expr, Spans]  # a region, as the values that each of its subjects may have

_ALL: Spans = ((-math.inf, math.inf),)
_FALSE: Spans = ((-math.inf, 0),)
_TRUE: Spans = ((1, math.inf),)


def joined(regions: Iterable[Sequence[Expr]], possible: Callable[[Expr], bool]) -> list[list[Expr]]:
    """Regions that hold the same calls as `regions`, and are usually far fewer.

    `possible` may say False of a condition only if no call meets it.
    """
    boxes = [box for box in map(_box, regions) if all(box.values())]
    count = math.inf
    while len(boxes) < count:
        count = len(boxes)
        # Later conditions come from inner branches, which have to be joined first.
        for subject in reversed(dict.fromkeys(s for box in boxes for s in box)):
            # Where a subject is undefined it has no value, so even all values leave calls out.
            if not any(map(possible, hazards(subject))):
                boxes = _joined_along(subject, boxes, possible)
    return [[_condition(*item) for item in box.items()] for box in boxes]


def _joined_along(subject: Expr, boxes: list[Box], possible: Callable[[Expr], bool]) -> list[Box]:
    groups: dict[frozenset[tuple[Expr, Spans]], list[Box]] = {}
    for box in boxes:
        rest = frozenset(item for item in box.items() if item[0] != subject)
        groups.setdefault(rest, []).append(box)
    result = []
    for group in groups.values():
        box = dict(group[0])
        if len(group) > 1:
            missing = _complement(span for item in group for span in item.get(subject, _ALL))
            # A value that no call has, such as an odd value of 2 * n, need not be left out.
            box[subject] = _complement(s for s in missing if possible(_condition(subject, (s,))))
        result.append({key: spans for key, spans in box.items() if spans != _ALL})
    return result


def _complement(spans: Iterable[tuple[float, float]]) -> Spans:
    """The integers that are in none of `spans`, which may overlap and be in any order."""
    gaps, start = [], -math.inf
    for low, high in sorted(spans):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, math.inf)) if start < math.inf else tuple(gaps)


def _box(region: Sequence[Expr]) -> Box:
    box: Box = {}
    for condition in itertools.chain.from_iterable(map(sympy.And.make_args, region)):
        subject, spans = _values(condition)
        if subject in box:
            spans = _complement((*_complement(spans), *_complement(box[subject])))
        box[subject] = spans
    return box


@functools.lru_cache(maxsize=4096)
def _values(condition: Expr) -> tuple[Expr, Spans]:
    """A condition's subject, and the values that the condition allows it."""
    if isinstance(condition, Relational):
        test = condition.reversed if condition.lhs.is_Integer else condition
        shift, subject = test.lhs.as_coeff_Add()
        if test.rhs.is_Integer and shift.is_Integer and subject.is_integer:
            bound, inf = int(test.rhs - shift), math.inf
            below, above = (-inf, bound - 1), (bound + 1, inf)
            spans: dict[str, Spans] = {
                "==": ((bound, bound),),
                "!=": (below, above),
                "<": (below,),
                ">": (above,),
                "<=": ((-inf, bound),),
                ">=": ((bound, inf),),
            }
            return subject, spans[test.rel_op]
    subject = min(condition, sympy.Not(condition), key=sympy.default_sort_key)
    return subject, _TRUE if subject == condition else _FALSE


def _condition(subject: Expr, spans: Spans) -> Expr:
    """The inverse of `_values`."""
    if not isinstance(subject, sympy.Expr):
        return subject if spans == _TRUE else sympy.Not(subject)
    if len(missing := _complement(spans)) == 1 and missing[0][0] == missing[0][1]:
        return sympy.Not(_condition(subject, missing))

    def within(low: float, high: float) -> Expr:
        if low == high:
            return equal(subject, sympy.Integer(low))
        lower = [at_most(low, subject)] if low > -math.inf else []
        return sympy.And(*lower, *([at_most(subject, high)] if high < math.inf else []))

    return sympy.Or(*itertools.starmap(within, spans))
