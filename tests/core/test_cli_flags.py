"""The command takes ordinary spellings, and its errors speak of flags and not of Python."""

import re
import sys

import pytest
import torch
from support import ROOT
from test_cli import cli

from kernship.cli.wording import IN_FLAGS

__all__ = ["cli"]

MORE = """
import torch
model = torch.nn.Linear(4, 4)
def linear(): return model, torch.ones(4)
def exits(): raise SystemExit(0)
"""


def test_spellings(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    made = cli("export ~/net.py:build --arch 8.0;9.0 --backends ONNX --out=~/out --json")
    assert (made["path"], made["archs"]) == (f"{tmp_path}/out/lambda.onnx", ["sm_80", "sm_90"])
    assert cli("verify ~/out --json")["ok"]
    cli("export net.py:build --arch 90 --tactics 0.0 --name cached")
    assert cli("inspect cached --json")["name"] == "cached"
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export net.py:build --arch 7.5", "--arch/--archs: unknown architecture '7.5'"),
        ("export net.py:build --arch=", "--arch/--archs: name at least one"),
        ("export net.py:build --backend onxx", "--backend/--backends: unknown back end 'onxx'"),
        ("export net.py:build --plugin-api v9", "--plugin-api: invalid choice"),
        ("export net.py:build --tactics -1", "--tactics: expected a whole number of 0 or more"),
        ("export net.py:build --name a/b", "--name 'a/b' must be"),
        ("export net.py:build --out=", "--out/--out-dir: the path is empty"),
        ("export net.py:build --layout model-repository -o r --served-at r", "--served-at must"),
        ("export more.py:linear --arch 90 -o a.ksop", "by giving --out a folder"),
        ("export more.py:model", "name a function that returns (model, inputs)"),
        ("export more.py:exits", "SystemExit"),
        (f"export {'x' * 300}.py:build", "name too long"),
        (f"inspect {'x' * 300}", "name too long"),
        (f"verify {'x' * 300}", "name too long"),
        ("verify out --tolerance nan", "--tolerance: expected a number"),
        ("conformance --backend gone", "--backend: there is no back end"),
        ("kernels build --arch 9", "--arch/--archs: unknown architecture"),
        ("kernels list --cc 8.6", "--cc: expected a whole number"),
        ("kernels test --jobs 0", "--jobs: expected a whole number above 0"),
        ("export net.py:build", "there is no GPU to build for; pass --arch"),
    ],
    ids=lambda text: text[:40],
)
def test_an_error_names_the_flag(cli, tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delitem(sys.modules, "more", raising=False)
    (tmp_path / "more.py").write_text(MORE)
    message = cli(f"{line} --json", status=2)["error"]
    assert cause in message
    assert not re.search(
        r"archs=|kernship\.\w+|test_cli|<unknown>", message.replace(str(tmp_path), "")
    )


def test_each_reworded_phrase_is_still_in_a_message():
    files = (f for f in ROOT.glob("python/**/*.py") if f.name != "wording.py")
    source = "".join(file.read_text() for file in files)
    assert [phrase for phrase in IN_FLAGS if phrase not in source] == []
