"""Follows the events of a trace, and keeps the value that each buffer holds."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from ...ir.events import Buffer, Compute, Copy, Event, Fill, LaunchEvent, Operand, Source, View
from ...symbolic.functions import ZERO
from .. import internals
from ..attention import result_of
from ..complex_views import as_pairs
from .algebra import Algebra
from .attention_rule import AttentionCall, hidden_keys
from .facts import Facts
from .rules import Rules
from .values import TensorValue, comparable, formula_of, indices, uniform

# A test of a tensor's contents: the events before it, the tensor, and how the test came out.
type TestOutcome = tuple[Sequence[Event], View, bool]


class BufferValues:
    """The values after `events`, in the calls for which `facts` hold."""

    def __init__(self, algebra: Algebra, facts: Facts, events: Iterable[Event]) -> None:
        self._algebra, self._facts, self._rules = algebra, facts, Rules(algebra, facts.applied)
        self._formulas = algebra.formulas
        self._values: dict[Buffer, TensorValue] = {}
        self._shared: dict[int, Hashable] = {}  # the last write to inputs that may overlap
        self.launches: list[TensorValue] = []
        # The calls of attention, by their result.
        self.attentions: dict[TensorValue, list[AttentionCall]] = {}
        for event in events:
            if isinstance(event, Compute):
                self._compute(event)
            elif isinstance(event, LaunchEvent):
                self._launch(event)
            elif isinstance(event, Copy):
                self._write(
                    event.target, self._rules.cast(self.read(event.source), event.target.dtype)
                )
            else:
                self._write(event.target, self._filled(event))

    def changed(self) -> dict[Source, TensorValue]:
        """What has been written to the arguments, and to the model's own tensors."""
        written = ((b, self._facts.applied(v)) for b, v in self._values.items() if b.source)
        return {
            b.source: v
            for b, v in written
            if b.source and v != self._facts.applied(self._initial(b))
        }

    def read(self, view: View) -> TensorValue:
        return self._facts.applied(self._viewed(as_pairs(view)))

    def _initial(self, buffer: Buffer) -> TensorValue:
        sizes = self._formulas.sizes(buffer.sizes)
        return self._algebra.opaque(buffer.source, {}, buffer.dtype, sizes)

    def _held(self, buffer: Buffer) -> TensorValue:
        value = self._values.get(buffer) or self._initial(buffer)
        if buffer.storage is not None and (write := self._shared.get(buffer.storage)):
            return self._algebra.opaque(
                "after", {"self": value, "write": write}, value.dtype, value.sizes
            )
        return value

    def _in_memory(self, view: View) -> Hashable:
        """All that code which follows a view's strides could read."""
        numbers = self._formulas.sizes((view.offset, *view.sizes, *view.strides))
        return self._facts.applied(self._held(view.buffer)), view.buffer.order, view.dtype, numbers

    def _viewed(self, view: View) -> TensorValue:
        step, algebra, sizes = view.derivation, self._algebra, self._formulas.sizes(view.sizes)
        if step is None:
            return self._held(view.buffer)
        if step.kind not in ("reshape", "permute", "expand", "slice", "select"):
            return algebra.opaque("view", {"self": self._in_memory(view)}, view.dtype, sizes)
        parent = self._viewed(step.parent)
        if step.kind == "reshape":
            return algebra.reshaped(parent, sizes)
        if step.kind == "permute":
            return algebra.permuted(parent, step.dims)
        if step.kind == "expand":
            return algebra.expanded(parent, sizes)
        places, (dim,) = [*indices(len(sizes))], step.dims
        numbers = self._formulas.sizes(step.numbers)
        if step.kind == "select":
            places.insert(dim, *numbers)
        else:
            places[dim] = numbers[0] + numbers[1] * places[dim]
        return algebra.taken(parent, places, sizes)

    def _write(self, view: View, value: TensorValue) -> None:
        buffer = view.buffer
        if not view.is_whole:
            arguments = {"self": self._in_memory(view), "source": value}
            value = self._algebra.opaque(
                "written", arguments, buffer.dtype, self._formulas.sizes(buffer.sizes)
            )
        while view.is_whole and (step := view.derivation):
            view = step.parent
            if step.kind == "permute":
                value = self._algebra.permuted(
                    value, [*map(step.dims.index, range(len(step.dims)))]
                )
            else:
                value = self._algebra.reshaped(value, self._formulas.sizes(view.sizes))
        self._store(buffer, value)

    def _store(self, buffer: Buffer, value: TensorValue) -> None:
        self._values[buffer] = value
        if buffer.storage is not None:
            write = {"self": value, "to": buffer.source, "after": self._shared.get(buffer.storage)}
            self._shared[buffer.storage] = self._algebra.opaque("write", write, torch.bool, ())

    def _filled(self, event: Fill) -> TensorValue:
        dtype, sizes = event.target.dtype, self._formulas.sizes(event.target.sizes)
        number = self._formulas.number(event.value)
        if ZERO not in sizes and isinstance(number, int | float):
            wide = torch.int64 if isinstance(number, int) else torch.float64
            return self._rules.cast(uniform(number, sizes, wide), dtype)
        if ZERO not in sizes and (formula := formula_of(number)) is not None:
            return self._rules.cast(self._formulas.ramp(formula, sizes), dtype)
        return self._algebra.opaque("full", {"value": number}, dtype, sizes)

    def _launch(self, event: LaunchEvent) -> None:
        """A kernel counts as writing all the buffers that it is given."""
        buffers = [view.buffer for view in event.views]
        given = {
            "views": (*map(self._in_memory, event.views),),
            "same": (*map(buffers.index, buffers),),
            "position": len(self.launches),
        }
        self.launches.append(launch := self._algebra.opaque(event.request, given, torch.bool, ()))
        for slot, buffer in enumerate(buffers):
            sizes = self._formulas.sizes(buffer.sizes)
            self._store(buffer, self._algebra.opaque(slot, {"launch": launch}, buffer.dtype, sizes))

    def _compute(self, event: Compute) -> None:
        def filled_in(argument: Any) -> Any:
            if isinstance(argument, tuple | list):
                return (*map(filled_in, argument),)
            if not isinstance(argument, Operand):
                return comparable(argument)
            if argument.is_tensor:
                return self.read(event.views[argument.index])
            return self._formulas.number(event.numbers[argument.index])

        operator, (positional, named) = event.operator, event.arguments
        if internals.is_overload(operator):
            given = internals.named_arguments(operator, positional, dict(named))
        else:
            given = {"arguments": event.arguments}
        arguments = {name: filled_in(argument) for name, argument in given.items()}
        if event.tf32:
            arguments["tf32"] = True
        for number, result in enumerate(event.results):
            if result:
                which = operator if len(event.results) == 1 else (operator, number)
                sizes = self._formulas.sizes(result.buffer.sizes)
                self._values[result.buffer] = self._rules.result(
                    which, arguments, result.buffer.dtype, sizes
                )
        if operator is torch.ops.aten.scaled_dot_product_attention.default:
            has_mask = bool(arguments["attn_mask"]) and not arguments["is_causal"]
            call = AttentionCall(event, hidden_keys(self._algebra, arguments), has_mask)
            self.attentions.setdefault(self._values[result_of(event).buffer], []).append(call)


def facts_from(algebra: Algebra, outcomes: Iterable[TestOutcome]) -> Facts:
    facts = Facts(algebra)
    for events, tested, outcome in outcomes:
        facts.learn(BufferValues(algebra, facts, events).read(tested), outcome)
    return facts
