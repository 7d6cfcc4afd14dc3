"""Captures an op for one call of a jitted function, valid for as many similar calls as is safe."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch

from ..._native import Leaf, SymbolKind
from ...assembly.analysis import compiled, written_by
from ...assembly.function import assemble, op_options
from ...assembly.held import held_buffers
from ...errors import Error, refusal
from ...ir.events import Copy, Fill, Source
from ...runtime.op import Op
from ...support import log
from ...symbolic.domain import Point
from ...tracing import (
    attention_probes,
    numpy_integers,
    rerun,
    shortcut_proof,
    stride_probes,
    user_code,
)
from ...tracing.around import Around, Reach
from ...tracing.driver import Tracing, traced
from ...tracing.images import ImageSizes
from ...tracing.real_call import RealCall
from ...tracing.signature import Signature
from ...tracing.state.errors import SideEffectError, StateError
from ...tracing.state.guards import SHARED_CONTAINER, StateGuard, TensorUses
from . import cache
from .arguments import Arguments
from .cache_uses import CacheUses
from .held import tensor_uses

# A first trace may fill caches, and so change the state that it read.
_MAX_TRACES = 3


@dataclass(frozen=True)
class Specialised:
    """A captured op, and what else must be known to call it in place of the Python function."""

    op: Op
    guard: StateGuard
    found: list[Any]  # by the guard, for this call
    fixed: frozenset[int]  # positions in `Arguments.leaves` of numbers that the op holds constant
    versioned: list[int]  # buffers written by a fill or copy, whose version counters must advance
    updated: list[int]  # the inputs among them that must not be inference tensors outside that mode
    reads_autocast: bool
    gradient_flags: list[bool]  # the requires_grad each input must have; empty if never read
    same_objects: list[int]  # for each input, the index of the first input that is the same object
    cache_uses: CacheUses | None


def specialise(call: Arguments, name: str, real: RealCall, images: ImageSizes) -> Specialised:
    """Capture the most general op that tracing allows for this call.

    The first attempt lets floats vary and gives the sizes wide ranges. Each failure gives something
    up: first the floats are fixed, then the ranges are narrowed, then the sizes are fixed too.
    """
    if real.mode is not None:
        raise refusal(f"a {type(real.mode).__name__} is active", kind=SideEffectError)
    # NumPy's integers may overflow in a wide range, which is no reason to fix the floats.
    reaches = (Reach.WIDE, Reach.NARROW) if call.numpy_classes else (Reach.WIDE,)
    attempts = [Around(reach, True, images) for reach in reaches if call.positions(Leaf.Float)]
    attempts += [Around(reach, False, images) for reach in (Reach.WIDE, Reach.NARROW)]
    for around in attempts:
        try:
            return _attempt(call, name, real, around)
        except StateError:
            raise
        except Error as error:
            what = "floats cannot vary" if around.floats_vary else "ranges must be narrower"
            log.detail(f"{name}: {what}: {error}")
    try:
        return _attempt(call, name, real, Around(Reach.NONE, False, images))
    except Error as error:
        failure = error
    # The function's callers may expect to catch its own errors.
    cause = failure.__cause__
    raise cause if cause and user_code.has_raised(cause) else failure


def _attempt(call: Arguments, name: str, real: RealCall, around: Around) -> Specialised:
    while True:
        try:
            return _capture(call, name, real, around)
        except Error as error:
            if not real.compiling.reconsider(error):
                raise
            log.detail(f"{name}: tracing again, with torch.compiler.is_compiling() true: {error}")


def _capture(call: Arguments, name: str, real: RealCall, around: Around) -> Specialised:
    device, options = real.device, op_options(around)
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    for _ in range(_MAX_TRACES):
        with (
            on_device,
            _without_autocast(),
            traced(call.flat_function(), tuple(call.leaves), options, real) as tracing,
        ):
            job, (trace,) = tracing.job, tracing.paths.traces
            guard, found = _guard_of(tracing, call, real)
            if found == SHARED_CONTAINER:
                raise refusal(SHARED_CONTAINER, job.site, kind=StateError)
            if isinstance(found, str):
                log.detail(f"{name}: tracing again, since {found}")
                continue
            numpy_integers.guard(job, trace, call.numpy_classes)
            rerun.check_at(job, trace, job.signature.example, tracing.progress)
            if np.float32 in call.numpy_classes.values():
                rerun.check_at(job, trace, _with_inexact_floats(job.signature), tracing.progress)
            written = written_by(tracing)
            if not (minded := stride_probes.free_strides_minded(job, trace, written)):
                attention_probes.check(job, trace, written)
                if trace.told_of_compiler:
                    gaps = shortcut_proof.check(job, trace, tracing.progress)
                    doubts = ({*gap.region} - {*trace.region} for gap in gaps)
                    trace.region += tuple(sympy.Not(sympy.And(*doubt)) for doubt in doubts)
                    guard, found = _guard_of(tracing, call, real)
                    if isinstance(found, str):
                        continue
                op = _op_of(tracing, name, device)
                op._classes = (*job.classes.values(),)
                return _describe(op, tracing, guard, found, call, real)
        log.detail(f"{name}: tracing again, since the stride of a dimension of size 1 matters")
        exact = around.exact_strides | minded
        return _capture(call, name, real, dataclasses.replace(around, exact_strides=exact))
    raise refusal(f"{found} during the capture", job.site, kind=SideEffectError)


def _guard_of(
    tracing: Tracing, call: Arguments, real: RealCall
) -> tuple[StateGuard, list[Any] | str]:
    """The trace's guard, and what it finds for this call; or else why the trace is out of date."""
    job, (trace,), unsteady = tracing.job, tracing.paths.traces, real.unsteadiness()
    guard = real.guard(call.tensors, TensorUses() if unsteady else tensor_uses(job, trace, real))
    assert guard is not None
    return guard, unsteady or guard.find(call.given, call.tensors)


def _with_inexact_floats(signature: Signature) -> Point:
    """The example, with floats that take all the digits of a float32.

    An op computes in double precision, so a rerun shows any arithmetic that NumPy would round.
    """
    floats = enumerate(signature.domain.of_kind(SymbolKind.FloatScalar))
    return {**signature.example, **{s: float(np.float32((i + 1) / np.pi)) for i, s in floats}}


def _op_of(tracing: Tracing, name: str, device: torch.device) -> Op:
    job, (trace,) = tracing.job, tracing.paths.traces
    held = [job.constants.tensors[index] for index in sorted(held_buffers(trace))]
    key = cache.key_of(name, job, trace, device, held)
    key, op = cache.find(key, job.signature, held) if key else (None, None)
    log.detail(f"{name}: {'found in the' if op else 'not in the'} cache")
    if op is None:
        analysis = compiled(tracing)
        op = assemble(analysis, name, holds=True)
        for note in analysis.notes():
            log.detail(f"{name}: {note}")
        if key:
            cache.store(key, op, analysis.kernels.files())
    else:
        # Other code may have given the same trace, so its reruns say nothing about this code.
        rerun.check(job, trace, tracing.progress)
    return op


def _describe(
    op: Op, tracing: Tracing, guard: StateGuard, found: list[Any], call: Arguments, real: RealCall
) -> Specialised:
    job, (trace,) = tracing.job, tracing.paths.traces
    written = (event.target for event in trace.events if isinstance(event, Fill | Copy))
    targets = (v.buffer.source for v in written if not any(map(v.comes_from, trace.data_views)))
    first_held = len(op._data.inputs) + len(op._data.outputs)
    held = {Source(False, i): n for n, i in enumerate(sorted(held_buffers(trace)), first_held)}
    uses = real.cache_uses()
    return Specialised(
        op,
        guard,
        found,
        frozenset(i for i, tree in enumerate(job.signature.trees.values()) if "constant" in tree),
        sorted({held.get(source, source.index) for source in targets if source}),
        sorted(trace.updated),
        real.reads_autocast(),
        [x.requires_grad for x in job.signature.examples] if trace.asks_gradient_flags else [],
        [i if t.same_as < 0 else t.same_as for i, t in enumerate(job.signature.tensors)],
        CacheUses(uses, job.signature, trace.region, call) if uses else None,
    )


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    enabled = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)
