import pytest
import torch
import torch.nn.functional as F
from support import compile_onnx, dim, node_types

import kernship as ks
from kernship import kernels
from kernship.kernels._shared.hopper import matmul_cases as cases
from kernship.kernels._shared.row_cases import assert_rounded
from kernship.kernels.moe.hopper import fused_moe

X, W, ENDS = torch.ones(3, 8).half(), torch.ones(2, 16, 8).half(), torch.ones(2).int()
DOWN, LOGITS = torch.ones(2, 8, 8).half(), torch.ones(3, 2)
BAD = {
    "x must have 2 dimensions": lambda: kernels.grouped_gemm(X[None], W, ENDS),
    "weights must have 3 dimensions": lambda: kernels.grouped_gemm(X, W[0], ENDS),
    "at least one group": lambda: kernels.grouped_gemm(X, W[:0], ENDS[:0]),
    "ends must be torch.int32": lambda: kernels.grouped_gemm(X, W, ENDS.long()),
    "ends must have shape": lambda: kernels.grouped_gemm(X, W, ENDS[:1]),
    "must be a multiple of 8": lambda: kernels.fused_moe(X[:, :4], LOGITS, W, DOWN, 1),
    "down must have shape": lambda: kernels.fused_moe(X, LOGITS, W, W, 1),
    "logits must have shape": lambda: kernels.fused_moe(X, LOGITS[:2], W, DOWN, 1),
    "top_k must be between": lambda: kernels.fused_moe(X, LOGITS, W, DOWN, 3),
}


@pytest.mark.parametrize("cause", BAD)
def test_refused(cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        BAD[cause]()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([7, 7, 30, 41], [7, 7, 30, 41]),
        ([-5, 50, 20, 2**31 - 1], [0, 50, 50, 90]),
        ([1000, -(2**31), 3, 4], [90, 90, 90, 90]),
    ],
)
def test_ends_are_clamped_and_later_rows_are_zeros(given, meant, hopper):
    x, weights = torch.randn(90, 72).half().to(hopper), torch.randn(4, 24, 72).half().to(hopper)
    x[meant[-1] :] = torch.nan
    y = kernels.grouped_gemm(x, weights, torch.tensor(given).int().to(hopper))
    for weight, begin, end in zip(weights, [0, *meant], meant, strict=False):
        assert_rounded(y[begin:end], *cases.product(x[begin:end], weight))
    assert (y[meant[-1] :] == 0).all()


def test_routing_keywords_reach_the_router(hopper):
    x, logits, up, down = (t.to(hopper) for t in fused_moe.prepare_data(5, 64, 32, 8).values())
    bias = torch.randn(8, device=hopper)
    routing = {"scoring": "sigmoid", "bias": bias, "groups": 4, "top_groups": 2, "scale": 2.5}
    weights, ids = kernels.moe_route(logits, 3, **routing)
    gate, value = torch.einsum("tw,tkiw->tki", x.float(), up[ids].float()).chunk(2, -1)
    expected = torch.einsum("tk,tki,tkwi->tw", weights, F.silu(gate) * value, down[ids].float())
    y = kernels.fused_moe(x, logits, up, down, 3, **routing)
    assert (y - expected).norm() < 0.01 * expected.norm()


def test_the_layer_is_one_node_for_any_token_count(hopper):
    def layer(x, logits, up, down):
        return kernels.fused_moe(x, logits, up, down, 2)

    tokens, example = {0: dim("tokens", 4096)}, fused_moe.prepare_data(5, 64, 32, 4)
    shapes = (tokens, tokens, None, None)
    compiled = compile_onnx(layer, (*example.values(),), dynamic_shapes=shapes, archs=["sm_90"])
    assert node_types(compiled) == ["Op", "Op"]  # the check of the inputs, and the layer
    for count in (1, 20, 99):
        data = {n: t.to(hopper) for n, t in fused_moe.prepare_data(count, 64, 32, 4).items()}
        fused_moe.check_correctness(data | {"out": compiled(*data.values())}, top_k=2)
