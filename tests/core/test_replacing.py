"""Which export takes the place of which, in a folder and in a model repository."""

import onnx
import pytest
import torch
from test_bundle import contents

import kernship as ks
from kernship.cli import main
from kernship.errors import ArgumentError, FileError

pytestmark = pytest.mark.usefixtures("emulated")
X = torch.ones(2, 4)
BUILD = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 4)), (torch.ones(2, 4),)
other = build
"""


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4)).requires_grad_(False)


def export(model, **options):
    return ks.compile(model, (X,), backends=["onnx"], **options)


def test_a_folder_holds_the_latest_and_earlier_objects_never_run_that(tmp_path):
    first, second = layers(), layers()
    used = export(first, out_dir=tmp_path / "out")
    unused = ks.load(tmp_path / "out")
    used(X)
    export(second, out_dir=tmp_path / "out")
    torch.testing.assert_close(ks.load(tmp_path / "out")(X), second(X))
    torch.testing.assert_close(used(X), first(X))
    with pytest.raises(ks.Error, match="was replaced"):
        unused(X)


@pytest.mark.parametrize(
    "make", [lambda: (layers(), layers()), lambda: (lambda x: -x, lambda x: x + x)]
)
def test_only_a_named_export_replaces_another_in_a_repository(tmp_path, make):
    first, second = make()
    ks.model_repository(export(first), tmp_path / "models")
    config = ks.model_repository(export(first, out_dir=tmp_path / "a"), tmp_path / "models")
    stored, name = config.with_name("1"), config.parent.name
    before = config.read_bytes(), contents(stored)
    with pytest.raises(ArgumentError, match=f"holds another model.*name='{name}'"):
        ks.model_repository(export(second, out_dir=tmp_path / "b").out_dir, tmp_path / "models")
    assert (config.read_bytes(), contents(stored)) == before
    ks.model_repository(export(second, name=name), tmp_path / "models")
    torch.testing.assert_close(ks.load(stored)(X), second(X))


def test_a_model_of_another_back_end_is_not_replaced(tmp_path):
    (theirs := tmp_path / "Sequential" / "3").mkdir(parents=True)
    (theirs / "model.pt").touch()
    with pytest.raises(ArgumentError, match="holds another model"):
        ks.model_repository(export(layers()), tmp_path)


def test_the_command_replaces_what_the_same_function_built(tmp_path, monkeypatch, capsys):
    def command(model):
        out = str(tmp_path / "models")
        return main(["export", model, "--arch", "sm_90", "--layout", "model-repository", "-o", out])

    (tmp_path / "replacing_net.py").write_text(BUILD)
    stored = tmp_path / "models" / "Sequential" / "1"
    assert command(f"{tmp_path}/replacing_net.py:build") == 0
    first = ks.load(stored)(X)
    monkeypatch.chdir(tmp_path)
    assert command("replacing_net.py:build") == 0
    assert not torch.equal(ks.load(stored)(X), first)
    assert command("replacing_net.py:other") == 2
    assert "--name 'Sequential'" in capsys.readouterr().err


THEIR_MODEL = onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], []))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("manifest.json", b'{"name": "my app"}'),
        ("manifest.json", b"// with a comment\n{}"),
        ("Sequential.onnx", THEIR_MODEL.SerializeToString()),
    ],
)
def test_a_file_of_the_user_is_not_overwritten(tmp_path, name, data):
    made = export(layers())
    (folder := tmp_path / "Sequential" / "1").mkdir(parents=True)
    (folder / name).write_bytes(data)
    for write in (
        lambda: export(layers(), out_dir=folder),
        lambda: export(layers(), name="Sequential", out_dir=folder),
        lambda: ks.extract_libs(made, folder),
        lambda: ks.model_repository(export(layers(), name="Sequential"), tmp_path),
    ):
        with pytest.raises(FileError, match=f"{name}, which kernship did not write"):
            write()
    assert [*folder.parent.iterdir()] == [folder]
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {name: data}


@pytest.mark.parametrize("earlier", ["Sequential", "other"])
def test_a_file_that_is_no_model_is_kept_beside_an_export(tmp_path, earlier):
    export(layers(), name=earlier, out_dir=tmp_path)
    (tmp_path / "Sequential.onnx").write_bytes(b"my notes")
    with pytest.raises(FileError, match="which kernship did not write"):
        export(layers(), out_dir=tmp_path)
    assert (tmp_path / "Sequential.onnx").read_bytes() == b"my notes"


def test_a_damaged_export_is_replaced(tmp_path):
    model, folder = layers(), tmp_path / "out"
    export(layers(), out_dir=folder)
    for damage in (lambda data: data[: len(data) // 2], lambda data: bytes(len(data))):
        for file in (folder / "manifest.json", folder / "Sequential.onnx"):
            file.write_bytes(damage(file.read_bytes()))
        torch.testing.assert_close(export(model, out_dir=folder)(X), model(X))
