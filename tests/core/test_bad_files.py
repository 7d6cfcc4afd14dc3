"""Damaged, foreign and newer files get a refusal from every host, and are never run as Python."""

import base64
import ctypes
import json
import os
import random
import struct
import sys

import onnx
import pytest
import torch
from test_bundle import stock_session

import kernship as ks
from kernship import _native
from kernship.cli import main
from kernship.serving import bundle
from kernship.tensorrt import builder
from kernship.tensorrt.recipe import EngineRecipe
from kernship.testing.conformance.kernels import add_one, affine

X = torch.arange(4.0)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((300, 4), 1.25))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, scale):
        self.total += x
        return affine(x * self.weight + self.total, scale, 0), "done"


@pytest.fixture
def compiled(emulated):
    return ks.compile(Counter(), (X, 2.0), backends=["onnx"])


def resealed(data, payload):
    checksum = struct.pack("<QQ", *divmod(int(_native.digest(payload), 16), 2**64))
    return data[:8] + struct.pack("<Q", len(payload)) + checksum + payload


DAMAGE = {
    "is truncated": lambda data: data[:-1],
    "only 7 bytes": lambda data: data[:7],
    "is too long": lambda data: data + b"\0",
    "is corrupted": lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "version 3.*upgrade kernship": lambda data: data[:4] + b"\3" + data[5:],
    "limit of 1 GiB": lambda data: data[:8] + struct.pack("<Q", 2**30 + 1) + data[16:],
    "is malformed": lambda data: resealed(data, data[32:200]),
    "not UTF-8": lambda data: resealed(data, data[32:].replace(b"_kernel", b"\xffkernel")),
}


def test_python_c_and_the_command_refuse_a_damaged_op(emulated, tmp_path, capsys):
    runtime = ctypes.CDLL(ks.library_path("runtime"))
    runtime.ks_last_error.restype = ctypes.c_char_p
    whole, path, handle = bytes(ks.capture(add_one, (X,))), tmp_path / "op.ksop", ctypes.c_void_p()
    for cause, damage in DAMAGE.items():
        path.write_bytes(damage(whole))
        with pytest.raises(ks.Error, match=cause) as refusal:
            ks.Op.load(path)
        assert runtime.ks_op_load_file(bytes(path), ctypes.byref(handle)) == 1
        assert runtime.ks_last_error().decode() == str(refusal.value)
        assert main(["inspect", str(path)]) == 2
        assert str(refusal.value) in capsys.readouterr().err
    path.write_bytes(whole)
    with pytest.raises(ks.Error, match="null character"):
        ks.Op.load(f"{path}\0.other")


def with_each_damaged_node(path):
    """The graph's checksum is taken away, so that the damage gets as far as the op's own checks."""
    unchecked = json.dumps(
        json.loads(path.with_name("manifest.json").read_text()) | {"digests": {}}
    )
    model = onnx.load(path)
    node = [node for node in model.graph.node if node.domain == bundle.DOMAIN][-1]
    whole, (attribute,) = bundle.op_of(node), [a for a in node.attribute if a.name == "op"]
    texts = {cause: base64.b64encode(damage(whole)) for cause, damage in DAMAGE.items()}
    for cause, attribute.s in (texts | {"not base64": b"!"}).items():
        onnx.save(model, path)
        write_manifest(path, unchecked)
        yield cause


def test_onnx_runtime_refuses_a_damaged_node(emulated):
    compiled = ks.compile(add_one, (X,), backends=["onnx"])
    for cause in with_each_damaged_node(compiled.onnx_path):
        with pytest.raises(Exception, match=cause):
            stock_session(compiled)
        with pytest.raises(ks.Error, match=cause):
            ks.load(compiled.out_dir)(X)


def test_the_tensorrt_plugin_refuses_a_damaged_node(emulated, tensorrt, plugin_api, tmp_path):
    path = ks.compile(add_one, (X,), backends=["onnx"]).onnx_path
    recipe = EngineRecipe(path, torch.device("cpu"))
    for cause in with_each_damaged_node(path):
        with pytest.raises(ks.Error, match=cause):
            ks.load(path).run((X,), backend="tensorrt")
        # Past Python's own look at the ops, as with trtexec.
        del recipe.model.graph.node[-1].attribute[:2]
        recipe.model.graph.node[-1].attribute.extend(onnx.load(path).graph.node[-1].attribute)
        with pytest.raises(ks.Error, match=cause):
            builder.build(recipe, tmp_path / "engine")


def write_manifest(path, text):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"kernship.manifest": text})
    onnx.save(model, path)


def nested(depth):
    return {"tuple": [nested(depth - 1)]} if depth else {"tensor": 0}


def test_a_manifest_is_checked_before_it_is_used(compiled):
    whole = json.loads((compiled.out_dir / "manifest.json").read_text())
    changes = [
        *(({key: None}, "wrong type") for key in whole.keys() - {"format"}),
        ({"format": 3, "novelty": 1}, "has format 3.*upgrade kernship"),
        ({"inputs": [1]}, "wrong type"),
        ({"scalars": {"scale": {"inputs": []}}}, "wrong type"),
        *(({"files": {name: 1}}, "not the export's own") for name in ("../x", "..", "", "a\0")),
        ({"buffers": {"total": "/etc/hostname"}}, "not the export's own"),
        ({"name": "*"}, "not the export's own"),
        ({"id": ".*"}, "not the export's own"),
        ({"signature": whole["signature"][:-8]}, "truncated"),
        ({"inputs": []}, "not those of its signature"),
        ({"outputs": []}, "not those of its signature"),
        ({"scalars": {}}, "not those of its signature"),
        ({"state": {"nothing": "output0"}}, "not those of its signature"),
        ({"backends": []}, "no back end"),
        ({"arguments": {}}, "not the 1 tensors"),
        ({"result": {"tensor": 5}}, "not made of the signature's outputs"),
        ({"result": nested(65)}, "nested more than 64 deep"),
    ]
    texts = [(json.dumps(whole | change), cause) for change, cause in changes]
    for text, cause in (*texts, ("[" * 100_000, "damaged"), ("7", "damaged")):
        write_manifest(compiled.onnx_path, text)
        with pytest.raises(ks.Error, match=cause):
            ks.load(compiled.out_dir)
    for text in ('{"name": "../m"}', '{"name": 1}', "[" * 100_000, ""):
        (compiled.out_dir / "manifest.json").write_text(text)
        with pytest.raises(ks.Error, match=r"manifest\.json is damaged"):
            ks.load(compiled.out_dir)


def test_a_file_that_cannot_be_a_model_is_not_read(compiled):
    os.truncate(compiled.onnx_path, 2**40)
    with pytest.raises(ks.Error, match="less than 2 GiB"):
        ks.load(compiled.out_dir)
    compiled.onnx_path.unlink()
    os.mkfifo(compiled.onnx_path)
    with pytest.raises(ks.Error, match="a plain file"):
        ks.load(compiled.out_dir)


def test_damaged_state_is_refused_and_never_leads_to_another_file(compiled):
    (path,) = compiled.out_dir.glob("*.pb")
    whole = path.read_bytes()
    external = onnx.TensorProto(dims=[4], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    external.external_data.add(key="location", value=__file__)
    too_short = onnx.TensorProto(dims=[4], data_type=1, raw_data=bytes(8))
    for data in (whole[:-1], b"", external.SerializeToString(), too_short.SerializeToString()):
        path.write_bytes(data)
        with pytest.raises(ks.Error, match=r"state0\.pb is damaged"):
            compiled.reset_state()


@pytest.mark.parametrize("suffix", [".onnx", ".data", ".pb"])
def test_verify_finds_one_flipped_bit_in_a_weight(emulated, monkeypatch, capsys, suffix):
    if suffix == ".data":
        monkeypatch.setattr(bundle, "_INLINE_BYTES", 0)
    folder = ks.compile(Counter(), (X, 2.0), backends=["onnx"]).out_dir
    assert main(["verify", str(folder)]) == 0
    (path,) = folder.glob(f"*{suffix}")
    data = bytearray(path.read_bytes())
    data[-1 if suffix == ".pb" else data.index(struct.pack("<f", 1.25) * 2)] ^= 1
    path.write_bytes(data)
    assert main(["verify", str(folder)]) == 1
    assert f"{path} is corrupted" in capsys.readouterr().err


def test_random_damage_to_a_model_raises_only_refusals(compiled):
    path, refusals, expected = compiled.onnx_path, 0, compiled(X, 2.0)[0]
    model = onnx.load(path)
    whole = path.read_bytes()
    # Ops and weights fill most of the file, and other tests damage those.
    bulk = [a.s for node in model.graph.node for a in node.attribute if a.name == "op"]
    bulk += [compiled.manifest.signature.encode(), *(t.raw_data for t in model.graph.initializer)]
    marked = whole
    for part in bulk:
        marked = marked.replace(part, b"\xff" * len(part))
    places, choose = [i for i, byte in enumerate(marked) if byte != 255], random.Random(0)
    for at in choose.sample(places, 200):
        path.write_bytes(
            whole[:at] + bytes([whole[at] ^ 1 << choose.randrange(8)]) + whole[at + 1 :]
        )
        assert main(["inspect", str(path), "--json"]) in (0, 2)
        try:
            assert torch.equal(ks.load(path)(X, 2.0)[0], expected)
        except ks.Error:
            refusals += 1
    assert refusals > 100


def with_metadata(op, text):
    data = op._native.data()
    data.metadata = text
    return ks.Op(_native.Op.build(data).serialize())


def test_a_damaged_python_signature_is_refused(emulated):
    op = ks.capture(add_one, (X,))
    whole = json.loads(op._data.metadata)
    changes = [
        {"arguments": []},
        {"arguments": {"x": {"scalar": 3}}},
        {"arguments": {"x": {"tensor": 0}, "y": {"tensor": 1}}},
        {"arguments": {"x": {"set": []}}},
        {"result": {"tensor": 1}},
        {"result": {"tensor": 0, "list": []}},
        {"result": {"constant": "(" * 1000}},
        {"result": {"constant": "-" * 100_000 + "1"}},
        {"result": nested(65)},
    ]
    for text in (*(json.dumps(whole | change) for change in changes), "{", "{}", "[" * 100_000):
        with pytest.raises(ks.Error, match="Python signature of op add_one is damaged"):
            with_metadata(op, text)(X)
    data = op._native.data()
    (output,) = data.outputs
    output.dtype_code = 99
    with pytest.raises(ks.Error, match=r"returns dtype\(code 99"):
        ks.Op(_native.Op.build(data).serialize())(X)


def test_arguments_may_be_nested_up_to_the_limit(emulated):
    def innermost(value):
        return innermost(value[0]) if isinstance(value, list) else add_one(value)

    value = X
    for _ in range(64):
        value = [value]
    torch.testing.assert_close(ks.capture(innermost, (value,))(value), X + 1)
    with pytest.raises(ks.Error, match="nested more than 64 deep"):
        ks.capture(innermost, ([value],))


def test_code_in_a_file_stays_text(compiled, tmp_path):
    code = {"constant": f"__import__('os').mkdir({str(tmp_path / 'ran')!r})"}
    op = ks.capture(add_one, (X,))
    trees = json.loads(op._data.metadata)
    with pytest.raises(ks.Error, match="is not a literal"):
        with_metadata(op, json.dumps(trees | {"result": code}))(X)
    with pytest.raises(ks.Error, match="was fixed to __import__"):
        with_metadata(op, json.dumps(trees | {"arguments": trees["arguments"] | {"c": code}}))(X, 1)
    whole = json.loads((compiled.out_dir / "manifest.json").read_text())
    write_manifest(compiled.onnx_path, json.dumps(whole | {"result": code}))
    with pytest.raises(ks.Error, match="is not a literal"):
        ks.load(compiled.out_dir)
    assert not (tmp_path / "ran").exists()


def test_loading_runs_no_code_and_opens_no_library_of_the_export(compiled, tmp_path):
    ks.capture(add_one, (X,)).save(tmp_path / "op.ksop")
    (compiled.out_dir / "libkernship_onnxruntime.so").write_bytes(b"not a library")
    risky = ("exec", "import", "pickle.", "marshal.", "ctypes.dlopen", "subprocess.", "os.system")
    seen, listening = [], []

    def load():
        return ks.Op.load(tmp_path / "op.ksop").describe(), ks.load(compiled.out_dir)

    load()[1](X, 2.0)  # imports what loading needs
    sys.addaudithook(lambda event, _: listening and seen.append(event))
    listening.append(True)
    load()
    listening.clear()
    assert "open" in seen
    assert [event for event in seen if event.startswith(risky)] == []
