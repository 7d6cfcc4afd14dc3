"""Empty tensors, and sizes at the limits of integers, grids and shared memory."""

import re

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _native
from ...runtime.op import Op
from .harness import ConformanceCase, Target, dim, exact, expect, refused
from .kernels import add_one, matmul, row_sum


@ConformanceCase
def empty_tensors(t: Target) -> None:
    shapes = ({0: dim("rows", 64, low=0), 1: dim("width", 64, low=0)},)
    run = t.export(add_one, t.randn(8, 64), dynamic_shapes=shapes)
    exact(run(t.randn(0, 64)), t.randn(0, 64))
    run = t.export(row_sum, t.randn(8, 64), dynamic_shapes=shapes)
    exact(run(t.randn(8, 0)), torch.zeros(8, device=t.device))


@triton.jit
def _increment_kernel(x, count, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, index < count) + 1, index < count)


@ConformanceCase
def beyond_32_bits(t: Target) -> None:
    t.need_gpu()

    def model(x: Tensor) -> Tensor:
        _increment_kernel[(triton.cdiv(len(x), 4096),)](x, len(x), BLOCK=4096)
        return x

    x = torch.zeros(2**31 + 257, dtype=torch.int8, device=t.device)
    t.export(model, x[:100].clone(), dynamic_shapes=({0: dim("count", 2**32)},))(x)
    exact(torch.stack(x.aminmax()), x.new_ones(2))


@triton.jit
def _narrow_kernel(y, value: tl.int32):
    tl.store(y, value)


@ConformanceCase
def too_wide_for_parameter(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        y = x.new_empty(1, dtype=torch.int32)
        _narrow_kernel[(1,)](y, (len(x) << 28) - 1)
        return y

    run = t.export(model, t.randn(2), dynamic_shapes=({0: dim("n", 16)},))
    with refused("does not fit its 32-bit parameter"):
        run(t.randn(9))
    exact(run(t.randn(8)).cpu(), torch.tensor([2**31 - 1], dtype=torch.int32))


@triton.jit
def _last_program_kernel(y):
    x_is_last = tl.program_id(0) == tl.num_programs(0) - 1
    y_is_last = tl.program_id(1) == tl.num_programs(1) - 1
    if x_is_last & y_is_last & (tl.program_id(2) == tl.num_programs(2) - 1):
        tl.store(y, tl.program_id(0) + tl.program_id(1) + tl.program_id(2))


def _last_program(like: Tensor, grid: tuple[int, ...]) -> Tensor:
    y = like.new_zeros(1, dtype=torch.int32)
    _last_program_kernel[grid](y, num_warps=1)
    return y


@ConformanceCase
def grid_too_tall(t: Target) -> None:
    shapes = ({0: dim("rows", 70000)},)
    run = t.export(lambda x: _last_program(x, (1, len(x))), t.randn(4), dynamic_shapes=shapes)
    expect(re.search("grid y is over CUDA's limit", t.listing), "the export reports the limit")
    with refused("grid y is over CUDA's limit of 65535.*rows = 65536"):
        run(t.randn(65536))
    rows = 9 if t.emulated else 65535
    exact(run(t.randn(rows)).cpu(), torch.tensor([rows - 1], dtype=torch.int32))


@ConformanceCase
def grid_beyond_32_bits(t: Target) -> None:
    t.need_gpu()
    # The example is small because Triton's own launcher skips a grid of 2**32 programs.
    shapes = ({0: dim("n", 65536)},)
    run = t.export(
        lambda x: _last_program(x, (len(x), 256, 256)), t.randn(2), dynamic_shapes=shapes
    )
    exact(run(t.randn(65536)).cpu(), torch.tensor([65535 + 255 + 255], dtype=torch.int32))


@ConformanceCase
def large_shared_memory(t: Target) -> None:
    def model(a: Tensor, b: Tensor) -> Tensor:
        return matmul(a, b, stages=3 if t.arch in (90, 100, 103) else 4)

    a, b = (t.randn(256, 256, dtype=torch.float16) / 4 for _ in range(2))
    run = t.export(model, a, b)
    if isinstance(run, Op):
        shared = max(map(int, re.findall(r"shared (\d+)", t.listing)))
        expect(shared >= 96 * 1024, f"the kernel uses 96 KB, not {shared} bytes")
    t.agrees(run, model, lambda a, b: (a.float() @ b.float()).half(), a, b, tolerance=4e-3)
    with refused(r"needs \d+ bytes of shared memory, and sm_\d+ has \d+"):
        t.export(lambda a, b: matmul(a, b, stages=12), a, b)


@ConformanceCase
def shared_memory_beyond_device(t: Target) -> None:
    t.need_op()
    op = t.export(add_one, t.randn(7))
    assert isinstance(op, Op)
    data = _native.Op.parse(bytes(op)).data()
    data.exprs = [*data.exprs, _native.Expr(_native.ExprKind.Int, value=400_000)]
    for launch in data.variants[0].steps[0].alternatives:
        launch.shared_bytes = len(data.exprs) - 1
    with refused(r"needs 400000 bytes of shared memory, and .* has \d+"):
        Op(_native.Op.build(data).serialize())(t.randn(7))
