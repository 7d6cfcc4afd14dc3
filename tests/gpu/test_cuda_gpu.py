"""CUDA C++ kernels on a real GPU: eagerly, as ops and inside models."""

import math
from concurrent.futures import ThreadPoolExecutor

import cuda_kernels
import pytest
import torch
from cuda_support import prepare  # noqa: F401
from support import compile_onnx, dim

import kernship as ks

# ruff: noqa: F811

pytestmark = pytest.mark.gpu
GPU = "cuda"
hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="needs sm_90",
)


def lengths(high, low=1):
    return {0: dim("n", high, low)}


ADD = """
extern "C" __global__ void add(const float* x, float* y, const float* bias, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] + (bias ? *bias : STEP);
}"""


def add_into(x, y, bias=None, step=1):
    ks.cuda(ADD, "add", defines={"STEP": step})[(len(x) + 127) // 128, 128](x, y, bias, len(x))
    return y


def test_every_length_is_exact_and_stays_within_its_output(prepare):
    x, y = torch.zeros(2, 1024, device=GPU).unbind()
    call = prepare(add_into, x, y, dynamic_shapes=(lengths(5000, 0),) * 2)
    for n in (0, 1, 15, 16, 17, 1023, 5000):
        x, room = torch.randn(n, device=GPU), torch.full((n + 64,), 7.0, device=GPU)
        call(x, room[:n])
        assert torch.equal(room, torch.cat([x + 1, x.new_full([64], 7)]))


def test_two_kernels_of_one_name_and_a_null_pointer(prepare):
    def wrapper(x, bias):
        y = add_into(x, torch.empty_like(x), step=1)
        return add_into(y, add_into(y, y, step=10), bias)

    x, bias = torch.arange(70.0, device=GPU), torch.tensor(100.0, device=GPU)
    assert torch.equal(prepare(wrapper, x, bias)(x, bias), x + 111)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_specialised_and_general_cases_agree(prepare, dtype):
    base = torch.randn(2**20 + 8, device=GPU).to(dtype)
    call = prepare(cuda_kernels.scale, base[:64], 1.0, dynamic_shapes=(lengths(2**20), None))
    for start, count in ((0, 2**20), (1, 2**20), (3, 2**20), (8, 2**20), (0, 1023), (0, 1)):
        x = base[start : start + count]
        assert torch.equal(call(x, -3.5), x * -3.5)


def test_scalars_arrive_intact(prepare):
    kernel = ks.cuda(
        """
        #include <cuda_bf16.h>
        #include <cuda_fp8.h>
        __global__ void echo(double* y, signed char a, __half b, double c, __nv_fp8_e5m2 d,
                             long long e, __nv_bfloat16 f, bool g, float h, unsigned short i) {
          const double all[] = {double(a), float(b), c, float(d), double(e), float(f), double(g),
                                h, double(i)};
          for (int k = 0; k < 9; ++k) y[k] = all[k];
        }""",
        "echo",
    )

    def wrapper(x, v):
        y, n = x.new_empty(9, dtype=torch.float64), len(x)
        kernel[1, 1](y, (n - 10) // 4, v, v, v, n * 2**40, v, n > 3, v, 65535)
        return y

    x = torch.zeros(7, device=GPU)
    call = prepare(wrapper, x[:2], 1.0, dynamic_shapes=(lengths(64), None))
    for v in (0.25, -3.5, 0.3, math.inf, math.nan):
        half, fp8, bf16, single = (
            torch.tensor(v).to(dtype).double().item()
            for dtype in (torch.float16, torch.float8_e5m2, torch.bfloat16, torch.float32)
        )
        expected = torch.tensor(
            [-1, half, v, fp8, 7 << 40, bf16, 1, single, 65535], dtype=torch.float64
        )
        torch.testing.assert_close(call(x, v).cpu(), expected, rtol=0, atol=0, equal_nan=True)


COPY = """
template <class T> __global__ void copy(const T* x, T* y, long long n) {
  const int step = gridDim.x * blockDim.x;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += step) y[i] = x[i];
}"""


def copy(x):
    y = torch.empty_like(x)
    ks.cuda(COPY, "copy")[8 * ks.multiprocessors(), 256](x, y, x.numel(), template=x.dtype)
    return y


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_all_byte_patterns_survive(prepare, dtype):
    raw = torch.arange(256, device=GPU).to(torch.uint8)
    assert torch.equal(prepare(copy, raw.view(dtype))(raw.view(dtype)).view(torch.uint8), raw)


def test_over_two_gibibytes(prepare):
    x = torch.full((2**31 + 257,), 3, dtype=torch.uint8, device=GPU)
    x[-1] = 5
    assert torch.equal(prepare(copy, x[:8], dynamic_shapes=(lengths(2**32),))(x), x)


def test_large_shared_memory_works_after_a_reload(prepare, tmp_path):
    kernel = ks.cuda(
        """
        __global__ void reverse(float* x, int n) {
          extern __shared__ float held[];
          for (int i = threadIdx.x; i < n; i += blockDim.x) held[i] = x[i];
          __syncthreads();
          for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = held[n - 1 - i];
        }""",
        "reverse",
    )

    def wrapper(x):
        kernel[1, 256](x, len(x), shared_bytes=4 * len(x))

    x = torch.randn(24 * 1024, device=GPU)
    call, expected = prepare(wrapper, x[:8], dynamic_shapes=(lengths(10**5),)), x.flip(0)
    if isinstance(call, ks.Op):
        call.save(tmp_path / "op.ksop")
        call = ks.Op.load(tmp_path / "op.ksop")
    call(x)
    assert torch.equal(x, expected)
    with pytest.raises(ks.Error, match="shared memory"):
        call(torch.zeros(10**5, device=GPU))


GROUPS = """
#include <cooperative_groups.h>
__global__ void ATTRIBUTE neighbour(int* y) {
  __shared__ int own;
  auto cluster = cooperative_groups::this_cluster();
  own = blockIdx.x;
  cluster.sync();
  y[blockIdx.x] = *cluster.map_shared_rank(&own, (cluster.block_rank() + 1) % cluster.num_blocks());
  cluster.sync();
}
__global__ void total(int* each, int* y) {
  each[blockIdx.x] = blockIdx.x + 1;
  cooperative_groups::this_grid().sync();
  if (blockIdx.x != 0) return;
  *y = 0;
  for (int i = 0; i < gridDim.x; ++i) *y += each[i];
}"""


@hopper
@pytest.mark.parametrize(("attribute", "cluster"), [("", 4), ("__cluster_dims__(4)", 1)])
def test_a_cluster_shares_memory(prepare, attribute, cluster):
    kernel = ks.cuda(GROUPS, "neighbour", defines={"ATTRIBUTE": attribute})
    y = torch.zeros(8, dtype=torch.int32, device=GPU)
    prepare(lambda y: kernel[8, 1](y, cluster=cluster), y)(y)
    assert y.tolist() == [1, 2, 3, 0, 5, 6, 7, 4]


@hopper
def test_a_cooperative_grid_spans_the_gpu(prepare):
    def wrapper(y):
        count, kernel = ks.multiprocessors(), ks.cuda(GROUPS, "total", defines={"ATTRIBUTE": ""})
        kernel[count, 1](y.new_empty(count), y, cooperative=True)

    y = torch.zeros(1, dtype=torch.int32, device=GPU)
    prepare(wrapper, y)(y)
    count = torch.cuda.get_device_properties(0).multi_processor_count
    assert y.item() == count * (count + 1) // 2


@hopper
def test_a_chain_of_dependent_launches_with_hopper_instructions(prepare):
    kernel = ks.cuda(
        """
        __global__ void step(float* x) {
          asm volatile("griddepcontrol.launch_dependents;");
          asm volatile("wgmma.fence.sync.aligned;");
          asm volatile("griddepcontrol.wait;" ::: "memory");
          x[threadIdx.x] = 2 * x[threadIdx.x] + 1;
        }""",
        "step",
        archs=["sm_90a"],
    )

    def wrapper(x):
        for _ in range(10):
            kernel[1, 128](x, pdl=True)

    x = torch.zeros(128, device=GPU)
    prepare(wrapper, x)(x)
    assert x.tolist() == [1023] * 128


def test_tiles_load_through_tma_or_fall_back(prepare):
    shapes = ({0: dim("rows", 300, 0), 1: dim("columns", 300)},)
    call = prepare(cuda_kernels.transpose, torch.zeros(8, 8, device=GPU), dynamic_shapes=shapes)
    for shape in ((64, 64), (37, 100), (1, 4), (299, 35), (0, 8)):
        x = torch.randn(shape, device=GPU)
        assert torch.equal(call(x), x.T)


@hopper
def test_a_swizzled_tile_is_stored_through_tma(prepare):
    kernel = ks.cuda(
        """
        #include <cuda.h>
        #include <cuda_bf16.h>
        __global__ void store(const __grid_constant__ CUtensorMap y) {
          __shared__ alignas(1024) __nv_bfloat16 tile[8][64];
          for (int row = 0; row < 8; ++row)
            for (int column = 0; column < 64; ++column)
              tile[row][column ^ row * 8] = __nv_bfloat16(float(column + 64 * (row % 4)));
          asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
          asm volatile(
              "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
              :: "l"(&y), "r"(0), "r"(int(blockIdx.x) * 8),
                 "r"(unsigned(__cvta_generic_to_shared(tile))) : "memory");
          asm volatile("cp.async.bulk.commit_group;");
          asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
        }""",
        "store",
    )

    def wrapper(y):
        kernel[2, 1](ks.tensor_map(y[:12, :64], (8, 64), swizzle=128))

    y = torch.zeros(16, 72, dtype=torch.bfloat16, device=GPU)
    prepare(wrapper, y)(y)
    expected = torch.zeros_like(y)
    expected[:12, :64] = torch.arange(256.0, device=GPU).view(4, 64).repeat(3, 1)
    assert torch.equal(y, expected)


@pytest.mark.parametrize("form", ["ptx", "cubin"])
def test_ready_code_runs(prepare, form):
    x, y = torch.randn(100, device=GPU), torch.zeros(100, device=GPU)
    (binary,) = ks.capture(add_into, (x, y), archs=[80] if form == "ptx" else None)._data.binaries
    signature = "const float* x, float* y, const float* bias, int n"
    kernel = ks.cuda(getattr(binary, form), "add", signature=signature)
    prepare(lambda x, y: kernel[1, 128](x, y, None, 100), x, y)(x, y)
    assert torch.equal(y, x + 1)


def test_an_op_for_an_earlier_gpu_runs_from_its_ptx():
    x = torch.randn(100, device=GPU)
    assert torch.equal(ks.capture(cuda_kernels.scale, (x, 1.0), archs=[80])(x, 2.0), 2 * x)


def test_eager_launches_follow_the_current_stream_and_enter_graphs():
    x, y = torch.zeros(2, 1000, device=GPU)
    add_into(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(4096, 4096, device=GPU).matrix_power(4)  # delays what follows
        x.fill_(5)
        assert add_into(x, y).tolist() == [6] * 1000
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add_into(x, y)
    x.fill_(8)
    graph.replay()
    assert y.tolist() == [9] * 1000


def test_threads_share_a_new_kernel():
    def work(n):
        x = torch.zeros(100 * n, device=GPU)
        for _ in range(50):
            add_into(x, x, step=3)
        return x.tolist() == [150] * (100 * n)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(1, 9)))


def test_a_model_runs_in_onnx_runtime():
    def model(x):
        return cuda_kernels.transpose(cuda_kernels.scale(x + 1, 2.0)) - 3

    compiled = compile_onnx(
        model, (torch.randn(4, 40, device=GPU),), dynamic_shapes=(lengths(300),)
    )
    for rows in (1, 37, 300):
        x = torch.randn(rows, 40, device=GPU)
        assert torch.equal(compiled(x), ((x + 1) * 2).T - 3)
    assert compiled.verify().checked
