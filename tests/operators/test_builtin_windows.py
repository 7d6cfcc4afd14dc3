"""Pooling, resampling and matrix products."""

import pytest
import torch
from builtin_support import aten, awkward, check, decomposed


def channels_last(*shape, make=torch.randn):
    return make((shape[0], *shape[2:], shape[1])).movedim(-1, 1)


@pytest.mark.parametrize(
    "args",
    [
        ([3],),
        ([3, 2], [2, 1], [1], [2, 1], True),
        ([7, 6], [2], [3, 1]),
        ([2], [3], [1], [1], True),
    ],
)
def test_max_pool_picks_pytorchs_indices(device, args):
    x = channels_last(2, 3, 11, 9, make=awkward)
    x[0, 0] = -torch.inf
    check(device, aten.max_pool2d_with_indices.default, x, *args, tolerance=0)


def test_max_pool_in_three_dimensions_and_of_no_images(device):
    x = awkward((2, 5, 6, 7), torch.float16)
    check(device, aten.max_pool3d_with_indices.default, x, [3, 4, 3], [1, 2, 2], [1])
    check(device, aten.max_pool2d_with_indices.default, torch.empty(0, 2, 8, 8), [6])


@pytest.mark.parametrize("options", [(False, True), (True, True), (True, False), (True, True, 3)])
def test_average_of_large_windows(device, options):
    x = channels_last(2, 2, 13, 12)
    check(device, aten.avg_pool2d.default, x, [7, 6], [3, 4], [3, 1], *options)
    check(device, aten.avg_pool3d.default, torch.randn(2, 6, 7, 8), [3], [2], [1], *options)


@pytest.mark.parametrize("size", [[1, 1], [3, 7], [50, 2], [2, 3, 4]])
def test_adaptive_pools(device, size):
    shape = (2, 2, 23, 19) if len(size) == 2 else (1, 2, 5, 9, 7)
    average = getattr(aten, f"_adaptive_avg_pool{len(size)}d").default
    maximum = getattr(aten, f"adaptive_max_pool{len(size)}d").default
    check(device, average, torch.randn(shape), size)
    check(device, maximum, awkward(shape), size)


def test_fractional_pools(device):
    x, samples = awkward((2, 3, 9, 11, 10)), torch.rand(2, 3, 3)
    check(device, aten.fractional_max_pool3d.default, x, [2, 3, 2], [4, 5, 1], samples)
    samples = torch.rand(2, 3, 2)
    check(device, aten.fractional_max_pool2d.default, x[:, :, 0], [3, 2], [4, 7], samples)


def test_unpool(device):
    values, indices = aten.max_pool2d_with_indices(torch.randn(2, 3, 6, 7), [2])
    check(device, aten.max_unpool2d.default, values, indices, [6, 7])


def test_max_pool_backward(device):
    args = (torch.randn(2, 9, 8), [3], [1], [1], [2], False)
    values, indices = aten.max_pool2d_with_indices(*args)
    check(device, aten.max_pool2d_with_indices_backward.default, values, *args, indices)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("linear1d", ([13], False, 2.7)),
        ("bilinear2d", ([3, 11], True)),
        ("bilinear2d", ([1, 11], False, None, 2.3)),
        ("bicubic2d", ([9, 3], False)),
        ("trilinear3d", ([7, 2, 9], False)),
    ],
)
def test_interpolation_keeps_an_infinity(device, name, args):
    operator, x = getattr(aten, f"upsample_{name}").default, torch.randn(2, 3, *[5] * len(args[0]))
    check(device, operator, x.mT if x.dim() > 3 else x, *args, tolerance=1e-5)
    x.view(-1)[::37] = torch.inf
    assert torch.equal(decomposed(device, operator, x, x.shape[2:], False), x)
    if name != "bicubic2d":  # whose weights have both signs
        x.fill_(torch.inf)
        assert decomposed(device, operator, x, [2] * len(args[0]), False).eq(torch.inf).all()


@pytest.mark.parametrize("name", ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"])
@pytest.mark.parametrize("args", [([4, 21], False), ([5, 3], True), ([7, 5], False, 0.45, 0.5)])
def test_antialiasing(device, name, args):
    check(device, getattr(aten, name).default, channels_last(2, 2, 17, 11), *args, tolerance=1e-5)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", [0, 1, 2])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_grid_sample(device, mode, padding, align_corners):
    for rank in (2,) if mode == 2 else (2, 3):
        x = torch.randn((2, 3, 5, 1, 4)[: rank + 2], dtype=torch.float64)
        grid = torch.randn(2, *[4] * rank, rank, dtype=torch.float64) * 2
        operator = getattr(aten, f"grid_sampler_{rank}d").default
        check(device, operator, x, grid, mode, padding, align_corners)


def test_grid_sample_outside_is_zero_whatever_the_image_holds(device):
    x, grid = torch.full((1, 1, 2, 2), torch.nan), torch.tensor([[[[9.0, 0], [torch.inf, 0]]]])
    assert decomposed(device, aten.grid_sampler_2d.default, x, grid, 0, 0, False).eq(0).all()


DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64]


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums of products are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products(device, dtype):
    a, b = whole(2, 70, 37, dtype=dtype), whole(2, 19, 37, dtype=dtype).mT
    check(device, aten.bmm.default, a, b, tolerance=0)
    check(device, aten.addmm.default, b[0, 0], a[0], b[0], beta=2, alpha=-1, tolerance=0)


def test_products_at_the_edges(device):
    check(device, aten.mm.default, torch.empty(3, 0), torch.empty(0, 4))
    check(device, aten.mm.default, torch.empty(0, 3), torch.empty(3, 4))
    check(device, aten.mm.default, whole(600, 3), whole(3, 70))
    check(device, aten.mm.default, torch.full((1, 1), 1 + 2**-20), torch.ones(1, 1), tolerance=0)
    check(device, aten.addmm.default, torch.tensor(torch.nan), whole(2, 3), whole(3, 2), beta=0)
    check(device, aten.addbmm.default, whole(5), whole(3, 2, 4), whole(3, 4, 5), alpha=0.5)
    operands = whole(2, 3), whole(5, 3, 4), whole(2, 4)
    check(device, aten._trilinear.default, *operands, [1, 3], [0], [1, 2], [2, 3])


@pytest.mark.parametrize("p", [0, 1, 2, 2.5, torch.inf])
def test_distances(device, p):
    check(device, aten._cdist_forward.default, whole(2, 1, 4, 5), whole(3, 6, 5), p, None)
    check(device, aten._pdist_forward.default, whole(7, 5), p)
