"""Checks and launches a product that is written on _exchange.cuh."""

import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch

import kernship as ks
from kernship.frontends.launches import may_copy_tensors

from ..._shared.hopper import matmul
from ..._shared.launching import require, require_tensor

TILING = matmul.WIDE
_MAX_RANKS, _MAX_EXCHANGED = 8, 2**24
_HEADER_BYTES, _SLOT_BYTES, _POST_BYTES = 128, 8192 + 128, 80


def buffer_bytes(ranks: int, packets: Any) -> Any:
    return _HEADER_BYTES + 2 * _SLOT_BYTES * (ranks - 1) * packets


class Group(NamedTuple):
    """The ranks, and those of them that one call runs."""

    buffers: Sequence[torch.Tensor]
    rank: Any
    multiprocessors: Any
    timeout_us: Any

    @property
    def ranks(self) -> int:
        return len(self.buffers)

    @property
    def leading(self) -> tuple[int, ...]:
        """What the shapes of operands and results start with."""
        return (self.ranks,) if self.rank is None else ()

    @property
    def running(self) -> int:
        return self.ranks if self.rank is None else 1


def group_of(buffers: Any, rank: Any, multiprocessors: Any, timeout_us: Any) -> Group:
    require(isinstance(buffers, tuple | list), "buffers must be a tuple, with one for each rank")
    group = Group(buffers, rank, multiprocessors, timeout_us)
    require(1 <= group.ranks <= _MAX_RANKS, f"there may be from 1 to {_MAX_RANKS} buffers")
    for index, buffer in enumerate(buffers):
        require_tensor(f"buffers[{index}]", buffer, torch.uint8)
        require(buffer.dim() == 1, f"buffers[{index}] must have 1 dimension")
    pairs = itertools.combinations(buffers, 2)
    require(all(a is not b for a, b in pairs), "each rank needs a buffer of its own")
    if rank is not None:
        _require_integer("rank", rank, 0, group.ranks - 1, "one less than the number of buffers")
        require(
            not may_copy_tensors(),
            "a model may copy the buffers, which other ranks are using; export with ks.capture",
        )
    _require_integer("timeout_us", timeout_us, 1, 2**31 - 1, "2^31 - 1")
    share = torch.sym_max(ks.multiprocessors() // group.running, 1)
    if multiprocessors is not None:
        _require_integer("multiprocessors", multiprocessors, 1, 2**31 - 1, "2^31 - 1")
        share = torch.sym_min(share, multiprocessors)
    return group._replace(multiprocessors=share)


def _require_integer(name: str, value: Any, least: int, most: Any, most_in_words: str) -> None:
    require(isinstance(value, Integral | torch.SymInt), f"{name} must be an integer")
    require(least <= value <= most, f"{name} must be from {least} to {most_in_words}")


def operands(group: Group, x: Any, weight: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """As TMA reads them, with the rows of every rank that runs in one matrix."""
    left, dims = matmul.left_operand("x", x), len(group.leading) + 2
    require(x.dim() == dims, f"x must have {dims} dimensions, got {x.dim()}")
    right = matmul.right_operand("weight", weight, x.dtype, left.shape[1], rank=dims)
    for name, tensor in (("x", x), ("weight", weight)):
        require_tensor(name, tensor, x.dtype, [*group.leading, *tensor.shape[-2:]])
    return left, right


def launch(
    kernel: Any,
    group: Group,
    tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    exchanged: tuple[Any, Any],
    packets: Any,
    blocks: Any,
    more: Sequence[Any] = (),
) -> None:
    """Each rank gets `exchanged` rows and columns in `packets` from each other one."""
    require(
        all(size <= _MAX_EXCHANGED for size in exchanged),
        "ranks may exchange at most 2^24 rows each, and as many columns",
    )
    require(packets <= matmul.MAX_SIZE // 2, "ranks may exchange at most 4 TiB each")
    for index, buffer in enumerate(group.buffers):
        enough = buffer.shape[0] >= buffer_bytes(group.ranks, packets)
        require(enough, f"buffers[{index}] is smaller than buffer_bytes gives for these sizes")
    ranks = (0 if group.rank is None else group.rank, group.ranks, group.timeout_us)
    buffers = (*group.buffers, *[None] * (_MAX_RANKS - group.ranks))
    kernel[(torch.sym_min(blocks, group.multiprocessors), group.running), TILING.threads](
        *(*matmul.matrix_arguments(TILING, *tensors), exchanged[0], packets, *ranks, *buffers),
        *more,
        template=(tensors[0].dtype, TILING.type_name()),
        shared_bytes=TILING.shared_bytes + _POST_BYTES,
        aligned={12 + index: 16 for index in range(group.ranks)},
    )
