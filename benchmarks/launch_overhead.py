"""Host time of the C call against a bare driver launch of the same kernel."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import triton
import triton.language as tl
from report import Row, show

import kernship as ks


@triton.jit
def add_kernel(x, y, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + index, index < count) + tl.load(y + index, index < count)
    tl.store(out + index, total, index < count)


def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), BLOCK=1024)
    return out


def measure() -> Iterator[Row]:
    x, y = torch.randn(2, 4096, device="cuda")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ks.capture(add, (x, y), dynamic_shapes=True).save(folder / "add.ksop")
        eager = add_kernel[(4,)](x, y, torch.empty_like(x), 4096, BLOCK=1024)
        (folder / "add.cubin").write_bytes(eager.asm["cubin"])
        settings = [f"-Dkernship_DIR={ks.cmake_dir()}", "-DCMAKE_BUILD_TYPE=Release"]
        for command in (
            ["cmake", "-S", Path(__file__).parent, "-B", folder, *settings],
            ["cmake", "--build", folder],
            [folder / "launch_overhead", folder / "add.ksop", folder / "add.cubin"],
        ):
            printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for line in printed.splitlines():
        what, ours, bare = line.split(",")
        yield Row(f"ks_run, {what}", float(ours), "cuLaunchKernelEx", float(bare), "us", 1.10)


if __name__ == "__main__":
    show(measure())
