"""Device time of captured kernels against eager Triton, with every size dynamic."""

from collections.abc import Callable, Iterator, Sequence

import torch
import triton
import triton.language as tl
from replay import SETS, device_times
from report import Row, show

import kernship as ks


@triton.jit
def matmul_kernel(
    a, b, c, m, n, k, a_row, b_row, c_row, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    # Tiles go in groups of eight rows, so that neighbouring programs share their operands in L2.
    per_group = 8 * tl.cdiv(n, BN)
    first = tl.program_id(0) // per_group * 8
    height = min(tl.cdiv(m, BM) - first, 8)
    place = tl.program_id(0) % per_group
    rows = (first + place % height) * BM + tl.arange(0, BM)[:, None]
    columns = place // height * BN + tl.arange(0, BN)[None, :]
    inner = tl.arange(0, BK)
    a += rows % m * a_row + inner[None, :]
    b += inner[:, None] * b_row + columns % n
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, k, BK):
        left = tl.load(a, inner[None, :] < k - start, 0.0)
        total = tl.dot(left, tl.load(b, inner[:, None] < k - start, 0.0), total)
        a += BK
        b += BK * b_row
    tl.store(c + rows * c_row + columns, total, (rows < m) & (columns < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    grid = (triton.cdiv(m, 128) * triton.cdiv(n, 256),)
    strides = (a.stride(0), b.stride(0), c.stride(0))
    matmul_kernel[grid](a, b, c, m, n, k, *strides, BM=128, BN=256, BK=64, num_warps=8)
    return c


@triton.jit
def rmsnorm_kernel(x, weight, y, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    index = tl.program_id(0) * width + column
    values = tl.load(x + index, column < width, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + 1e-6)
    tl.store(y + index, values * scale * tl.load(weight + column, column < width), column < width)


def rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    y, (rows, width) = torch.empty_like(x), x.shape
    rmsnorm_kernel[(rows,)](x, weight, y, width, BLOCK=triton.next_power_of_2(width), num_warps=8)
    return y


def tensors(shapes: Sequence[Sequence[int]]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(*shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)


def compare(
    what: str,
    op: ks.Op,
    eager: Callable[..., torch.Tensor],
    shapes: Sequence[Sequence[int]],
    limit: float,
) -> Row:
    sets = [tensors(shapes) for _ in range(SETS)]
    if not torch.equal(op(*sets[0]), eager(*sets[0])):
        raise AssertionError(f"{what} differs from eager Triton")
    ours, theirs = device_times([op, eager], sets)
    return Row(what, ours, "eager Triton", theirs, "us", limit)


def measure() -> Iterator[Row]:
    m, n, k = (torch.export.Dim(name, min=1, max=32768) for name in "mnk")
    op = ks.capture(matmul, tensors([(256, 128), (128, 512)]), ([m, k], [k, n]))
    for rows, limit in ((4096, 1.02), (4095, 1.05), (1001, 1.05)):
        yield compare(f"matmul {rows}x4096x4096", op, matmul, [(rows, 4096), (4096, 4096)], limit)
    width = torch.export.Dim("width", min=1024, max=8192)
    op = ks.capture(rmsnorm, tensors([(8, 2048), (2048,)]), ([m, width], [width]))
    for rows, limit in ((32768, 1.02), (32767, 1.05), (4001, 1.05)):
        yield compare(f"RMSNorm {rows}x4096", op, rmsnorm, [(rows, 4096), (4096,)], limit)


if __name__ == "__main__":
    show(measure())
