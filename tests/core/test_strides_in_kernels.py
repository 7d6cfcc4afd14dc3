"""A kernel that computes with a stride gets eager's stride, or the call is refused."""

import pytest
import torch
import triton
import triton.language as tl
from cuda_support import driver  # noqa: F401
from support import ROWS, export

import kernship as ks
from kernship.errors import GuardError
from kernship.frontends.triton.call import Constexpr
from kernship.frontends.triton.integer_uses import computed_with

pytestmark = pytest.mark.usefixtures("emulated")

PADDED = torch.arange(32.0).view(2, 16)


@triton.jit
def halves(x, out, stride):
    half = tl.program_id(0)
    tl.store(out + half, tl.load(x + half * (stride // 2)))


@triton.jit
def firsts(x, out, stride):
    row = tl.program_id(0)
    tl.store(out + row, tl.load(x + row * stride))


def by_halves(x):
    out = x.new_empty(2)
    halves[(2,)](x, out, x.stride(0))
    return out


def by_rows(x):
    out = x.new_empty(len(x))
    firsts[(len(x),)](x, out, x.stride(0))
    return out


@triton.jit
def advanced(pointer, step, divisor):
    return pointer + step + 8 // divisor


@triton.jit
def uses(x, step, hinted, tested, passed, divisor, bound, turns, stored, rounded, carried):
    tl.assume(hinted > 0)
    columns, late = tl.arange(0, 8), 0
    x = advanced(x + columns * step.to(tl.int64) * hinted, passed, divisor=divisor)
    if tested == 1 and hinted is not None:
        x += tested
    for _ in range(turns):
        columns += late >> 1
        late = carried
    values = x + tl.cdiv(rounded, 2)
    values = tl.load(values, mask=columns < bound)
    tl.store(x, (values / 2).to(x.dtype.element_ty) + stored)


def test_the_parameters_that_a_kernel_computes_with():
    assert computed_with(Constexpr(uses)) == {
        *("tested", "divisor", "bound", "turns", "stored", "rounded", "carried")
    }


@pytest.mark.parametrize("first", [1, 2])
def test_jit_gives_the_kernel_the_true_stride(first):
    fast = ks.jit(by_halves, strict=True)
    rows = [PADDED.view(-1, width)[:1, :6] for width in (8, 16, 32)]
    for x in (PADDED[:first, :6].clone(memory_format=torch.contiguous_format), *rows):
        assert torch.equal(fast(x), by_halves(x))
    assert len(fast.ops) == first


def test_jit_gives_a_cuda_kernel_the_true_stride(driver):  # noqa: F811
    kernel = ks.cuda("__global__ void k(float* x, int stride) {}", "k")
    fast = ks.jit(lambda x: kernel[1, 1](x, x.stride(0)), strict=True)
    driver.expect("Q i")
    for width in (8, 16):
        fast(PADDED.view(-1, width)[:1, :6])
        assert driver.values[1] == width
    assert len(fast.ops) == 1


def test_a_kernel_that_only_steps_keeps_one_variant():
    fast = ks.jit(by_rows, strict=True)
    for x in (PADDED[:, :6].clone(), PADDED[:1, :6]):
        assert torch.equal(fast(x), by_rows(x))
    assert len(fast.ops) == 1


@pytest.mark.parametrize("kind", ["op", "model"])
def test_an_export_refuses_another_stride(kind):
    dense = PADDED[:, :6].clone()
    run, steps = (export(kind, f, dense, dynamic_shapes=ROWS) for f in (by_halves, by_rows))
    assert run(dense[:1]).tolist() == [0, 3]
    assert steps(PADDED[:1, :6]).tolist() == [0]
    for x in (PADDED[:1, :6], PADDED[:, :6]):
        with pytest.raises(GuardError, match=r"strides|laid out"):
            run(x)
