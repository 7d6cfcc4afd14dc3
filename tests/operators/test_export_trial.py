"""`ks.compile` tries a new export before it replaces an earlier one, and follows TF32 settings."""

import onnx_ir
import pytest
import torch
import torch.nn.functional as F
from support import compile_onnx

import kernship as ks
from kernship.api import onnx_hosts, trial
from kernship.onnx.model import ModelBuilder
from kernship.serving import bundle
from kernship.serving.tf32 import Tf32Rule
from kernship.testing.conformance.kernels import affine


@pytest.fixture
def compared(device, monkeypatch):
    """As `device`, and has the example compared under emulation too."""
    if device == "cpu":
        monkeypatch.setattr(trial, "_device_for", lambda *_: torch.device("cpu"))
    return device


@pytest.fixture
def damage(monkeypatch):
    """Takes a function that changes the Add node of every later export."""
    build = ModelBuilder.build

    def install(change):
        def damaged(builder):
            exported = build(builder)
            change(next(node for node in exported.model.graph if node.op_type == "Add"))
            return exported

        monkeypatch.setattr(ModelBuilder, "build", damaged)

    return install


def add(x, y):
    """Between two products, the sum stays an ONNX node."""
    return (x @ y + y @ x) @ y


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_an_export_that_does_not_open_leaves_the_earlier_one(tmp_path, damage, monkeypatch):
    inputs, options = (
        (torch.ones(4, 4), torch.ones(4, 4)),
        {"archs": "sm_80", "out_dir": tmp_path / "m"},
    )
    compile_onnx(add, inputs, **options)
    before = contents(tmp_path / "m")
    damage(lambda node: node.attributes.add(onnx_ir.AttrInt64("unheard_of", 1)))
    with pytest.raises(ks.Error, match=r"(?s)unheard_of.*earlier one is unchanged"):
        compile_onnx(add, inputs, **options)
    assert contents(tmp_path / "m") == before
    monkeypatch.setenv("KERNSHIP_CHECK_EXPORT", "0")
    compile_onnx(add, inputs, **options)
    assert contents(tmp_path / "m") != before


@pytest.mark.parametrize(
    "model",
    [
        add,
        lambda x, y: add(x, y).argmax(-1),
        lambda x, y: add(x, y).bfloat16().softmax(-1),
        lambda x, y: (add(x, y), torch.rand_like(x)),
    ],
    ids=["floats", "integers", "bfloat16", "beside a draw"],
)
def test_a_wrong_export_leaves_the_earlier_one(compared, tmp_path, damage, model):
    inputs = [torch.randn(16, 16, device=compared) for _ in range(2)]
    compile_onnx(model, inputs, "m", out_dir=tmp_path / "m")
    before = contents(tmp_path / "m")
    damage(lambda node: setattr(node, "op_type", "Sub"))
    with pytest.raises(ks.VerificationError, match="'onnx', the example's output 0 differs"):
        compile_onnx(model, inputs, "m", out_dir=tmp_path / "m")
    assert contents(tmp_path / "m") == before


def test_tensorrt_is_compared_too(compared, tensorrt):
    def drifting(x):
        return affine(x, 2.0 if is_eager(x) else 3.0, 0.0)

    with pytest.raises(ks.VerificationError, match="'tensorrt', the example's output 0 differs"):
        ks.compile(drifting, (torch.randn(8, device=compared),), backends=["tensorrt"])


def is_eager(x):
    """Lets a model differ from its export, here only as two right implementations could."""
    return not hasattr(x, "fake_mode")


def deep(x, weight):
    for _ in range(10):
        product = (x @ weight).float() if is_eager(x) else x @ weight
        x = F.layer_norm(torch.tanh(product) * 3, x.shape[-1:]).to(weight.dtype)
    return x, x.argmax(-1)


def near_ties(x, weight):
    return (x * weight / x / weight if is_eager(x) else x / weight * weight / x).argmax(-1)


def partly_written(x, _):
    floats, integers = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    floats[0], integers[0] = x[0], 7
    return floats, integers


def repeated_index(x, weight):
    index = x.new_zeros(len(weight), dtype=torch.int64)
    return x.index_copy(0, index, weight.flip(0) if is_eager(x) else weight)


RIGHT = {
    "a deep bfloat16 model": (deep, torch.bfloat16),
    "near ties": (near_ties, torch.float32),
    "equal values": (lambda x, _: (x > 0).float().topk(3).indices, torch.float32),
    "cancellation": (lambda x, _: (x - x.mean()).sum(), torch.float32),
    "unwritten memory": (partly_written, torch.float32),
    "a repeated index": (repeated_index, torch.float32),
    "random numbers": (lambda x, w: F.dropout(x, 0.5) @ w, torch.float32),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_export_is_not_refused(compared, case):
    model, dtype = RIGHT[case]
    x, weight = torch.randn(2, 32, 32, device=compared).to(dtype)
    assert compile_onnx(model, (x.clone(), weight.clone()), "m").onnx_path.exists()


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.total.add_(x.mul_(2))
        return self.total + torch.rand_like(x)


def test_the_comparison_changes_neither_model_nor_inputs_nor_generator(compared):
    model, x = Counter().to(compared), torch.ones(4, device=compared)
    first = torch.rand(1, device=compared)
    torch.manual_seed(0)
    compiled = compile_onnx(model, (x,))
    assert torch.rand(1, device=compared) == first
    assert (model.calls, model.total.tolist(), x.tolist()) == (0, [0] * 4, [1] * 4)
    assert compiled.state["total"].tolist() == [0] * 4


def test_a_model_that_fails_only_in_eager_is_still_exported(compared, capsys):
    def model(x):
        assert not is_eager(x), "only for tracing"
        return x + x

    compiled = compile_onnx(model, (x := torch.ones(4, device=compared),))
    assert compiled(x).tolist() == [2] * 4
    assert "was not compared with eager" in capsys.readouterr().err


# TF32


@pytest.fixture
def precisions():
    """Takes the precision of products and that of convolutions."""
    kinds = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    before = [kind.fp32_precision for kind in kinds]

    def choose(*values):
        for kind, value in zip(kinds, values, strict=True):
            kind.fp32_precision = value

    yield choose
    choose(*before)


def product(x, w):
    return x @ w


def convolution(x, w):
    return F.conv2d(x.view(1, 256, 16, 16), w.view(256, 256, 1, 1)).view(256, 256)


def both(x, w):
    return convolution(product(x, w), w)


def precise_convolution(x, w):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return convolution(x, w)


SETTINGS = [("tf32", "tf32"), ("ieee", "ieee"), ("tf32", "ieee"), ("ieee", "tf32")]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (product, [True, False, True, False]),
        (convolution, [True, False, False, True]),
        (both, [True, False, False, False]),
        (precise_convolution, [False] * 4),
    ],
)
def test_a_stale_setting(device, precisions, monkeypatch, model, expected):
    """Each run uses TF32 only if eager would at that moment, for all of the model's operators."""
    x, w = torch.full((256, 256), 1 + 2**-12, device=device), torch.eye(256, device=device)
    compiled, used = compile_onnx(model, (x, w)), []

    class Session(onnx_hosts.OnnxSession):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.tf32 = arguments[4]

        def run(self, *arguments):
            used.append(self.tf32)
            super().run(*arguments)

    monkeypatch.setattr(onnx_hosts, "OnnxSession", Session)
    for setting, tf32 in zip(SETTINGS, expected, strict=True):
        precisions(*setting)
        exact = torch.equal(compiled(x, w), x)
        assert exact or tf32
        if device == "cuda" and model is product:
            assert exact != tf32
    assert used == expected


def test_an_engine_is_chosen_by_the_settings_of_each_run(emulated, tensorrt, precisions):
    compiled = ks.compile(lambda x: affine(x, 2.0, 0.0), (torch.ones(4),), "m", ["tensorrt"])
    names = []
    for setting in ("ieee", "tf32", "ieee"):
        precisions(setting, "tf32")
        assert compiled(torch.ones(4)).tolist() == [2] * 4
        names.append(compiled.engine_path.with_suffix("").stem.endswith("-tf32"))
    assert names == [False, True, False]


def test_a_depthwise_convolution_needs_both_settings(emulated, precisions):
    inputs = (torch.ones(1, 4, 3, 3), torch.ones(4, 1, 1, 1))
    path = compile_onnx(lambda x, w: F.conv2d(x, w, groups=4), inputs, "m").onnx_path
    rule = Tf32Rule(bundle.read(path)[0])
    assert [precisions(*setting) or rule.allows() for setting in SETTINGS] == [True, *[False] * 3]
