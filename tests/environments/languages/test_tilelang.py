import functools
import struct

import pytest
import tilelang
import tilelang.language as T
import tilelang_cases
import tilelang_example
import torch
from recording import Map, example_launches, run_example, snippet_launch
from support import ROWS, dim, export, refused_at
from tvm_launcher import run_script

import kernship as ks
from kernship.frontends import plugins
from kernship.frontends.tilelang import lowering


def test_the_example_writes_ops_that_pack_as_their_cubins_say(driver, tmp_path):
    run_example("tilelang_example", tmp_path)
    for rows in (1, 129):
        (norm, x, scale, y), (gemm, a, b, c) = example_launches(driver, tmp_path, "tilelang", rows)
        assert (norm.words, norm.grid) == ([scale, x, y, rows], (rows, 1, 1))
        maps = [Map.of(data)[:3] for data in gemm.params[:2]]
        assert maps == [(a, (1024, rows), (2048,)), (b, (1024, 512), (2048,))]
        assert (gemm.words[2:], gemm.grid) == ([c, rows], (4, -(-rows // 128), 1))
    assert "GMMA" in ks.Op.load(tmp_path / "tilelang_gemm.ksop").source("sass")


def test_ops_launch_what_tilelang_launches(tmp_path):
    lines = run_script(tilelang_cases.__file__, tmp_path)
    assert {"gemm: 3 same, 2 refused", "three: 12 same, 1 refused"} <= set(lines)


def fill_function(width, threads=32):
    n = T.dynamic("n")

    @T.prim_func
    def fill(y: T.Tensor((n + 1, width), T.float32), x: T.Tensor((n,), T.float32), a: T.float32):
        with T.Kernel(n, threads=threads) as row:
            for turn in range(min(2, width)):
                y[row + 1, turn] = x[row] * a

    return fill


fill_kernel = tilelang.jit(out_idx=0)(fill_function)


@functools.cache
def cached_fill(width):
    return tilelang.compile(fill_function(width), out_idx=[0])


WAYS = {
    "decorated": lambda width: fill_kernel(width),
    "its compile": lambda width: fill_kernel.compile(width=width),
    "compiled anew": lambda width: tilelang.compile(fill_function(width), out_idx=[-3]),
    "cached": lambda width: cached_fill(width),
}


@pytest.mark.parametrize("how", ["op", "model", "jit"])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_a_kernel_allocates_its_outputs(driver, way, how):
    def wrapper(x, a):
        return WAYS[way](min(4, 5))(x, a)

    if how == "jit":
        run = ks.jit(wrapper)
    else:
        run = export(how, wrapper, torch.ones(8), 2.0, dynamic_shapes=(*ROWS, None))
    for n, a in ((5, 0.1), (9, -3.0)):
        x = torch.ones(n)
        y, (seen,) = driver.of(run, x, a)
        assert (y.shape, seen.grid) == ((n + 1, 4), (n, 1, 1))
        assert b"".join(seen.params) == struct.pack("<QQfi", x.data_ptr(), y.data_ptr(), a, n)
    assert how != "jit" or len(run.ops) == 1


def test_a_kernel_that_was_made_in_a_trace_compiles_for_real_afterwards():
    kept = []

    def wrapper(x):
        if not kept:
            kept.append(tilelang.compile(fill_function(4), [0], target=tilelang_cases.HOPPER))
        return kept[-1](x, 1.0)

    op = ks.capture(wrapper, (torch.ones(8),), archs="sm_90")
    assert isinstance(kept[0], tilelang.JITKernel)
    assert kept[0].get_kernel_source() == op.source()
    assert kept[0].out_idx == [0]


@pytest.mark.parametrize("way", ["decorated", "cached"])
def test_a_size_that_is_compiled_in_gets_a_binary_for_each_value(driver, way):
    def wrapper(x, like):
        return WAYS[way](len(like))(x, 1.0)

    fast = ks.jit(wrapper)
    for n, width in ((5, 4), (6, 4), (5, 3)):
        y, (seen,) = driver.of(fast, torch.ones(n), torch.ones(width))
        assert (y.shape, seen.grid[0]) == ((n + 1, width), n)
    assert len(fast.ops) == 2


def test_a_constant_of_an_eager_kernel_is_split_by_value_or_refused(driver):
    def wrapper(x, scale):
        return tilelang_example.rmsnorm(x, scale)  # refused

    width, x = dim("width", 4096), torch.ones(3, 1024).half()
    with refused_at(wrapper, "needs width as a plain number"):
        ks.capture(wrapper, (x, x[0]), ({1: width}, {0: width}))
    fast = ks.jit(wrapper)
    assert [driver.of(fast, x[:rows], x[0])[1][0].grid[0] for rows in (2, 3)] == [2, 3]
    assert len(fast.ops) == 1


def test_each_architecture_is_lowered_and_asked_about_anew(driver):
    @tilelang.jit(out_idx=0)
    def by_card():
        return fill_function(4, 32 if torch.cuda.get_device_capability()[0] == 9 else 64)

    op = ks.capture(lambda x: by_card()(x, 1.0), (torch.ones(8),), ROWS, ["sm_80", "sm_90"])
    for arch, threads in (("sm_80", 64), ("sm_90", 32)):
        with ks.emulate(arch):
            assert driver.of(op, torch.ones(3))[1][0].block[0] == threads
    assert {b["arch"]: b["ptx"] for b in op.summary()["binaries"]} == {
        "sm_80": True,
        "sm_90": False,
    }
    assert not by_card._kernel_cache and not by_card.func.p1_cache


def test_a_tuner_gives_its_winner_or_the_first_config_that_compiles(driver, capfd):
    tuned = tilelang.autotune(configs=[{"threads": n} for n in (4096, 32, 64)])(fill_kernel)

    def threads():
        op = ks.capture(lambda x: tuned(4)(x, 1.0), (torch.ones(8),), ROWS)
        return driver.of(op, torch.ones(3))[1][0].block[0]

    assert threads() == 32
    assert "fill_function was not tuned" in capfd.readouterr().err
    tuned._tuner_cache[(4,), ()] = (None, {"threads": 64})
    assert threads() == 64


def test_global_scratch_becomes_workspace_and_a_missing_tensor_null(driver):
    @tilelang.jit
    def staged(x, y, unused):
        n, width = T.dynamic("n"), T.const("width")
        x: T.Tensor((n,), T.float32)
        y: T.Tensor((n,), T.float32)
        unused: T.Tensor((width,), T.float32)
        between = T.alloc_global((n,), T.float32)
        with T.Kernel(n, threads=1) as i:
            between[i] = x[i]
        with T.Kernel(n, threads=1) as i:
            y[i] = between[n - 1 - i]

    op = ks.capture(
        lambda x, y: staged(x, y, None, width=3), (torch.ones(8), torch.ones(8)), ROWS * 2
    )
    x, y = torch.ones(5), torch.ones(5)
    first, second = driver.of(op, x, y)[1]
    assert first.words[0] == second.words[0] not in (x.data_ptr(), y.data_ptr(), 0)
    assert (first.words[1], second.words[1]) == (x.data_ptr(), y.data_ptr())
    assert [given["written"] for given in op.summary()["inputs"]] == [False, True]


def test_alignment_is_what_the_instructions_need(driver):
    x, memory = torch.ones(3, 1024).half(), torch.ones(2048).half()
    op = ks.capture(tilelang_example.rmsnorm, (x, memory[:1024]))
    assert driver.of(op, x, memory[8:1032])[1]
    with pytest.raises(ks.Error, match=r"address\(scale\) % 16"):
        op(x, memory[1:1025])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((torch.ones(8).half(), 1.0), "x dtype mismatch, expected float32"),
        ((torch.ones(8, 1), 1.0), "x ndim mismatch"),
        ((torch.ones(()), 1.0), "value to n"),
        ((torch.ones(8), torch.ones(8)), "expected float"),
        ((torch.ones(8), "1"), "a is given as str"),
        ((torch.ones(8),), "takes 2 inputs, got 1"),
    ],
)
def test_bad_arguments_are_refused_by_line(arguments, cause):
    def wrapper(*arguments):
        return fill_kernel(4)(*arguments)  # refused

    with refused_at(wrapper, rf"{cause}[^\n]*$"):
        ks.capture(wrapper, arguments, archs="sm_90")


def test_sizes_that_the_launcher_would_wrap_are_refused(driver):
    op = ks.capture(lambda x: fill_kernel(4)(x, 1.0), (torch.ones(8),), ({0: dim("n", 2**33)},))
    assert any("fit int32" in variant["refusal"] for variant in op.summary()["variants"])


def test_what_does_not_compile_is_refused_by_line():
    @tilelang.jit
    def broken(x):
        x: T.Tensor((8,), T.float32)
        with T.Kernel(1, threads=1):
            x[0] = T.call_extern(T.float32, "no_such_function")

    def wrapper(x):
        broken(x)  # refused

    with refused_at(wrapper, 'does not compile for sm_90: .*"no_such_function" is undefined'):
        ks.capture(wrapper, (torch.ones(8),), archs="sm_90")


def test_what_is_missing_is_named(monkeypatch):
    def wrapper(x):
        return fill_kernel(7)(x, 1.0)  # refused

    advice = r"run: pip install 'kernship\[tilelang\]'"

    def mixed(*_):
        raise RuntimeError('#error "CUDA compiler and CUDA toolkit headers are incompatible"')

    monkeypatch.setattr(lowering, "_compile", mixed)
    with refused_at(wrapper, f"of different releases.*{advice}"):
        ks.capture(wrapper, (torch.ones(8),), archs="sm_90")
    monkeypatch.setattr(lowering.nvcc, "get_nvcc_compiler", lambda: "/nowhere/nvcc")
    with refused_at(wrapper, f"finds no nvcc; {advice}"):
        ks.capture(wrapper, (torch.ones(8),), archs="sm_90")
    monkeypatch.setattr(plugins, "_version", lambda _: "0.1.2")
    with refused_at(wrapper, f"0.1.2 is installed; {advice}"):
        ks.capture(wrapper, (torch.ones(8),), archs="sm_90")


def test_the_manuals_snippet(driver, tmp_path):
    assert snippet_launch(driver, "tilelang", tmp_path).grid == (5, 1, 1)
