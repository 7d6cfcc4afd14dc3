"""torchvision's operators give what torchvision gives."""

import pytest
import torch
from builtin_support import awkward, moved
from support import agree, compile_onnx, dim

import kernship as ks
from kernship.errors import ExecutionError, UnsupportedError
from kernship.lowering.builtin import vision

ops = pytest.importorskip("torchvision.ops")

# Whole, fractional, on ties, partly outside, wholly outside, reversed, and a point.
CORNERS = [
    [0, 0, 12, 10],
    [1.3, 2.6, 8.1, 7.7],
    [1, 3, 5, 9],
    [-5, -3, 20, 6.2],
    [40, 40, 50, 50],
    [9, 8, 2, 1],
    [4, 4, 4, 4],
]


def boxed(images, height, count, dtype=torch.float32, values=torch.randn):
    boxes = [[number % images, *corners] for number, corners in enumerate(CORNERS[:count])]
    x = values((images, height, 7, 3), dtype=dtype).permute(0, 3, 1, 2)
    return x, torch.tensor(boxes, dtype=dtype).view(-1, 5)


def pooled(x, boxes):
    return ops.roi_align(x, boxes, (2, 3), 0.5), ops.roi_pool(x, boxes, (3, 2), 0.5)


def test_boxes_in_a_model_of_any_size(device):
    sizes = {0: dim("images"), 2: dim("height")}, {0: dim("boxes", low=0)}
    model = compile_onnx(pooled, moved(boxed(2, 6, 3), device), dynamic_shapes=sizes)
    for shape in [(2, 6, 7), (1, 1, 1), (3, 9, 0)]:
        agree(model, pooled, *boxed(*shape), device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("samples", "aligned"), [(-1, True), (2, False)])
def test_roi_align_of_awkward_values(device, dtype, samples, aligned):
    arguments = moved((*boxed(2, 6, 7, dtype, awkward), 0.7, 2, 3, samples, aligned), device)
    tolerance = {torch.float16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-12}[dtype]
    actual, expected = vision.roi_align(*arguments), torch.ops.torchvision.roi_align(*arguments)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_roi_pool_of_awkward_values(device, dtype):
    x, boxes = boxed(2, 6, 7, dtype, awkward)
    x[0, 0], x[1, 1] = torch.nan, -torch.inf
    arguments = moved((x, boxes, 0.5, 3, 2), device)
    actual, expected = vision.roi_pool(*arguments), torch.ops.torchvision.roi_pool(*arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pool])
def test_a_batch_index_out_of_range_is_an_error(emulated, pool):
    x, boxes = boxed(2, 6, 2)
    op = ks.capture(lambda x, boxes: pool(x, boxes, 2), (x, boxes))
    for index in (2, -1, 2**32, torch.inf):
        boxes[1, 0] = index
        with pytest.raises(ExecutionError, match="assertion failed"):
            op(x, boxes)


def deformed(x, offset, mask, weight, bias):
    return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)


def deformable(images):
    x, offset = torch.randn(images, 4, 5, 6), (torch.randn(images, 24, 3, 4) * 8).round() / 4
    x[:1, 0, 0, 0], offset[:1, 0, 1, 1], offset[:1, 3, 2, 2] = torch.inf, torch.inf, -1e30
    return x, offset, torch.rand(images, 12, 3, 4), torch.randn(6, 2, 3, 2), torch.randn(6)


def test_deformable_convolution(device):
    sizes = *[{0: dim("images", low=0)}] * 3, None, None
    model = compile_onnx(deformed, moved(deformable(2), device), dynamic_shapes=sizes)
    for images in (3, 1, 0):
        agree(model, deformed, *deformable(images), device=device, tolerance=1e-4)


def test_an_offset_of_the_wrong_shape_is_refused(emulated):
    x, offset, *others = deformable(2)
    with pytest.raises(UnsupportedError, match="shapes do not agree"):
        compile_onnx(deformed, (x, offset[..., 1:].clone(), *others))
