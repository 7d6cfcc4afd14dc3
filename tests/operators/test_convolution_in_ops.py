"""Convolutions among other operators, in compiled ops."""

import pytest
import torch
import torch.nn.functional as F
from support import dim

import kernship as ks
from kernship.lowering.builtin import convolution


def whole(device, *shape, dtype=torch.float16):
    """Small whole numbers, whose sums of products are exact in any order."""
    return torch.randint(-1, 2, shape, device=device).to(dtype)


def agrees(op, function, *arguments):
    got, wide = op(*arguments), function(*(x.double() for x in arguments))
    torch.testing.assert_close(got, wide.to(got.dtype), rtol=0, atol=0, equal_nan=True)
    return got


def step_names(op):
    (variant,) = [v for v in op._data.variants if not v.refusal]
    return [step.name for step in variant.steps]


def block(x, first, second, third):
    x = F.max_pool2d(F.conv2d(x, first, padding=1).relu(), 3, 2, 1)
    return (F.conv2d(F.conv2d(x, second).relu(), third, padding=1, groups=8) + x).relu()


def test_a_chain_stays_channels_last_and_its_result_does_not(device):
    shapes = (2, 3, 9, 8), (8, 3, 3, 3), (8, 8, 1, 1), (8, 1, 3, 3)
    arguments = [whole(device, *shape) for shape in shapes]
    op = ks.capture(block, (*arguments,))
    assert agrees(op, block, *arguments).is_contiguous()
    # Two layouts for the first layer, three convolutions, a ReLU after each, and the pooling.
    assert len(step_names(op)) == 9
    arguments[1].neg_()
    agrees(op, block, *arguments)


LAYERS = {
    "plain": (lambda x, w: F.conv2d(x, w, None, 2, 1), (4, 4, 3, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), (4, 4, 3, 3)),
    "pixels": (lambda x, w: F.conv2d(F.conv2d(x, w).relu(), w), (4, 4, 1, 1)),
    "patches": (lambda x, w: F.conv2d(x, w, None, 2), (4, 4, 2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_one_op_serves_every_batch_and_image_size(device, name):
    layer, shape = LAYERS[name]
    weight, sizes = (
        whole(device, *shape),
        {0: dim("n", 8, 0), 2: dim("h", 64, 2), 3: dim("w", 64, 2)},
    )
    op = ks.capture(layer, (whole(device, 2, 4, 6, 7), weight), (sizes, None))
    for images, height, width in [(2, 6, 7), (1, 2, 2), (3, 3, 17), (0, 4, 4)]:
        agrees(op, layer, whole(device, images, 4, height, width), weight)


def test_channels_and_filters_may_vary_too(device):
    def strided(x, weight):
        return F.conv_transpose1d(x, weight, None, 2, 1)

    channels, taps = dim("channels", 2**26, 2), dim("taps", 32, 2)
    example = whole(device, 1, 3, 40), whole(device, 3, 3, 4)
    op = ks.capture(strided, example, ({1: channels}, {0: channels, 1: channels, 2: taps}))
    agrees(op, strided, whole(device, 1, 5, 40), whole(device, 5, 5, 3))


def test_jit_serves_other_sizes_with_a_split_sum(device):
    def layer(x, weight, bias):
        return F.conv1d(x, weight, bias, padding=2).relu()

    fast, filters = ks.jit(layer), (whole(device, 8, 256, 5), whole(device, 8))
    for images, length in [(2, 6), (3, 11)]:
        agrees(fast, layer, whole(device, images, 256, length), *filters)
    assert len(fast.ops) == 1


def test_jit_fixes_the_size_of_images_until_it_meets_a_second(device):
    layer = torch.nn.Conv2d(8, 8, 3, 2, 1, bias=False).half().to(device).requires_grad_(False)
    layer.weight.copy_(whole(device, 8, 8, 3, 3))
    fast = ks.jit(layer)
    for images, height, width, variants in [
        (2, 6, 7, 1),
        (3, 6, 7, 1),
        (2, 9, 7, 2),
        (5, 12, 11, 2),
    ]:
        x = whole(device, images, 8, height, width)
        assert fast(x).equal(layer(x))
        assert len(fast.ops) == variants


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling_of_channels_last(device, ceil_mode):
    def pool(x):
        return F.max_pool2d(x, (3, 2), 2, (1, 0), (1, 2), ceil_mode)

    choices = torch.tensor([0.0, -0.0, -0.0, 0.0, -1, -2, -torch.inf, -torch.inf, 1])
    x = choices[torch.randint(len(choices), (2, 8, 8, 3))].movedim(-1, 1).to(device)
    x[0, 0, 3, 2] = torch.nan
    op = ks.capture(pool, (x,))
    assert agrees(op, pool, x).signbit().equal(pool(x.contiguous()).signbit())
    assert "kernship_pool" not in step_names(op)


def test_tf32_follows_the_setting_for_convolutions(device, monkeypatch):
    asked, convolve = [], convolution.convolve
    monkeypatch.setattr(convolution, "convolve", lambda *a: asked.append(a[-2]) or convolve(*a))
    x, weight = torch.randn(2, 32, 9, device=device), torch.randn(16, 32, 3, device=device)
    fast, exact = ks.jit(lambda x, w: F.conv1d(x, w)), F.conv1d(x.double(), weight.double())
    for allowed, tolerance in [(True, 3e-2), (False, 1e-4)]:
        with torch.backends.cudnn.flags(True, allow_tf32=allowed):
            torch.testing.assert_close(fast(x, weight).double(), exact, rtol=0, atol=tolerance)
        assert asked[-1] == allowed


@pytest.mark.gpu
def test_tf32_operands_are_rounded_and_not_cut_off():
    x = torch.full((1, 32, 8), 1 - 2**-13, device="cuda")
    with torch.backends.cudnn.flags(True, allow_tf32=True):
        out = ks.jit(lambda x, w: F.conv1d(x, w))(x, x[..., :3].repeat(16, 1, 1))
    assert out.eq(96).all()
