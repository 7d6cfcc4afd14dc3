"""A transformer block with Triton RMSNorm, RoPE and SwiGLU among ordinary layers.

Nothing here knows about kernship. `build` is what `kernship export` takes.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

MAX_BATCH, MAX_LENGTH = 16, 512


@triton.jit
def rmsnorm_kernel(x, weight, y, rows, width, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * width + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / width + eps)
    gain = tl.load(weight + column, column < width, 0.0).to(tl.float32)
    tl.store(y + row * width + column, values * scale * gain, inside)


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    width = x.shape[-1]
    rows = x.numel() // width
    per_program = 4 if rows >= 64 else 1
    rmsnorm_kernel[(triton.cdiv(rows, per_program),)](
        x, weight, y, rows, width, eps, ROWS=per_program, BLOCK=triton.next_power_of_2(width)
    )
    return y


@triton.jit
def rope_kernel(x, cos, sin, length, HEADS: tl.constexpr, HALF: tl.constexpr):
    token = tl.program_id(0)
    pair = tl.arange(0, HALF)[None, :]
    first = x + (token * HEADS + tl.arange(0, HEADS)[:, None]) * 2 * HALF + pair
    c = tl.load(cos + token % length * HALF + pair).to(tl.float32)
    s = tl.load(sin + token % length * HALF + pair).to(tl.float32)
    a, b = tl.load(first).to(tl.float32), tl.load(first + HALF).to(tl.float32)
    tl.store(first, a * c - b * s)
    tl.store(first + HALF, b * c + a * s)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates [batch, heads, length, size], in place if its memory is already token by token."""
    batch, heads, length, size = x.shape
    tokens = x.transpose(1, 2).contiguous()
    rope_kernel[(batch * length,)](tokens, cos, sin, length, HEADS=heads, HALF=size // 2)
    return tokens.transpose(1, 2)


@triton.jit
def swiglu_kernel(gate, up, y, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + index, index < count).to(tl.float32)
    u = tl.load(up + index, index < count).to(tl.float32)
    tl.store(y + index, g * tl.sigmoid(g) * u, index < count)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y = torch.empty_like(gate)
    swiglu_kernel[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](
        gate, up, y, y.numel(), BLOCK=2048
    )
    return y


class Block(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, width: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = (nn.Parameter(torch.rand(width) + 0.5) for _ in range(2))
        self.q, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.gate, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.down = nn.Linear(3 * width, width)
        half = width // heads // 2
        angles = torch.outer(torch.arange(MAX_LENGTH), 10000 ** -(torch.arange(half) / half))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        h = rmsnorm(x, self.norm1)
        projected = (self.q(h), *self.kv(h).chunk(2, dim=-1))
        q, k, v = (t.view(batch, length, self.heads, -1).transpose(1, 2) for t in projected)
        q, k = (rope(t, self.cos[:length], self.sin[:length]) for t in (q, k))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, width))
        h = rmsnorm(x, self.norm2)
        return x + self.down(swiglu(self.gate(h), self.up(h)))


def build() -> tuple[nn.Module, tuple[Tensor], Any]:
    """The model, example inputs, and their dynamic shapes."""
    torch.manual_seed(0)
    batch = torch.export.Dim("batch", min=1, max=MAX_BATCH)
    length = torch.export.Dim("length", min=1, max=MAX_LENGTH)
    return Block().eval(), (torch.randn(2, 8, 128),), ({0: batch, 1: length},)
