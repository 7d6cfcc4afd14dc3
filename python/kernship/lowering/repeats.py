"""Reuses the steps of a lowered run wherever that run comes again, as in a model's equal layers."""

import dataclasses
from collections.abc import Hashable, Sequence

from ..ir.events import Buffer, LaunchEvent, View
from ..ir.products import ProductEvent
from .runs import BoundRun
from .transfers import DenseTransfer

# What the runtime can execute: a kernel launch, a call of cuBLASLt, or a memcpy or memset.
type Step = LaunchEvent | ProductEvent | DenseTransfer


def likeness(bound: BoundRun) -> Hashable:
    """Equal for two runs whose steps differ only in their buffers."""
    first: dict[Buffer, int] = {}
    inputs = tuple((first.setdefault(v.buffer, len(first)), v.offset) for v in bound.inputs)
    return bound.run, inputs


def repeated(steps: Sequence[Step], earlier: BoundRun, bound: BoundRun) -> list[Step]:
    """The steps of `earlier`, on the tensors of `bound` and with temporaries of their own."""
    pairs = zip((*earlier.inputs, *earlier.outputs), (*bound.inputs, *bound.outputs), strict=True)
    buffers = {old.buffer: new.buffer for old, new in pairs}

    def moved(view: View) -> View:
        if view.buffer not in buffers:
            buffers[view.buffer] = dataclasses.replace(view.buffer)
        return View(buffers[view.buffer], view.dtype, view.offset, view.sizes, view.strides)

    def again(step: Step) -> Step:
        if isinstance(step, DenseTransfer):
            target, source = moved(step.target), step.source and moved(step.source)
            return dataclasses.replace(step, target=target, source=source, site=bound.site)
        return dataclasses.replace(step, views=tuple(map(moved, step.views)), site=bound.site)

    return [*map(again, steps)]
