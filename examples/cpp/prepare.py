"""Write the files that run_op and run_model read: python examples/cpp/prepare.py FOLDER"""

import contextlib
import sys
from pathlib import Path

import torch

import kernship as ks

sys.path.insert(0, str(Path(__file__).parents[1]))
from transformer_block import build, rmsnorm


def main(folder: Path) -> None:
    archs = ["sm_80", "sm_90"]
    rows = torch.export.Dim("rows", min=1, max=65536)
    example = (torch.randn(8, 200), torch.randn(200), 1e-6)
    ks.capture(rmsnorm, example, {"x": {0: rows}}, archs).save(folder / "rmsnorm.ksop")

    model, inputs, dynamic_shapes = build()
    ks.compile(model, inputs, "block", dynamic_shapes=dynamic_shapes, archs=archs, out_dir=folder)
    x, on_gpu = torch.randn(3, 37, 128), torch.cuda.is_available()
    with contextlib.nullcontext() if on_gpu else ks.emulate(), torch.no_grad():
        expected = model.cuda()(x.cuda()).cpu() if on_gpu else model(x)
    x.numpy().tofile(folder / "input.bin")
    expected.numpy().tofile(folder / "expected.bin")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
