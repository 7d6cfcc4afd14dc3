"""Building, keeping and reloading engines, against the stand-in for TensorRT."""

import ctypes
import gc
import json
import os
import signal
import sys

import pytest
import torch
from support import ROWS, agree, dim
from tensorrt_host import native, standin

import kernship as ks
from kernship.cli import main
from kernship.serving import bundle
from kernship.tensorrt import builder, process
from kernship.testing.conformance.kernels import add_one, affine, affine_into

pytestmark = [
    pytest.mark.usefixtures("emulated", "tensorrt"),
    pytest.mark.skipif(native.release().series != "10", reason="only 10.3 to 10.x has every path"),
]
X = torch.arange(6.0)


def export(function=add_one, inputs=(X,), **options):
    return ks.compile(function, inputs, "m", **{"backends": ["tensorrt"]} | options)


def happened(kind):
    return [details for event, details, *_ in standin.events if event == kind]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_export_holds_its_engine_and_can_be_moved(tmp_path):
    compiled = export(dynamic_shapes=ROWS, out_dir=tmp_path / "a")
    assert compiled.engine_path.parent == tmp_path / "a"
    assert {"libkernship_tensorrt_10.so", "libkernship_tensorrt_10_autoload.so"} <= {
        *contents(tmp_path / "a")
    }
    ks.extract_libs(compiled, tmp_path / "b", ["tensorrt"])
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert compiled.verify().checked
    (tmp_path / "a").rename(tmp_path / "c")
    for folder in "bc":
        agree(ks.load(tmp_path / folder), add_one, torch.randn(9))
    assert len(happened("build")) == 1
    export(out_dir=tmp_path / "c")
    assert len([*(tmp_path / "c").glob("*.engine")]) == 1


def test_weights_beside_the_model_reach_the_parser(monkeypatch):
    monkeypatch.setattr(bundle, "_INLINE_BYTES", 0)
    weight = torch.randn(600)
    compiled = export(lambda x: add_one(x) * weight, (torch.randn(600),))
    assert any(name.endswith(".data") for name in compiled.manifest.files)
    agree(compiled, lambda x: (x + 1) * weight, torch.randn(600))


def test_the_profile_is_the_declared_ranges():
    def model(x, fixed, y, scale, count):
        return affine(x, scale, count), fixed + y.sum()

    rows = dim("rows", 50, low=2)
    shapes = ({0: rows}, None, {1: 2 * rows + 1}, None, dim("count", 9))
    export(model, (X, X.clone(), torch.ones(3, 13), -1.5, 4), dynamic_shapes=shapes)
    assert happened("build")[0].profile == {
        "x": ((2,), (6,), (50,)),
        "y": ((3, 5), (3, 13), (3, 101)),
        "scalars.scale.0": ((0, 0), (0, 2048 + 1023), (0, 4095)),
        "scalars.scale.1": ((0, 0), (0, 2**25), (0, 2**26 - 1)),
        "scalars.scale.2": ((0, 0), (0, 0), (0, 2**26 - 1)),
        "scalars.count": ((0, 1), (0, 4), (0, 9)),
    }


@pytest.mark.parametrize(
    ("version", "argument", "setting", "outcome"),
    [
        ("8.6.1", "auto", "", "-v2"),
        ("10.0.1", "auto", "", "-v3"),
        ("11.4.0", None, "", "-v3"),
        ("10.9.0", "v2", "v3", "-v2"),
        ("10.9.0", "auto", "V2", "-v2"),
        ("8.6.1", "v3", "", "v3 needs TensorRT 10 or later, and this is 8.6"),
        ("11.0.0", "auto", "v2", "v2 ends with TensorRT 10, and this is 11.0"),
        ("10.9.0", "auto", "v4", "KERNSHIP_PLUGIN_API must be"),
        ("10.9.0", "v4", "", "plugin_api must be"),
        ("8.5.3", "auto", "", "TensorRT 8.6 to 11, and this is 8.5"),
        ("12.0.0", "auto", "", "TensorRT 8.6 to 11, and this is 12.0"),
    ],
)
def test_the_choice_of_interface(tensorrt, monkeypatch, version, argument, setting, outcome):
    tensorrt(version)
    monkeypatch.setenv("KERNSHIP_PLUGIN_API", setting)
    if not outcome.startswith("-"):
        with pytest.raises(ks.Error, match=outcome):
            export(lambda _: pytest.fail("work began"), plugin_api=argument)
        return
    compiled = export(plugin_api=argument)
    assert compiled.engine_path.with_suffix("").stem.endswith(outcome)
    forced = version == "10.9.0"
    keys = {layer.key for layer in happened("build")[0].layers.values()}
    assert keys == {"kernship/Op/1" + "-v2" * forced}
    agree(compiled, add_one, X)


def test_precision_flags(tensorrt):
    export(inputs=(X.half(),))
    tensorrt("8.6.1")
    export()
    export(inputs=(X.half(),))
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert export().engine_path.with_suffix("").stem.endswith("-tf32")
    finally:
        matmul.fp32_precision = before
    assert [built.flags for built in happened("build")] == [set(), set(), {"FP16"}, {"TF32"}]


def test_what_tensorrt_8_lacks(tensorrt):
    tensorrt("8.6.1")
    with pytest.raises(ks.Error, match="x is int64, which needs TensorRT 10"):
        export(inputs=(X.long(),))
    with pytest.raises(ks.Error, match=r"cannot take x from \[1\] to \[4294967296\]"):
        export(dynamic_shapes=({0: dim("n", 2**32)},))


def test_tensorrt_8_gets_no_float32_operator_that_it_could_narrow(tensorrt):
    def gram(x):
        wide = add_one(x).float()
        return wide @ wide.T

    x = X.half().view(2, 3)
    agree(export(gram, (x,)), gram, x)
    tensorrt("8.6.1")
    with pytest.raises(ks.Error, match=r"float32 operator \w+ in float16 too"):
        export(gram, (x,))
    export(lambda x, scale: affine(x @ x.T, scale, 0.0).float(), (x, 2.0))


def test_another_version_or_gpu_gets_an_engine_of_its_own(tensorrt):
    folder = export(archs=["sm_80", "sm_90"]).out_dir
    for version, arch, builds in (("11.1.0", "sm_90", 2), ("11.1.0", "sm_80", 3)) * 2:
        tensorrt(version)
        with ks.emulate(arch):
            agree(ks.load(folder), add_one, X)
        assert len(happened("build")) >= builds
    assert len(happened("build")) == len([*folder.glob("*.engine")]) == 3


def test_without_a_suitable_gpu_the_first_run_builds(capsys):
    compiled = export(archs=["sm_80"])
    assert "the first run builds the engine" in capsys.readouterr().err
    assert not happened("build")
    agree(compiled, add_one, X)


def test_a_damaged_engine_or_timing_cache_is_replaced(tmp_path, capsys):
    path = export().engine_path
    (timings,) = (tmp_path / "cache").glob("tensorrt/*.timings")
    for damaged in (b"", path.read_bytes()[:-1]):
        path.write_bytes(damaged)
        timings.write_bytes(b"\0")
        agree(ks.load("m"), add_one, X)
        assert f"cannot load {path}" in capsys.readouterr().err
    assert len(happened("build")) == 3


def test_an_engine_with_damage_that_tensorrt_overlooks_is_replaced(tmp_path, capsys):
    compiled = export()
    path = compiled.engine_path
    ks.extract_libs(compiled, tmp_path / "copy")
    before = contents(tmp_path / "copy")
    assert [name for name in before if "engine" in name] == [path.name]  # no file to leave behind
    path.write_bytes(path.read_bytes() + b"\1")  # the stand-in takes this for padding
    with pytest.raises(ks.Error, match=r"\.engine is corrupted"):
        ks.extract_libs(compiled, tmp_path / "copy")
    assert contents(tmp_path / "copy") == before
    assert [main(["verify", str(folder)]) for folder in (tmp_path / "copy", path.parent)] == [0, 1]
    for _ in range(2):
        agree(ks.load("m"), add_one, X)
    assert f"{path}: its checksum does not match" in capsys.readouterr().err
    assert len(happened("build")) == 2
    assert main(["verify", str(path.parent)]) == 0


def without_checksum(path):
    """Names an engine as the first release did."""
    return path.rename(path.with_suffix("").with_suffix(".engine"))


def test_an_engine_of_an_earlier_release_opens_or_is_replaced():
    path = without_checksum(export().engine_path)
    assert ks.load("m").engine_path == path
    path.write_bytes(b"")
    agree(loaded := ks.load("m"), add_one, X)
    assert [*path.parent.glob("*.engine")] == [loaded.engine_path] != [path]


def test_a_folder_that_cannot_be_written_leaves_the_engine_to_the_cache(tmp_path, monkeypatch):
    folder = ks.compile(add_one, (X,), backends=["onnx"], out_dir=tmp_path / "out").out_dir
    monkeypatch.setattr(os, "access", lambda path, _: path != folder)
    for _ in range(2):
        assert ks.load(folder).engine_path.parent == tmp_path / "cache" / "tensorrt"
    assert len(happened("build")) == 1


@pytest.mark.parametrize(
    ("version", "reader"),
    [("8.6.1", "mmap"), ("10.3.0", "IStreamReader"), ("10.7.0", "IStreamReaderV2")],
)
def test_a_large_engine_is_streamed(tensorrt, monkeypatch, version, reader):
    tensorrt(version)
    path = without_checksum(export().engine_path)  # the padding below would not match it
    for setting, size in (("1", path.stat().st_size), ("", 2**31 + 1)):
        monkeypatch.setenv("KERNSHIP_STREAM_READER", setting)
        os.truncate(path, size)
        agree(ks.load("m"), add_one, X)
    path.unlink()
    assert happened("read") == ["bytes", reader, reader]
    assert len(happened("build")) == 1


def test_a_build_shows_progress_and_can_be_interrupted(monkeypatch, capsys):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    before = contents(export(verbose=True).out_dir)
    printed = capsys.readouterr().err
    assert "Building engine: 2 of 2" in printed
    assert "TensorRT: Detected" in printed
    real = standin.network.build

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(standin.network, "build", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert contents(ks.load("m").out_dir) == before


def refusing(*_):
    raise native.RefusedError("out of luck")


def null_factory(*_):
    raise TypeError("pybind11::init(): factory function returned nullptr")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (None, "Builder", null_factory, "cannot start: it gave no reason"),
        (standin.network, "parse", refusing, "cannot parse m: out of luck"),
        (standin.network, "build", refusing, "cannot build an engine for m: out of luck"),
    ],
)
def test_a_failed_build_leaves_the_earlier_export(monkeypatch, owner, name, replacement, cause):
    before = contents(export().out_dir)
    monkeypatch.setattr(owner or sys.modules["tensorrt"], name, replacement)
    with pytest.raises(ks.Error, match=cause):
        export()
    assert contents(ks.load("m").out_dir) == before


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (None, "Runtime", null_factory, "cannot start"),
        (standin, "_read", refusing, r"cannot load .*\.engine: out of luck"),
        (standin.IExecutionContext, "set_input_shape", lambda *_: False, r"shape \[6\] of x"),
        (standin.IExecutionContext, "set_tensor_address", lambda *_: False, "address of x"),
        (standin.IExecutionContext, "get_tensor_shape", lambda *_: (7,), r"\[7\] instead of \[6\]"),
        (standin.network.Runner, "run", refusing, "failed: out of luck"),
    ],
)
def test_a_failed_run_names_its_cause(monkeypatch, owner, name, replacement, cause):
    compiled = export()
    with monkeypatch.context() as patch:
        patch.setattr(owner or sys.modules["tensorrt"], name, replacement)
        with pytest.raises(ks.Error, match=cause):
            compiled(X)
    agree(compiled, add_one, X)


def test_a_library_that_does_not_register_is_refused(monkeypatch):
    monkeypatch.setattr(native, "load_library", lambda _: False)
    monkeypatch.setattr(native, "field_names", lambda _: None)
    with pytest.raises(ks.Error, match=r"cannot load .*libkernship_tensorrt_10\.so"):
        process.Process(sys.modules["tensorrt"])


@pytest.mark.cold_cache
def test_timings_that_cannot_be_kept_are_no_failure(tmp_path, monkeypatch, capsys):
    (tmp_path / "cache").write_text("a file")
    agree(export(out_dir=tmp_path / "out"), add_one, X)
    assert "what TensorRT has timed is not cached" in capsys.readouterr().err
    monkeypatch.setattr(standin.IBuilderConfig, "set_timing_cache", lambda *_: False)
    agree(export(out_dir=tmp_path / "out"), add_one, X)


def test_by_default_tensorrt_is_used_if_it_can_be(monkeypatch, capsys):
    assert export(backends=None).manifest.backends == ["native", "onnx", "tensorrt"]
    assert len(happened("build")) == 1
    agree(export(inputs=(X.double(),), backends=None), add_one, X.double())
    assert "no TensorRT engine: x is float64" in capsys.readouterr().err
    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "none")
    assert export(backends=None).manifest.backends == ["native", "onnx"]
    assert "so it is not TensorRT" in capsys.readouterr().err


def test_real_tensorrt_is_never_given_host_memory(monkeypatch):
    compiled = export()
    monkeypatch.delattr(sys.modules["tensorrt"], "emulated")
    with pytest.raises(ks.Error, match=r"cannot run under kernship\.emulate"):
        compiled(X)


def test_cuda_graphs_are_refused():
    with pytest.raises(ks.Error, match="is for the back end 'onnx'"):
        export().run((X,), cuda_graph=True)


class FakeStream:
    def __init__(self, handle, calls):
        self.cuda_stream, self._calls = handle, calls

    def wait_event(self, _):
        self._calls.append(("wait", self.cuda_stream))


def test_runs_on_different_streams_take_turns(monkeypatch):
    """The engine's CUDA path, with PyTorch's streams and events recorded instead of used."""
    calls, streams, capturing = [], iter((11, 22)), []

    class Event:
        def record(self, stream):
            calls.append(("record", stream.cuda_stream))

        def synchronize(self):
            calls.append(("synchronize",))

    monkeypatch.setattr(builder, "on_gpu", lambda _: True)
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: FakeStream(next(streams), calls))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(capturing))
    compiled = export(lambda x: affine_into(x, x, 1, 1))
    room = torch.zeros(128)
    for offset in (0, 4):
        start = (offset - room.data_ptr()) % 256 // 4
        x = room[start : start + 6].zero_()
        assert compiled(x).tolist() == [1] * 6
        assert (happened("run")[-1]["x"] == x.data_ptr()) == (offset == 0)
    assert [event[2] for event in standin.events if event[0] == "run"] == [11, 22]
    capturing.append(True)
    with pytest.raises(ks.Error, match="unsafe in your CUDA graph"):
        compiled(X)
    del compiled
    gc.collect()
    assert calls == [("wait", 11), ("record", 11), ("wait", 22), ("record", 22), ("synchronize",)]


def test_the_command_line(tmp_path, capsys):
    model = tmp_path / "net_trt.py"
    model.write_text(
        "import torch\nfrom kernship.testing.conformance.kernels import add_one\n"
        "def build(): return add_one, (torch.ones(4),)\n"
    )

    def run(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run(f"export {model}:build -o {tmp_path}/out --backend onnx,tensorrt --plugin-api v2")
    assert len([*tmp_path.glob("out/*-v2.*.engine")]) == 1
    assert run(f"verify {tmp_path}/out --model {model}:build --emulate --backend tensorrt")[
        "checked"
    ]
    assert happened("run")
    report = run("conformance --backend tensorrt --case two_kernels --emulate")
    assert [result["status"] for result in report["results"]] == ["passed"]
    checks = {check["name"]: check["detail"] for check in run("doctor")["checks"]}
    assert checks["tensorrt"].endswith("with plugin API v3")
    assert ctypes.CDLL(checks["trt plugin"]).getCreators
