"""Runs one case and has its module judge the results."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import torch

from ...errors import VerificationError
from . import data, poison, stages
from .protocol import KernelCase
from .stages import Data, Stage

_LARGE_BYTES = 128 << 20


def check(case: KernelCase, lock: Path | None = None) -> None:
    """Run a case and check its results. Exceptions from the kernel's module pass through.

    Processes that share the file `lock` take turns to check large results against their references.
    """
    if not case.defines("check_correctness"):
        case.call("run_test")
        data.synchronize()
        return
    chain, given = kernel_stages(case), data.prepare(case)
    with poison.new_tensors_poisoned(lambda: run_once(chain, data.copy_of(given))):
        outputs = run_once(chain, given)
    large = data.bytes_of(data.tensors_in(outputs)) >= _LARGE_BYTES
    with _alone(lock) if lock and large else contextlib.nullcontext(), data.any_device():
        verdict = case.call("check_correctness", outputs)
    data.synchronize()
    if verdict is not None and not verdict:
        raise VerificationError(f"check_correctness returned {verdict!r}")


def kernel_stages(case: KernelCase) -> list[Stage]:
    with data.any_device():
        return stages.stages_of(case.call("get_kernel"))


def run_once(chain: list[Stage], given: Data) -> Data:
    with torch.no_grad():
        outputs = stages.run(chain, given)
    data.synchronize()
    return outputs


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """Hold the file lock, so that only one process at a time computes a large reference.

    A reference in float64 takes many times the memory of its data.
    """
    torch.cuda.empty_cache()
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()
