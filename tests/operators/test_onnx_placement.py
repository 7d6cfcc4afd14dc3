"""Which operators of a model stay ONNX nodes, and how the rest are gathered into kernship nodes."""

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from support import ROWS, agree, dim, export, node_ops, node_types
from torch import nn

import kernship as ks


def computing(compiled):
    """The types of the nodes that compute on tensors, after the check of the inputs."""
    moving = {"Shape", "Squeeze", "Unsqueeze", "Concat", "Reshape", "Transpose", "Identity"}
    return [kind for kind in node_types(compiled)[1:] if kind not in moving]


def test_a_convolutional_network_stays_onnx(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(4, 2), nn.Softmax(1)),
    ).to(device)
    compiled = export("model", model.eval(), torch.randn(2, 3, 5, 5), dynamic_shapes=ROWS)
    expected = ["Conv", "BatchNormalization", "Relu", "GlobalAveragePool", "MatMul", "Sum"]
    assert computing(compiled) == [*expected, "Softmax"]
    agree(compiled, model, torch.randn(3, 3, 5, 5), device=device, tolerance=2e-3)


def test_a_norm_and_a_gate_are_one_kernel_each(device):
    gate, up, down = (nn.Linear(8, 8, bias=False).to(device, torch.float16) for _ in range(3))
    weight = torch.randn(8, device=device).half()

    def model(x):
        wide = x.float()
        x = weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).half()
        return down(F.silu(gate(x)) * up(x))

    compiled = ks.compile(model, (torch.randn(4, 8).half(),), backends=["onnx"])
    assert computing(compiled) == ["Op", "MatMul", "MatMul", "Op", "MatMul"]
    assert [len(op.summary()["variants"][0]["steps"]) for op in node_ops(compiled)] == [1, 1]
    agree(compiled, model, torch.randn(4, 8).half(), device=device, tolerance=4e-3)


def test_a_cache_is_updated_in_place(device):
    project = nn.Linear(4, 4).to(device)

    def model(x, position, cache):
        return project(cache.index_copy_(0, position, project(x)))

    inputs = (torch.randn(2, 4), torch.tensor([5, 1]), torch.randn(8, 4))
    compiled = export("model", model, *inputs)
    assert not compiled.notes
    (op,) = node_ops(compiled)
    assert len(op.summary()["variants"][0]["steps"]) == 1
    agree(compiled, model, *inputs, device=device)


def test_paths_that_differ_around_a_product_share_it(device):
    layer = nn.Linear(4, 4).to(device)

    def model(x, y):
        return layer(x.relu()).tanh() if len(x) > 2 else layer(y)[: len(x)]

    inputs = (torch.randn(3, 4), torch.randn(2, 4))
    compiled = export("model", model, *inputs, dynamic_shapes=(*ROWS, None))
    assert "If" not in node_types(compiled)
    assert node_types(compiled).count("MatMul") == 1
    for rows in (1, 2, 5):
        agree(compiled, model, torch.randn(rows, 4), inputs[1], device=device)


def depth(graph):
    inner = (a.as_graph() for n in graph if n.op_type == "If" for a in n.attributes.values())
    return max((1 + depth(side) for side in inner), default=0)


def test_paths_that_differ_in_products_nest_shallowly(device):
    weight = torch.randn(4, 4, device=device) / 2

    def model(x):
        for _ in range(len(x)):
            x = x @ weight
        return x

    compiled = export("model", model, torch.randn(2, 4), dynamic_shapes=({0: dim("n", 9)},))
    assert depth(ir.load(compiled.onnx_path).graph) == 4
    assert any("If node" in note for note in compiled.notes)
    for rows in range(1, 10):
        agree(compiled, model, torch.randn(rows, 4), device=device, tolerance=1e-4)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.uint32, torch.float8_e5m2, torch.float32], ids=str
)
def test_views_of_inputs_and_weights_in_any_dtype(device, dtype):
    weight = torch.arange(12).view(3, 4).to(dtype).to(device).T

    def model(x):
        views = x.T, x.diagonal(), x[:, 1:].view(torch.uint8), x.new_ones(len(x)), weight[1:]
        return [view.contiguous() for view in views]

    x = torch.arange(8).view(2, 4).to(dtype).to(device)
    compiled = export("model", model, x, dynamic_shapes=({0: dim("n", 3, low=2)},))
    for actual, expected in zip(compiled(x), model(x), strict=True):
        assert actual.dtype == expected.dtype
        assert actual.view(torch.uint8).tolist() == expected.view(torch.uint8).tolist()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_length(device, layer):
    model = layer(4, 3, batch_first=True).eval().to(device)
    shapes = ({0: dim("batch"), 1: dim("length", 4096)},)
    compiled = export("model", model, torch.randn(2, 5, 4), dynamic_shapes=shapes)
    assert "If" not in node_types(compiled)
    for sizes in ((1, 1), (3, 100)):
        agree(compiled, model, torch.randn(*sizes, 4), device=device, tolerance=2e-3)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(4, 3, proj_size=2, bidirectional=True),
        lambda: nn.GRU(4, 3, batch_first=True).double(),
    ],
    ids=["projection", "float64"],
)
def test_a_recurrent_layer_off_the_list_is_unrolled(device, layer):
    model = layer().eval().to(device)
    x = torch.randn(2, 2, 4, dtype=model.weight_ih_l0.dtype)
    agree(export("model", model, x), model, x, device=device, tolerance=2e-3)


def test_products_off_the_list_run_in_a_node(device):
    def model(x):
        return torch.einsum("ii,ij->j", x, x), torch.einsum("ij->j", x), x.addmm(x, x, alpha=0)

    compiled = export("model", model, torch.randn(3, 3))
    assert computing(compiled) == ["Op"]
    agree(compiled, model, torch.randn(3, 3), device=device)


RUN_TIME_FLOATS = {
    "where": lambda x, s: (torch.where(x > 0, s, x.half()), torch.where(x > 0, 1, s)),
    "arithmetic": lambda x, s: (s / x, s - x, x.masked_fill(x > 0, s)),
    "others": lambda x, s: (x // s, x.lerp(-x, s), torch.xlogy(s, x)),
}


@pytest.mark.parametrize("name", RUN_TIME_FLOATS)
def test_a_float_argument_varies(device, name):
    model, x = RUN_TIME_FLOATS[name], torch.randn(4, 4)
    agree(export("model", model, x, 0.5), model, x, 0.75, device=device)


def test_a_quantised_model(device):
    from torch.ao.quantization.fx._decomposed import quantized_decomposed_lib  # noqa: F401

    def model(x):
        operators, grid = torch.ops.quantized_decomposed, (0.25, 3, -128, 127, torch.int8)
        return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *grid), *grid)

    x = torch.tensor([0.3, -0.9, 100], device=device)
    assert export("model", model, x)(x).tolist() == [0.25, -1, 31]


def test_an_argument_that_is_written_and_returned_is_not_copied(device):
    compiled = export("model", lambda x: x.mul_(2), torch.ones(4))
    assert not compiled.notes
    agree(compiled, lambda x: x.mul_(2), torch.randn(4), device=device)


def test_a_model_with_no_tensor_among_its_results(device):
    x = torch.ones(2, device=device)
    assert export("model", lambda x: None, x)(x) is None


def test_a_transposed_convolution_whose_result_may_be_empty(device):
    weight = torch.randn(1, 1, 2, device=device)

    def model(x):
        return F.conv_transpose1d(x, weight, stride=2, padding=1)

    compiled = export("model", model, torch.randn(1, 1, 3), dynamic_shapes=({2: dim("n")},))
    assert "ConvTranspose" not in node_types(compiled)
    agree(compiled, model, torch.randn(1, 1, 4), device=device, tolerance=2e-3)


def test_a_determinant(device):
    x = torch.tensor([[1.0, 2], [3, 4]], device=device)
    assert export("model", torch.det, x)(x).item() == pytest.approx(-2)


def test_operators_on_constants_alone(device):
    weight = torch.randn(4, 4, device=device)

    def model(x):
        return weight.cumsum(0) @ weight.T, torch.arange(3, device=x.device), weight.relu()

    agree(export("model", model, torch.randn(2)), model, torch.randn(2), device=device)


def test_an_assertion_that_no_result_needs_still_runs(emulated):
    weight = torch.ones(2, 2)

    def model(x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x @ weight

    compiled = export("model", model, torch.ones(2))
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(ks.Error, match="x must be positive"):
        compiled(-torch.ones(2))


def test_equal_steps_are_compiled_for_each_architecture(emulated):
    def model(q):
        return F.scaled_dot_product_attention(q, q, q)

    q = torch.randn(1, 1, 1, 32)
    compiled = export("model", model, q, archs=["sm_80", "sm_90"])
    for arch in ("sm_80", "sm_90"):
        with ks.emulate(arch):
            torch.testing.assert_close(ks.load(compiled.out_dir)(q), q)
