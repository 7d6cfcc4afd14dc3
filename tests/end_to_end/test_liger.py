import pytest
import torch
from liger_kernel import ops
from support import agree, dim, export

ROWS = {0: dim("rows", 65536)}


def randn(*sizes):
    return torch.randn(sizes).bfloat16()


def rms_norm(x, weight):
    return ops.LigerRMSNormFunction.apply(x, weight, 1e-6)


def layer_norm(x, weight, bias):
    return ops.LigerLayerNormFunction.apply(x, weight, bias, 1e-6)


# The function, its width, how many inputs have rows and how many do not, and large row counts.
LAYERS = {
    "rms_norm": (rms_norm, 4096, 1, 1, [4097]),
    "narrow_rms_norm": (rms_norm, 128, 1, 1, [32767, 32768, 40001]),
    "layer_norm": (layer_norm, 1000, 1, 2, [4097]),
    "swiglu": (lambda a, b: ops.LigerSiLUMulFunction.apply(a, b), 1536, 2, 0, [4097]),
    "geglu": (lambda a, b: ops.LigerGELUMulFunction.apply(a, b), 1536, 2, 0, [4097]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(device, kind, name):
    function, width, varying, fixed, large = LAYERS[name]

    def inputs(rows):
        return [
            *(randn(rows, width) for _ in range(varying)),
            *(randn(width) for _ in range(fixed)),
        ]

    run = export(kind, function, *inputs(8), dynamic_shapes=[ROWS] * varying + [None] * fixed)
    for rows in (1, 5, *(large if device == "cuda" else ())):
        agree(run, function, *inputs(rows), device=device, tolerance=0)


def test_rope(device, kind):
    def rope(q, k, cos, sin):
        return ops.LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    def inputs(batch, length):
        return (
            randn(batch, length, 9, 64),
            randn(batch, length, 3, 64),
            randn(1, length, 64),
            randn(1, length, 64),
        )

    batch, length = dim("batch"), dim("length", 8192)
    shapes = [{0: batch, 1: length}] * 2 + [{1: length}] * 2
    run = export(kind, rope, *inputs(2, 8), dynamic_shapes=shapes)
    for sizes in ((1, 1), (3, 1), (1, 7), *[(5, 1001)] * (device == "cuda")):
        agree(run, rope, *inputs(*sizes), device=device, tolerance=0)
