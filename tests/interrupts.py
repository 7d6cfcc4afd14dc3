"""Sends timed interrupts into captures and calls, and checks after each that nothing is amiss.

    python tests/interrupts.py --count 2000 --processes 16

Without a GPU the kernels are emulated. Half of the interrupts are a KeyboardInterrupt, and half an
ordinary exception, as a timeout's is.
"""

import argparse
import collections
import contextlib
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch._inductor.config
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.sym_node import SymNode

import kernship as ks
from kernship.support.patching import LOCK


@triton.jit
def shift_kernel(x, y, amount, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < count) + amount, index < count)


def shift(x, amount=1.5):
    y = torch.empty_like(x)
    shift_kernel[(triton.cdiv(len(x), 32),)](x, y, amount, len(x), BLOCK=32)
    return y


def shift_and_clip(x):
    with torch.no_grad():
        return shift(x).clamp(max=4) * 3


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return shift(x) * self.calls


class Timeout(Exception):
    pass


def surroundings():
    """All that a capture changes for a while. Its values are compared with `==`."""
    patched = (
        *(torch.SymInt, torch.SymFloat, SymNode, FakeTensor, type(torch._inductor.config)),
        *(triton.JITFunction, triton.runtime.jit.JITCallable, triton.runtime.Autotuner),
        *(triton.compiler.CompiledKernel, triton.knobs.compilation),
    )
    found = {(repr(owner), k): id(v) for owner in patched for k, v in vars(owner).items()}
    for module in (torch, torch.cuda, tl, tl.core, sys.modules[__name__]):
        functions = {k: v for k, v in [*vars(module).items()] if callable(v)}
        found |= {(module.__name__, k): id(v) for k, v in functions.items()}
    return found | {
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "in a mode": torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        "dispatch keys": repr(torch._C._dispatch_tls_local_include_set()),
        "function modes are off": not torch._C._is_torch_function_enabled(),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "profiler": sys.getprofile(),
        "monitoring": [sys.monitoring.get_tool(tool) for tool in range(6)],
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGALRM)],
        "line info": os.environ.get("TRITON_DISABLE_LINE_INFO"),
        "warnings": id(warnings.filters),
        "stepping into ks.jit": ks._native.is_capturing(),
        "lock": LOCK.owner,
    }


def changes_since(before):
    now = surroundings()
    return sorted(str(key) for key in before | now if before.get(key) != now.get(key))


def workloads(device, folder):
    """Pieces of work by name. Each checks its own result."""
    x, model = torch.arange(40.0, device=device), Counting().to(device)
    sizes = ({0: torch.export.Dim("size", min=2, max=99)},)
    options = {"dynamic_shapes": sizes, "out_dir": folder / "export"}
    op, jitted = ks.capture(shift, (x, 1.5), (*sizes, None)), ks.jit(shift)
    compiled = ks.compile(shift_and_clip, (x,), "kept", ["onnx"], out_dir=folder / "kept")

    def expect(actual, expected):
        assert torch.equal(actual, expected), (actual, expected)

    def export():
        exported = ks.compile(model, (x,), "counting", ["onnx"], **options)
        expect(exported(x), x + 1.5)

    def verify():
        verified.verify()
        expect(model.calls, torch.zeros_like(model.calls))

    def calls():
        expect(op(x, 2.0), x + 2)
        expect(jitted(x), x + 1.5)
        expect(compiled(x), (x + 1.5).clamp(max=4) * 3)

    verified = ks.compile(model, (x,), "verified", ["onnx"], out_dir=folder / "verified")
    return {
        "jit": lambda: expect(ks.jit(shift)(x), x + 1.5),
        "capture": lambda: expect(ks.capture(shift_and_clip, (x,))(x), (x + 1.5).clamp(max=4) * 3),
        "compile": export,
        "verify": verify,
        "calls": calls,
    }


def interrupted(work, delay, error):
    """Run `work`, raise `error` from a signal handler after `delay`, and say if it arrived."""
    raised, finished, dropped = [], [], []

    def handler(_, frame):
        if not finished:
            raised.append([(f.f_code, line) for f, line in traceback.walk_stack(frame)])
            raise error

    outer = signal.signal(signal.SIGALRM, handler)
    # Python itself drops an exception that is raised within a finaliser, in any program.
    sys.unraisablehook, hook = lambda event: dropped.append(event.exc_value), sys.unraisablehook
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        work()
        finished.append(True)
    except BaseException as caught:
        if caught is not error:
            raise
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, outer)
        sys.unraisablehook = hook
    places = [f"{code.co_filename}:{line}" for stack in raised for code, line in stack]
    assert not raised or error in dropped, "\n".join([f"{error!r} was lost, from", *places])
    return False


def run(count, seed, device, folder):
    """Interrupt `count` pieces of work, and return how many there were of each."""
    chance, works, seconds = random.Random(seed), workloads(device, folder), {}
    for name, work in 2 * [*works.items()]:  # the first round compiles and imports
        began = time.perf_counter()
        work()
        seconds[name] = time.perf_counter() - began
    before, threads, hits = surroundings(), threading.active_count(), collections.Counter()
    while hits.total() < count:
        name, error = chance.choice([*works]), chance.choice([KeyboardInterrupt, Timeout])()
        hits[name] += interrupted(works[name], 1e-6 + chance.random() * seconds[name], error)
        assert not changes_since(before), f"after {name}: {changes_since(before)}"
    for work in works.values():
        work()
    ks.load(folder / "export")
    assert threading.active_count() <= threads
    assert not [*folder.rglob("*.partial")]
    return hits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=2000, help="interrupts in all")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.processes > 1:
        share = f"--count={-(-given.count // given.processes)}"
        seeds = range(given.seed, given.seed + given.processes)
        children = [
            subprocess.Popen([sys.executable, __file__, share, f"--seed={n}"]) for n in seeds
        ]
        return max([abs(child.wait()) for child in children])
    logging.getLogger("kernship").setLevel(logging.WARNING)
    on_gpu = torch.cuda.is_available()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.nullcontext() if on_gpu else ks.emulate(),
    ):
        os.environ["KERNSHIP_CACHE_DIR"] = f"{folder}/cache"
        hits = run(given.count, given.seed, "cuda" if on_gpu else "cpu", Path(folder))
    print(f"seed {given.seed}: the process works after {hits.total()} interrupts: {dict(hits)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
