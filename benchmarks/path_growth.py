"""How export time grows with the paths through a model, and with its length. Needs no GPU.

Each case is exported at a small and at a large size. The figure is CPU time for each launch or
operator that is traced, summed over all paths, so it stays level if export time grows no faster
than what is exported. The small size is exported once beforehand, to compile its kernels.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from report import Row, show

import kernship as ks


@triton.jit(do_not_specialize=["shift"])
def shift_kernel(x, y, count, shift, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < count) + shift, at < count)


def shifted(x: torch.Tensor, shift: int, y: torch.Tensor | None = None) -> torch.Tensor:
    y = torch.empty_like(x) if y is None else y
    shift_kernel[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), shift, 128)
    return y


@dataclass
class Case:
    """A function, the largest size of each of its inputs, and its steps over all paths."""

    function: Callable[..., Any]
    highs: list[int]
    steps: int


def loop(n: int) -> Case:
    def run(x: torch.Tensor) -> torch.Tensor:
        for i in range(len(x)):
            x = shifted(x, i)
        return x

    return Case(run, [n], n * (n + 1) // 2)


def chunks(n: int) -> Case:
    def run(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        for start in range(0, x.shape[0], 128):
            shifted(x[start : start + 128], 1, y[start : start + 128])
        return y

    return Case(run, [128 * n], n * (n + 1) // 2)


def countdown(n: int) -> Case:
    def run(x: torch.Tensor) -> torch.Tensor:
        left = x.shape[0]
        while left > 0:
            x, left = shifted(x, 1), left - 1
        return x

    return Case(run, [n], n * (n + 1) // 2)


def branches(k: int) -> Case:
    def run(*inputs: torch.Tensor) -> torch.Tensor:
        y = inputs[0]
        for i, x in enumerate(inputs):
            y = shifted(y, i if x.shape[0] > 8 else -i - 1)
        return y

    return Case(run, [64] * k, k * 2**k)


def nested(n: int) -> Case:
    def run(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        for i in range(x.shape[0]):
            for j in range(other.shape[0]):
                x = shifted(x, i - j)
        return x

    return Case(run, [n, n], (n * (n + 1) // 2) ** 2)


def halving(k: int) -> Case:
    def run(x: torch.Tensor) -> torch.Tensor:
        left, turn = x.shape[0], 0
        while left > 0:
            x, left, turn = shifted(x, turn), left // 2, turn + 1
        return x

    return Case(run, [2**k - 1], k * (k + 1) // 2)


def branches_in_loop(n: int) -> Case:
    def run(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        for i in range(n):
            x = shifted(x, i if other.shape[0] % (i + 2) else -i)
        return x

    return Case(run, [64, n], n * n)


def dimensions(k: int) -> Case:
    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return [shifted(x, 1) for x in inputs]

    return Case(run, [2**20] * k, k)


def products(n: int) -> Case:
    weights = [torch.ones(16, 16) for _ in range(n)]

    def run(x: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            x = shifted(x @ weight, 1 if x.shape[0] > 8 else 2)
        return x

    return Case(run, [64], 4 * n)


def states(n: int) -> Case:
    weight, caches = torch.ones(16, 16), [torch.ones(64, 16) for _ in range(n)]

    def run(x: torch.Tensor) -> torch.Tensor:
        for cache in caches:
            x = shifted(x @ weight, 1, cache[: x.shape[0]])
        return x.clone()

    return Case(run, [64], 2 * n)


def results(n: int) -> Case:
    caches = [torch.ones(64, 16) for _ in range(n)]
    return Case(lambda x: [shifted(x, 1, c[: x.shape[0]]).clone() for c in caches], [64], 2 * n)


def product_loop(n: int) -> Case:
    weight = torch.ones(16, 16)

    def run(x: torch.Tensor) -> torch.Tensor:
        for _ in range(len(x)):
            x = shifted(x @ weight, 1)
        return x

    return Case(run, [n], n * (n + 1))


def operator_loop(n: int) -> Case:
    def run(x: torch.Tensor) -> torch.Tensor:
        for _ in range(len(x)):
            x = shifted(x, 1).cos() * 2
        return x

    return Case(run, [n], 3 * n * (n + 1) // 2)


def lookup(n: int) -> Case:
    shifts = [size * size % 23 for size in range(n + 1)]
    return Case(lambda x: shifted(x, shifts[x.shape[0]]), [n], n)


def launches(n: int) -> Case:
    def run(x: torch.Tensor) -> torch.Tensor:
        for i in range(n):
            x = shifted(x, i)
        return x

    return Case(run, [64], n)


# For each case: how it is exported, and its small and its large size.
CASES = {
    loop: ("capture", 16, 64),
    chunks: ("capture", 8, 24),
    countdown: ("capture", 12, 36),
    halving: ("capture", 8, 24),
    nested: ("capture", 3, 6),
    branches: ("capture", 4, 7),
    branches_in_loop: ("capture", 6, 24),
    dimensions: ("capture", 10, 60),
    launches: ("capture", 100, 1000),
    operator_loop: ("capture", 5, 15),
    lookup: ("compile", 16, 64),
    product_loop: ("compile", 6, 20),
    products: ("compile", 30, 240),
    states: ("compile", 30, 240),
    results: ("compile", 30, 240),
}


def seconds(tool: str, case: Case) -> float:
    inputs = tuple(torch.ones(2, 16) for _ in case.highs)
    shapes = [{0: torch.export.Dim(f"n{i}", min=1, max=high)} for i, high in enumerate(case.highs)]
    options: dict[str, Any] = {"dynamic_shapes": tuple(shapes), "archs": ["sm_90"]}
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        if tool == "capture":
            ks.capture(case.function, inputs, **options)
        else:
            ks.compile(case.function, inputs, "model", ["onnx"], out_dir=folder, **options)
        return time.process_time() - began


def measure(names: list[str] | None = None) -> Iterator[Row]:
    for make, (tool, small, large) in CASES.items():
        if not names or make.__name__ in names:
            seconds(tool, make(small))
            cases = make(small), make(large)
            before, after = (1000 * seconds(tool, case) / case.steps for case in cases)
            yield Row(f"{tool}, {make.__name__} of {large}", after, f"of {small}", before, "ms")


if __name__ == "__main__":
    show(measure(sys.argv[1:]))
