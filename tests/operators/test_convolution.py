"""The methods of convolution, run directly, against PyTorch in float64."""

import random

import pytest
import torch
from builtin_support import aten, decomposed

from kernship.lowering.builtin import convolution, convolution_launch
from kernship.lowering.primitives import STORED_STRIDES

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def whole(*shape, dtype=torch.float16):
    """Small whole numbers, whose sums of products are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(x):
    return torch.stack([x, x + 1], -1)[..., 0]


def check(device, x, weight, bias=None, stride=(1,), padding=(0,), dilation=(1,), **other):
    transposed, extra = other.get("transposed", False), other.get("extra", (0,))
    options = (stride, padding, dilation, transposed, extra, other.get("groups", 1))
    wide = (None if each is None else each.cpu().double() for each in (x, weight, bias))
    expected = aten.convolution(*wide, *options).to(x.dtype)
    token = STORED_STRIDES.set([*expected.contiguous().stride()] if other.get("stored") else None)
    try:
        actual = decomposed(device, aten.convolution.default, x, weight, bias, *options)
    finally:
        STORED_STRIDES.reset(token)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry(device, seed):
    pick = random.Random(seed).choice
    rank, transposed, dtype = 1 + seed % 3, seed % 2 == 1, pick(FLOATS)
    groups, inputs = pick([(1, 1), (1, 3), (1, 16), (1, 20), (2, 4), (3, 5), (8, 1), (5, 1)])
    outputs = pick([1, 1, 2, 8, 19])
    taps, stride, padding, dilation = (
        [pick(choices) for _ in range(rank)]
        for choices in (
            [1, 2, 3, 4][: 6 - rank],
            [1, 1, 2, 3, 4][: 6 - rank],
            [0, 1, 2],
            [1, 1, 2, 3],
        )
    )
    extra = [pick(range(max(pair))) for pair in zip(stride, dilation, strict=True)]
    least = [5 if transposed else d * (n - 1) + 1 for n, d in zip(taps, dilation, strict=True)]
    x = whole(pick([1, 2]), groups * inputs, *(n + pick([0, 1, 3]) for n in least), dtype=dtype)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight, bias = whole(*channels, *taps, dtype=dtype), whole(groups * outputs, dtype=dtype)
    layouts = [torch.clone, last, last, with_gaps]
    operands = pick(layouts)(x), pick(layouts)(weight), pick([None, bias, with_gaps(bias)])
    options = {"transposed": True, "extra": extra} if transposed else {}
    check(
        device, *operands, stride, padding, dilation, groups=groups, stored=pick([0, 1]), **options
    )


@pytest.mark.parametrize("layout", [torch.clone, last, with_gaps])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("taps", "stride"), [((1, 1), (1,)), ((2, 3), (2, 3)), ((1, 4), (1, 4))])
def test_windows_that_tile_the_image_are_a_product(
    device, monkeypatch, layout, stored, taps, stride
):
    monkeypatch.delattr(convolution, "convolve")
    operands = layout(whole(2, 5, 7, 9)), layout(whole(6, 5, *taps)), whole(6)
    check(device, *operands, stride, stored=stored)


@pytest.mark.parametrize("stored", [False, True])
def test_long_sums_of_a_small_call_are_split(device, monkeypatch, stored):
    parts, convolve = [], convolution.convolve
    monkeypatch.setattr(convolution, "convolve", lambda *a: parts.append(convolve(*a)) or parts[0])
    check(device, whole(2, 184, 3, 4), whole(8, 184, 3, 3), whole(8), padding=(1,), stored=stored)
    assert len(parts[0]) > 1


def test_the_tiles_and_layouts_of_large_calls(device, monkeypatch):
    monkeypatch.setattr(convolution_launch, "_FULL_GRID", 0)
    monkeypatch.setattr(convolution, "_LARGE", 0)
    check(device, whole(2, 64, 9, 9), whole(136, 64, 3, 3), whole(136), padding=(1,))
    check(device, last(whole(2, 72, 5, 5)), whole(72, 1, 3, 3), padding=(1,), groups=72)


@pytest.mark.parametrize("special", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", [0, 1])
@pytest.mark.parametrize("transposed", [False, True])
def test_special_values_reach_only_their_own_outputs(device, special, where, transposed):
    """Only a plain convolution multiplies a weight by the padding."""
    operands = [whole(1, 3, 5, 4).abs() + 1, whole(3, 3, 3, 3).abs() + 1]
    operands[where][0, 1, 0, 2] = special
    check(device, *operands, None, (2,), (1,), transposed=transposed, extra=(1,))


@pytest.mark.parametrize("layout", [torch.clone, last])
def test_a_depthwise_convolution_skips_the_padding(device, layout):
    x, weight = layout(torch.ones(1, 8, 3)), torch.tensor([torch.inf, 1, 1]).expand(8, 1, 3)
    options = ([1], [1], [1], False, [0], 8)
    out = decomposed(device, aten.convolution.default, x, weight, None, *options)
    assert out.equal(torch.tensor([2, torch.inf, torch.inf]).expand(1, 8, 3))


@pytest.mark.parametrize("taps", [1, 2])
@pytest.mark.parametrize(("images", "channels"), [(0, 2), (2, 0)])
def test_empty_tensors(device, images, channels, taps):
    check(device, whole(images, channels, 5), whole(3, channels, taps), whole(3))


@pytest.mark.parametrize("groups", [1, 8])
def test_offsets_beyond_32_bits(device, groups):
    """Only the few pages that the views cover are ever touched."""
    memory = torch.empty(2**31 + 2**26, dtype=torch.float16, device=device)
    x, weight = whole(2, 8, 3).to(device), whole(8, 8 // groups, 2).to(device)
    expected = torch.conv1d(x.float(), weight.float(), None, 1, 1, 1, groups).half()
    for strides in ((2**31 + 16, 1, 8), (8, 1, 2**30 + 8), (4, 2**31 // 7 + 1, 1)):
        far = memory.as_strided(x.shape, strides).copy_(x)
        options = ([4], [1], [1], [1], False, groups, False, False)
        (actual,) = convolution_launch.convolve(far, weight, None, *options)
        assert actual.equal(expected)
