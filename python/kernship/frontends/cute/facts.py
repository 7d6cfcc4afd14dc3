"""Questions about sizes during one call.

A proof only ever shortens an expression. Whatever decides the outcome is a branch of the trace, so
the rerun with plain integers comes out the same.
"""

from typing import Any

import sympy
import torch

from ...symbolic.functions import Expr
from ..recorder import Recorder


class CuteFacts:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._taken: list[Expr] = []

    def proves(self, condition: Any) -> bool:
        if not isinstance(condition, torch.SymBool):
            return bool(condition)
        return self.recorder.domain.proves(self.recorder.expr(condition), self._taken)

    def simplified(self, condition: Any) -> Any:
        """A plain bool where the condition cannot vary."""
        if not isinstance(condition, torch.SymBool):
            return condition
        if self.proves(condition):
            return True
        return False if self.proves(torch.sym_not(condition)) else condition

    def branch(self, condition: Any) -> bool:
        if not isinstance(condition := self.simplified(condition), torch.SymBool):
            return bool(condition)
        holds, expr = bool(condition), self.recorder.expr(condition)
        self._taken.append(expr if holds else sympy.Not(expr))
        return holds

    def require(self, condition: Any, complaint: str) -> None:
        """Not a refusal: the op leaves out these sizes, with this reason, and serves the rest."""
        if not self.branch(condition):
            raise ValueError(complaint)

    def same(self, a: Any, b: Any) -> bool:
        """Whether two numbers or conditions are written alike."""
        return bool(self.recorder.expr(a) == self.recorder.expr(b))
