"""The disk cache of jitted ops: it spares every compilation, and never serves a stale op."""

import importlib
import itertools
import os
import subprocess
import sys
import textwrap

import pytest
import torch
import triton
import triton.language as tl

import kernship as ks
from kernship import emulation
from kernship.api.jit import cache
from kernship.frontends.cuda import binaries as cuda_binaries
from kernship.frontends.triton import binaries as triton_binaries
from kernship.support import settings
from kernship.testing.conformance.kernels import affine

pytestmark = pytest.mark.cold_cache

HELPER = """
import triton
import triton.language as tl

ADDEND = tl.constexpr({addend})
ROUNDED = tl.{rounded}

@triton.jit
def helper(value):
    return (value * {factor}).to(ROUNDED).to(tl.float32)

def scale():
    return {scale}
"""
WRAPPER = """
import os
import triton
import triton.language as tl
import cached_helper
from cached_helper import helper

SHIFT = tl.constexpr({shift})

@triton.jit
def kernel(y, scale):
    tl.store(y, helper(tl.load(y)) * scale + SHIFT + cached_helper.ADDEND + {literal})

def make(closed):
    def wrapper(y):
        kernel[(1,)](y, cached_helper.scale() * closed * float(os.environ["SCALE"]))
        return y
    return wrapper
"""
USUAL = {"factor": 1, "addend": 0, "rounded": "float32", "scale": 1, "shift": 0, "literal": 0}


@pytest.fixture
def compilations(monkeypatch):
    """Every request to Triton's compiler, even one that its own cache answers."""
    seen = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: seen.append(src))
    return seen


def entries():
    return sorted((settings.cache_dir() / "ops").glob("[!.]*"))


def test_each_change_shows_and_no_change_compiles_nothing(
    device, tmp_path, monkeypatch, compilations
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def result(closed=1, environment="1", **changes):
        monkeypatch.setenv("SCALE", environment)
        for name, text in (("cached_helper", HELPER), ("cached_wrapper", WRAPPER)):
            (tmp_path / f"{name}.py").write_text(text.format(**USUAL | changes))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        wrapper = importlib.import_module("cached_wrapper").make(closed)
        return ks.jit(wrapper)(torch.full((1,), 1.5, device=device)).item()

    cases = [
        ({}, 1.5),
        ({"literal": 10}, 11.5),
        ({"shift": 20}, 21.5),
        ({"addend": 30}, 31.5),
        ({"rounded": "int32"}, 1),
        ({"factor": 2}, 3),
        ({"scale": 4}, 6),
        ({"closed": 6}, 9),
        ({"environment": "8"}, 12),
    ]
    assert [result(**changes) for changes, _ in cases] == [expected for _, expected in cases]
    assert len(entries()) == len(cases) <= len(compilations)
    compilations.clear()
    assert [result(**changes) for changes, _ in cases] == [expected for _, expected in cases]
    assert compilations == []


def test_a_flag_or_another_compiler_misses(emulated, monkeypatch):
    def count():
        ks.jit(affine)(torch.ones(4), 2.0, 1.0)
        return len(entries())

    assert (count(), count()) == (1, 1)
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert count() == 2
    monkeypatch.setattr(triton.runtime.cache, "triton_key", lambda: "another release")
    assert count() == 3


def test_a_value_with_no_lasting_name_is_not_cached(emulated):
    class Factor:
        value = 2

    @triton.jit
    def kernel(y, FACTOR: tl.constexpr):
        tl.store(y, 3.0)

    y, factor = torch.ones(1), Factor()
    ks.jit(lambda y: kernel[(1,)](y, factor) and None)(y)
    assert (y.item(), entries()) == (3, [])


def test_an_edited_header_misses(tmp_path, monkeypatch, emulated):
    header, launched = tmp_path / "value.cuh", []
    source = '#include "value.cuh"\n__global__ void put(float* y) { *y = kValue; }'
    monkeypatch.setattr(emulation, "handle_launch", lambda launch: launched.append(launch.digest))
    submit, submitted = cuda_binaries.submit, []
    monkeypatch.setattr(cuda_binaries, "submit", lambda *a: submitted.append(a) or submit(*a))
    for value in (1, 1, 2):
        header.write_text(f"constexpr float kValue = {value};")
        wrapper = lambda y: ks.cuda(source, "put", include_dirs=[tmp_path])[1, 1](y)  # noqa: E731
        ks.jit(wrapper)(torch.ones(1))
    assert launched[0] == launched[1] != launched[2]
    assert len(submitted) == 2


def test_a_cubin_known_from_an_aligned_call_does_not_refuse_a_cached_op(emulated, monkeypatch):
    def result(offset):
        """With two elements there are no vector loads, so alignment does not change the cubin."""

        def wrapper(x):
            return affine(affine(x, 2.0, 0.0)[offset : offset + 2], 1.0, 0.0)

        return ks.jit(wrapper)(torch.ones(8))[0].item()

    assert result(1) == 2
    # Forget what was compiled, as a new process would.
    monkeypatch.setattr(triton_binaries, "_assumed", {})
    monkeypatch.setattr(cache, "_compiled_here", set())
    assert (result(0), result(1)) == (2, 2)


def test_damage_or_a_folder_that_cannot_be_written_costs_only_time(emulated, capfd, monkeypatch):
    def result():
        return ks.jit(affine)(torch.ones(4), 2.0, 1.0).tolist()

    result()
    (entry,) = entries()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], b"[]\n" + whole, whole[:-1] + bytes([whole[-1] ^ 1])):
        entry.write_bytes(damaged)
        assert result() == [3] * 4
        assert entry.read_bytes() == whole
    monkeypatch.setenv("KERNSHIP_CACHE_DIR", str(entry))
    assert result() == [3] * 4
    assert "is not cached: cannot write" in capfd.readouterr().err


PROGRAM = """
import os, pathlib, signal, sys, torch, triton
import kernship as ks
from kernship import emulation
from kernship.testing.conformance.kernels import affine
from kernship.api.jit import cache

role, on_gpu = sys.argv[1], sys.argv[2] == "cuda"
if role == "killed":
    def half(path, data, write=pathlib.Path.write_bytes):
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.write_bytes = half
if role == "warm":
    triton.compile = None
    # The emulator cannot run what this process has not compiled.
    cache.can_emulate, emulation.handle_launch = (lambda op: True), (lambda launch: None)
fast = ks.jit(lambda x: affine(x[::2].contiguous(), 2.0, 1.0))
if on_gpu:
    assert fast(torch.ones(10 if role == "warm" else 8, device="cuda")).unique().tolist() == [3]
else:
    with ks.emulate():
        result = fast(torch.ones(10 if role == "warm" else 8))
    assert role == "warm" or result.tolist() == [3] * 4
"""


def test_a_kill_then_racing_writers_then_a_warm_process(device, tmp_path):
    script, seeds = tmp_path / "program.py", itertools.count()
    script.write_text(textwrap.dedent(PROGRAM))

    def start(role):
        environment = os.environ | {"PYTHONHASHSEED": str(next(seeds))}
        return subprocess.Popen([sys.executable, script, role, device], env=environment)

    assert start("killed").wait() == -9
    assert entries() == []
    assert [writer.wait() for writer in [start("writer") for _ in range(2)]] == [0, 0]
    assert len(entries()) == 1
    assert start("warm").wait() == 0
