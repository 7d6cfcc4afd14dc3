"""Runs the user's code for real, on copies, so that nothing of theirs changes."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ..patching import Patches
from ..tensors import scratch_copies
from . import device as pretence
from .leaks import Leaks


@contextlib.contextmanager
def on_copies(
    model: object,
    held: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    device: torch.device,
) -> Iterator[None]:
    """For this block, tensors in `held` live on `device`, and those in `written` are copies."""
    moved = [t for t in held if t.device != device or any(t is other for other in written)]
    originals, leaks = [tensor.data for tensor in moved], Leaks(model)
    try:
        for tensor, copy in zip(moved, scratch_copies(originals, device), strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = copy.clone() if tensor.is_inference() else copy
        with torch.no_grad():
            yield
    finally:
        for tensor, original in zip(moved, originals, strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = original
        leaks.restore()


@contextlib.contextmanager
def as_if_on_gpu(arch: int, multiprocessors: int) -> Iterator[None]:
    """Under emulation: CPU tensors take the branches that CUDA ones would."""
    with Patches() as patches, pretence.PretendCuda():
        pretence.answer_queries(patches, lambda: arch, lambda: multiprocessors)
        yield
