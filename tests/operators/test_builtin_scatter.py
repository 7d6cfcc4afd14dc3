"""Scatters that reduce, searches, histograms and segments."""

import pytest
import torch
from builtin_support import aten, awkward, check, decomposed

import kernship as ks


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.int64], ids=str)
def test_scatter_reduce(device, dtype, reduce, include_self):
    x, source = awkward((5, 6), dtype), awkward((7, 5), dtype).t()
    index = torch.randint(6, (4, 7))
    options = {"include_self": include_self}
    check(device, aten.scatter_reduce.two, x, 1, index, source, reduce, **options)
    check(device, aten.index_reduce.default, x, -1, index[0], source, reduce, **options)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_sums_in_dtypes_without_an_atomic_add(device, dtype):
    x, source = (torch.randint(3, shape).to(dtype) for shape in ((4, 3), (9, 3)))
    index = torch.randint(4, (9, 3))
    check(device, aten.scatter_add.default, x, 0, index, source)
    check(device, aten.index_put.default, x, [index[:, 0] - 2], source, True)
    check(device, aten.scatter_add.default, x[0, 0], 0, torch.tensor(0), source[0, 0])


@pytest.mark.parametrize("bad", [-1, 3, 2**62])
def test_a_bad_index_is_an_error(emulated, bad):
    x, index = torch.ones(2, 3), torch.tensor([[bad]])
    with pytest.raises(ks.Error, match="out of range"):
        decomposed("cpu", aten.scatter_reduce.two, x, 1, index, x, "prod")
    with pytest.raises(ks.Error, match="out of range"):
        decomposed("cpu", aten._embedding_bag.default, x.t(), index[0], torch.tensor([0]))


@pytest.mark.parametrize("accumulate", [False, True])
def test_assignment_under_a_mask(device, accumulate):
    x, mask = torch.randn(2, 3, 4, 5), torch.rand(3, 4) < 0.5
    for shape in [(), (5,), (2, 1, 1), (int(mask.sum()), 5), (2, int(mask.sum()), 1)]:
        check(device, aten.index_put.default, x, [None, mask], torch.randn(shape), accumulate)
    check(device, aten.masked_scatter.default, x, mask[..., None], torch.randn(20, 7).t())


def test_too_few_values_for_a_mask_are_an_error(emulated):
    x, mask = torch.zeros(4), torch.ones(4, dtype=torch.bool)
    with pytest.raises(RuntimeError, match="mask selects"):
        decomposed("cpu", aten.masked_scatter.default, x, mask, x[:3])
    with pytest.raises(RuntimeError, match="mask selects"):
        decomposed("cpu", aten.index_put.default, x, [mask], x[:3])


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_searches(device, dtype, right):
    unsorted, values = awkward((3, 20), dtype), awkward((3, 30), dtype)
    ordered, sorter = unsorted.sort()
    check(device, aten.searchsorted.Tensor, ordered, values, right=right)
    check(device, aten.searchsorted.Tensor, unsorted, values, right=right, sorter=sorter)
    check(device, aten.searchsorted.Scalar, ordered[0], 1.5, right=right, out_int32=True)
    check(device, aten.bucketize.Tensor, values, ordered[0, :0], right=right)


@pytest.mark.parametrize("count", [0, 5, 300])
def test_isin(device, count):
    elements, tests = awkward((4, 50)), awkward((count,))
    found = decomposed(device, aten.isin.Tensor_Tensor, elements, tests)
    assert found.flatten().tolist() == [x in tests.tolist() for x in elements.flatten().tolist()]


def test_repeat_interleave(device):
    check(device, aten.repeat_interleave.Tensor, torch.tensor([0, 3, 0, 1, 2, 0]), output_size=6)


def test_histc(device):
    check(device, aten.histc.default, awkward((300,)), 7, -4, 10)
    check(device, aten.histc.default, torch.randn(5, 60).double(), 9)
    check(device, aten.histc.default, torch.ones(3), 4)
    experts = torch.randint(8, (100,), dtype=torch.int32)
    counts = decomposed(device, aten.histc.default, experts, 8, 0, 7)
    assert torch.equal(counts, experts.bincount(minlength=8).int())


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_embedding_bag(device, mode):
    table, indices = torch.randn(40, 6).t(), torch.randint(6, (12,))
    weights = torch.rand(12) if mode == 0 else None
    for offsets, last in (([0, 3, 3, 11], False), ([0, 5, 12], True)):
        args = (table, indices, torch.tensor(offsets), False, mode, False, weights, last, 2)
        actual = decomposed(device, aten._embedding_bag.default, *args)
        torch.testing.assert_close(actual[0], aten._embedding_bag(*args)[0])


@pytest.mark.parametrize("initial", [None, 2])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "prod"])
def test_segment_reduce(device, reduce, initial):
    data, operator = awkward((2, 6, 3)), aten.segment_reduce.default
    lengths, offsets = torch.tensor([[2, 0, 4], [1, 4, 1]]), torch.tensor([[1, 1, 4], [0, 2, 6]])
    check(device, operator, data, reduce, lengths=lengths, axis=1, initial=initial)
    check(device, operator, data, reduce, offsets=offsets, axis=1, initial=initial)


def test_embedding_renorm(device):
    check(
        device, aten.embedding_renorm.default, torch.randn(6, 4), torch.tensor([[1, 4, 1]]), 1.5, 3
    )


@pytest.mark.parametrize("reduction", [0, 1, 2])
def test_margin_losses_pass_over_nan(device, reduction):
    x, labels = torch.randn(3, 4), torch.tensor([[2, 0, -1, 1], [-1, 0, 0, 0], [3, 1, 1, -1]])
    x[0, 3] = torch.nan
    for row in (slice(None), 0):
        check(device, aten.multilabel_margin_loss_forward.default, x[row], labels[row], reduction)
        options = (2, 0.5, torch.rand(4), reduction)
        check(device, aten.multi_margin_loss.default, x[row], labels[row, 1], *options)
