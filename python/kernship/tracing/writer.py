"""Writes an assembled op into the format's tables."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import sympy
import torch

from .. import _native, frontends
from .._native import Access, ParamKind, StepKind, SymbolKind
from ..symbolic.domain import Region
from ..symbolic.functions import TRUE, ZERO, Expr, Sizes, divisible, maximum
from ..symbolic.lowering import Lowering
from ..tensors import dtype_code
from .analysis import Analysis
from .events import Launch
from .explore import Gap
from .transfers import Dense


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
        self._domain = self._signature.domain
        self._inputs, self._outputs = inputs, outputs
        self._addresses: dict[sympy.Symbol, _native.Symbol] = {}
        self._declared: set[sympy.Symbol] = set()
        self._binaries: dict[frontends.Binary, int] = {}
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
                guard=self._lower(sympy.And(*gap.region)),
                refusal=f"{gap.site.short}: {gap.reason}",
            )
            for gap in gaps
        ]
        variants += [self._variant(body, guard) for body, guard in bodies]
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

    def _port(self, port: Port) -> dict[str, object]:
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
        params, maps = [], list[_native.TensorMap]()
        for param in launch.params:
            value, index = param.value, 0
            if isinstance(value, frontends.TensorMap):
                maps.append(self._tensor_map(value, places))
                value, index = ZERO, len(maps) - 1
            elif isinstance(value, frontends.Pointer):
                value, index = value.offset, self._number(places[value.slot])
            real = param.kind in (ParamKind.Float, ParamKind.BFloat)
            lowered = (self._lower.real if real else self._lower)(ZERO if value is None else value)
            params.append(
                _native.Param(
                    name=param.name, kind=param.kind, bytes=param.bytes, value=lowered, index=index
                )
            )
        return _native.Alternative(
            label=launch.label,
            guard=self._lower(guard),
            binary=self._binaries.setdefault(launch.binary, len(self._binaries)),
            grid=_native.Dim3(*map(self._lower, launch.grid)),
            block=_native.Dim3(*map(self._lower, launch.block)),
            cluster=_native.Dim3(*map(self._lower, launch.cluster)),
            shared_bytes=self._lower(launch.shared_bytes),
            cooperative=launch.cooperative,
            pdl=launch.pdl,
            params=params,
            tensor_maps=maps,
        )

    def _tensor_map(self, source: frontends.TensorMap, places: Slots) -> _native.TensorMap:
        return _native.TensorMap(
            base=self._pointer(places[source.base.slot], source.base.offset),
            dtype=source.dtype,
            sizes=[*map(self._lower, source.sizes)],
            strides=[*map(self._lower, source.strides)],
            box=source.box,
            element_strides=[1] * len(source.box),
            swizzle=source.swizzle,
            l2_promotion=source.l2_promotion,
            oob_fill=source.oob_fill,
        )
