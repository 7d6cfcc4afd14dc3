"""Groups consecutive ordinary operators, copies and fills into runs, which are fused as a whole.

A run is functional: its operators see values, not memory. It may also update tensors that existed
before it. A run ends wherever two of its views could overlap while one is written, because the code
generator takes all of its inputs for separate memory. It also ends before a matrix product of one
of its values. Nothing fuses across such a product, and a model's equal layers then give equal runs.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import Site
from ..ir.events import Buffer, Compute, Copy, Event, Fill, View
from ..symbolic.functions import Sizes
from ..tracing.memory import root_view
from ..tracing.tf32 import PRODUCTS
from .transfers import as_held, needs_generated_code

aten = torch.ops.aten


@dataclass(frozen=True)
class RunValue:
    """One value of a run, made from the earlier values at the indices in `operands`.

    `kind` is one of:

    input    a tensor from before the run; `numbers` are its strides
    compute  all results of an operator; `detail` is (operator, arguments), as in `Compute`
    item     result number `detail` of a compute
    full     one repeated number, `numbers[0]`
    cast     the operand, converted to `dtype`

    It can also be the kind of a `Derivation`, whose `dims` are then the `detail`.
    """

    kind: str
    dtype: torch.dtype | None
    sizes: Sizes
    operands: tuple[int, ...] = ()
    detail: Any = None
    numbers: Sizes = ()
    tf32: bool = False  # as in `Compute`


@dataclass(frozen=True)
class OperatorRun:
    """What a run computes. It names no buffer and no line, so equal layers give equal runs."""

    values: tuple[RunValue, ...]
    outputs: tuple[tuple[int, Sizes], ...]  # each new tensor's value, and the strides it must have
    updates: tuple[tuple[int, int], ...]  # (an input, the value that is written into it)


@dataclass(frozen=True)
class BoundRun:
    """A run, with the views and source lines that it has at one place in a trace."""

    run: OperatorRun
    inputs: tuple[View, ...]  # for each value of kind "input", in order
    outputs: tuple[View, ...]
    written: tuple[View, ...]  # the outputs, and the inputs that are updated
    sites: tuple[Site, ...]  # for each value
    site: Site  # of the first operator


@dataclass
class _RunBuilder:
    """Collects events for as long as they `fit` in one run."""

    events: list[Event] = field(default_factory=list)
    values: list[RunValue] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    inputs: dict[View, int] = field(default_factory=dict)
    made: dict[Buffer, int] = field(default_factory=dict)  # buffers whose contents are a value
    updated: dict[View, int] = field(default_factory=dict)

    def fits(self, event: Event) -> bool:
        target = event.target if isinstance(event, Copy | Fill) else None
        reads = event.views[target is not None :]
        if not all(map(self._can_read, reads)):
            return False
        if _sums_products(event):
            return not any(view.buffer in self.made for view in reads)
        if target is None:
            return True
        if target.buffer in self.made:
            return target.is_whole and _can_derive(target)
        others = (*self.inputs, *reads)
        return all(v == target for v in others if memory_key(v.buffer) == memory_key(target.buffer))

    def _can_read(self, view: View) -> bool:
        if view.buffer in self.made:
            return _can_derive(view)
        memory = memory_key(view.buffer)
        return all(view == other for other in self.updated if memory_key(other.buffer) == memory)

    def add(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Compute):
            operands = tuple(map(self._read, event.views))
            detail = (event.operator, event.arguments)
            call = self._value("compute", None, (), operands, detail, event.numbers, event.tf32)
            for index, view in enumerate(event.results):
                if view:
                    item = self._value("item", view.dtype, view.sizes, (call,), index)
                    self.made[view.buffer] = item
            return
        assert isinstance(event, Copy | Fill)
        target = event.target
        if isinstance(event, Fill):
            value = self._value("full", target.dtype, target.sizes, numbers=(event.value,))
        else:
            value = self._read(event.source)
            if event.source.dtype != target.dtype:
                value = self._value("cast", target.dtype, target.sizes, (value,))
        whole = target.is_whole and _can_derive(target)
        if whole and not target.buffer.source and target not in self.inputs:
            self._replace(target, value)
        else:
            self._input(target)
            self.updated[target] = value

    def _value(self, *fields: Any, **named: Any) -> int:
        self.values.append(RunValue(*fields, **named))
        self.sites.append(self.events[-1].site)
        return len(self.values) - 1

    def _input(self, view: View) -> int:
        if view not in self.inputs:
            self.inputs[view] = self._value("input", view.dtype, view.sizes, numbers=view.strides)
        return self.inputs[view]

    def _read(self, view: View) -> int:
        if view.buffer not in self.made:
            return self.updated[view] if view in self.updated else self._input(view)
        if (step := view.derivation) is None:
            return self.made[view.buffer]
        parent = (self._read(step.parent),)
        return self._value(step.kind, view.dtype, view.sizes, parent, step.dims, step.numbers)

    def _replace(self, view: View, value: int) -> None:
        """Assign to a view that covers its whole buffer, by undoing its reshapes and permutes."""
        while step := view.derivation:
            view, dims = step.parent, tuple(map(step.dims.index, range(len(step.dims))))
            value = self._value(step.kind, view.dtype, view.sizes, (value,), dims)
        self.made[view.buffer] = value

    def finish(self, needed: Collection[Buffer]) -> Sequence[Event | BoundRun]:
        """The run, which stores the buffers in `needed`; or its events if none is an operator."""
        generated = (e for e in self.events if isinstance(e, Compute) or needs_generated_code(e))
        first = next(generated, None)
        if first is None:
            return self.events
        outputs = tuple(root_view(buffer) for buffer in self.made if buffer in needed)
        run = OperatorRun(
            tuple(self.values),
            tuple((self.made[view.buffer], view.strides) for view in outputs),
            tuple((self.inputs[view], value) for view, value in self.updated.items()),
        )
        inputs, outputs = (*map(as_held, self.inputs),), (*map(as_held, outputs),)
        written = (*outputs, *self.updated)
        return [BoundRun(run, inputs, outputs, written, (*self.sites,), first.site)]


def _sums_products(event: Event) -> bool:
    """Whether this is a matrix product, other than a plain one whose depth is 1."""
    if not isinstance(event, Compute) or (packet := event.operator.overloadpacket) not in PRODUCTS:
        return False
    return packet not in (aten.mm, aten.bmm, aten.matmul) or event.views[0].sizes[-1] != 1


def memory_key(buffer: Buffer) -> Hashable:
    """A key that is equal for two buffers if they may overlap while one is written."""
    return buffer if buffer.storage is None else buffer.storage


def _can_derive(view: View) -> bool:
    """Whether the view's value follows from its buffer's value, whatever the layout in memory."""
    step = view.derivation
    if step is None:
        return view == root_view(view.buffer)
    resized = step.kind == "bitcast" and view.dtype.itemsize != step.parent.dtype.itemsize
    return step.kind != "strided" and not resized and _can_derive(step.parent)


def _ends_before(a: View, b: View) -> bool:
    """Whether it is plain from their layouts that `a` ends before `b` starts in one buffer."""
    last = sum((size - 1) * stride for size, stride in zip(a.sizes, a.strides, strict=True))
    gap = b.offset - a.offset - (last + 1) * a.dtype.itemsize
    return a.buffer is b.buffer and bool(gap.expand().is_nonnegative)


def _staged(event: Event) -> list[Event]:
    """Split a copy in two, through a spare buffer, if its source and target may overlap."""
    if not isinstance(event, Copy) or _RunBuilder().fits(event):
        return [event]
    apart = _ends_before(*event.views) or _ends_before(*event.views[::-1])
    if apart and not needs_generated_code(event):  # a run takes only one view of what it writes
        return [event]
    source = event.source
    spare = root_view(Buffer(source.dtype, source.sizes, tuple(range(len(source.sizes)))))
    return [Copy(spare, source, event.site), Copy(event.target, spare, event.site)]


def grouped(events: Sequence[Event], kept: Collection[Buffer]) -> Iterator[Event | BoundRun]:
    """The events, with each run in place of its own. `kept` holds the buffers that outlive them."""
    events = [step for event in events for step in _staged(event)]
    last_use = {view.buffer: i for i, event in enumerate(events) for view in event.views}

    def finish(builder: _RunBuilder, end: int) -> Sequence[Event | BoundRun]:
        return builder.finish({b for b in builder.made if b in kept or last_use.get(b, -1) >= end})

    builder = _RunBuilder()
    for index, event in enumerate(events):
        fusable = isinstance(event, Compute | Copy | Fill)
        if not (fusable and builder.fits(event)):
            yield from finish(builder, index)
            builder = _RunBuilder()
        if fusable and builder.fits(event):
            builder.add(event)
        else:
            yield event
    yield from finish(builder, len(events))


def live(events: Sequence[Event], kept: Collection[Buffer]) -> list[Event]:
    """The events, minus those that only make buffers which are neither kept nor used later."""
    used, found = set(kept), []
    for event in reversed(events):
        if isinstance(event, Fill | Copy):
            matters = event.target.buffer in used
        elif isinstance(event, Compute) and event.results:
            matters = any(view and view.buffer in used for view in event.results)
        else:
            matters = True
        if matters:
            used.update(view.buffer for view in event.views)
            found.append(event)
    return found[::-1]


def name_of(run: OperatorRun, index: int) -> str:
    """What to call one of a run's values in a message."""
    value = run.values[index]
    if value.kind == "item":
        return name_of(run, value.operands[0])
    return str(value.detail[0]) if value.kind == "compute" else f"this {value.kind}"
