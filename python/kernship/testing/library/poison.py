"""Fills new tensors with a poison value, so that elements which a kernel fails to write show up."""

import contextlib
import importlib
from collections.abc import Callable, Iterator

import torch

from ...errors import ExecutionError
from .data import current_device

# Repeated, these 16 bits are NaN in every float format, and a huge integer. All ones would be NaN
# too, but as an integer that is -1, a common padding value.
_PATTERN = 0x7FFF


@contextlib.contextmanager
def new_tensors_poisoned(rehearse: Callable[[], object]) -> Iterator[None]:
    """Make the tensors that are allocated within the block start out poisoned.

    On a GPU, `rehearse` must make the same allocations as the block will. That leaves free memory
    in PyTorch's caching allocator, which is filled with the poison and then reused by the block.
    """
    if current_device().type == "cpu":
        with _filling_empty_tensors():
            yield
        return
    # With the allocator's cache off, as for compute-sanitizer, there is no free memory to fill.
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
                    raise ExecutionError(f"could not poison free memory: {status.name}")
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
