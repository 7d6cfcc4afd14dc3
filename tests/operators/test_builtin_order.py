"""Sorting, selection and long scans."""

import pytest
import torch
from builtin_support import aten, awkward, check, decomposed

import kernship as ks

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]


def bits(x):
    return x.view(getattr(torch, f"int{8 * x.itemsize}"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sort_is_stable_and_keeps_every_bit(device, dtype):
    x = awkward((2, 50, 2), dtype)
    for descending in (False, True):
        options = {"stable": True, "dim": 1, "descending": descending}
        values, indices = decomposed(device, aten.sort.stable, x, **options)
        assert torch.equal(indices, x.sort(**options).indices)
        assert values.dtype == dtype
        assert torch.equal(bits(values), bits(x).gather(1, indices))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1,), (11, 3), (2, 512)], ids=str)
def test_sort_of_edge_shapes(device, shape):
    check(device, aten.sort.stable, awkward(shape), stable=True, tolerance=0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 513), torch.bfloat16), ((8300,), torch.float32), ((1300,), torch.int64)],
)
def test_sort_merges_long_rows(device, shape, dtype):
    x = awkward(shape, dtype)
    check(device, aten.sort.stable, x, stable=True, descending=True, tolerance=0)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((3, 8), 2, torch.float32),
        ((3, 256), 8, torch.bfloat16),
        ((2, 5), 5, torch.int64),
        ((2, 5), 0, torch.int8),
        ((2, 2500), 1, torch.float16),
        ((2, 20011), 50, torch.float32),
        ((1, 70001), 3, torch.bfloat16),
        ((1, 5000), 20, torch.float64),
        ((1, 1500), 1100, torch.int32),
    ],
)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_a_stable_sort(device, shape, k, dtype, largest):
    x = awkward(shape, dtype)
    x[0] = torch.randn(shape[1]).mul(30).to(dtype)
    expected = [part[:, :k] for part in x.sort(stable=True, descending=largest)]
    actual = decomposed(device, aten.topk.default, x, k, -1, largest)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_topk_of_too_short_a_row_is_an_error(emulated):
    with pytest.raises(ks.Error, match="larger than the row"):
        decomposed("cpu", aten.kthvalue.default, torch.empty(2, 0), 1)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(
    ("operator", "args"),
    [
        (aten.median.dim, ()),
        (aten.nanmedian.dim, ()),
        (aten.kthvalue.default, (4,)),
        (aten.mode.default, ()),
    ],
    ids=str,
)
def test_selections_give_the_value_and_an_index_of_it(device, operator, args, keepdim):
    x = torch.randint(4, (10, 6)).float()
    if operator != aten.mode.default:
        x[2:5, 1], x[:, 2] = torch.nan, torch.nan
    values, indices = decomposed(device, operator, x, *args, 0, keepdim)
    torch.testing.assert_close(values, operator(x, *args, 0, keepdim)[0], equal_nan=True)
    assert indices.shape == values.shape
    torch.testing.assert_close(x.gather(0, indices.view(1, 6)), values.view(1, 6), equal_nan=True)


@pytest.mark.parametrize("operator", [aten.median.default, aten.nanmedian.default], ids=str)
def test_median_of_all_elements(device, operator):
    for x in (awkward((6, 7)), torch.randn(4, 3).t(), torch.empty(0), torch.tensor(3)):
        check(device, operator, x)


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
@pytest.mark.parametrize("packet", [aten.quantile, aten.nanquantile], ids=str)
def test_quantiles(device, packet, interpolation):
    x, q = torch.randn(7, 4), torch.tensor([0, 0.25, 0.6, 1])
    x[2, 1], x[:, 2] = torch.nan, torch.nan
    check(device, packet.default, x, q, -2, True, interpolation=interpolation)
    check(device, packet.scalar, x, 0.3, None, True, interpolation=interpolation)
    check(device, packet.scalar, x[0, 0], 0.3, 0, True, interpolation=interpolation)


def test_long_sums_and_products(device):
    check(device, aten.cumsum.default, torch.rand(8200, 2), 0, tolerance=1e-5)
    check(device, aten.cumsum.default, awkward((8200,), torch.int64), 0)
    check(device, aten.cumsum.default, awkward((8200,), torch.bool), 0)
    check(device, aten.cumsum.default, torch.rand(8200) * 3, 0, dtype=torch.int8)
    check(device, aten.cumprod.default, 1 + torch.randn(8200).double() / 100, 0)


def test_long_logcumsumexp(device):
    x = torch.randn(8200) * 10
    x[:1500], x[7000:7002], x[8100] = -torch.inf, torch.inf, torch.nan
    check(device, aten.logcumsumexp.default, x, 0)


@pytest.mark.parametrize("operator", [aten.cummax.default, aten.cummin.default], ids=str)
def test_long_running_extremes_take_the_last_tie_and_keep_nan(device, operator):
    x = torch.randn(8200).mul(3).round()
    x[6000], x[7500] = torch.nan, torch.nan
    check(device, operator, x, 0)
