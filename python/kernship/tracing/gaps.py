"""An export stores its tensors densely. This refuses code that could tell from the originals."""

import dataclasses

import torch

from ..errors import refusal
from ..ir.events import LaunchEvent, Source, Trace, Written
from . import aliasing
from .probe_run import run_layout_probe
from .resemblance import ProbeOutcome
from .tracer import TraceJob

_MINDS_GAPS = (
    "a tensor of the model's has gaps or repeats in memory, and this depends on them, but an "
    "export stores it densely; make it contiguous"
)


def check(job: TraceJob, trace: Trace, written: Written) -> None:
    tensors = job.constants.tensors
    gapped = {Source(False, index) for index in job.constants.with_gaps}
    if not gapped:
        return
    for event in trace.events:
        for view in event.views:
            if (source := view.buffer.source) not in gapped:
                continue
            by_address = view.derivation is None and isinstance(event, LaunchEvent)
            if by_address and view.buffer not in trace.strides_minded:
                raise refusal(
                    "this relies on the strides of a weight that is not dense, and an export "
                    "stores weights densely; read the strides in the call, with .stride()",
                    event.site,
                )
            if _repeats(tensors[source.index]) and view.buffer in written(event):
                raise refusal(_MINDS_GAPS, event.site)
    probed = dataclasses.replace(job, constants=dataclasses.replace(job.constants, keeps_gaps=True))
    if run_layout_probe(probed, trace, {}, written) is ProbeOutcome.DIFFERENT:
        # It is most likely a line that has the tensor itself, and not one computed from it.
        suspects = aliasing.suspects(trace, written)
        first = min(suspects, key=lambda s: s[0].buffer.source not in gapped, default=None)
        raise refusal(_MINDS_GAPS, first[1] if first else job.site)


def _repeats(tensor: torch.Tensor) -> bool:
    """Whether a tensor may reach one element by several indices."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False
