"""Gathers the steps of several traces into the variants of one op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sympy

from .. import _native
from ..ir.events import Buffer, Launch, Step
from ..ir.writer import Body, Place, Placed, Port, Writer
from ..lowering import transfers
from ..lowering.transfers import Dense
from ..symbolic.domain import Point, Region
from ..symbolic.functions import TRUE, Expr, maximum
from ..tracing.driver import Analysis
from ..tracing.explore import Gap


@dataclass
class Variant:
    """Buffers that have no entry in `places` become temporaries."""

    region: Region
    point: Point
    steps: Sequence[Step]
    places: Mapping[Buffer, Place]


@dataclass
class Assembly:
    """Add the variants of all ops before finishing any, so that copy kernels compile at once."""

    analysis: Analysis
    name: str
    inputs: list[Port]
    outputs: list[Port]
    gaps: Sequence[Gap] = ()
    takes_scalars: bool = False  # they are passed as one list, so an op takes all or none
    _bodies: dict[object, tuple[Body, list[Region]]] = field(default_factory=dict)

    def add(self, variant: Variant) -> None:
        domain, kernels = self.analysis.job.signature.domain, self.analysis.kernels
        steps: list[tuple[Dense | Launch, Region | None]] = []
        for step in _live(variant):
            if isinstance(step, Launch):
                steps.append((step, None))
                continue
            lowered = transfers.lower(step, domain, variant.region, variant.point)
            # Compiled for all sizes, a copy kernel is shared with other variants and ops.
            if isinstance(lowered, Launch):
                kernels.start(lowered.calls[0].request, (TRUE,), step.site)
            steps.append((lowered, (TRUE,)))
        places, temporaries = _share_temporaries([step for step, _ in steps], variant.places)
        placed = [
            Placed(s, region, tuple(places[v.buffer] for v in s.views)) for s, region in steps
        ]
        key = (*(step.key() for step in placed), *temporaries)
        self._bodies.setdefault(key, (Body(placed, temporaries), []))[1].append(variant.region)

    def finish(self, carriers: Sequence[Port] = (), metadata: str = "") -> _native.Op:
        """Those of `carriers` that give a needed size its value are appended to `inputs`."""
        domain = self.analysis.job.signature.domain
        allowed = [sympy.Not(sympy.And(*gap.region)) for gap in self.gaps]
        bodies = [
            (body, domain.simplified(regions, allowed)) for body, regions in self._bodies.values()
        ]
        self.takes_scalars |= bool(metadata)
        while True:
            writer = Writer(self.analysis, self.inputs, self.outputs, self.takes_scalars)
            data = writer.write(self.name, self.gaps, bodies, metadata)
            if missing := writer.unbound_sizes():
                self.inputs.append(next(port for port in carriers if missing & set(port.sizes)))
            elif writer.uses_scalars() and not self.takes_scalars:
                self.takes_scalars = True
            else:
                return _native.Op.build(data)


def _live(variant: Variant) -> list[Step]:
    """Without the fills and copies into temporaries that nothing goes on to use."""
    used, kept = set(variant.places), []
    for step in reversed(variant.steps):
        if isinstance(step, Launch) or step.target.buffer in used:
            used.update(view.buffer for view in step.views)
            kept.append(step)
    return kept[::-1]


def _share_temporaries(
    steps: Sequence[Dense | Launch], given: Mapping[Buffer, Place]
) -> tuple[dict[Buffer, Place], list[Expr]]:
    """Buffers that are never alive together share a temporary."""
    last = {view.buffer: i for i, step in enumerate(steps) for view in step.views}
    places, sizes, busy_until = dict(given), list[Expr](), list[int]()
    for i, step in enumerate(steps):
        for buffer in dict.fromkeys(v.buffer for v in step.views if v.buffer not in places):
            free = [slot for slot, until in enumerate(busy_until) if until < i]
            slot = next((s for s in free if sizes[s] == buffer.bytes), [*free, len(sizes)][0])
            if slot == len(sizes):
                sizes.append(buffer.bytes)
                busy_until.append(0)
            sizes[slot] = maximum(sizes[slot], buffer.bytes)
            busy_until[slot], places[buffer] = last[buffer], Place("temporary", slot)
    return places, sizes
