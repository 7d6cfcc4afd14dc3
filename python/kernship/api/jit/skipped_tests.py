"""Checks that code which leaves out a test of a tensor for a compiler still gives the same results.

It should, but some does not: a model may attend in both directions once it has dropped a mask of
ones, and in one if it keeps the mask. So the plain function runs on copies, with the true answers
to `is_compiling()` and with those that the trace got. Masks are tried both full and padded.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence

import torch

from ...assembly.held import held_buffers
from ...errors import Error, VerificationError, refusal, summary
from ...runtime import containers
from ...runtime.op import Op
from ...runtime.tensors import scratch_copies
from ...support.patching import Patches
from ...tracing import eager, tf32, user_code
from ...tracing.compiling import TensorTest
from ...tracing.driver import Tracing
from ...tracing.real_call import RealCall
from ...tracing.state.errors import StateError
from ..jitter import Jitter, check_within_rounding

_MOST_COMPARED = 2**20  # elements of one tensor
_SKIPPED = "this tests a tensor's contents, which an op cannot do"
_FOR_A_COMPILER = f"{_SKIPPED}. The code leaves the test out if torch.compiler.is_compiling()"


def check(tracing: Tracing, real: RealCall, op: Op) -> None:
    """Refuse the op unless the tests that its trace has skipped make no difference."""
    tests, given = real.compiling.skipped, [x.detach() for x in tracing.job.signature.examples]
    site = tests[0].site
    if real.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise refusal(f"{_SKIPPED}; call once before a CUDA graph is captured", site)
    for test in tests:
        _refuse_test_of_floats(test, given)
    runs = _PlainRuns(tracing, real, op)
    for tensors in _samples(given, sorted({index for test in tests for index in test.inputs})):
        try:
            expected = runs.results(tensors)
        except Exception as failure:
            if tensors is not given:
                continue  # the function does not take such a mask
            message = f"{_SKIPPED}. The plain call fails: {summary(failure)}"
            raise refusal(message, site, kind=StateError) from failure
        try:
            runs.compare(tensors, expected)
        except (Error, RuntimeError) as failure:
            differs = isinstance(failure, VerificationError)
            outcome = "gives other results" if differs else f"fails: {summary(failure)}"
            message = f"{_FOR_A_COMPILER}, but then {outcome}"
            raise refusal(message, site, kind=StateError) from failure


def _is_mask(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1)).all() & tensor.any())


def _refuse_test_of_floats(test: TensorTest, tensors: Sequence[torch.Tensor]) -> None:
    """No sample would show what the code does about rare values, such as NaN."""
    tested = (tensors[index] for index in test.inputs)
    if test.floats or any(x.is_floating_point() and not _is_mask(x) for x in tested):
        message = f"{_FOR_A_COMPILER}, but that may change the results for some floats"
        raise refusal(message, test.site, kind=StateError)


def _samples(given: list[torch.Tensor], tested: Sequence[int]) -> Iterator[list[torch.Tensor]]:
    """The call's tensors, and then the same with the tested masks full, and with them padded."""
    yield given
    masks = [index for index in tested if given[index].dim() and _is_mask(given[index])]
    full = [bool(given[index].all()) for index in masks]
    for pads in (*(() if all(full) else (False,)), *((True,) if any(full) else ())):
        tensors = scratch_copies(given, given[0].device)
        for index in masks:
            if not pads:
                tensors[index].fill_(1)
            elif tensors[index].shape[-1] > 1:
                tensors[index][..., -1].fill_(0)
        yield tensors


class _PlainRuns:
    """Runs the traced function as Python, and leaves its state and arguments as they were."""

    def __init__(self, tracing: Tracing, real: RealCall, op: Op) -> None:
        self._job, self._real, (self._trace,) = tracing.job, real, tracing.paths.traces
        held = zip(sorted(held_buffers(self._trace)), op._data.held, strict=True)
        self._state = [self._job.constants.tensors[i] for i, tensor in held if tensor.written]

    def compare(self, tensors: list[torch.Tensor], expected: dict[str, torch.Tensor]) -> None:
        with Patches(threading.get_ident()) as patches:
            self._real.compiling.install(patches)
            actual = self.results(tensors)
        if [*actual] != [*expected]:
            raise VerificationError("the results differ in number, shape or dtype")
        rerun = functools.partial(self.results, tensors)
        check_within_rounding(actual, expected, rerun, bool(tf32.kinds_that_round([self._trace])))

    def results(
        self, tensors: list[torch.Tensor], jitter: Jitter | None = None
    ) -> dict[str, torch.Tensor]:
        """Samples of a call's results, and of its arguments and state afterwards."""
        job, device = self._job, self._real.device
        given = scratch_copies(tensors, device)
        arguments = job.signature.arguments(given, job.signature.example.__getitem__)
        with eager.plain_run(job, [self._trace], self._state, device):
            with jitter or contextlib.nullcontext():
                result = user_code.call(job.function, *arguments)
            made = (*containers.tensors_in(result), *given, *self._state)
            return {f"{i}: {x.dtype} {x.shape}": _thinned(x) for i, x in enumerate(made)}


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements. Comparing a whole tensor would take many times its memory."""
    step = -(-tensor.numel() // _MOST_COMPARED) | 1  # odd, to visit all columns of most tensors
    return tensor.detach().flatten()[::step].clone()
