"""Compiles every launch of a capture for the sizes that reach it."""

from collections.abc import Callable, Iterator, Sequence

import sympy

from .._native import ParamKind
from ..errors import Error, Site, refusal
from ..frontends import Alternative, Built, Files, Request, joined
from ..ir.events import Buffer, Call, Copy, Fill, Launch, Step, Trace
from ..support.archs import ARCHS
from ..support.log import Progress
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import FALSE, TRUE, Expr, at_most, divisible, equal
from ..tracing.explore import Gap
from ..tracing.signature import Signature

_MAX_GRID = (2**31 - 1, 65535, 65535)


class Kernels:
    """Starts compiling when constructed. A request that many traces make is compiled once."""

    def __init__(self, signature: Signature, traces: Sequence[Trace], progress: Progress) -> None:
        self._signature, self._domain, self._progress = signature, signature.domain, progress
        self._pending: dict[tuple[Request, Region, int], tuple[Callable[[], Built], Site]] = {}
        self._built: dict[tuple[Request, Region, int], Built] = {}
        self._regions: dict[Request, Region] = {}
        self.gaps: list[Gap] = []
        self.notes: list[str] = []
        reached: dict[Request, tuple[dict[Region, None], Site]] = {}
        for trace in traces:
            for event in trace.events:
                for call in event.calls if isinstance(event, Launch) else ():
                    regions, _ = reached.setdefault(call.request, ({}, event.site))
                    regions[(*trace.region, call.condition)] = None
        for request, (regions, site) in reached.items():
            self._regions[request] = (self._domain.simplified([*regions]),)
            self.start(request, self._regions[request], site)

    def start(self, request: Request, region: Region, site: Site) -> None:
        for arch in self._signature.archs:
            key, here = (request, region, arch), (*region, self.on(arch))
            if key not in self._pending and key not in self._built and self._domain.possible(*here):
                try:
                    self._pending[key] = (request.build(self._domain, here, arch), site)
                except Error as error:
                    raise refusal(str(error), site) from None

    def on(self, arch: int) -> Expr:
        return equal(self._signature.arch, sympy.Integer(arch))

    def wait(self) -> None:
        total = len(self._built) + len(self._pending)
        while self._pending:
            key = request, region, arch = next(iter(self._pending))
            finish, site = self._pending.pop(key)
            self._progress(
                f"compiling {request.name} for sm_{arch} ({len(self._built) + 1} of {total})"
            )
            try:
                built = self._built[key] = finish()
            except Error as error:
                raise refusal(str(error), site) from None
            here = (*region, self.on(arch))
            uncovered = [sympy.Not(sympy.And(*a.guard)) for a in built.alternatives]
            problems = [(f.region, f.reason, uncovered) for f in built.failures]
            for where, reason, lost in (
                *problems,
                *((*limit, []) for limit in self._limits(built)),
            ):
                self._report(Gap((*here, *where), site, f"{request.name}: {reason}"), lost, arch)

    def _report(self, problem: Gap, lost: Sequence[Expr], arch: int) -> None:
        """`lost` narrows a problem to the sizes that no other alternative serves."""
        if self._domain.contains(
            problem.region, {**self._signature.example, self._signature.arch: arch}
        ):
            raise refusal(problem.reason, problem.site)
        if self._domain.possible(*problem.region, *lost):
            self.gaps.append(Gap((*problem.region, *lost), problem.site, problem.reason))
        elif self._domain.possible(*problem.region):
            where = self._domain.text(self._domain.simplified([problem.region]))
            self.notes.append(
                f"a slower binary runs where {where}: {problem.site.short}: {problem.reason}"
            )

    def _limits(self, built: Built) -> Iterator[tuple[Region, str]]:
        """Sizes at which the runtime will refuse a launch."""
        limits: dict[tuple[Expr, str], list[Region]] = {}
        own: set[tuple[Expr, str]] = set()  # only a gap enforces these, so doubt counts as one
        for alternative in built.alternatives:
            stated = [(x.beyond, x.reason) for x in alternative.limits if not x.on_floats]
            own.update(stated)
            for beyond, reason in (*_beyond_limits(alternative, self._domain), *stated):
                if beyond is not FALSE:
                    limits.setdefault((beyond, reason), []).append(alternative.guard)
        for (beyond, reason), guards in limits.items():
            region = (beyond, sympy.Or(*(sympy.And(*guard) for guard in guards)))
            doubtful = (beyond, reason) in own and self._domain.possible(*region)
            if doubtful or self._domain.find(region):
                yield region, reason

    def alternatives(self, request: Request, region: Region | None = None) -> list[Alternative]:
        """For all architectures. `region` is the one given to `start`, if that was needed."""
        self.wait()
        keys = ((request, region or self._regions[request], a) for a in self._signature.archs)
        return [a for key in keys if key in self._built for a in self._built[key].alternatives]

    def files(self) -> Files | None:
        """What the compilers read besides Python code, or None if that cannot be known."""
        self.wait()
        return joined(built.files for built in self._built.values())

    def _written_by(self, call: Call) -> set[Buffer]:
        slots = {slot for a in self.alternatives(call.request) for slot in a.written}
        return {call.views[slot].buffer for slot in slots}

    def written(self, step: Step) -> set[Buffer]:
        if isinstance(step, Fill | Copy):
            return {step.target.buffer}
        return set().union(*map(self._written_by, step.calls))


def _beyond_limits(alternative: Alternative, domain: Domain) -> Iterator[tuple[Expr, str]]:
    launched = sympy.And(*(sympy.Not(equal(n, sympy.Integer(0))) for n in alternative.grid))
    for axis, extent, limit in zip("xyz", alternative.grid, _MAX_GRID, strict=True):
        yield (
            sympy.Not(at_most(extent, limit)) & launched,
            f"grid {axis} is over CUDA's limit of {limit}",
        )
    for param in alternative.params:
        signed, bits, value = param.kind == ParamKind.Int, 8 * param.bytes, param.value
        if param.kind in (ParamKind.Int, ParamKind.UInt) and isinstance(value, sympy.Expr):
            low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
            fits = TRUE if signed and bits == 64 else at_most(low, value)
            fits &= TRUE if bits == 64 else at_most(value, high)
            yield sympy.Not(fits), f"{param.name} does not fit its {bits}-bit parameter"
    arch, shared = alternative.binary.arch, alternative.shared_bytes
    room = ARCHS[arch].shared_bytes
    yield (
        sympy.Not(at_most(shared, room)),
        f"it needs {domain.text(shared)} bytes of shared memory, and sm_{arch} has {room}",
    )
    for axis, extent, size in zip("xyz", alternative.grid, alternative.cluster, strict=True):
        if size.is_Integer and size > 1:
            reason = f"grid {axis} is not a multiple of the cluster's {size}"
            yield sympy.Not(divisible(extent, int(size))) & launched, reason
