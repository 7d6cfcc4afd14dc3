"""Time to export a model of eight kernel launches, against AOTInductor.

Each export runs in a new process with empty caches. The clock starts once torch and triton are
imported and the model is on the GPU, so it counts whatever each tool imports for itself.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import triton
import triton.language as tl
from report import Row, show

WIDTH = 1024


@triton.jit
def layer_kernel(x, weight, y, rows, KIND: tl.constexpr, WIDTH: tl.constexpr):
    """Each KIND is a different kernel, so no launch gets another's binary from a cache."""
    row = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    v = tl.load(x + row * WIDTH + column, row < rows, 0.0)
    if KIND % 4 == 0:
        v *= tl.rsqrt(tl.sum(v * v, 1, keep_dims=True) / WIDTH + 1e-6)
    elif KIND % 4 == 1:
        v *= tl.sigmoid(v)
    elif KIND % 4 == 2:
        v = tl.exp(v - tl.max(v, 1, keep_dims=True))
        v /= tl.sum(v, 1, keep_dims=True)
    else:
        v -= tl.sum(v, 1, keep_dims=True) / WIDTH
    tl.store(y + row * WIDTH + column, v * tl.load(weight + column) + KIND, row < rows)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.rand(WIDTH) for _ in range(8))
        self.linears = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for kind, weight in enumerate(self.weights):
            y, rows = torch.empty_like(x), x.shape[0]
            layer_kernel[(triton.cdiv(rows, 2),)](x, weight, y, rows, KIND=kind, WIDTH=WIDTH)
            x = self.linears[kind // 2](y) if kind % 2 else y
        return x


def export(tool: str, folder: Path) -> float:
    model, x = Model().cuda().eval(), torch.randn(64, WIDTH, device="cuda")
    began = time.perf_counter()
    shapes = ({0: torch.export.Dim("rows", min=2, max=8192)},)
    if tool == "kernship":
        import kernship as ks

        run = ks.compile(model, (x,), backends=["onnx"], dynamic_shapes=shapes, out_dir=folder)
        took = time.perf_counter() - began
    else:
        from torch import _inductor

        program = torch.export.export(model, (x,), dynamic_shapes=shapes, strict=True)
        path = _inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
        took = time.perf_counter() - began
        run = _inductor.aoti_load_package(path)
    torch.testing.assert_close(run(x[:33]), model(x[:33]), rtol=1e-3, atol=1e-3)
    return took


def cold(tool: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "KERNSHIP_CACHE_DIR")
        caches = {name: f"{folder}/{name}" for name in names} | {"TMPDIR": folder}
        command = [sys.executable, __file__, tool, folder]
        return float(subprocess.check_output(command, env=os.environ | caches).split()[-1])


def measure() -> Iterator[Row]:
    before, theirs, after = (cold(tool) for tool in ("kernship", "aotinductor", "kernship"))
    yield Row("export of eight launches", max(before, after), "AOTInductor", theirs, "s", 1 / 5)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        with torch.no_grad():
            print(export(sys.argv[1], Path(sys.argv[2])))
    else:
        show(measure())
