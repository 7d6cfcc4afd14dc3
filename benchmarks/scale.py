"""How export time, load time and memory grow from 30 to 300 kernel call sites. Needs no GPU.

Each figure is CPU time or the growth of peak memory, in a new process that has already exported or
loaded a model of two sites, so that fixed costs do not flatter the ratio. Without a GPU,
loading ends with a session on ONNX Runtime's CPU provider over the emulated driver.
"""

import contextlib
import ctypes
import gc
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
import triton
import triton.language as tl
from report import Row, show

import kernship as ks
from kernship.runtime.tensors import device_of
from kernship.serving import bundle
from kernship.serving.session import OnnxSession

FEW, MANY, ROUNDS, WIDTH = 30, 300, 3, 256
# Whether an operator separates the launches into nodes, and whether those are all different.
SHAPES = {"equal nodes": (True, False), "distinct nodes": (True, True), "one node": (False, True)}


@triton.jit(do_not_specialize=["shift"])
def scale_kernel(x, weight, y, shift, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + column
    tl.store(y + at, tl.load(x + at) * tl.load(weight + column) + shift)


class Model(torch.nn.Module):
    def __init__(self, sites: int, separated: bool, distinct: bool) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.rand(WIDTH) for _ in range(sites))
        self.separated, self.distinct = separated, distinct

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for site, weight in enumerate(self.weights):
            y = torch.empty_like(x)
            scale_kernel[(len(x),)](x, weight, y, site * self.distinct, WIDTH)
            x = torch.tanh(y) if self.separated else y
        return x


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def cost(work: Callable[[], object]) -> dict[str, float]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    memory, began = peak_megabytes(), time.process_time()
    work()
    return {"ms": (time.process_time() - began) * 1000, "MB": peak_megabytes() - memory}


def export(shape: str, sites: int, folder: Path) -> dict[str, float]:
    def run(model: Model, name: str) -> None:
        archs = None if torch.cuda.is_available() else "sm_90"
        inputs, out = (torch.ones(8, WIDTH),), folder / name
        ks.compile(model, inputs, name, ["onnx"], dynamic_shapes=True, archs=archs, out_dir=out)

    run(Model(2, *SHAPES[shape]), "first")  # imports everything, and compiles the kernel
    model = Model(sites, *SHAPES[shape])
    return cost(lambda: run(model, "model"))


def load(_: str, __: int, folder: Path) -> dict[str, float]:
    kept = []

    def run(name: str) -> None:
        compiled = ks.load(folder / name)
        kept.append(OnnxSession(compiled.onnx_path, device_of([], []), False, False))

    with contextlib.nullcontext() if torch.cuda.is_available() else ks.emulate():
        run("first")
        return cost(lambda: run("model"))


def in_new_process(action: str, shape: str, sites: int, folder: str) -> dict[str, float]:
    command = [sys.executable, __file__, action, shape, str(sites), folder]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def contents(folder: str) -> str:
    """A host parses each different op once, and loads each different cubin once."""
    ops = [*bundle.ops(bundle.read(ks.load(Path(folder, "model")).onnx_path)[0]).values()]
    cubins = {binary["digest"] for op in set(ops) for binary in op.summary()["binaries"]}
    return f"{len(ops)} nodes, {len(set(ops))} ops, {len(cubins)} cubins"


def measure() -> Iterator[Row]:
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
            for action in ("export", "load"):
                runs = [
                    [in_new_process(action, shape, *pair) for pair in ((FEW, few), (MANY, many))]
                    for _ in range(ROUNDS)
                ]
                for unit in runs[0][0]:
                    small, large = (median(run[i][unit] for run in runs) for i in range(2))
                    peer = f"{MANY // FEW} x those of {FEW} sites"
                    yield Row(f"{action}, {shape}", large, peer, small * MANY / FEW, unit, 1.1)
            print(f"{shape}: {contents(many)}")


if __name__ == "__main__":
    if len(sys.argv) == 5:
        action = {"export": export, "load": load}[sys.argv[1]]
        print(json.dumps(action(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))))
    else:
        show(measure())
