"""Logs the PyTorch calls and launches of a trace, so that a rerun can be compared with it."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import sympy
import torch

from ..errors import UnsupportedError, refusal
from ..ir.events import JournalEntry, Trace, View
from ..runtime import calling
from ..support import trees
from ..symbolic.functions import Expr
from . import internals
from .complex_views import as_pairs
from .memory import Memory
from .path import TracePath

END_OF_CALL = "the end of the call"
_NUMBERS = (int, *internals.SYMBOLIC, numbers.Real)  # the abstract class is slow to ask


def names_a_result(operand: object) -> TypeGuard[tuple[int, int]]:
    """Whether a journal's operand names the result of an entry: (its position, which result)."""
    return isinstance(operand, tuple) and [*map(type, operand)] == [int, int]


class DivergenceError(UnsupportedError):
    """A rerun with plain integers behaved differently from the symbolic trace."""


class Journal:
    """The ordered log of the user's PyTorch calls and launches, with their operands and results.

    Entries are appended to `trace.journal`. In a rerun with plain integers, `reference` is the
    symbolic trace, and each call must match its entry at the same position. A mismatch raises
    `DivergenceError`.
    """

    def __init__(
        self, path: TracePath, memory: Memory, trace: Trace, reference: Trace | None
    ) -> None:
        self._path, self._memory, self._reference = path, memory, reference
        self._entries, self._events = trace.journal, trace.events
        self._has_small_point = any(path.point.get(s, 2) < 2 for s in path.domain.integers())
        self._names: dict[int, object] = {}
        self._tensors: dict[object, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def _name(self, tensor: torch.Tensor, fresh: object = None) -> object:
        """An identifier for a tensor that is the same in a trace and in its rerun.

        An input or a model's tensor is named by its `Source`. Any other tensor takes `fresh` when
        first seen: the index of the entry that returned it, and its position among that entry's
        results.
        """
        if id(tensor) not in self._names:
            view = as_pairs(self._memory.view(tensor))
            self._names[id(tensor)] = (view.derivation is None and view.buffer.source) or fresh
            self._tensors[self._names[id(tensor)]] = tensor
        return self._names[id(tensor)]

    def _operand(self, value: Any) -> object:
        """The form in which an argument is logged."""
        if isinstance(value, torch.Tensor):
            return self._name(self._memory.own(value))
        if isinstance(value, sympy.Basic):
            return value
        if isinstance(value, tuple):
            return (*map(self._operand, value),)
        if isinstance(value, slice):
            return (*map(self._operand, (value.start, value.stop, value.step)),)
        if isinstance(value, _NUMBERS):
            return self._path.expr(value)
        return value if isinstance(value, calling.CONSTANTS) else type(value).__name__

    def call(self, name: str, arguments: object, result: Any) -> Any:
        """Log a PyTorch call that has returned. Returns the result to hand to the user's code."""
        operands = {f"argument {i}": item for i, item in enumerate(trees.leaves(arguments))}
        return self.note(name, operands, result)

    def note(self, name: str, operands: Mapping[str, Any], result: Any = None) -> Any:
        """Like `call`, with named operands. In a rerun, the result's tensors may be replaced."""
        shown = {key: self._operand(value) for key, value in operands.items()}
        made = [leaf for leaf in trees.leaves(result) if isinstance(leaf, torch.Tensor)]
        if self._reference is not None:
            expected = self._expected(name, shown, len(made))
            loose = any(map(self._has_small_size, operands.values()))
            matched = [*map(self._match, made, expected.results, [loose] * len(made))]
            if any(new is not old for new, old in zip(matched, made, strict=True)):
                result = _with_tensors(result, matched)
            made = matched
        names = [self._name(tensor, (len(self._entries), i)) for i, tensor in enumerate(made)]
        results = tuple(zip(names, map(self._memory.view, made), strict=True))
        self._entries.append(JournalEntry(name, shown, results, len(self._events)))
        self._path.step()
        return result

    def _plain(self, operand: Any) -> object:
        """A logged operand's value at this run's sizes, in a form that == can compare."""
        if isinstance(operand, tuple):
            return [*map(self._plain, operand)]
        if not isinstance(operand, sympy.Basic):
            return operand
        value = self._path.domain.value(operand, self._path.point)
        return "nan" if isinstance(value, float) and math.isnan(value) else value

    def _expected(self, name: str, operands: Mapping[str, object], results: int) -> JournalEntry:
        """The reference's next entry, after checking that this call matches it."""
        assert self._reference is not None
        expected = self._reference.journal[len(self._entries)]
        if (name, [*operands], results) != (
            expected.name,
            [*expected.operands],
            len(expected.results),
        ):
            raise refusal(
                f"the code reaches {name}, where the trace has {expected.name}",
                kind=DivergenceError,
            )
        for key, operand in operands.items():
            value, traced = self._plain(operand), self._plain(expected.operands[key])
            if value != traced:
                raise refusal(
                    f"{key} of {name} is {value}, and the trace has {traced}", kind=DivergenceError
                )
        return expected

    def _numbers(self, exprs: Sequence[Expr]) -> list[int]:
        return [*map(self._path.number, exprs)]

    def _has_small_size(self, operand: Any) -> bool:
        """Whether an operand is a tensor with a size of 0 or 1, at a point that has such a size."""
        if not (self._has_small_point and isinstance(operand, torch.Tensor)):
            return False
        return any(size < 2 for size in self._numbers(self._memory.view(operand).sizes))

    def _match(
        self, tensor: torch.Tensor, traced: tuple[object, View], loose: bool
    ) -> torch.Tensor:
        """Check a rerun's result against the trace's, and return it with the trace's layout.

        At sizes 0 and 1, PyTorch may choose other strides than in the trace. That is not a
        divergence. `loose` says that an operand has such a size, as a convolution's may.
        """
        (name, expected), view = traced, self._memory.view(tensor)
        sizes, strides = self._numbers(expected.sizes), self._numbers(expected.strides)
        if (view.dtype, self._numbers(view.sizes)) != (expected.dtype, sizes):
            raise refusal(
                f"this gives {view.dtype} {[*view.sizes]}, "
                f"and the trace has {expected.dtype} {sizes}",
                kind=DivergenceError,
            )
        layout = [self._path.number(expected.offset), *strides]
        same_layout = self._numbers([view.offset, *view.strides]) == layout
        if not same_layout and not loose and all(size > 1 for size in sizes):
            raise refusal(
                f"this gives strides {[*view.strides]}, and the trace has {strides}",
                kind=DivergenceError,
            )
        if not isinstance(name, tuple) or name[0] < len(self._entries):
            # In the trace, this call returned an existing tensor, and may have changed its shape in
            # place.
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
    """`result` with its tensors replaced, in order, by `tensors`."""
    remaining = iter(tensors)
    items = trees.map_leaves(
        result, lambda x: next(remaining) if isinstance(x, torch.Tensor) else x
    )
    return type(result)(items) if hasattr(result, "n_fields") else items
