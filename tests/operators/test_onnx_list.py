"""Proves each entry of the ONNX list in each of its dtypes, with ONNX Runtime's optimiser on.

The tests take their parameters from the list, so an entry with no case fails. If one fails with a
provider, take that dtype or entry out of kernship/onnx/listed/table.py.
"""

import itertools
import math

import onnx_list_cases as cases
import pytest
import torch
from support import dim, node_ops, node_types

import kernship as ks
from kernship.onnx import placement, translate
from kernship.onnx.listed import table

# Results that involve one rounding at most, and so must match in every bit but a NaN's.
EXACT = {"add", "negate", "leaky_relu", "cat"}
# Results that keep their relative accuracy however small they are.
RELATIVE = {"multiply", "relu", "hardtanh", "tanh", "sigmoid", "silu", "softmax"}
SIZES = [{"n": 6, "k": 5}, {"n": 1, "k": 1}, {"n": 0, "k": 3}, {"n": 3, "k": 0}]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


@pytest.fixture(autouse=True)
def _every_form(monkeypatch):
    """Uses the forms that are meant for TensorRT too, and plain float32 in the reference."""
    classify = placement.Placement._look_up

    def look_up(self, event):
        self._for_tensorrt = all(view.dtype != torch.float64 for view in event.views)
        return classify(self, event)

    monkeypatch.setattr(placement.Placement, "_look_up", look_up)
    with (
        torch.backends.mkldnn.flags(enabled=False),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        yield


def edge_values(dtype, extreme):
    """`extreme` adds values whose sums and products overflow in an order-dependent way."""
    limits = torch.finfo(dtype)
    values = [math.nan, math.inf, -math.inf, 0.0, -0.0, limits.tiny, -limits.tiny / 4, 1e-4]
    return values + [limits.max, -limits.max, 1e-8, 30, -30, -80, 2**11 + 2, 6] * extreme


def samples(shapes, dtype, device, extreme):
    """Inputs of ordinary values, then with a few edge values, and then with many."""
    edges = torch.tensor(edge_values(dtype, extreme), dtype=dtype)
    for share in (0, 0.03, 0.03, 0.3, 1):
        yield [
            torch.where(
                torch.rand(shape) < share,
                edges[torch.randint(len(edges), shape)],
                torch.randn(shape).to(dtype),
            ).to(device)
            for shape in shapes
        ]
    for value in (-math.inf, 0, 50):
        yield [torch.full(shape, value, dtype=dtype, device=device) for shape in shapes]


def assert_same_bits(actual, expected, where):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=where)
    if expected.is_floating_point():
        assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all(), where("a sign")


def assert_rounding_apart(actual, expected, relative, where):
    limits = torch.finfo(expected.dtype)
    steps = 8 if expected.dtype.itemsize == 2 else 256
    finite = expected[expected.isfinite()]
    scale = max(1, finite.abs().max().item() if finite.numel() else 0)
    atol = 2 * limits.tiny if relative else steps * limits.eps * scale
    torch.testing.assert_close(
        actual, expected, rtol=steps * limits.eps, atol=atol, equal_nan=True, msg=where
    )


def weights(dtype, device):
    return lambda *shape: (torch.randn(shape) / 2).to(device, dtype)


def sized(shapes, sizes):
    return [tuple(sizes.get(size, size) for size in shape) for shape in shapes]


def export_without_nodes(model, shapes, dtype, device):
    dims = {letter: dim(letter, low=0) for letter in SIZES[0]}
    dynamic = [[dims.get(size) for size in shape] for shape in shapes]
    inputs = tuple(torch.ones(s, dtype=dtype, device=device) for s in sized(shapes, SIZES[0]))
    compiled = ks.compile(
        lambda inputs: model(*inputs), (inputs,), "listed", ["onnx"], dynamic_shapes=((*dynamic,),)
    )
    assert not node_ops(compiled), "some of the case's operators are not on the list"
    return compiled


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, id=f"{name}-{name_of(dtype)}")
        for name, entry in table.ENTRIES.items()
        for dtype in entry.dtypes
    ],
)
def test_entry(device, monkeypatch, name, dtype):
    written, write = set(), translate.Translator._compute
    monkeypatch.setattr(
        translate.Translator,
        "_compute",
        lambda self, term, values: written.add(term.detail[1]) or write(self, term, values),
    )
    model, *shapes = getattr(cases, name)(weights(dtype, device))
    compiled = export_without_nodes(model, shapes, dtype, device)
    assert written >= set(table.ENTRIES[name].operators)
    for sizes in SIZES:
        for inputs in samples(sized(shapes, sizes), dtype, device, name in EXACT | RELATIVE):
            if (name, device) == ("recurrent", "cpu"):
                # The CPU provider clips the gates, which loses NaN. On a GPU both sides call cuDNN.
                inputs = [tensor.nan_to_num(0, 9, -9) for tensor in inputs]
            results = zip(compiled(tuple(inputs)), model(*inputs), strict=True)
            for index, (actual, expected) in enumerate(results):
                where = f"result {index} at {[*sizes.items()]}: {{}}".format
                if name in EXACT:
                    assert_same_bits(actual, expected, where)
                else:
                    assert_rounding_apart(actual, expected, name in RELATIVE, where)


@pytest.mark.parametrize("dtype", table.MOVABLE, ids=name_of)
def test_views_and_fills(device, dtype):
    value = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).max - 1

    def model(x):
        views = x.permute(2, 0, 1), x[:, 1], x[:, :, 1::2], x[:, :1].expand(2, -1, 5, -1)
        return *views, x.view(len(x), 12), x.mT.reshape(len(x), 12), x, x.new_full((2, 3), value)

    compiled = export_without_nodes(model, [("n", 3, 4)], dtype, device)
    for n in (0, 1, 40):
        bits = torch.randint(256, (n, 3, 4 * dtype.itemsize), dtype=torch.uint8, device=device)
        x = bits.view(dtype)
        for actual, expected in zip(compiled((x,)), model(x), strict=True):
            assert_same_bits(actual, expected, str)


@pytest.mark.parametrize(("source", "target"), table.CASTS, ids=name_of)
def test_casts(device, source, target):
    def model(x):
        return x.to(target), x.mT.to(target).to(source)

    compiled = export_without_nodes(model, [("n", 32)], source, device)
    halfway = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8], device=device)
    ties = [halfway.repeat(1, 8).to(source)]
    for (x,) in (ties, *(s for n in (0, 9) for s in samples([(n, 32)], source, device, True))):
        for actual, expected in zip(compiled((x,)), model(x), strict=True):
            assert_same_bits(actual, expected, str)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=name_of)
def test_the_optimiser_combines_no_two_entries_wrongly(device, dtype):
    if device == "cpu" and dtype == torch.float16:
        pytest.skip("under emulation casts keep float16 operators apart, so nothing is combined")
    steps = cases.steps(weights(dtype, device))
    pairs = [*itertools.product(steps, steps)]

    def model(x, y):
        # Each pair has a slice of its own, so that no intermediate value is shared.
        return [steps[b](steps[a](x[i], y[i]), y[i]) for i, (a, b) in enumerate(pairs)]

    shapes = [(len(pairs), 2, 4, 4, 4)] * 2
    compiled = export_without_nodes(model, shapes, dtype, device)
    edges = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
    # Few distinct values, none near 0, keep the second step from magnifying the first's rounding.
    x, y = ((torch.randint(2, shapes[0]) * 2.5 - 1).to(dtype) for _ in range(2))
    x[:, 0, 0, 0, 0], x[:, 0, 1, 1, 1], x[:, 0, 2, 2, 2] = edges
    inputs = (x.to(device), y.to(device))
    for pair, actual, expected in zip(pairs, compiled(inputs), model(*inputs), strict=True):
        assert_rounding_apart(actual, expected, False, f"{pair}: {{}}".format)


def test_a_sum_is_rounded_before_a_softmax_or_a_norm(device):
    def model(x, large):
        return (x + large).softmax(-1), torch.nn.functional.layer_norm(x + large, [8])

    compiled = export_without_nodes(model, [(2, 3, 8)] * 2, torch.float16, device)
    assert "Add" not in node_types(compiled)
    x = torch.randn(2, 3, 8, device=device).half()
    for large in (-65504, 1000):
        inputs = (x, torch.full_like(x, large))
        exact = model(sum(inputs).double(), 0)
        for actual, expected in zip(compiled(inputs), exact, strict=True):
            assert_rounding_apart(actual, expected.half(), False, str)


def test_a_factor_stays_on_its_side_of_a_product(device):
    def model(x):
        return (x @ x.mT) * 2**-10, (x * 2**-14) @ (x.mT / 2**14)

    compiled = export_without_nodes(model, [(2, 3, 8)], torch.float16, device)
    x = torch.full((2, 3, 8), 4096, dtype=torch.float16, device=device)
    overflowed, scaled = compiled((x,))
    assert overflowed.isinf().all()
    assert (scaled == 0.5).all()
