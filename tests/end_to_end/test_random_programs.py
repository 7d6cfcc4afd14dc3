"""Random wrappers of views, launches, copies, mutation and size branches agree with eager."""

import os
import random

import pytest
import torch
import triton
import triton.language as tl
from support import agree, dim, export

COUNT = int(os.environ.get("KERNSHIP_TEST_SEEDS", "12"))
# The last few make empty tensors and reshape them.
SEEDS = sorted({*range(COUNT), 64, 84, 88, 133})
FROM_ZERO = sorted({*range(COUNT // 3), 53})


@triton.jit
def blend_kernel(x, y, width, x_row, x_column, y_row, y_column, weight, KEEP: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, 32)
    value = tl.load(x + row * x_row + column * x_column, column < width) * weight + row - column
    target = y + row * y_row + column * y_column
    if KEEP:
        value += tl.load(target, column < width)
    tl.store(target, value, column < width)


def blend(x, y, weight, keep):
    blend_kernel[(len(x),)](x, y, x.shape[1], *x.stride(), *y.stride(), weight, keep, num_warps=1)
    return y


# Each takes two tensors and returns one. None makes an overlapping view, so all can be written.
STEPS = {
    "transpose": lambda a, b: a.t(),
    "tail": lambda a, b: a[1:],
    "every other": lambda a, b: a[:, ::2],
    "first row": lambda a, b: a[:1],
    "contiguous": lambda a, b: a.contiguous(),
    "clone": lambda a, b: a.clone(),
    "reshape": lambda a, b: a.reshape(a.shape[1], a.shape[0]),
    "launch": lambda a, b: blend(a, a.new_empty(a.shape), 2, False),
    "launch on zeros": lambda a, b: blend(a, torch.zeros_like(a), len(b), True),
    "launch in place": lambda a, b: blend(a, a, 3, True),
    "branch": lambda a, b: blend(a, a, 2, False) if a.shape[0] > 2 else a.clone(),
    "fill": lambda a, b: a[:, :1].fill_(5),
    "copy": lambda a, b: a.copy_(blend(a, torch.ones_like(a), -1, True)),
    "convert": lambda a, b: a.int().float(),
}
OPERATORS = {
    "add": lambda a, b: a + b.sum(),
    "add in place": lambda a, b: a.add_(b.sum()),
    "negate": lambda a, b: -a,
}


def random_program(seed, choices):
    generator = random.Random(seed)
    script = [
        (
            generator.choice(sorted(choices)),
            generator.randrange(-min(i + 2, 3), 0),
            generator.randrange(i + 2),
        )
        for i in range(generator.randint(3, 8))
    ]
    returned = [-1, generator.randrange(len(script) + 2)]

    def program(x, y):
        values = [x, y]
        for name, first, second in script:
            values.append(choices[name](values[first], values[second]))
        return [values[index] for index in returned]

    return program, script


def whole_numbers(*sizes):
    return torch.randint(-3, 4, sizes).float()


@pytest.mark.parametrize(
    ("seed", "low"), [*((seed, 1) for seed in SEEDS), *((s, 0) for s in FROM_ZERO)]
)
def test_random_program(emulated, kind, seed, low):
    program, script = random_program(seed, STEPS if kind == "op" else STEPS | OPERATORS)
    print(script)
    rows, width = dim("rows", 5, low=low), dim("width", 5, low=low)
    inputs = (whole_numbers(3, 4), whole_numbers(3, 2))
    run = export(kind, program, *inputs, dynamic_shapes=([rows, width], [rows, None]))
    empty = () if low else ((0, 0), (0, 3), (2, 0))
    for m, n in (*empty, (1, 1), (1, 3), (2, 1), (2, 2), (3, 4), (5, 5)):
        agree(run, program, whole_numbers(m, n), whole_numbers(m, 2), tolerance=1e-6)
