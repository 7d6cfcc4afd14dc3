"""CuTe DSL's launches, held to what the DSL's own host code passes to a stand-in for CUDA."""

import struct

import cute_cases as cases
import cutlass
import pytest
import torch
from cute_cases import by_rows, dynamic, fakes, kept, scale, scale_kernel, stream
from cute_host import Host, assert_alike
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import from_dlpack, make_fake_stream, make_ptr
from recording import example_launches, run_example, snippet_launch
from state_copies import on_copy
from support import dim, export, refused_at

import kernship as ks
from kernship.frontends import plugins

pytestmark = pytest.mark.filterwarnings("ignore:Dynamic variable in block size")

ROWS = dim("rows", 5000)
SHAPES = ({0: ROWS}, {0: ROWS}, None)
FFI = "--enable-tvm-ffi"


@pytest.fixture(scope="module", autouse=True)
def host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("cute")).installed() as installed:
        yield installed


@pytest.fixture(autouse=True)
def _cold():
    kept.clear()


def inputs(rows=12, columns=8, a=2.5):
    return torch.ones(rows, columns), torch.ones(rows, columns), a


def capture(wrapper, shapes=SHAPES, archs="sm_90"):
    return ks.capture(wrapper, inputs(), shapes, archs)


def shifted(rows=12):
    return torch.ones(rows * 8 + 1)[1:].view(rows, 8)


@pytest.mark.parametrize("wrapper", cases.STYLES)
def test_an_op_passes_what_the_dsl_does(driver, host, wrapper):
    op = capture(wrapper)
    assert [given["written"] for given in op.summary()["inputs"]] == [False, True]
    kept.clear()
    for rows, a in (
        (1, 0.1),
        (2, -3.5),
        (7, 1e-7),
        (9, float("inf")),
        (20, 1.0),
        (129, 0.0),
        (4096, 7.0),
        (4999, 0.3),
    ):
        given = inputs(rows, a=a)
        assert_alike(driver.of(op, *given)[1], host.of(wrapper, *given)[1], op)


@pytest.mark.parametrize("wrapper", [cases.through_ffi, cases.pointers, cases.mixed, cases.tiles])
def test_jit_passes_what_the_dsl_does(driver, host, wrapper):
    jitted = ks.jit(wrapper, strict=True)
    for given in (inputs(), inputs(301, a=-0.3), inputs(12, 16)):
        ours = driver.of(jitted, *given)[1]
        kept.clear()
        assert_alike(ours, host.of(wrapper, *given)[1], *jitted.ops)


@pytest.mark.parametrize("wrapper", [cases.through_ffi, cases.tiles])
def test_a_model_launches_as_an_op_does(driver, wrapper):
    def model(x):
        y = torch.empty_like(x)
        wrapper(x + 1, y, 2.0)
        return y.relu()

    compiled, op = export("model", model, inputs()[0], dynamic_shapes=SHAPES[:1]), capture(wrapper)
    for rows in (1, 77):
        (ours,), (theirs,) = (
            driver.of(compiled, inputs(rows)[0])[1],
            driver.of(op, *inputs(rows, a=2.0))[1],
        )
        assert (ours.cubin, ours.grid, ours.cluster) == (theirs.cubin, theirs.grid, theirs.cluster)
        assert [p[8:] for p in ours.params] == [p[8:] for p in theirs.params]


def test_the_example_runs_from_its_files(driver, tmp_path):
    run_example("cute_example", tmp_path)
    for rows in (1, 129):
        (norm, x, w, y), (gemm, a, b, c) = example_launches(driver, tmp_path, "cute", rows)
        assert b"".join(norm.params) == struct.pack("<Qi4xQQi4xf", x, rows, w, y, rows, 1e-6)
        assert b"".join(gemm.params) == struct.pack("<Qi4xQQi4x", a, rows, b, c, rows)
        assert (norm.grid, norm.block) == ((-(-rows // 4), 1, 1), (32, 4, 1))
        assert (gemm.grid, gemm.block) == ((-(-rows // 64), 8, 1), (128, 1, 1))


@pytest.mark.parametrize("case", [cases.unmarked, cases.through_ffi])
def test_tuning_and_verify_hand_the_dsl_the_copy_of_a_models_tensor(host, case):
    y = inputs()[1]
    copy, (seen,) = host.of(on_copy(lambda y: case(y, y, 2.0), y))
    assert int.from_bytes(seen.params[0][:8], "little") == copy.data_ptr() != y.data_ptr()


# What users keep


@pytest.mark.parametrize("wrapper", [cases.through_ffi, cases.handles_through_ffi])
def test_what_a_trace_compiled_still_works_eagerly(driver, host, wrapper):
    op, given = capture(wrapper), inputs(5)
    before = dict(kept)
    assert_alike(driver.of(op, *given)[1], host.of(wrapper, *given)[1], op)
    assert len(before) == 1
    assert kept == before


def test_what_a_trace_compiled_is_for_the_gpu_at_hand(monkeypatch):
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_80")
    monkeypatch.setattr(cutlass.cutlass_dsl.CuTeDSL._get_dsl().envar, "_arch", "sm_80")
    assert [binary["arch"] for binary in capture(cases.through_ffi).summary()["binaries"]] == [
        "sm_90"
    ]
    assert ".target sm_80" in kept["ffi", 8].__ptx__


def test_a_miss_of_a_modules_cache_may_call_pytorch():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = {}

        def forward(self, x, y, a):
            if x.dtype not in self.cache:
                self.cache[x.dtype] = cute.compile(scale, x.detach(), y, a, stream())
            self.cache[x.dtype](x, y, a, stream())

    assert capture(layer := Layer()).summary()["binaries"]
    assert [*layer.cache] == [torch.float32]


def test_a_cached_function_that_would_now_compile_differently_is_refused():
    @cute.jit
    def times(x, y, a: Float32, factor: cutlass.Constexpr, stream):
        scale(x, y, a * factor, stream)

    def wrapper(x, y, a):
        if "times" not in kept:
            kept["times"] = cute.compile(times, x, y, a, factor, stream())  # refused
        kept["times"](x, y, a, stream())

    factor = 2.0
    assert capture(wrapper, archs=["sm_80", "sm_90"]).summary() == (
        capture(wrapper, archs=["sm_80", "sm_90"]).summary()
    )
    factor, before = 3.0, dict(kept)
    with refused_at(wrapper, "would now compile differently"):
        capture(wrapper, archs=["sm_80", "sm_90"])
    assert kept == before


def keeping(state):
    def wrapper(x, y, a):
        if "compiled" not in state:
            function = state.get("function", scale)
            state["compiled"] = cute.compile(function, by_rows(x), y, a, stream())
        state["compiled"](by_rows(x), dynamic(y), a, stream())  # refused

    return wrapper


def test_a_kept_result_is_rebuilt_for_each_architecture():
    op = capture(keeping({}), archs=["sm_80", "sm_90"])
    assert sorted(binary["arch"] for binary in op.summary()["binaries"]) == ["sm_80", "sm_90"]
    assert len({binary.cubin for binary in op._data.binaries}) == 2


def test_it_is_not_rebuilt_from_what_has_changed():
    class Scale:
        factor = 2.0

        @cute.jit
        def __call__(self, x, y, a: Float32, stream):
            scale(x, y, self.factor, stream)

    wrapper = keeping({"function": Scale()})
    capture(wrapper)
    Scale.factor = 3.0
    with refused_at(wrapper, "cannot be compiled again for sm_80"):
        capture(wrapper, archs="sm_80")


def test_an_earlier_result_for_another_architecture_is_refused():
    wrapper = keeping(
        {
            "compiled": cute.compile(
                scale, *fakes(8), 0.0, make_fake_stream(), options="--gpu-arch sm_100a"
            )
        }
    )
    with refused_at(wrapper, "compiled for sm_100 before the capture.*--gpu-arch sm_90a"):
        capture(wrapper)


def test_a_result_of_an_eager_call_serves(driver, host):
    state = {}

    def wrapper(x, y, a):
        given = (dynamic(x, assumed_align=16), by_rows(y), a, stream())
        if not state:
            state["compiled"] = cute.compile(scale, *given)
        state["compiled"](*given)

    theirs = host.of(wrapper, *(given := inputs(33)))[1]
    op = capture(wrapper)
    assert_alike(driver.of(op, *given)[1], theirs, op)
    assert [given["written"] for given in op.summary()["inputs"]] == [True, True]
    with pytest.raises(ks.Error, match="not marked, typed or sized as it was compiled"):
        ks.capture(wrapper, inputs(columns=4))


def test_a_cache_keeps_no_traced_tensor():
    def wrapper(x, y, a):
        scale(kept.setdefault("x", dynamic(x)), y, a, stream())

    assert capture(wrapper).summary()["binaries"]
    assert not kept


# Guards


def compiled_for_pairs(when, options):
    """For an even number of rows, the same in x and y, and an aligned x."""

    def compiled():
        return cute.compile(
            scale, *fakes(8, 2), 0.0, make_fake_stream(), options=f"{options} --gpu-arch sm_90a"
        )

    earlier = compiled() if when == "before" else None

    def wrapper(x, y, a):
        if options != FFI:
            x = from_dlpack(x).mark_compact_shape_dynamic(0)
        (earlier or compiled())(x, y, a, stream())

    return wrapper


@pytest.mark.parametrize(("when", "options"), [("inside", ""), ("inside", FFI), ("before", FFI)])
def test_what_fake_tensors_declare_is_guarded(driver, when, options):
    wrapper = compiled_for_pairs(when, options)
    op = capture(wrapper, ({0: dim("m")}, {0: dim("n")}, None))
    x, y, a = inputs(6)
    assert driver.of(op, x, y, a)[1][0].grid == (6, 1, 1)
    for given, cause in (
        (inputs(7), "multiple of 2|divisible by 2"),
        ((x, inputs(8)[1], a), "one sym_int differ|expected to match x.shape"),
        ((shifted(6), y, a), "% 16"),
    ):
        with pytest.raises(ks.Error, match=cause):
            op(*given)
    for given, cause in (
        (inputs(columns=4), "compiled as 8|expected to be 8"),
        ((x.int(), y, a), "compiled for f32|expected dtype=float32"),
        ((x, torch.ones(6, 10)[:, :8], a), "multiple of 4|divisible by 4"),
    ):
        with pytest.raises(ks.Error, match=cause):
            ks.capture(wrapper, given)


def test_a_name_gives_away_what_an_earlier_compilation_declared(driver):
    rows = fakes(8, 2)[0]
    earlier = cute.compile(scale, rows, rows, 0.0, make_fake_stream(), options="--gpu-arch sm_90a")

    def wrapper(x, y, a):
        x, y = (from_dlpack(t).mark_compact_shape_dynamic(0) for t in (x, y))
        earlier(x, y, a, stream())

    op = capture(wrapper)
    assert driver.of(op, *inputs(6))[1][0].grid == (6, 1, 1)
    for given, cause in ((inputs(7), "multiple of 2"), ((shifted(), *inputs()[1:]), "% 16")):
        with pytest.raises(ks.Error, match=cause):
            op(*given)


def test_what_marks_declare_is_guarded(driver):
    op = capture(lambda x, y, a: scale(by_rows(x, 4), y, a, stream()))
    assert driver.of(op, *inputs(8))[1][0].grid == (8, 1, 1)
    for given, cause in ((inputs(6), "multiple of 4"), ((shifted(), *inputs()[1:]), "% 16")):
        with pytest.raises(ks.Error, match=cause):
            op(*given)


def test_the_base_of_a_moved_pointer_is_guarded(driver):
    with pytest.raises(ks.Error, match="assumes an alignment of 16 bytes"):
        capture(cases.pointers)(shifted(), *inputs()[1:])


def test_a_static_layout_fixes_its_sizes(driver):
    def wrapper(x, y, a):
        scale(from_dlpack(x), y, a, stream())  # refused

    few = dim("rows", 2)
    op = ks.capture(wrapper, inputs(2), ({0: few}, {0: few}, None))
    seen = [driver.of(op, *inputs(rows))[1][0] for rows in (1, 2)]
    assert [each.grid[0] for each in seen] == [1, 2]
    assert seen[0].entry != seen[1].entry
    with refused_at(wrapper, "needs rows as a plain number"):
        capture(wrapper)


def test_tma_strides_are_guarded(driver):
    op = ks.capture(cases.tiles, inputs(), ({1: (columns := dim("n", low=2))}, {1: columns}, None))
    assert driver.of(op, *inputs(columns=12))[1][0].params[0][12:16] == struct.pack("<i", 3)
    with pytest.raises(ks.Error, match="strides that are multiples of 16 bytes"):
        op(*inputs(columns=10))
    with pytest.raises(ks.Error, match="strides that are multiples of 16 bytes"):
        ks.capture(lambda x, y, _: cases.copy_tiles(by_rows(x), by_rows(y)), inputs(columns=10))


@cute.jit
def squared(x, y, n: Int32):
    scale_kernel(x, y, Float32(n * n)).launch(grid=[1, 1, 1], block=[1, 1, 1])


def test_32_bit_widths_are_guarded(driver):
    def wrapper(x, y, n):
        squared(x, y, Int32(n * 2**14))

    jitted = ks.jit(wrapper, strict=True)
    x, y, _ = inputs()
    assert driver.of(jitted, x, y, 2)[1][0].params[2] == struct.pack("<f", 2**30)
    for n, cause in ((3, "overflows 32 bits"), (2**17, "does not fit its Int32")):
        with pytest.raises(ks.Error, match=cause):
            jitted(x, y, n)
    tall = dim("rows", 2**29)
    op = capture(lambda x, y, a: scale(by_rows(x), y, a, stream()), ({0: tall}, {0: tall}, None))
    assert "too large for its 32-bit layout" in op.describe()


@cute.jit
def folded(x, y, a: Float32, short: cutlass.BFloat16):
    factor = cute.math.sqrt(a * 1.4426950408889634) / 3
    scale_kernel(x, y, factor).launch(grid=[1, 1, 1], block=[1, 1, 1])
    scale_kernel(x, y, short).launch(grid=[1, 1, 1], block=[1, 1, 1])


def test_host_arithmetic_on_a_float_fixes_it(driver, host):
    op = ks.capture(folded, given := (*inputs(a=0.3), 1.007))
    assert_alike(driver.of(op, *given)[1], host.of(folded, *given)[1], op)
    with pytest.raises(ks.Error, match=r"fixed to 0\.3"):
        op(*inputs(a=0.4), 1.007)


@cute.jit
def assuming(x, y: cutlass.Int64, n: Int32):
    space = cutlass.AddressSpace.gmem
    layout = cute.make_layout((cute.assume(x.shape[0], divby=4), cute.assume(n, pow2=True)))
    source = cute.make_tensor(x.iterator.align(16), layout)
    target = cute.make_tensor(cute.make_ptr(Float32, y, space, assumed_align=32), layout)
    scale_kernel(source, target, Float32(1)).launch(grid=[1, 1, 1], block=[1, 1, 1])


def test_what_host_code_assumes_is_guarded(driver, host):
    def wrapper(x, y, _):
        assuming(x, y.data_ptr(), y.shape[0])

    op = ks.capture(wrapper, inputs(8), ({0: dim("m")}, {0: dim("n")}, None))
    x, y, a = inputs(8)
    for given in ((x, y, a), (shifted(), y, a)):
        assert_alike(driver.of(op, *given)[1], host.of(wrapper, *given)[1], op)
    for given, cause in (
        ((x[:6], y, a), "cute.assume does not hold"),
        ((x, y[:6], a), "cute.assume does not hold"),
        ((x, shifted(8), a), "% 32"),
    ):
        with pytest.raises(ks.Error, match=cause):
            op(*given)


@cute.kernel
def store_kernel(y, numbers):
    for index in cutlass.range_constexpr(len(numbers)):
        y[index, 0] = Float32(numbers[index])


@cute.jit
def arithmetic(y, a: Int32, b: Int32):
    u, v, wide = cutlass.Uint32(a), cutlass.Uint32(b), cutlass.Uint64(cutlass.Int64(a))
    numbers = (
        *(a // b, a % b, u // v, u % v, a & b, a | b, a & -8, a & 255, a >> 3, u >> 3, a << 29),
        *(u < v, (a < 0) != (b < 0), cutlass.min(u, v), abs(a), cutlass.Int16(a * 999), ~a),
        *(wide >> 1, wide >> 40, a << (b & 7), u >> (v & 7), cute.ceil_div(a, b), a // -3),
        *(Float32(a) / Float32(b), cutlass.Float64(a) * 0.1 + 3, a if a > 3 else b * 2),
    )
    store_kernel(y, numbers).launch(grid=[1, 1, 1], block=[1, 1, 1])


def test_host_arithmetic_is_the_dsls_at_either_sign(driver, host):
    def wrapper(y, p, q):
        arithmetic(y, len(p) - 50, 2 * len(q) - 21)

    y, shapes = torch.ones(64, 1), (None, {0: dim("p", 100)}, {0: dim("q", 20)})
    op = ks.capture(wrapper, (y, torch.ones(60), torch.ones(13)), shapes)
    for p, q in ((p, q) for p in (1, 41, 49, 50, 53, 54, 99) for q in (1, 9, 10, 11, 20)):
        given = (y, torch.ones(p), torch.ones(q))
        assert_alike(driver.of(op, *given)[1], host.of(wrapper, *given)[1], op)


# Refusals


@cute.jit
def unusual(x, y, how: cutlass.Constexpr):
    options = (
        {"fallback_cluster": [1, 1, 1], "cluster": [2, 1, 1]}
        if cutlass.const_expr(how == "cluster")
        else {}
    )
    a = Float32(1)
    if cutlass.const_expr(how == "print"):
        cute.printf("{}", x.shape[0])
    if cutlass.const_expr(how == "read"):
        a = x[0, 0]
    if cutlass.const_expr(how == "address"):
        a = Float32(x.iterator.toint() * 3)
    if cutlass.const_expr(how == "weight"):
        a = Float32(WEIGHT.data_ptr())
    scale_kernel(x, y, a).launch(grid=[2, 1, 1], block=[1, 1, 1], **options)


WEIGHT = torch.ones(12, 8)
UNUSUAL = {
    "print": "the host function prints",
    "read": "reads or writes a tensor's elements",
    "address": "mul of an address",
    "cluster": "preferred cluster size",
    "weight": "compiles a PyTorch tensor's address",
}


@pytest.mark.parametrize("how", UNUSUAL)
def test_host_code_that_an_op_cannot_hold_is_named(how):
    def wrapper(x, y, _):
        unusual(x, y, how)

    with pytest.raises(ks.Error, match=rf"test_cute.py:\d+: .*{UNUSUAL[how]}"):
        capture(wrapper)


def test_addresses_from_before_the_capture_are_refused():
    handle, pointer = (
        dynamic(WEIGHT),
        make_ptr(Float32, WEIGHT.data_ptr(), cutlass.AddressSpace.gmem),
    )

    def with_handle(x, y, a):
        scale(handle, y, a, stream())  # refused

    def with_pointer(x, y, a):
        source = make_ptr(Float32, x.data_ptr(), pointer.memspace)
        cases.scale_pointers(source, pointer, 3, a)  # refused

    with refused_at(with_handle, "made before the capture"):
        capture(with_handle)
    with refused_at(with_pointer, "not a tensor's"):
        capture(with_pointer)


def test_several_streams_are_refused():
    @cute.jit
    def both(x, y, first, second):
        scale(x, y, Float32(1), first)
        scale(x, y, Float32(2), second)

    def wrapper(x, y, _):
        both(x, y, stream(), cases.cuda.CUstream(0x1000))  # refused

    with refused_at(wrapper, "several streams"):
        capture(wrapper)


def test_hardware_is_that_of_the_target(driver):
    def wrapper(x, y, cluster):
        count = cutlass.utils.HardwareInfo().get_max_active_clusters(cluster)  # refused
        squared(x, y, count)

    op = ks.capture(wrapper, inputs(a=1))
    assert driver.of(op, *inputs(a=1))[1][0].params[2] == struct.pack("<f", 132**2)
    with refused_at(wrapper, "known only on the target GPU"):
        ks.capture(wrapper, inputs(a=2), archs="sm_120")


def test_an_unsupported_release_names_what_to_install(monkeypatch):
    monkeypatch.setattr(plugins, "_version", lambda _: "4.2.0")
    with pytest.raises(
        ks.Error, match=r"4\.2\.0 is installed; run: pip install 'kernship\[cute\]'"
    ):
        capture(cases.marked)


def test_the_manuals_snippet(driver, tmp_path):
    assert snippet_launch(driver, "cute", tmp_path).grid == (5, 1, 1)
