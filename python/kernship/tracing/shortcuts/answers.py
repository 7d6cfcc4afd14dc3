"""Answers `torch.compiler.is_compiling()` for the code that `ks.jit` traces.

The answer is the true one, so that the trace does what the plain call does. But libraries test a
tensor's contents to choose a shortcut or to check an input, and leave that out for a compiler:

    if not torch.compiler.is_compiling() and mask.all():
        mask = None

An op cannot make such a test. So if a function asks, and then tests a tensor, the code is traced
again. That one question is then answered with yes, and `shortcut_proof` checks that.
"""

import sys
import traceback
from types import CodeType

import torch

from ...errors import Error, Site, UnsupportedError, is_user_file, user_site
from ...support.interrupts import outwards
from ...support.patching import Patches


class TensorTestError(UnsupportedError):
    """The traced code has a condition on a tensor's contents."""


class CompilingAnswers:
    """The answers for all traces of one capture.

    A question is known by a function and the offset of a call in it, which may ask through helpers.
    """

    def __init__(self) -> None:
        self.misled: set[Site] = set()  # the lines of the functions that have been told yes
        self._affirmed: set[tuple[CodeType, int]] = set()
        self._denied: dict[CodeType, int] = {}  # the latest such question of each function

    def install(self, patches: Patches, told: list[Site]) -> dict[int, object]:
        """Each line that is told yes is added to `told`.

        Returns the replacement by the id of the original, for code that has imported it by name.
        """
        true_answer = torch.compiler.is_compiling

        def is_compiling() -> bool:
            frames = (f for f in outwards(sys._getframe()) if is_user_file(f.f_code.co_filename))
            calls = [(frame.f_code, frame.f_lasti) for frame in frames]
            for depth, call in enumerate(calls, 1):
                if call in self._affirmed:
                    self.misled.update(*(_lines_of(code) for code, _ in calls[:depth]))
                    told.append(user_site())
                    return True
            self._denied.update(calls)
            return true_answer()

        self._denied.clear()
        patches.set_confined(torch.compiler, "is_compiling", is_compiling)
        return {id(true_answer): torch.compiler.is_compiling}

    def reconsider(self, error: Error) -> bool:
        """Change the answer that may have led to this error. False if there is none."""
        if not isinstance(error, TensorTestError):
            return False
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        tester = next((code for code in reversed(codes) if is_user_file(code.co_filename)), None)
        if tester not in self._denied:
            return False
        self._affirmed.add((tester, self._denied.pop(tester)))
        return True


def _lines_of(code: CodeType) -> set[Site]:
    return {Site(code.co_filename, line) for _, _, line in code.co_lines() if line}
