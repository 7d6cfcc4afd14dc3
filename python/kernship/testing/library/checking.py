"""Runs one case and has its module judge the results."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import torch

from ...errors import Error
from . import data, poison
from . import stages as steps
from .protocol import Case
from .stages import Data, Step

_LARGE_BYTES = 128 << 20


def check(case: Case, lock: Path | None = None) -> None:
    """Raises what the module raises. Processes that share `lock` take turns at large references."""
    if not case.defines("check_correctness"):
        case.call("run_test")
        data.synchronize()
        return
    chain, given = kernel_steps(case), data.prepare(case)
    with poison.new_tensors_poisoned(lambda: run_once(chain, data.copy_of(given))):
        outputs = run_once(chain, given)
    large = data.bytes_of(data.tensors_in(outputs)) >= _LARGE_BYTES
    with _alone(lock) if lock and large else contextlib.nullcontext(), data.any_device():
        verdict = case.call("check_correctness", outputs)
    data.synchronize()
    if verdict is not None and not verdict:
        raise Error(f"check_correctness returned {verdict!r}")


def kernel_steps(case: Case) -> list[Step]:
    with data.any_device():
        return steps.steps_of(case.call("get_kernel"))


def run_once(chain: list[Step], given: Data) -> Data:
    with torch.no_grad():
        outputs = steps.run(chain, given)
    data.synchronize()
    return outputs


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """A reference in float64 takes many times the memory of its data."""
    torch.cuda.empty_cache()
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()
