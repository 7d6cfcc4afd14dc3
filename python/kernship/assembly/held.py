"""The weights and state of an op: tensors that the traced code uses besides its arguments."""

from collections.abc import Sequence

import torch

from ..ir.events import Buffer, Trace
from ..ir.launches import MAX_ALIGNMENT
from ..ir.ops import HeldTensor
from ..tracing.memory import strides_in
from .analysis import Analysis


def held_buffers(trace: Trace) -> dict[int, Buffer]:
    """The buffers of the held tensors that a trace uses, by their indices in `job.constants`."""
    views = (*(view for event in trace.events for view in event.views), *trace.outputs)
    sourced = ((view.buffer.source, view.buffer) for view in views)
    return {source.index: buffer for source, buffer in sourced if source and not source.is_input}


def used_constants(analysis: Analysis) -> list[int]:
    """For each held tensor of the op, its index in `job.constants.tensors`."""
    return sorted({index for trace in analysis.paths.traces for index in held_buffers(trace)})


def alignment_of(tensor: torch.Tensor) -> int:
    """The largest power of two that divides the address, up to the most that an op can check."""
    address = tensor.data_ptr() | MAX_ALIGNMENT
    return address & -address


def held_tensors(analysis: Analysis, names: Sequence[str] = ()) -> list[HeldTensor]:
    """Describe the tensors of `used_constants`.

    A jitted op runs on those very tensors. Any other gets copies, which are fully aligned.
    """
    job, traces = analysis.job, analysis.paths.traces
    buffers = {index: buffer for trace in traces for index, buffer in held_buffers(trace).items()}
    described = []
    for number, index in enumerate(sorted(buffers)):
        buffer, tensor = buffers[index], job.constants.tensors[index]
        dtype, sizes = buffer.dtype, tuple(map(int, buffer.sizes))
        strides = tuple(map(int, strides_in(buffer.order, buffer.sizes)))
        if job.call and tensor.is_complex():  # its buffer is pairs of real numbers
            dtype, sizes, strides = tensor.dtype, sizes[:-1], tuple(s // 2 for s in strides[:-1])
        name = names[number] if names else f"held{number}"
        alignment = alignment_of(tensor) if job.call else MAX_ALIGNMENT
        is_written = buffer.source in analysis.written
        described.append(HeldTensor(name, dtype, sizes, strides, is_written, alignment))
    return described
