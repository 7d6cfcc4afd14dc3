"""Finds the arithmetic on a `float` argument that would be an int's if a call passed an int.

An op computes it with doubles in either case. Those differ from ints in having a zero with a sign,
as in `-k`, and in rounding large values.
"""

from collections.abc import Collection

import sympy

from ..errors import user_site
from ..ir.events import IntegerLimits
from ..symbolic.functions import Expr

_KEEP_INTEGERS = {"add", "sub", "mul", "floordiv", "mod", "pow", "neg", "pos", "abs"}
_EXACT = 2**52  # a double holds the sum of two such ints
# The least and the greatest magnitude of an int that gives the same result as the float.
_SMALL, _NONZERO, _NONE = (0, _EXACT), (1, _EXACT), (1, 0)


class WholeNumbers:
    """Follows the run-time floats of one trace, and notes in `limits` which ints will do."""

    def __init__(self, floats: Collection[sympy.Symbol]) -> None:
        self._floats, self._whole = floats, set[Expr](floats)
        self.limits: IntegerLimits = {}

    def note(self, name: str, result: Expr, *operands: Expr) -> None:
        """The user's code has got a float from the function of this name in `operator`."""
        if name in _KEEP_INTEGERS and all(x.is_integer or x in self._whole for x in operands):
            self._whole.add(result)
            for symbol in result.free_symbols.intersection(self._floats):
                self.limits.setdefault((symbol, self._magnitudes(name, operands)), user_site())

    def _magnitudes(self, name: str, operands: Collection[Expr]) -> tuple[int, int]:
        if name in ("floordiv", "mod"):
            return _NONE
        if name not in ("neg", "mul") or any(x.is_integer and x.is_positive for x in operands):
            return _SMALL
        # A product is no zero if each factor is an argument or a constant that is none.
        is_plain = all(x in self._floats or (x.is_Integer and x != 0) for x in operands)
        return _NONZERO if is_plain else _NONE
