"""Finds out which objects the user's code compares with `is`.

Python reports no such comparison. So before a line that has one runs, its operands are looked up
as the bytecode says, as far as that takes no more than variables, attributes and items.
"""

import builtins
import dis
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import Site
from ..support.interrupts import running
from .state.code import facts_of
from .state.watch import StateWatch

UNKNOWN = object()
"""An operand that cannot be found without running some of the code."""

type _Operand = Sequence[dis.Instruction]

_VARIABLES = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF")


class IdentityWatch:
    """Calls `report(left, right, site)` for each `is` in the functions that are added to it."""

    def __init__(self, state: StateWatch, report: Callable[[object, object, Site], None]) -> None:
        self._state, self._report = state, report

    def add(self, code: types.CodeType) -> None:
        facts = facts_of(code)
        if facts.compares_identity or _compares_with_bool(code):
            self._state.watch_lines(code, self._on_line)
        if "id" in facts.globals or {"is_", "is_not"} & (facts.globals | facts.names):
            self._report(UNKNOWN, UNKNOWN, Site(code.co_filename, code.co_firstlineno))

    def _on_line(self, code: types.CodeType, line: int) -> None:
        for left, right in _comparisons(code, code.co_firstlineno).get(line, ()):
            frame = running(code)
            self._report(_value(left, frame), _value(right, frame), Site(code.co_filename, line))


@functools.lru_cache(maxsize=1024)
def _comparisons(code: types.CodeType, _line: int) -> dict[int, list[tuple[_Operand, _Operand]]]:
    """The instructions for the operands of each `is`, by line. An empty operand is unknown."""
    ops = [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "NOP")]
    lines = [(op.positions and op.positions.lineno) or 0 for op in ops]
    found: dict[int, list[tuple[_Operand, _Operand]]] = {}
    for end in (i for i, op in enumerate(ops) if op.opname == "IS_OP"):
        stores = (op for op, line in zip(ops, lines, strict=True) if line == lines[end])
        stored = {op.argval for op in stores if op.opname.startswith("STORE_")}
        right = _last_operand(ops, end)
        left = _last_operand(ops, end - len(right)) if right else ()
        # What the line itself assigns, such as the variable of a comprehension, has no value yet.
        left, right = (
            () if any(op.argval in stored for op in operand if op.opname in _VARIABLES) else operand
            for operand in (left, right)
        )
        found.setdefault(lines[end], []).append((left, right))
    return found


def _compares_with_bool(code: types.CodeType) -> bool:
    """Whether it has `is True` or `is False`, which tell NumPy's bools from Python's."""
    if bool not in map(type, code.co_consts):
        return False
    lines = _comparisons(code, code.co_firstlineno).values()
    return any(type(op.argval) is bool for line in lines for _, right in line for op in right)


def _last_operand(ops: Sequence[dis.Instruction], end: int) -> _Operand:
    """The instructions before `end` that push one value, or none if they have a branch."""
    pushed = 0
    for start in reversed(range(end)):
        if ops[start + 1].is_jump_target or ops[start].opcode in dis.hasjrel:
            break
        pushed += dis.stack_effect(ops[start].opcode, ops[start].arg)
        if pushed == 1:
            return ops[start:end]
    return ()


def _value(operand: _Operand, frame: types.FrameType) -> object:
    stack: list[Any] = []
    for op in operand:
        if op.opname == "LOAD_CONST":
            stack.append(op.argval)
        elif op.opname in _VARIABLES:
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
