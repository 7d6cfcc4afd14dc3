"""Finds out which objects the user's code compares with `is`.

Python reports no such comparison. So before a line that has one runs, its operands are looked up
as the bytecode says, as far as that takes no more than variables, attributes and items.
"""

import builtins
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from ..errors import Site
from ..support.interrupts import running
from .state.code import LOCALS, Instructions, facts_of
from .state.snapshot import Snapshot
from .state.values import is_constant, same
from .state.watch import StateWatch

UNKNOWN = object()
"""An operand that cannot be found without running some of the code."""
_ASKING_BUILTINS = {"id", "eval", "exec"}  # `eval` and `exec` may run an `is` that we do not see
_BY_ADDRESS = {"__eq__", "__ne__", "__hash__", "__repr__"}  # in `object`, these use the address


class IdentityWatch:
    """Calls `report(left, right, site)` for each `is` in the functions that are added to it.

    Without `bools`, it need not report `is True` and `is False`.
    """

    def __init__(
        self, state: StateWatch, report: Callable[[object, object, Site], None], bools: bool
    ) -> None:
        self._state, self._report, self._bools = state, report, bools

    def add(self, code: types.CodeType) -> None:
        facts = facts_of(code)
        if facts.compares_identity or (self._bools and facts.compares_with_bool):
            self._state.watch_lines(code, self._on_line)
        if (
            _ASKING_BUILTINS & facts.globals
            or {"is_", "is_not"} & (facts.globals | facts.names)
            or ("object" in facts.globals and _BY_ADDRESS & facts.names)
        ):
            self._report(UNKNOWN, UNKNOWN, Site(code.co_filename, code.co_firstlineno))

    def finish(self, site: Site) -> None:
        """The run is over. Native code may have compared objects with a function from the state."""
        if self._state.snapshot.holds_identity_test:
            self._report(UNKNOWN, UNKNOWN, site)

    def _on_line(self, code: types.CodeType, line: int) -> None:
        for left, right in facts_of(code).identity_tests.get(line, ()):
            frame = running(code)
            self._report(_value(left, frame), _value(right, frame), Site(code.co_filename, line))


def may_confuse_tuples(left: Any, right: Any, state: Snapshot) -> bool:
    """Whether `left is right` may compare tuples, and come out otherwise for equal ones.

    A trace gets copies of the arguments' tuples, and a guard checks a tuple's items. It also checks
    that two variables which held one tuple still do, unless that is a constant or a dict's key.
    """
    kinds = {type(operand) for operand in (left, right) if operand is not UNKNOWN}
    if len(kinds) > 1 or not all(issubclass(kind, tuple) for kind in kinds):
        return False
    if left is UNKNOWN or right is UNKNOWN:
        return True
    if left is right:
        return id(left) not in state.objects or state.is_root(left)
    pairs = itertools.zip_longest(*map(tuple.__iter__, (left, right)))
    return not any(is_constant(pair) and not same(*pair) for pair in pairs)


def _value(operand: Instructions, frame: types.FrameType) -> object:
    stack: list[Any] = []
    for op in operand:
        if op.opname == "LOAD_CONST":
            stack.append(op.argval)
        elif op.opname in LOCALS:
            stack.append(frame.f_locals.get(op.argval, UNKNOWN))
        elif op.opname == "LOAD_GLOBAL":
            stack.append(frame.f_globals.get(op.argval, vars(builtins).get(op.argval, UNKNOWN)))
        elif op.opname == "LOAD_ATTR" and stack:
            stack.append(_attribute(stack.pop(), op.argval))
        elif op.opname == "BINARY_SUBSCR" and len(stack) > 1:
            key = stack.pop()
            stack.append(_item(stack.pop(), key))
        elif op.opname == "CALL" and op is operand[-1] and operand[0].argval == "type":
            return type
        else:
            return UNKNOWN
    return stack[0] if len(stack) == 1 else UNKNOWN


def _attribute(owner: object, name: str) -> object:
    if name in ("dtype", "device", "layout"):
        return None  # all that counts is that it is no tensor
    if name == "__class__":
        return type
    if isinstance(owner, torch.nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            if name in vars(owner).get(table, ()):
                return vars(owner)[table][name]
    value = inspect.getattr_static(owner, name, UNKNOWN)
    return UNKNOWN if hasattr(type(value), "__get__") else value


def _item(container: Any, key: Any) -> object:
    if isinstance(container, dict) and type(key) is str:
        return dict.get(container, key, UNKNOWN)
    if isinstance(container, list | tuple) and type(key) is int:
        return container[key] if -len(container) <= key < len(container) else UNKNOWN
    return UNKNOWN
