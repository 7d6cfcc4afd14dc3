"""A trace lays results out as eager does on a GPU. There, eager is checked too."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_native

import kernship as ks
from kernship.testing.conformance.kernels import affine_into

PLAIN, LAST, TOKENS_FIRST = (0, 1, 2, 3), (0, 2, 3, 1), (0, 2, 1, 3)
LAST_3D = (0, 2, 3, 4, 1)


def laid_out(sizes, order=None, dtype=torch.float32):
    return torch.empty_permuted(sizes, order or [*range(len(sizes))], dtype=dtype).fill_(1)


def batch_norm(x, vector):
    return F.batch_norm(x, vector, vector, vector, vector)


def attention(q, kv):
    return F.scaled_dot_product_attention(q, kv, kv, enable_gqa=q.shape[1] != kv.shape[1])


def attending(order, dtype, heads=4):
    query, keys = laid_out((2, 4, 5, 16), order, dtype), laid_out((2, heads, 5, 16), None, dtype)
    return attention, [query, keys]


def normalising(sizes, order, dtype=torch.float32):
    return batch_norm, [laid_out(sizes, order, dtype), laid_out((4,), None, dtype)]


IMAGE, FILTER = laid_out((2, 4, 6, 6), LAST), laid_out((4, 4, 3, 3))
ONE_IMAGE = torch.ones(6, 6, 4).permute(2, 0, 1)[None]
VOLUME, GROUPED = laid_out((2, 3, 4, 4, 4), LAST_3D), laid_out((3, 2, 3, 3, 3))
TURNED, ROWS, ROW = laid_out((6, 5), (1, 0)), laid_out((6, 5)), laid_out((5,))
CASES = {
    "group norm": (lambda x: F.group_norm(x, 2), [IMAGE], PLAIN),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), [laid_out((2, 8, 3, 3), LAST)], PLAIN),
    "pixel unshuffle": (lambda x: F.pixel_unshuffle(x, 2), [IMAGE], PLAIN),
    "loss": (
        lambda x, target: F.nll_loss(x, target, reduction="none"),
        [IMAGE, laid_out((2, 6, 6), (0, 2, 1), torch.int64)],
        (0, 1, 2),
    ),
    "convolution": (F.conv2d, [IMAGE, FILTER], LAST),
    "convolution of one image": (
        F.conv2d,
        [ONE_IMAGE, FILTER],
        PLAIN,
    ),
    "convolution in float64": (F.conv2d, [IMAGE.double(), FILTER.double()], PLAIN),
    "convolution that cuDNN lacks": (
        lambda x, w: F.conv_transpose2d(x, w, output_padding=1, dilation=2),
        [IMAGE, FILTER],
        PLAIN,
    ),
    "convolution in groups": (
        lambda x, w: F.conv_transpose3d(x, w, groups=3, dilation=2),
        [VOLUME, GROUPED],
        LAST_3D,
    ),
    "batch norm": (*normalising((2, 4, 6, 6), LAST), LAST),
    "batch norm, turned": (*normalising((2, 4, 6), (0, 2, 1)), (0, 1, 2)),
    "batch norm in bfloat16": (*normalising((2, 4, 6), (0, 2, 1), torch.bfloat16), (0, 2, 1)),
    "batch norm in float16": (*normalising((2, 4, 6), (0, 2, 1), torch.float16), (0, 2, 1)),
    "copysign": (torch.copysign, [TURNED, ROW], (1, 0)),
    "floor_divide": (torch.floor_divide, [ROWS, TURNED], (0, 1)),
    "div": (lambda x, y: torch.div(x, y, rounding_mode="floor"), [TURNED, ROW], (1, 0)),
    "xlogy": (torch.xlogy, [TURNED, ROWS], (1, 0)),
    "ldexp": (torch.ldexp, [ROW, TURNED], (0, 1)),
    **{
        name: (getattr(torch, name), [ROW, TURNED], (1, 0))
        for name in ("heaviside", "logaddexp", "logical_and", "logical_or", "logical_xor")
    },
}


@pytest.mark.parametrize("name", CASES)
def test_the_order_of_dimensions(device, name):
    operator, arguments, order = CASES[name]
    arguments = [x.to(device) for x in arguments]
    eager = operator(*arguments)
    expected = torch.empty_permuted(eager.shape, order).stride()
    assert device == "cpu" or eager.stride() == expected
    assert ks.jit(lambda *given: operator(*given).stride(), strict=True)(*arguments) == expected


ATTENTIONS = {
    "float32": (*attending(PLAIN, torch.float32), TOKENS_FIRST),
    "groups": (*attending(TOKENS_FIRST, torch.float32, 2), PLAIN),
    "float64": (*attending(TOKENS_FIRST, torch.float64), PLAIN),
    "float16": (*attending(PLAIN, torch.float16), PLAIN),
    "float16, turned": (*attending(TOKENS_FIRST, torch.float16, 2), TOKENS_FIRST),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_an_attention_returns_the_layout_of_the_usual_back_end(device, name):
    operator, arguments, order = ATTENTIONS[name]
    arguments = [x.to(device) for x in arguments]
    expected = torch.empty_permuted(arguments[0].shape, order).stride()
    assert device == "cpu" or operator(*arguments).stride() == expected
    assert ks.jit(operator, strict=True)(*arguments).stride() == expected


def test_a_kernel_that_takes_a_group_norms_result_for_contiguous(device):
    def function(x):
        return affine_into(F.group_norm(x, 2), x.new_empty(x.shape), 2.0, 1.0)

    x = torch.randn(2, 3, 3, 4, device=device).permute(0, 3, 1, 2)
    expected = F.group_norm(x, 2) * 2 + 1
    for ours in (ks.jit(function, strict=True), compile_native(function, (x,))):
        torch.testing.assert_close(ours(x), expected)
