"""Installs the last commit as a user would, with the newest dependencies: `make packages`."""

import os
import shutil
import sys
import zipfile

import pytest
from support import ROOT, output_of

UV = ROOT / ".venv/bin/uv"
SERVE = """
import importlib.util, sys, torch, kernship as ks
assert importlib.util.find_spec("triton") is None
model = ks.load(sys.argv[1])
print(model.name, *model.input_dtypes)
if torch.cuda.is_available():
    assert model(torch.ones(1, 3, 128, device="cuda")).isfinite().all()
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a source") / "kern ship"
    output_of("git", "clone", "--quiet", ROOT, folder)
    return folder


def built(kind, clone):
    output_of(UV, "build", f"--{kind}", "-p", sys.executable, "-o", clone.with_name(kind), clone)
    return next(clone.with_name(kind).glob("kernship-*"))


@pytest.fixture(scope="module")
def wheel(clone):
    file = built("wheel", clone)
    assert "-cp312-abi3-" in file.name
    assert "kernship/_native.abi3.so" in zipfile.ZipFile(file).namelist()
    return file


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_an_installation_works_outside_the_checkout(route, clone, wheel, tmp_path, monkeypatch):
    urls = {"wheel": wheel.as_uri(), "git": f"git+{clone.as_uri()}"}
    url = built("sdist", clone).as_uri() if route == "sdist" else urls[route]
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (home := tmp_path / "a new place").mkdir()
    monkeypatch.chdir(home)
    python, command = home / "env/bin/python", home / "env/bin/kernship"
    output_of(sys.executable, "-m", "venv", "env")
    # uv links the dependencies from its cache, where pip would copy gigabytes.
    output_of(UV, "pip", "install", "-p", python, "-r", clone / "pyproject.toml", "--extra", "ort")
    # In two steps, since Python 3.12.1's pip cannot parse "kernship[ort] @ git+file:///...".
    output_of(python, "-m", "pip", "install", url)
    output_of(python, "-m", "pip", "install", "--no-index", "kernship[ort]")
    (package,) = home.glob("env/lib/*/site-packages/kernship")
    assert (package / "py.typed").exists() and "class Op:" in (package / "_native.pyi").read_text()

    shutil.copytree(clone / "examples", "examples")
    demo = output_of(python, "examples/demo.py", "--out", "an export")
    assert demo.endswith("The export matches eager.\n")
    output_of(command, "kernels", "build", "--kernel", "argmax", "--arch", "sm_90", "-o", "the ops")
    assert [*home.glob("the ops/**/*.ksop")]

    prefix = os.environ.get("KERNSHIP_TEST_PREFIX", ROOT / "build/cpp/deps")
    settings = [f"-Dkernship_DIR={package}/lib/cmake/kernship", f"-DCMAKE_PREFIX_PATH={prefix}"]
    output_of("cmake", "-S", "examples/cpp", "-B", "a build", *settings)
    output_of("cmake", "--build", "a build")

    shutil.rmtree("examples")
    output_of(UV, "pip", "uninstall", "-p", python, "triton")
    assert output_of(python, "-c", SERVE, "an export") == "block x\n"
    shutil.rmtree("env")


@pytest.mark.parametrize("language", ["cute", "cutile", "tilelang", "tirx"])
def test_a_languages_example_runs_with_only_its_extra(language, wheel, tmp_path):
    output_of(UV, "venv", "--python", sys.executable, tmp_path / "env")
    python, example = (
        tmp_path / "env/bin/python",
        ROOT / f"examples/frontends/{language}_example.py",
    )
    output_of(UV, "pip", "install", "-p", python, f"{wheel}[{language}]")
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    output_of(python, example, "--arch", "sm_90", "--out", tmp_path, env=bare)
    assert (tmp_path / f"{language}_gemm.ksop").exists()
    shutil.rmtree(tmp_path / "env")


def test_the_extra_all_has_a_solution(clone):
    pins = output_of(UV, "pip", "compile", clone / "pyproject.toml", "--extra", "all")
    for name in ("cuda-tile", "nvidia-cutlass-dsl", "onnxruntime-gpu", "tensorrt", "tilelang"):
        assert f"\n{name}==" in pins
