"""Helps to run the user's code on real tensors, using copies to keep the originals unchanged."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from .. import emulation
from ..frontends import plugins
from ..frontends.seeds import SeedRequest
from ..ir.events import LaunchEvent, Trace
from ..runtime.tensors import scratch_copies
from ..support import interrupts
from ..support.archs import ARCHS, ArchName, parse_arch
from ..support.patching import Patches
from ..symbolic.domain import Point
from . import copies, generators, hints, user_code
from . import device as pretence
from .memory import strides_in
from .signature import Signature
from .state.footprint import Footprint, restoring
from .tracer import TraceJob


@contextlib.contextmanager
def on_copies(
    footprint: Footprint,
    held: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    device: torch.device,
    sessions: plugins.Sessions,
) -> Iterator[None]:
    """Run the block on copies of the `held` tensors that are `written`, or are not on `device`.

    On exit, this thread's writes to Python state are undone. Call the model with `user_code.call`.
    """
    moved = [t for t in held if t.device != device or any(t is other for other in written)]
    with user_code.capturing(), Patches() as patches, contextlib.ExitStack() as stack:
        sessions.pass_copies(patches)
        hints.ignore(stack.enter_context(Patches(threading.get_ident())))
        stack.enter_context(restoring(footprint))
        if moved:
            made = scratch_copies([t.data for t in moved], device)
            stack.enter_context(copies.on_this_thread(moved, made))
        with torch.no_grad():
            yield


@contextlib.contextmanager
def plain_run(
    job: TraceJob, traces: Sequence[Trace], state: Sequence[torch.Tensor], device: torch.device
) -> Iterator[None]:
    """`on_copies` for a run that gives what the traces should, on a real or an emulated GPU."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_generators(traces, device))
        held = job.constants.tensors
        stack.enter_context(on_copies(job.footprint, held, state, device, job.sessions))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if arch := emulation.active_arch():
            stack.enter_context(pretending(arch, threading.get_ident()))
        yield


def keeping_generators(
    traces: Sequence[Trace], device: torch.device
) -> contextlib.AbstractContextManager[None]:
    """Restore PyTorch's generators on exit, if the traced code draws random numbers."""
    requests = (e.request for trace in traces for e in trace.events if isinstance(e, LaunchEvent))
    draws = any(isinstance(request, SeedRequest) for request in requests)
    return generators.rewinding(device) if draws else contextlib.nullcontext()


def inputs_at(signature: Signature, point: Point) -> list[torch.Tensor]:
    """Real input tensors with the sizes in `point`, filled with values like the example's.

    Integer tensors tile the example, so that their values stay valid indices. Float tensors are
    sampled from the example's values, or from a normal distribution if those are all equal.
    """
    if point is signature.example:
        return [example.detach() for example in signature.examples]
    generator, made = torch.Generator().manual_seed(0), []
    for spec, example in zip(signature.tensors, signature.examples, strict=True):
        sizes, strides = (
            [int(signature.domain.value(n, point) or 0) for n in exprs]
            for exprs in (spec.sizes, strides_in(spec.order, spec.sizes))
        )
        values = example.detach().cpu()
        if not values.numel():
            values = torch.zeros([1] * len(sizes), dtype=spec.dtype)
        if not values.is_floating_point():
            values = values.repeat(
                [-(-new // old) for new, old in zip(sizes, values.shape, strict=True)]
            )
            values = values[tuple(map(slice, sizes))]
        elif values.float().min() == values.float().max():
            values = torch.randn(sizes, generator=generator)
        else:
            values = values.reshape(-1).double()[
                torch.randint(values.numel(), sizes, generator=generator)
            ]
        made.append(torch.empty_strided(sizes, strides, dtype=spec.dtype).copy_(values))
    return made


@contextlib.contextmanager
def target(arch: ArchName) -> Iterator[None]:
    """Within this block CPU tensors pass for CUDA ones, and the GPU seems a typical card of `arch`.

    Capture does this by itself. It is for libraries that look for a GPU when they are imported.
    """
    with interrupts.shielded(pretending(arch, None)):
        yield


@contextlib.contextmanager
def pretending(arch: ArchName, thread: int | None) -> Iterator[None]:
    """`target`, for one thread. With None, all threads' questions about the GPU get its answers."""
    number = parse_arch(arch)
    with Patches(thread) as patches, pretence.PretendCuda():
        pretence.answer_queries(patches, lambda: number, lambda: ARCHS[number].multiprocessors)
        plugins.answer_queries(patches, number, ARCHS[number].multiprocessors)
        yield
