import pytest
import torch
import torch.nn.functional as F
from support import compile_onnx, dim

import kernship as ks
from kernship import kernels
from kernship.kernels._shared.hopper import matmul_cases as cases
from kernship.kernels._shared.row_cases import assert_rounded

X, W = torch.ones(3, 16).bfloat16(), torch.ones(6, 16).bfloat16()
BAD = {
    "x must be torch.bfloat16 or torch.float16": lambda: kernels.gemm(X.float(), W.float()),
    "weight must be torch.bfloat16": lambda: kernels.gemm(X, W.half()),
    "weight must have 2 dimensions": lambda: kernels.gemm(X, W[0]),
    "weight must have shape": lambda: kernels.gemm(X, W[:, :8]),
    "bias must have shape": lambda: kernels.gemm(X, W, W[0]),
    "last dimension of x must be from 1": lambda: kernels.gemm(X[:, :0], W[:, :0]),
    "as many rows of values as of gates": lambda: kernels.gemm_swiglu(X, W[:5]),
    r"needs address\(x\) % 16 == 0": lambda: kernels.gemm(X[:, 4:12], W[:, :8]),
}


@pytest.mark.parametrize("cause", BAD)
def test_refused(cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        BAD[cause]()


def test_another_gpu_is_refused_by_name():
    with ks.emulate("sm_80"), pytest.raises(ks.Error, match="written for sm_90a, not for sm_80"):
        kernels.gemm(X, W)


def test_one_export_serves_every_row_count(kind, hopper):
    weight, bias = cases.weights((256, 136)).to(hopper), torch.randn(256).bfloat16().to(hopper)
    example = torch.ones(2, 3, 136).bfloat16()
    shapes = ({0: dim("batch"), 1: dim("length", 4096)}, None, None)
    export = ks.capture if kind == "op" else compile_onnx
    layer = export(kernels.gemm, (example, weight, bias), dynamic_shapes=shapes, archs=["sm_90"])
    for outer in [(1, 1), (3, 11), (1, 127), (2, 101), (1, 511)]:
        x = torch.randn(*outer, 136).bfloat16().to(hopper)
        assert_rounded(layer(x, weight, bias), *cases.product(x, weight, bias))


def test_transposed_operands_and_a_lone_row(hopper):
    x, weight = (torch.randn(40, n, device=hopper).half().T for n in (24, 56))
    assert_rounded(kernels.gemm(x, weight), *cases.product(x, weight))
    assert_rounded(kernels.gemm(x[0], weight), *cases.product(x[0], weight))


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize("name", ["gemm", "gemm_swiglu"])
def test_a_nan_stays_in_its_row_and_column(name, rows, hopper):
    x, weight = (torch.randn(n, 80, device=hopper).bfloat16() for n in (rows, 272))
    x[2, 70] = weight[137, 0] = torch.nan
    x[:, 72:] = weight[:, 72:] = torch.nan
    y = getattr(kernels, name)(x[:, :72], weight[:, :72])
    expected = torch.zeros_like(y, dtype=torch.bool)
    expected[2] = expected[:, 137 % y.shape[1]] = True
    assert torch.equal(y.isnan(), expected)


def test_split_sums_are_the_same_in_every_run(hopper):
    x, weight = (torch.randn(n, 2048, device=hopper).half() for n in (4, 64))
    first = kernels.gemm(x, weight)
    assert all(torch.equal(kernels.gemm(x, weight), first) for _ in range(3))
    torch.testing.assert_close(first, F.linear(x.float(), weight.float()).half())
