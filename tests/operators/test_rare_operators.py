"""Calls that PyTorch's OpInfo samples do not make: windows, prims, and floats that vary."""

import pytest
import torch
import torch.nn.functional as F
from builtin_support import awkward
from support import agree, compile_onnx, export

prims = torch.ops.prims


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_windows(device, dtype):
    def windows(x):
        options = {"dtype": x.dtype, "device": x.device}
        made = [torch.hamming_window(9, False, 0.6, 0.3, **options)]
        for window in (torch.hann_window, torch.hamming_window, torch.blackman_window):
            made += [window(length, **options) for length in (0, 1, 40)]
            made.append(window(7, periodic=False, **options))
        return x * torch.cat(made)

    x = torch.ones(1, dtype=dtype, device=device)
    tolerance = 4 * torch.finfo(dtype).eps
    agree(compile_onnx(windows, (x,)), windows, x, device=device, tolerance=tolerance)


def test_prims(device):
    def function(x):
        return prims.where(x > 0, prims.mul(prims.floor(x), 2.0), prims.pow(x, prims.round(x)))

    x = awkward((64,)).to(device)
    agree(compile_onnx(function, (x,)), function, x, device=device)


def with_a_float(x, index, s):
    boundaries = torch.arange(-2, 3, device=x.device).to(x.dtype)
    return (
        *(F.threshold(x, s, 3.0), F.threshold(x.clone(), 1.0, s, inplace=True), F.hardshrink(x, s)),
        *(x.index_fill(1, index, s), torch.bucketize(s, boundaries, right=True)),
        *(torch.isin(x, s), torch.isin(s, x), torch.isin(s, x, invert=True)),
    )


def test_a_float_stays_variable(device, kind):
    x, index = awkward((4, 16)).to(device), torch.tensor([1, -2], device=device)
    x[0, 0] = 1.0
    exported = export(kind, with_a_float, x, index, 0.5)
    for s in (1.0, -0.3, torch.inf):
        agree(exported, with_a_float, x, index, s, device=device, tolerance=0)
