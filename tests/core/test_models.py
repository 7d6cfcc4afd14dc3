"""Kernels among ordinary operators."""

import pytest
import torch
import torch.nn.functional as F
import transformer_block
from support import ROWS, agree, compile_onnx, dim, export, node_ops, node_types, refused_at
from torch import nn

from kernship import emulation
from kernship.testing.conformance.kernels import add_one, affine


def test_the_transformer_block(device):
    """It has a size branch, a transposed in-place kernel, and fewer copies at length 1."""
    model, inputs, shapes = transformer_block.build()
    compiled = compile_onnx(model.to(device), inputs, dynamic_shapes=shapes)
    assert "If" not in node_types(compiled)
    variants = [len(op.summary()["variants"]) for op in node_ops(compiled)]
    assert [count > 1 for count in variants] == [True, True, True, False]
    for batch, length in ((1, 1), (3, 1), (1, 63), (2, 32)):
        agree(compiled, model, torch.randn(batch, length, 128), device=device, tolerance=1e-4)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Sequential(nn.Conv1d(16, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(True))

    def forward(self, tokens):
        x = add_one(self.encoder(add_one(self.embedding(tokens))).contiguous())
        return self.head(x.transpose(1, 2)).mean(-1).log_softmax(-1)


def test_standard_layers(device):
    model = Layers().eval().to(device)
    shapes = ([dim("batch"), dim("length")],)
    compiled = export("model", model, torch.randint(10, (2, 5)), dynamic_shapes=shapes)
    assert "If" not in node_types(compiled)
    for sizes in ((1, 1), (3, 1), (1, 4), (2, 7)):
        agree(compiled, model, torch.randint(10, sizes), device=device, tolerance=2e-3)


OPERATORS = {
    "promotion": lambda x: (x.int() + 0.5, x > 0, (x > 0).sum(), x.half() * x, x.long() / 2, 2 - x),
    "half_scalars": lambda x: ((x.half() * 100) / 1e5, x.half() * 1e-6 * 1e4),
    "cat_stack": lambda x: (torch.cat([x, x[:1]]), torch.stack([x, -x], 1)),
    "arange": lambda x: x + torch.arange(len(x), device=x.device)[:, None],
    "index": lambda x: (x[torch.tensor([0, 0], device=x.device)], x[:, [2, 0]], x.flip(0)),
    "index_put": lambda x: x.index_copy(1, torch.tensor([1], device=x.device), x[:, :1]),
    "masks": lambda x: torch.where(x > 1, x, 0.0).masked_fill(x < 0.5, -torch.inf),
    "reductions": lambda x: (*x.max(1), x.var(1), x.cumsum(0), x.argmin(1), x.norm(dim=1)),
    "topk": lambda x: tuple(x.topk(2)),
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.softplus(x) + x.clamp(0, 1) ** 2,
    "norms": lambda x: F.layer_norm(x, [6]) + F.rms_norm(x, [6]) + F.normalize(x),
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x) + torch.einsum("ij->ji", x @ x.T),
    "pad_repeat": lambda x: (F.pad(x, (1, 2)), x.repeat(2, 1), x.repeat_interleave(2, 1)),
    "clamped_slice": lambda x: (x[:3].sum(0), x[-2:].exp(), x[1:] * 2),
    "dropout": lambda x: F.dropout(x, 0.5, training=False).type_as(x),
    "triangle": lambda x: (x @ x.T).tril() + torch.eye(len(x), device=x.device),
    "reinterprets": lambda x: x.round().view(torch.int32) + 1,
    "floor_division": lambda x: ((x * 9).long() // 4, (x * 9).long() % 4),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(device, name):
    def model(x):
        return OPERATORS[name](add_one(x))

    compiled = export("model", model, torch.randn(4, 6), dynamic_shapes=ROWS)
    assert "If" not in node_types(compiled)
    for rows in (1, 2, 7):
        agree(compiled, model, torch.randn(rows, 6), device=device, tolerance=2e-3)


@pytest.mark.gpu
def test_sizes_as_operands_allow_cuda_graphs():
    def model(x):
        return add_one(x)[-1] * len(x)

    compiled = export("model", model, torch.randn(4, 6), dynamic_shapes=ROWS)
    for rows in (3, 9, 3):
        x = torch.randn(rows, 6, device="cuda")
        torch.testing.assert_close(compiled.run((x,), cuda_graph=True), model(x))


def test_different_operators_by_size(device):
    def model(x, state):
        state += 1
        if len(x) > 8:
            return add_one(x.sin()) * state
        return affine(x, 2, 0).cos() if len(x) > 2 else x.exp()

    shapes = (*ROWS, None)
    compiled = export("model", model, torch.randn(4), torch.randn(1), dynamic_shapes=shapes)
    assert "If" not in node_types(compiled)
    assert not compiled.notes
    for rows in (1, 2, 3, 8, 9):
        agree(compiled, model, torch.randn(rows), torch.randn(1), device=device)


def test_a_scalar_feeds_kernels_and_operators(device):
    def model(x, scale, count):
        return affine(x, scale, count)[:count] * scale

    shapes = (None, None, dim("count", 8))
    compiled = export("model", model, torch.randn(8), 0.5, 3, dynamic_shapes=shapes)
    agree(compiled, model, torch.randn(8), -2.0, 7, device=device)


def test_an_autograd_function_and_a_custom_op(device, kind):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return add_one(x)

    @torch.library.custom_op(f"test::double_{device}_{kind}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return affine(x, 2, 0)

    def wrapper(x):
        return double(Function.apply(x))

    run = export(kind, wrapper, torch.randn(4), dynamic_shapes=ROWS)
    agree(run, lambda x: (x + 1) * 2, torch.randn(9), device=device)


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = None, nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(64.0, device=x.device)
        return affine(x, self.scale.item(), 0) + self.table[: len(x)]


def test_a_list_of_a_buffers_values(emulated):
    class Splits(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sizes", torch.tensor([[2, 2], [1, 3]]))

        def forward(self, x):
            return (x * 2).split(self.sizes.tolist()[1])[1] + 1

    x = torch.randn(4)
    agree(export("model", Splits(), x), Splits(), x)


def test_export_leaves_the_model_as_it_was(emulated):
    model = Lazy()
    compiled = export("model", model, torch.randn(4), dynamic_shapes=ROWS)
    assert model.table is None
    agree(compiled, model, torch.randn(9))


def test_state_that_is_replaced_instead_of_updated_is_refused(emulated):
    class Running(nn.Module):
        total = None

        def forward(self, x):
            self.total = self.total + x  # refused
            return self.total

    model = Running()
    model.total = total = torch.zeros(4)
    with refused_at(Running.forward, "reads total and replaces it"):
        compile_onnx(model, (torch.randn(4),))
    assert model.total is total


def reads_a_value(x):
    return affine(x, x.sum().item(), 0)  # refused


def branches_on_a_value(x):
    return add_one(x) if x[0] > 0 else x  # refused


def masks(x):
    return x[x > 0]  # refused


def has_no_kernel(x):
    return torch.linalg.eigvalsh(x.view(2, 2))  # refused


def resizes(x):
    return x.clone().resize_(9)  # refused


def leaves_pytorch(x):
    return torch.from_numpy(x.numpy())  # refused


def autocasts(x):
    with torch.autocast("cuda"):
        return x @ x  # refused


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (reads_a_value, "reads a tensor's value into Python"),
        (branches_on_a_value, "reads a tensor's value into Python"),
        (masks, "out of a tensor's contents"),
        (has_no_kernel, "kernship has no kernel"),
        (resizes, "cannot be exported"),
        (leaves_pytorch, "needs a tensor's memory"),
        (autocasts, "autocast"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_line(emulated, model, cause):
    with refused_at(model, cause):
        compile_onnx(model, (torch.randn(4),))


def test_a_nodes_chain_of_launches_goes_through_a_graph(emulated, monkeypatch):
    run = compile_onnx(lambda x: affine(affine(x, 2.0, 0.0), 3.0, 0.0), (torch.ones(4),))
    handle, in_graph = emulation.handle_launch, []
    monkeypatch.setattr(
        emulation, "handle_launch", lambda x: in_graph.append(x.in_graph) or handle(x)
    )
    for _ in range(2):
        assert run(torch.ones(4)).tolist() == [6] * 4
    assert in_graph == [False, False, True, True]
