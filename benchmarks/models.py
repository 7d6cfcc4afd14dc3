"""Whole stock models under `ks.jit`, against torch.compile and AOTInductor.

    python benchmarks/models.py [CASE...]

Each case has a process of its own, with empty caches. They all compile side by side. Then they are
timed one at a time, with the contestants of a case interleaved.
"""

import collections
import gc
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import stock_models
import torch
from report import Row, show
from stock_models import Call, Workload

import kernship as ks

ROUNDS, MOST_CALLS, SECONDS_A_ROUND = 7, 100, 0.1
QUEUED_CALLS = 20
READY = "ready to be timed"
TUNED = {"triton.cudagraphs": True, "coordinate_descent_tuning": True}
MIB = 2**20

BATCH_OF_ONE = {
    **{name: partial(stock_models.decode, name, 1) for name in stock_models.LLAMAS},
    "bert": partial(stock_models.bert, 1),
    "vit": partial(stock_models.images, "vit", 1),
}

type Inputs = tuple[torch.Tensor, ...]


def wait_for_turn() -> None:
    torch.cuda.synchronize()
    print(READY, flush=True)
    sys.stdin.readline()


class Contestant:
    """One way to run a workload. Its first call is made and timed at once."""

    def __init__(self, workload: Workload, prepare: Callable[[Call], Callable[..., Any]]) -> None:
        before = torch.cuda.memory_allocated()
        self.module = workload.make()
        self.state_bytes = torch.cuda.memory_allocated() - before
        began = time.perf_counter()
        self.run = prepare(self.module)
        self.first_result = self.run(*workload.inputs)[0].cpu().float()
        self.first_seconds = time.perf_counter() - began
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            self.run(*workload.inputs)
        self.peak_bytes = torch.cuda.max_memory_allocated()
        self.host_times: list[float] = []

    def milliseconds(self, calls: Sequence[Inputs]) -> float:
        """The mean time of a call, waiting for each."""
        self.module.start_over()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for inputs in calls:
            began = time.perf_counter()
            self.run(*inputs)
            self.host_times.append(time.perf_counter() - began)
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / len(calls)

    def queued_microseconds(self, inputs: Inputs) -> float:
        """The host's median time in a call, when it does not wait between calls."""
        self.module.start_over()
        marks = [time.perf_counter()]
        for _ in range(QUEUED_CALLS):
            self.run(*inputs)
            marks.append(time.perf_counter())
        torch.cuda.synchronize()
        return statistics.median(map(operator.sub, marks[1:], marks)) * 1e6


def race(contestants: Sequence[Contestant], calls: Sequence[Inputs]) -> list[float]:
    rounds = [[each.milliseconds(calls) for each in contestants] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def check(results: dict[str, torch.Tensor], expected: torch.Tensor) -> None:
    for name, result in results.items():
        if not (error := (result - expected).norm() / expected.norm()) < 0.04:
            raise AssertionError(f"{name} differs from eager by {error:.3f}")


def aot_inductor(inputs: Inputs, module: Call) -> Any:
    program = torch.export.export(module, inputs)
    options = {"coordinate_descent_tuning": True}
    package = torch._inductor.aoti_compile_and_package(program, inductor_configs=options)
    return torch._inductor.aoti_load_package(package)


def free_bytes() -> int:
    gc.collect()
    return torch.cuda.mem_get_info()[0]


def peers_first_call(name: str) -> None:
    tuned = partial(torch.compile, options=TUNED)
    print(Contestant(BATCH_OF_ONE[name](), tuned).first_seconds)


def fixed_sizes(
    name: str, build: Callable[[], Workload], limit: float | None, peer: str = "torch.compile"
) -> Iterator[Row]:
    # The peer's first call has a process to itself, since ours would have made its imports.
    command = [sys.executable, __file__, "--first-call", name]
    cold = subprocess.Popen(command, stdout=subprocess.PIPE) if name in BATCH_OF_ONE else None
    workload = build()
    peers = {
        "torch.compile": partial(torch.compile, options=TUNED),
        "AOTInductor": partial(aot_inductor, workload.inputs),
    }
    ours = Contestant(workload, partial(ks.jit, strict=True))
    cold_seconds = cold and float(cold.communicate()[0])
    eager = Contestant(workload, lambda module: module)
    theirs = eager if peer == "eager" else Contestant(workload, peers[peer])
    check({"ks.jit": ours.first_result, peer: theirs.first_result}, eager.first_result)
    wait_for_turn()
    count = min(int(SECONDS_A_ROUND * 1000 / ours.milliseconds([workload.inputs] * 3)), MOST_CALLS)
    our_time, their_time = race([ours, theirs], [workload.inputs] * max(count, 5))
    yield Row(name, our_time, peer, their_time, "ms", limit)
    hosts = [statistics.median(each.host_times) * 1e6 for each in (ours, theirs)]
    yield Row(f"{name}, host", hosts[0], peer, hosts[1], "us")
    hosts = [each.queued_microseconds(workload.inputs) for each in (ours, theirs)]
    yield Row(f"{name}, host with no wait", hosts[0], peer, hosts[1], "us")
    if cold_seconds:
        yield Row(f"{name}, first call", ours.first_seconds, peer, cold_seconds, "s", 0.5)
    # Graphs and the workspace are not PyTorch's memory. They show when they are freed.
    before = free_bytes()
    ks.Jitted.reset(ours.run)
    outside = free_bytes() - before
    eager_peak = eager.peak_bytes - ours.state_bytes
    yield Row(
        f"{name}, memory", (ours.peak_bytes + outside) / MIB, "eager", eager_peak / MIB, "MiB", 1.1
    )


def new_lengths(name: str) -> Iterator[Row]:
    """BERT, with every length from 2 to 512 in a random order."""
    workload = stock_models.bert(1, 512)
    lengths = random.Random(0).sample(range(2, 513), 511)
    calls = [tuple(x[:, :n].clone() for x in workload.inputs) for n in lengths]
    workload.inputs = tuple(x[:, :128].clone() for x in workload.inputs)
    ours = Contestant(workload, partial(ks.jit, strict=True))
    theirs = Contestant(workload, partial(torch.compile, dynamic=True))
    for inputs in calls[::50]:
        results = {"ks.jit": ours.run(*inputs)[0], "torch.compile": theirs.run(*inputs)[0]}
        check(results, ours.module(*inputs)[0].float())
    wait_for_turn()
    peer = "torch.compile, dynamic"
    yield Row(
        f"{name}, never seen", ours.milliseconds(calls), peer, theirs.milliseconds(calls), "ms"
    )
    before = free_bytes()
    rounds = [[each.milliseconds(calls) for each in (ours, theirs)] for _ in range(2)]
    yield Row(name, rounds[-1][0], peer, rounds[-1][1], "ms", 0.5)
    print(f"{name}: device memory grew by {(before - free_bytes()) / MIB:.0f} MiB")


def million_calls(name: str) -> Iterator[Row]:
    """A BERT of one narrow layer, whose lengths and addresses keep changing."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    workload = stock_models.bert(1, 64, num_hidden_layers=1, **sizes)
    calls = [tuple(x[:, :n].clone() for x in workload.inputs) for n in range(2, 64)]
    ours, chance = Contestant(workload, partial(ks.jit, strict=True)), random.Random(0)
    wait_for_turn()

    def memory_after(count: int) -> tuple[float, float]:
        for _ in range(count // 100):
            inputs = chance.choice(calls)
            kept = collections.deque(maxlen=chance.choice((0, 0, 1, 2)))
            kept.extend(ours.run(*inputs) for _ in range(100))
        torch.cuda.synchronize()
        device = torch.cuda.mem_get_info()[1] - free_bytes()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGESIZE") / MIB, device / MIB

    before, after = memory_after(50_000), memory_after(1_000_000)
    for where, first, last in zip(("host", "device"), before, after, strict=True):
        yield Row(f"{name}, {where}", last, "before them", first, "MiB")


def _fixed(limit: float | None, build: Any, *args: Any, peer: str = "torch.compile") -> Any:
    return partial(fixed_sizes, build=partial(build, *args), limit=limit, peer=peer)


CASES: dict[str, Callable[[str], Iterator[Row]]] = {
    **{name: _fixed(1.0, build) for name, build in BATCH_OF_ONE.items()},
    **{f"{n}-prefill": _fixed(1.05, stock_models.prefill, n) for n in stock_models.LLAMAS},
    **{f"{n}-64": _fixed(1.05, stock_models.decode, n, 64) for n in stock_models.LLAMAS},
    "bert-64": _fixed(1.05, stock_models.bert, 64),
    "vit-64": _fixed(1.05, stock_models.images, "vit", 64),
    "bert-lengths": new_lengths,
    # Liger's kernels break torch.compile's graph, so its strongest peer is in the case "llama".
    "llama-liger": _fixed(None, stock_models.decode, "llama", 1, True, peer="eager"),
    "bert-aot": _fixed(None, stock_models.bert, 1, peer="AOTInductor"),
    "vit-aot": _fixed(None, stock_models.images, "vit", 1, peer="AOTInductor"),
    "resnet": _fixed(None, stock_models.images, "resnet", 1),
    "resnet-64": _fixed(None, stock_models.images, "resnet", 64),
    "million": million_calls,
}


def side_by_side(script: str, names: Sequence[str]) -> int:
    """Run `script --alone NAME` for each name, and give each its turn. Returns how many failed."""
    with tempfile.TemporaryDirectory() as caches:
        children = []
        for name in names:
            empty = {
                variable: str(Path(caches, name, variable))
                for variable in (
                    "KERNSHIP_CACHE_DIR",
                    "TRITON_CACHE_DIR",
                    "TORCHINDUCTOR_CACHE_DIR",
                )
            }
            command = [sys.executable, script, "--alone", name]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            children.append(subprocess.Popen(command, env=os.environ | empty, text=True, **pipes))
        for child in children:
            any(line.strip() == READY for line in child.stdout or ())
        for child in children:
            print(child.communicate("\n")[0], end="", flush=True)
    return sum(child.returncode != 0 for child in children)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--alone"]:
        with torch.no_grad():
            show([*CASES[sys.argv[2]](sys.argv[2])])
    elif sys.argv[1:2] == ["--first-call"]:
        with torch.no_grad():
            peers_first_call(sys.argv[2])
    else:
        sys.exit(side_by_side(__file__, sys.argv[1:] or [*CASES]))
