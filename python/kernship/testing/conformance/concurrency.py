"""Streams, graphs, threads and devices."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch
from torch import Tensor

from .harness import ConformanceCase, InapplicableError, Target, dim, exact, refused
from .kernels import add_one

_ROWS = ({0: dim("rows", 1 << 16)},)
_DELAY_CYCLES = 100_000_000


def _add_two(x: Tensor) -> Tensor:
    return add_one(add_one(x))


@ConformanceCase
def delayed_fill(t: Target) -> None:
    t.need_gpu()
    x, stream = t.randn(4096), torch.cuda.Stream()
    run = t.export(add_one, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for value in range(4):
            torch.cuda._sleep(_DELAY_CYCLES)
            x.fill_(value)
            result = run(x).clone()
            x.fill_(-1)
            exact(result, torch.full_like(x, value + 1))


@ConformanceCase
def graph_replay(t: Target) -> None:
    t.need_gpu()
    x = t.randn(100)
    run = t.export(_add_two, x, dynamic_shapes=_ROWS)
    graph, is_captured = torch.cuda.CUDAGraph(), t.backend in ("op", "native")
    if is_captured:
        with torch.cuda.graph(graph):
            captured = run(x)
    for _ in range(6):
        x.copy_(t.randn(100))
        if is_captured:
            graph.replay()
        exact(captured if is_captured else run(x), x + 1 + 1)
        larger = t.randn(60000)
        exact(run(larger), larger + 1 + 1)


@ConformanceCase
def between_operators(t: Target) -> None:
    """Small integers make the products exact, so any difference is a race."""
    t.need_models()
    size, runs = (32, 5) if t.emulated else (2048, 200)
    weight = t.randn(size, size).round()

    def model(x: Tensor) -> Tensor:
        return add_one(x @ weight) + x

    x = t.randn(size, size).round()
    run, wrong = t.export(model, x), torch.zeros((), device=t.device)
    for _ in range(runs):
        x.copy_(torch.randint_like(x, -3, 4))
        wrong += (run(x) != x @ weight + 1 + x).sum()
    exact(wrong, torch.zeros_like(wrong))


@ConformanceCase
def new_threads(t: Target) -> None:
    inputs = [t.randn(100 + i) for i in range(8)]
    run, together = t.export(add_one, inputs[0], dynamic_shapes=_ROWS), Barrier(8)

    def first_action(x: Tensor) -> Tensor:
        together.wait()
        result: Tensor = run(x)
        return result

    with ThreadPoolExecutor(8) as threads:
        results = [*threads.map(first_action, inputs)]
    for x, result in zip(inputs, results, strict=True):
        exact(result, x + 1)


@ConformanceCase
def concurrent_runs(t: Target) -> None:
    run = t.export(_add_two, t.randn(8, 8), dynamic_shapes=_ROWS)
    inputs = [t.randn(rows, 8) for rows in (3, 400)]

    def alternate(first: int) -> int:
        stream = contextlib.nullcontext() if t.emulated else torch.cuda.stream(torch.cuda.Stream())
        with stream:
            wrong = torch.zeros((), device=t.device)
            for turn in range(first, first + (10 if t.emulated else 500)):
                x = inputs[turn % 2] + turn
                wrong += (run(x) != x + 1 + 1).sum()
            return int(wrong)

    with ThreadPoolExecutor(2) as threads:
        exact(torch.tensor([*threads.map(alternate, (0, 1))]), torch.tensor([0, 0]))


@ConformanceCase
def two_devices(t: Target) -> None:
    if t.emulated or torch.cuda.device_count() < 2:
        raise InapplicableError("needs two GPUs")
    run = t.export(add_one, t.randn(100))
    for turn in range(6):
        x = t.randn(100).to(f"cuda:{turn % 2}")
        exact(run(x), x + 1)


@ConformanceCase
def missing_architecture(t: Target) -> None:
    other = 120 if t.arch == 100 else 100
    run = t.export(add_one, t.randn(100), archs=[f"sm_{other}"])
    with refused(rf"no binary runs on .* \(sm_{t.arch}\); the op was built for sm_{other}"):
        run(t.randn(100))


@ConformanceCase
def several_architectures(t: Target) -> None:
    """With sm_80 alone, a later GPU compiles the PTX."""
    x = t.randn(100)
    for archs in (["sm_80"], ["sm_80", "sm_90", "sm_100", "sm_120"]):
        exact(t.export(add_one, x, archs=archs)(x), x + 1)
