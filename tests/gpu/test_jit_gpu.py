"""Streams, threads, graph capture and memory, for a jitted wrapper of several launches."""

import concurrent.futures
import multiprocessing
import os

import pytest
import torch
import triton
import triton.language as tl
from cuda.bindings import driver

import kernship as ks
from kernship.testing.conformance.kernels import affine, affine_into, matmul

pytestmark = pytest.mark.gpu


def chain(x):
    """Exact for small integers: 16x + 15, with a fill among the launches."""
    y = affine(affine(x, 2.0, 1.0), 2.0, 1.0)
    z = torch.zeros_like(x)
    return affine_into(affine(y, 2.0, 1.0), z, 2.0, 1.0)


def numbers(length):
    return torch.randint(-99, 99, (length,), device="cuda").float()


def test_changing_sizes_alignments_and_addresses_with_no_wait():
    fast, base = ks.jit(chain), numbers(300_000)
    views = [base[i % 5 :][: 2 + i * 7919 % 200_000] for i in range(300)]
    torch.cuda._sleep(50_000_000)
    results = [fast(x) for x in views]
    assert all(torch.equal(y, 16 * x + 15) for x, y in zip(views, results, strict=True))


def test_nodes_change_kernel_and_shared_memory():
    def product(a, b):
        return matmul(matmul(a, b, 4), b, 4)

    fast = ks.jit(product)
    for rows, width in ((256, 128), (33, 128), (300, 72), (5, 35), (256, 128)):
        a, b = torch.randn(rows, width).half().cuda(), torch.randn(width, width).half().cuda()
        torch.testing.assert_close(fast(a, b), product(a, b), rtol=2e-3, atol=2e-2)
    assert len(fast.ops) == 1


def test_each_stream_is_ordered_with_its_own_work():
    fast, streams = ks.jit(chain), [torch.cuda.Stream() for _ in range(20)]
    results = []
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 20]):
            x = torch.zeros(5000 + turn, device="cuda")
            torch.cuda._sleep(1_000_000)
            results.append(fast(x.fill_(turn)))
    torch.cuda.synchronize()
    assert [y.unique().tolist() for y in results] == [[16 * turn + 15] for turn in range(60)]


def test_a_blocked_stream_does_not_hold_up_another():
    fast, x, flag = ks.jit(chain), numbers(1000), torch.zeros(1, dtype=torch.int32, device="cuda")
    blocked, free = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (blocked, free):
        with torch.cuda.stream(stream):
            fast(x), flag.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(blocked):
        wait = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        assert driver.cuStreamWaitValue32(blocked.cuda_stream, flag.data_ptr(), 1, wait) == (0,)
        late = fast(x)
    with torch.cuda.stream(free):
        early, done = fast(x), free.record_event()
    finished = any(done.query() for _ in range(1_000_000))
    flag.fill_(1)
    torch.cuda.synchronize()
    assert finished and torch.equal(early, late)


def test_eight_threads_from_the_first_call():
    fast, inputs = ks.jit(chain), [numbers(3 + 397 * i) for i in range(8)]
    torch.cuda.synchronize()

    def work(index):
        # Half of them share the default stream.
        with torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
            results = [(x, fast(x)) for x in (inputs[(index + i) % 8] for i in range(500))]
            return all(torch.equal(y, 16 * x + 15) for x, y in results)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert [*pool.map(work, range(8))] == [True] * 8
    assert len(fast.ops) == 1


@pytest.mark.parametrize("warm", [True, False])
def test_inside_the_callers_graph(warm):
    fast, x, graph = ks.jit(chain), numbers(1000), torch.cuda.CUDAGraph()
    if warm:
        fast(x)
    with torch.cuda.graph(graph):
        y = fast(fast(x))
        ks.jit(chain)(x)  # made and dropped within the capture
    for _ in range(3):
        larger = numbers(50_000)
        assert torch.equal(fast(larger), 16 * larger + 15)
        x.copy_(numbers(1000))
        graph.replay()
        assert torch.equal(y, 256 * x + 255)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], [])
@triton.jit
def tuned_kernel(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)


def test_tuning_inside_the_callers_graph_is_refused():
    x = numbers(64)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(ks.Error, match="call once before"),
    ):
        x.add_(1)
        ks.jit(lambda x: tuned_kernel[(1,)](x) and None, strict=True)(x)


def test_record_stream_protects_a_result():
    fast, x, side = ks.jit(affine), numbers(1 << 20), torch.cuda.Stream()
    fast(x, 2.0, 0.0)
    y = fast(x, 2.0, 0.0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        kept = y.clone()
    y.record_stream(side)
    del y
    fast(x, 0.0, 0.0)
    torch.cuda.synchronize()
    assert torch.equal(kept, 2 * x)


def check_a_million_calls():
    fast, base = ks.jit(lambda x: affine(affine(x, 2.0, 1.0), 2.0, 1.0)), numbers(5000)
    views = [base[i % 4 :][: 100 + 37 * i] for i in range(100)]

    def memory_after(rounds):
        for _ in range(rounds):
            for x in views:
                fast(x)
        torch.cuda.synchronize()
        with open("/proc/self/statm") as file:  # noqa: PTH123
            host = int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
        return host, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    (host, *device), free = memory_after(500), torch.cuda.mem_get_info()[0]
    host_later, *device_later = memory_after(10_000)
    assert host_later - host < 1 << 20, "a byte or more per call"
    assert device_later == device
    # Other processes' allocations show in the driver's figure.
    if not os.environ.get("PYTEST_XDIST_WORKER"):
        assert torch.cuda.mem_get_info()[0] >= free


def test_a_million_calls_grow_no_memory():
    """In a new process: CUPTI stays attached after `torch.profiler`, and leaks on graph updates."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_a_million_calls).result()


def test_cupy_arrays_on_their_own_stream():
    cupy = pytest.importorskip("cupy")
    fast, into = ks.jit(chain), ks.jit(affine_into)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for value in range(5):
            x = cupy.zeros(1 << 20, cupy.float32)
            out = cupy.zeros_like(x)
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(20_000_000)
            x += value
            torch.cuda._sleep(40_000_000)
            y = fast(x)
            assert isinstance(y, cupy.ndarray) and into(x, out, 3.0, 0.0) is out
            assert ((y + out).min().item(), (y + out).max().item()) == (19 * value + 15,) * 2


def test_jax_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    fast, x = ks.jit(chain), jax.numpy.arange(5000, dtype="float32")
    for shift in range(3):
        torch.cuda._sleep(40_000_000)
        y = fast(x + shift)
        assert isinstance(y, jax.Array) and bool((y == 16 * (x + shift) + 15).all())
    with pytest.raises(ks.Error, match="writes y, which is immutable"):
        ks.jit(affine_into)(x, x + 1, 2.0, 0.0)
