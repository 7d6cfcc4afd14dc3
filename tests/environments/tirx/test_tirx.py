import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import tirx_cases
import torch
import tvm
from recording import Map, example_launches, run_example, snippet_launch
from state_copies import on_copy
from support import ROWS, dim, export, refused_at
from tirx_cases import built, given_tiles, scaled, summed
from tvm.script import tirx as T
from tvm_launcher import run_script

import kernship as ks
import kernship.tirx
from kernship.cli import main
from kernship.frontends.recorder import current_recorder


def test_the_example_writes_ops_that_pack_as_their_cubins_say(driver, tmp_path):
    run_example("tirx_example", tmp_path)
    for rows in (1, 129):
        (norm, x, scale, y), (gemm, a, b, c) = example_launches(driver, tmp_path, "tirx", rows)
        assert (norm.words, norm.grid) == ([scale, x, y, rows], (rows, 1, 1))
        assert (gemm.words, gemm.grid) == ([a, b, c, rows], (-(-rows // 16), 64, 1))
    assert "HMMA" in ks.Op.load(tmp_path / "tirx_gemm.ksop").source("sass")


def test_ops_launch_what_tvm_launches(tmp_path):
    assert run_script(tirx_cases.__file__, tmp_path) == [
        "scaled: 3 same, 1 refused",
        "stored: 8 same, 1 refused",
        "gemm: 3 same, 1 refused",
    ]


def test_tuning_and_verify_hand_a_function_the_copy_of_a_models_tensor(monkeypatch):
    def wrapper(y):
        y.add_(1)
        if not current_recorder():
            function(y)

    y, given, function = torch.ones(8), [], built(scaled).mod.main
    monkeypatch.setattr(function, "_real", given.append)
    assert [id(on_copy(wrapper, y)())] == [*map(id, given)]


AHEAD = built(scaled)
ENTRY = AHEAD.mod.main
WAYS = {
    "executable": lambda: AHEAD,
    "by entry": lambda: AHEAD["main"],
    "by name": lambda: AHEAD["scaled"],
    "module": lambda: AHEAD.mod,
    "attribute": lambda: AHEAD.mod.scaled,
    "kept": lambda: ENTRY,
    "compiled anew": lambda: tvm.compile(scaled, "cuda", tir_pipeline="tirx"),
    "built anew": lambda: tvm.tirx.build(scaled, "cuda", pipeline="tirx"),
}


@pytest.mark.parametrize("how", ["op", "model", "jit"])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_a_kernel_is_followed(driver, way, how):
    def wrapper(x, a):
        y = torch.empty_like(x)
        WAYS[way]()(x, y, a)
        return y

    if how == "jit":
        run = ks.jit(wrapper)
    else:
        run = export(how, wrapper, torch.ones(8), 2.0, dynamic_shapes=({0: dim("n", 99)}, None))
    for n, a in ((5, 0.1), (65, -3.0)):
        x = torch.ones(n)
        y, (seen,) = driver.of(run, x, a)
        assert seen.grid == (-(-n // 64), 1, 1)
        assert b"".join(seen.params) == struct.pack("<QQfi", x.data_ptr(), y.data_ptr(), a, n)
    assert how != "jit" or len(run.ops) == 1


@pytest.mark.parametrize("how", ["op", "model", "jit"])
def test_a_list_runs_in_order_and_shares_arguments_by_name(driver, how):
    x, y, total = torch.ones(5), torch.ones(5), torch.ones(1)
    if how == "jit":
        run = ks.jit([scaled, summed])
    else:
        inputs, shapes = (torch.ones(8), torch.ones(8), 1.0, total), (*ROWS * 2, None, None)
        run = export(how, [scaled, summed], *inputs, dynamic_shapes=shapes)
    first, second = driver.of(run, x, y, 2.0, total)[1]
    assert first.words[:2] == [x.data_ptr(), y.data_ptr()]
    assert second.words == [total.data_ptr(), y.data_ptr(), 5]


def test_a_definition_in_a_trace_gets_plain_numbers(driver):
    def wrapper(x):
        width = min(len(x), 64)
        for _ in range(1):

            @T.prim_func
            def cleared(y: T.Buffer((3,), "float32")):
                T.device_entry()
                T.cta_id([1])
                T.thread_id([1])
                for i in range(width):
                    y[i] = T.float32(0)

        built(cleared)(x.new_empty(3))

    op = ks.capture(wrapper, (torch.ones(2),), ({0: dim("n", 3, 2)},))
    assert len({driver.of(op, torch.ones(n))[1][0].cubin for n in (2, 3)}) == 2


def test_a_descriptor_may_come_from_the_caller(driver):
    call = ks.jit(given_tiles)._wrapper
    op = ks.capture(lambda x: call(ks.tensor_map(x, (8, 32))), (torch.ones(9, 32),), ROWS)
    x = torch.ones(11, 32)
    (seen,) = driver.of(op, x)[1]
    assert Map.of(seen.params[0])[:4] == (x.data_ptr(), (32, 11), (128,), (32, 8))
    assert op.summary()["inputs"][0]["written"]


def test_an_empty_grid_is_refused_since_tvm_would_run_a_block(driver):
    shapes = ({0: dim("n", low=0)},) * 2 + (None,)
    op = ks.capture(scaled, (torch.ones(8), torch.ones(8), 1.0), shapes)
    with pytest.raises(ks.Error, match="its grid is not empty"):
        op(torch.ones(0), torch.ones(0), 1.0)


def test_what_cannot_be_followed_is_refused_by_line():
    unseen = tvm.tirx.build.__wrapped__(scaled, {"kind": "cuda", "arch": "sm_90"}, "tirx")
    bare = unseen["main"]

    def wrapper(x, function):
        {"unseen": unseen, "bare": bare, "ahead": AHEAD}[function](x, x.half(), 1.0)  # refused

    for function, cause in (
        ("unseen", "`import kernship.tirx` ahead"),
        ("bare", "Mismatched x.device_type"),
        ("ahead", r"Mismatched y_?\.dtype on argument #1, expected float32"),
    ):
        with refused_at(wrapper, cause):
            ks.capture(wrapper, (torch.ones(8), function), archs="sm_90")


@T.prim_func
def peeking(x: T.Buffer((8,), "int32")):
    T.call_packed("some.function", 1)
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    x[0] = 1


def test_a_host_call_is_refused_by_name():
    with pytest.raises(ks.Error, match=r"launcher of peeking calls some\.function"):
        ks.capture(peeking, (torch.ones(8, dtype=torch.int32),), archs="sm_90")


MODULE = """
import sys
sys.path.append({folder!r})
from tirx_cases import scaled, stored, summed
KERNEL_META = {{"name": "theirs", "category": "ported.some", {requirement}}}
CONFIGS = [{{"label": "small", "rows": 16}}]
def get_kernel(**_): return {{"pair": [scaled, summed], "tiles": stored}}
def run_test(**_): raise AssertionError
"""


@pytest.mark.parametrize(
    ("requirement", "archs"),
    [
        ('"runtime_cuda_archs": ["sm_100a", "sm_107a"]', ["sm_100"]),
        ('"compute_capability": 10', ["sm_100"]),
    ],
)
def test_a_tirx_kernels_module_is_listed_and_built_for_its_architecture(
    tmp_path, monkeypatch, capsys, requirement, archs
):
    file = tmp_path / "overlay/ported/some/family/theirs.py"
    file.parent.mkdir(parents=True)
    file.write_text(MODULE.format(folder=str(Path(__file__).parent), requirement=requirement))
    monkeypatch.setenv("TIRX_KERNELS_OVERLAY_PATHS", str(tmp_path / "overlay"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*words):
        status = main(["kernels", *words, "--kernel", "theirs", "--json"])
        return status, json.loads(capsys.readouterr().out)[0]

    assert run("list")[1]["compute_capability"] == 10
    assert run("build", "--arch", "sm_90", "-o", str(tmp_path))[1]["status"] == "skipped"
    status, row = run("build", "-o", str(tmp_path))
    ops = [*map(ks.Op.load, row["paths"])]
    assert (status, [op.archs for op in ops]) == (0, [archs] * 3)
    assert [given["shape"] for given in ops[0].summary()["inputs"]] == [["n"], ["n"]]


def test_a_language_that_the_wrapper_imports_is_still_followed():
    script = """
import sys, torch, kernship as ks
def wrapper(x):
    import tirx_cases
    tirx_cases.built(tirx_cases.scaled)(x, x, 1.0)
assert "tvm" not in sys.modules
print(ks.capture(wrapper, (torch.ones(8),), archs="sm_90").summary()["binaries"][0]["entry"])
"""
    setup = f"import sys; sys.path[:0] = {sys.path!r}"
    done = subprocess.run([sys.executable, "-c", setup + script], capture_output=True, text=True)
    assert done.stdout.strip() == "scaled_kernel", done.stderr


def test_the_manuals_snippet(driver, tmp_path):
    assert snippet_launch(driver, "tirx", tmp_path).grid == (5, 1, 1)
