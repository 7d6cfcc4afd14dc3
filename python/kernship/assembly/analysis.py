"""From a function and example inputs to checked traces with compiled kernels."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from ..errors import Site
from ..ir.events import Buffer, Compute, LaunchEvent, Source, Trace, Written
from ..lowering.steps import Lowering
from ..runtime.demands import Demand
from ..symbolic.domain import Region
from ..tracing import later_calls, leeway, probes, rerun
from ..tracing.driver import Tracing, traced
from ..tracing.explore import Gap
from ..tracing.journal import DivergenceError
from ..tracing.options import TraceOptions
from ..tracing.state.values import has_other_threads
from .compiling import Kernels
from .saved_addresses import add_reached_tensors


@dataclass
class Analysis(Tracing):
    """A function's traces, checked by reruns, together with their compiled kernels."""

    kernels: Kernels
    demands: list[Demand]  # on calls from Python
    unchecked: list[Trace]  # those that have not been rerun yet; see `finish_checks`

    def finish_checks(self) -> None:
        """Rerun the traces for which that was put off until their kernels are being compiled."""
        while self.unchecked:
            rerun.check(self.job, self.unchecked.pop(), self.progress)

    def writes(self, trace: Trace) -> collections.Counter[Buffer]:
        """How many of the trace's events may write each buffer."""
        return collections.Counter(b for event in trace.events for b in self.kernels.written(event))

    @functools.cached_property
    def written(self) -> set[Source]:
        """The arguments and held tensors that some path may write."""
        return {b.source for trace in self.paths.traces for b in self.writes(trace) if b.source}

    @functools.cached_property
    def lowerings(self) -> dict[bool, Lowering]:
        """By whether the steps may call cuBLASLt."""
        signature, one_path = self.job.signature, self.job.options.sizes.one_path
        return {calls: Lowering(signature, one_path, self.gpus, calls) for calls in (False, True)}

    @functools.cached_property
    def gaps(self) -> list[Gap]:
        """The gaps from tracing and compiling, merged into one condition per line and reason."""
        domain = self.job.signature.domain
        regions: dict[tuple[Site, str], list[Region]] = {}
        for gap in (*self.paths.gaps, *self.kernels.gaps):
            regions.setdefault((gap.site, gap.reason), []).append(gap.region)
        return [Gap((domain.simplified(r),), site, reason) for (site, reason), r in regions.items()]

    def refusals(self) -> list[Gap]:
        """The calls to refuse although each size is in range: by Dim relations, gaps or floats."""
        signature = self.job.signature
        declared = (
            Gap(
                (sympy.Not(rule),),
                self.job.site,
                f"dynamic_shapes requires {signature.domain.text(rule)}",
            )
            for rule in signature.domain.constraints
            if signature.arch not in rule.free_symbols
        )
        return [*declared, *self.gaps, *self._beyond_float_limits()]

    def _beyond_float_limits(self) -> Iterator[Gap]:
        traces = self.paths.traces
        for limit in dict.fromkeys(limit for trace in traces for limit in trace.float_limits):
            regions = [trace.region for trace in traces if limit in trace.float_limits]
            # A limit on every path names no sizes, and so does not stand in the way of batching.
            for region in regions if len(regions) < len(traces) else [()]:
                yield Gap((*region, limit.beyond), limit.site, limit.reason)

    def call_rules(self) -> dict[str, Any]:
        """The entries of the metadata that say what a call from Python must check."""
        updated = sorted({index for trace in self.paths.traces for index in trace.updated})
        return {"demands": [demand.stored() for demand in self.demands], "updated": updated}

    def notes(self) -> list[str]:
        """What the user should know about this export."""
        text = self.job.signature.domain.text
        gaps = (
            f"cannot run where {text(g.region[0])}: {g.site.short}: {g.reason}" for g in self.gaps
        )
        return [*self.job.signature.notes, *self.job.notes, *self.kernels.notes, *gaps]


@contextlib.contextmanager
def analyse(function: Callable[..., Any], inputs: Any, options: TraceOptions) -> Iterator[Analysis]:
    """Trace, check and compile `function`. Further kernels can be compiled only in this block."""
    # Another thread's first call may set the model up between a trace and its check.
    for may_retry in (has_other_threads(), False):
        with traced(function, inputs, options) as tracing:
            try:
                analysis = compiled(tracing)
            except DivergenceError:
                if may_retry:
                    continue
                raise
            yield analysis
            return


def written_by(tracing: Tracing) -> Written:
    """Tells what the traces' events write. It compiles the kernels only once asked about one."""

    @functools.cache
    def kernels(of_launches: bool) -> Kernels:
        traces = tracing.paths.traces if of_launches else []
        return Kernels(tracing.job.signature, traces, tracing.progress)

    return lambda event: kernels(isinstance(event, LaunchEvent)).written(event)


def compiled(tracing: Tracing) -> Analysis:
    """Compile the traces' kernels, and meanwhile check each trace with plain integers."""
    job, paths, progress = tracing.job, tracing.paths, tracing.progress
    kernels = Kernels(job.signature, paths.traces, progress)
    # A jitted call has been rerun at its own sizes already. If it has operators, the other reruns
    # fill the time in which their kernels compile.
    unchecked = [
        trace
        for trace in paths.traces
        if job.call and any(isinstance(event, Compute) for event in trace.events)
    ]
    for trace in paths.traces:
        if trace not in unchecked:
            rerun.check(job, trace, progress)
    probes.check(job, paths, kernels.written, progress)
    kernels.wait()
    probes.check_binaries(job, paths, kernels.alternatives)
    for trace in paths.traces:
        add_reached_tensors(trace, kernels)
    later_calls.check(job, paths.traces, kernels.written, kernels.alternatives, progress)
    # The guards of a jitted call leave it no leeway.
    demands = [] if job.call else leeway.demands(job, paths.traces, kernels.written, progress)
    return Analysis(job, paths, progress, tracing.gpus, kernels, demands, unchecked)
