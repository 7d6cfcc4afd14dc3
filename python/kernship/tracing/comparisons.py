"""Chooses whether a comparison of symbolic numbers gives the user's code a SymBool or a bool.

A SymBool needs no branch if it only goes to a kernel. But `flag is True` is false for every
SymBool, and no method is called that could record the question.
"""

import dis
import functools
import types
import weakref
from typing import Any

import torch

from ..errors import is_library_file, is_user_file

_IDENTITY_FUNCTIONS = {"is_", "is_not", "id"}


@functools.lru_cache(maxsize=8192)
def _identity_operands(code: types.CodeType) -> frozenset[str | None]:
    """For each `is` that may have a bool on its right: that global's name, or else None."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    found: set[str | None] = {None} if _IDENTITY_FUNCTIONS & {*code.co_names} else set()
    for end in (i - 1 for i, op in enumerate(ops) if op.opname == "IS_OP"):
        start = end
        while ops[start].opname == "LOAD_ATTR":
            start -= 1
        first = ops[start]
        if first.opname == "LOAD_GLOBAL":
            found.add(first.argval)
        elif first.opname != "LOAD_CONST" or type(first.argval) is bool:
            found.add(None)
    return frozenset(found)


def _may_tell_bools(code: types.CodeType, scope: dict[str, Any]) -> bool:
    """Whether the code may test a bool's identity, which `x.dtype is torch.half` does not."""
    return any(
        name is None or not isinstance(scope.get(name, type), type | types.ModuleType)
        for name in _identity_operands(code)
    )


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
