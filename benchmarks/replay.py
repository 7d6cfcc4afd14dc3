"""Times functions on the device alone, by replaying CUDA graphs of them in turn."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

SETS, CALLS, ROUNDS = 4, 8, 40


def device_times(
    functions: Sequence[Callable[..., Any]], sets: Sequence[Sequence[Any]]
) -> list[float]:
    """Each function's median microseconds per call. The `sets` of inputs rotate out of L2."""
    graphs = [torch.cuda.CUDAGraph() for _ in functions]
    for graph, function in zip(graphs, functions, strict=True):
        with torch.cuda.graph(graph):
            for call in range(CALLS):
                function(*sets[call % len(sets)])
    times: list[list[float]] = [[] for _ in functions]
    for turn in range(ROUNDS):
        for side in ((turn + i) % len(graphs) for i in range(len(graphs))):
            began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            began.record()
            graphs[side].replay()
            ended.record()
            ended.synchronize()
            times[side].append(began.elapsed_time(ended) * 1000 / CALLS)
    return [*map(statistics.median, times)]
