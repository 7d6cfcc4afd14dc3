"""Products on the real cuBLASLt, over dtypes, layouts, odd sizes and misaligned addresses."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import dim

import kernship as ks

pytestmark = pytest.mark.gpu

SIZES = [
    *itertools.product((1, 7, 64), repeat=3),
    *((2, 4100, 24), (16, 8192, 256), (128, 768, 3072), (1000, 72, 1001), (513, 1024, 1024)),
]


def signs(shape, dtype, skipped=0):
    """Of -1, 0 and 1, whose sums are small enough to be exact. It starts `skipped` elements in."""
    memory = torch.empty(skipped + math.prod(shape), dtype=dtype, device="cuda")
    return memory[skipped:].view(shape).copy_(torch.randint(-1, 2, shape, device="cuda"))


def products(a, a_t, b, b_t, bias, addend):
    results = []
    for left, right in itertools.product((a, a_t.T), (b, b_t.T)):
        batches = left.expand(3, -1, -1), right.expand(3, -1, -1)
        results += [left @ right, torch.addmm(bias, left, right), torch.bmm(*batches)]
        results += [torch.baddbmm(addend, *batches, alpha=-1, beta=2)]
    return results


def shapes(m, k, n):
    return (m, k), (k, m), (k, n), (n, k), (n,), (m, n)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats(dtype):
    dtype = getattr(torch, dtype)
    dynamic = [dict(enumerate(shape)) for shape in shapes(*(dim(name, 8192) for name in "mkn"))]
    op = ks.capture(products, tuple(signs(shape, dtype) for shape in shapes(5, 6, 7)), (*dynamic,))
    offsets = [(0,) * 6, (1,) * 6, (8,) * 6, (2, 2, 0, 0, 0, 0), (0, 0, 0, 0, 1, 1)]
    for sizes, skipped in itertools.product(SIZES, offsets):
        inputs = [*map(signs, shapes(*sizes), itertools.repeat(dtype), skipped)]
        expected = products(*(x.double() for x in inputs))
        for index, (got, right) in enumerate(zip(op(*inputs), expected, strict=True)):
            assert torch.equal(got, right.to(dtype)), (sizes, skipped, index)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_8_bit_numbers(dtype):
    def product(a, b, scale):
        if a.dtype == torch.int8:
            return torch._int_mm(a, b.T)
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float32, use_fast_accum=True)

    dtype, scale = getattr(torch, dtype), torch.ones((), device="cuda")
    for depth, columns in ((16, 16), (4096, 1040)):
        b, rows = signs((columns, depth), dtype), {0: dim("rows", 4096)}
        op = ks.capture(product, (signs((32, depth), dtype), b, scale), (rows, None, None))
        for count, skipped in itertools.product((1, 17, 64, 1001), (0, 16)):
            a = signs((count, depth), dtype, skipped)
            assert torch.equal(op(a, b, scale).double(), a.double() @ b.double().T)


@pytest.mark.parametrize("depth", [576, 1001, 14336])
def test_one_row_after_its_weights_were_written(depth):
    def projections(x, first, second, bias):
        first.neg_()
        return F.linear(x, first, bias), F.linear(x, second)

    sizes = (1, depth), (1003, depth), (256, depth), (1003,)
    op = ks.capture(projections, tuple(signs(shape, torch.bfloat16) for shape in sizes))
    for skipped in (0, 0, 0, 1):
        inputs = [signs(shape, torch.bfloat16, skipped) for shape in sizes]
        expected = projections(*(x.double() for x in inputs))
        for got, right in zip(op(*inputs), expected, strict=True):
            assert torch.equal(got, right.bfloat16())
