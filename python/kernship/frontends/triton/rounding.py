"""Whether a constexpr can become a run-time value without changing a division.

Constexprs divide as Python does, rounding down; run-time integers round toward zero.
"""

import operator
from collections.abc import Callable, Mapping, Sequence

import sympy

from ...symbolic.domain import Domain, Region
from ...symbolic.functions import Expr, at_most, floor_div, mod
from .internals import Operation

_DIVISIONS = {"arith.divsi": floor_div, "arith.remsi": mod}
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": sympy.Min,
    "arith.maxsi": sympy.Max,
    "arith.extsi": operator.pos,
    **_DIVISIONS,
}


def divides_alike(
    operations: Sequence[Operation], promoted: Mapping[int, Expr], domain: Domain, region: Region
) -> bool:
    """Whether every division of former constexprs provably has operands that are not negative.

    The two ways of rounding agree then. `promoted` maps the id of each IR value that was a
    constexpr to its expression.
    """
    # The IR values that would have been folded at compile time, each with its expression, or with
    # None if that is not known.
    folded: dict[int, Expr | None] = dict(promoted)
    for op in operations:
        if op.integer is not None:
            folded[op.results[0]] = sympy.Integer(op.integer)
    for op in operations:
        if (
            not op.name.startswith("arith.")
            or not op.operands
            or not set(op.operands) <= folded.keys()
        ):
            continue
        operands = [folded[operand] for operand in op.operands]
        known = op.name in _ARITHMETIC and None not in operands
        if op.name in _DIVISIONS and not (
            known and all(domain.proves(at_most(0, x), region) for x in operands)
        ):
            return False
        folded[op.results[0]] = _ARITHMETIC[op.name](*operands) if known else None
    return True
