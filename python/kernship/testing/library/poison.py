"""Makes memory that a kernel should have written, and did not, show in its results."""

import contextlib
import importlib
from collections.abc import Callable, Iterator

import torch

from ...errors import Error
from .data import current_device

# NaN in every float format. As an integer it is huge, where all ones would be -1, a common padding.
_PATTERN = 0x7FFF


@contextlib.contextmanager
def new_tensors_poisoned(rehearse: Callable[[], object]) -> Iterator[None]:
    """`rehearse` must allocate as the block will: it leaves the allocator the blocks to reuse."""
    if current_device().type == "cpu":
        with _filling_empty_tensors():
            yield
        return
    # With the cache off, as for compute-sanitizer, there is no free memory to fill.
    if torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_reserved():
        rehearse()
        _fill_free_blocks()
    yield


def _fill_free_blocks() -> None:
    driver = importlib.import_module("cuda.bindings.driver")
    torch.cuda.synchronize()
    for segment in torch.cuda.memory_snapshot():
        # A CUDA graph's own pool holds live data in blocks that count as free.
        if segment["device"] != torch.cuda.current_device() or any(segment["segment_pool_id"]):
            continue
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                (status,) = driver.cuMemsetD16(address, _PATTERN, block["size"] // 2)
                if status != driver.CUresult.CUDA_SUCCESS:
                    raise Error(f"could not poison free memory: {status.name}")
            address += block["size"]
    torch.cuda.synchronize()


@contextlib.contextmanager
def _filling_empty_tensors() -> Iterator[None]:
    """PyTorch's deterministic mode fills new tensors with NaN, or with the largest integer."""
    outer = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(outer)
