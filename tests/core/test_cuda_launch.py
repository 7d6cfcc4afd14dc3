"""What a CUDA C++ launch passes to the driver, and what it refuses. No kernel runs here."""

import math
import struct

import cuda_kernels
import ml_dtypes
import numpy as np
import pytest
import torch
from cuda_support import driver, prepare  # noqa: F401
from support import ROWS, compile_onnx, dim, node_ops, refused_at
from torch.fx.experimental.proxy_tensor import make_fx

import kernship as ks

# ruff: noqa: F811

HEADERS = "".join(f"#include <{h}>\n" for h in ("cuda.h", "cuda_bf16.h", "cuda_fp8.h", "cstdint"))


def declared(parameters, attributes="", **options):
    headers = HEADERS if "__" in parameters or "CU" in parameters or "_t" in parameters else ""
    return ks.cuda(f"{headers}__global__ void {attributes} k({parameters}) {{}}", "k", **options)


def written(op):
    return [item["written"] for item in op.summary()["inputs"]]


def test_types_are_the_compilers(driver, prepare):
    kernel = ks.cuda(
        """
        #include <cstdint>
        // __global__ void k(double* decoy);
        #define IN(T) const T* __restrict__
        #define ENTRY k
        typedef short Small;
        enum class Mode : unsigned char { a, b };
        namespace outer::inner {
        template <class T> using Wide = long long;
        template <class T>
        __global__ void k(IN(T) x, Small a, Wide<T> b, Mode c, volatile T (*y)[2], double d,
                          bool e, const void* none, std::uint32_t f) {}
        }
        """,
        "outer::inner::ENTRY",
    )

    def wrapper(x, y):
        n = x.shape[0]
        launch = kernel[(n, 2), (32, 2, 2)]
        launch(x[1:], (n - 10) // 4, n << 40, 1, y, 0.1, n > 3, None, 2**32 - 1, template=x.dtype)

    x, y = torch.zeros(7), torch.zeros(4)
    driver.expect("Q h q B Q d ? Q I")
    prepare(wrapper, torch.zeros(5), y, dynamic_shapes=({0: dim("n", low=2)}, None))(x, y)
    expected = (x.data_ptr() + 4, -1, 7 << 40, 1, y.data_ptr(), 0.1, True, 0, 2**32 - 1)
    assert driver.values == expected
    assert (driver.last.grid, driver.last.block) == ((7, 2, 1), (32, 2, 2))


def test_pointers_to_const_are_only_read(driver):
    kernel = declared("const float* a, float* const b, float const* const c, void* d")

    def wrapper(a, b, c, d):
        kernel[1, 1](a, b, c, d)

    tensors = [torch.zeros(2) for _ in range(4)]
    assert written(ks.capture(wrapper, tensors)) == [False, True, False, True]
    wrapper(*tensors)
    assert [t._version for t in tensors] == [0, 1, 0, 1]


FLOATS = {
    "float": np.float32,
    "double": np.float64,
    "__half": np.float16,
    "__nv_bfloat16": ml_dtypes.bfloat16,
    "__nv_fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "__nv_fp8_e5m2": ml_dtypes.float8_e5m2,
}


@pytest.mark.parametrize("name", FLOATS)
def test_floats_round_to_nearest_or_are_refused(driver, prepare, name):
    kernel, dtype = declared(f"{name} value"), FLOATS[name]
    call = prepare(lambda value: kernel[1, 1](value), 1.0)
    driver.expect(f"{np.dtype(dtype).itemsize}s")
    info = ml_dtypes.finfo(dtype)
    step, tiny, most = float(info.eps), float(info.smallest_subnormal), float(info.max)
    ties = [1 + step / 2, 1 + 3 * step / 2, 2 - step / 2, 1.5 * tiny, 2.5 * tiny]
    random = np.float32(np.random.default_rng(0).normal(size=40) * 10.0 ** np.arange(-6, 2, 0.2))
    values = [0.25, -3.5, 0.0, 1 + 0.75 * step, tiny, most, -most, *ties, *map(float, random)]
    for value in values + [math.inf, -math.inf] * (name != "__nv_fp8_e4m3"):
        call(value)
        assert driver.values == (np.array(value).astype(dtype).tobytes(),), value
    call(math.nan)
    assert np.isnan(np.frombuffer(driver.values[0], dtype)).all()
    if name != "double":
        for value in [most * 1.2, -most * 1.2] + [math.inf] * (name == "__nv_fp8_e4m3"):
            with pytest.raises(ks.Error, match=f"argument 0 does not fit {name}"):
                call(value)


@pytest.mark.parametrize(
    ("parameters", "args", "cause"),
    [
        (
            "float* x",
            [torch.zeros(2).half()],
            r"float\*, so it takes .*float32, and was given .*16",
        ),
        ("const __half* x", [torch.zeros(2).bfloat16()], "float16, and was given torch.bfloat16"),
        ("int* x", [torch.zeros(2).long()], "int32, and was given torch.int64"),
        ("unsigned* x", [torch.zeros(2).int()], "uint32, and was given torch.int32"),
        (
            "float4* x",
            [torch.zeros(4).int()],
            r"float\[4\]\*, so it takes a tensor of torch.float32",
        ),
        ("dim3* x", [torch.zeros(3)], "12-byte struct.*takes a tensor of torch.uint8"),
        ("float* x", [4096], "takes a tensor or None, and was given an int"),
        ("int n", [torch.zeros(())], "declared int, and was given a tensor"),
        ("int n", [1.0], "declared int, and was given a float"),
        ("int n", [None], "declared int, and was given None"),
        ("int n", ["1"], "has type str"),
        ("int n", [2**31], "does not fit its 32-bit parameter"),
        ("unsigned n", [-1], "does not fit its 32-bit parameter"),
        ("size_t n", [-1], "does not fit its 64-bit parameter"),
        ("signed char n", [128], "does not fit its 8-bit parameter"),
        ("long long n", [2**63], "does not fit 64 bits"),
        ("bool b", [2], "does not fit bool"),
        ("__half h", [70000], "does not fit __half"),
        ("float f", [1e39], "does not fit float"),
        ("int n, float* x", [1], r"takes 2 arguments \(int, float\*\), got 1"),
        ("", [1], r"takes 0 arguments \(\), got 1"),
        ("dim3 d", [1], "12-byte struct, which is not supported"),
        ("float2 v", [1.0], "not supported"),
        ("float** table", [torch.zeros(2).long()], "cannot hold addresses"),
        ("const __grid_constant__ CUtensorMap m", [torch.zeros(4)], "takes kernship.tensor_map"),
    ],
)
def test_a_wrong_argument_is_refused_at_its_line(driver, prepare, parameters, args, cause):
    kernel = declared(parameters)

    def wrapper(tensors):
        kernel[1, 1](*(tensors or args))  # refused

    tensors = [a for a in args if isinstance(a, torch.Tensor)]
    with refused_at(wrapper, cause):
        prepare(wrapper, tensors)(tensors)
    assert not driver.launches


@pytest.mark.parametrize(
    ("attributes", "geometry", "options", "cause"),
    [
        ("__launch_bounds__(128)", (1, (64, 4)), {}, "over the 128 threads that __launch_bounds__"),
        ("", (1, (64, 32)), {}, "over the 1024 threads"),
        ("", (1, (1, 1, 65)), {}, "a block must be from"),
        ("", (1, 0), {}, "a block must be from"),
        ("", ((1, 65536), 1), {}, "grid y.*65535"),
        ("", (1.0, 1), {}, "grid must be given in integers"),
        ("", (1, 1, 1024), {}, r"write k\[grid, block\]"),
        ("", (1, 1), {"shared_bytes": 300000}, "300000 bytes of shared memory.* 232448"),
        ("", (3, 1), {"cluster": 2}, "cluster"),
        ("__cluster_dims__(2)", (4, 1), {"cluster": 4}, r"fixes the cluster at \(2, 1, 1\)"),
        ("__cluster_dims__(2)", (3, 1), {}, "cluster"),
        ("", (1, 1), {"stream": 0}, "no option stream"),
        ("", (1, 1), {"aligned": 24}, "power of two"),
        ("", (1, 1), {"aligned": {0: 16}}, "argument 0, which is not a tensor"),
        ("", (1, 1), {"multiple_of": {1: 8}}, "argument 1, which is not an int"),
        ("", (1, 1), {"multiple_of": {0: 8}}, "assumes that argument 0 is a multiple of 8"),
        ("", (1, 1), {"assume": [True, False]}, "item 1 of `assume`"),
        ("", (1, 1), {"assume": 1}, "conditions on sizes"),
        ("", (1, 1), {"template": 0.5}, "a template argument is"),
    ],
)
def test_a_wrong_launch_is_refused_at_its_line(
    driver, prepare, attributes, geometry, options, cause
):
    kernel = declared("int n", attributes)

    def wrapper():
        kernel[geometry](4, **options)  # refused

    with refused_at(wrapper, cause):
        prepare(wrapper)()
    assert not driver.launches


def test_a_size_that_outgrows_its_parameter_is_reported_and_refused(driver, capsys):
    kernel = declared("unsigned char n")
    op = ks.capture(lambda x: kernel[1, 1](len(x)), (torch.zeros(4),), ({0: dim("n", 300)},))
    assert "cannot run where 255 < n" in capsys.readouterr().err
    driver.expect("B")
    op(torch.zeros(255))
    assert driver.values == (255,)
    with pytest.raises(ks.Error, match="does not fit its 8-bit parameter"):
        op(torch.zeros(256))


def test_shared_memory_clusters_and_empty_grids(driver, prepare):
    kernel, paired = declared("float* x"), declared("float* x", "__cluster_dims__(2)")

    def wrapper(x):
        kernel[4 * len(x), 32](x, shared_bytes=96 * 1024 + 4 * len(x), cluster=4, pdl=True)
        paired[2 * len(x), len(x)](x)

    call = prepare(wrapper, torch.zeros(3), dynamic_shapes=({0: dim("n", low=0)},))
    call(torch.zeros(0))
    assert not driver.launches
    call(torch.zeros(5))
    seen = [(s.grid[0], s.block[0], s.cluster[0], s.shared_bytes) for s in driver.launches]
    assert seen == [(20, 32, 4, 96 * 1024 + 20), (10, 5, 2, 0)]


def test_flags_reach_the_op_only_where_the_gpu_has_them():
    kernel = declared("")
    op = ks.capture(lambda: kernel[1, 1](pdl=True, cooperative=True), (), archs=[80, 90])
    (step,) = op._data.variants[0].steps
    assert [(a.pdl, a.cooperative) for a in step.alternatives] == [(False, True), (True, True)]
    with pytest.raises(ks.Error, match="sm_80 has no clusters"):
        ks.capture(lambda: kernel[2, 1](cluster=2), (), archs=[80, 90])


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:1].expand(4, 6)])
def test_a_pointer_takes_gaps_only_when_told(driver, prepare, view):
    kernel, x = declared("const float* x, int row, int column"), torch.zeros(4, 6)

    def careless(x):
        kernel[1, 1](view(x), 6, 1)  # refused

    with refused_at(careless, "argument 0 of k is not contiguous"):
        prepare(careless, x)(x)
    driver.expect("Q i i")
    prepare(lambda x: kernel[1, 1](ks.strided(view(x)), *view(x).stride()), x)(x)
    assert driver.values == (x.data_ptr(), *view(x).stride())


def test_a_specialisation_runs_only_where_its_assumptions_hold(driver, prepare):
    base = torch.zeros(2048, dtype=torch.float16)
    call = prepare(cuda_kernels.scale, base[:1024], 2.0, dynamic_shapes=({0: dim("n", 2000)}, None))
    driver.expect("Q Q f q")
    for start, count, lanes in [(0, 1024, 8), (0, 1023, 1), (1, 1024, 1), (3, 16, 1), (8, 16, 8)]:
        x = base[start : start + count]
        y = call(x, 0.25)
        assert f"Li{lanes}E" in driver.last.entry
        assert driver.values == (x.data_ptr(), y.data_ptr(), 0.25, count)


@pytest.mark.parametrize(
    ("parameter", "options"),
    [("float4*", {}), ("float*", {"aligned": 16}), ("void*", {"aligned": {0: 16}})],
)
def test_alignment_with_no_fallback_is_required(driver, prepare, parameter, options):
    kernel, base = declared(f"{parameter} x", **options), torch.zeros(16)
    call = prepare(lambda x: kernel[1, 1](x), base[:8])
    call(base[4:12])
    with pytest.raises(ks.Error, match=r"aligned to 16|address\(x\) % 16 == 0"):
        call(base[2:10])
    assert len(driver.launches) == 1


def test_an_assumption_on_sizes_is_reported_and_guarded(driver, capsys):
    kernel = declared("int n", multiple_of={0: 4})
    op = ks.capture(lambda x: kernel[1, 1](len(x), assume=len(x) < 40), (torch.zeros(8),), ROWS)
    assert capsys.readouterr().err.count("cannot run where") == 2
    op(torch.zeros(36))
    for rows, cause in ((6, "a multiple of 4"), (40, "item 0 of `assume`")):
        with pytest.raises(ks.Error, match=cause):
            op(torch.zeros(rows))
    assert len(driver.launches) == 1


def test_an_assumption_holds_where_comparisons_give_plain_bools(driver):
    kernel = declared("int n")

    def wrapper(x):
        kernel[1 + ((len(x) == 7) is True), 1](len(x), assume=len(x) < 40)

    op = ks.capture(wrapper, (torch.zeros(8),), ROWS)
    for rows in (7, 39):
        op(torch.zeros(rows))
    with pytest.raises(ks.Error, match="item 0 of `assume`"):
        op(torch.zeros(40))
    assert [seen.grid[0] for seen in driver.launches] == [2, 1]


def test_an_assumption_on_a_float_fixes_it(driver):
    kernel = declared("float eps")
    op = ks.capture(lambda eps: kernel[1, 1](eps, assume=eps > 0), (0.5,))
    op(0.5)
    with pytest.raises(ks.Error, match=r"fixed to 0\.5"):
        op(-1.0)


def test_the_limits_of_a_case_do_not_bind_calls_that_pass_it_by(driver, prepare):
    kernel = declared("")

    def wrapper(x):
        ks.first_of(kernel[2, 1024].case(assume=len(x) > 1024), kernel[1, len(x)].case())

    call = prepare(wrapper, torch.zeros(8), dynamic_shapes=True)
    for rows in (1024, 1025):
        call(torch.zeros(rows))
    assert [seen.grid[0] for seen in driver.launches] == [1, 2]


def test_a_case_that_is_passed_by_may_hold_any_tensor(driver):
    kernel, odd = declared("void* x"), torch.empty(2, dtype=torch.bits16)
    ks.first_of(kernel[1, 1].case(odd, assume=False), kernel[2, 1].case(torch.zeros(2)))
    assert [seen.grid[0] for seen in driver.launches] == [2]


@pytest.mark.parametrize("aligned", [None, 16])
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda launch, x: torch.vmap(launch)(x), "no plain data"),
        (lambda launch, x: make_fx(launch, tracing_mode="fake")(x), "no plain data"),
        (lambda launch, x: launch(x.to_sparse()), "sparse"),
    ],
)
def test_a_tensor_with_no_memory_of_its_own_is_refused(driver, aligned, call, cause):
    kernel = declared("const float* x", aligned=aligned)

    def launch(x):
        kernel[1, 1](ks.strided(x))  # refused

    with refused_at(launch, cause):
        call(launch, torch.zeros(2, 8))
    assert not driver.launches


def test_the_least_integer_is_taken_on_the_first_call(driver):
    driver.expect("q")
    declared("long long least")[1, 1](-(2**63))
    assert driver.values == (-(2**63),)


SIZED = 'template <int N, bool EVEN> __global__ void k() { static_assert(N < 64, "too wide"); }'


def test_a_size_chooses_a_template(driver, prepare):
    def wrapper(x):
        n = len(x)
        ks.cuda(SIZED, "k")[1, 1](template=((n + 15) // 16 * 16, n % 2 == 0))

    call = prepare(wrapper, torch.zeros(8), dynamic_shapes=ROWS)
    for rows, name in ((1, "Li16ELb0E"), (16, "Li16ELb1E"), (17, "Li32ELb0E"), (48, "Li48ELb1E")):
        call(torch.zeros(rows))
        assert name in driver.last.entry
    with pytest.raises(ks.Error, match="too wide"):
        call(torch.zeros(49))


def test_too_many_templates_are_refused():
    def wrapper(x):
        ks.cuda(SIZED, "k")[1, 1](template=(len(x), True))  # refused

    with refused_at(wrapper, "compiled for rows, which takes over 32 values"):
        ks.capture(wrapper, (torch.zeros(8),), ROWS, ["sm_90"])


def test_a_tensor_map_describes_the_view(driver, prepare):
    kernel = declared("int n, const __grid_constant__ CUtensorMap map")

    def wrapper(x):
        kernel[1, 1](3, ks.tensor_map(x[:, 8:24], (4, 8), swizzle=32))

    x = torch.zeros(9, 40, dtype=torch.float16)
    driver.expect("i 128s")
    prepare(wrapper, x[:5], dynamic_shapes=ROWS)(x)
    address, *rest = struct.unpack_from("<Q5Q4Q5II", driver.values[1])
    assert (address, rest[:2], rest[5]) == (x.data_ptr() + 16, [16, 9], 80)
    assert (rest[9:11], rest[14]) == ([8, 4], 2)


@pytest.mark.parametrize(
    ("shape", "box", "options", "cause"),
    [
        ((8, 6), (4, 4), {}, "strides of argument 0 are multiples of 16"),
        ((8, 8), (4,), {}, "box must be 2 integers"),
        ((8, 8), (4, 2), {}, "8 bytes, and must be a multiple of 16"),
        ((8, 8), (4, 16), {"swizzle": 32}, "at most the swizzle's 32"),
        ((8, 8), (4, 4), {"swizzle": 3}, "swizzle must be one of"),
    ],
)
def test_a_wrong_tensor_map_is_refused(driver, prepare, shape, box, options, cause):
    kernel, x = declared("const __grid_constant__ CUtensorMap map"), torch.zeros(shape)

    def wrapper(x):
        kernel[1, 1](ks.tensor_map(x, box, **options))  # refused

    with refused_at(wrapper, cause):
        prepare(wrapper, x)(x)


def test_a_tensor_map_is_written_only_by_a_kernel_that_stores_tiles():
    source = """
        struct alignas(64) Map { char bytes[128]; };
        __global__ void k(const __grid_constant__ Map a, const __grid_constant__ Map b) {
          if (STORE)
            asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];"
                         :: "l"(&b), "r"(0));
        }"""

    def wrapper(a, b, store, read_only):
        maps = ks.tensor_map(a, [4], read_only=read_only), ks.tensor_map(b, [4])
        ks.cuda(source, "k", defines={"STORE": store})[1, 1](*maps)

    def writes(*flags):
        return written(ks.capture(wrapper, (torch.zeros(8), torch.zeros(8), *flags), archs=[90]))

    assert writes(False, False) == [False, False]
    assert writes(True, False) == [True, True]
    assert writes(True, True) == [False, True]


@pytest.mark.parametrize(
    ("arch", "columns", "tma"), [(90, 8, True), (90, 7, False), (80, 8, False)]
)
def test_the_gpu_and_the_strides_choose_a_case(driver, prepare, arch, columns, tma):
    shapes = ({1: dim("columns")},)
    call = prepare(cuda_kernels.transpose, torch.zeros(4, 8), dynamic_shapes=shapes, archs=[80, 90])
    with ks.emulate(f"sm_{arch}"):
        call(torch.zeros(4, columns))
    assert ("CUtensorMap" in driver.last.entry) == tma


def test_a_kernel_for_another_gpu_is_refused(driver, prepare):
    def wrapper():
        declared("", archs=["sm_90a"])[1, 1]()  # refused

    with ks.emulate("sm_80"), refused_at(wrapper, "written for sm_90a, not for sm_80"):
        prepare(wrapper)()


def persistent(x):
    count = ks.multiprocessors()
    partial, total = x.new_empty(count), x.new_empty(len(x))
    declared("const float* x, float* y, int n")[count, 32](x, partial, len(x) // count)
    declared("const float* x, float* y, int n")[1 if count > 100 else 2, 32](partial, total, count)
    return total


def test_the_multiprocessor_count_is_that_of_the_gpu_that_runs(driver, kind, capsys):
    export = ks.capture if kind == "op" else compile_onnx
    exported = export(persistent, (torch.zeros(8),), dynamic_shapes=True, archs=["sm_80"])
    assert "is fixed at" not in capsys.readouterr().err
    driver.expect("Q Q i")
    for arch, count, last in (("sm_80", 108, 1), ("sm_86", 72, 2), ("sm_90", 132, 1)):
        with ks.emulate(arch):
            for call in (exported, persistent):
                call(torch.zeros(1000))
                first, second = driver.launches[-2:]
                assert (first.grid[0], first.unpack("QQi")[2]) == (count, 1000 // count)
                assert (second.grid[0], second.unpack("QQi")[2]) == (last, count)


def test_a_limit_on_the_multiprocessor_count_binds_only_on_such_a_gpu(driver, kind):
    def wrapper(x):
        declared("float* x")[1, 1](x, assume=len(x) // ks.multiprocessors() < 10)
        return x

    exported = (ks.capture if kind == "op" else compile_onnx)(
        wrapper, (torch.zeros(1000),), archs=[80]
    )
    exported(torch.zeros(1000))
    with ks.emulate("sm_86"), pytest.raises(ks.Error, match="item 0 of `assume`"):
        exported(torch.zeros(1000))


def test_a_result_cannot_be_sized_by_the_multiprocessor_count(kind):
    def wrapper(x):
        y = x.new_empty(ks.multiprocessors())
        declared("float* y")[1, 1](y)
        return y

    with pytest.raises(ks.Error, match=r"test_cuda_launch\.py:\d+: .*multiprocessors"):
        (ks.capture if kind == "op" else compile_onnx)(wrapper, (torch.zeros(4),), archs=[90])


def test_a_model_holds_the_kernels_as_nodes(driver):
    def model(x):
        return cuda_kernels.transpose(cuda_kernels.scale(x.tanh(), 2.0)).relu()

    compiled = compile_onnx(model, (torch.zeros(4, 8),), dynamic_shapes=ROWS, archs=[80, 90])
    (op,) = node_ops(compiled)
    assert "scale(const T* x" in op.source()
    assert compiled(torch.zeros(37, 8)).shape == (8, 37)
    assert [seen.grid for seen in driver.launches] == [(2, 1, 1), (2, 1, 1)]


def test_emulation_refuses_to_run_it(emulated, prepare):
    kernel, x = declared("float* x"), torch.zeros(4)
    with pytest.raises(ks.Error, match=r"test_cuda_launch\.py.*needs a GPU; only Triton kernels"):
        prepare(lambda x: kernel[1, 1](x), x)(x)


def test_cpu_tensors_are_refused():
    def wrapper(x):
        declared("float* x")[1, 1](x)  # refused

    with refused_at(wrapper, "argument 0 of k is on device cpu"):
        wrapper(torch.zeros(4))
