"""torchvision's operators. They are registered by name, so torchvision need not be installed."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..primitives import CannotLowerError, decomposes_named, launch, primitive
from .common import CHECKED, along, aten, blocks, computed_in, fixed, with_pixels
from .products import matrix_product
from .vision_kernels import kernship_roi_align, kernship_roi_pool

_BLOCK = 128


def _check_images(x: Tensor, *others: Tensor) -> None:
    if x.dim() != 4 or not x.is_floating_point() or any(t.dtype != x.dtype for t in others):
        raise CannotLowerError("takes images of four dimensions, and tensors of one float dtype")


def _launch_per_box(
    kernel: Any, x: Tensor, boxes: Tensor, results: Sequence[Tensor], **options: Any
) -> None:
    count, *per_box = results[0].shape
    grid = (count * blocks(math.prod(per_box), _BLOCK),)
    layouts = map(fixed, (x.shape, x.stride(), boxes.stride(), per_box[1:]))
    launch(kernel, grid, x, boxes, *results, *layouts, BLOCK=_BLOCK, **options, **CHECKED)


@primitive
def mean_in_boxes(
    x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, samples: int, aligned: bool
) -> Tensor:
    out = x.new_empty((boxes.shape[0], x.shape[1], rows, columns))
    options = {"SCALE": scale, "SAMPLES": int(samples), "ALIGNED": aligned}
    _launch_per_box(kernship_roi_align, x, boxes, [out], **options)
    return out


@primitive
def maximum_in_boxes(
    x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    out = x.new_empty((boxes.shape[0], x.shape[1], rows, columns))
    results = out, out.new_empty(out.shape, dtype=torch.int32)
    _launch_per_box(kernship_roi_pool, x, boxes, results, SCALE=scale)
    return results


@decomposes_named("torchvision::roi_align")
def roi_align(x: Tensor, boxes: Tensor, *options: Any) -> Any:
    _check_images(x, boxes)
    return mean_in_boxes(with_pixels(x, 2), boxes, *options)


@decomposes_named("torchvision::roi_pool")
def roi_pool(x: Tensor, boxes: Tensor, *options: Any) -> Any:
    _check_images(x, boxes)
    return maximum_in_boxes(x, boxes, *options)


def _sampled(x: Tensor, plane: list[Tensor], at: Sequence[Tensor]) -> Tensor:
    """Bilinear samples of the images and channels in `plane`, with zeros around each image."""
    axes, outside = [], []
    for coordinate, size in zip(at, x.shape[2:], strict=True):
        outside.append((coordinate <= -1) | (coordinate >= size))
        low = coordinate.floor()
        index = torch.where(outside[-1] | low.isnan(), 0, low).long()
        axes.append([(index, 1 - (coordinate - low)), (index + 1, coordinate - low)])
    shape = torch.broadcast_shapes(*(each.shape for each in (*plane, *at)))
    terms = []
    for (row, down), (column, across) in itertools.product(*axes):
        inside = (row >= 0) & (row < x.shape[2]) & (column >= 0) & (column < x.shape[3])
        value = aten._unsafe_masked_index(x, inside.expand(shape), [*plane, row, column], 0)
        terms.append(down * across * value.to(down.dtype))
    return torch.where(outside[0] | outside[1], 0, functools.reduce(torch.add, terms))


@decomposes_named("torchvision::deform_conv2d")
def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """Sample the input for every tap of every result, and multiply the weights by that matrix."""
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, use_mask = options[6:]
    _check_images(x, weight, offset, *[mask] * use_mask)
    if min(*stride, *dilation, groups, offset_groups) < 1 or min(padding) < 0:
        raise CannotLowerError(
            "takes positive strides, dilations and groups, and no negative padding"
        )
    (images, channels), (outputs, per_group, *taps) = x.shape[:2], weight.shape
    lengths = [
        (x.shape[2 + dim] + 2 * padding[dim] - dilation[dim] * (taps[dim] - 1) - 1) // stride[dim]
        + 1
        for dim in (0, 1)
    ]
    count = math.prod(taps)
    if (
        offset.shape != (images, 2 * offset_groups * count, *lengths)
        or (use_mask and mask.shape != (images, offset_groups * count, *lengths))
        or channels != per_group * groups
        or channels % offset_groups != 0
        or outputs % groups != 0
    ):
        raise CannotLowerError("has an input, weight, offset and mask whose shapes do not agree")

    # The samples' dimensions: offset group, channel in it, the tap's two, image, the result's two.
    def positions(size: Any, dim: int) -> Tensor:
        return along(torch.arange(size, device=x.device), dim, 7)

    def arranged(per_tap: Tensor) -> Tensor:
        return torch.unflatten(per_tap, 1, (offset_groups, 1, *taps)).movedim(0, 4)

    wide, shared, at = computed_in(x.dtype), channels // offset_groups, []
    for dim in (0, 1):
        start = positions(lengths[dim], 5 + dim) * stride[dim] - padding[dim]
        regular = start + positions(taps[dim], 2 + dim) * dilation[dim]
        moved = regular.to(x.dtype).to(wide) + arranged(offset[:, dim::2]).to(wide)
        at.append(moved.to(x.dtype).to(wide))
    plane = [positions(images, 4), positions(offset_groups, 0) * shared + positions(shared, 1)]
    samples = _sampled(with_pixels(x, 2), plane, at)
    samples = (samples * arranged(mask) if use_mask else samples).to(x.dtype)
    product: Tensor = matrix_product(
        weight.reshape(groups, outputs // groups, per_group * count),
        samples.reshape(groups, per_group * count, images * math.prod(lengths)),
        x.dtype,
    )
    out: Tensor = product.view(outputs, images, *lengths).transpose(0, 1)
    return out + along(bias, 1, 4)
