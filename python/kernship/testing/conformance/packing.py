"""Scalars and bytes reach the kernel intact."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _native
from ...runtime.op import Op
from .harness import ConformanceCase, Target, dim, exact, refused
from .kernels import add_one


@triton.jit
def _floats_kernel(y, plain, half: tl.float16, brain: tl.bfloat16, double: tl.float64):
    tl.store(y, plain.to(tl.float64))
    tl.store(y + 1, half.to(tl.float64))
    tl.store(y + 2, brain.to(tl.float32).to(tl.float64))
    tl.store(y + 3, double)


@ConformanceCase
def float_scalars(t: Target) -> None:
    # TensorRT has no float64 tensors, so there the results come out as their bits.
    dtype = torch.int64 if t.backend == "tensorrt" else torch.float64

    def model(like: Tensor, value: float) -> Tensor:
        y = like.new_empty(4, dtype=dtype)
        _floats_kernel[(1,)](y.view(torch.float64), value, value, value, value)
        return y

    like = t.randn(1)
    run = t.export(model, like, 1.5)
    for value in (0.25, -3.5, math.inf, math.nan):
        expected = like.new_full((4,), value, dtype=torch.float64)
        exact(run(like, value).view(torch.float64), expected)
    for value in (0.1, 1 / 3, 1e-7, 65503.0):
        exact(run(like, value), model(like, value))


@triton.jit
def _folded_kernel(unused, y, one, CONSTANT: tl.constexpr, small: tl.int8, flag, size, wide):
    tl.store(y, one)
    tl.store(y + 1, CONSTANT)
    tl.store(y + 2, small)
    tl.store(y + 3, flag)
    tl.store(y + 4, size)
    tl.store(y + 5, wide)


@ConformanceCase
def folded_arguments(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        y, n = x.new_empty(6, dtype=torch.int64), len(x)
        _folded_kernel[(1,)](None, y, 1, 5, -n, n > 8, (n - 10) // 4, n << 33)
        return y

    run = t.export(model, t.randn(20), dynamic_shapes=({0: dim("n", 100)},))
    exact(run(t.randn(7)).cpu(), torch.tensor([1, 5, -7, 0, -1, 7 << 33]))
    exact(run(t.randn(74)).cpu(), torch.tensor([1, 5, -74, 1, 16, 74 << 33]))


@triton.jit
def _reverse_kernel(x, y):
    index = tl.arange(0, 256)
    tl.store(y + 255 - index, tl.load(x + index))


@ConformanceCase
def byte_patterns(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        _reverse_kernel[(1,)](x, y)
        return y

    patterns = torch.arange(256, device=t.device).to(torch.uint8)
    has_e4m3 = t.arch >= 89
    for dtype in (torch.uint8, torch.int8, torch.float8_e5m2, *[torch.float8_e4m3fn] * has_e4m3):
        x = patterns.view(dtype)
        if t.backend == "tensorrt" and dtype == torch.float8_e5m2:
            with refused("float8_e5m2, which TensorRT does not have"):
                t.export(model, x)
            continue
        exact(t.export(model, x)(x).view(torch.uint8), patterns.flip(0))


@ConformanceCase
def parameter_mismatch(t: Target) -> None:
    t.need_op()
    op = t.export(add_one, t.randn(7))
    assert isinstance(op, Op)
    for keep, width, cause in ((-1, 8, "passes 4 parameters"), (None, 4, "passes 4 bytes")):
        data = _native.Op.parse(bytes(op)).data()
        launch = data.variants[0].steps[0].alternatives[0]
        launch.params[0].bytes = width
        launch.params = launch.params[:keep]
        with refused(f"{cause} .* whose cubin takes"):
            _native.Op.build(data)
