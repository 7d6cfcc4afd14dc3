"""Matrix products in an op: calls of cuBLASLt, and our kernel for a single row."""

import pytest
import torch
import torch.nn.functional as F
from support import agree, dim, node_ops

import kernship as ks
from kernship.lowering import fusing

HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def whole(*shape, dtype=FLOAT, device="cpu"):
    """Small integers, whose products are exact in every dtype and in any order."""
    return torch.randint(-3, 4, shape).to(dtype).to(device)


def kinds(op, variant=-1):
    return [step["kind"] for step in op.summary()["variants"][variant]["steps"]]


def exact(function, *inputs, device, **options):
    op = ks.capture(function, inputs, **options)
    agree(op, function, *inputs, device=device, tolerance=0)
    return op


def layouts(a, b, wide_a, wide_b, a_t, b_t):
    lefts, rights = (a, a_t.T, wide_a[1:, 1:8]), (b, b_t.T, wide_b[2:, 3:6])
    return [left @ right for left in lefts for right in rights]


@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT, DOUBLE], ids=str)
def test_transposed_and_sliced_operands_are_read_in_place(device, dtype):
    shapes = (5, 7), (7, 3), (6, 9), (9, 11), (7, 5), (3, 7)
    op = exact(layouts, *(whole(*s, dtype=dtype, device=device) for s in shapes), device=device)
    assert kinds(op) == ["product"] * 9
    assert op.libraries == ["cuBLASLt"]
    assert "needs  cuBLASLt" in op.describe()


def test_batches_are_broadcast_and_interleaved_with_no_copy(device):
    def batched(a, b, heads):
        by_head = heads.transpose(0, 1)
        shared = torch.bmm(a[:1].expand(4, 5, 7), b), torch.bmm(a, b[0].expand(4, 7, 3))
        return a @ b, *shared, by_head @ by_head.mT

    inputs = (whole(*shape, device=device) for shape in ((4, 5, 7), (4, 7, 3), (6, 2, 8)))
    assert kinds(exact(batched, *inputs, device=device)) == ["product"] * 4


def test_other_layouts_are_copied(device):
    def odd(a, b):
        overlapping = a[0].unfold(0, 4, 1)
        return a[:, ::2] @ b, a[:1, :4].expand(3, 4) @ b, overlapping @ b

    op = exact(odd, whole(5, 8, device=device), whole(4, 3, device=device), device=device)
    assert kinds(op) == ["launch", "product"] * 3


@pytest.mark.parametrize("dtype", [BFLOAT, DOUBLE], ids=str)
def test_a_bias_and_an_addend_take_no_kernel(device, dtype):
    def sums(x, weight, bias, matrix):
        batches = x.view(2, 3, 8), weight.T.expand(2, 8, 4)
        return (
            F.linear(x.view(2, 3, 8), weight, bias),
            torch.addmm(bias, x, weight.T, alpha=2),
            torch.addmm(matrix, x, weight.T, alpha=-1, beta=0.5),
            torch.baddbmm(matrix.view(2, 3, 4), *batches, beta=2),
            torch.baddbmm(matrix[:3], *batches),
        )

    inputs = (whole(*s, dtype=dtype, device=device) for s in ((6, 8), (4, 8), (4,), (6, 4)))
    assert kinds(exact(sums, *inputs, device=device)) == ["product"] * 5


def test_broadcast_addends_and_factors_of_zero(device):
    def sums(a, b, row, column, nans):
        return (
            torch.addmm(row, a, b, beta=2),
            torch.addmm(column, a, b),
            torch.addmm(row[0], a, b),
            torch.addmm(row[:1], a, b[:, :1]),
            torch.addmm(nans, a, b, beta=0),
            torch.addmm(row, a, b, alpha=0),
        )

    inputs = [whole(*shape, device=device) for shape in ((5, 7), (7, 3), (3,), (5, 1))]
    exact(sums, *inputs, torch.full((5, 3), torch.nan, device=device), device=device)


def test_every_size_may_be_zero_or_one(device):
    rows, depth, columns = (dim(name, low=0) for name in ("rows", "depth", "columns"))
    shapes = {0: rows, 1: depth}, {0: columns, 1: depth}, {0: columns}

    def inputs(m, k, n):
        return [whole(*shape, device=device) for shape in ((m, k), (n, k), (n,))]

    def linear(x, weight, bias):
        return F.linear(x, weight, bias)

    op = ks.capture(linear, inputs(5, 7, 3), shapes)
    for sizes in torch.cartesian_prod(*[torch.tensor([0, 1, 6])] * 3).tolist():
        agree(op, linear, *inputs(*sizes), device=device, tolerance=0)


def test_an_outer_product_fuses_with_its_neighbours(device):
    def angles(a, b):
        return (a.float() @ b.float()).reciprocal()

    a, b = torch.tensor([[[-1], [2]]], device=device), torch.tensor([[[0, 4]]], device=device)
    op = ks.capture(angles, (a, b))
    assert kinds(op) == ["launch"]
    assert op(a, b).tolist() == [[[torch.inf, -0.25], [torch.inf, 0.125]]]


def test_more_batches_than_the_library_takes_at_once(device):
    a, b = whole(70001, 1, 2, device=device), whole(70001, 2, 2, device=device)
    exact(lambda a, b: a @ b, a, b, device=device)


def test_halves_can_give_float32(device):
    def widely(a, b):
        return torch.mm(a, b, out_dtype=FLOAT)

    a, b = torch.full((2, 8), 255.0, device=device), torch.full((8, 2), 255.0, device=device)
    op = ks.capture(widely, inputs := (a.half(), b.half()))
    assert kinds(op) == ["product"]
    assert torch.equal(op(*inputs), a @ b)


def test_integers(device):
    def products(a, b, by_columns):
        return torch._int_mm(a, by_columns.T), torch._int_mm(a, b)

    shapes = (17, 16), (16, 8), (8, 16)
    a, b, c = (torch.randint(-128, 128, s, dtype=torch.int8, device=device) for s in shapes)
    op = ks.capture(products, (a, b, c))
    assert kinds(op) == ["product", "launch", "product"]
    for result, right in zip(op(a, b, c), (c.T, b), strict=True):
        assert torch.equal(result, (a.double() @ right.double()).int())


def test_jitted_arguments_of_any_size_need_only_the_library(device):
    jitted = ks.jit(lambda a, b, c: (torch._int_mm(a, b.T), c @ c.T))
    for rows, depth in ((17, 16), (40, 24)):
        a, b = (whole(n, depth, dtype=torch.int8, device=device) for n in (rows, 8))
        integers, floats = jitted(a, b, c := whole(rows + 2, depth + 5, device=device))
        assert torch.equal(integers.float(), a.float() @ b.float().T)
        assert torch.equal(floats, c @ c.T)
    assert [kinds(op) for op in jitted.ops] == [["product", "product"]]


@pytest.mark.parametrize(
    ("a_dtype", "dtype", "by_rows", "steps"),
    [
        (E4M3, BFLOAT, False, ["product"]),
        (E5M2, HALF, False, ["product"]),
        (E4M3, BFLOAT, True, ["product", "launch"]),
    ],
    ids=str,
)
def test_scaled_products_of_8_bit_floats(device, a_dtype, dtype, by_rows, steps):
    def scaled(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.T, scale_a, scale_b, bias, out_dtype=dtype)

    a, b = whole(5, 32, dtype=a_dtype, device=device), whole(16, 32, dtype=E4M3, device=device)
    shapes = ((5, 1), (1, 16)) if by_rows else ((), ())
    scale_a, scale_b = (2.0 ** torch.randint(1, 3, shape).to(device) for shape in shapes)
    bias = whole(16, dtype=dtype, device=device)
    inputs = a, b, scale_a, scale_b, bias
    op = ks.capture(scaled, inputs)
    if device == "cpu" or torch.cuda.get_device_capability() >= (8, 9):
        assert kinds(op) == steps
    assert torch.equal(op(*inputs), (a.float() @ b.float().T * scale_a * scale_b + bias).to(dtype))


def test_tf32_follows_the_setting_at_each_product_and_call(device, backend_settings):
    matmul = torch.backends.cuda.matmul
    a = torch.full((256, 256), 1 + 2.0**-20, device=device)
    identity = torch.eye(256, device=device)

    def is_rounded(result):
        assert torch.equal(result, a) or torch.equal(result, a.round())
        return not torch.equal(result, a)

    jitted = ks.jit(lambda a, b: a @ b)
    for precision in ("ieee", "tf32", "ieee"):
        matmul.fp32_precision = precision
        assert is_rounded(jitted(a, identity)) == (precision == "tf32")
    assert len(jitted.ops) == 2

    def both(a, b):
        matmul.fp32_precision = "tf32"
        rounded = a @ b
        matmul.fp32_precision = "ieee"
        return rounded, a @ b

    assert [*map(is_rounded, ks.capture(both, (a, identity))(a, identity))] == [True, False]


def gated_layer(x, gate, up, down):
    return x + F.linear(F.relu(F.linear(x, gate)) * F.linear(x, up), down)


def test_equal_layers_are_lowered_once_and_neighbours_fuse(device, monkeypatch):
    def model(x, layers):
        for weights in layers:
            x = gated_layer(x, *weights)
        return x

    fuse, fused = fusing.Fuser.fuse, []
    monkeypatch.setattr(fusing.Fuser, "fuse", lambda *args: fused.append(1) or fuse(*args))
    shapes = (16, 8), (16, 8), (8, 16)
    layers = [[torch.randn(shape, device=device) / 8 for shape in shapes] for _ in range(5)]
    op = ks.capture(model, inputs := (torch.randn(3, 8, device=device), layers))
    agree(op, model, *inputs, device=device)
    assert kinds(op) == ["product", "product", "launch", "product", "launch"] * 5
    assert len(fused) == 2


@pytest.mark.parametrize("dtype", [BFLOAT, FLOAT], ids=str)
def test_the_products_of_one_row_share_a_launch(device, dtype):
    def projections(x, q, k, v, bias):
        return F.linear(x, q, bias), F.linear(x, k[:, 1:]), F.linear(x, v)

    shapes = (1, 1, 40), (70, 40), (5, 41), (33, 40), (70,)
    op = exact(projections, *(whole(*s, dtype=dtype, device=device) for s in shapes), device=device)
    assert kinds(op) == ["launch"]
    assert op.libraries == []


def test_one_row_that_is_deeper_than_a_tile(device):
    x, weight = whole(1, 2100, device=device), whole(35, 2100, device=device)
    weight[-1, -1] = torch.inf
    assert kinds(exact(lambda x, weight: x @ weight.T, x, weight, device=device)) == ["launch"]


def test_a_trace_that_onnx_shares_gives_the_same_steps(device):
    first, second = (torch.nn.Linear(8, width).to(device) for width in (16, 4))

    def model(x, token):
        return first(x), first(token), second(token)

    inputs = torch.randn(2, 3, 8, device=device), torch.randn(1, 1, 8, device=device)
    compiled = ks.compile(model, inputs, backends=["native", "onnx"])
    agree(compiled, model, *inputs, device=device)
    assert kinds(ks.Op.load(compiled.op_path)) == ["product", "launch"]


def test_an_onnx_node_needs_no_library(emulated):
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((17, 16), (16, 8)))
    compiled = ks.compile(lambda a, b: torch._int_mm(a, b), (a, b), backends=["onnx"])
    assert [op.libraries for op in node_ops(compiled)] == [[]]
    assert torch.equal(compiled(a, b), a.int() @ b.int())
