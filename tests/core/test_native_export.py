"""A model as one op: its results, its state, its weights, and its calls from Python."""

import copy
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support import ROWS, agree, compile_native, dim, output_of, python_calls, refused_at

import kernship as ks
from kernship.api import backends, compiler, trial
from kernship.assembly import analysis
from kernship.cli import main
from kernship.errors import ArgumentError, GuardError, UnsupportedError
from kernship.serving import weights
from kernship.testing.conformance.kernels import add_one, affine

X = torch.arange(8.0).view(2, 4)


class Summing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, x, scale):
        self.total += x[0]
        return {"y": affine(self.linear(x) + self.total, scale, 0.0), "label": "done"}


def stored(compiled):
    (file,) = compiled.out_dir.glob("*.safetensors")
    return safetensors.torch.load_file(file)


def test_the_default_back_ends_share_one_trace_and_one_state(device, monkeypatch):
    traces, traced = [], analysis.traced
    monkeypatch.setattr(analysis, "traced", lambda *a: traces.append(a) or traced(*a))
    model, x = Summing().to(device), X.to(device)
    compiled = ks.compile(model, (x, 2.0), dynamic_shapes=(*ROWS, None))
    assert (len(traces), compiled.manifest.backends[:2]) == (1, ["native", "onnx"])
    assert compiled.manifest.libraries == ks.Op.load(compiled.op_path).libraries == ["cuBLASLt"]
    torch.testing.assert_close(stored(compiled), model.state_dict(), check_device=False)
    loaded = ks.load(compiled.out_dir)
    for rows, backend in ((2, None), (1, "onnx"), (5, "native"), (5, "native")):
        x = torch.randn(rows, 4, device=device)
        result = loaded.run((x, 0.5), backend, cuda_graph=backend != "onnx")
        torch.testing.assert_close(result["y"], model(x, 0.5)["y"])
    torch.testing.assert_close(loaded.state, {"total": model.total})
    assert compiled.state["total"].tolist() == [1] * 4
    with pytest.raises(GuardError, match=r"test_native_export.*outside the range 1 to 64"):
        loaded(torch.ones(65, 4, device=device), 1.0)
    with pytest.raises(UnsupportedError, match=r"open an export with kernship\.load"):
        ks.Op.load(compiled.op_path)(x, 1.0)


def test_tf32_that_is_turned_off_after_the_export_is_not_used(device, backend_settings):
    model = torch.nn.Linear(64, 64, bias=False).to(device)
    torch.nn.init.eye_(model.weight)
    x = torch.full((64, 64), 1 + 2**-15, device=device)
    torch.backends.cuda.matmul.allow_tf32 = True
    compiled, alone = ks.compile(model, (x,)), compile_native(model, (x,))
    assert compiled(x).unique().tolist() == alone(x).unique().tolist() == [1]
    torch.backends.cuda.matmul.allow_tf32 = False
    assert torch.equal(compiled(x), x)
    for call in (lambda: alone(x), lambda: compiled.run(x, "native")):
        with pytest.raises(GuardError, match="exported while PyTorch allowed TF32"):
            call()


@pytest.mark.gpu
def test_calls_on_two_streams_update_the_state_in_order():
    model, x = Summing().cuda(), X.cuda()
    compiled, streams = compile_native(model, (x, 2.0)), [torch.cuda.Stream() for _ in range(2)]
    results = [compiled(x, 1.0)["y"]]
    torch.cuda.synchronize()
    for turn in range(6):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(20_000_000 * (1 - turn % 2))
            results.append(compiled(x, turn + 2.0)["y"])
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [model(x, turn + 1.0)["y"] for turn in range(7)])


def test_state_can_be_reset_after_the_export_is_replaced(device, tmp_path):
    x = X.to(device)
    compiled = compile_native(Summing(), (X, 2.0), out_dir=tmp_path / "export")
    first = compiled(x, 1.0)["y"]
    compile_native(Summing(), (X, 2.0), out_dir=tmp_path / "export")
    compiled.reset_state()
    assert torch.equal(compiled(x, 1.0)["y"], first)


def _columns():
    return torch.arange(32.0).view(4, 8)[:, :4]


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (_columns, lambda a: a.contiguous().mul_(2)[1]),  # refused
        (_columns, lambda a: a.flatten().add_(1)[:4]),  # refused
        (_columns, lambda a: a.as_strided((4,), (2,))),  # refused
        (_columns, lambda a: a[0] * a.stride(0)),  # refused
        (_columns, lambda a: a[0] * (2 if a.is_contiguous() else 3)),  # refused
        (lambda: _columns().t(), lambda a: (b := a * 2).flatten().add_(1)[:4] + b[0]),  # refused
        (lambda: torch.zeros(4).expand(4, 4), lambda a: a[0].add_(1) + a[1]),  # refused
    ],
)
def test_code_that_could_tell_a_weights_gaps_is_refused(emulated, make, use):
    held = make()
    with refused_at(use, "has gaps or repeats in memory"):
        compile_native(lambda x: x * use(held), (X,))


def test_code_that_cannot_tell_a_weights_gaps_is_exported(emulated):
    held = _columns()

    def function(x):
        dense = held if held.is_contiguous() else held.contiguous()
        return x * dense[1] + held.flatten()[4:8] + held[2, 1].item()

    assert torch.equal(compile_native(function, (X,))(X), function(X))


def test_copies_share_the_weights_and_not_the_state(device, monkeypatch):
    read, load = [], weights.load
    compiled, x = compile_native(Summing(), (X, 2.0)), X.to(device)
    monkeypatch.setattr(weights, "load", lambda *a: read.extend(t.name for t in a[1]) or load(*a))
    compiled(x, 1.0)
    others = [copy.copy(compiled), pickle.loads(pickle.dumps(compiled)), ks.load(compiled.op_path)]
    for one in (*others, others[0]):
        one(x, 1.0)
    assert [c.state["total"][1].item() for c in (compiled, *others)] == [2, 4, 3, 2]
    assert read.count("linear.weight") == 1
    compiled.reset_state()
    compiled(x, 1.0)
    assert compiled.state["total"].tolist() == [1, 2, 3, 4]
    compiled.state["total"] = mine = torch.zeros(5, device=device)[1:]  # which is misaligned
    compiled(x, 1.0)
    assert mine.tolist() == [0, 1, 2, 3]
    for state in ({}, {"total": None}, {"other": mine}, {"total": mine[:2]}):
        compiled.state = state
        with pytest.raises(ArgumentError, match="total"):
            compiled(x, 1.0)


def test_threads_take_turns_with_the_state(device):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            return add_one(self.count.copy_(add_one(self.count)))

    compiled, x = compile_native(Counter(), (X,)), X.to(device)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(compiled, [x] * 20)]
    assert sorted(result.item() for result in results) == [*range(2, 22)]


def test_a_repeated_call_runs_little_python(device):
    def model(x, cache):
        cache[0].add_(layer(x, 2.0)["y"])
        return x + cache[1], cache

    layer, cache = Summing(), [torch.zeros(2, 4, device=device) for _ in range(2)]
    compiled, x = compile_native(model, (X, [X + 1, X + 2])), X.to(device)
    for _ in range(2):
        assert compiled(x, cache)[1][0] is cache[0]
    compiled._run = None  # the slow path
    versions = cache[0]._version, *(t._version for t in compiled.state.values())
    assert python_calls(compiled, x, cache) == ["__call__"]
    assert (cache[0]._version, *(t._version for t in compiled.state.values())) > versions


def test_any_layout_of_an_input_is_taken(device):
    def model(x, total):
        total += x.transpose(0, 1).sum(1)
        return x.transpose(1, 2) * 2, x[1], total

    def permuted(*order):
        return torch.empty_permuted((2, 3, 4), order).normal_()

    compiled = compile_native(model, (permuted(2, 0, 1), torch.ones(4, 3).T))
    for x in (permuted(2, 0, 1), permuted(0, 1, 2), torch.randn(2, 3, 9)[..., 1::2]):
        for total in (torch.ones(4, 3).T, torch.ones(3, 4)):
            agree(compiled, model, x, total, device=device)
    x, total = permuted(0, 1, 2).to(device), torch.ones(3, 4, device=device)
    doubled, row, same = compiled(x, total)
    assert (doubled.is_contiguous(), row.data_ptr(), same) == (True, x[1].data_ptr(), total)
    with pytest.raises(GuardError, match="overlap in memory"):
        compiled(x, x[0])


def test_arguments_that_were_one_tensor_need_not_be(device):
    compiled = compile_native(lambda a, b: a - 2 * b, (X, X))
    for _ in range(2):
        agree(compiled, lambda a, b: a - 2 * b, X, X + 1, device=device)


class Odd(torch.nn.Module):
    """Tensors that are tied, permuted, sliced, empty, complex, or of rare dtypes."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.randn(2, 4))
        self.same, self.twin = self.first, torch.nn.Parameter(self.first.data)
        self.row, self.turned = self.first.data[1], torch.randn(4, 2).T
        self.sparse, self.nothing = torch.randn(2, 8)[:, ::2], torch.ones(0, 4)
        self.phase, self.flags = torch.randn(4, dtype=torch.complex128).conj(), X > 2
        self.small, self.unused = X.to(torch.float8_e4m3fn), torch.nn.Parameter(X + 1)
        self.register_buffer("wave", torch.ones(4, dtype=torch.complex64))
        self.register_buffer("columns", torch.randn(4, 2).T)

    def forward(self, x):
        self.wave *= 1j
        self.columns += x
        y = x * self.first + self.same * self.twin + self.row + self.turned * self.sparse
        y = torch.cat([y * self.flags + self.small.float(), self.nothing])
        return y, self.phase * self.wave, self.columns[1], self.first[0]


def test_weights_and_state_of_every_kind(device):
    compiled = compile_native(model := Odd(), (X,))
    names = {"first", "row", "turned", "sparse", "phase", "flags", "small", "wave", "columns"}
    assert stored(compiled).keys() - {"nothing"} == names
    assert torch.equal(stored(compiled)["turned"], model.turned.T)
    for _ in range(2):
        result = compiled(X.to(device))
        torch.testing.assert_close(result, model(X), check_device=False)
        result[3].zero_()  # a copy, so the next run is not affected
    assert result[2].data_ptr() == compiled.state["columns"][1].data_ptr()
    torch.testing.assert_close(compiled.state, dict(model.named_buffers()), check_device=False)


def test_the_eager_reference_keeps_a_lazy_conjugate_that_it_copies(device):
    """It copies the state here, and on a GPU the weights of a model on the CPU too."""

    def model(x):
        return wave.mul_(1j) * phase + x[0]

    wave, phase = (torch.randn(4, dtype=torch.complex64).conj() for _ in range(2))
    assert compile_native(model, (X,)).verify().checked


def test_a_native_export_needs_neither_onnx_nor_triton_nor_its_source(tmp_path):
    """Another process can emulate fills and copies, but no kernel."""
    (tmp_path / "source.py").write_text(
        "import torch\n"
        "class Delay(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.weight = torch.nn.Parameter(torch.arange(4.0))\n"
        "        self.register_buffer('last', torch.ones(4))\n"
        "    def forward(self, x):\n"
        "        before = self.last.clone()\n"
        "        self.last.copy_(x)\n"
        "        return before, self.weight.clone()\n"
    )
    export = """
import sys, torch, kernship as ks, source
for folder, backends in (("alone", "native"), ("both", None)):
    ks.compile(source.Delay(), (torch.ones(4),), "m", backends, archs="sm_90", out_dir=folder)
    print({"onnx", "onnx_ir", "onnxruntime"}.isdisjoint(sys.modules))
"""
    assert output_of(sys.executable, "-c", export, cwd=tmp_path).split() == ["True", "False"]
    serve = """
import sys, torch, kernship as ks
from kernship.emulation import emulated_driver
with emulated_driver(None):
    for compiled in map(ks.load, ("alone", "both")):
        print([sum(compiled(torch.zeros(4))).tolist() for _ in range(2)])
print({"triton", "onnx", "onnx_ir", "onnxruntime", "sympy", "source"} & {*sys.modules})
"""
    printed = output_of(sys.executable, "-c", serve, cwd=tmp_path).splitlines()
    assert printed == [*["[[1.0, 2.0, 3.0, 4.0], [0.0, 1.0, 2.0, 3.0]]"] * 2, "set()"]


def test_what_needs_the_missing_file_says_so(emulated, tmp_path):
    native = compile_native(add_one, (X,), out_dir=tmp_path / "native")
    assert sorted(path.name for path in native.out_dir.iterdir()) == [
        "add_one.ksop",
        "manifest.json",
    ]
    for use in (
        lambda: native.run(X, "onnx"),
        lambda: native.run(X, "tensorrt"),
        lambda: native.engine_path,
        lambda: ks.model_repository(native, tmp_path / "models"),
        lambda: ks.extract_libs(native, tmp_path / "copy", "tensorrt"),
    ):
        with pytest.raises(ArgumentError, match=r"needs an \.onnx file.*for 'native' only"):
            use()
    with pytest.raises(ArgumentError, match=r"needs a \.ksop file.*'native' among its back ends"):
        ks.compile(add_one, (X,), backends="onnx").run(X, "native")


def refuse(*_):
    raise UnsupportedError("too hard")


@pytest.mark.parametrize(
    ("builder", "failing", "left"),
    [("assemble_model", "native", "onnx"), ("build_graph", "onnx", "native")],
)
def test_a_default_back_end_that_fails_is_left_out(emulated, monkeypatch, builder, failing, left):
    monkeypatch.setattr(backends, builder, refuse)
    compiled = ks.compile(add_one, (X,))
    assert compiled.manifest.backends == [left]
    assert compiled.notes == [f"it has no back end '{failing}': too hard"]
    agree(compiled, add_one, X)
    with pytest.raises(UnsupportedError, match="too hard"):
        ks.compile(add_one, (X,), backends=["native", "onnx"])


def test_a_recurrent_layer_stays_with_onnx_by_default(emulated):
    layer = torch.nn.GRU(4, 4)
    compiled = ks.compile(layer, (X[:, None],), dynamic_shapes=({0: dim("length", 500)},))
    assert compiled.manifest.backends == ["onnx"]
    assert "would unroll this recurrent layer" in compiled.notes[-1]


def test_a_wrong_native_op_is_never_published(device, monkeypatch, tmp_path):
    def with_other_weights(interface, real=backends.assemble_model):
        made = real(interface)
        made.tensors["bias"] = made.tensors["bias"] + 1
        return made

    monkeypatch.setattr(backends, "assemble_model", with_other_weights)
    if device == "cpu":
        monkeypatch.setattr(trial, "_device_for", lambda *_: torch.device("cpu"))
    model, x = torch.nn.Linear(4, 4).to(device), X.to(device)
    with pytest.raises(ks.VerificationError, match="'native', the example's output 0 differs"):
        compile_native(model, (x,), out_dir=tmp_path / "m")
    assert [*(tmp_path / "m").iterdir()] == []
    compiled = ks.compile(model, (x,), out_dir=tmp_path / "m")
    assert "no back end 'native'" in compiled.notes[-1]
    assert {path.suffix for path in compiled.out_dir.iterdir()}.isdisjoint(
        {".ksop", ".safetensors"}
    )
    agree(compiled, model, X, device=device)
    monkeypatch.setattr(compiler, "try_out", lambda *_: None)
    with pytest.raises(ks.VerificationError, match="output 0 differs"):
        compile_native(model, (x,)).verify()


BUILD = """
import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 4), (torch.ones(2, 4),)
"""


@pytest.mark.parametrize("flags", [["--backend", "native"], []])
def test_the_commands(tmp_path, capsys, flags):
    def printed(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (tmp_path / "native_net.py").write_text(BUILD)
    model, folder = f"{tmp_path}/native_net.py:build", tmp_path / "out"
    assert printed("export", model, "--arch=90", "-o", folder, *flags)["backends"][0] == "native"
    for path in (folder, folder / "Linear.ksop"):
        seen = printed("inspect", path)
        assert (seen["libraries"], seen["inputs"][0]["name"]) == (["cuBLASLt"], "input")
        assert (seen["native"]["name"], "nodes" in seen) == ("Linear", not flags)
    assert printed("verify", folder / "Linear.ksop", "--model", model, "--emulate")["checked"]
