"""The safetensors file with the weights of a native export, and the first values of its state.

A tensor is stored as it lies in memory, so one that is not contiguous has its sizes permuted.
"""

import errno
import json
import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from .. import _native
from ..errors import FormatError
from ..ir.dtypes import TORCH_DTYPES
from ..runtime.tensors import overlapping
from ..support import disk

_ALIGNMENT = 256  # the most that an op relies on
_LENGTH_BYTES = 8  # the file starts with the length of its header


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """`tensors` are real, and have their dimensions in the order in which the op holds them."""
    import safetensors.torch  # which serving does without

    plain = {name: t.detach().cpu().contiguous().resolve_neg() for name, t in tensors.items()}
    for _, name in overlapping(plain):  # the library refuses tensors that share memory
        plain[name] = plain[name].clone()
    path.touch()
    usual = path.stat().st_mode  # the library makes a file that only its owner can read
    try:
        safetensors.torch.save_file(plain, path)
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, str(error)) from error
    path.chmod(usual)


def extents(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes start and end in the file, which the library does not tell."""
    with disk.refusing_os_errors(f"read {path}"), path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        try:
            header = json.loads(file.read(min(length, path.stat().st_size)))
            offsets = {n: e["data_offsets"] for n, e in header.items() if n != "__metadata__"}
            first = _LENGTH_BYTES + length
            return {name: (first + start, first + end) for name, (start, end) in offsets.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise FormatError(f"{path} is damaged: {error}") from None


class MappedWeights:
    """A mapping of a file of weights. It stays valid if the file is moved or deleted."""

    def __init__(self, path: Path) -> None:
        self.path, self.places = path, extents(path)
        with disk.refusing_os_errors(f"read {path}"), path.open("rb") as file:
            # PyTorch wants a buffer that it could write. The mapping ends with its last tensor.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self.stored = torch.frombuffer(mapping, dtype=torch.uint8)


def load(
    file: MappedWeights, held: Sequence[_native.Held], device: torch.device
) -> list[torch.Tensor]:
    """Copy tensors from the file into one block of the device's memory."""
    dtypes = [TORCH_DTYPES[t.dtype_code, t.dtype_bits] for t in held]
    counts = [math.prod(t.sizes) * dtype.itemsize for t, dtype in zip(held, dtypes, strict=True)]
    block = torch.empty(sum(counts) + _ALIGNMENT * len(held), dtype=torch.uint8, device=device)
    tensors, at = [], 0
    for tensor, dtype, count in zip(held, dtypes, counts, strict=True):
        source = file.stored[slice(*file.places.get(tensor.name, (0, 0)))]
        if len(source) != count:
            raise FormatError(f"{file.path} does not have the {count} bytes of {tensor.name}")
        at += -(block.data_ptr() + at) % _ALIGNMENT
        target = block[at : at + count].copy_(source)
        tensors.append(target.view(dtype).as_strided(tensor.sizes, tensor.strides))
        at += count
    return tensors
