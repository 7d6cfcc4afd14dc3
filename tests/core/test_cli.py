import json

import pytest

from kernship.cli import main

MODEL = """
import torch
from kernship.testing.conformance.kernels import affine

def build():
    print("noise")
    shapes = ({{0: torch.export.Dim("n", max=40)}},)
    return lambda x: affine(x, {scale}, 1), (torch.randn(4),), shapes

def broken():
    return 1 / 0
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODEL.format(scale=2))
    (tmp_path / "other.py").write_text(MODEL.format(scale=3))

    def run(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run


@pytest.mark.parametrize("target", ["out", "net.ksop"])
def test_export_inspect_verify(cli, target):
    exported = cli(f"export net.py:build --arch sm_80,sm_90 --name net -o {target} --json")
    assert exported["archs"] == ["sm_80", "sm_90"]
    listing = cli(f"inspect {exported['path']}")
    for part in ("float32[n]", "n: 0 to 40", "launch affine_kernel", "n % 16 == 0", "sm_80 cubin"):
        assert part in listing
    assert cli(f"inspect {target} --json")["name"] == "net"
    assert cli(f"verify {target} --json")["compared"] is False
    assert "n = 40" in cli(f"verify {target} --model net.py:build --emulate --json")["checked"]
    assert "differs" in cli(f"verify {target} --model other.py:build --emulate", status=1)


def test_a_damaged_file_fails_verification(cli, tmp_path):
    cli("export net.py:build --arch sm_90 -o net.ksop")
    data = bytearray((tmp_path / "net.ksop").read_bytes())
    data[500] ^= 1
    (tmp_path / "net.ksop").write_bytes(data)
    assert "checksum" in cli("verify net.ksop", status=1)
    assert "checksum" in cli("inspect net.ksop --json", status=2)["error"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export net.py", "FILE.py:FUNCTION"),
        ("export gone.py:build", "there is no file gone.py"),
        ("export net.py:gone", "has no function gone"),
        ("export net.py:broken", "net.py:11: ZeroDivisionError"),
        ("export net.py:build --arch sm_1", "unknown architecture"),
        ("inspect gone.onnx", "No such file"),
        ("inspect .", "holds no export"),
        ("inspect net.py", "not a kernship op"),
        ("verify gone", "there is no file or folder"),
        ("conformance --case gone", "there is no case 'gone'"),
    ],
)
def test_bad_input(cli, line, cause):
    assert cause in cli(line, status=2)


def test_doctor(cli):
    checks = {check["name"]: check for check in cli("doctor --json")["checks"]}
    assert checks["triton"]["ok"]
    assert checks["onnxruntime"]["ok"]


def test_conformance(cli):
    report = cli("conformance --emulate --case in_place,delayed_fill --backend onnx --json")
    assert report["emulated"]
    assert [result["status"] for result in report["results"]] == ["passed", "skipped"]
