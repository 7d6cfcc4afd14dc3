"""`embedding_bag`, `segment_reduce`, and the renormalising of embeddings."""

from typing import Any

import torch
from torch import Tensor

from ..primitives import decomposes, launch, primitive, typical
from .common import CHECKED, aten, blocks, computed_in, fixed, power_of_two, require
from .scatter import count_at, neutral, reduce_at, scattered_positions
from .scatter_kernels import kernship_embedding_bag
from .searching import search_rows


@primitive
def reduce_bags(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    bags: int,
    mode: str,
    padding: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each bag's reduction, its size, and for "max" the row that each element came from."""
    rows, columns = table.shape
    out, sizes = table.new_empty((bags, columns)), indices.new_empty((bags,))
    winners = indices.new_empty(out.shape if mode == "max" else (0,))
    block = power_of_two(typical(columns), 32, 512)
    steps = (indices.stride(0), offsets.stride(0), 0 if weights is None else weights.stride(0))
    launch(
        kernship_embedding_bag,
        (bags, torch.sym_max(blocks(columns, block), 1)),
        *(table, indices, offsets, weights, out, sizes, winners if mode == "max" else None),
        *(bags, indices.shape[0], rows, columns, padding, fixed((*table.stride(), *steps))),
        MODE=mode,
        BLOCK=block,
        num_warps=max(block // 128, 1),
        **CHECKED,
    )
    return out, sizes, winners


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    indices, offsets = indices.to(dtype), offsets.to(dtype)
    bags, name = offsets.shape[0] - int(include_last_offset), ("sum", "mean", "max")[mode]
    operands = (weight, indices, offsets, per_sample_weights)
    out, sizes, winners = reduce_bags(*operands, bags, name, padding_idx)
    positions = torch.arange(indices.shape[0], dtype=dtype, device=indices.device)
    bag_of = search_rows(offsets, positions, True, dtype) - 1
    return out, bag_of, aten.constant_pad_nd(sizes, [0, int(include_last_offset)]), winners


@decomposes(aten.segment_reduce.default)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    axis %= data.dim()
    length = data.shape[axis]
    if offsets is None:
        assert lengths is not None  # PyTorch takes no `indices` yet
        offsets = aten.constant_pad_nd(lengths.cumsum(-1), [1, 0])
        if not unsafe:
            require(offsets[..., -1] == length, "segment_reduce: lengths must add up to the size")
    offsets = offsets.to(torch.int64)
    sizes = offsets[..., 1:] - offsets[..., :-1]
    require(
        (sizes >= 0).all() & ((offsets >= 0) & (offsets <= length)).all(),
        "segment_reduce: a segment has a negative length or lies outside the data",
    )

    # Elements before the first segment and after the last go to two segments that are dropped.
    places = torch.arange(length, device=data.device).expand(data.shape[: axis + 1])
    trailing = (..., *[None] * (data.dim() - axis - 1))
    segment = search_rows(offsets, places, True, torch.int64)[trailing].expand(data.shape)
    shape = (*data.shape[:axis], sizes.shape[-1] + 2, *data.shape[axis + 1 :])
    kind = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    wide = computed_in(data.dtype)
    base = data.new_full(shape, neutral(kind, wide) if initial is None else initial, dtype=wide)
    out = reduce_at(base, scattered_positions(shape, axis, segment), data, kind)
    out = out.narrow(axis, 1, sizes.shape[-1])
    if reduce == "mean":
        out = out / (sizes if initial is None else sizes.clamp_min(1))[trailing]
    return out.to(data.dtype).contiguous()


@decomposes(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows, indices = weight.shape[0], indices.long()
    used = count_at((rows,), torch.where(indices < 0, indices + rows, indices)) > 0
    wide = weight.to(computed_in(weight.dtype))
    norm = wide.abs().pow(norm_type).sum(1, keepdim=True).pow(1 / norm_type)
    shrunk = (wide * (max_norm / (norm + 1e-7))).to(weight.dtype)
    return torch.where(used[:, None] & (norm > max_norm), shrunk, weight)
