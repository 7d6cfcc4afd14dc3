"""Triton kernels. What Triton makes of them is right on real H100s, so it tests the simulator."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kernship as ks
from kernship import emulation
from kernship.runtime import listings


def as_ptx(wrapper: Callable[..., Any], *inputs: torch.Tensor) -> ks.Op:
    """An op whose Triton kernel runs from its PTX, and not in Triton's interpreter."""
    op = ks.capture(wrapper, inputs, archs=["sm_90"])
    for binary in op._data.binaries:
        kernel = emulation.Opaque(
            binary.entry, binary.cubin, listings.text_of([binary], "ptx", None)
        )
        emulation.register(binary.cubin, kernel)
    return op


@triton.jit
def _tiled_product(a, b, c, depth, TA: tl.constexpr, TB: tl.constexpr, K: tl.constexpr):
    M: tl.constexpr = c.block_shape[0]
    N: tl.constexpr = c.block_shape[1]
    m, n = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros([M, N], tl.float32)
    for k in range(0, depth, K):
        left = a.load([k, m]).T if TA else a.load([m, k])
        right = b.load([k, n]) if TB else b.load([n, k]).T
        total = tl.dot(left, right, total)
    c.store([m, n], total.to(c.dtype))


def tma_product(a, b, tile, a_transposed, b_transposed, **options):
    """`a` is M x K and `b` is N x K, unless transposed."""
    (m, n, k), (rows, depth) = tile, a.shape[:: -1 if a_transposed else 1]
    c = a.new_empty(rows, b.shape[b_transposed], dtype=torch.float16)
    _tiled_product[triton.cdiv(rows, m), triton.cdiv(c.shape[1], n)](
        TensorDescriptor.from_tensor(a, [k, m] if a_transposed else [m, k]),
        TensorDescriptor.from_tensor(b, [k, n] if b_transposed else [n, k]),
        TensorDescriptor.from_tensor(c, [m, n]),
        *(depth, a_transposed, b_transposed, k),
        **options,
    )
    return c


@triton.jit
def _turned_product(a, b, c):
    c.store([0, 0], tl.dot(a.load([0, 0]), b.load([0, 0]).T).to(c.dtype).T)


def turned_product(a, b):
    """`b @ a.T`, transposed on its way out of the accumulators."""
    c = a.new_empty(len(b), len(a))
    _turned_product[(1,)](*(TensorDescriptor.from_tensor(x, [*x.shape]) for x in (a, b, c)))
    return c


@triton.jit
def _attend(q, k, v, out, length, D: tl.constexpr):
    m = tl.program_id(0) * 64
    queries = q.load([m, 0])
    top, weight = tl.full([64], -1e30, tl.float32), tl.zeros([64], tl.float32)
    total = tl.zeros([64, D], tl.float32)
    for n in range(0, length, 64):
        scores = tl.dot(queries, k.load([n, 0]).T) * D**-0.5
        scores = tl.where(n + tl.arange(0, 64)[None, :] < length, scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = tl.dot(p.to(v.dtype), v.load([n, 0]), total * decay[:, None])
        top, weight = higher, weight * decay + tl.sum(p, 1)
    out.store([m, 0], (total / weight[:, None]).to(out.dtype))


def attention(q, k, v):
    out = torch.empty_like(q)
    maps = [TensorDescriptor.from_tensor(x, [64, q.shape[1]]) for x in (q, k, v, out)]
    _attend[(triton.cdiv(len(q), 64),)](*maps, len(k), q.shape[1], num_stages=2)
    return out


@triton.jit
def _product(a, b, c, rows, depth, sk, sn, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j, k = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros([M, N], tl.float32)
    for _ in range(0, depth, K):
        left = tl.load(a + i * depth + k[None, :], (i < rows) & (k[None, :] < depth), 0.0)
        right = tl.load(b + k[:, None] * sk + j[None, :] * sn, k[:, None] < depth, 0.0)
        total = tl.dot(left, right, total)
        k += K
    tl.store(c + i * N + j[None, :], total, i < rows)


def pointer_product(a, b, m, k):
    c = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    _product[(triton.cdiv(len(a), m),)](a, b, c, *a.shape, *b.stride(), m, b.shape[1], k)
    return c
