"""Kernels that reach memory in ways which their parameters do not show."""

import torch
import triton
import triton.language as tl
from support import compile_onnx, export, refused_at

import kernship as ks
from kernship.testing.conformance.kernels import affine


@triton.jit
def save_addresses(table, source, target):
    tl.store(table, source.to(tl.int64))
    tl.store(table + 1, target.to(tl.int64))


@triton.jit
def add_through_table(table, other, N: tl.constexpr):
    source = tl.load(table).to(tl.pointer_type(tl.float32))
    target = tl.load(table + 1).to(tl.pointer_type(tl.float32))
    i = tl.arange(0, N)
    tl.store(target + i, tl.load(source + i) + tl.load(other + i))


def test_a_tensor_lives_as_long_as_its_saved_address_is_used(device, kind):
    def wrapper(x):
        table, out = x.new_empty(2, dtype=torch.int64), torch.empty_like(x)
        doubled = affine(x, 2, 0)
        save_addresses[(1,)](table, doubled, out)
        doubled += 1
        add_through_table[(1,)](table.clone(), affine(x, 100, 0), len(x))
        return out * 2

    x = torch.randn(8, device=device)
    torch.testing.assert_close(export(kind, wrapper, x)(x), 204 * x + 2)


def test_an_address_cannot_be_saved_across_a_product(emulated):
    def model(x):
        table, out = x.new_empty(2, dtype=torch.int64), torch.empty_like(x)
        save_addresses[(1,)](table, affine(x, 2, 0), out)
        add_through_table[(1,)](table, out @ x, x.numel())  # refused
        return out

    with refused_at(model, "tensors may move"):
        compile_onnx(model, (torch.randn(4, 4),))


def test_a_write_through_a_const_pointer_is_kept(hopper, kind):
    bump = ks.cuda(
        """__global__ void bump(const float* count, const float* x, float* y) {
          y[threadIdx.x] = x[threadIdx.x] + count[threadIdx.x];
          const_cast<float*>(count)[threadIdx.x] += 1;
        }""",
        "bump",
    )

    def wrapper(count, x):
        copy, y = count.clone(), torch.empty_like(x)
        bump[1, 4](copy, x, y)
        bump[1, 4](count, x, y)
        return y, copy

    count, x = torch.zeros(4, device=hopper), torch.randn(4, device=hopper)
    run = export(kind, wrapper, count, x)
    torch.testing.assert_close((*run(count, x), count), (x, *torch.ones(2, 4, device=hopper)))
    if kind == "op":
        assert [given["written"] for given in run.summary()["inputs"]] == [True, False]
