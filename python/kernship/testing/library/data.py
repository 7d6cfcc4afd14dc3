"""A case's data, on the device that runs it."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ... import emulation
from ...errors import ArgumentError
from ...runtime.tensors import scratch_copies
from ...support import trees
from ...tracing.device import PretendCuda
from .protocol import KernelCase
from .stages import Data


def current_device() -> torch.device:
    if emulation.active_arch() is not None or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def has_used_gpu() -> bool:
    """Whether cases run on a GPU, and CUDA has started. Asking does not start it."""
    return torch.cuda.is_initialized() and current_device().type == "cuda"


def synchronize() -> None:
    if current_device().type == "cuda":
        torch.cuda.synchronize()


def any_device() -> contextlib.AbstractContextManager[object]:
    """Lets a module that asks for CUDA tensors have CPU ones, where there is no GPU to use."""
    return PretendCuda() if current_device().type == "cpu" else contextlib.nullcontext()


def prepare(case: KernelCase) -> Data:
    """Call the module's `prepare_data`, and put the tensors on the current device.

    The global random generators are seeded first, so data drawn from them is the same every time.
    """
    torch.manual_seed(0)
    np.random.seed(0)
    with any_device():
        given = case.call("prepare_data")
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"prepare_data must return a dict of tensors, got {type(given).__name__}"
        )
    data, device = trees.map_leaves(given, _from_numpy), current_device()
    return _with_copies(data, [t for t in tensors_in(data) if t.device != device])


def copy_of(data: Data) -> Data:
    """Copy the data's tensors, keeping their strides, alignment and sharing of memory."""
    return _with_copies(data, tensors_in(data))


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in trees.leaves(value) if isinstance(leaf, torch.Tensor)]


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """The tensors' total size. A repeated tensor counts once, and so does a broadcast element."""
    spans = {(t.data_ptr(), min(t.nbytes, t.untyped_storage().nbytes())) for t in tensors}
    return sum(size for _, size in spans)


def _with_copies(data: Data, tensors: list[torch.Tensor]) -> Data:
    copies = dict(zip(map(id, tensors), scratch_copies(tensors, current_device()), strict=True))
    return dict(trees.map_leaves(data, lambda leaf: copies.get(id(leaf), leaf)))


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        return value
    if not value.flags.writeable or any(stride < 0 for stride in value.strides):
        value = value.copy()
    if value.dtype.name.startswith(("bfloat", "float8")):  # from ml_dtypes
        bits = torch.from_numpy(value.view(f"i{value.itemsize}"))
        return bits.view(getattr(torch, value.dtype.name))
    return torch.from_numpy(value)
