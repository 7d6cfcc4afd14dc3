"""What the user's code asked of PyTorch and of its kernels, call by call.

A trace writes a journal. A rerun with plain integers must ask for the same things in order.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from ..errors import Error, refusal
from ..ir.events import Action, Trace, View
from ..runtime import calling
from ..symbolic.functions import Expr
from . import internals
from .memory import Memory
from .path import Path


class DivergenceError(Error):
    """A rerun with plain integers did something else than the trace."""


def _diverged(message: str) -> DivergenceError:
    return DivergenceError(str(refusal(message)))


class Journal:
    def __init__(self, path: Path, memory: Memory, trace: Trace, reference: Trace | None) -> None:
        self._path, self._memory, self._reference = path, memory, reference
        self._actions = trace.actions
        self._names: dict[int, object] = {}
        self._tensors: dict[object, torch.Tensor] = {}

    def _name(self, tensor: torch.Tensor, fresh: object = None) -> object:
        """The action and position at which a tensor first came back, or else its source."""
        if id(tensor) not in self._names:
            view = self._memory.view(tensor)
            self._names[id(tensor)] = (view.derivation is None and view.buffer.source) or fresh
            self._tensors[self._names[id(tensor)]] = tensor
        return self._names[id(tensor)]

    def _operand(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return self._name(self._memory.own(value))
        if isinstance(value, sympy.Basic):
            return value
        if isinstance(value, tuple):
            return (*map(self._operand, value),)
        if isinstance(value, slice):
            return (*map(self._operand, (value.start, value.stop, value.step)),)
        if isinstance(value, (numbers.Real, *internals.SYMBOLIC)):
            return self._path.expr(value)
        return value if isinstance(value, calling.CONSTANTS) else type(value).__name__

    def call(self, name: str, arguments: object, result: Any) -> Any:
        """Note a call that has returned. Returns the result to hand to the user's code."""
        operands = {f"argument {i}": item for i, item in enumerate(calling.leaves(arguments))}
        return self.note(name, operands, result)

    def note(self, name: str, operands: Mapping[str, Any], result: Any = None) -> Any:
        shown = {key: self._operand(value) for key, value in operands.items()}
        made = [leaf for leaf in calling.leaves(result) if isinstance(leaf, torch.Tensor)]
        if self._reference is not None:
            expected = self._expected(name, shown, len(made))
            matched = [*map(self._match, made, expected.results)]
            if any(new is not old for new, old in zip(matched, made, strict=True)):
                result = _with_tensors(result, matched)
            made = matched
        names = [self._name(tensor, (len(self._actions), i)) for i, tensor in enumerate(made)]
        results = tuple(zip(names, map(self._memory.view, made), strict=True))
        self._actions.append(Action(name, shown, results))
        return result

    def _plain(self, operand: Any) -> object:
        if isinstance(operand, tuple):
            return [*map(self._plain, operand)]
        if not isinstance(operand, sympy.Basic):
            return operand
        value = self._path.domain.value(operand, self._path.point)
        return "nan" if isinstance(value, float) and math.isnan(value) else value

    def _expected(self, name: str, operands: Mapping[str, object], results: int) -> Action:
        assert self._reference is not None
        expected = self._reference.actions[len(self._actions)]
        if (name, [*operands], results) != (
            expected.name,
            [*expected.operands],
            len(expected.results),
        ):
            raise _diverged(f"the code reaches {name}, where the trace has {expected.name}")
        for key, operand in operands.items():
            value, traced = self._plain(operand), self._plain(expected.operands[key])
            if value != traced:
                raise _diverged(f"{key} of {name} is {value}, and the trace has {traced}")
        return expected

    def _numbers(self, exprs: Sequence[Expr]) -> list[int]:
        return [*map(self._path.number, exprs)]

    def _match(self, tensor: torch.Tensor, traced: tuple[object, View]) -> torch.Tensor:
        """The tensor as the trace had it. At sizes 0 and 1, PyTorch may pick other strides."""
        (name, expected), view = traced, self._memory.view(tensor)
        sizes, strides = self._numbers(expected.sizes), self._numbers(expected.strides)
        if (view.dtype, self._numbers(view.sizes)) != (expected.dtype, sizes):
            raise _diverged(
                f"this gives {view.dtype} {[*view.sizes]}, "
                f"and the trace has {expected.dtype} {sizes}"
            )
        same_layout = self._numbers([view.offset, *view.strides]) == self._numbers(
            [expected.offset, *expected.strides]
        )
        if not same_layout and all(size > 1 for size in sizes):
            raise _diverged(f"this gives strides {[*view.strides]}, and the trace has {strides}")
        if not isinstance(name, tuple) or name[0] < len(self._actions):
            # The trace got back a tensor that it already had, whose shape may just have changed.
            earlier = self._tensors.get(name, tensor)
            if earlier is tensor and not same_layout:
                self._memory.become(tensor, self._memory.like(tensor, expected))
            return earlier
        return (
            tensor
            if same_layout and id(tensor) not in self._names
            else self._memory.like(tensor, expected)
        )


def _with_tensors(result: Any, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    items = calling.substitute(
        result, lambda x: next(remaining) if isinstance(x, torch.Tensor) else x
    )
    return type(result)(items) if hasattr(result, "n_fields") else items
