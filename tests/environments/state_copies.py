"""Runs a wrapper as tuning and `verify()` do, for languages whose kernels cannot be emulated."""

import torch

import kernship as ks
from kernship.assembly.function import op_options
from kernship.frontends import substitutes
from kernship.tracing import eager
from kernship.tracing.declared import DeclaredSizes
from kernship.tracing.driver import traced


def on_copy(wrapper, tensor):
    """Trace `wrapper(tensor)`. The result runs it with the tensor as state, and gives the copy."""
    with traced(wrapper, (tensor,), op_options(DeclaredSizes(None), "sm_90")) as tracing:
        job, state = tracing.job, [tensor]

    def run():
        with eager.on_copies(job.footprint, state, state, torch.device("cpu"), job.sessions):
            with ks.target("sm_90"):
                wrapper(tensor)
            assert substitutes.of(tensor) is not tensor
            return substitutes.of(tensor)

    return run
