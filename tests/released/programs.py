"""What the stored files were made from. Run it with a new folder to store a new format's files."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch

import kernship as ks
from kernship.serving import bundle

SOURCE = """
#include <cuda.h>
extern "C" __global__ void axpy(const float* x, float* y, float a, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void described(const __grid_constant__ CUtensorMap map, short tag) {}
"""
WIDTH = 20


def axpy(x, y, a):
    launch, n = ks.cuda(SOURCE, "axpy"), x.numel()
    ks.first_of(
        launch[n // 32, 32].case(x, y, a, n, multiple_of={3: 32}),
        launch[(n + 7) // 8, 8].case(x, y, a, n),
    )
    return y


def reference_axpy(x, y, a):
    return y.add_(a * x)


def wrapper(x, total, a, axpy=axpy):
    """Two variants, a temporary, a fill, a copy, a written input and a view among the results."""
    scaled = axpy(x, torch.zeros_like(x), a)
    if len(x) > 4:
        axpy(x, scaled, len(x) ** -0.5)
    axpy(scaled[-1], total, 1.0)
    return {"sum": axpy(scaled, x.clone(), 1.0), "tail": total[2:]}


def tiled(x, tag):
    tiles = ks.tensor_map(x, (8, 32), swizzle=128, read_only=True)
    ks.cuda(SOURCE, "described", archs="sm_90")[(len(x), 2), 64](
        tiles, tag, cluster=(1, 2), shared_bytes=65536, pdl=True
    )


class Model(torch.nn.Module):
    """Outside weights, state, a run-time scalar, and a branch among ordinary operators."""

    def __init__(self, axpy=axpy):
        super().__init__()
        self.axpy = axpy
        self.register_buffer("weight", torch.arange(WIDTH**2).reshape(WIDTH, -1) % 7 / 7.0)
        self.register_buffer("total", torch.ones(WIDTH))

    def forward(self, x, a):
        y = x @ self.weight
        self.axpy(y[0], self.total, a)
        return (y.relu() if len(x) > 4 else y.tanh()) + self.total


class Products(Model):
    """The model from format 2 on. It needs no generated kernel on either back end.

    ONNX reads one weight from the native op's file, and has its own copy of the transposed one.
    """

    def __init__(self, axpy=axpy):
        super().__init__(axpy)
        self.register_buffer("turned", (self.weight - 0.5).T)

    def forward(self, x, a):
        y = x @ self.weight @ self.turned
        self.axpy(y[0], self.total, a)
        return y, self.total.clone()


def store(folder):
    rows, x = {0: torch.export.Dim("rows", min=1, max=64)}, torch.ones(3, WIDTH)
    folder.mkdir(exist_ok=True)
    op = ks.capture(wrapper, (x, torch.ones(WIDTH), 2.0), (rows, None, None), "sm_90")
    op.save(folder / "wrapper.ksop")
    tag = torch.export.Dim("tag", min=0, max=1000)
    ks.capture(tiled, (torch.ones(16, 32), 5), (rows, tag), "sm_90").save(folder / "tiled.ksop")
    bundle._INLINE_BYTES = 0
    with tempfile.TemporaryDirectory() as out:
        options = {"dynamic_shapes": (rows, None), "archs": "sm_90", "out_dir": out}
        ks.compile(Products(), (x, 2.0), "model", ["native", "onnx"], **options)
        shutil.copytree(out, folder / "model", ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(Path(__file__).parents[2] / "src/op/op.fbs", folder)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
