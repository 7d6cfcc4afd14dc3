"""Kills, full disks and other processes, while an export or a cache is being written."""

import contextlib
import errno
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from test_bundle import contents

import kernship as ks
from kernship.api import compiler, onnx_hosts
from kernship.serving import bundle
from kernship.support import settings
from kernship.testing.conformance.kernels import add_one, affine

X = torch.ones(4)


class Scaled(torch.nn.Module):
    """Has a file of weights and one of state. Its first result is 3 * `factor` + 1."""

    def __init__(self, factor):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((8192, 4), float(factor)))
        self.register_buffer("total", torch.full((4,), 2.0 * factor))

    def forward(self, x):
        return add_one(self.weight * x + self.total.add_(x) - x)


def export(folder, factor, name="m"):
    return ks.compile(Scaled(factor), (X,), name, ["onnx"], out_dir=folder)


def factor_in(folder):
    return (ks.load(folder)(X).unique().item() - 1) / 3


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir())


ONE_EXPORT = [".data", ".json", ".onnx", ".pb", ".so"]


@pytest.fixture(autouse=True)
def _external_weights(emulated, monkeypatch):
    monkeypatch.setattr(bundle, "_INLINE_BYTES", 0)


@contextlib.contextmanager
def room_for(size):
    """A write past so many bytes of any file fails half done, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        # An import would keep half a .pyc file.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run_script(text, *arguments, **environment):
    script = Path(arguments[0]).parent / "script.py"
    script.write_text(text)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.run([sys.executable, script, *arguments], env=variables).returncode


def test_a_full_disk_at_each_file_of_an_export(tmp_path):
    folder = export(tmp_path / "out", 1).out_dir
    before = contents(folder)
    # The files are written in about the order of their sizes.
    for size in sorted(len(data) for name, data in before.items() if name != "manifest.json"):
        with room_for(size // 2), pytest.raises(ks.Error, match="cannot export to"):
            export(folder, 2)
        assert contents(folder) == before
    assert factor_in(folder) == 1


@pytest.mark.cold_cache
def test_a_full_disk_under_a_saved_op_and_the_cache(tmp_path, capsys):
    op, path = ks.capture(add_one, (X,)), tmp_path / "ops" / "op.ksop"
    op.save(path)
    later = ks.capture(affine, (X, 2.0, 1.0))
    with room_for(1000), pytest.raises(ks.Error, match=r"cannot write .*op\.ksop"):
        later.save(path)
    assert contents(path.parent) == {"op.ksop": bytes(op)}
    assert ks.jit(affine)(X, 2.0, 1.0).tolist() == [3] * 4
    (entry,) = (settings.cache_dir() / "ops").iterdir()
    entry.unlink()
    with room_for(1000):
        result = ks.jit(affine)(X, 2.0, 1.0)
    assert result.tolist() == [3] * 4
    assert "is not cached" in capsys.readouterr().err
    assert contents(entry.parent) == {}


def test_a_full_disk_under_the_compiler_is_not_taken_for_a_fault_of_the_kernel(monkeypatch):
    def fails_once(*arguments, real=triton.compile, **options):
        if next(failures, False):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **options)

    failures = iter([True])
    monkeypatch.setattr(triton, "compile", fails_once)
    with pytest.raises(ks.Error, match=r"cannot use its files.*No space left"):
        ks.capture(add_one, (X,))
    assert ks.capture(add_one, (X,))(X).tolist() == [2] * 4


@pytest.mark.parametrize("name", ["m", "other"])
def test_the_folder_is_one_whole_export_after_every_step(tmp_path, monkeypatch, name):
    """A copy made between two steps is what a kill there would leave."""
    folder, copies = export(tmp_path / "out", 1).out_dir, []

    def copying(step):
        def then_copy(*arguments, **options):
            step(*arguments, **options)
            if Path(arguments[-1]).parent == folder:
                copies.append(shutil.copytree(folder, tmp_path / f"copy{len(copies)}"))

        return then_copy

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(os, "unlink", copying(os.unlink))
        export(folder, 2, name)
    assert [*map(factor_in, copies)] == ([1] * 3 + [2] * 4 if name == "m" else [1] * 4 + [2])
    for copy in copies[2:5] if name == "m" else ():
        export(copy, 3)
        assert suffixes(copy) == ONE_EXPORT


KILLED = """
import resource, signal, sys
import kernship as ks
from kernship.serving import bundle
from test_faults import export

bundle._INLINE_BYTES = 0
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
with ks.emulate():
    export(sys.argv[1], 2)
"""


def test_a_kill_in_the_middle_of_the_weights(tmp_path):
    folder = export(tmp_path / "out", 1).out_dir
    # These belong to the user, and to an export named m.20260101.
    for name in ("m.12345678.txt", "m.20260101.12345678.trt10.engine"):
        (folder / name).touch()
    assert run_script(KILLED, folder, PYTHONDONTWRITEBYTECODE="1") == -signal.SIGXFSZ
    assert [path.stat().st_size for path in folder.glob(".partial-*/**/*.data")] == [100_000]
    assert factor_in(folder) == 1
    export(folder, 3)
    assert factor_in(folder) == 3
    assert suffixes(folder) == sorted([*ONE_EXPORT, ".engine", ".txt"])


def test_a_users_files_with_names_like_ours_are_kept(tmp_path):
    folder = export(tmp_path / "out", 1).out_dir
    (folder / "m.onnx").rename(folder / "first.onnx")
    export(folder, 2)
    (folder / ".partial-notes").mkdir()
    files = [".partial-notes/a", "m.20261231.data", "m.20261231.trt-fp16.engine"]
    for name in files:
        (folder / name).write_text(name)
    export(folder, 3)
    assert [(folder / name).read_text() for name in files] == files
    assert [factor_in(folder / "first.onnx"), factor_in(folder)] == [1, 3]
    assert suffixes(folder).count(".pb") == 2


def test_a_first_export_that_fails_while_publishing_leaves_no_weights(tmp_path, monkeypatch):
    def all_but_the_model(source, target, real=os.replace):
        if Path(target).suffix == ".onnx":
            raise OSError(errno.EIO, "Input/output error")
        real(source, target)

    monkeypatch.setattr(os, "replace", all_but_the_model)
    with pytest.raises(ks.Error, match="Input/output error"):
        export(tmp_path / "out", 1)
    assert suffixes(tmp_path / "out") == [".so"]


def test_without_locks_another_writers_files_are_left_alone(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    folder = export(tmp_path / "out", 1).out_dir
    (folder / ".partial-busy").mkdir()
    (folder / "m.12345678.data").touch()
    export(folder, 2)
    assert factor_in(folder) == 2
    assert suffixes(folder) == ["", ".data", *ONE_EXPORT]


@pytest.mark.parametrize(
    ("module", "reader"), [(compiler, "Compiled"), (onnx_hosts, "OnnxSession")]
)
def test_an_export_that_another_overtakes_never_runs_as_that_one(
    tmp_path, monkeypatch, module, reader
):
    other, real = export(tmp_path / "other", 2), getattr(module, reader)

    def overtaken(*arguments):
        ks.extract_libs(other, tmp_path / "out")
        return real(*arguments)

    monkeypatch.setattr(module, reader, overtaken)
    with pytest.raises(ks.Error, match="was replaced"):
        export(tmp_path / "out", 1)(X)


# Forks after the imports, which take longer than all the rest.
RACING = """
import multiprocessing.connection, sys
import kernship as ks
import kernship.api.jit.decorator, kernship.assembly.function, onnxruntime, torch._dynamo
from kernship.testing.conformance.kernels import affine
from kernship.serving import bundle
from test_faults import X, export

def work(rank):
    barrier.wait()
    with ks.emulate():
        assert ks.jit(affine)(X, 2.0, float(rank)).tolist() == [2 + rank] * 4
        kernel = ks.cuda("__global__ void k(float* x) { *x = 1; }", "k")
        barrier.wait()
        assert "k" in ks.capture(lambda x: kernel[1, 1](x), (X,)).source()
        barrier.wait()
        try:
            assert export(None, rank)(X).unique().item() == 3 * rank + 1
        except ks.Error as error:
            assert any(cause in str(error) for cause in ("was replaced", "No such file")), error

bundle._INLINE_BYTES = 0
processes = multiprocessing.get_context("fork")
barrier = processes.Barrier(8, timeout=600)
workers = [processes.Process(target=work, args=(rank,), daemon=True) for rank in range(8)]
for worker in workers:
    worker.start()
waiting = {worker.sentinel: worker for worker in workers}
while waiting:
    worker = waiting.pop(multiprocessing.connection.wait(waiting)[0])
    worker.join()
    assert worker.exitcode == 0
"""


@pytest.mark.cold_cache
def test_eight_processes_share_one_cache(tmp_path):
    cache = settings.cache_dir()
    assert run_script(RACING, cache) == 0
    assert [len([*(cache / part).iterdir()]) for part in ("ops", "cuda")] == [1, 1]
    assert [*cache.rglob("*partial*")] == []
    assert suffixes(cache / "m") == ONE_EXPORT
    export(tmp_path / "own", 1)  # the emulator runs only kernels that this process has captured
    assert factor_in(cache / "m") in range(8)
