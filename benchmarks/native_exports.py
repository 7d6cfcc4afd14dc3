"""Native exports of stock models: loading one in a new process, and calls from Python and C.

    python benchmarks/native_exports.py [MODEL...]

EXPORT_CALL names the program that is built from export_call.cpp.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from models import BATCH_OF_ONE, Contestant, check, side_by_side, wait_for_turn

import kernship as ks

# The clock starts once PyTorch is imported and has opened the GPU.
LOAD = """
import pathlib, statistics, sys, time, torch
folder = pathlib.Path(sys.argv[1])
inputs = torch.load(folder.parent / "inputs.pt")
torch.cuda.synchronize()
began = time.perf_counter()
import kernship as ks
compiled = ks.load(folder)
compiled(*inputs)
torch.cuda.synchronize()
print(f"ks.load and a first run: {time.perf_counter() - began:.2f} s")
hosts = []
for _ in range(100):
    began = time.perf_counter()
    compiled(*inputs)
    hosts.append(time.perf_counter() - began)
    torch.cuda.synchronize()
print(f"host time of a call from Python: {statistics.median(hosts) * 1e6:.1f} us")
import safetensors.torch
began = time.perf_counter()
safetensors.torch.load_file(next(folder.glob("*.safetensors")), "cuda")
torch.cuda.synchronize()
print(f"reading the weights alone, with safetensors: {time.perf_counter() - began:.2f} s")
"""


def measure(name: str, scratch: Path) -> None:
    workload, folder = BATCH_OF_ONE[name](), scratch / "export"
    module = workload.make()
    began = time.perf_counter()
    compiled = ks.compile(module, workload.inputs, name, ["native"], out_dir=folder)
    seconds = time.perf_counter() - began
    eager = Contestant(workload, lambda module: module)
    check({name: compiled(*workload.inputs)[0].cpu().float()}, eager.first_result)
    torch.save(workload.inputs, scratch / "inputs.pt")
    wait_for_turn()
    print(f"{name}\nexport: {seconds:.0f} s", flush=True)
    subprocess.run([sys.executable, "-c", LOAD, folder], check=True)
    subprocess.run([os.environ["EXPORT_CALL"], folder], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--alone"]:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            measure(sys.argv[2], Path(scratch))
    else:
        sys.exit(side_by_side(__file__, sys.argv[1:] or [*BATCH_OF_ONE]))
