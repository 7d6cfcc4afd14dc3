"""Chooses whether a comparison of symbolic numbers gives the user's code a SymBool or a bool.

A SymBool needs no branch if it only goes to a kernel. But `flag is True` is false for every
SymBool, and no method is called that could record the question.
"""

import types
import weakref
from typing import Any

import torch

from ..errors import is_library_file, is_user_file
from .state.code import Instructions, facts_of

_IDENTITY_FUNCTIONS = {"is_", "is_not", "id"}


def _may_tell_bools(code: types.CodeType, scope: dict[str, Any]) -> bool:
    """Whether the code may test a bool's identity, which `x.dtype is torch.half` does not."""
    tests = facts_of(code).identity_tests.values()
    return not _IDENTITY_FUNCTIONS.isdisjoint(code.co_names) or any(
        _may_be_bool(right, scope) for line in tests for _, right in line
    )


def _may_be_bool(operand: Instructions, scope: dict[str, Any]) -> bool:
    if not operand or any(op.opname != "LOAD_ATTR" for op in operand[1:]):
        return True
    first = operand[0]
    if first.opname == "LOAD_GLOBAL":
        return not isinstance(scope.get(first.argval, type), type | types.ModuleType)
    return first.opname != "LOAD_CONST" or type(first.argval) is bool


class Comparisons:
    """Gives bools to the files in `plain`, and to all the user's code once some may tell them.

    A file is added to `plain` if it was given a SymBool too early. The trace must then be repeated.
    """

    def __init__(self, plain: set[str]) -> None:
        self._plain, self._all_plain = plain, False
        self._given: list[tuple[weakref.ref[torch.SymBool], str]] = []

    def on_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """One of the user's functions starts for the first time."""
        if self._all_plain or is_library_file(code.co_filename):
            return
        if _may_tell_bools(code, scope):
            self._all_plain = True
            self._plain.update(file for flag, file in self._given if flag() is not None)

    def given(self, result: Any, caller: types.FrameType) -> Any:
        """What the code in `caller` gets for `result`."""
        file = caller.f_code.co_filename
        if not isinstance(result, torch.SymBool) or not is_user_file(file):
            return result
        if file in self._plain:
            return bool(result)
        if is_library_file(file):  # its comparisons are the conditions of its launches
            return result
        if self._all_plain:
            return bool(result)
        self._given.append((weakref.ref(result), file))
        return result
