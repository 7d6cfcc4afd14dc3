"""Turns lowered steps into an op's variants, with the compiled alternatives of each launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import sympy

from ..ir.events import LaunchEvent
from ..ir.launches import Aligned, Alternative
from ..ir.ops import HeldTensor, LaunchStep, MemoryStep, Place, ProductStep, SlotPlaces, Variant
from ..ir.products import ProductEvent
from ..lowering.repeats import Step
from ..lowering.transfers import DenseTransfer
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import TRUE, ZERO, Expr, divisible, maximum
from .compiling import Kernels


@dataclass(frozen=True)
class Placed:
    """A step, with the op's buffer for each of its views."""

    step: Step
    compiled_for: Region | None  # None for the user's own launches
    places: tuple[Place, ...]

    def key(self) -> object:
        """Equal for two steps that do the same thing."""
        step = self.step
        if isinstance(step, LaunchEvent):
            alignments = tuple(view.buffer.alignment for view in step.views)
            return self.places, alignments, step.request, self.compiled_for
        if isinstance(step, ProductEvent):
            return self.places, step.product
        return self.places, *(view.offset for view in step.views), step.bytes, step.pattern


@dataclass
class Body:
    """The steps and temporaries of one variant, without the guard that selects it."""

    steps: list[Placed]
    temporaries: list[Expr]  # their sizes in bytes


class VariantBuilder:
    """Makes a `Variant` of each `Body`, with the alternatives that its launches can reach."""

    def __init__(self, domain: Domain, kernels: Kernels, held: Sequence[HeldTensor]) -> None:
        self._domain, self._kernels, self._held = domain, kernels, held
        # For each held tensor, as much of its alignment as some alternative relies on.
        self.relied_on = [tensor.dtype.itemsize for tensor in held]
        self._float_limits: dict[tuple[Expr, str], list[Region]] = {}

    def variants(self, bodies: Sequence[tuple[Body, Expr]]) -> list[Variant]:
        """A variant for each body and guard, after variants that refuse out-of-range floats."""
        working = [self._variant(body, guard) for body, guard in bodies]
        refusing = [
            Variant(self._domain.simplified(regions) & beyond, refusal=reason)
            for (beyond, reason), regions in self._float_limits.items()
        ]
        return [*refusing, *working]

    def _variant(self, body: Body, guard: Expr) -> Variant:
        # Steps run one after another, so all of them share one scratch buffer.
        scratch, scratch_sizes = Place("temporary", len(body.temporaries)), list[Expr]()
        steps: list[LaunchStep | ProductStep | MemoryStep] = []
        for before, placed in zip([None, *body.steps], body.steps, strict=False):
            step, site = placed.step, placed.step.site.short
            if isinstance(step, DenseTransfer):
                target, *source = zip(placed.places, (v.offset for v in step.views), strict=True)
                steps.append(
                    MemoryStep(site, target, next(iter(source), None), step.bytes, step.pattern)
                )
                continue
            places: SlotPlaces = {None: scratch, **dict(enumerate(placed.places))}
            if isinstance(step, ProductEvent):
                scratch_sizes += filter(None, [step.product.scratch_bytes])
                steps.append(ProductStep(site, step.product, places))
                continue
            alternatives = [*self._alternatives(step, placed.compiled_for, places, guard)]
            if not alternatives:
                # Nothing compiled for these sizes. An earlier variant gives the compiler's reason.
                reason = f"{site}: {step.request.name} has no binary for these sizes"
                return Variant(guard, refusal=reason)
            if before and before.compiled_for and not placed.compiled_for:
                # Our kernels let the next launch start early. PyTorch's do not, so a user's kernel
                # may read their results before it waits.
                alternatives = [(holds, replace(a, pdl=False)) for holds, a in alternatives]
            scratch_sizes += [a.scratch_bytes for _, a in alternatives if a.scratch_bytes != 0]
            steps.append(LaunchStep(step.request.name, site, alternatives, places))
        temporaries = [*body.temporaries, *([maximum(*scratch_sizes)] if scratch_sizes else [])]
        return Variant(guard, steps, temporaries)

    def _alternatives(
        self, launch: LaunchEvent, compiled_for: Region | None, places: SlotPlaces, within: Expr
    ) -> Iterator[tuple[Expr, Alternative]]:
        """The alternatives that a call can reach where `within` holds, each with its guard."""
        # If the user's code tested an address and was told that it is aligned, every alternative
        # must require that alignment.
        tested = [
            Aligned(slot, ZERO, view.buffer.alignment)
            for slot, view in enumerate(launch.views)
            if view.buffer.alignment > 1
        ]
        complete: set[int] = set()  # architectures that have an alternative which always runs
        for alternative in self._kernels.alternatives(launch.request, compiled_for):
            arch = alternative.binary.arch
            given = (within, self._kernels.on(arch))
            if not self._domain.possible(*given, *alternative.guard):
                continue
            sizes = self._domain.simplified([alternative.guard], given)
            # Limits on integers are already among the capture's gaps. The solver knows no floats,
            # so each limit on a float becomes a refusal that is checked at run time.
            for limit in alternative.limits:
                if limit.on_floats:
                    reason = f"{launch.site.short}: {launch.request.name}: {limit.reason}"
                    regions = self._float_limits.setdefault((limit.beyond, reason), [])
                    regions.append((*given, sizes))
            aligned = (self._aligned(a, places, sizes) for a in (*alternative.aligned, *tested))
            guard = sympy.And(sizes, *aligned)
            if arch not in complete and guard is not sympy.false:
                yield guard, alternative
            if guard is TRUE:
                complete.add(arch)

    def _aligned(self, aligned: Aligned, places: SlotPlaces, given: Expr) -> Expr:
        """The guard for an alignment. The runtime aligns temporaries to 256 bytes itself."""
        place, offset = places[aligned.slot], aligned.offset
        if self._domain.proves(divisible(offset, aligned.multiple), [given]):
            offset = ZERO
        if place.kind == "held":
            if aligned.multiple > self._held[place.number].alignment:
                return sympy.false
            self.relied_on[place.number] = max(self.relied_on[place.number], aligned.multiple)
        base = ZERO if place.kind in ("held", "temporary") else place.address
        return divisible(base + offset, aligned.multiple)
