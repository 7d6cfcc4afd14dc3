"""The PTX simulator agrees with what Triton generates, and finds the mistakes that it claims to."""

import pytest
import torch
import torch.nn.functional as F
from simulator import ground_truth, simulate
from support import ROOT

import kernship as ks

E4M3 = torch.float8_e4m3fn


def whole(*shape, dtype=torch.float16):
    """Small enough for every sum to be exact."""
    return torch.randint(-3, 4, shape).to(dtype)


def from_ptx(wrapper, *inputs, uses):
    op = ground_truth.as_ptx(wrapper, *inputs)
    assert all(instruction in op.source("ptx") for instruction in uses)
    return op(*inputs)


@pytest.mark.parametrize(
    ("dtype", "tile", "a_transposed", "b_transposed", "warps"),
    [
        (torch.float16, (64, 64, 16), False, False, 4),
        (torch.float16, (64, 32, 32), False, True, 4),
        (torch.bfloat16, (128, 256, 64), False, False, 8),
        (torch.bfloat16, (64, 128, 64), False, True, 4),
        (torch.float16, (128, 16, 64), True, False, 4),
        (E4M3, (64, 64, 128), False, False, 4),
    ],
)
def test_tritons_product_by_tma(dtype, tile, a_transposed, b_transposed, warps, simulated):
    a, b = whole(136, 208, dtype=dtype), whole(88, 208, dtype=dtype)
    out = from_ptx(
        lambda a, b: ground_truth.tma_product(
            a, b, tile, a_transposed, b_transposed, num_warps=warps
        ),
        a.T.contiguous() if a_transposed else a,
        b.T.contiguous() if b_transposed else b,
        uses=["wgmma.mma_async", "cp.async.bulk.tensor"],
    )
    assert torch.equal(out.float(), a.float() @ b.float().T)


@pytest.mark.parametrize("rows", [16, 64])
@pytest.mark.parametrize("transposed", [False, True])
def test_tritons_product_by_pointers(rows, transposed, simulated):
    a, b = whole(70, 160), whole(32, 160).T if transposed else whole(160, 32)
    uses = ["mma.sync", "ldmatrix"] if rows == 16 else ["wgmma.mma_async", "cp.async.cg"]
    out = from_ptx(lambda a, b: ground_truth.pointer_product(a, b, rows, 64), a, b, uses=uses)
    assert torch.equal(out, a.float() @ b.float())


def test_tritons_transposed_store(simulated):
    a, b = whole(64, 64), whole(32, 64)
    out = from_ptx(ground_truth.turned_product, a, b, uses=["stmatrix.sync.aligned.m8n8.x4.trans"])
    assert torch.equal(out.float(), b.float() @ a.float().T)


@pytest.mark.parametrize("size", [64, 128])
def test_tritons_attention(size, simulated):
    q, k, v = (torch.randn(tokens, size, dtype=torch.float16) for tokens in (70, 150, 150))
    out = from_ptx(ground_truth.attention, q, k, v, uses=["wgmma.mma_async", "ex2.approx"])
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(out.double(), expected, atol=1e-3, rtol=1e-3)


def planted(entry):
    source, helpers = ROOT / "tests/simulator/planted.cu", ROOT / "kernels/_shared"
    return ks.cuda(source, entry, include_dirs=[helpers], archs=["sm_90a"])


def product(mistake, device="cpu"):
    a, b, c = whole(3, 64, 64).to(device)
    maps = [ks.tensor_map(x, (64, 64), swizzle=128) for x in (a, b, c)]
    planted("product")[1, 128](*maps, template=mistake, shared_bytes=3 * 8192 + 8)
    assert torch.equal(c.float(), a.float() @ b.float().T), "a wrong result"


def trade(mistake, device="cpu"):
    x, y = torch.randn(2, 32, device=device), torch.empty(2, 32, device=device)
    planted("trade")[2, 32](x, y, template=mistake, shared_bytes=128, cluster=2)
    assert torch.equal(y, x.flip(0)), "a wrong result"


@pytest.mark.parametrize("kernel", [product, trade])
def test_the_kernels_are_right_without_a_mistake(kernel, hopper):
    for _ in range(10):
        kernel("kNone", hopper)


@pytest.mark.parametrize(
    ("kernel", "mistake", "report"),
    [
        (product, "kNoInit", "mbarrier at .* is not initialized"),
        (product, "kTooManyBytes", r"deadlock:\n.* 0 of 1 arrivals and 16 bytes"),
        (product, "kNoLoadWait", "reads shared address .* may still be writing it"),
        (product, "kNoWgmmaFence", "no wgmma.fence comes before it"),
        (product, "kNoWgmmaWait", "reads an accumulator .* no wait_group has retired"),
        (product, "kNoProxyFence", "no fence.proxy.async since warp"),
        (product, "kNoStoreWait", "block exits while the copy .* may still be reading"),
        (product, "kPastShared", "shared address .* out of bounds"),
        (trade, "kPastGlobal", "offset 256 of the nearest storage, which has 256 bytes"),
        (trade, "kMisaligned", "global address .* is misaligned"),
        (trade, "kUnknownInstruction", r"not modelled\n.*pmevent 1"),
        (trade, "kNoFirstSync", "a wrong result"),
        (trade, "kNoLastSync", r"block \d, which has exited"),
    ],
)
def test_a_mistake_is_found(kernel, mistake, report):
    with simulate(), pytest.raises((ks.Error, AssertionError), match=report):
        for _ in range(10):
            kernel(mistake)
