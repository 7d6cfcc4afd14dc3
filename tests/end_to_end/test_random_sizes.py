"""Random arithmetic and branches on sizes give eager's result, or its refusal, at every size."""

import itertools
import operator
import os
import random

import pytest
import torch
from support import agree, dim, export

import kernship as ks
from kernship.testing.conformance.kernels import affine

SEEDS = range(int(os.environ.get("KERNSHIP_TEST_SEEDS", "8")))
HIGH = 6

ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "min": min,
    "max": max,
    "//": lambda a, b: a // b if b else 7,
    "%": lambda a, b: a % b if b else -2,
    "cdiv": lambda a, b: -(-a // b) if b > 0 else 3,
    "/": lambda a, b: int(a / b) if b != 0 else 1,
    "<": lambda a, b: a if a < b else 2 * b,
    "==": lambda a, b: 4 if a == b else b,
    "divides": lambda a, b: 5 if b == 0 or a % b == 0 else a,
}


def random_tree(generator, depth):
    if depth == 0 or generator.random() < 0.15:
        return generator.choice(["m", "n", "m", "n", 1, 2, 3, 12])
    name = generator.choice(sorted(ARITHMETIC))
    return name, random_tree(generator, depth - 1), random_tree(generator, depth - 1)


def evaluate(tree, sizes):
    if isinstance(tree, tuple):
        return ARITHMETIC[tree[0]](evaluate(tree[1], sizes), evaluate(tree[2], sizes))
    return sizes.get(tree, tree)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_arithmetic(emulated, kind, seed):
    generator = random.Random(seed)
    trees = rejected, length, scale, factor = [random_tree(generator, d) for d in (1, 2, 2, 2)]
    print(trees)
    example = {"m": 3, "n": 5}
    allowed = evaluate(rejected, example)

    def program(x, y):
        sizes = {"m": x.shape[0], "n": x.shape[1]}
        if evaluate(rejected, sizes) == allowed + 1:
            raise ValueError("rejected")
        result = affine(y.new_ones(abs(evaluate(length, sizes)) + 1), evaluate(scale, sizes), 1)
        return result if kind == "op" else result * evaluate(factor, sizes)

    shapes, y = ([dim(name, HIGH, low=0) for name in example], None), torch.ones(1)
    run = export(kind, program, torch.ones(*example.values()), y, dynamic_shapes=shapes)
    for m, n in itertools.product(range(HIGH + 1), repeat=2):
        if evaluate(rejected, {"m": m, "n": n}) == allowed + 1:
            with pytest.raises(ks.Error, match="rejected"):
                run(torch.ones(m, n), y)
        else:
            agree(run, program, torch.ones(m, n), y)
