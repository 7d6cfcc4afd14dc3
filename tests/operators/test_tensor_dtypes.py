"""An op takes and returns tensors of every dtype that PyTorch has on CUDA."""

import pytest
import torch

import kernship as ks

DTYPES = [
    *(torch.complex32, torch.complex64, torch.complex128, torch.float4_e2m1fn_x2),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_of_an_element_is_copied(device, dtype):
    raw = torch.randint(256, (6, 4 * dtype.itemsize), dtype=torch.uint8, device=device)
    x = raw.view(dtype)
    op = ks.capture(lambda x: (x.clone(), x[::2].clone()), (x,))
    assert op.summary()["inputs"][0]["dtype"] == str(dtype).removeprefix("torch.")
    whole, rows = op(x)
    assert (whole.dtype, rows.dtype) == (dtype, dtype)
    assert torch.equal(whole.view(torch.uint8), raw)
    assert torch.equal(rows.view(torch.uint8), raw[::2])
    with pytest.raises(ks.Error, match="must have dtype"):
        op(raw[:, :4].contiguous())


def test_a_lazy_conjugate_is_not_taken_for_its_memory(device):
    x = torch.randn(4, dtype=torch.complex64, device=device)
    op = ks.capture(lambda x: x.clone(), (x,))
    assert torch.equal(op(x), x)
    with pytest.raises(ks.Error, match="lazily conjugated"):
        op(x.conj())
