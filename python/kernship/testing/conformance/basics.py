"""The patterns that ordinary models use."""

import itertools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .harness import ConformanceCase, Target, dim, exact
from .kernels import add_one, affine, affine_into, row_sum

_ROWS = ({0: dim("rows", 4096)},)
_ROWS_AND_WIDTH = ({0: dim("rows", 64), 1: dim("width", 512)},)


@ConformanceCase
def two_kernels(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        return row_sum(affine(x, 2.0, 1.0))

    run = t.export(model, t.randn(8, 48), dynamic_shapes=_ROWS)
    for rows in (8, 3):
        t.agrees(run, model, lambda x: (2 * x + 1).sum(1), t.randn(rows, 48), tolerance=1e-4)


@ConformanceCase
def one_kernel_twice(t: Target) -> None:
    def model(long: Tensor, short: Tensor) -> tuple[Tensor, Tensor]:
        return add_one(long), add_one(short)

    inputs = (t.randn(5000), t.randn(70))
    t.agrees(t.export(model, *inputs), model, lambda a, b: (a + 1, b + 1), *inputs)


@triton.jit
def _sign_and_size_kernel(x, positive, size, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < count)
    tl.store(positive + index, value > 0, index < count)
    tl.store(size + index, tl.abs(value * 100).to(tl.int64), index < count)


@ConformanceCase
def two_outputs(t: Target) -> None:
    def model(x: Tensor) -> tuple[Tensor, Tensor]:
        positive, size = (torch.empty_like(x, dtype=d) for d in (torch.bool, torch.int64))
        _sign_and_size_kernel[(triton.cdiv(len(x), 64),)](x, positive, size, len(x), BLOCK=64)
        return positive, size

    run = t.export(model, t.randn(100), dynamic_shapes=_ROWS)
    t.agrees(run, model, lambda x: (x > 0, (x * 100).abs().long()), t.randn(131))


@ConformanceCase
def dynamic_scalar(t: Target) -> None:
    def model(x: Tensor, shift: float, count: int) -> Tensor:
        return affine(x, x.shape[1] ** -0.5 * count, shift)

    def plain(x: Tensor, shift: float, count: int) -> Tensor:
        return x * float(x.shape[1] ** -0.5 * count) + shift

    shapes = (*_ROWS_AND_WIDTH, None, dim("count", 100))
    run = t.export(model, t.randn(4, 16), 0.5, 3, dynamic_shapes=shapes)
    for width, shift, count in ((16, 0.5, 3), (37, -2.25, 1), (37, 7.0, 64)):
        t.agrees(run, model, plain, t.randn(3, width), shift, count)


@ConformanceCase
def strided_input(t: Target) -> None:
    def every_other(rows: int) -> Tensor:
        return t.randn(rows, 96)[:, ::2]

    def transposed(rows: int) -> Tensor:
        return t.randn(48, rows).t()

    for make in (every_other, transposed):
        run = t.export(row_sum, make(8), dynamic_shapes=_ROWS)
        for rows in (8, 5, 1):
            # Strides choose the order of the sum, and a model's inputs arrive contiguous.
            t.agrees(run, row_sum, lambda x: x.sum(1), make(rows), tolerance=1e-4, same_bits=False)


@ConformanceCase
def loops(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        for _ in range(3):
            x = affine(x, 0.5, 1.0)
        return row_sum(x)

    run = t.export(model, t.randn(2, 64), dynamic_shapes=_ROWS_AND_WIDTH)
    for width in (1, 31, 32, 33, 200):
        t.agrees(
            run,
            model,
            lambda x: (x / 8 + 1.75).sum(1),
            t.randn(3, width),
            tolerance=1e-4,
            same_bits=False,
        )


@triton.jit
def _branching_kernel(x, y, rows, WIDTH: tl.constexpr):
    index = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    if rows % 2 == 0:
        tl.store(y + index, -tl.load(x + index))
    else:
        tl.store(y + index, tl.load(x + index) * 3)


@ConformanceCase
def conditional(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        if len(x) > 4:
            return add_one(x)
        y = torch.empty_like(x)
        _branching_kernel[(len(x),)](x, y, len(x), WIDTH=16)
        return y

    def plain(x: Tensor) -> Tensor:
        return x + 1 if len(x) > 4 else -x if len(x) % 2 == 0 else 3 * x

    run = t.export(model, t.randn(8, 16), dynamic_shapes=_ROWS)
    for rows in (1, 2, 3, 4, 5, 8):
        t.agrees(run, model, plain, t.randn(rows, 16))


@triton.jit
def _square(value):
    return value * value


@triton.jit
def _store_fourth_power(y, value, inside):
    tl.store(y, _square(_square(value)), inside)


@triton.jit
def _fourth_power_kernel(x, y, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _store_fourth_power(y + index, tl.load(x + index, index < count), index < count)


@ConformanceCase
def nested_helper(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        _fourth_power_kernel[(triton.cdiv(len(x), 64),)](x, y, len(x), BLOCK=64)
        return y

    run = t.export(model, t.randn(100), dynamic_shapes=_ROWS)
    t.agrees(run, model, lambda x: x**4, t.randn(77))


@ConformanceCase
def in_place(t: Target) -> None:
    def model(state: Tensor) -> Tensor:
        return affine_into(state, state, 1, 1)

    run = t.export(model, t.randn(40), dynamic_shapes=_ROWS)
    t.agrees(run, model, lambda state: state.add_(1), t.randn(300))
    state = torch.zeros(33, device=t.device)
    for _ in range(3):
        run(state)
    exact(state, torch.full_like(state, 3))


@triton.jit
def _histogram_kernel(x, counts, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(x + index, index < count, 0), 1, index < count)


@ConformanceCase
def zero_fill(t: Target) -> None:
    def model(x: Tensor) -> Tensor:
        counts = torch.zeros(8, dtype=torch.int32, device=x.device)
        _histogram_kernel[(triton.cdiv(len(x), 64),)](x, counts, len(x), BLOCK=64)
        return counts

    def digits(count: int) -> Tensor:
        return (t.randn(count).abs() * 100).int() % 8

    run = t.export(model, digits(100), dynamic_shapes=_ROWS)
    for count in (100, 1000, 100):
        t.agrees(run, model, lambda x: x.bincount(minlength=8).int(), digits(count))


@triton.jit
def _position_kernel(x, y):
    i, j, k = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    index = (i * tl.num_programs(1) + j) * tl.num_programs(2) + k
    tl.store(y + index, tl.load(x + index) + (100 * i + 10 * j + k))


def _add_position(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    _position_kernel[tuple(x.shape)](x, y)
    return y


def _add_position_plainly(x: Tensor) -> Tensor:
    i, j, k = torch.meshgrid(*(torch.arange(n, device=x.device) for n in x.shape), indexing="ij")
    return x + (100 * i + 10 * j + k)


@ConformanceCase
def grid_3d(t: Target) -> None:
    x = t.randn(2, 3, 4)
    t.agrees(t.export(_add_position, x), _add_position, _add_position_plainly, x)


@ConformanceCase
def grid_sweep(t: Target) -> None:
    shapes = ([dim(name, 64) for name in "ijk"],)
    run = t.export(_add_position, t.randn(2, 3, 4), dynamic_shapes=shapes)
    for sizes in itertools.product((1, 3), (1, 5), (1, 2, 7)):
        t.agrees(run, _add_position, _add_position_plainly, t.randn(*sizes))


@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((64, 1), (512, 4))],
    key=["count"],
    restore_value=["total"],
)
@triton.jit
def _accumulate_kernel(x, total, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(total + index, index < count) + tl.load(x + index, index < count)
    tl.store(total + index, value, index < count)


@ConformanceCase
def autotune(t: Target) -> None:
    def model(x: Tensor, total: Tensor) -> Tensor:
        _accumulate_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))
        return total

    example = t.randn(1000)
    before = example.clone()
    run = t.export(model, t.randn(1000), example, dynamic_shapes=_ROWS * 2)
    exact(example, before)
    for count in (1000, 65):
        t.agrees(run, model, lambda x, total: total.add_(x), t.randn(count), t.randn(count))


def _low_precision(t: Target, dtype: torch.dtype, tolerance: float) -> None:
    def model(x: Tensor) -> Tensor:
        return affine(affine(x, 3, -1), 0.5, 0.25)

    run = t.export(model, t.randn(4, 33, dtype=dtype), dynamic_shapes=_ROWS)
    for rows in (4, 16):
        x = t.randn(rows, 33, dtype=dtype)
        t.agrees(run, model, lambda x: (x * 3 - 1) * 0.5 + 0.25, x, tolerance=tolerance)


@ConformanceCase
def fp16(t: Target) -> None:
    _low_precision(t, torch.float16, 4e-3)


@ConformanceCase
def bf16(t: Target) -> None:
    _low_precision(t, torch.bfloat16, 3e-2)


@ConformanceCase
def dynamic_batch(t: Target) -> None:
    run = t.export(add_one, t.randn(1, 24), dynamic_shapes=True)
    for rows in (1, 2, 50):
        t.agrees(run, add_one, lambda x: x + 1, t.randn(rows, 24))


@ConformanceCase
def batch_sweep(t: Target) -> None:
    run = t.export(add_one, t.randn(16, 7), dynamic_shapes=_ROWS)
    for rows in (*range(1, 40, 2), 16, 127, 128, 129, 1023, 4096):
        t.agrees(run, add_one, lambda x: x + 1, t.randn(rows, 7))


@ConformanceCase
def transposed_in_place(t: Target) -> None:
    """At length 1 there is no copy, so the kernel overwrites the caller's tensor."""

    def model(x: Tensor) -> Tensor:
        tokens = x.transpose(1, 2).contiguous()
        affine_into(tokens, tokens, 2 if tokens.shape[1] > 4 else 3, 0)
        return tokens.transpose(1, 2)

    def plain(x: Tensor) -> Tensor:
        return x.mul_(3) if x.shape[2] == 1 else x * (2 if x.shape[2] > 4 else 3)

    shapes: Any = ({0: dim("batch", 8), 2: dim("length", 64)},)
    run = t.export(model, t.randn(2, 4, 5, 8), dynamic_shapes=shapes)
    for batch, length in ((2, 5), (2, 4), (1, 1), (3, 1), (1, 17)):
        t.agrees(run, model, plain, t.randn(batch, 4, length, 8))
