"""Writes an assembled op into the format's tables."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import sympy
import torch

from .. import _native, frontends
from .._native import Access, ExprKind, StepKind, SymbolKind
from ..errors import refusal
from ..frontends.tables import alternative_table
from ..lowering.transfers import Dense
from ..runtime.tensors import dtype_code
from ..symbolic.domain import Region
from ..symbolic.encoding import Lowering
from ..symbolic.functions import TRUE, ZERO, Expr, Sizes, at_most, divisible, free_symbols, maximum
from ..tracing.driver import Analysis
from ..tracing.explore import Gap
from .events import Launch


class Place(NamedTuple):
    kind: Literal["input", "output", "temporary"]
    number: int


type Slots = dict[int | None, Place]  # None is a launch's scratch memory


@dataclass(frozen=True)
class Port:
    """An input or output of an op."""

    name: str
    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes
    access: Access = Access.Read
    storage: int = 0
    same_as: int = -1
    view_of: int = -1  # the input that an output is a view of
    offset: Expr = ZERO


@dataclass(frozen=True)
class Placed:
    """A step with a place for each of its views."""

    step: Dense | Launch
    compiled_for: Region | None  # None for the user's own launches
    places: tuple[Place, ...]

    def key(self) -> object:
        """Equal for steps that do the same."""
        if isinstance(self.step, Launch):
            alignments = tuple(view.buffer.alignment for view in self.step.views)
            return (
                self.places,
                alignments,
                *((call.condition, call.request) for call in self.step.calls),
            )
        return self.places, *(v.offset for v in self.step.views), self.step.bytes, self.step.pattern


@dataclass
class Body:
    steps: list[Placed]
    temporaries: list[Expr]


class Writer:
    def __init__(
        self, analysis: Analysis, inputs: Sequence[Port], outputs: Sequence[Port], all_scalars: bool
    ) -> None:
        self._kernels, self._signature = analysis.kernels, analysis.job.signature
        self._domain, self._site = self._signature.domain, analysis.job.site
        self._inputs, self._outputs = inputs, outputs
        self._addresses: dict[sympy.Symbol, _native.Symbol] = {}
        self._declared: set[sympy.Symbol] = set()
        self._binaries: dict[frontends.Binary, int] = {}
        self._limits: dict[tuple[Expr, str], list[Region]] = {}
        self._lower = Lowering(self._declare)
        self._lower(ZERO)  # so that fields left at their default name a valid expression
        for scalar in self._signature.scalars if all_scalars else ():
            self._lower(scalar)

    def _declare(self, symbol: sympy.Symbol) -> _native.Symbol:
        self._declared.add(symbol)
        return self._addresses.get(symbol) or self._domain.variables[symbol].declaration()

    def uses_scalars(self) -> bool:
        return not self._declared.isdisjoint(self._signature.scalars)

    def unbound_sizes(self) -> set[sympy.Symbol]:
        bound = {size for port in self._inputs for size in (*port.sizes, *port.strides)}
        return (self._declared & set(self._domain.of_kind(SymbolKind.Size))) - bound

    def write(
        self, name: str, gaps: Sequence[Gap], bodies: Sequence[tuple[Body, Expr]], metadata: str
    ) -> _native.OpData:
        inputs = [
            _native.Input(**self._port(p), access=p.access, storage=p.storage, same_as=p.same_as)
            for p in self._inputs
        ]
        outputs = [
            _native.Output(**self._port(p), input=p.view_of, offset=self._lower(p.offset))
            for p in self._outputs
        ]
        variants = [
            _native.Variant(
                guard=self._gap_guard(sympy.And(*gap.region)),
                refusal=f"{gap.site.short}: {gap.reason}",
            )
            for gap in gaps
        ]
        working = [self._variant(body, guard) for body, guard in bodies]
        for (beyond, reason), regions in self._limits.items():
            guard = self._lower(self._domain.simplified(regions) & beyond)
            variants.append(_native.Variant(guard=guard, refusal=reason))
        for count in self._declared & {*self._domain.of_kind(SymbolKind.Multiprocessors)}:
            most = self._domain.variables[count].high
            reason = f"it was exported for GPUs of up to {most} multiprocessors"
            guard = self._lower(sympy.Not(at_most(count, most)))
            variants.insert(0, _native.Variant(guard=guard, refusal=reason))
        variants += working
        binaries = [_native.Binary(**vars(binary)) for binary in self._binaries]
        return _native.OpData(
            name=name,
            symbols=self._lower.pool.symbols(),
            exprs=self._lower.pool.exprs(),
            inputs=inputs,
            outputs=outputs,
            variants=variants,
            archs=self._signature.archs,
            binaries=binaries,
            metadata=metadata,
        )

    def _gap_guard(self, condition: Expr) -> int:
        """Shapes are also inferred with no GPU at hand; the count is then 0 and refuses nothing."""
        lower, guard = self._lower, self._lower(condition)
        for count in condition.free_symbols & {*self._domain.of_kind(SymbolKind.Multiprocessors)}:
            guard = lower.node(ExprKind.Select, lower(count), guard, lower(ZERO))
        return guard

    def _port(self, port: Port) -> dict[str, object]:
        counts = self._domain.of_kind(SymbolKind.Multiprocessors)
        if not free_symbols((*port.sizes, *port.strides, port.offset)).isdisjoint(counts):
            raise refusal(
                "the shape of a result depends on kernship.multiprocessors(), which may size only "
                "grids, arguments and tensors that stay among the kernels",
                self._site,
            )
        code, bits = dtype_code(port.dtype)
        sizes, strides = [*map(self._lower, port.sizes)], [*map(self._lower, port.strides)]
        return {
            "name": port.name,
            "dtype_code": code,
            "dtype_bits": bits,
            "sizes": sizes,
            "strides": strides,
        }

    def _number(self, place: Place) -> int:
        inputs, outputs = len(self._inputs), len(self._outputs)
        return {"input": 0, "output": inputs, "temporary": inputs + outputs}[
            place.kind
        ] + place.number

    def _variant(self, body: Body, guard: Expr) -> _native.Variant:
        scratch, scratch_sizes = Place("temporary", len(body.temporaries)), list[Expr]()
        steps = []
        for placed in body.steps:
            step = placed.step
            if isinstance(step, Dense):
                steps.append(self._dense(step, placed.places))
                continue
            alternatives, first = [], 0
            for call in step.calls:
                places: Slots = dict(enumerate(placed.places[first : first + len(call.views)]))
                first += len(call.views)
                tested = [
                    frontends.Aligned(slot, ZERO, view.buffer.alignment)
                    for slot, view in enumerate(call.views)
                    if view.buffer.alignment > 1
                ]
                for launch in self._kernels.alternatives(call.request, placed.compiled_for):
                    given = (guard, self._kernels.on(launch.binary.arch))
                    if self._domain.possible(*given, call.condition, *launch.guard):
                        needs = self._domain.simplified([(call.condition, *launch.guard)], given)
                        strict = dataclasses.replace(launch, aligned=(*launch.aligned, *tested))
                        alternatives.append((strict, needs, places | {None: scratch}))
                        # Those that the solver can weigh are among the gaps.
                        for limit in (limit for limit in launch.limits if limit.on_floats):
                            reason = f"{step.site.short}: {call.request.name}: {limit.reason}"
                            where = self._limits.setdefault((limit.beyond, reason), [])
                            where.append((*given, needs))
            reachable = self._reachable(alternatives)
            scratch_sizes += [
                launch.scratch_bytes for launch, _, _ in reachable if launch.scratch_bytes != 0
            ]
            name = step.calls[0].request.name
            if not reachable:
                # Nothing compiled for these sizes; `gaps` has the compiler's reason.
                reason = f"{step.site.short}: {name} has no binary for these sizes"
                return _native.Variant(guard=self._lower(guard), refusal=reason)
            written = [self._alternative(*item) for item in reachable]
            steps.append(
                _native.Step(
                    kind=StepKind.Launch, name=name, site=step.site.short, alternatives=written
                )
            )
        temporaries = [*body.temporaries, *([maximum(*scratch_sizes)] if scratch_sizes else [])]
        return _native.Variant(
            guard=self._lower(guard), temporaries=[*map(self._lower, temporaries)], steps=steps
        )

    def _reachable(
        self, alternatives: Sequence[tuple[frontends.Alternative, Expr, Slots]]
    ) -> list[tuple[frontends.Alternative, Expr, Slots]]:
        """With alignment added to each guard, and none after one that always holds."""
        kept, complete = [], set()
        for launch, needs, places in alternatives:
            guard = sympy.And(needs, *(self._aligned(a, places, needs) for a in launch.aligned))
            if launch.binary.arch not in complete:
                kept.append((launch, guard, places))
            if guard is TRUE:
                complete.add(launch.binary.arch)
        return kept

    def _aligned(self, aligned: frontends.Aligned, places: Slots, needs: Expr) -> Expr:
        place, offset = places[aligned.slot], aligned.offset
        if self._domain.proves(divisible(offset, aligned.multiple), [needs]):
            offset = ZERO
        if place.kind == "temporary":
            return divisible(offset, aligned.multiple)
        number = self._number(place)
        symbol = sympy.Symbol(f"address{number}", integer=True, nonnegative=True)
        name = f"address({[*self._inputs, *self._outputs][number].name})"
        self._addresses[symbol] = _native.Symbol(
            name=name, kind=SymbolKind.Address, max=255, buffer=number
        )
        return divisible(symbol + offset, aligned.multiple)

    def _pointer(self, place: Place, offset: Expr) -> _native.Pointer:
        return _native.Pointer(self._number(place), self._lower(offset))

    def _dense(self, step: Dense, places: Sequence[Place]) -> _native.Step:
        pointers = [
            self._pointer(place, view.offset)
            for place, view in zip(places, step.views, strict=True)
        ]
        return _native.Step(
            kind=StepKind.Copy if step.source else StepKind.Fill,
            name="a copy" if step.source else "a fill",
            site=step.site.short,
            target=pointers[0],
            source=pointers[-1],
            bytes=self._lower(step.bytes),
            pattern=int.from_bytes(step.pattern, "little"),
            pattern_bytes=len(step.pattern),
        )

    def _alternative(
        self, launch: frontends.Alternative, guard: Expr, places: Slots
    ) -> _native.Alternative:
        binary = self._binaries.setdefault(launch.binary, len(self._binaries))
        return alternative_table(
            launch, self._lower, guard, binary, lambda slot: self._number(places[slot])
        )
