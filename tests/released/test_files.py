"""Files that a release wrote. They are never edited: every later release must open them whole."""

import ctypes
import shutil
from pathlib import Path

import programs
import pytest
import torch
import triton
import tuned
from recording import Map
from support import ROOT, agree, dim, node_ops, output_of

import kernship as ks
from kernship import emulation
from kernship.cli import main
from kernship.serving import manifest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def axpy_on_the_host(launch):
    x, y = (int.from_bytes(launch.param(i, 8), "little") for i in (0, 1))
    a = ctypes.c_float.from_buffer_copy(launch.param(2, 4)).value
    n = min(int.from_bytes(launch.param(3, 4), "little"), launch.grid[0] * launch.block[0])
    x, y = ((ctypes.c_float * n).from_address(address) for address in (x, y))
    y[:] = [old + a * new for old, new in zip(y, x, strict=True)]


@pytest.fixture
def runnable(monkeypatch):
    """Lets the emulator run the kernel of some ops."""
    monkeypatch.setattr(emulation, "_kernels", {})

    def teach(*ops):
        for binary in (binary for op in ops for binary in op._data.binaries):
            emulation.register(binary.cubin, axpy_on_the_host)

    return teach


def test_an_op_gives_its_results(stored, device, runnable):
    runnable(op := ks.Op.load(stored / "wrapper.ksop"))

    def reference(*inputs):
        return programs.wrapper(*inputs, programs.reference_axpy)

    for rows in (1, 4, 5, 8, 64):
        x, total = torch.randn(rows, programs.WIDTH), torch.randn(programs.WIDTH)
        agree(op, reference, x, total, 0.3, device=device)
    with pytest.raises(ks.Error, match="rows"):
        op(torch.ones(65, programs.WIDTH, device=device), total.to(device), 1.0)
    assert "y[i] += a * x[i]" in op.source()


def test_an_op_launches_as_it_did(stored, driver):
    op, x = driver.learn(ks.Op.load(stored / "tiled.ksop")), torch.ones(37, 32)
    _, (seen,) = driver.of(op, x, 999)
    assert (seen.grid, seen.block, seen.cluster) == ((37, 2, 1), (64, 1, 1), (1, 2, 1))
    assert (seen.shared_bytes, seen.pdl, seen.cooperative) == (65536, True, False)
    assert seen.params[1] == (999).to_bytes(2, "little")
    assert Map.of(seen.params[0]) == (
        x.data_ptr(),
        (32, 37),
        (128,),
        (32, 8),
        (1, 1),
        7,
        0,
        3,
        2,
        0,
    )


def test_a_model_gives_its_results(stored, device, runnable):
    runnable(*node_ops(model := ks.load(stored / "model")))
    program = programs.Model if model.manifest.format == 1 else programs.Products
    if program is programs.Products:
        runnable(ks.Op.load(model.op_path))
    for backend in model.manifest.backends:
        model.reset_state()
        reference = program(programs.reference_axpy)
        for rows, a in ((1, 0.5), (5, -1.25), (4, 3.0), (64, 0.1)):
            x = torch.randn(rows, programs.WIDTH)
            result, expected = model.run((x.to(device), a), backend), reference(x, a)
            torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, check_device=False)
    assert main(["verify", str(stored / "model")]) == 0


def test_tuning_results_are_used(stored, emulated, monkeypatch):
    if not (cache := stored / f"triton-{triton.__version__}").exists():
        pytest.skip("tuning results belong to one release of Triton")
    monkeypatch.setenv("KERNSHIP_CACHE_DIR", str(cache))
    op = ks.capture(tuned.chosen_block, (torch.ones(8),), ({0: dim("n", 100)},))
    assert [op(torch.ones(n)).item() for n in (1, 16, 17, 100)] == [128, 64, 128, 128]


def test_the_schema_only_grows(stored):
    flatc = ROOT / "build/cpp/deps/bin/flatc"
    assert not output_of(flatc, "--conform", stored / "op.fbs", ROOT / "src/op/op.fbs")


def test_the_format_that_is_written_has_stored_files():
    op = ks.capture(torch.zeros_like, (torch.ones(1),), archs="sm_90")
    for version in (int.from_bytes(bytes(op)[4:8], "little"), manifest.FORMAT):
        assert Path(__file__).with_name(f"format{version}").is_dir()
