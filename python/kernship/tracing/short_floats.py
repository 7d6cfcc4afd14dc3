"""Finds where it matters that a call gives a `float` argument as a float32 or float16 of NumPy's.

Eager then computes in that precision, and an op with doubles. A float32 differs only in its last
digit, unless that digit decides a comparison or a rounding, as in `int(np.float32(0.7) * 10)`.
"""

from collections.abc import Collection

import numpy as np
import sympy

from ..errors import Site, user_site
from ..symbolic.functions import Expr


class ShortFloats:
    """Follows the run-time floats of one trace, and notes which classes each must not have."""

    def __init__(self, floats: Collection[sympy.Symbol]) -> None:
        self._floats = floats
        self.refused: dict[tuple[sympy.Symbol, type], Site] = {}

    def computed(self, result: Expr) -> None:
        self._refuse(result, np.float16)

    def rounded(self, number: Expr) -> None:
        """The code makes an integer of this number."""
        if not number.is_Symbol:
            self._refuse(number, np.float16, np.float32)

    def compared(self, number: Expr, other: object) -> None:
        """NumPy rounds the other operand to the precision of its own."""
        self.rounded(number)
        for kind in (np.float16, np.float32):
            with np.errstate(over="ignore"):
                if not (isinstance(other, int | float) and float(kind(other)) == other):
                    self._refuse(number, kind)

    def _refuse(self, number: Expr, *kinds: type) -> None:
        for symbol in number.free_symbols.intersection(self._floats):
            for kind in kinds:
                self.refused.setdefault((symbol, kind), user_site())
