"""Export the example transformer block, and compare it with eager, natively and in ONNX Runtime."""

import argparse
import contextlib
import sys

import torch
from transformer_block import build

import kernship as ks

SHAPES = [(2, 8), (1, 1), (3, 1), (1, 37), (4, 33)]
TOLERANCE = 1e-4
RUNS = {
    "natively": {"backend": "native"},
    "in ONNX Runtime": {"backend": "onnx"},
    "in ONNX Runtime, as a CUDA graph": {"backend": "onnx", "cuda_graph": True},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="build/demo", help="the folder to export to")
    out_dir = parser.parse_args().out

    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    if on_gpu:
        print(f"Running on {torch.cuda.get_device_name()}, natively and in ONNX Runtime.")
    else:
        print("No GPU: running emulated, natively and with ONNX Runtime's CPU provider.")
    model, inputs, dynamic_shapes = build()
    model.to(device)
    worst = 0.0
    with contextlib.nullcontext() if on_gpu else ks.emulate(), torch.no_grad():
        compiled = ks.compile(
            model,
            inputs,
            "block",
            ["native", "onnx"],
            dynamic_shapes=dynamic_shapes,
            out_dir=out_dir,
        )
        print(f"Exported {compiled.op_path} and {compiled.onnx_path.name}")
        for batch, length in SHAPES:
            x = torch.randn(batch, length, 128, device=device)
            for how, options in RUNS.items():
                if "cuda_graph" in options and not on_gpu:
                    continue
                result = compiled.run((x,), **options)
                error = (result - model(x)).abs().max().nan_to_num(torch.inf).item()
                worst = max(worst, error)
                print(f"batch {batch}, length {length:2}: largest error {error:.1e} {how}")
    print("The export matches eager." if worst <= TOLERANCE else "The export DIFFERS from eager.")
    return 0 if worst <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
