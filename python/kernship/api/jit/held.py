"""Judges what a jitted function does with tensors that are not its arguments, such as weights."""

from ...assembly.held import held_buffers
from ...errors import refusal
from ...ir.events import Source, Trace
from ...runtime import callee, internals
from ...tracing.real_call import RealCall
from ...tracing.state.errors import StateError
from ...tracing.state.guards import TensorUses
from ...tracing.tracer import TraceJob
from .gradients import refuse_flagged


def tensor_uses(job: TraceJob, trace: Trace, real: RealCall) -> TensorUses:
    """What a guard has to find and check. Refuses tensors that an op would treat unlike eager."""
    tensors, literals, held = job.constants.tensors, job.constants.literals, held_buffers(trace)
    snapshot, objects = real.seen
    sites = {v.buffer.source: event.site for event in reversed(trace.events) for v in event.views}
    for index in sorted({*held, *objects.devices_asked} - literals):
        tensor, site = tensors[index], sites.get(Source(False, index), job.site)
        read = snapshot.objects.get(id(tensor))
        name = read.label if read else "a tensor"
        if tensor.device != real.device:
            reason = f"is on device {tensor.device}, and the call runs on {real.device}"
        elif index not in held:
            continue
        elif read is None:
            reason = (
                "comes from a place where later calls could not find it; pass it as an argument"
            )
        elif index in job.constants.with_gaps:
            reason = (
                "has gaps or repeats in memory; keep a contiguous copy, or slice it in the call"
            )
        elif internals.has_torch_function(tensor):
            reason = f"is a {type(tensor).__name__}, which has a __torch_function__"
        elif objects.enables_gradients and tensor.requires_grad:
            reason = "needs a gradient, since the code turns gradients on"
        elif index in objects.updated and tensor.is_inference() and not real.inference:
            reason = "is an inference tensor, and is updated outside torch.inference_mode"
        else:
            refuse_flagged([(name, tensor)], site)
            continue
        raise refusal(f"{name} {reason}", site, kind=StateError)
    given = [tensors[i].to(real.device) if i in literals else tensors[i] for i in sorted(held)]
    callee.admit(given)
    flagged = held if objects.enables_gradients else objects.flags_asked
    return TensorUses(
        described=[tensor for index, tensor in enumerate(tensors) if index not in held],
        held=given,
        flagged=[tensors[index] for index in sorted(flagged)],
        updated=[tensors[index] for index in sorted(objects.updated)],
        returned=objects.returned,
    )
