"""Compiles every launch of a capture for the sizes that reach it."""

from collections.abc import Callable, Iterator, Sequence

import sympy

from .._native import ParamKind
from ..errors import Error, GuardError, Site, located, refusal
from ..ir.events import Buffer, Copy, Event, Fill, LaunchEvent, Trace
from ..ir.launches import Alternative, Built, Failure, Files, Request, joined
from ..support.archs import ARCHS
from ..support.log import Progress
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import FALSE, TRUE, Expr, at_most, divisible, equal
from ..tracing.explore import Gap
from ..tracing.signature import Signature

_MAX_GRID = (2**31 - 1, 65535, 65535)


class Kernels:
    """The compiled kernels of a capture, for each target architecture.

    Compilation starts on construction, and a launch that several traces request is compiled once.
    After `wait`, `gaps` holds the sizes that no binary can serve, and `notes` says where a slower
    binary has to run.
    """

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
                if isinstance(event, LaunchEvent):
                    regions, _ = reached.setdefault(event.request, ({}, event.site))
                    regions[trace.region] = None
        for request, (regions, site) in reached.items():
            self._regions[request] = (self._domain.simplified([*regions]),)
            self.start(request, self._regions[request], site)

    def start(self, request: Request, region: Region, site: Site) -> None:
        """Start compiling `request` for the calls in `region`, unless that was already done."""
        for arch in self._signature.archs:
            key, here = (request, region, arch), (*region, self.on(arch))
            if key not in self._pending and key not in self._built and self._domain.possible(*here):
                try:
                    self._pending[key] = (request.build(self._domain, here, arch), site)
                except Error as error:
                    raise located(error, site) from None

    def on(self, arch: int) -> Expr:
        """The condition that the op runs on `arch`."""
        return equal(self._signature.arch, sympy.Integer(arch))

    def wait(self) -> None:
        """Finish compiling, and collect gaps and notes. Raises if the example itself cannot run."""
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
                raise located(error, site) from None
            here = (*region, self.on(arch))
            uncovered = [sympy.Not(sympy.And(*a.guard)) for a in built.alternatives]
            problems = [(failure, uncovered) for failure in built.failures]
            problems += [(Failure(*limit, GuardError), []) for limit in self._limits(built)]
            for failure, lost in problems:
                gap = Gap((*here, *failure.region), site, f"{request.name}: {failure.reason}")
                example = {**self._signature.example, self._signature.arch: arch}
                if self._domain.contains(gap.region, example):
                    raise refusal(gap.reason, site, kind=failure.kind)
                self._report(gap, lost)

    def _report(self, problem: Gap, lost: Sequence[Expr]) -> None:
        """Record a problem as a gap, or as a note if another alternative serves all of its sizes.

        `lost` holds the conditions under which no alternative can run.
        """
        if self._domain.possible(*problem.region, *lost):
            self.gaps.append(Gap((*problem.region, *lost), problem.site, problem.reason))
        elif self._domain.possible(*problem.region):
            where = self._domain.text(self._domain.simplified([problem.region]))
            self.notes.append(
                f"a slower binary runs where {where}: {problem.site.short}: {problem.reason}"
            )

    def _limits(self, built: Built) -> Iterator[tuple[Region, str]]:
        """The regions in which a launch would exceed a limit, each with the reason."""
        limits: dict[tuple[Expr, str], list[Region]] = {}
        # Limits stated by the front end. The runtime does not check these itself, so they become
        # gaps unless the solver proves that they are never exceeded.
        own: set[tuple[Expr, str]] = set()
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
        """The compiled alternatives of a launch, for all architectures.

        For a launch that is not from a trace, pass the `region` that was given to `start`.
        """
        self.wait()
        keys = ((request, region or self._regions[request], a) for a in self._signature.archs)
        return [a for key in keys if key in self._built for a in self._built[key].alternatives]

    def files(self) -> Files | None:
        """The files that the compilers read, other than Python code; None if not all are known."""
        self.wait()
        return joined(built.files for built in self._built.values())

    def written(self, event: Event) -> set[Buffer]:
        """The buffers that an event may write."""
        if isinstance(event, LaunchEvent):
            slots = {slot for a in self.alternatives(event.request) for slot in a.written}
            # A launch that saves an address counts as writing there, unless that is to const.
            reached = (v.buffer for v, saver in event.reached if v.buffer in self.written(saver))
            return {*(event.views[slot].buffer for slot in slots), *reached}
        if isinstance(event, Fill | Copy):
            return {event.target.buffer}
        return {view.buffer for view in event.results if view}


def _beyond_limits(alternative: Alternative, domain: Domain) -> Iterator[tuple[Expr, str]]:
    """For each of CUDA's limits on a launch, the condition that exceeds it, and a message."""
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
