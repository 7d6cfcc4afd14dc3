"""Reference results from eager PyTorch."""

import contextlib
import dataclasses

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernship.runtime.tensors import scratch_copies

from . import rules

_TRIALS = 4  # of inputs that are each off by one rounding


@dataclasses.dataclass
class Call:
    """A call of an ATen operator."""

    name: str
    arguments: dict  # by name, with defaults


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        parameters = function._schema.arguments
        defaults = {p.name: p.default_value for p in parameters}
        given = dict(zip(defaults, args, strict=False)) | (kwargs or {})
        self.calls.append(Call(function.overloadpacket.__name__, defaults | given))
        return function(*args, **(kwargs or {}))


def calls(case, tensors):
    """The ATen operators that the CPU runs for a case, up to its first error.

    This takes a run of its own, since some operators take another path under a dispatch mode.
    """
    inputs = scratch_copies(tensors, torch.device("cpu"))
    with _Recorder() as recorder, contextlib.suppress(Exception):
        case.function("cpu")(*inputs)
    return recorder.calls


def outcome(function, tensors, device):
    """The function's results, and then its inputs afterwards, from a run on copies."""
    inputs = scratch_copies(tensors, torch.device(device))
    return [
        x.resolve_conj().resolve_neg().cpu() if isinstance(x, torch.Tensor) else x
        for x in (*function(*inputs), *inputs)
    ]


def reference(case, tensors, device):
    """Eager's outcome, and whether it drew random numbers."""
    state = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    before = state()
    return outcome(case.function(device), tensors, device), not torch.equal(before, state())


def widened(dtype):
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def precise(case, tensors, device, epsilon):
    """The outcome in float64, then several for inputs that are off by a factor of 1 +- epsilon.

    The list is empty if the operator does not run in float64.
    """
    generator = torch.Generator().manual_seed(0)
    # An elementwise operator that gives floats converts its integers first, which may round them.
    wide = [
        t.double() if case.is_elementwise and not t.is_complex() else t.to(widened(t.dtype))
        for t in tensors
    ]

    def nudged(tensor):
        if tensor.is_complex():
            return torch.complex(nudged(tensor.real), nudged(tensor.imag))
        if not tensor.is_floating_point():
            return tensor
        return tensor * (
            1 + epsilon * (2 * torch.rand(tensor.shape, generator=generator) - 1).double()
        )

    function, outcomes = case.function(device, widened), []
    torch.set_default_dtype(torch.float64)
    try:
        outcomes.append(outcome(function, wide, device))
        for _ in range(_TRIALS if rules.may_nudge(case, tensors) else 0):
            inputs = [*map(nudged, wide)]
            if device != "cpu":  # the CPU raises for a bad input where a GPU would assert
                outcome(case.function("cpu", widened), inputs, "cpu")
            outcomes.append(outcome(function, inputs, device))
    except (RuntimeError, ValueError, TypeError):
        pass  # the outcomes so far are still of use
    finally:
        torch.set_default_dtype(torch.float32)
    return outcomes
