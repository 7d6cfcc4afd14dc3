"""`ks.strided` and `ks.tensor_map`, which say how a tensor is passed to a CUDA kernel."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...errors import ArgumentError, ArgumentTypeError, refusal

# The values of CUtensorMapDataType. Only floats need their own, for NaN fills and reductions.
_MAP_DTYPES = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.bool), 0),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), 0),
    **dict.fromkeys((torch.uint16, torch.int16), 1),
    torch.uint32: 2,
    torch.int32: 3,
    torch.uint64: 4,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_SWIZZLES = (0, 32, 64, 128)
_PROMOTIONS = (0, 64, 128, 256)


@dataclass(frozen=True, slots=True)
class Strided:
    """What `strided` returns: a tensor that is passed as a pointer even if not contiguous."""

    tensor: torch.Tensor


class Tiling(NamedTuple):
    """The fixed part of a tensor map, in the driver's terms and order."""

    dtype: int
    box: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    oob_fill: int
    read_only: bool


@dataclass(frozen=True, slots=True)
class Mapped:
    """What `tensor_map` returns: a tensor that is passed as a TMA descriptor."""

    tensor: torch.Tensor
    tiling: Tiling

    def extents(self) -> tuple[list[int], list[int]]:
        """The sizes, and the strides in bytes, as the driver takes them."""
        tensor = self.tensor
        return [*tensor.shape][::-1], [n * tensor.dtype.itemsize for n in tensor.stride()[-2::-1]]


def strided(tensor: torch.Tensor) -> Strided:
    """Pass a pointer to a tensor that need not be contiguous: the kernel is told its strides."""
    if not isinstance(tensor, torch.Tensor):
        raise refusal(
            f"strided takes a tensor, got {type(tensor).__name__}", kind=ArgumentTypeError
        )
    return Strided(tensor)


def tensor_map(
    tensor: torch.Tensor,
    box: Sequence[int],
    *,
    swizzle: int = 0,
    l2_promotion: int = 128,
    nan_fill: bool = False,
    read_only: bool = False,
) -> Mapped:
    """A TMA descriptor, for a parameter `const __grid_constant__ CUtensorMap`.

    `box` is the tile's shape, in the tensor's order of dimensions. `swizzle` and `l2_promotion` are
    in bytes. In a kernel with a TMA store, the tensor counts as written unless it is `read_only`.
    """
    if not isinstance(tensor, torch.Tensor):
        raise refusal(
            f"tensor_map takes a tensor, got {type(tensor).__name__}", kind=ArgumentTypeError
        )
    rank, dtype = tensor.dim(), tensor.dtype
    if not 1 <= rank <= 5 or dtype not in _MAP_DTYPES:
        raise refusal(
            f"TMA takes 1 to 5 dimensions of a real dtype, got {rank} of {dtype}",
            kind=ArgumentError,
        )
    try:
        tile = tuple(map(operator.index, box))
    except TypeError:
        tile = ()
    if len(tile) != rank or not all(1 <= n <= 256 for n in tile):
        raise refusal(
            f"the box must be {rank} integers from 1 to 256, got {box!r}", kind=ArgumentError
        )
    if swizzle not in _SWIZZLES or l2_promotion not in _PROMOTIONS:
        raise refusal(
            f"swizzle must be one of {_SWIZZLES} and l2_promotion one of {_PROMOTIONS}, "
            f"got {swizzle!r} and {l2_promotion!r}",
            kind=ArgumentError,
        )
    row = tile[-1] * dtype.itemsize
    if row % 16 or 0 < swizzle < row:
        within = f" and at most the swizzle's {swizzle}" if swizzle else ""
        raise refusal(
            f"a row of the box has {row} bytes, and must be a multiple of 16{within}",
            kind=ArgumentError,
        )
    if nan_fill and _MAP_DTYPES[dtype] < _MAP_DTYPES[torch.float16]:
        raise refusal(f"TMA cannot fill {dtype} with NaN", kind=ArgumentError)
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        raise refusal("TMA needs a tensor whose last dimension has stride 1", kind=ArgumentError)
    modes = (_SWIZZLES.index(swizzle), _PROMOTIONS.index(l2_promotion), int(bool(nan_fill)))
    return Mapped(tensor, Tiling(_MAP_DTYPES[dtype], tile[::-1], *modes, bool(read_only)))
