"""From a function and example inputs to checked traces with compiled kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .. import _native, emulation
from ..assembly.compiling import Kernels
from ..errors import Error, Site, refusal, site_of, summary
from ..frontends import plugins, triton
from ..ir.events import Compute, Launch, Source
from ..runtime.tensors import arch_of, scratch_copies
from ..support import log
from ..support.archs import parse_archs
from ..support.patching import LOCK
from ..symbolic.domain import Region
from ..symbolic.functions import free_symbols
from . import eager, rerun
from .around import Around
from .explore import Gap, NotDynamicError, Paths, explore, follow_example
from .operators import Host
from .signature import Signature
from .tracer import Job


@dataclass
class Tracing:
    job: Job
    paths: Paths
    progress: log.Progress


@dataclass
class Analysis(Tracing):
    kernels: Kernels

    @functools.cached_property
    def gaps(self) -> list[Gap]:
        """Declared sizes that cannot run, each with a short condition."""
        domain = self.job.signature.domain
        regions: dict[tuple[Site, str], list[Region]] = {}
        for gap in (*self.paths.gaps, *self.kernels.gaps):
            regions.setdefault((gap.site, gap.reason), []).append(gap.region)
        return [Gap((domain.simplified(r),), site, reason) for (site, reason), r in regions.items()]

    def refusals(self) -> list[Gap]:
        """Every call that fits the signature's ranges and must be refused all the same."""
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
        return [*declared, *self.gaps]

    def notes(self) -> list[str]:
        """What the user should know about this export."""
        text = self.job.signature.domain.text
        gaps = (
            f"cannot run where {text(g.region[0])}: {g.site.short}: {g.reason}" for g in self.gaps
        )
        return [*self.job.signature.notes, *self.job.notes, *self.kernels.notes, *gaps]


def _gpu(inputs: tuple[Any, ...]) -> torch.device | None:
    if emulation.active_arch() is not None or not torch.cuda.is_available():
        return None
    placed = (item.device for item in inputs if isinstance(item, torch.Tensor) and item.is_cuda)
    return next(placed, torch.device("cuda", torch.cuda.current_device()))


@contextlib.contextmanager
def analyse(
    function: Callable[..., Any],
    inputs: Any,
    dynamic_shapes: Any,
    archs: Any,
    host: Host | None,
    default_max: int | None = None,
) -> Iterator[Analysis]:
    """Kernels can be compiled only within this block."""
    with traced(function, inputs, dynamic_shapes, archs, host, default_max) as tracing:
        yield compiled(tracing)


def compiled(tracing: Tracing) -> Analysis:
    job, paths, progress = tracing.job, tracing.paths, tracing.progress
    kernels = Kernels(job.signature, paths.traces, progress)
    for trace in paths.traces:
        rerun.check(job, trace, progress)
    kernels.wait()
    return Analysis(job, paths, progress, kernels)


@contextlib.contextmanager
def _stepping_into_jitted() -> Iterator[None]:
    outer = _native.set_capturing(True)
    try:
        yield
    finally:
        _native.set_capturing(outer)


@contextlib.contextmanager
def traced(
    function: Callable[..., Any],
    inputs: Any,
    dynamic_shapes: Any,
    archs: Any,
    host: Host | None,
    default_max: int | None = None,
) -> Iterator[Tracing]:
    """The first half of `analyse`: tuned traces, with nothing compiled or checked yet."""
    if not callable(function):
        raise refusal(f"expected a function or a module, got {type(function).__name__}")
    if not isinstance(inputs, tuple | list | torch.Tensor):
        raise refusal(f"inputs must be a tuple of example arguments, got {type(inputs).__name__}")
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
    gpu, progress = _gpu(inputs), log.Progress()
    if archs is None:
        archs = arch_of(gpu) if gpu else emulation.active_arch()
    if archs is None:
        raise refusal("there is no GPU to build for; pass archs, such as archs=['sm_80', 'sm_90']")
    archs = parse_archs(archs)
    counts = (
        {arch_of(gpu): torch.cuda.get_device_properties(gpu).multi_processor_count} if gpu else {}
    )
    can_tune = gpu is not None and arch_of(gpu) in archs
    fixed: dict[str, str] = {}
    one_path = isinstance(dynamic_shapes, Around)
    with LOCK, _stepping_into_jitted(), triton.Session() as front_end:
        winners = front_end.winners
        winners.guessing = one_path
        while True:
            winners.forget_wishes()
            signature = Signature(
                function, inputs, dynamic_shapes, archs, host is not None, fixed, default_max
            )
            job = Job(
                function, signature, host, front_end, counts, notes=dict.fromkeys(fixed.values())
            )
            languages = plugins.imported()
            try:
                paths = (follow_example if one_path else explore)(job, progress)
            except NotDynamicError as found:
                fixed |= {
                    name: f"{name} is fixed to its example value, because {at.short} depends on it"
                    for name, at in found.sites.items()
                }
                continue
            except Error:
                if plugins.imported() == languages:
                    raise
            if plugins.imported() != languages:  # too late to be watched
                continue
            if gpu and can_tune and winners.lacks(arch_of(gpu)):
                _tune(job, paths, gpu, progress)
            elif not (winners.guessing and any(map(winners.lacks, archs))):
                break
            can_tune = winners.guessing = False
        yield Tracing(job, paths, progress)


def may_be_written(job: Job, paths: Paths) -> list[torch.Tensor]:
    """The model's tensors, less the parameters that only ordinary operators read."""
    steps = (e for trace in paths.traces for e in trace.events if not isinstance(e, Compute))
    touched = {view.buffer.source for step in steps for view in step.views}
    return [
        tensor
        for index, tensor in enumerate(job.constants.tensors)
        if Source(False, index) in touched or not isinstance(tensor, torch.nn.Parameter)
    ]


def _tune(job: Job, paths: Paths, gpu: torch.device, progress: log.Progress) -> None:
    signature, held, winners = job.signature, job.constants.tensors, job.front_end.winners
    if torch.cuda.is_current_stream_capturing():
        raise refusal("kernels cannot be tuned while a CUDA graph is captured; call once before")
    written = may_be_written(job, paths)
    # Integers that a kernel reads may be indices, which other sizes could put out of bounds.
    read = (
        v.buffer for t in paths.traces for e in t.events if isinstance(e, Launch) for v in e.views
    )
    indexed = any(
        b.source and b.source.is_input and not b.dtype.is_floating_point and free_symbols(b.sizes)
        for b in read
    )
    while (point := winners.next_point(arch_of(gpu))) is not None:
        is_example = point is signature.example
        if indexed and not is_example:
            continue
        progress(f"tuning at {signature.domain.point_text(point)}")
        tensors = scratch_copies(eager.inputs_at(signature, point), gpu)
        try:
            with (
                eager.on_copies(job.function, held, written, gpu),
                torch.cuda.device(gpu),
                job.front_end.tuning(arch_of(gpu)),
            ):
                job.function(*signature.arguments(tensors, point.__getitem__))
        except Exception as failure:
            if is_example:
                message = f"running the example to tune it failed: {summary(failure)}"
                raise refusal(message, site_of(failure)) from failure
            log.note(f"could not tune at {signature.domain.point_text(point)}: {summary(failure)}")
