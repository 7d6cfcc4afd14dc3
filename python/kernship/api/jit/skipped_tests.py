"""Checks that code which leaves out a test of a tensor for a compiler still gives the same results.

It should, but some does not: a model may attend in both directions once it has dropped a mask of
ones, and in one if it keeps the mask. So the plain function runs on copies, with the true answers
to `is_compiling()` and with those that the trace got. Masks are tried both full and padded.
"""

import contextlib
import enum
import functools
import threading
from collections.abc import Iterator, Sequence

import torch

from ...assembly.held import held_buffers
from ...errors import Error, VerificationError, refusal, summary
from ...runtime import containers
from ...runtime.op import Op
from ...runtime.tensors import scratch_copies
from ...support import trees
from ...support.patching import Patches
from ...tracing import eager, tf32, user_code
from ...tracing.driver import Tracing
from ...tracing.own_writes import OwnWrites, RealWriteError
from ...tracing.real_call import RealCall
from ...tracing.state.errors import StateError
from ..jitter import Jitter, check_within_rounding

_MOST_COMPARED = 2**20  # elements of one tensor
_HUGE = 6e4  # beyond this, a value such as -1e9 may stand for infinity
_SKIPPED = "this tests a tensor's contents, which an op cannot do"
_FOR_A_COMPILER = f"{_SKIPPED}. The code leaves the test out if torch.compiler.is_compiling()"


class _Masks(enum.Enum):
    AS_GIVEN = enum.auto()
    FULL = enum.auto()
    PADDED = enum.auto()


def check(tracing: Tracing, real: RealCall, op: Op) -> None:
    """Refuse the op unless the tests that its trace has skipped make no difference."""
    site = real.compiling.skipped[0].site
    if real.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise refusal(f"{_SKIPPED}; call once before a CUDA graph is captured", site)
    runs = _PlainRuns(tracing, real, op)
    for masks in runs.samples():
        try:
            expected = runs.results(masks)
        except RealWriteError:
            message = f"{_FOR_A_COMPILER}, but otherwise changes a further tensor or a generator"
            raise refusal(message, site, kind=StateError) from None
        except Exception as failure:
            if masks is not _Masks.AS_GIVEN:
                continue  # the function does not take such a mask
            message = f"{_SKIPPED}. The plain call fails: {summary(failure)}"
            raise refusal(message, site, kind=StateError) from failure
        try:
            runs.compare(masks, expected)
        except (Error, RuntimeError, RealWriteError) as failure:
            differs = isinstance(failure, VerificationError)
            outcome = "gives other results" if differs else f"fails: {summary(failure)}"
            message = f"{_FOR_A_COMPILER}, but then {outcome}"
            raise refusal(message, site, kind=StateError) from failure


def _is_mask(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1)).all() & tensor.any())


class _PlainRuns:
    """Runs the traced function as Python, and leaves its state and arguments as they were."""

    def __init__(self, tracing: Tracing, real: RealCall, op: Op) -> None:
        self._job, self._real, (self._trace,) = tracing.job, real, tracing.paths.traces
        self._inputs = [x.detach() for x in self._job.signature.examples]
        tests = real.compiling.skipped
        for test in tests:
            # No sample would show what the code does about rare values, such as NaN.
            tested = (*(self._inputs[index] for index in test.inputs), *test.held)
            if any(x.is_floating_point() and not _is_mask(x) for x in tested):
                message = f"{_FOR_A_COMPILER}, but that may change the results for some floats"
                raise refusal(message, test.site, kind=StateError)
        indices = {index for test in tests for index in test.inputs}
        self._given_masks = [index for index in indices if _is_mask(self._inputs[index])]
        self._held_masks = [x for test in tests for x in test.held if _is_mask(x)]
        held = zip(sorted(held_buffers(self._trace)), op._data.held, strict=True)
        written = (self._job.constants.tensors[i] for i, tensor in held if tensor.written)
        self._state = [*{id(x): x for x in (*written, *self._held_masks)}.values()]

    def _masks_among(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        masks = (*(inputs[index] for index in self._given_masks), *self._held_masks)
        return [mask for mask in masks if mask.dim()]

    def samples(self) -> Iterator[_Masks]:
        yield _Masks.AS_GIVEN
        full = [bool(mask.all()) for mask in self._masks_among(self._inputs)]
        if not all(full):
            yield _Masks.FULL
        if any(full):
            yield _Masks.PADDED

    def compare(self, masks: _Masks, expected: dict[str, torch.Tensor]) -> None:
        with Patches(threading.get_ident()) as patches:
            self._real.compiling.install(patches)
            actual = self.results(masks)
        if [*actual] != [*expected]:
            raise VerificationError("the calls differ in more than their tensors' values")
        rerun = functools.partial(self.results, masks)
        check_within_rounding(actual, expected, rerun, bool(tf32.kinds_that_round([self._trace])))

    def results(self, masks: _Masks, jitter: Jitter | None = None) -> dict[str, torch.Tensor]:
        """Samples of a call's results, and of its arguments and state afterwards.

        The keys have all that must be equal: shapes, dtypes, Python's values, and what was changed.
        """
        job, device = self._job, self._real.device
        given = scratch_copies(self._inputs, device)
        arguments = job.signature.arguments(given, job.signature.example.__getitem__)
        with eager.plain_run(job, [self._trace], self._state, device) as changes:
            for mask in self._masks_among(given):
                if masks is _Masks.FULL:
                    mask.fill_(1)
                elif masks is _Masks.PADDED and mask.shape[-1] > 1:
                    mask[..., -1].fill_(0)
            writes = OwnWrites((*given, *self._state))
            with jitter or contextlib.nullcontext(), writes:
                result = user_code.call(job.function, *arguments)
            made = (*containers.tensors_in(result), *given, *self._state)
            plain = [x for x in trees.leaves(result) if isinstance(x, int | float | str | None)]
            changed = sorted(write.label for write in changes.writes())
            named = {f"{i}: {x.dtype} {x.shape}": _thinned(x) for i, x in enumerate(made)}
            return named | {repr((plain, changed)): torch.empty(0)}


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements. Comparing a whole tensor would take many times its memory."""
    step = -(-tensor.numel() // _MOST_COMPARED) | 1  # odd, to visit all columns of most tensors
    values = tensor.detach().flatten()[::step].clone()
    if values.is_floating_point() and values.itemsize > 1 and values.numel():
        # Tolerances follow a tensor's typical size, so a few huge values would hide all the others.
        sizes = values.abs().float()
        is_huge = (sizes > _HUGE) & (sizes > 1000 * sizes.median())
        values = torch.where(is_huge, values * torch.inf, values)
    return values
