"""Calls for which Inductor or PyTorch's Python forms differ from eager, with the right values."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ROWS, agree, dim, export, node_types

import kernship as ks

INF, NAN = math.inf, math.nan
T = torch.tensor
F64 = torch.float64
ORDER = T([[1, 2, 0]])


def masked(value, dtype):
    return lambda x: x.masked_fill(x > 1, value).to(dtype)


def image_at(*points, **options):
    grid = T(points).view(1, 1, -1, 2)
    return lambda x, grid: F.grid_sample(x, grid, **options).flatten(), [
        T([[[[1.0, 2, 3, 4]]]]),
        grid,
    ]


# Each is a function, its inputs, and its result on CUDA, bit for bit.
CALLS = {
    "norm_of_one_column": (lambda x: x.norm(dim=-1), [T([[-3.0], [2]])], T([3.0, 2])),
    "vector_norm_of_one_row": (
        lambda x: torch.linalg.vector_norm(x, 3, (-2,)),
        [T([[-3.0, 2]])],
        T([3.0, 2]),
    ),
    "distance_in_one_dimension": (
        lambda x: F.pairwise_distance(x, -x, eps=0),
        [T([[-3.0], [2]])],
        T([6.0, 4]),
    ),
    "argmax_of_a_transposed_result": (
        lambda x: torch.stack([(x.T + 1).argmax(), x.T.abs().argmin(keepdim=True)[0, 0]]),
        [T([[3.0, 99, *range(4, 12)], [2, 2, 0, *range(4, 11)]])],
        T([2, 5]),
    ),
    "clamp_of_a_constant_nan": (
        lambda x: torch.full_like(x, NAN).clamp(0, 1),
        [T([1.0])],
        T([NAN]),
    ),
    "float16_remainder_rounds_its_number": (
        lambda x: x % 0.1,
        [T([0.5]).half()],
        T([2.0**-13]).half(),
    ),
    "float16_isin": (lambda x: torch.isin(x, 0.1), [T([0.1, 1]).half()], T([True, False])),
    "mask_as_bytes_and_back": (
        lambda x: (1 - (x > 0).view(torch.uint8)).view(torch.bool),
        [T([1.0, -1])],
        T([False, True]),
    ),
    "fake_quantisation": (
        lambda x, scale, zero: torch.stack(
            [
                torch.fake_quantize_per_tensor_affine(x, 0.5, 1, 0, 7),
                torch.fake_quantize_per_tensor_affine(x, scale[0], zero[0], 0, 7),
                torch.fake_quantize_per_channel_affine(x, scale, zero, 0, 0, 7),
            ]
        ),
        [T([1.1, 9]), T([0.5, 1]), T([1, 0]).int()],
        T([[1.0, 3], [1, 3], [1, 7]]),
    ),
    "maximum_of_constant_masks": (
        lambda x: torch.maximum(torch.zeros_like(x), torch.ones_like(x)),
        [T([False])],
        T([True]),
    ),
    "float64_padding": (
        lambda x: F.pad(x, (1, 0), value=0.1),
        [T([2], dtype=F64)],
        T([0.1, 2], dtype=F64),
    ),
    "padding_with_negative_zero": (
        lambda x: 1 / F.pad(x, (1, 0), value=-0.0),
        [T([2.0])],
        T([-INF, 0.5]),
    ),
    "scatter_of_a_mask": (
        lambda x, order: x.scatter(1, order, x),
        [T([[True, False, False]]), ORDER],
        T([[False, True, False]]),
    ),
    "inverse_permutation": (
        lambda order: torch.empty_like(order).scatter_(1, order, torch.arange(3)[None].to(order)),
        [ORDER],
        T([[2, 0, 1]]),
    ),
    "constant_infinity_to_int32": (
        masked(INF, torch.int32),
        [T([1.0, 2])],
        T([1, 2**31 - 1]).int(),
    ),
    "constant_infinity_to_int64": (masked(-INF, torch.int64), [T([1.0, 2])], T([1, -(2**63)])),
    "constant_infinity_to_uint64": (
        lambda x: masked(INF, torch.uint64)(x).view(torch.int64),
        [T([-1.0, 1, 2])],
        T([0, 1, -1]),
    ),
    "constant_nan_to_int16": (masked(NAN, torch.int16), [T([1.0, 2])], T([1, 0]).short()),
    "softshrink_gives_positive_zero": (
        lambda x: 1 / F.softshrink(x),
        [T([-0.25, -2.5, NAN])],
        T([INF, -0.5, NAN]),
    ),
    "integer_linspace_cuts_its_ends_first": (
        lambda x: torch.linspace(4.75, 0, 9, dtype=x.dtype, device=x.device),
        [T([0])],
        T([4, 3, 3, 2, 2, 1, 1, 0, 0]),
    ),
    "integer_logspace": (
        lambda x: torch.cat(
            [torch.logspace(1, 3, n, 5, dtype=x.dtype, device=x.device) for n in (1, 3)]
        ),
        [T([0])],
        T([5, 5, 25, 125]),
    ),
    "complex_logspace_to_infinity": (
        lambda x: torch.logspace(0, x, 4, dtype=torch.complex64, device=x.device).isnan(),
        [T(-INF)],
        T([True] * 4),
    ),
    "window_of_only_padding": (
        lambda x: F.max_pool1d(x, 2, padding=1, dilation=2, return_indices=True)[1],
        [T([[5.0]])],
        T([[1]]),
    ),
    "sampling_at_nan": (*image_at([NAN, 0], [1.0, 0], align_corners=True), T([NAN, 4])),
    "renorm_spreads_a_complex_nan": (
        lambda z: z.renorm(2, 0, 1).imag,
        [T([[complex(NAN, 1)]])],
        T([[NAN]]),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_exact_value(device, kind, name):
    function, inputs, expected = CALLS[name]
    inputs = [tensor.to(device) for tensor in inputs]
    actual = export(kind, function, *inputs)(*inputs)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.float32, F64])
def test_evenly_spaced_values_have_the_bits_of_eager(dtype):
    """Models pick frames with `linspace(...).long()`, where one bit changes the frame."""

    def function(x):
        return torch.linspace(0, 299, x.shape[0], dtype=dtype, device=x.device)

    run = export("op", function, torch.ones(8, device="cuda"), dynamic_shapes=ROWS)
    for count in range(1, 65):
        agree(run, function, torch.ones(count), device="cuda", tolerance=0)


def test_the_incomplete_gamma_function_of_a_subnormal(device):
    """Eager gives 0 here, so an export fails its check."""
    a = T([1e-310], dtype=F64, device=device)
    assert ks.jit(lambda a: torch.igamma(a, a + 0.5))(a).item() == pytest.approx(1, abs=1e-12)


def test_a_varying_divisor_is_not_rounded_to_float16(device):
    x, divide = T([0.5, 1.0], dtype=torch.float16, device=device), ks.jit(lambda x, s: x // s)
    assert [divide(x, s).tolist() for s in (0.3, 0.1)] == [[1, 3], [4, 9]]


def test_scans_of_bytes_with_a_dynamic_length(device):
    def function(x):
        return *x.cummax(0), x.cumsum(0, dtype=torch.uint8)

    x = T([3, 200, 7, 255, 1], dtype=torch.uint8)
    agree(export("op", function, x[:3], dynamic_shapes=ROWS), function, x, device=device)


def test_a_ratio_of_sizes_keeps_float64(device, kind):
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=1.0)

    def inputs(rows):
        return torch.randn(rows, 2, dtype=F64), torch.zeros(2, dtype=F64), torch.ones(2, dtype=F64)

    shapes = ({0: dim("rows", low=2)}, None, None)
    run = export(kind, function, *inputs(5), dynamic_shapes=shapes)
    agree(run, function, *inputs(7), device=device, tolerance=1e-12)


def test_a_bias_brings_a_float16_product_back_into_range(device):
    held = torch.full((8,), -1024, dtype=torch.float16, device=device)

    def function(x, weight, bias):
        everywhere = (
            F.linear(x, weight, bias),
            F.linear(x[0], weight, bias),
            F.linear(x, weight, held),
            torch.addmm(bias, x[0], weight.T),
        )
        if device != "cpu":  # eager overflows in the others there, and export reports that
            return everywhere
        batched = weight.T.expand(x.shape[0], -1, -1)
        return *everywhere, torch.addmv(bias, x[0], weight[0]), torch.baddbmm(bias, x, batched)

    def inputs(batch):
        shapes_and_values = (((batch, 8, 8), 64), ((8, 8), 128), ((8,), -1024))
        return [torch.full(*each, dtype=torch.float16, device=device) for each in shapes_and_values]

    run = export("model", function, *inputs(2), dynamic_shapes=(*ROWS, None, None))
    assert {value for y in run(*inputs(3)) for value in y.unique().tolist()} == {2**16 - 1024}


def test_a_layer_with_a_small_bias_stays_in_float16():
    layer = torch.nn.Linear(8, 8).half()
    compiled = ks.compile(layer, (torch.ones(2, 8).half(),), backends=["onnx"], archs=["sm_90"])
    assert "MatMul" in node_types(compiled)
    assert "Cast" not in node_types(compiled)


def test_products_of_empty_tensors(device):
    """ONNX Runtime divides by an axis that a Transpose has moved, and PyTorch by a folded one."""

    def function(tokens, square, matrix):
        return tokens.transpose(0, 1) @ tokens.permute(1, 2, 0), square @ matrix

    def inputs(n):
        return torch.randn(n, 2, 4), torch.randn(n, n, 4), torch.randn(4, 5)

    n = dim("n", low=0)
    run = export("model", function, *inputs(3), dynamic_shapes=({0: n}, {0: n, 1: n}, None))
    for size in (0, 1, 4):
        agree(run, function, *inputs(size), device=device)


def test_a_product_over_nothing_with_a_transposed_factor(device):
    inputs = torch.ones(2, 3, 0), torch.ones(2, 3, 0)
    agree(
        export("model", lambda a, b: a @ b.mT, *inputs),
        lambda a, b: a @ b.mT,
        *inputs,
        device=device,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "scale"), [("nearest", 2.1), ("nearest", 0.7), ("bilinear", 1.1)])
def test_odd_scales_pick_the_pixels_of_cuda(mode, scale):
    """The CPU picks others."""

    def function(x):
        return F.interpolate(x, scale_factor=scale, mode=mode)

    for size in (3, 10, 30):
        x = torch.randn(1, 2, size, 2 * size, device="cuda")
        agree(export("op", function, x), function, x, device="cuda")
