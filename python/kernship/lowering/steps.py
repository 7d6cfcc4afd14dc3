"""Lowers the events of one path through the user's code."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import sympy
import torch

from .._native import SymbolKind
from ..errors import Site, refusal
from ..ir.events import Buffer, Copy, Event, Fill, LaunchEvent
from ..support.archs import ARCHS
from ..symbolic.domain import Point, Region, UndecidedError
from ..symbolic.functions import TRUE, ZERO, Expr, equal, product
from ..tracing.signature import Signature
from . import dropped_masks, repeats, runs, transfers
from .repeats import Step
from .runs import BoundRun

if TYPE_CHECKING:
    from .fusing import Fuser

type OnStep = Callable[[Step, Region], object]  # takes the region to compile the step for

MAX_LOWERINGS = 64  # of one path
_INT32_LIMITS = {sympy.Integer(2**31 - 1), sympy.Integer(2**31)}


@dataclass
class Lowered:
    """The steps for the calls that meet `guards`, or the reason why those calls are refused.

    Each step comes with the region to compile it for, which is None for the user's own launches.
    """

    guards: list[Expr] = field(default_factory=list)
    steps: list[tuple[Step, Region | None]] = field(default_factory=list)
    refusal: tuple[Site, str] | None = None


class Lowering:
    """Lowers the paths of one capture.

    With `one_path`, a path is lowered only for the calls that are like its typical one. `gpus`
    holds the local GPU by its architecture, if kernels can be tuned on it. `with_libraries` lets
    matrix products be calls of cuBLASLt.
    """

    def __init__(
        self,
        signature: Signature,
        one_path: bool,
        gpus: Mapping[int, torch.device],
        with_libraries: bool,
    ) -> None:
        self._signature, self._domain = signature, signature.domain
        self._one_path, self._gpus, self._with_libraries = one_path, gpus, with_libraries

    @functools.cached_property
    def _fuser(self) -> "Fuser":
        from .fusing import Fuser  # Inductor takes seconds to import

        return Fuser(self._domain, self._one_path)

    def lower(
        self,
        events: Sequence[Event],
        kept: Collection[Buffer],
        region: Region,
        point: Point,
        on_step: OnStep,
    ) -> Iterator[Lowered]:
        """Lowerings that together serve every call in `region`. Their guards do not overlap.

        `kept` holds the buffers that outlive the steps. `point` is a typical call, which may decide
        what is fast but never what is right. Generated code is right only under some assumptions,
        so the solver looks for calls that break them, and the events are lowered again for those.

        `on_step` hears of the steps of each new run at once, before it is known whether a later run
        refuses these calls.
        """
        events = dropped_masks.with_tests(runs.live(events, kept))
        domain, items = self._domain, [*runs.grouped(events, kept)]
        left: list[Expr] = []  # conditions that exclude the calls which are served already
        narrow: list[Expr] = []  # the conditions for indexing in 32 bits
        for _ in range(MAX_LOWERINGS):
            wide = not domain.contains(narrow, point)
            lowered = self._lower_at(items, (*region, *left), point, wide, on_step)
            guards = [g for g in dict.fromkeys(lowered.guards) if not domain.proves(g, region)]
            narrow += [g for g in guards if not wide and g.atoms(sympy.Integer) & _INT32_LIMITS]
            lowered.guards = [*left, *guards]
            yield lowered
            left.append(sympy.Not(sympy.And(*guards)))
            if self._one_path or not guards or not (other := self._near((*region, *left), point)):
                return
            point = other
        raise refusal(
            f"these operators need over {MAX_LOWERINGS} different sets of kernels across the "
            "declared sizes; narrow the ranges",
            next(item.site for item in items if isinstance(item, BoundRun)),
        )

    def _near(self, region: Region, point: Point) -> Point | None:
        """A point in `region` that keeps as many of the example's sizes as it can, or None."""
        domain, example = self._domain, self._signature.example
        try:
            if domain.find(region, thorough=True) is None:
                return None
            for symbol in domain.integers():
                wish = equal(symbol, ZERO + example[symbol])
                if example[symbol] > 1 and domain.find((*region, wish)):
                    region = (*region, wish)
            return {**point, **(domain.typical(region) or {})}
        except UndecidedError:
            return None  # if there are such calls, no variant takes them, and they are refused

    def _lower_at(
        self,
        items: Sequence[Event | BoundRun],
        region: Region,
        point: Point,
        wide: bool,
        on_step: OnStep,
    ) -> Lowered:
        lowered = Lowered()
        known: dict[Hashable, tuple[BoundRun, list[Step], Region]] = {}
        for item in items:
            if isinstance(item, LaunchEvent):
                lowered.steps.append((item, None))
            elif isinstance(item, Fill | Copy):
                # Compiled for all sizes, so that other variants and ops can share it.
                lowered.steps.append((transfers.lower(item, self._domain, region, point), (TRUE,)))
            elif isinstance(item, BoundRun):
                if earlier := known.get(likeness := repeats.likeness(item)):
                    first, steps, guards = earlier
                    steps = repeats.repeated(steps, first, item)
                else:
                    steps, guards = self._lower_run(lowered, item, region, point, wide)
                    known[likeness] = item, steps, guards
                    for step in steps:
                        on_step(step, guards)
                lowered.steps += [(step, guards) for step in steps]
                if lowered.refusal:
                    break
            else:
                raise refusal(f"a {type(item).__name__} event cannot be part of an op", item.site)
        return lowered

    def _lower_run(
        self, lowered: Lowered, bound: BoundRun, region: Region, point: Point, wide: bool
    ) -> tuple[list[Step], Region]:
        """A run's steps and the region to compile them for. Its guards are added to `lowered`."""
        from .fusing import FusionTarget

        domain, signature = self._domain, self._signature
        nothing = sympy.And(*(equal(product(view.sizes), ZERO) for view in bound.written))
        if bound.written and domain.contains([nothing], point):
            lowered.guards.append(nothing)
            return [], ()
        arch = int(point[signature.arch])
        gpu = self._gpus.get(arch)
        count = gpu and torch.cuda.get_device_properties(gpu).multi_processor_count
        count = count or ARCHS[arch].multiprocessors
        target = FusionTarget(arch, count, wide, gpu, self._with_libraries)
        fused = self._fuser.fuse(bound, region, point, target)
        guards = (*fused.guards, equal(signature.arch, sympy.Integer(arch)))
        lowered.guards += guards
        if failure := fused.failure:
            index = failure.index
            if index is None:
                index = bound.sites.index(bound.site)
            site, reason = bound.sites[index], f"{runs.name_of(bound.run, index)} {failure}"
            # Eager PyTorch refuses some operators at the edges too, such as the max of nothing.
            at_an_edge = wide or any(point[s] < 2 for s in domain.of_kind(SymbolKind.Size))
            if not at_an_edge or domain.contains((*region, *lowered.guards), signature.example):
                raise refusal(reason, site) from failure.__cause__
            lowered.refusal = (site, reason)
        for expr in () if self._one_path else fused.fixed:
            if not domain.cases([expr], region, MAX_LOWERINGS // 2):
                raise refusal(
                    f"these operators need {domain.text(expr)} as a plain number, and it takes "
                    f"over {MAX_LOWERINGS // 2} values; narrow its range or make it static",
                    bound.site,
                )
        return [
            transfers.lower(event, domain, guards, point) if isinstance(event, Copy) else event
            for event in fused.events
        ], guards
