"""cuTile launches in ops, held to what cuTile's own launcher gives the driver."""

import dataclasses
import enum
import functools
import importlib.util
import subprocess
import sys
from typing import Annotated

import cuda.tile as ct
import cutile_example
import pytest
import torch
from cuda.tile import _cext, _compile, launch
from cuda.tile._bytecode.version import BytecodeVersion
from cuda.tile.compilation import ArrayConstraint, TupleConstraint
from cuda.tile.compilation._name_mangling import demangle_kernel_name
from cuda.tile.tune import exhaustive_search
from cutile_launcher import eager
from recording import run_example, snippet_launch
from support import ROWS, dim, export, refused_at

import kernship as ks
from kernship.frontends import plugins
from kernship.support import trees

Int = ct.Constant[int]


@pytest.fixture(scope="module", autouse=True)
def _own_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("cutile"))
        patch.setenv("CUDA_TILE_CACHE_DIR", folder)
        patch.setattr(_cext.default_tile_context.config, "cache_dir", folder)
        yield


def stream():
    return torch.cuda.current_stream()


def arrays_of(constraints):
    for constraint in constraints:
        if isinstance(constraint, ArrayConstraint):
            yield constraint
        elif isinstance(constraint, TupleConstraint):
            yield from arrays_of(constraint.items)


def assumed(seen):
    return [*arrays_of(demangle_kernel_name(seen.entry)[1].parameters)]


def assert_assumes_no_more(ours, theirs):
    for mine, true in zip(assumed(ours), assumed(theirs), strict=True):
        assert true.base_addr_divisible_by % mine.base_addr_divisible_by == 0
        assert mine.may_alias_internally >= true.may_alias_internally
        for what in ("shape", "stride"):
            columns = [
                getattr(c, f"{what}_{kind}")
                for c in (mine, true)
                for kind in ("constant", "divisible_by")
            ]
            for value, divisor, true_value, true_divisor in zip(*columns, strict=True):
                assert value in (None, true_value)
                assert (true_value or true_divisor) % divisor == 0


def placed(seen, tensors, has_temporaries):
    """With each address as a place in one of `tensors`; those of temporaries become None."""
    wide = [word for word, data in zip(seen.words, seen.params, strict=True) if len(data) == 8]
    temporaries = wide if has_temporaries else ()

    def place(data):
        address = int.from_bytes(data, "little")
        return within(address) or (None if address in temporaries else data)

    def within(address):
        for index, storage in enumerate(t.untyped_storage() for t in tensors):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return index, address - storage.data_ptr()
        return None

    return dataclasses.replace(seen, params=[*map(place, seen.params)])


def compare(driver, run, wrapper, *inputs, same_binary=True, has_temporaries=False):
    """Returns the op's launches."""
    both = []
    for result, launches in (driver.of(run, *inputs), eager(wrapper, *inputs)):
        tensors = [t for t in trees.leaves((inputs, result)) if isinstance(t, torch.Tensor)]
        both.append([placed(seen, tensors, has_temporaries) for seen in launches])
    assert both[1]
    for ours, theirs in zip(*both, strict=True):
        if not same_binary:
            assert_assumes_no_more(ours, theirs)
            theirs.entry, theirs.cubin = ours.entry, ours.cubin
        assert ours.entry == theirs.entry
        assert ours == theirs
    return both[0]


def shifted(*shape, dtype=torch.float32):
    return torch.zeros(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape)


def written(op):
    return "".join(port["name"] for port in op.summary()["inputs"] if port["written"])


@ct.kernel
def copy_rows(x, y):
    row = ct.load(x, (ct.bid(0), 0), (1, 32), padding_mode=ct.PaddingMode.ZERO)
    ct.store(y, (ct.bid(0), 0), row)


def copy(x):
    y = x.new_empty(x.shape)
    ct.launch(torch.cuda.current_stream(), (x.shape[0],), copy_rows, (x, y))  # refused
    return y


@pytest.fixture(scope="module")
def example(tmp_path_factory, _own_disk_cache):
    return run_example("cutile_example", tmp_path_factory.mktemp("example"))


@pytest.mark.parametrize(("name", "shape"), [("rmsnorm", (1024,)), ("gemm", (512, 1024))])
def test_the_example_launches_as_cutile_does(example, driver, name, shape):
    op = driver.learn(ks.Op.load(example / f"cutile_{name}.ksop"))
    wrapper, weight = getattr(cutile_example, name), torch.zeros(shape).half()
    for rows in (37, 256, 4099):
        (seen,) = compare(driver, op, wrapper, torch.zeros(rows, 1024).half(), weight)
        if name == "gemm":
            assert b"wgmma.mma_async" in seen.cubin
            assert b"cp.async.bulk.tensor" in seen.cubin
    compare(driver, op, wrapper, torch.zeros(1, 1024).half(), weight, same_binary=False)
    assert written(op) == ""


def test_the_examples_model_launches_both_kernels(example, driver):
    layer = driver.learn(ks.load(example / "cutile_layer"))
    y, (norm, gemm) = driver.of(layer, torch.zeros(129, 1024).half())
    assert (y.shape, norm.grid, gemm.grid) == ((129, 512), (129, 1, 1), (2, 4, 1))
    assert gemm.words[:5] == norm.words[8:13]
    assert gemm.words[1:5] == [129, 1024, 1024, 1]


def test_an_op_runs_without_cutile(example):
    script = f"""
import sys
sys.modules["cuda.tile"] = None
sys.path += {sys.path!r}
import recording, torch, kernship as ks
driver = recording.Recording(None)
ks.emulation.handle_launch = driver.handle
op = driver.learn(ks.Op.load({str(example / "cutile_rmsnorm.ksop")!r}))
with ks.emulate():
    print(driver.of(op, torch.zeros(5, 1024).half(), torch.zeros(1024).half())[1][0].grid)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "(5, 1, 1)\n", done.stderr


@pytest.mark.parametrize("how", ["op", "model", "jit"])
def test_no_binary_assumes_more_than_its_call_gives(driver, how):
    shapes = ({0: dim("rows"), 1: dim("width", 32)},)
    run = (
        ks.jit(copy) if how == "jit" else export(how, copy, torch.ones(8, 9), dynamic_shapes=shapes)
    )
    for shape in ((48, 32), (7, 32), (7, 20), (7, 9)):
        compare(driver, run, copy, torch.ones(shape))
    for shape in ((1, 1), (1, 16), (16, 1), (16, 20), (16, 9)):
        compare(driver, run, copy, torch.ones(shape), same_binary=False)
    compare(driver, run, copy, shifted(16, 32), same_binary=False)


def test_jit_serves_many_sizes_with_one_op(driver):
    run, scale = ks.jit(cutile_example.rmsnorm), torch.ones(64)
    for rows in (5, 32, 1001):
        compare(driver, run, cutile_example.rmsnorm, torch.ones(rows, 64), scale)
    assert len(run.ops) == 1
    compare(driver, run, cutile_example.rmsnorm, torch.ones(5, 128), torch.ones(128))
    assert len(run.ops) == 2


def test_one_arrays_odd_width_leaves_the_others_strides_known(driver):
    def into(x, y):
        ct.launch(stream(), (len(x),), copy_rows, (x, y))

    rows = dim("rows")
    shapes = ({0: rows, 1: dim("k")}, {0: rows, 1: dim("n")})
    op = ks.capture(into, (torch.ones(8, 32), torch.ones(8, 48)), shapes)
    for k, n in ((32, 33), (33, 32)):
        compare(driver, op, into, torch.ones(7, k), torch.ones(7, n))


LAYOUTS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[:, ::2],
    "offset": lambda x: x[:, 1:],
    "one row": lambda x: x[:1],
    "broadcast": lambda x: x[0].expand(len(x), 32),
    "overlapping": lambda x: x.view(-1).unfold(0, 8, 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_keep_their_layout(driver, layout):
    def wrapper(x):
        return copy(LAYOUTS[layout](x))

    op = ks.capture(wrapper, (torch.ones(8, 32),), ROWS)
    compare(driver, op, wrapper, torch.ones(6, 32))


def test_a_dynamic_offset_is_aligned_only_when_it_is(driver):
    def wrapper(x, y):
        return copy(x[len(y) :][:64].view(2, 32))

    op = ks.capture(wrapper, (torch.ones(128), torch.ones(3)), (None, {0: dim("n")}))
    for n in (4, 5):
        (seen,) = compare(driver, op, wrapper, torch.ones(128), torch.ones(n), same_binary=False)
        assert assumed(seen)[0].base_addr_divisible_by == (16 if n == 4 else 1)


def test_a_stride_that_varies_may_make_rows_overlap(driver):
    shapes = ({0: dim("rows"), 1: dim("width", 32)},)
    op = ks.capture(copy, (torch.ones(8, 40)[:, :9],), shapes)
    for stride, overlaps in ((40, False), (20, False), (16, True), (3, True), (0, True)):
        x = torch.ones(400).as_strided((5, 20), (stride, 1))
        (seen,) = compare(driver, op, copy, x, same_binary=False)
        assert assumed(seen)[0].may_alias_internally == overlaps


class Mode(enum.Enum):
    ADD = 1


@dataclasses.dataclass(frozen=True)
class Pair:
    array: torch.Tensor
    step: int


@ct.kernel(num_ctas=ct.ByTarget(sm_90=2), occupancy=2)
def everything(
    wide: ct.IndexedWithInt64,
    nested,
    pair,
    flag,
    big: ct.ScalarInt64,
    mixed: tuple[Int, float],
    constants: ct.Constant,
):
    ct.grid_dependency_control_wait()
    if flag and constants[0] is None:
        value = nested[1][1].shape[0] + nested[1][0] + mixed[0] * mixed[1] + big
        ct.store(pair.array, (pair.step,), value.astype(constants[1]))


def mixture(x, y, n, a, point, deep):
    nested = (point, (n - 10, deep))
    constants = (None, torch.float16, "text", Mode.ADD, -0.0, True)
    values = (x, nested, Pair(y, len(x) // 4), len(x) > 4, n * 2**32, (3, a), constants)
    launch(stream(), (len(x), 2, 3), everything, values, programmatic_dependent_launch=True)


def test_every_kind_of_argument_is_packed_as_by_cutile(driver):
    x, y = torch.ones(8), torch.ones(64).half()
    ranks = (torch.ones(()), torch.ones(2, 1, 3, 2, 2, 16))
    shapes = ({0: dim("n")}, None, torch.export.Dim.DYNAMIC, None, None, None)
    op = ks.capture(mixture, (x, y, 3, 0.5, *ranks), shapes)
    for size, n, a in ((3, 7, 0.1), (32, 300, float("-inf")), (5, 1, float("nan"))):
        (seen,) = compare(driver, op, mixture, torch.ones(size), y, n, a, *ranks)
        assert seen.pdl
    assert written(op) == "y"


@ct.kernel
def static(
    x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(-2,))],
    y: Annotated[ct.Array, ct.ArrayAnnotation(static_stride_dims=(0,))],
):
    ct.store(y, (0, 0), ct.load(x, (0, 0), (x.shape[0], 1)))


def by_annotation(x):
    y = x.new_empty(x.shape[0], 4)
    ct.launch(stream(), (1,), static, (x, y))
    return y


def test_a_static_size_is_split_by_value_and_may_not_compile(driver):
    op = ks.capture(by_annotation, (torch.ones(2, 1),), ({0: dim("n", 4, 2)},))
    for n in (2, 4):
        compare(driver, op, by_annotation, torch.ones(n, 1))
    with pytest.raises(ks.Error, match=r"static does not compile for sm_90.*power of two"):
        op(torch.ones(3, 1))


@ct.kernel
def fill(y, value: ct.Constant, unread: Int):
    ct.store(y, (0,), ct.full((4,), value, ct.float32))


def test_a_dynamic_constant_is_split_by_value_unless_it_is_never_read(driver, kind):
    def wrapper(x):
        y = torch.empty(4, device=x.device)
        ct.launch(stream(), (1,), fill, (y, (len(x) // 1000 + 1) ** -0.5, len(x)))
        return y

    run = export(kind, wrapper, torch.ones(8), dynamic_shapes=({0: dim("n", 1999)},))
    for n, value in ((5, 1.0), (1500, 2**-0.5)):
        (seen,) = compare(driver, run, wrapper, torch.ones(n), same_binary=False)
        assert demangle_kernel_name(seen.entry)[1].parameters[1].value == value


def test_a_constant_with_many_values_is_refused():
    def wrapper(x):
        ct.launch(stream(), (1,), fill, (x, len(x), 0))  # refused

    with refused_at(wrapper, "needs n as a plain number.*over 64 values"):
        ks.capture(wrapper, (torch.ones(8),), ({0: dim("n", 65)},), "sm_90")


def test_kernels_made_in_a_loop_keep_their_own_closures(driver):
    def wrapper(y):
        for value in (1.0, 2.0):

            @ct.kernel
            def put(y):
                ct.store(y, (0,), value)  # noqa: B023

            ct.launch(stream(), (1,), put, (y,))

    first, second = compare(driver, ks.capture(wrapper, (torch.ones(4),)), wrapper, torch.ones(4))
    assert first.cubin != second.cubin


@ct.kernel
def writer(a, b, c, how: ct.Constant[str]):
    tile, index = ct.load(a, (0,), (4,)), ct.arange(4, dtype=ct.int32)
    if how == "scatter":
        ct.scatter(b, ct.gather(c, index), tile)
    elif how == "atomic":
        ct.atomic_add(c, index, tile)
    elif how == "exchange":
        ct.atomic_cas(b, index, tile, tile)
    elif how == "slice":
        b.slice(0, ct.bid(0), 8).tiled_view((4,)).store((0,), tile)
    elif how == "raw":
        c.get_raw_memory().store_offset(index, tile)
    elif how == "either":
        ct.store(b if ct.bid(0) > 0 else c, (0,), tile)
    elif how == "loop":
        target = a
        for _ in range(c.shape[0]):
            ct.store(target, (0,), tile)
            target = b
    else:
        ct.assert_(tile > 0)
        ct.printf("%d", tile)


WRITES = {"scatter": "b", "atomic": "c", "exchange": "b", "slice": "b", "raw": "c"}
WRITES |= {"either": "bc", "loop": "ab", "print": ""}


@pytest.mark.parametrize("how", WRITES)
def test_writes_are_read_from_the_ir(how):
    def wrapper(a, b, c):
        ct.launch(stream(), (2,), writer, (a, b, c, how))

    inputs = tuple(torch.ones(8, dtype=torch.int32) for _ in range(3))
    assert written(ks.capture(wrapper, inputs, archs="sm_90")) == WRITES[how]


def test_arrays_are_taken_as_apart_only_where_that_is_guarded(driver):
    def into(x, y):
        ct.launch(stream(), (1,), copy_rows, (x, y))

    def groups(op, *inputs):
        return [array.alias_groups for array in assumed(driver.of(op, *inputs)[1][0])]

    memory = torch.ones(8, 32)
    apart, overlapping = (memory[:4], memory[4:]), (memory[:4], memory[2:6])
    op = ks.capture(into, apart)
    assert groups(op, *apart) == [(), ()]
    with pytest.raises(ks.Error, match="overlap in memory"):
        op(*overlapping)
    for function, inputs in (
        (into, overlapping),
        (into, (memory, memory)),
        (lambda x: into(x[:4], x[2:6]), (memory,)),
    ):
        for run in (ks.capture(function, inputs), ks.jit(function)):
            first, second = groups(run, *inputs)
            assert first == second != ()


def test_a_grid_beyond_cutiles_limit_is_refused(driver):
    def wrapper(x):
        ct.launch(stream(), (len(x) * 2**20 - 1,), fill, (x, 1, 1))

    op = ks.capture(wrapper, (torch.ones(8),), ROWS)
    compare(driver, op, wrapper, torch.ones(16))
    with pytest.raises(ValueError, match="24-bit limit"):
        eager(wrapper, torch.ones(17))
    with pytest.raises(ks.Error, match="grid x is at most 16777215"):
        op(torch.ones(17))


def test_no_rows_need_no_launch(driver):
    op = ks.capture(copy, (torch.ones(8, 32),), ({0: dim("rows", low=0)},))
    y, launches = driver.of(op, torch.ones(0, 32))
    assert (y.shape, launches) == ((0, 32), [])


def test_each_architecture_gets_its_binary_once(monkeypatch):
    capture = functools.partial(ks.capture, copy, (torch.ones(8, 32),), None, ["sm_80", "sm_120"])
    first = capture()
    assert {binary["arch"] for binary in first.summary()["binaries"]} == {"sm_80", "sm_120"}
    assert "def copy_rows" in first.source()
    monkeypatch.delattr(_compile, "compile_tile")
    assert bytes(capture()) == bytes(first)


def test_a_search_takes_its_first_config_and_says_so(driver, capsys):
    tuned = {}

    def wrapper(y):
        if not tuned:
            found = exhaustive_search(
                [2.0, 3.0], stream(), lambda _: (1,), fill, lambda v: (y, v, 0)
            )
            tuned["value"] = found.best.config
        ct.launch(stream(), (1,), fill, (y, tuned["value"], 0))

    op = ks.capture(wrapper, (torch.ones(4),))
    assert "is not timed: its first config is taken" in capsys.readouterr().err
    assert tuned == {"value": 2.0}
    compare(driver, op, wrapper, torch.ones(4))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: {"values": ([x], x)}, "x is a list.*pass a tuple"),
        (lambda x: {"values": (x.shape, x)}, "x is a Size"),
        (lambda x: {"values": (x, None)}, "y is a NoneType; unless"),
        (lambda x: {"values": (x,)}, "copy_rows takes 2 arguments, and 1 were given"),
        (lambda x: {"values": [x, x]}, "as a tuple, not a list"),
        (lambda x: {"kernel": fill, "values": (x, x, 0)}, "value is annotated as a ct.Constant"),
        (lambda x: {"kernel": static, "values": (x[0], x)}, r"dimensions \(-2,\), and has 1"),
        (lambda x: {"kernel": print}, "needs a @ct.kernel"),
        (lambda x: {"stream": 7}, "runs on its caller's stream"),
        (lambda x: {"stream": None}, "runs on its caller's stream"),
        (lambda x: {"grid": [1]}, "a tuple of at most three ints"),
        (lambda x: {"grid": (1.0,)}, "a tuple of at most three ints"),
        (lambda x: {"grid": (2**24,)}, "grid x is at most"),
        (lambda x: {"grid": (1, 65536)}, "grid y is over"),
    ],
)
def test_a_bad_launch_is_refused_by_line(change, cause):
    def wrapper(x):
        usual = {"stream": stream(), "grid": (1,), "kernel": copy_rows, "values": (x, x)}
        ct.launch(*(usual | change(x)).values())  # refused

    with refused_at(wrapper, cause):
        ks.capture(wrapper, (torch.ones(8, 32),), archs="sm_90")


def test_a_compile_error_names_the_launch_and_the_kernels_line():
    line = copy_rows._pyfunc.__code__.co_firstlineno + 2
    with refused_at(copy, rf"copy_rows does not compile for sm_90: .*test_cutile.py:{line}: \w"):
        ks.capture(copy, (torch.ones(8),), ROWS, "sm_90")


def test_an_unsupported_release_names_what_to_install(monkeypatch):
    monkeypatch.setattr(plugins, "_version", lambda _: "1.5.0")
    with refused_at(copy, r"1.5.0 is installed; run: pip install 'kernship\[cutile\]'"):
        ks.capture(copy, (torch.ones(8, 32),), archs="sm_90")


def test_a_missing_compiler_names_what_to_install(monkeypatch):
    def missing():
        raise FileNotFoundError

    monkeypatch.setattr(_compile, "_find_compiler_bin", missing)
    with refused_at(copy, "no tileiras.*pip install 'nvidia-cuda-tileiras"):
        ks.capture(copy, (torch.ones(8, 32),), archs="sm_90")


def test_an_old_compiler_names_what_to_install(monkeypatch, tmp_path):
    script = tmp_path / "tileiras"
    script.write_text("#!/bin/sh\necho 'error: unknown GPU' >&2\nexit 1\n")
    script.chmod(0o755)
    old = _compile._CompilerBinary(str(script), "", "", False)
    monkeypatch.setattr(_compile, "_find_compiler_bin", lambda: old)
    monkeypatch.setattr(_compile, "_get_compiler_version_string", lambda: None)
    monkeypatch.setattr(
        _compile, "_get_max_supported_bytecode_version", lambda *_, **__: BytecodeVersion.V_13_2
    )
    with refused_at(copy, "unknown GPU. tileiras 13.2 may be too old; run: pip install"):
        ks.capture(copy, (torch.ones(8, 32, dtype=torch.int16),), archs="sm_90")


def test_the_front_end_imports_without_cutile(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.tile", None)
    spec = importlib.util.find_spec("kernship.frontends.cutile")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.FRONT_END.distribution == "cuda-tile"


def test_a_librarys_wrappers_work_unedited(driver):
    from liger_kernel.ops.cutile.ops import layer_norm, rope

    def norm(x, weight, bias):
        return layer_norm.LigerLayerNormFunction.apply(x, weight, bias, 1e-6)

    def rotate(q, k, cos, sin):
        return rope.LigerRopeFunction.apply(q, k, cos, sin)

    weights = [torch.ones(256), torch.ones(256)]
    op = ks.capture(norm, (torch.ones(8, 256), *weights), ({0: dim("rows")}, None, None))
    compare(driver, op, norm, torch.ones(37, 256), *weights, has_temporaries=True)
    assert written(op) == ""

    def heads(batch):
        return [torch.ones(batch, 8, 4, 64).transpose(1, 2) for _ in "qk"]

    tables, batch = [torch.ones(1, 8, 64), torch.ones(1, 8, 64)], {0: dim("batch")}
    op = ks.capture(rotate, (*heads(2), *tables), (batch, batch, None, None))
    compare(driver, op, rotate, *heads(3), *tables)
    assert written(op) == "qk"


@pytest.mark.gpu
def test_the_example_is_right_on_a_gpu(tmp_path):
    import check

    major, minor = torch.cuda.get_device_capability()
    check.main(run_example("cutile_example", tmp_path, f"sm_{major}{minor}"))


def test_the_manuals_snippet(driver, tmp_path):
    assert snippet_launch(driver, "cutile", tmp_path).grid == (5, 1, 1)
