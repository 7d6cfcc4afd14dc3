"""The files of a native export: moving, damaging and replacing them."""

import os
import re
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from test_bundle import contents
from test_faults import room_for

import kernship as ks
from kernship.errors import FileError, FormatError
from kernship.serving import bundle

X = torch.ones(4)
BOTH = ("native", "onnx")
SUFFIXES = {
    ("native",): [".json", ".ksop", ".safetensors"],
    ("onnx",): [".data", ".json", ".onnx", ".pb"],
    BOTH: [".json", ".ksop", ".onnx", ".pb", ".safetensors"],
}


class Scaled(torch.nn.Module):
    """Its first result is 2 * `factor` everywhere."""

    def __init__(self, factor):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((128, 4), float(factor)))
        self.register_buffer("last", torch.full((4,), float(factor)))

    def forward(self, x):
        result = self.weight + self.last
        self.last.copy_(x)
        return result


@pytest.fixture(autouse=True)
def _external_weights(emulated, monkeypatch):
    monkeypatch.setattr(bundle, "_INLINE_BYTES", 0)


def export(folder, factor=1, backends=BOTH):
    return ks.compile(Scaled(factor), (X,), "m", backends, out_dir=folder)


def factors(path):
    """What each back end of the export says that the factor is."""
    backends = ks.load(path).manifest.backends
    return {name: ks.load(path).run(X, name).unique().item() / 2 for name in backends}


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir() if path.suffix != ".so")


def test_both_back_ends_read_one_file_of_weights_wherever_it_is(tmp_path):
    export(tmp_path / "first")
    moved = shutil.move(tmp_path / "first", tmp_path / "a [1]* ö")
    assert factors(export(tmp_path / os.fsdecode(b"\xff"), 2, "native").out_dir) == {"native": 2}
    assert suffixes(moved) == SUFFIXES[BOTH]
    assert len({path.stat().st_mode for path in moved.iterdir() if path.suffix != ".so"}) == 1
    onnx.checker.check_model(moved / "m.onnx")
    assert sorted(ks.extract_libs(moved, tmp_path / "copy")) == sorted(
        map(str, (tmp_path / "copy").iterdir())
    )
    for path in (moved, moved / "m.ksop", moved / "m.onnx", tmp_path / "copy"):
        assert factors(path) == {"native": 1, "onnx": 1}
    (moved / "m.ksop").unlink()
    assert factors(moved) == {"onnx": 1}


def test_a_small_onnx_file_stands_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_INLINE_BYTES", 1 << 20)
    compiled = ks.compile(model := torch.nn.Linear(4, 128), (X,))
    torch.testing.assert_close(ks.load(shutil.copy(compiled.onnx_path, tmp_path))(X), model(X))
    served = ks.model_repository(compiled, tmp_path / "models").with_name("1")
    assert suffixes(served) == [".json", ".onnx"]


def test_damage_to_any_file_stops_a_load(tmp_path):
    loaded = export(tmp_path / "out")
    for suffix in (".ksop", ".safetensors", ".onnx", ".pb"):
        (path,) = loaded.out_dir.glob(f"*{suffix}")
        whole = path.read_bytes()
        at = whole.index(b"weight") if suffix == ".onnx" else len(whole) - 1
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        cause = f"{re.escape(path.name)}.* is corrupted"
        with pytest.raises(FormatError, match=cause):
            ks.load(loaded.out_dir)
        if suffix == ".safetensors":
            with pytest.raises(FormatError, match=cause):
                loaded.reset_state()
            with pytest.raises(FileError, match="was replaced"):
                loaded(X)
        path.write_bytes(whole)
    model = onnx.load(loaded.onnx_path, load_external_data=False)
    model.metadata_props.add(key="team", value="search")
    loaded.onnx_path.write_bytes(model.SerializeToString())
    assert factors(loaded.out_dir) == {"native": 1, "onnx": 1}
    shutil.copy(export(tmp_path / "other", 2).onnx_path, loaded.out_dir)
    with pytest.raises(FormatError, match="of another export"):
        ks.load(loaded.out_dir)


def test_the_folder_is_one_whole_export_after_every_step(tmp_path, monkeypatch):
    """A copy made between two steps is what a kill there would leave."""
    sources = {
        (backends, factor): export(tmp_path / f"{'-'.join(backends)}{factor}", factor, backends)
        for backends in SUFFIXES
        for factor in (1, 2)
    }
    folder, copies = tmp_path / "out", []

    def copying(step):
        def then_copy(*arguments, **options):
            step(*arguments, **options)
            if Path(arguments[-1]).parent == folder:
                copy = tmp_path / f"copy{len(copies)}"
                copies.append(shutil.copytree(folder, copy, copy_function=os.link))

        return then_copy

    for old, new in ((old, new) for old in SUFFIXES for new in SUFFIXES if "native" in old + new):
        ks.extract_libs(sources[old, 1], folder)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", copying(os.replace))
            patch.setattr(os, "unlink", copying(os.unlink))
            ks.extract_libs(sources[new, 2], folder)
        assert suffixes(folder) == SUFFIXES[new]
        seen = [*map(factors, copies)]
        before, after = dict.fromkeys(old, 1), dict.fromkeys(new, 2)
        assert seen == [before] * seen.count(before) + [after] * seen.count(after)
        assert (seen[0], seen[-1]) == (before, after)
        for copy in copies:
            ks.extract_libs(sources[("native",), 1], copy)
            assert suffixes(copy) == SUFFIXES["native",]
        for path in (folder, *copies):
            shutil.rmtree(path)
        copies.clear()


def test_a_users_files_are_kept_and_never_taken_for_the_export(tmp_path):
    ks.capture(torch.clone, (X,)).save(theirs := tmp_path / "out" / "m.ksop")
    before = contents(theirs.parent)
    with pytest.raises(FileError, match=r"m\.ksop, which kernship did not write"):
        export(theirs.parent)
    assert contents(theirs.parent) == before
    assert "m.ksop, which kernship did not write" in export(theirs.parent, 2, None).notes[-1]
    assert (factors(theirs.parent), theirs.read_bytes()) == ({"onnx": 2}, before["m.ksop"])
    (theirs := tmp_path / "m.onnx").write_bytes(b"my notes")
    for factor in (3, 4):
        export(tmp_path, factor, "native")
    assert (factors(tmp_path), theirs.read_bytes()) == ({"native": 4}, b"my notes")


def test_a_damaged_export_is_replaced(tmp_path):
    folder = export(tmp_path / "out", 1, "native").out_dir
    for damage in (lambda data: data[: len(data) // 2], lambda data: bytes(len(data))):
        for file in (folder / "manifest.json", folder / "m.ksop"):
            file.write_bytes(damage(file.read_bytes()))
        assert factors(export(folder, 2, "native").out_dir) == {"native": 2}


def test_a_full_disk_under_the_weights_leaves_the_earlier_export(tmp_path):
    before = contents(export(tmp_path / "out", 1, "native").out_dir)
    with room_for(1000), pytest.raises(FileError, match="cannot export to"):
        export(tmp_path / "out", 2, "native")
    assert contents(tmp_path / "out") == before
