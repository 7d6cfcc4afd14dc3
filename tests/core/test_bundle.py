"""An export on disk: moving it, failing to replace it, damage, and stock ONNX Runtime."""

import gc
import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import ROWS, agree, dim, export

import kernship as ks
from kernship.serving import bundle
from kernship.testing.conformance.kernels import add_one, affine


class Model(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        return add_one(self.linear(x))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_moved_export_with_external_weights_runs(emulated, tmp_path):
    model, x = Model(4200), torch.randn(2, 4200)
    for _ in range(2):
        export("model", model, x, out_dir=tmp_path / "first", name="m")
    moved = shutil.move(tmp_path / "first", tmp_path / "a folder with spaces")
    assert sorted(path.suffix for path in moved.iterdir()) == [".data", ".json", ".onnx", ".so"]
    agree(ks.load(moved), model, x, tolerance=1e-4)
    onnx.checker.check_model(moved / "m.onnx")
    os.truncate(next(moved.glob("*.data")), 1000)
    with pytest.raises(ks.Error, match="has 1000 bytes instead of"):
        ks.load(moved)


def test_a_moved_export_with_more_weights_than_protobuf_holds_runs(emulated, tmp_path):
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            # NumPy's zeros take no memory until they are written.
            self.register_buffer("rows", torch.from_numpy(np.zeros((625_000, 1000), np.float32)))

        def forward(self, indices):
            return add_one(torch.nn.functional.embedding(indices, self.rows))

    if shutil.disk_usage(tmp_path).free < 5e9:
        pytest.skip("needs 5 GB of free disk")
    model, indices = Table(), torch.tensor([0, 2**31 // 4000, 624_999])
    model.rows[indices] = torch.randn(3, 1000)
    try:
        ks.compile(model, (indices,), backends=["onnx"], out_dir=tmp_path / "first")
        moved = shutil.move(tmp_path / "first", tmp_path / "second")
        assert next(moved.glob("*.data")).stat().st_size >= 2.5e9
        torch.testing.assert_close(ks.load(moved)(indices), model.rows[indices] + 1)
    finally:
        shutil.rmtree(tmp_path)  # pytest would keep it


def test_load_by_name_and_the_shorthand_functions(emulated, tmp_path):
    x = torch.randn(3)
    ks.compile(add_one, (x,), name="by_name", backends=["onnx"], dynamic_shapes=True, dynamic_max=9)
    torch.testing.assert_close(ks.run("by_name", (x,)), x + 1)
    with pytest.raises(ks.Error, match="outside the range 1 to 9"):
        ks.load("by_name").run((torch.randn(10),), backend="onnx")
    assert all(map(os.path.exists, ks.extract_libs(ks.load("by_name"), tmp_path / "deploy")))
    torch.testing.assert_close(ks.load(tmp_path / "deploy")(x), x + 1)
    with pytest.raises(ks.Error, match="there is no export at other"):
        ks.load("other")


def test_a_failed_export_leaves_the_earlier_one_whole(emulated, tmp_path, monkeypatch):
    folder, x = tmp_path / "out", torch.randn(4)
    ks.compile(add_one, (x,), name="m", out_dir=folder)
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(ks.Error, match="into Python"):
        ks.compile(lambda x: affine(x, x[0].item(), 0), (x,), name="m", out_dir=folder)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copy", full_disk)
    with pytest.raises(ks.Error, match="No space left"):
        ks.compile(lambda x: affine(x, 2, 0), (x,), name="m", out_dir=folder)
    assert contents(folder) == before
    agree(ks.load(folder), add_one, x)


def test_an_export_that_was_replaced_does_not_run_as_the_old_one(emulated):
    x = torch.randn(4)
    first = ks.compile(add_one, (x,), name="m")
    ks.compile(lambda x: affine(x, 2, 0), (x,), name="m")
    with pytest.raises(ks.Error, match="was replaced"):
        first(x)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "../up"}, "the name"),
        ({"backends": ["tvm"]}, "unknown back end"),
        ({"backends": ["tensorrt"]}, "TensorRT is not installed"),
        ({"out_dir": __file__}, "not a folder"),
    ],
)
def test_bad_options(emulated, options, cause):
    with pytest.raises(ks.Error, match=cause):
        ks.compile(add_one, (torch.randn(4),), **options)


def test_damaged_files_are_refused(emulated, tmp_path):
    path = export("model", add_one, torch.randn(4)).onnx_path
    whole = path.read_bytes()
    for length in (0, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ks.Error, match=r"whole ONNX file|no kernship manifest"):
            ks.load(path)
    data = bytes(ks.capture(add_one, (torch.randn(4),)))
    (tmp_path / "cut.ksop").write_bytes(data[:-1])
    with pytest.raises(ks.Error, match=r"cut\.ksop: the op is truncated"):
        ks.Op.load(tmp_path / "cut.ksop")


def stock_session(compiled):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(compiled.out_dir / "libkernship_onnxruntime.so"))
    session = onnxruntime.InferenceSession(compiled.onnx_path, options, ["CPUExecutionProvider"])
    del options
    gc.collect()
    return session


def test_a_stock_session_checks_every_input(emulated):
    def model(x, y):
        return add_one(x), y.sin()

    compiled = export("model", model, torch.ones(4), torch.ones(4), dynamic_shapes=ROWS * 2)
    ones = [np.ones(count, np.float32) for count in range(70)]
    for count in range(1, 6):
        result = stock_session(compiled).run(["output0"], {"x": ones[count], "y": ones[count]})
        assert result[0].tolist() == [2] * count
    session = stock_session(compiled)
    for x, y, cause in ((65, 65, "outside the range 1 to 64"), (3, 1, "y must have shape")):
        with pytest.raises(Exception, match=cause):
            session.run(None, {"x": ones[x], "y": ones[y]})


def test_fifty_sessions_outlive_their_options_and_each_other(emulated):
    compiled = export("model", add_one, torch.ones(4), dynamic_shapes=ROWS)
    for count in range(1, 51):
        (result,) = stock_session(compiled).run(None, {"x": np.ones(count, np.float32)})
        assert result.tolist() == [2] * count


def test_emulation_is_never_entered_silently():
    x = torch.randn(4)
    compiled = ks.compile(add_one, (x,), archs=["sm_90"])
    for run in (compiled, ks.capture(add_one, (x,), archs=["sm_90"])):
        with pytest.raises(ks.Error, match="must be on a CUDA device"):
            run(x)
    with pytest.raises(Exception, match="needs CUDAExecutionProvider"):
        stock_session(compiled)


def test_verify_covers_the_variants_and_finds_a_difference(device):
    class Drifting(torch.nn.Module):
        large = 2

        def forward(self, x):
            return affine(x, self.large if len(x) > 20 else 1, 0)

    model = Drifting()
    compiled = export("model", model, torch.randn(4), dynamic_shapes=({0: dim("n", 40)},))
    assert {f"n = {n}" for n in (1, 2, 16, 17, 20, 21, 40)} <= compiled.verify().checked.keys()
    with pytest.raises(ks.Error, match="needs both"):
        ks.load(compiled.out_dir).verify()
    model.large = 3
    with pytest.raises(ks.VerificationError, match="at n = 21, output 0 differs"):
        compiled.verify()


@pytest.mark.gpu
def test_cuda_graphs_are_bounded_and_runs_stay_right():
    model = Model().cuda()
    compiled = export("model", model, torch.randn(4, 4), dynamic_shapes=ROWS)
    for rows in [*range(1, 41)] * 2:
        x = torch.randn(rows, 4, device="cuda")
        torch.testing.assert_close(compiled.run((x,), cuda_graph=True), model(x))
    assert [session.graph_count for session in compiled._onnx.sessions.values()] == [32]


@pytest.mark.gpu
def test_an_export_may_be_dropped_while_it_runs():
    def model(x):
        return torch.cat([add_one(x), x[:1]])

    x = torch.randn(5, 6, device="cuda")
    compiled = export("model", model, x, dynamic_shapes=ROWS)
    compiled(x)
    torch.cuda._sleep(500_000_000)
    result = compiled(x)
    del compiled
    gc.collect()
    torch.testing.assert_close(result, model(x))


def test_equal_layers_hold_equal_ops(emulated):
    compiled = export("model", torch.nn.Sequential(Model(), Model()), torch.randn(2, 4))
    ops = [bytes(op) for op in bundle.ops(bundle.read(compiled.onnx_path)[0]).values()]
    assert len(ops) == 3
    assert ops[1] == ops[2]
