"""The installed package, and the examples that use it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, output_of

import kernship as ks

# ONNX Runtime's headers and library, and cuda.h, for building the C++ examples.
PREFIX = os.environ.get("KERNSHIP_TEST_PREFIX", str(ROOT / "build/cpp/deps"))


@pytest.mark.parametrize("library", ["runtime", "onnxruntime"])
def test_a_library_is_small_and_self_contained(library):
    path = ks.library_path(library)
    assert Path(path).stat().st_size < 2_000_000
    needed = set(re.findall(r"Shared library: \[([\w+-]+)", output_of("readelf", "-d", path)))
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "libstdc++", "libgcc_s", "ld-linux-x86-64"}


def test_importing_imports_no_framework():
    script = "import sys, kernship; print({'torch', 'triton'} & set(sys.modules))"
    assert output_of(sys.executable, "-c", script) == "set()\n"


def test_export_needs_no_gpu_and_no_compiler(tmp_path):
    model = f"{ROOT}/examples/transformer_block.py:build"
    bare = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "kernship", "export", model, "-o", tmp_path / "out"]
    output_of(*command, "--arch", "sm_80,sm_90,sm_100,sm_120", env=os.environ | bare)
    assert ks.load(tmp_path / "out").manifest.archs == ["sm_80", "sm_90", "sm_100", "sm_120"]
    refusal = subprocess.run(command, env=os.environ | bare, text=True, capture_output=True)
    assert refusal.returncode == 2
    assert "pass --arch" in refusal.stderr


def test_the_demo(tmp_path):
    printed = output_of(sys.executable, ROOT / "examples/demo.py", "--out", tmp_path)
    assert ("running emulated" in printed) != torch.cuda.is_available()
    assert "natively\n" in printed and "in ONNX Runtime\n" in printed
    assert printed.endswith("The export matches eager.\n")


@pytest.fixture
def examples(tmp_path):
    """The C++ examples, built as an outside project against the installed CMake package."""
    settings = [f"-Dkernship_DIR={ks.cmake_dir()}", f"-DCMAKE_PREFIX_PATH={PREFIX}"]
    output_of("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, *settings)
    output_of("cmake", "--build", tmp_path)
    return tmp_path


def test_the_cpp_examples_build(examples):
    for name in ("generate", "run_op", "run_model"):
        assert "python" not in re.sub(r"path: .*", "", output_of("readelf", "-d", examples / name))


@pytest.mark.gpu
@pytest.mark.skipif(
    "KERNSHIP_TEST_PREFIX" not in os.environ, reason="needs a CUDA build of ONNX Runtime"
)
def test_the_cpp_examples_run(examples):
    output_of(sys.executable, ROOT / "examples/cpp/prepare.py", examples)
    assert output_of(examples / "run_op", examples / "rmsnorm.ksop").count("right") == 4
    assert "right" in output_of(examples / "run_model", examples)
