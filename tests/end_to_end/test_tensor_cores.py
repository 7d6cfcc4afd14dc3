"""A persistent matmul over TMA descriptors, and flash attention."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import agree, dim, export
from triton.tools.tensor_descriptor import TensorDescriptor

import kernship as ks

TILE = tl.constexpr(128)
DEPTH = tl.constexpr(64)


@triton.jit
def host_descriptor_kernel(a, b, c, m, n, k):
    across = tl.cdiv(n, TILE)
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, TILE) * across, tl.num_programs(0)):
        row, column = tile // across * TILE, tile % across * TILE
        total = tl.zeros([TILE, TILE], tl.float32)
        for start in range(0, k, DEPTH):
            total = tl.dot(a.load([row, start]), b.load([column, start]).T, total)
        c.store([row, column], total.to(tl.float16))


@triton.jit
def device_descriptor_kernel(a, b, c, m, n, k):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE, DEPTH])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [TILE, DEPTH])
    host_descriptor_kernel(
        left, right, tl.make_tensor_descriptor(c, [m, n], [n, 1], [TILE, TILE]), m, n, k
    )


def matmul(a, b, on_host):
    (m, k), n = a.shape, len(b)
    c = a.new_empty(m, n)
    programs = torch.cuda.get_device_properties(a.device).multi_processor_count
    grid = (min(programs, triton.cdiv(m, 128) * triton.cdiv(n, 128)),)
    if on_host:
        blocks = ((a, [128, 64]), (b, [128, 64]), (c, [128, 128]))
        host_descriptor_kernel[grid](
            *(TensorDescriptor.from_tensor(*pair) for pair in blocks), m, n, k
        )
    else:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=a.device))
        device_descriptor_kernel[grid](a, b, c, m, n, k)
    return c


def halves(*sizes):
    return torch.randn(sizes).half() / 4


@pytest.mark.parametrize("on_host", [True, False])
def test_persistent_matmul(device, kind, on_host):
    shapes = ({0: dim("m", 8192)}, {0: 8 * dim("n", 1024)}, None)
    run = export(kind, matmul, halves(256, 192), halves(128, 192), on_host, dynamic_shapes=shapes)
    if kind == "op":
        assert ("tma(a" if on_host else "scratch=tmp0") in run.describe()
    for m, n in ((1, 8), (131, 264), *[(3001, 2048)] * (device == "cuda")):
        inputs = (halves(m, 192), halves(n, 192), on_host)
        agree(run, matmul, *inputs, device=device, tolerance=0)
        agree(
            run,
            lambda a, b, _: (a.float() @ b.float().T).half(),
            *inputs,
            device=device,
            tolerance=2e-3,
        )


def test_descriptors_without_the_hardware_unit(device):
    inputs = (halves(131, 192), halves(136, 192), True)
    op = ks.capture(matmul, inputs, archs=["sm_80"])
    assert "tma(" not in op.describe()
    agree(op, matmul, *inputs, device=device, tolerance=2e-3)


def test_a_misaligned_descriptor_is_refused(device):
    op = ks.capture(matmul, (halves(128, 64), halves(128, 64), True))
    a = halves(128 * 64 + 1).to(device)[1:].view(128, 64)
    with pytest.raises(ks.Error, match=r"address\(a\) % 16 == 0"):
        op(a, halves(128, 64).to(device), True)


@triton.jit
def attention_kernel(q, k, v, out, length, scale, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    head = tl.program_id(1).to(tl.int64) * length * SIZE + tl.arange(0, SIZE)[None, :]
    query = tl.load(q + head + rows * SIZE, rows < length, 0.0)
    peak = tl.full([BLOCK, 1], -float("inf"), tl.float32)
    weight, total = tl.zeros([BLOCK, 1], tl.float32), tl.zeros([BLOCK, SIZE], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        seen = start + tl.arange(0, BLOCK)
        where, inside = head + seen[:, None] * SIZE, seen[:, None] < length
        scores = tl.dot(query, tl.load(k + where, inside, 0.0).T) * scale
        scores = tl.where(seen[None, :] <= rows, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shares, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        weight = weight * fade + tl.sum(shares, 1, keep_dims=True)
        total = tl.dot(shares.to(tl.float16), tl.load(v + where, inside, 0.0), total * fade)
        peak = higher
    tl.store(out + head + rows * SIZE, total / weight, rows < length)


def attention(q, k, v):
    (batch, heads, length, size), out = q.shape, torch.empty_like(q)
    grid = (triton.cdiv(length, 64), batch * heads)
    attention_kernel[grid](q, k, v, out, length, size**-0.5, SIZE=size, BLOCK=64)
    return out


def test_flash_attention(device, kind):
    def plain(*tensors):
        return F.scaled_dot_product_attention(*(t.float() for t in tensors), is_causal=True).half()

    shapes = ({0: dim("batch"), 2: dim("length", 16384)},) * 3
    run = export(kind, attention, *halves(3, 2, 2, 128, 64).clone().unbind(), dynamic_shapes=shapes)
    for batch, length in ((1, 1), (2, 65), *[(3, 2001)] * (device == "cuda")):
        inputs = [halves(batch, 2, length, 64) * 4 for _ in range(3)]
        agree(run, attention, *inputs, device=device, tolerance=2e-3)
        agree(run, plain, *inputs, device=device, tolerance=4e-3)
