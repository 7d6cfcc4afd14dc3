"""Traces a function along all the paths that a capture needs, and tunes its kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import emulation
from ..errors import (
    ArgumentTypeError,
    Error,
    UnavailableError,
    UserCodeError,
    refusal,
    site_of,
    summary,
)
from ..frontends import plugins
from ..ir.events import Compute, LaunchEvent, Source
from ..runtime.tensors import arch_of, scratch_copies
from ..support import log
from ..support.archs import parse_archs
from ..symbolic.functions import free_symbols
from . import eager, shortcut_proof, user_code
from .explore import Paths, explore, follow_example
from .observer import NotDynamicError
from .options import TraceOptions
from .real_call import RealCall
from .shortcuts.answers import TensorTestError
from .signature import Signature
from .tracer import TraceJob


@dataclass
class Tracing:
    """The result of `traced`: the traces of a function, and the job that made them."""

    job: TraceJob
    paths: Paths
    progress: log.Progress
    gpus: dict[int, torch.device]  # the local GPU by its architecture, if there is one


def _gpu(inputs: tuple[Any, ...]) -> torch.device | None:
    """The GPU of the first CUDA input, or the current GPU. None if there is none, or emulated."""
    if emulation.active_arch() is not None or not torch.cuda.is_available():
        return None
    placed = (item.device for item in inputs if isinstance(item, torch.Tensor) and item.is_cuda)
    return next(placed, torch.device("cuda", torch.cuda.current_device()))


@contextlib.contextmanager
def traced(
    function: Callable[..., Any], inputs: Any, options: TraceOptions, call: RealCall | None = None
) -> Iterator[Tracing]:
    """Trace `function`, autotune its kernels if a GPU allows, and yield the traces.

    The traces are not yet compiled or checked by a rerun. Compile them inside the `with` block,
    while the front ends' sessions are open.

    Tracing starts over when an input turns out to have to be a constant, when a kernel language is
    first imported during a trace, after tuning, and if its path for fake tensors is in doubt.
    """
    if not callable(function):
        raise refusal(
            f"expected a function or a module, got {type(function).__name__}",
            kind=ArgumentTypeError,
        )
    if not isinstance(inputs, tuple | list | torch.Tensor):
        raise refusal(
            f"inputs must be a tuple of example arguments, got {type(inputs).__name__}",
            kind=ArgumentTypeError,
        )
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
    gpu, archs, progress = _gpu(inputs), options.archs, log.Progress()
    if archs is None:
        archs = arch_of(gpu) if gpu else emulation.active_arch()
    if archs is None:
        raise refusal(
            "there is no GPU to build for; pass archs, such as archs=['sm_80', 'sm_90']",
            kind=UnavailableError,
        )
    archs = parse_archs(archs)
    counts = (
        {arch_of(gpu): torch.cuda.get_device_properties(gpu).multi_processor_count} if gpu else {}
    )
    can_tune = gpu is not None and arch_of(gpu) in archs
    fixed: dict[str, str] = {}
    guessing = one_path = options.sizes.one_path
    doubt: Error | None = None  # about the path that an export's code takes for fake tensors
    with user_code.capturing(), contextlib.ExitStack() as stack:
        sessions = plugins.Sessions(stack)
        while True:
            sessions.restart(guessing)
            signature = Signature(function, inputs, options, archs, fixed)
            notes = dict.fromkeys(fixed.values())
            job = TraceJob(function, signature, options, sessions, counts, notes=notes, call=call)
            job.admits_fakes = not (call or doubt)
            languages = plugins.imported()
            try:
                paths = (follow_example if one_path else explore)(job, progress)
            except NotDynamicError as found:
                fixed |= {
                    name: f"{name} is fixed to its example value, because {at.short} depends on it"
                    for name, at in found.sites.items()
                }
                continue
            except Error as error:
                if isinstance(doubt, shortcut_proof.ShortcutError) and isinstance(
                    error, TensorTestError
                ):
                    raise doubt from None
                if plugins.imported() == languages:
                    raise
            # A language that was first imported during the trace did not have its launches
            # intercepted, so trace again.
            if plugins.imported() != languages:
                continue
            untuned = {arch for arch in archs if any(s.is_untuned(arch) for s in sessions)}
            if gpu and can_tune and arch_of(gpu) in untuned:
                _tune(job, paths, gpu, progress)
            elif not (guessing and untuned):
                if not (job.admits_fakes and (doubt := _doubt_about(job, paths, progress))):
                    break
                log.detail(f"tracing again, without admitting that tensors are fake: {doubt}")
                continue
            can_tune = guessing = False
        yield Tracing(job, paths, progress, {arch_of(gpu): gpu} if gpu else {})


def _doubt_about(job: TraceJob, paths: Paths, progress: log.Progress) -> Error | None:
    """Why the paths that the code has taken for fake tensors may differ from a plain call's."""
    try:
        for trace in paths.traces:
            if trace.told_of_compiler:
                paths.gaps += shortcut_proof.check(job, trace, progress)
    except Error as error:
        return error
    return None


def may_be_written(job: TraceJob, paths: Paths) -> list[torch.Tensor]:
    """The model's tensors that a real run might modify.

    These are all of them, except parameters that no launch, fill or copy touches.
    """
    steps = (e for trace in paths.traces for e in trace.events if not isinstance(e, Compute))
    touched = {view.buffer.source for step in steps for view in step.views}
    return [
        tensor
        for index, tensor in enumerate(job.constants.tensors)
        if Source(False, index) in touched or not isinstance(tensor, torch.nn.Parameter)
    ]


def _tune(job: TraceJob, paths: Paths, gpu: torch.device, progress: log.Progress) -> None:
    """Run the user's code on the GPU, on copied tensors, at the sizes that tuners ask for."""
    signature, arch = job.signature, arch_of(gpu)
    if torch.cuda.is_current_stream_capturing():
        raise refusal("kernels cannot be tuned while a CUDA graph is captured; call once before")
    written = may_be_written(job, paths)
    # An integer input that a kernel reads may hold indices, which could be out of bounds at other
    # sizes. If such an input has a dynamic size, tune only at the example.
    read = (
        v.buffer
        for t in paths.traces
        for e in t.events
        if isinstance(e, LaunchEvent)
        for v in e.views
    )
    indexed = any(
        b.source and b.source.is_input and not b.dtype.is_floating_point and free_symbols(b.sizes)
        for b in read
    )
    wanted = (
        (session, point)
        for session in job.sessions
        for point in iter(functools.partial(session.next_point, arch), None)
    )
    for session, point in wanted:
        is_example = point is signature.example
        if indexed and not is_example:
            continue
        progress(f"tuning at {signature.domain.point_text(point)}")
        tensors = scratch_copies(eager.inputs_at(signature, point), gpu)
        try:
            with eager.plain_run(job, paths.traces, written, gpu), session.tuning(arch):
                user_code.call(job.function, *signature.arguments(tensors, point.__getitem__))
        except Exception as failure:
            if is_example:
                message = f"running the example to tune it failed: {summary(failure)}"
                raise refusal(message, site_of(failure), kind=UserCodeError) from failure
            log.note(f"could not tune at {signature.domain.point_text(point)}: {summary(failure)}")
