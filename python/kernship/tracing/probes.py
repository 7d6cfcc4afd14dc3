"""Finds out whether the user's code depends on answers that may be different where it runs.

A trace answers some questions with a guess. A model's input is taken to have the example's layout,
and an *estimate* is given for the GPU's name, memory, multiprocessor count and capability, and for
a kernel's use of registers. Code normally uses these only to schedule kernels. To check that, a
*probe* runs it again with other answers, and compares the calls that it makes.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import sympy

from ..errors import Site, is_library_file, refusal
from ..ir.events import Buffer, LaunchEvent, Trace, Written
from ..ir.launches import MAX_ALIGNMENT, Alternative, Request
from ..support.archs import ARCHS
from ..support.log import Progress
from ..symbolic.domain import Point
from ..symbolic.functions import ZERO, at_most, equal
from . import attention_probes, gaps, other_answers, resemblance
from .device import CAPABILITY, MULTIPROCESSORS
from .explore import Gap, Paths
from .open_guesses import OpenGuesses
from .probe_run import run_probe, scratch_job
from .resemblance import ProbeOutcome
from .stride_probes import laid_out, minds_layouts
from .tracer import TraceJob, shift_of


def check(job: TraceJob, paths: Paths, written: Written, progress: Progress) -> None:
    """Make the export refuse the calls for which a guess would give another result than eager."""
    for trace in paths.traces:
        if not job.call:
            gaps.check(job, trace, written)
            attention_probes.check(job, trace, written)
        if not job.options.layouts.strided and minds_layouts(trace, written):
            progress("checking the trace with other layouts of the inputs")
            trace.laid_out = laid_out(job, trace, written)
        for what, (value, site) in trace.estimates.items():
            if what == CAPABILITY:  # see `check_binaries`
                continue
            progress(f"checking the trace with other values for {what}")
            if not _estimate_matters(job, trace, what, value):
                continue
            if what != MULTIPROCESSORS:
                raise refusal(
                    f"what the code computes depends on {what}, which may be different when it "
                    "runs; use that only to configure kernels, or write a number instead",
                    site,
                )
            paths.gaps.append(_other_gpus(job, trace, "the result depends on"))


def check_binaries(
    job: TraceJob, paths: Paths, alternatives: Callable[[Request], Sequence[Alternative]]
) -> None:
    """The rest of `check`, which needs the compiled kernels."""
    for trace in paths.traces:
        launches = (event for event in trace.events if isinstance(event, LaunchEvent))
        binaries = [a.binary for launch in launches for a in alternatives(launch.request)]
        # A kernel that reads its multiprocessor's id may index scratch that the count has sized.
        if MULTIPROCESSORS in trace.estimates and any(b.reads_smid for b in binaries):
            paths.gaps.append(_other_gpus(job, trace, "a kernel reads %smid, and may rely on"))
        if CAPABILITY in trace.estimates:
            arch, site = trace.estimates[CAPABILITY]
            if all(b.ptx for b in binaries if b.arch == arch):  # or no later GPU can run them
                paths.gaps += _later_gpus(job, trace, int(arch), site)


def _estimate_matters(job: TraceJob, trace: Trace, what: str, value: int | str) -> bool:
    def probe(answer: int | str, point: Point | None = None) -> ProbeOutcome:
        return run_probe(job, trace, {what: answer}, point)

    if isinstance(value, str):
        return ProbeOutcome.DIFFERENT in map(probe, other_answers.names(value, job.footprint))
    ends = other_answers.ends(what, value)
    if ProbeOutcome.DIFFERENT in map(probe, ends):
        return True
    guesses = OpenGuesses(scratch_job(job, {}), trace)
    symbol = guesses.estimate(what, value, *ends)
    return bool(
        guesses.that_matter(lambda at, given: probe(given[symbol], at), resemblance.beyond_schedule)
    )


def alignments_fixed(job: TraceJob, trace: Trace, written: Collection[Buffer]) -> set[int]:
    """A model's inputs whose alignment does more than choose kernels, or decide on a copy."""

    def matters(index: int, buffer: Buffer) -> bool:
        guesses, what = OpenGuesses(scratch_job(job, {}), trace), shift_of(index)
        symbol = guesses.estimate(what, 0, 0, MAX_ALIGNMENT // buffer.dtype.itemsize - 1)
        copies = () if buffer in written else ("clone", "contiguous")

        def probe(point: Point, given: Mapping[sympy.Symbol, int]) -> ProbeOutcome:
            return run_probe(job, trace, {what: given[symbol]}, point, copies)

        return bool(guesses.that_matter(probe, resemblance.beyond_schedule))

    asked = (i for i, site in trace.asked.addresses.items() if not is_library_file(site.file))
    buffers = {index: trace.inputs[index].buffer for index in asked}
    return {i for i, buffer in buffers.items() if buffer.alignment > 1 and matters(i, buffer)}


def _other_gpus(job: TraceJob, trace: Trace, cause: str) -> Gap:
    count, site = trace.estimates[MULTIPROCESSORS]
    differs = sympy.Not(equal(job.signature.multiprocessors(int(count)), ZERO + count))
    reason = f"{cause} the number of multiprocessors, which was {count} at export"
    return Gap((*trace.region, differs), site, reason)


def _later_gpus(job: TraceJob, trace: Trace, arch: int, site: Site) -> list[Gap]:
    """Of the later GPUs that would take the code for `arch`, those that eager treats otherwise."""
    for later in sorted(other for other in ARCHS if other > arch):
        if later in job.signature.archs:
            break
        if run_probe(job, trace, {CAPABILITY: later}) is ProbeOutcome.DIFFERENT:
            reason = f"the result depends on {CAPABILITY}; export again with this GPU in archs"
            return [Gap((*trace.region, at_most(later, job.signature.device_arch())), site, reason)]
    return []
