"""Gathers the steps of several traces into the variants of one op."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import sympy

from .. import _native
from .._native import SymbolKind
from ..errors import refusal
from ..frontends.requests import LaunchRequest
from ..ir import writer
from ..ir.events import Buffer, Event, LaunchEvent
from ..ir.ops import HeldTensor, OpSpec, Place, Port, Variant
from ..lowering.repeats import Step
from ..lowering.steps import OnStep
from ..symbolic.domain import Point, Region
from ..symbolic.functions import Expr, at_most, free_symbols, maximum
from ..tracing.explore import Gap
from .analysis import Analysis
from .variants import Body, Placed, VariantBuilder


@dataclass
class TracedVariant:
    """The events of one trace that are to become a variant, which runs for calls in `region`.

    `point` is a typical such call. `places` maps buffers to the op's inputs, outputs and held
    tensors, and all other buffers become temporaries.
    """

    region: Region
    point: Point
    events: Sequence[Event]
    places: Mapping[Buffer, Place]


@dataclass
class Assembly:
    """Builds one op: `add` each traced variant, then call `finish`.

    Variants that lower to the same steps are merged. When building several ops, add the variants of
    all of them before finishing any, so that their copy kernels compile in parallel.
    """

    analysis: Analysis
    name: str
    inputs: list[Port]
    outputs: list[Port]
    gaps: Sequence[Gap] = ()
    # Run-time scalars are passed as one list, so an op takes either all of them or none.
    takes_scalars: bool = False
    held: Sequence[HeldTensor] = ()
    with_libraries: bool = False  # whether matrix products may be calls of cuBLASLt
    _bodies: dict[object, tuple[Body, list[Region]]] = field(default_factory=dict)

    def add(self, variant: TracedVariant) -> None:
        kernels, lowering = self.analysis.kernels, self.analysis.lowerings[self.with_libraries]
        domain = self.analysis.job.signature.domain

        def start(step: Step, compiled_for: Region | None) -> Step:
            """Start compiling a launch. The user's own launches are being compiled already."""
            if compiled_for and isinstance(step, LaunchEvent):
                step = self._with_known_alignment(step, variant.places)
                kernels.start(step.request, compiled_for, step.site)
            return step

        # The one lowering of a jitted call is never refused without an error, so none of its
        # kernels can turn out to be needless.
        early: OnStep = start if self.analysis.job.call else lambda *_: None
        for lowered in lowering.lower(
            variant.events, variant.places, variant.region, variant.point, early
        ):
            region = (*variant.region, *lowered.guards)
            if lowered.refusal:
                self.gaps = [*self.gaps, Gap(region, *lowered.refusal)]
                continue
            lowered.steps = [(start(step, where), where) for step, where in lowered.steps]
            steps = [step for step, _ in lowered.steps]
            places, temporaries = _share_temporaries(
                steps, variant.places, lambda size: int(domain.value(size, variant.point) or 0)
            )
            placed = [
                Placed(step, compiled_for, tuple(places[v.buffer] for v in step.views))
                for step, compiled_for in lowered.steps
            ]
            key = (*(step.key() for step in placed), *temporaries)
            self._bodies.setdefault(key, (Body(placed, temporaries), []))[1].append(region)

    def _with_known_alignment(
        self, step: LaunchEvent, given: Mapping[Buffer, Place]
    ) -> LaunchEvent:
        """The launch, with no binary for misaligned buffers if no call can give it one."""

        def is_aligned(place: Place) -> bool:
            if place.kind == "held":
                return self.held[place.number].alignment >= 16
            # Only Python calls a jitted op, and PyTorch allocates its outputs.
            return place.kind == "output" and self.analysis.job.call is not None

        places = (given[view.buffer] for view in step.views if view.buffer in given)
        if isinstance(step.request, LaunchRequest) and all(map(is_aligned, places)):
            return replace(step, request=step.request.on_aligned_buffers)
        return step

    def finish(self, carriers: Sequence[Port] = (), metadata: str = "") -> _native.Op:
        """Write the op.

        An op learns its sizes from its inputs' shapes. `carriers` are spare inputs that can be
        passed only for their shapes: if the op uses a size that no input has, a carrier that has
        the size is appended to `inputs`.
        """
        signature = self.analysis.job.signature
        domain = signature.domain
        self.analysis.finish_checks()
        self._check_ports()
        builder = VariantBuilder(domain, self.analysis.kernels, self.held)
        spec = OpSpec(
            self.name,
            signature.archs,
            domain.variables,
            (),
            self.inputs,
            self.outputs,
            self._variants(builder),
            metadata,
            [replace(t, alignment=n) for t, n in zip(self.held, builder.relied_on, strict=True)],
        )
        used = writer.symbols_used(spec)
        while missing := used.intersection(domain.of_kind(SymbolKind.Size)) - self._bound_sizes():
            self.inputs.append(carrier := next(p for p in carriers if missing & set(p.sizes)))
            used |= free_symbols((*carrier.sizes, *carrier.strides))
        self.takes_scalars |= not used.isdisjoint(signature.scalars)
        too_many = []
        for count in used.intersection(domain.of_kind(SymbolKind.Multiprocessors)):
            most = domain.variables[count].high
            reason = f"it was exported for GPUs of up to {most} multiprocessors"
            too_many.append(Variant(sympy.Not(at_most(count, most)), refusal=reason))
        scalars = signature.scalars if self.takes_scalars else ()
        variants = [*too_many, *spec.variants]
        return writer.write(replace(spec, inputs=self.inputs, scalars=scalars, variants=variants))

    def _variants(self, builder: VariantBuilder) -> list[Variant]:
        """The op's variants. Refusals of gaps come first, so later guards need not exclude gaps."""
        domain = self.analysis.job.signature.domain
        gaps = [
            Variant(sympy.And(*gap.region), refusal=f"{gap.site.short}: {gap.reason}")
            for gap in self.gaps
        ]
        floats = domain.of_kind(SymbolKind.FloatScalar)  # which the solver cannot handle
        allowed = [sympy.Not(gap.guard) for gap in gaps if not gap.guard.has(*floats)]
        bodies = [
            (body, domain.simplified(regions, allowed)) for body, regions in self._bodies.values()
        ]
        return [*gaps, *builder.variants(bodies)]

    def _bound_sizes(self) -> set[Expr]:
        """The sizes and strides that the op can read from its inputs."""
        return {size for port in self.inputs for size in (*port.sizes, *port.strides)}

    def _check_ports(self) -> None:
        job = self.analysis.job
        counts = job.signature.domain.of_kind(SymbolKind.Multiprocessors)
        for port in (*self.inputs, *self.outputs):
            if not free_symbols((*port.sizes, *port.strides, port.offset)).isdisjoint(counts):
                raise refusal(
                    "the shape of a result depends on kernship.multiprocessors(), which may size "
                    "only grids, arguments and tensors that stay among the kernels",
                    job.site,
                )


def _share_temporaries(
    steps: Sequence[Step], given: Mapping[Buffer, Place], typical: Callable[[Expr], int]
) -> tuple[dict[Buffer, Place], list[Expr]]:
    """Assign a temporary to each buffer not in `given`, reusing it once the buffer is dead.

    A buffer takes the free temporary that is closest to it in `typical` size, or rather one that is
    large enough. Returns the place of every buffer, and the size in bytes of each temporary.
    """
    typical = functools.cache(typical)

    def misfit(needed: Expr, slot: int) -> tuple[bool, bool, int]:
        spare = typical(sizes[slot]) - typical(needed)
        return sizes[slot] != needed, spare < 0, abs(spare)

    last = {view.buffer: i for i, step in enumerate(steps) for view in step.views}
    places, sizes, free = dict(given), list[Expr](), list[int]()
    for i, step in enumerate(steps):
        buffers = dict.fromkeys(v.buffer for v in step.views if v.buffer not in given)
        for buffer in (buffer for buffer in buffers if buffer not in places):
            slot = min(free, key=functools.partial(misfit, buffer.bytes), default=len(sizes))
            if free:
                free.remove(slot)
                sizes[slot] = maximum(sizes[slot], buffer.bytes)
            else:
                sizes.append(buffer.bytes)
            places[buffer] = Place("temporary", slot)
        for buffer in buffers:
            if last[buffer] == i:
                bisect.insort(free, places[buffer].number)
    return places, sizes
