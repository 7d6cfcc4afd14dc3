"""Checksums on loading, syncing before renames, and tensors that are too large for protobuf."""

import errno
import json
import os
import re
import stat
from pathlib import Path

import onnx
import pytest
import torch
from test_bundle import contents

import kernship as ks
from kernship import _native
from kernship.errors import FileError, FormatError
from kernship.serving import bundle, checksums, state_files
from kernship.support import cache, disk
from kernship.testing.conformance.kernels import add_one

X = torch.arange(4.0)


class Summing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((1024, 4), 1.25))
        self.register_buffer("total", torch.ones(1024, 4))

    def forward(self, x):
        return add_one(self.total.add_(x * self.weight))


def export(folder, model=None):
    return ks.compile(model or Summing(), (X,), "m", ["onnx"], out_dir=folder)


@pytest.fixture
def external(emulated, monkeypatch):
    monkeypatch.setattr(bundle, "_INLINE_BYTES", 0)
    monkeypatch.setattr(state_files, "_INLINE_BYTES", 0)


def zero_a_page(path):
    data = bytearray(path.read_bytes())
    start = data.index(data[-8:] if path.suffix != ".onnx" else b"\0\0\xa0\x3f" * 2)
    data[start : start + 4096] = bytes(4096)
    path.write_bytes(data)


def test_damage_to_any_file_stops_a_load_and_a_copy(emulated, tmp_path, request):
    paths = [export(tmp_path / "inline").onnx_path, *(tmp_path / "inline").glob("*.pb")]
    request.getfixturevalue("external")
    paths += export(tmp_path / "external").out_dir.glob("*.data")
    assert len(paths) == 4
    for path in paths:
        whole, loaded = path.read_bytes(), ks.load(path.parent)
        ks.extract_libs(loaded, tmp_path / "copy")
        before, cause = contents(tmp_path / "copy"), re.escape(f"{path} is corrupted")
        zero_a_page(path)
        with pytest.raises(FormatError, match=cause):
            ks.load(path.parent)
        with pytest.raises(FormatError, match=cause):
            ks.extract_libs(loaded, tmp_path / "copy")
        assert contents(tmp_path / "copy") == before
        if "state" in path.name:
            with pytest.raises(FormatError, match=cause):
                loaded.reset_state()
        path.write_bytes(whole)


def test_the_manifest_is_covered_and_a_users_metadata_is_not(emulated, tmp_path):
    path = export(tmp_path).onnx_path
    model = onnx.load(path)
    model.metadata_props.add(key="team", value="search")
    onnx.save(model, path)
    assert torch.equal(ks.load(path)(X), Summing()(X))
    path.write_bytes(path.read_bytes().replace(b'"total.new"}', b'"output"   }'))
    with pytest.raises(FormatError, match=r"m\.onnx is corrupted"):
        ks.load(path)


def test_an_export_without_checksums_opens(external, tmp_path):
    model = onnx.load(path := export(tmp_path).onnx_path, load_external_data=False)
    fields = json.loads((tmp_path / "manifest.json").read_text())
    del fields["digests"]
    onnx.helper.set_model_props(model, {"kernship.manifest": json.dumps(fields)})
    path.write_bytes(model.SerializeToString())
    assert torch.equal(ks.load(tmp_path)(X), Summing()(X))


@pytest.mark.parametrize("size", [0, 1, 16 << 20, (32 << 20) + 1])
def test_a_checksum_covers_each_chunk_in_order(tmp_path, size):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    (tmp_path / "file").write_bytes(data)
    chunks = [_native.digest(data[at : at + (16 << 20)]) for at in range(0, size, 16 << 20)]
    assert checksums.of_file(tmp_path / "file") == _native.digest("".join(chunks).encode())


def test_state_that_protobuf_cannot_hold_is_external_data(external, tmp_path):
    for _ in range(2):
        compiled, eager = export(tmp_path / "first"), Summing()
    assert len([*compiled.out_dir.glob("*.state0.data")]) == 1
    ks.extract_libs(compiled, tmp_path / "second")
    loaded = ks.load(tmp_path / "second")
    for _ in range(2):
        assert torch.equal(loaded(X), eager(X))
    loaded.reset_state()
    assert torch.equal(loaded(X), Summing()(X))
    proto = onnx.load_tensor(loaded.out_dir / loaded.manifest.buffers["total"])
    assert not proto.raw_data
    assert onnx.numpy_helper.to_array(proto, str(loaded.out_dir)).tolist() == [[1] * 4] * 1024


@pytest.mark.parametrize("inline_bytes", [0, 1000])
def test_state_of_each_kind_is_read_as_it_was_written(tmp_path, monkeypatch, inline_bytes):
    monkeypatch.setattr(state_files, "_INLINE_BYTES", inline_bytes)
    pairs = torch.complex(X, X + 1)
    values = [X.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.float8_e5m2, torch.int64)]
    for value in (*values, X[1], X[:0], X.view(2, 2).T, pairs.conj(), pairs.conj().imag[:1]):
        state_files.write(tmp_path / "s.pb", "s", value)
        read = state_files.read(tmp_path / "s.pb")
        assert (read.dtype, read.tolist()) == (value.dtype, value.tolist())


def test_an_export_that_cannot_be_read_back_replaces_nothing(emulated, tmp_path, monkeypatch):
    before = contents(export(tmp_path / "out", add_one).out_dir)
    serialize = bundle.ir.serde.serialize_model

    def nested_past_protobufs_limit(model):
        whole = serialize(model)
        graph = whole.graph
        for _ in range(40):
            graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        return whole

    monkeypatch.setattr(bundle.ir.serde, "serialize_model", nested_past_protobufs_limit)
    monkeypatch.setenv("KERNSHIP_CHECK_EXPORT", "0")
    with pytest.raises(ks.Error, match="cannot be read back"):
        export(tmp_path / "out", add_one)
    assert contents(tmp_path / "out") == before


def test_more_branches_than_protobuf_can_nest_are_read_back(emulated, tmp_path):
    weight = torch.randn(4, 4)

    def model(x):
        count = len(range(x.shape[0]))  # a path for each size, and other products on each path
        for bit in range(6):
            x = x @ weight if count >> bit & 1 else torch.nn.functional.linear(x, weight)
        return x

    sizes = ({0: torch.export.Dim("n", min=1, max=34)},)
    ks.compile(model, (torch.ones(2, 4),), "m", ["onnx"], dynamic_shapes=sizes, out_dir=tmp_path)
    loaded = ks.load(tmp_path)
    graph = bundle.read(loaded.onnx_path)[0].graph
    assert sum(node.op_type == "If" for node in bundle.nodes(graph)) == 33
    for x in map(torch.randn, [(1, 4), (17, 4), (34, 4)]):
        torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-3)


@pytest.fixture
def steps(monkeypatch):
    """The syncs, renames and deletions, in order."""
    seen, fsync, replace, unlink = [], os.fsync, os.replace, os.unlink

    def syncing(descriptor):
        seen.append(("sync", Path(f"/proc/self/fd/{descriptor}").resolve()))
        fsync(descriptor)

    def renaming(source, target):
        seen.append(("rename", Path(source), Path(target)))
        replace(source, target)

    def deleting(path, **options):
        unlink(path, **options)
        seen.append(("delete", Path(path)))

    for name, step in (("fsync", syncing), ("replace", renaming), ("unlink", deleting)):
        monkeypatch.setattr(os, name, step)
    return seen


def test_files_are_synced_before_their_renames_and_folders_after(external, tmp_path, steps):
    root = tmp_path / "new"
    ks.extract_libs(export(root / "out"), root / "copy")
    export(root / "out")
    plain = export(tmp_path / "plain", add_one)
    ks.model_repository(plain, root / "models")
    ks.capture(add_one, (X,)).save(root / "op.ksop")
    published = set()
    for at, (kind, *paths) in enumerate(steps):
        if kind != "rename" or root not in paths[1].parents or ".partial-" in str(paths[1]):
            continue
        source, target = paths
        published.add(target)
        assert ("sync", source) in steps[:at]
        assert ("sync", target.parent) in steps[at:]
        if target.suffix == ".onnx":  # its data files are safe first, and the old ones go later
            assert steps[at - 1] == steps[at + 1] == ("sync", target.parent)
    assert published >= {path for path in root.rglob("*") if path.is_file()}
    assert {("sync", path.parent) for path in (root, *root.rglob("*"))} <= {*steps}


def test_a_disk_that_cannot_keep_a_file_leaves_the_earlier_one(emulated, tmp_path, monkeypatch):
    before = contents(export(tmp_path / "out", add_one).out_dir)

    def failing(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(FileError, match="Input/output error"):
        export(tmp_path / "out", add_one)
    with pytest.raises(FileError, match="Input/output error"):
        disk.write_bytes(tmp_path / "out" / "m.onnx", b"")
    assert contents(tmp_path / "out") == before


def test_a_file_system_that_cannot_sync_folders_is_usable(tmp_path, monkeypatch):
    def only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", only_files)
    disk.write_bytes(tmp_path / "new" / "file", b"whole")
    assert contents(tmp_path / "new") == {"file": b"whole"}


@pytest.mark.cold_cache
def test_a_cache_entry_is_synced_or_else_its_damage_is_found(steps):
    for kind in (value for value in vars(cache).values() if isinstance(value, cache.Cache)):
        kind.store("key", b"first", "an entry")  # this one may create the folder
        steps.clear()
        kind.store("key", b"whole", "an entry")
        assert kind.load("key") == b"whole"
        synced = [step[0] for step in steps] == ["sync", "rename", "sync"]
        kind.path("key").write_bytes(kind.path("key").read_bytes()[:-1] + b"\0")
        assert synced != (kind.load("key") is None)


def test_weights_that_change_after_loading_are_not_used(emulated, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_INLINE_BYTES", 0)
    x = torch.ones(2, 128)
    ks.compile(torch.nn.Linear(128, 128), (x,), "m", ["onnx"], out_dir=tmp_path / "m")
    loaded, (weights,) = ks.load(tmp_path / "m"), (tmp_path / "m").glob("*.data")
    with weights.open("r+b") as file:
        file.write(bytes(4096))
    with pytest.raises(ks.Error, match=f"{weights.name} was replaced"):
        loaded(x)


def test_a_repository_gets_the_export_that_it_is_given(emulated, tmp_path):
    def export(function):
        rows = ({0: torch.export.Dim("rows", min=1, max=8)},)
        options = {"out_dir": tmp_path / "m", "dynamic_shapes": rows}
        return ks.compile(function, (torch.ones(2, 4),), "m", ["onnx"], **options)

    earlier, later = export(lambda x: x.softmax(0)), export(lambda x: x * 2)
    with pytest.raises(ks.Error, match="was replaced"):
        ks.model_repository(earlier, tmp_path / "repository")
    assert "dynamic_batching" in ks.model_repository(later, tmp_path / "repository").read_text()
    # All versions share the config, and another may mix its rows.
    (tmp_path / "repository" / "m" / "2").mkdir()
    assert "dynamic_batching" not in ks.model_repository(later, tmp_path / "repository").read_text()
