"""The registry and `kernship kernels`, on overlays that the tests write."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from test_library_timer import SimulatedClock

import kernship as ks
from kernship.cli import kernels as command
from kernship.cli import main
from kernship.testing.library import checking, data, plot, registry, report, schedule, stages
from kernship.testing.library.tasks import Settings, Task, TaskOutcome

MODULE = """
import functools, os, time, unittest
import numpy as np
import torch
import kernship as ks
from kernship.testing.conformance.kernels import affine, affine_into

KERNEL_META = {{"name": {name!r}, "category": {category!r}, "compute_capability": {cc}}}
CONFIGS = [{{"label": "small", "n": 5, "ci": True}}, {{"label": "large", "n": 300}}]

def get_kernel(**cfg):
    assert [*cfg] == ["n"]
    return ks.jit(affine)

def prepare_data(n):
    return {{"x": torch.randn(n, device="cuda"), "scale": 2.0, "shift": 1.0, "unused": None}}

def check_correctness(outputs, **cfg):
    torch.testing.assert_close(outputs["out"], outputs["x"] * 2 + 1)
"""

# Nothing is launched: each call takes the time that it states, on the simulated clock.
TIMED = """
from test_library import spend

BENCH_CONFIGS = [{"label": "quick", "n": 4}, {"label": "slow", "n": 8}]

def get_kernel(n):
    def ours(x):
        assert x.any(), "a baseline wrote our input"
        spend(n)
        return x * 2 + 1
    return ours

def get_baselines():
    def writing(x):
        x.zero_()
        spend(6)
    return {"broken": lambda x: 1 / 0, "writing": writing, "slower": lambda: spend(20, 500)}
"""

CLOCKS = []


def new_clock():
    CLOCKS[:] = [SimulatedClock()]
    return CLOCKS[0]


def spend(device_us, host_us=3):
    for clock in CLOCKS:
        clock.enqueue("call", host_us, device_us)


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Writes a module to an overlay. The package's own kernels are out of sight."""
    (tmp_path / "none").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "BUILT_IN", tmp_path / "none")
    monkeypatch.delenv("TIRX_KERNELS_OVERLAY_PATHS", raising=False)
    roots = {}

    def write(place="one/loss/mine.py", more="", name=None, cc=8):
        file = tmp_path / place
        file.parent.mkdir(parents=True, exist_ok=True)
        root, category, *_ = place.split("/")
        text = MODULE.format(name=name or file.stem, category=category, cc=cc)
        file.write_text(text + textwrap.dedent(more))
        roots[str(tmp_path / root)] = None
        monkeypatch.setenv("KERNSHIP_OVERLAY_PATHS", os.pathsep.join(roots))
        return file

    return write


@pytest.fixture
def cli(capsys):
    def run(line, status=0):
        code = main(["kernels", *line.split()])
        printed = capsys.readouterr()
        assert code == status, printed.out + printed.err
        run.errors = printed.err
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run


@pytest.fixture
def simulated(monkeypatch, emulated):
    """`bench` on the simulated clock, on which a copy moves 1 GB/s."""
    real = torch.Tensor.copy_
    settings = Settings(9, rep_ms=3, clock=new_clock, copy_bytes=4000, matmul_size=10)
    monkeypatch.setattr(command, "_bench_settings", lambda _: settings)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: (spend(8), real(*args))[1])
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda *_: spend(2))


def statuses(rows):
    return {f"{row['kernel']} {row['config']}": row["status"] for row in rows}


def test_list_and_its_filters(add, cli):
    add()
    add("one/gemm/hopper/file_name.py", "BENCH_CONFIGS = [{'label': 'huge'}]", name="late", cc=9)
    assert cli("list --json") == [
        {"name": "late", "category": "gemm", "compute_capability": 9},
        {"name": "mine", "category": "loss", "compute_capability": 8},
    ]
    for options, names in {
        "--cc 8": ["mine"],
        "--cc 10": ["late", "mine"],
        "--cc 7": [],
        "--category gemm": ["late"],
        "--kernel m*": ["mine"],
        "--kernel mine,late": ["late", "mine"],
        "--config huge": ["late"],
    }.items():
        assert [meta["name"] for meta in cli(f"list --json {options}")] == names
    assert "file_name.py" in cli("list")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("list --kernel other", "no kernel 'other'; choose from mine"),
        ("list --category other", "no category 'other'; choose from loss"),
        ("list --cc 90", "major version"),
        ("test --emulate --config other", "no config 'other'; choose from small, large"),
        ("test --emulate --cc 7", "no kernel fits"),
        ("build --arch sm_12", "--arch/--archs: unknown architecture 'sm_12'"),
        ("build --arch sm_90 -o one/loss/mine.py", "cannot make the folder"),
        ("bench --compare absent.json", "cannot read absent.json"),
        ("bench --compare one/loss/mine.py", "is not JSON"),
        ("bench --plot roofline.txt", "must end in .png"),
    ],
)
def test_bad_input(add, cli, line, cause):
    add()
    assert cause in cli(line, 2)


@pytest.mark.parametrize("action", ["test", "bench"])
def test_what_needs_a_gpu_says_so(add, cli, monkeypatch, action):
    add()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "there is no GPU" in cli(action, 2)


def test_with_no_gpu_a_kernel_is_built_for_its_own_architecture(add, cli, monkeypatch, tmp_path):
    add(cc=9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cli(f"build -o {tmp_path}")
    assert ks.Op.load(tmp_path / "mine" / "small.ksop").archs == ["sm_90"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("import not_installed", "failed at bad.py:20: ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("del KERNEL_META", "needs a dict KERNEL_META"),
        ("KERNEL_META['compute_capability'] = '9'", "'compute_capability'"),
        ("KERNEL_META['compute_capability'] = 90", "major version"),
        ("KERNEL_META['bandwidth_target'] = 95", "share such as 0.95"),
        ("KERNEL_META['name'] = 'mine'", "duplicate name: 'mine' is taken by"),
        ("CONFIGS = []", "needs a list CONFIGS"),
        ("CONFIGS *= 2", "label 'small' twice"),
        ("BENCH_CONFIGS = [{}]", "BENCH_CONFIGS[0] must be a dict with a str 'label'"),
        ("del prepare_data", "needs a function prepare_data"),
        ("del check_correctness", "needs a function check_correctness"),
    ],
)
def test_a_broken_module_is_reported_and_hides_no_other(add, cli, more, cause):
    add()
    bad = add("two/loss/bad.py", more)
    add("two/loss/last.py")
    assert [meta["name"] for meta in cli("list --json")] == ["last", "mine"]
    assert f"{bad}: " in cli.errors and cause in cli.errors


def test_a_broken_module_fails_only_the_runs_that_it_belongs_to(add, cli):
    add(more="del check_correctness\ndef run_test(n): pass")
    add("one/moe/bad.py", "1 / 0")
    assert "2 passed, 0 failed, 0 skipped, 1 could not be loaded" in cli("test --emulate", 1)
    assert "2 passed" in cli("test --emulate --kernel mine")
    assert "2 passed" in cli("test --emulate --category loss")


def test_overlays_have_their_own_helpers(add, tmp_path, monkeypatch):
    imports = "import _bare\nfrom . import _near\nfrom .._shared import far"
    for root in ("one", "two"):
        add(f"{root}/loss/mine.py", imports, name=root)
        (tmp_path / root / "_shared").mkdir()
        for helper in ("loss/_bare", "loss/_near", "loss/plain", "_shared/far"):
            (tmp_path / root / f"{helper}.py").write_text(f"HOME = {root!r}")
    monkeypatch.setenv("KERNSHIP_OVERLAY_PATHS", os.pathsep.join(["one", "", "absent", "one"]))
    monkeypatch.setenv("TIRX_KERNELS_OVERLAY_PATHS", "two")
    found = registry.discover()
    assert [*map(str, found.problems)] == [f"{tmp_path}/absent: this overlay is not a folder"]
    assert [*found.kernels] == ["one", "two"]
    for name, kernel in found.kernels.items():
        module = kernel.module
        assert module._bare.HOME == module._near.HOME == module.far.HOME == name


KINDS = {
    "jitted": "",
    "plain": "get_kernel = lambda: affine",
    "partial": """
        get_kernel = lambda: functools.partial(lambda x, unused: affine(x, 2, unused), unused=1)
    """,
    "op": """
        def get_kernel(n):
            wrapper = lambda x, scale, by: affine(x, scale, by)
            return ks.capture(wrapper, (torch.zeros(n), 0.5, 1), archs=["sm_80", "sm_90"])
    """,
    "list": """
        def get_kernel():
            first = lambda x: {"doubled": affine(x, 2, 0)}
            return [first, lambda doubled, shift, factor=1: affine(doubled, factor, shift)]
    """,
    "in_place_on_numpy": """
        get_kernel = lambda label: lambda out, scale: affine_into(out, out, scale, 1)
        def prepare_data(n):
            x = np.random.rand(n).astype("float32")
            return {"x": x, "out": x.copy(), "scale": np.float32(2)}
    """,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_is_tested(add, cli, device, kind):
    add(more=KINDS[kind])
    assert statuses(cli("test --json")) == {"mine small": "passed", "mine large": "passed"}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("get_kernel = lambda: lambda x: affine(x, 3, 1)", "mine.py:19: AssertionError: Tensor"),
        ("get_kernel = lambda: lambda y: y", "takes 'y', and prepare_data"),
        ("get_kernel = lambda: 7", "expected a wrapper or an op, got int"),
        ("prepare_data = lambda: (1, 2)", "must return a dict of tensors, got tuple"),
        ("check_correctness = lambda outputs: False", "returned False"),
        ("del check_correctness\ndef run_test(n): assert n < 0, 'own test'", "own test"),
    ],
)
def test_a_failure_names_its_cause(add, cli, more, cause):
    add(more=more)
    add("one/loss/right.py", "get_kernel = lambda: lambda x: x * 2 + 1")
    failed, passed = cli("test --emulate --config small --json", 1)
    assert (failed["status"], passed["status"]) == ("failed", "passed")
    assert cause in failed["detail"]


@pytest.mark.parametrize("wrap", ["", "ks.jit"])
@pytest.mark.parametrize("size", [100, 3_000_000])
def test_an_unwritten_result_is_poisoned(add, device, wrap, size):
    more = f"""
        def lazy(x):
            y = x.new_empty({size})
            affine_into(x, y, 2, 1)
            return y
        get_kernel = lambda: {wrap}(lazy)
        def check_correctness(outputs, n):
            assert outputs["out"][n:].isnan().all() and not outputs["out"][:n].isnan().any()
            raise LookupError("checked")
    """
    add(more=more)
    with pytest.raises(LookupError, match="checked"):
        checking.check(registry.discover().kernels["mine"].cases()[0])


def test_a_run_in_which_nothing_passes_fails(add, cli):
    add(cc=10)
    add("one/loss/shy.py", "def get_kernel(): raise unittest.SkipTest('needs two GPUs')")
    printed = cli("test --emulate --config small", 1)
    for part in ("needs sm_100 or later", "needs two GPUs", "0 passed, 0 failed, 2 skipped"):
        assert part in printed


def test_results_are_named():
    given = {"x": 1, "out": 2}
    assert stages.with_results(given, None) == given
    assert stages.with_results(given, 3) == {"x": 1, "previous_out": 2, "out": 3}
    assert stages.with_results(given, (3, 4)) == given | {"out0": 3, "out1": 4}
    assert stages.with_results(given, {"y": 3, "x": 1}) == given | {"y": 3}


def test_data_is_seeded_and_keeps_its_layout(add, device):
    more = """
        import ml_dtypes
        def prepare_data():
            base = torch.randn(4, 9)
            half = np.random.rand(3).astype(ml_dtypes.bfloat16)
            return {"base": base, "view": base[:, 3:], "half": half, "back": np.arange(3)[::-1]}
    """
    add(more=more)
    case = registry.discover().kernels["mine"].cases()[0]
    first, second = data.prepare(case), data.copy_of(data.prepare(case))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert {tensor.device.type for tensor in second.values()} == {device}
    assert second["view"].stride() == (9, 1)
    assert second["view"].data_ptr() == second["base"].data_ptr() + 12
    assert (first["half"].dtype, first["back"].tolist()) == (torch.bfloat16, [2, 1, 0])


@pytest.mark.parametrize("kind", ["jitted", "partial", "op", "list"])
def test_build_writes_ops_that_run(add, cli, emulated, kind):
    add(more=KINDS[kind])
    (row,) = cli("build --arch sm_80,sm_90 --config small -o out --json")
    names = ["small.0.ksop", "small.1.ksop"] if kind == "list" else ["small.ksop"]
    assert row["paths"] == [f"out/mine/{name}" for name in names]
    ops, x = [*map(ks.Op.load, row["paths"])], torch.randn(5)
    assert all(op.archs == ["sm_80", "sm_90"] for op in ops)
    outputs = stages.run(stages.stages_of(ops), {"x": x, "scale": 2.0, "shift": 1.0})
    torch.testing.assert_close(outputs["out"], x * 2 + 1)


def test_build_with_dynamic_shapes_for_the_architectures_that_fit(add, cli):
    more = """
        CONFIGS = [{"label": "../a b", "n": 5}]
        get_dynamic_shapes = lambda: {"x": {0: torch.export.Dim("n", min=1, max=99)}}
    """
    add(more=more, cc=9)
    add("one/loss/newer.py", cc=10)
    add("one/loss/typo.py", "get_dynamic_shapes = lambda: {'z': None}")
    built, skipped, _, failed, _ = cli("build --arch sm_80,sm_90 --json", 1)
    assert built["paths"] == ["ksops/mine/%2E%2E%2Fa%20b.ksop"]
    summary = ks.Op.load(built["paths"][0]).summary()
    assert (summary["archs"], summary["ranges"]) == (["sm_90"], {"n": [1, 99]})
    assert skipped["status"] == "skipped"
    assert "names 'z', which is no argument" in failed["detail"]


def test_bench(add, cli, simulated, tmp_path):
    add(more=TIMED)
    quick, slow = cli("bench --json --save run.json")
    assert json.loads((tmp_path / "run.json").read_text()) == [quick, slow]
    baselines = {"writing": 6, "slower": 20}
    expected = {"kernel": "mine", "config": "quick", "us": 4, "bytes": 32, "flops": 0}
    assert quick.items() >= (expected | {"baselines": baselines, "copy_gbps": 1}).items()
    assert "ZeroDivisionError" in quick["failed_baselines"]["broken"]
    assert (quick["misses"], slow["misses"]) == ([], ["baseline"])
    printed = cli("bench --load run.json --strict", 1)
    assert printed.splitlines()[2].split()[:8] == [
        *("mine", "slow", "8.00", "0", "0.8%", "writing", "6.00", "0.75x")
    ]
    assert "MISS:baseline" in printed and "1 of 2 rows miss a target" in printed

    report.save([quick | {"us": 2}], tmp_path / "old.json")
    quick, slow = cli("bench --json --compare old.json")
    assert (quick["saved_us"], quick["misses"], "saved_us" in slow) == (2, ["saved"], False)


def test_bench_does_not_time_a_wrong_result(add, cli, simulated):
    add(more=TIMED + "def check_correctness(outputs, n): assert n == 8, 'wrong'")
    assert [row["config"] for row in cli("bench --json", 1)] == ["slow"]
    assert "AssertionError: wrong" in cli.errors


def test_bench_takes_the_modules_work_and_drops_a_baseline_that_fails_late(add, cli, simulated):
    more = """
get_work = lambda n: {"bytes": 100 * n, "flops": 7}
def get_baselines():
    left = [1, 2, 3]
    return {"late": lambda: left.pop(), "steady": lambda: spend(5)}
"""
    add(more=TIMED + more)
    (row,) = cli("bench --json --config quick")
    assert (row["us"], row["bytes"], row["flops"], row["baselines"]) == (4, 400, 7, {"steady": 5})
    assert "IndexError" in row["failed_baselines"]["late"]


def test_a_compiled_baseline_never_falls_back_to_eager(add, cli, simulated):
    more = """
BENCH_CONFIGS = [{"label": str(n), "n": n} for n in range(2, 13)]
def backend(graph, inputs):
    return lambda *args: (spend(5), graph(*args))[1]
def get_baselines():
    return {"compiled": torch.compile(lambda x: x + 1, backend=backend, dynamic=False)}
"""
    add(more=TIMED + more)
    assert [row["baselines"] for row in cli("bench --json")] == [{"compiled": 5}] * 11


@pytest.mark.parametrize(
    ("us", "other", "size", "expected"),
    [
        (2.25, 2, 1, []),
        (2.35, 2, 1, ["baseline"]),
        (102.9, 100, 1, []),
        (103.1, 100, 1, ["baseline"]),
        (269, 999, 256e6, []),
        (270, 999, 256e6, ["bandwidth"]),
        (900, 999, 255e6, []),
    ],
)
def test_targets(us, other, size, expected):
    row = {"us": us, "baselines": {"a": 1e4, "b": other}, "bytes": size}
    assert report.misses(row | {"bandwidth_target": 0.95, "copy_gbps": 1000}) == expected


ROW = {"kernel": "k", "config": "c", "us": 2, "bytes": 4e6, "flops": 8e6, "baselines": {}}


def test_the_plot(cli, tmp_path):
    pytest.importorskip("matplotlib")
    rows = [ROW | {"copy_gbps": 3000, "matmul_tflops": 800}, ROW | {"config": "d", "flops": 0}]
    roofline, by_size = plot.figure(rows).axes
    np.testing.assert_allclose(roofline.collections[0].get_offsets(), [[2, 4]])
    np.testing.assert_allclose(roofline.lines[0].get_ydata()[[0, -1]], [0.03, 800])
    np.testing.assert_allclose(by_size.collections[0].get_offsets(), [[4e6, 2000]] * 2)
    report.save(rows, tmp_path / "run.json")
    cli(f"bench --load {tmp_path}/run.json --plot {tmp_path}/roofline.png")
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_and_a_file_that_is_no_run(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "install kernship[plot]" in cli("bench --plot roofline.png", 2)
    report.save([ROW | {"us": 0}], tmp_path / "run.json")
    assert "is not a saved run" in cli(f"bench --load {tmp_path}/run.json", 2)


def test_a_worker_that_dies_costs_one_config(add, cli):
    more = """
        CONFIGS = [{"label": str(n), "n": n} for n in range(1, 5)]
        def get_kernel(n):
            os.write(1, b"noise")
            return os._exit(3) if n == 1 else lambda x: x * 2 + 1
    """
    add(more=more)
    rows = cli("test --emulate --jobs 2 --json", 1)
    assert [row["status"] for row in rows] == ["failed", "passed", "passed", "passed"]
    assert rows[0]["detail"] == "its process ended with status 3"


def test_a_worker_that_hangs_is_ended(add, cli):
    add(more="def get_kernel(): time.sleep(1e6)")
    assert "it took over 0.5 s" in cli("test --emulate --jobs 1 --timeout 0.5 --config small", 1)


def test_a_worker_leaves_no_semaphore_behind(add):
    add(more="import multiprocessing; LOCK = multiprocessing.RLock()  # as tqdm makes")
    line = [sys.executable, "-m", "kernship", "kernels", "test", "--kernel", "mine", "--emulate"]
    ended = subprocess.run([*line, "--jobs", "1"], capture_output=True, text=True, check=True)
    assert "2 passed" in ended.stdout
    assert "leaked" not in ended.stderr


def test_a_baseline_that_ends_its_worker_hides_nothing(add, emulated):
    more = """
def get_baselines(n):
    return {"deadly": lambda: os._exit(4) if n == 8 else spend(9), "steady": lambda: spend(5)}
"""
    add(more=TIMED + more)
    tasks = [Task.of("warm", case) for case in registry.discover().kernels["mine"].cases(True)]
    settings = Settings(9, rep_ms=3, clock=new_clock, copy_bytes=4, matmul_size=1)
    rows = {o.task.label: o.data for o in schedule.run(tasks, settings, jobs=1)}
    assert rows["quick"]["baselines"] == {"deadly": 9, "steady": 5}
    assert (rows["slow"]["us"], rows["slow"]["baselines"]) == (8, {"steady": 5})
    assert rows["slow"]["failed_baselines"] == {"deadly": "its process ended with status 4"}


def test_timing_has_the_gpu_alone_and_what_lacks_memory_gets_less_company(monkeypatch):
    running, warmed, actions = set(), set(), []

    class Scripted(schedule.Worker):
        connection = None

        def send(self, task):
            running.add(self)
            self.task, self.company = task, len(running) - 1
            actions.append(task.action)

        def poll(self):
            running.remove(self)
            task = self.task
            if task.action != "warm":
                assert not running and not self.company
                assert task.action == "ceilings" or (self, task.label) in warmed
            elif task.label == "3" and self.company:
                return TaskOutcome(task, "failed", "OutOfMemoryError: CUDA out of memory")
            warmed.add((self, task.label))
            return TaskOutcome(task, "passed")

    monkeypatch.setattr(schedule, "Worker", Scripted)
    monkeypatch.setattr(schedule.connection, "wait", lambda *_: None)
    tasks = [Task("warm", "kernel", str(n)) for n in range(50)]
    ceilings, *outcomes = schedule.run(tasks, Settings(), jobs=4)
    assert ceilings.task.action == "ceilings"
    assert {(o.task.action, o.status) for o in outcomes} == {("time", "passed")}
    assert sorted(int(o.task.label) for o in outcomes) == [*range(50)]
    assert "warm" in actions[actions.index("time") :], "rows come before the last is compiled"


@pytest.mark.gpu
def test_bench_on_a_gpu_outlives_a_fault(add, cli):
    more = """
        def get_baselines(n):
            fault = ks.cuda("__global__ void fault(float* x) { __trap(); }", "fault")
            eager, waits = lambda x: x * 2 + 1, lambda x: x.tolist()
            return {"faulty": lambda x: fault[1, 1](x), "eager": eager, "waits": waits}
    """
    add(more=more)
    (row,) = cli("bench --json --jobs 1 --rep-ms 5 --config small")
    assert ([*row["baselines"]], [*row["failed_baselines"]]) == (["eager", "waits"], ["faulty"])
    assert "waits" in row["counts_host"]
    assert min(row["us"], row["copy_gbps"], row["matmul_tflops"]) > 0
