"""Values that are the same but for the sign of their zeros.

Adding a mask of zeros turns -0.0 into 0.0, so `x + mask` is not `x`. But a softmax cannot tell.
"""

from .algebra import Algebra
from .values import NEGATIVE_ZERO, OpaqueTensor, Pattern, Selection, TensorValue, places_of, whole

# Given zeros of the other sign, these operators change at most the sign of a zero result.
PASSING_IT_ON = frozenset(
    {"add", "sub", "rsub", "mul", "neg", "where", "masked_fill", "maximum", "minimum", "_to_copy"}
)


class ZeroSigns:
    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._simpler: dict[OpaqueTensor, TensorValue] = {}

    def note(self, result: OpaqueTensor, simpler: TensorValue) -> None:
        """`result` is `simpler`, but for the sign of its zeros."""
        self._simpler[result] = self._algebra.expanded(self.ignored(simpler), result.sizes)

    def ignored(self, value: TensorValue) -> TensorValue:
        """The simplest known value that differs from `value` at most in the sign of zeros."""
        if isinstance(value, Pattern):
            return self._algebra.formulas.combined(
                lambda x: 0.0 if x is NEGATIVE_ZERO else x, [value], value.sizes, value.dtype
            )
        if isinstance(value, Selection) and (simpler := self._simpler.get(value.base)):
            if value == whole(value.base):
                return simpler
            selected = self._algebra.taken(simpler, *places_of(value))
            return self._algebra.reshaped(selected, value.sizes)
        return value
