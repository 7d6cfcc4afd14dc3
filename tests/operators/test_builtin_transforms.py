"""Determinants, the Fourier transform, fake quantisation and statistics."""

import pytest
import torch
from builtin_support import aten, awkward, check, decomposed

import kernship as ks
from kernship.tracing.complex_transforms import transform_to_pairs


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (2, 3, 4, 4), (35, 35)], ids=str)
def test_determinants(device, shape):
    a = torch.randn(shape, dtype=torch.float64).mT
    torch.testing.assert_close(decomposed(device, aten._linalg_det.default, a)[0], a.det())
    actual = decomposed(device, aten._linalg_slogdet.default, a)[:2]
    torch.testing.assert_close(actual, tuple(a.slogdet()))


def test_a_singular_matrix(device):
    sign, log = decomposed(device, aten._linalg_slogdet.default, torch.ones(3, 3))[:2]
    assert (sign.item(), log.item()) == (0, -torch.inf)


@pytest.mark.parametrize(
    ("length", "normalization", "onesided"), [(1, 0, True), (12, 1, True), (7, 2, False)]
)
def test_fourier_transform(device, length, normalization, onesided):
    check(device, transform_to_pairs, torch.randn(2, length, 3), [1], normalization, onesided)


def test_fake_quantisation(device):
    x, scale = awkward((4, 3, 9)).nan_to_num(0, 1e9, -1e9), torch.tensor([0.1, 0.25, 3])
    zero = torch.tensor([0, -3, 5], dtype=torch.int32)
    check(device, aten.fake_quantize_per_tensor_affine_cachemask.default, x, 0.25, 3, -8, 7)
    check(device, aten.fake_quantize_per_channel_affine_cachemask.default, x, scale, zero, 1, -8, 7)
    operator = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default
    check(device, operator, x, scale[1:2], zero[1:2], torch.tensor([1]), -8, 7)


def test_covariance(device):
    x, counts, weights = torch.randn(3, 6), torch.randint(1, 4, (6,)), torch.rand(6)
    check(device, aten.cov.default, x[0])
    check(device, aten.cov.default, x.mul(9).long(), correction=0, fweights=counts)
    check(device, aten.cov.default, x, correction=2, fweights=counts, aweights=weights)


@pytest.mark.parametrize("r", [0, 1, 3, 5])
def test_combinations(device, r):
    for with_replacement in (False, True):
        check(device, aten.combinations.default, torch.randn(4), r, with_replacement)


def test_nonzero_static(device):
    for size in (0, 3, 40):
        check(device, aten.nonzero_static.default, awkward((4, 5)).relu(), size=size, fill_value=-7)


def test_hash_tensor(device):
    op = ks.jit(lambda x: torch.hash_tensor(x, dim=1, keepdim=True).view(torch.int64))
    x = torch.randn(3, 5)
    assert torch.equal(
        op(x.to(device)).cpu(), torch.hash_tensor(x, dim=1, keepdim=True).view(torch.int64)
    )
