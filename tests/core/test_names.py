"""A name from a user or a file stays text: in paths, generated source, configs and reports."""

import json

import onnx
import pytest
import torch

import kernship as ks
from kernship.cli import main
from kernship.testing.conformance.kernels import add_one

X = torch.arange(4.0)
ODD = ["../../up", "a'); import os #\"", "{0} %s $(id) *", "größe, ö"]


def files_under(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def keyed(values):
    return {key: add_one(value) for key, value in values.items()}


def test_the_keys_of_arguments_and_results(emulated, kind, tmp_path):
    values = {key: X + i for i, key in enumerate(ODD)}
    if kind == "op":
        ks.capture(keyed, (values,), True, name=ODD[0]).save(path := tmp_path / "op.ksop")
        loaded = ks.Op.load(path)
        assert all(key in loaded.describe() for key in ODD)
    else:
        loaded = ks.load(ks.compile(keyed, (values,), dynamic_shapes=True).out_dir)
    torch.testing.assert_close(loaded(values), {key: x + 1 for key, x in values.items()})


@pytest.mark.parametrize("name", ODD)
@pytest.mark.cold_cache
def test_the_name_of_a_jitted_function_reaches_no_path_or_schema(emulated, tmp_path, name):
    def function(x):
        return add_one(x)

    function.__name__ = function.__qualname__ = name
    fast = ks.jit(function)
    torch.testing.assert_close(fast(X), X + 1)
    torch.testing.assert_close(torch.compile(lambda x: fast(x), backend="aot_eager")(X), X + 1)
    assert {path.parent for path in files_under(tmp_path)} <= {*(tmp_path / "cache").iterdir()}


def test_the_names_of_state_reach_no_path(emulated, tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("/up/a b*", torch.zeros(4))

        def forward(self, x):
            return add_one(getattr(self, "/up/a b*").add_(x))

    compiled = ks.compile(Model(), (X,), name="m", out_dir=tmp_path / "a [1]* $(id) ö")
    assert [*compiled.manifest.buffers.values()] == [f"{compiled.manifest.stem}.state0.pb"]
    loaded = ks.load(compiled.out_dir)
    torch.testing.assert_close([loaded(X), loaded(X)], [X + 1, 2 * X + 1])


@pytest.mark.parametrize("name", ["a/b", "..", "", "m\n", "m\0", "*", "-m", "m" * 129, "é" * 65])
def test_a_name_that_is_no_plain_file_name_is_refused(emulated, tmp_path, name):
    with pytest.raises(ks.Error, match="the name"):
        ks.compile(add_one, (X,), name=name)
    assert files_under(tmp_path) == set()


def test_a_name_with_a_control_character_is_refused(emulated):
    with pytest.raises(ks.Error, match=r"control character: a\\x1b\[2J"):
        ks.capture(add_one, (X,), name="a\x1b[2J")


def test_the_longest_names_work(emulated, tmp_path):
    torch.testing.assert_close(ks.compile(add_one, (X,), name="é" * 64)(X), X + 1)
    ks.capture(add_one, (X,)).save(tmp_path / ("x" * 255))
    torch.testing.assert_close(ks.Op.load(tmp_path / ("x" * 255))(X), X + 1)


def test_a_report_escapes_what_would_steer_a_terminal(emulated, capsys):
    path = ks.compile(add_one, (X,)).onnx_path
    model = onnx.load(path)
    model.graph.node[-1].name = name = "n\x1b[2J\r\x9b"
    onnx.save(model, path)
    assert main(["inspect", str(path)]) == 0
    assert "node n\\x1b[2J\\r\\x9b\n" in capsys.readouterr().out
    assert main(["inspect", str(path), "--json"]) == 0
    assert name in json.loads(capsys.readouterr().out)["nodes"]
    assert main(["inspect", name]) == 2
    assert "cannot read n\\x1b[2J" in capsys.readouterr().err
