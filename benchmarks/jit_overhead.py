"""Time per call of wrappers under ks.jit, against their peers.

Every contender makes batches of 200 calls on tensors that change from call to call. The batches are
interleaved, and each figure is a median. "Until finished" includes one synchronisation per batch.
"""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import onnxruntime
import torch
import triton
import tvm_ffi
from launch_overhead import Chain, add, add_kernel, build
from report import Row, show

import kernship as ks
from kernship.runtime.callee import framework
from kernship.runtime.internals import unwrapped_functions

CALLS, SETS, LENGTH = 200, 8, 4096

type Batch = Callable[[], float]  # gives its seconds


def batch(function: Callable[..., Any], sets: Sequence[Any], finished: bool = False) -> Batch:
    calls = [tuple(sets[i % len(sets)]) for i in range(CALLS)]

    def run() -> float:
        began = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        if finished:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    return run


def race(batches: Mapping[str, Batch], rounds: int) -> dict[str, float]:
    """Microseconds per call. The order turns, so that nobody always follows the same peer."""
    names, seconds = [*batches], {name: list[float]() for name in batches}
    for turn in range(rounds + 2):
        for name in names[:: -1 if turn % 2 else 1]:
            torch.cuda.synchronize()
            seconds[name].append(batches[name]())
    return {name: statistics.median(each[2:]) * 1e6 / CALLS for name, each in seconds.items()}


def rows(what: str, times: dict[str, float], limits: Mapping[str, float | None]) -> Iterator[Row]:
    return (Row(what, times["ours"], peer, times[peer], "us", limits[peer]) for peer in limits)


def check(ours: Callable[..., Any], eager: Callable[..., Any], sets: Any, tolerance: float) -> None:
    for inputs in sets:
        torch.testing.assert_close(ours(*inputs), eager(*inputs), rtol=tolerance, atol=tolerance)


def add_into(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> None:
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), BLOCK=1024)


def one_launch(folder: Path) -> Iterator[Row]:
    memory = torch.randn(SETS, 3, LENGTH, device="cuda")
    triples = [tuple(tensors) for tensors in memory]
    build(folder, "jit_peers")
    peers = tvm_ffi.load_module(str(folder / "libjit_peers.so"))
    peers.load(add_kernel[(4,)](*triples[0], LENGTH, BLOCK=1024).asm["cubin"])
    into, allocating = ks.jit(add_into, strict=True), ks.jit(add, strict=True)
    for function in (into, peers.add):
        for x, y, out in triples:
            function(x, y, out.zero_())
            torch.testing.assert_close(out, x + y)
    contenders = {
        "ours": batch(into, triples),
        "cuLaunchKernelEx from C++": lambda: peers.bare_launches(memory, CALLS),
        "apache-tvm-ffi": batch(peers.add, triples),
    }
    limits = {"cuLaunchKernelEx from C++": 1.25, "apache-tvm-ffi": 1}
    yield from rows("output passed in", race(contenders, 500), limits)
    framework().unwrap(*(0 for _ in unwrapped_functions()))
    yield from rows("the same, by the exchange table", race(contenders, 500), dict.fromkeys(limits))
    framework().unwrap(*unwrapped_functions())
    pairs = [triple[:2] for triple in triples]
    check(allocating, torch.add, pairs, 0)
    functions = {"ours": allocating, "torch.add": torch.add, "Triton": add}
    times = race({name: batch(function, pairs) for name, function in functions.items()}, 100)
    yield from rows("output allocated", times, {"torch.add": 1, "Triton": 1 / 3})


def without_graphs(function: Callable[..., Any], example: Any) -> Callable[..., Any]:
    plain = ks.jit(function, strict=True)
    with mock.patch.dict(os.environ, KERNSHIP_GRAPHS="0"):
        plain(*example)
    return plain


def chains(folder: Path) -> Iterator[Row]:
    pairs = [tuple(pair) for pair in torch.randn(SETS, 2, LENGTH, device="cuda")]
    for launches in (8, 4, 3, 2):
        chain = Chain(launches)
        functions = {
            "ours": ks.jit(chain.forward, strict=True),
            "no graph": without_graphs(chain.forward, pairs[0]),
        }
        limits: dict[str, float | None] = {"no graph": None}
        if launches == 8:
            program = torch.export.export(chain, pairs[0], strict=True)
            package = str(folder / "chain.pt2")
            torch._inductor.aoti_compile_and_package(program, package_path=package)
            functions["Triton"] = chain.forward
            functions["AOTInductor"] = torch._inductor.aoti_load_package(package)
            limits |= {"Triton": 1 / 12, "AOTInductor": 1 / 4}
        for function in functions.values():
            check(function, chain, pairs, 0)
        times = race({name: batch(f, pairs, finished=True) for name, f in functions.items()}, 30)
        yield from rows(f"{launches} chained, until finished", times, limits)


def chain_in_onnx_runtime(folder: Path) -> Iterator[Row]:
    """Through prepared bindings, as a server would call it."""
    sets = torch.randn(SETS, 3, LENGTH, device="cuda")
    model = ks.compile(Chain(8), (*sets[0, :2],), backends=["onnx"], out_dir=folder / "chain")
    options, unwaited = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.register_custom_ops_library(ks.library_path("onnxruntime"))
    unwaited.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def contender(graphs: str) -> Batch:
        session = onnxruntime.InferenceSession(model.onnx_path, options, ["CUDAExecutionProvider"])
        calls = [(session.io_binding(), unwaited) for _ in sets]
        for (binding, _), (x, y, out) in zip(calls, sets, strict=True):
            binders = (binding.bind_input, binding.bind_input, binding.bind_output)
            names = (*model.manifest.inputs, *model.manifest.outputs)
            for bind, name, tensor in zip(binders, names, (x, y, out.zero_()), strict=True):
                bind(name, "cuda", 0, numpy.float32, tensor.shape, tensor.data_ptr())
            torch.cuda.synchronize()
            with mock.patch.dict(os.environ, KERNSHIP_GRAPHS=graphs):
                session.run_with_iobinding(binding)
            torch.testing.assert_close(out, Chain(8)(x, y))
        return batch(session.run_with_iobinding, calls, finished=True)

    times = race({"ours": contender("1"), "no graph": contender("0")}, 30)
    yield from rows("8 chained in ONNX Runtime", times, {"no graph": None})


def liger_rms_norm(_: Path) -> Iterator[Row]:
    from liger_kernel.transformers.functional import liger_rms_norm as eager

    weight, fast = torch.randn(4096, device="cuda").bfloat16(), ks.jit(eager, strict=True)
    sets = [(x, weight, 1e-6) for x in torch.randn(SETS, 1, 4096, device="cuda").bfloat16()]
    check(fast, eager, sets, 0)
    times = race({"ours": batch(fast, sets), "eager": batch(eager, sets)}, 50)
    yield from rows("Liger RMSNorm, one row", times, {"eager": 1 / 6})


def fla_chunks(_: Path) -> Iterator[Row]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule as eager

    def example() -> tuple[torch.Tensor, ...]:
        q, k, v = torch.randn(3, 1, 256, 16, 128, device="cuda")
        gate, beta = torch.randn(2, 1, 256, 16, device="cuda")
        unit = functools.partial(torch.nn.functional.normalize, dim=-1)
        halves = (x.bfloat16() for x in (unit(q), unit(k), v))
        return *halves, torch.nn.functional.logsigmoid(gate), beta.sigmoid().bfloat16()

    sets, fast = [example() for _ in range(SETS)], ks.jit(eager, strict=True)
    check(fast, eager, sets, 8e-3)
    functions = {"ours": fast, "eager": eager, "no graph": without_graphs(eager, sets[0])}
    times = race({name: batch(f, sets, finished=True) for name, f in functions.items()}, 10)
    yield from rows("FLA, 256 tokens, until finished", times, {"eager": 1 / 10, "no graph": None})


PARTS = (one_launch, chains, chain_in_onnx_runtime, liger_rms_norm, fla_chunks)


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for part in PARTS:
            yield from part(Path(folder))


if __name__ == "__main__":
    show(measure())
