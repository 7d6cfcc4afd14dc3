"""Compiling CUDA C++, PTX and cubins with no GPU: errors, headers, the cache and listings."""

import importlib.util
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_support import driver, prepare  # noqa: F401
from support import ROOT, refused_at

import kernship as ks
from kernship import _native
from kernship.assembly.analysis import analyse
from kernship.assembly.function import op_options
from kernship.frontends.cuda import binaries, toolkit
from kernship.support import settings
from kernship.testing.conformance import kernels as triton_kernels
from kernship.tracing.declared import DeclaredSizes

# ruff: noqa: F811

STORE = 'extern "C" __global__ void k(int* x) { *x = VALUE; }'
X = torch.zeros(1, dtype=torch.int32)


def op_of(kernel, archs=("sm_90",), x=X, **options):
    return ks.capture(lambda x: kernel[1, 1](x, **options), (x,), archs=archs)


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows with each. Nothing is remembered in memory, as in a new process."""
    calls, real = [], toolkit.compile_source

    class Forgetful(dict):
        def __setitem__(self, key, value):
            pass

    monkeypatch.setattr(toolkit, "compile_source", lambda *a: calls.append(a) or real(*a))
    monkeypatch.setattr(binaries, "_jobs", Forgetful())
    return calls


def test_an_error_points_into_a_python_literal():
    before = inspect.currentframe().f_lineno
    source = """
        __global__ void k(int* x) {
          printf("%d\\n", *x);
          *x = missing;
        }"""
    place = (
        rf"{__file__}:{before + 4}: error: identifier \"missing\" is undefined\n +\*x = missing;"
    )
    for text in (source, "#define UNUSED\n" + inspect.cleandoc(source)):
        with pytest.raises(ks.Error, match=f"does not compile for sm_90:\n{place}"):
            op_of(ks.cuda(text, "k"))


def test_an_error_points_into_another_module_a_file_or_a_header(tmp_path, monkeypatch):
    (tmp_path / "holder.py").write_text('\n\nTEXT = """\n__global__ void k() { oops; }\n"""\n')
    (tmp_path / "k.cu").write_text("\n__global__ void k() { oops; }")
    (tmp_path / "helper.cuh").write_text("\n\n\n\noops x;")
    monkeypatch.syspath_prepend(tmp_path)
    for source, place in (
        (importlib.import_module("holder").TEXT, f"{tmp_path}/holder.py:4"),
        (tmp_path / "k.cu", f"{tmp_path}/k.cu:2"),
        ("#include <helper.cuh>", f"{tmp_path}/helper.cuh:5"),
        ("\n" + "spoo"[::-1] * 2 + " y;", f"line 2 of the source given at {__file__}:\\d+"),
    ):
        with pytest.raises(ks.Error, match=f"\n{place}: error"):
            op_of(ks.cuda(source, "k", include_dirs=[tmp_path]))


@pytest.mark.parametrize(
    "source",
    [
        "__global__ void other(int*) {}",
        "__device__ void k(int*) {}",
        "__device__ int k;",
        "__global__ void k(int*) {} __global__ void k(float*) {}",
        "template <int N> __global__ void k(int*) {}",
        "__global__ void k(int*);",
    ],
)
def test_an_entry_must_name_one_kernel(source):
    with pytest.raises(ks.Error, match=r"does not name exactly one __global__|no kernel k"):
        op_of(ks.cuda(source, "k"))


@pytest.mark.parametrize(
    ("source", "entry", "options", "cause"),
    [
        ("absent.cu", "k", {}, "cannot read .*absent.cu"),
        (None, "k", {}, "must be text, bytes or a path"),
        (STORE, "", {}, "entry must be a kernel's name"),
        (STORE + "\0x", "k", {}, "neither UTF-8 text nor a cubin"),
        (b"\x7fELF", "k", {"signature": ""}, "malformed"),
        (STORE, "k", {"include_dirs": ["absent"]}, "absent does not exist"),
        (STORE, "k", {"options": ["-I."]}, "use include_dirs"),
        (STORE, "k", {"options": ["-arch=sm_80"]}, "use archs"),
        (STORE, "k", {"options": ["-rdc=true"]}, "compiled whole"),
        (STORE, "k", {"defines": {"A B": 1}}, "a define is"),
        (STORE, "k", {"defines": 3}, "wrong type"),
        (STORE, "k", {"archs": ["sm_80a"]}, "no sm_80a"),
        (STORE, "k", {"signature": "int* x"}, "signature is for PTX"),
        (".version 8.0\n", "k", {}, "PTX does not say its parameters' types"),
    ],
)
def test_a_wrong_definition_is_refused_at_its_line(source, entry, options, cause):
    def define():
        ks.cuda(source, entry, **options)  # refused

    with refused_at(define, cause):
        define()


def test_an_unknown_option_is_named():
    with pytest.raises(ks.Error, match="--no-such"):
        op_of(ks.cuda(STORE, "k", options=["--no-such"]))


def test_cccl_and_the_c_headers_compile():
    source = """
        #include <cfloat>
        #include <limits.h>
        #include <math.h>
        constexpr float kLeast = -INFINITY, kNothing = NAN;
        static_assert(INT_MAX == 0x7fffffff && kLeast < -FLT_MAX && 1 + FLT_EPSILON > 1);
        #include <stdint.h>
        #include <cooperative_groups.h>
        #include <cub/block/block_reduce.cuh>
        #include <mma.h>
        __global__ void k(int32_t* x) {
          __shared__ cub::BlockReduce<float, 64>::TempStorage room;
          *x = cub::BlockReduce<float, 64>(room).Sum(x[threadIdx.x] ? kLeast : kNothing);
          cooperative_groups::this_grid().sync();
        }"""
    assert "shfl" in op_of(ks.cuda(source, "k")).source("ptx")


def test_a_header_of_the_users_wins_over_a_stand_in(tmp_path):
    (tmp_path / "math.h").write_text("#define VALUE 98765")
    kernel = ks.cuda(f'#include "math.h"\n{STORE}', "k", include_dirs=[tmp_path])
    assert "98765" in op_of(kernel).source("ptx")


@pytest.mark.parametrize(
    "source", ["static __global__ void k(int*) {}", "namespace { __global__ void k(int* x) {} }"]
)
def test_a_kernel_with_internal_linkage_is_found(source):
    assert op_of(ks.cuda(source, "k")).summary()["inputs"][0]["written"]


def test_cutlass_compiles_and_its_types_are_known():
    if importlib.util.find_spec("cutlass_library") is None:
        pytest.skip("needs the package nvidia-cutlass")
    source = """
        #include <cutlass/bfloat16.h>
        #include <cute/arch/mma_sm90_gmma.hpp>
        __global__ void k(cutlass::bfloat16_t* x) { cute::warpgroup_arrive(); *x = *x + *x; }"""
    kernel = ks.cuda(source, "k", archs=["sm_90a"])
    assert "wgmma.fence" in op_of(kernel, x=X.bfloat16()).source("ptx")
    with pytest.raises(ks.Error, match=r"takes a tensor of torch\.bfloat16"):
        op_of(kernel, x=X.half())


def test_only_portable_code_carries_ptx(driver):
    source = '__global__ void k(int* x) { asm volatile("wgmma.fence.sync.aligned;"); }'
    with pytest.raises(ks.Error, match="does not compile for sm_90:"):
        op_of(ks.cuda(source, "k"))
    specific = op_of(ks.cuda(source, "k", archs=["sm_90a"]))
    plain = op_of(ks.cuda(STORE, "k", defines={"VALUE": 1}))
    with ks.emulate("sm_100"):
        plain(X)
        with pytest.raises(ks.Error, match="no binary runs on"):
            specific(X)
    assert len(driver.launches) == 1


@pytest.mark.cold_cache
def test_a_change_to_anything_shows_through_a_warm_cache(tmp_path, compilations, monkeypatch):
    first, second, file = tmp_path / "first", tmp_path / "second", tmp_path / "k.cu"
    first.mkdir()
    (second / "deep").mkdir(parents=True)
    (second / "deep/outer.cuh").write_text('/* a */ # include \\\n "inner.cuh"')
    (second / "deep/inner.cuh").write_text("#include <value.cuh>")
    (second / "value.cuh").write_text("#define VALUE 1000 + MORE")
    file.write_text(f"#include <deep/outer.cuh>\n{STORE}")

    def stored(more=1, arch="sm_90", **options):
        kernel = ks.cuda(file, "k", include_dirs=[first, second], defines={"MORE": more}, **options)
        before = len(compilations)
        ptx = op_of(kernel, [arch]).source("ptx")
        return int(ptx.split("st.global")[0].rpartition(",")[2].strip(" ;\n\t")), len(
            compilations
        ) - before

    assert [stored(), stored(), stored(2), stored()] == [(1001, 1), (1001, 0), (1002, 1), (1001, 0)]
    (second / "value.cuh").write_text("#define VALUE 2000 + MORE")
    assert stored() == (2001, 1)
    (first / "value.cuh").write_text("#define VALUE 3000 + MORE")
    assert stored() == (3001, 1)
    file.write_text(file.read_text().replace("= VALUE", "= 10 + VALUE"))
    assert stored() == (3011, 1)
    assert stored(arch="sm_80") == stored(options=["--use_fast_math"]) == (3011, 1)
    monkeypatch.setattr(toolkit, "version", lambda library: "a later one")
    assert stored() == (3011, 1)


def files_of(kernel):
    with analyse(
        lambda x: kernel[1, 1](x), (X,), op_options(DeclaredSizes(None), "sm_90")
    ) as analysis:
        return analysis.kernels.files()


def test_capture_lists_the_headers(tmp_path):
    (tmp_path / "value.h").write_text("#include <cuda_fp16.h>\n#define VALUE 1")
    files = files_of(ks.cuda(f'#include "value.h"\n{STORE}', "k", include_dirs=[tmp_path]))
    assert files[f"{tmp_path}/value.h"] == _native.digest((tmp_path / "value.h").read_bytes())
    assert files[f"{tmp_path}/cuda_fp16.h"] is None
    assert any(path.endswith("/cuda_fp16.hpp") and digest for path, digest in files.items())


@pytest.mark.cold_cache
def test_a_header_named_by_a_macro_is_never_cached(tmp_path):
    kernel = ks.cuda(f'#define H "value.h"\n#include H\n{STORE}', "k", include_dirs=[tmp_path])
    for value in ("12345", "54321"):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        assert value in op_of(kernel).source("ptx")
    assert files_of(kernel) is None


def test_making_a_kernel_again_sees_an_edited_header(tmp_path, driver):
    def launch(name):
        (tmp_path / "name.h").write_text(f"#define NAME {name}")
        source = '#include "name.h"\nextern "C" __global__ void NAME() {}'
        kernel = ks.cuda(source, "NAME", include_dirs=[tmp_path])
        kernel[1, 1]()
        assert ks.cuda(source, "NAME", include_dirs=[tmp_path]) is kernel
        return driver.last.entry

    assert [launch("one"), launch("another")] == ["one", "another"]


@pytest.mark.cold_cache
def test_repeated_eager_calls_compile_and_build_once(driver, compilations):
    kernel = ks.cuda("__global__ void once(int* x, int n) {}", "once")
    for n in range(1, 20):
        kernel[n, n](torch.zeros(n, dtype=torch.int32), n)
    assert (len(driver.launches), len(compilations), len(kernel.prepared)) == (19, 1, 1)


def test_the_fingerprint_tells_kernels_apart_without_compiling(compilations, monkeypatch):
    changes = [{}, {"defines": {"A": 1}}, {"defines": {"A": 2}}, {"options": ["-G"]}]
    changes += [
        {"archs": ["sm_90a"]},
        {"aligned": 16},
        {"multiple_of": {0: 2}},
        {"include_dirs": "."},
    ]
    kernels = [ks.cuda(STORE, "k", **change) for change in changes]
    kernels += [ks.cuda(STORE, "j"), ks.cuda(STORE + " ", "k")]
    prints = [kernel.fingerprint() for kernel in kernels]
    assert len(set(prints)) == len(kernels)
    assert ks.cuda(STORE.encode(), "k").fingerprint() == prints[0]
    monkeypatch.setattr(toolkit, "version", lambda library: "a later one")
    assert ks.cuda(STORE.encode(), "j").fingerprint() not in prints
    assert not compilations


@pytest.mark.cold_cache
def test_a_damaged_or_unwritable_cache_costs_only_a_compilation(
    compilations, tmp_path, monkeypatch
):
    kernel = ks.cuda(STORE, "k", defines={"VALUE": 7})
    expected = bytes(op_of(kernel))
    (entry,) = (settings.cache_dir() / "cuda").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:200] + b"AAAA" + whole[204:].replace(b"7", b"8")):
        entry.write_bytes(damaged)
        assert bytes(op_of(kernel)) == expected
        assert entry.read_bytes() == whole
    monkeypatch.setenv("KERNSHIP_CACHE_DIR", str(entry))
    assert bytes(op_of(kernel)) == expected
    assert len(compilations) == 5


@pytest.mark.cold_cache
def test_concurrent_writers_leave_one_whole_entry(compilations):
    program = ks.cuda(STORE, "k", defines={"VALUE": 9}).program
    with ThreadPoolExecutor(8) as pool:
        made = set(
            pool.map(lambda _: binaries.submit(program, (), 90).result().kernel.binary, range(16))
        )
    before = len(compilations)
    assert made == {binaries.submit(program, (), 90).result().kernel.binary}
    assert len(compilations) == before
    assert len([*(settings.cache_dir() / "cuda").iterdir()]) == 1


@pytest.mark.cold_cache
def test_the_example_exports_with_no_gpu_and_no_compiler_and_then_compiles_nothing(tmp_path):
    bare = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "KERNSHIP_DEBUG": "1"}
    command = [sys.executable, ROOT / "examples/cuda_kernels.py", "--out", tmp_path]
    command += ["--arch", "sm_80,sm_90,sm_120"]
    logs = [
        subprocess.run(command, env=os.environ | bare, text=True, capture_output=True, check=True)
        for _ in range(2)
    ]
    assert [done.stderr.count("kernship: compiling") for done in logs] == [10, 0]
    assert ks.Op.load(tmp_path / "transpose.ksop").archs == ["sm_80", "sm_90", "sm_120"]


@pytest.fixture
def ready():
    """PTX and a cubin for sm_80."""
    source = 'extern "C" __global__ void __launch_bounds__(64) k(int* x, float v) { *x = v; }'
    op = ks.capture(lambda x: ks.cuda(source, "k")[1, 1](x, 1.0), (X,), archs=["sm_80"])
    (binary,) = op._data.binaries
    return {"ptx": binary.ptx, "cubin": binary.cubin}


@pytest.mark.parametrize("form", ["ptx", "cubin"])
@pytest.mark.parametrize("in_file", [False, True])
def test_ready_code_is_launched_by_its_signature(driver, prepare, ready, form, in_file, tmp_path):
    source = ready[form]
    if in_file:
        source = tmp_path / f"k.{form}"
        source.write_bytes(ready[form].encode() if form == "ptx" else ready[form])
    kernel = ks.cuda(source, "k", signature="int32_t* x, float v")
    driver.expect("Q f")
    with ks.emulate("sm_90" if form == "ptx" else "sm_80"):
        prepare(lambda x, v: kernel[1, 1](x, v), X, 1.0)(X, -3.5)
    assert driver.values == (X.data_ptr(), -3.5)


@pytest.mark.parametrize(
    ("form", "entry", "signature", "arch", "cause"),
    [
        ("ptx", "k", "int* x", 80, r"parameters of \[8\] bytes, and its cubin takes \[8, 4\]"),
        ("cubin", "k", "int* x, double v", 80, r"\[8, 8\] bytes, and its cubin takes \[8, 4\]"),
        ("cubin", "k", "int* x, float v", 90, "a cubin for sm_80, and cannot be built for sm_90"),
        ("cubin", "j", "int* x, float v", 80, "does not hold that kernel"),
        ("ptx", "j", "int* x, float v", 80, "no kernel j in the PTX"),
        ("ptx", "k", "int* x, real v", 80, 'signature: error: identifier "real"'),
    ],
)
def test_ready_code_that_does_not_fit_is_refused(ready, form, entry, signature, arch, cause):
    with pytest.raises(ks.Error, match=cause):
        op_of(ks.cuda(ready[form], entry, signature=signature), [arch])


def test_an_error_in_ptx_names_its_line(ready, tmp_path):
    text = ready["ptx"].replace("ret;", "retreat;")
    (tmp_path / "k.ptx").write_text(text)
    line = text[: text.index("retreat")].count("\n") + 1
    with pytest.raises(ks.Error, match=rf"k\.ptx:{line}: .*retreat"):
        op_of(ks.cuda(tmp_path / "k.ptx", "k", signature="int* x, float v"))


def test_an_op_lists_source_ptx_and_sass():
    source = f"{STORE}\n__global__ void unused(int* x) {{ atomicAdd(x, 1); }}"
    op = op_of(ks.cuda(source, "k", defines={"VALUE": 0x1234}), ["sm_80", "sm_90"])
    assert op.source() == source
    assert op.source("ptx").count(".target sm_") == 2
    assert ".target sm_90" not in op.source("ptx", "sm_80")
    sass = op.source("sass", "sm_90")
    assert (sass.count("STG"), "RED" in sass, "unused" in sass) == (1, False, False)
    with pytest.raises(ks.Error, match="choose from 'source', 'ptx' and 'sass'"):
        op.source("llvm")
    with pytest.raises(ks.Error, match="only for sm_80, sm_90"):
        op.source("sass", "sm_100")


@pytest.mark.cold_cache
def test_a_triton_op_lists_ptx_from_the_cache(tmp_path, monkeypatch):
    op = ks.capture(triton_kernels.add_one, (torch.zeros(8),), archs=["sm_90"])
    assert ".target sm_90a" in op.source("ptx")
    monkeypatch.setenv("KERNSHIP_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert "FADD" in op.source("sass")
    with pytest.raises(ks.Error, match="the op holds no PTX"):
        op.source("ptx")
