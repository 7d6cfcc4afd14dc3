"""Kernels and wrappers that several cases share."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def affine_kernel(x, y, count, scale, shift, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < count) * scale + shift, index < count)


def affine_into(x: Tensor, y: Tensor, scale: float, shift: float, block: int = 256) -> Tensor:
    affine_kernel[(triton.cdiv(x.numel(), block),)](x, y, x.numel(), scale, shift, BLOCK=block)
    return y


def affine(x: Tensor, scale: float, shift: float) -> Tensor:
    return affine_into(x, torch.empty_like(x), scale, shift)


def add_one(x: Tensor) -> Tensor:
    return affine(x, 1, 1)


@triton.jit
def row_sum_kernel(x, y, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        total += tl.load(x + row * row_stride + column * column_stride, column < width, 0.0)
    tl.store(y + row, tl.sum(total))


def row_sum(x: Tensor) -> Tensor:
    y = x.new_empty(len(x))
    row_sum_kernel[(len(x),)](x, y, x.shape[1], x.stride(0), x.stride(1), BLOCK=32)
    return y


@triton.jit
def matmul_kernel(a, b, c, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.arange(0, DEPTH)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, DEPTH):
        across, down = start + inner[None, :], start + inner[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        right = tl.load(b + down * n + columns, (down < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a: Tensor, b: Tensor, stages: int = 3) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    grid = (triton.cdiv(m, 128), triton.cdiv(n, 128))
    matmul_kernel[grid](a, b, c, m, n, k, TILE=128, DEPTH=64, num_warps=8, num_stages=stages)
    return c
