"""The operators that the trace of a model records whole."""

from typing import Any

from ..lowering.supported import LoweredOperators
from .listed import table


class OnnxOperators(LoweredOperators):
    """All that a kernship node can run, and the composite operators on the list, such as linear."""

    def supports(self, operator: Any) -> bool:
        return operator in table.BY_OPERATOR or super().supports(operator)
