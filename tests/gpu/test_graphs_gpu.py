"""A whole call as one CUDA graph, with cuBLASLt's calls, clusters, PDL, fills and copies in it."""

import collections
import concurrent.futures
import threading

import pytest
import torch
import triton
import triton.language as tl
from cuda.bindings import driver

import kernship as ks
from kernship import kernels
from kernship.testing.conformance.kernels import affine, affine_into

pytestmark = pytest.mark.gpu

WIDTH = 256


class Network(torch.nn.Module):
    """Exact on small integers. Its first product reads the input, and its last is the result."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(6))
        for layer in self.layers:
            layer.weight.data = torch.eye(WIDTH)[torch.randperm(WIDTH)]
            layer.bias.data = torch.randint(-2, 3, (WIDTH,)).float()

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = affine_into(layer(x), torch.zeros_like(x), -1.0, 1.0).clone()
            x = affine(x, 1.0, 2.0)
        return self.layers[-1](x)


@pytest.fixture
def network():
    with torch.no_grad():
        yield Network().cuda().bfloat16().requires_grad_(False)


def numbers(rows):
    return torch.randint(-9, 9, (rows, WIDTH), device="cuda").bfloat16()


def launches_of(function, *args):
    """The driver's launching functions that one call uses, with their counts."""
    with torch.profiler.profile() as profile:
        function(*args)
        torch.cuda.synchronize()
    names = (event.name for event in profile.events())
    wanted = ("Launch", "Memset", "Memcpy")
    return collections.Counter(n for n in names if n[:2] == "cu" and any(w in n for w in wanted))


def test_a_repeated_call_is_one_graph(network):
    hopper = torch.cuda.get_device_capability() == (9, 0)

    def with_library_kernels(x):
        y = kernels.rmsnorm(network(x), network.layers[0].bias)
        return kernels.gemm(y, network.layers[0].weight) if hopper else y

    fast, x = ks.jit(with_library_kernels, strict=True), numbers(4096)
    for _ in range(3):
        assert torch.equal(fast(x), with_library_kernels(x))
    counts = launches_of(fast, x)
    assert counts.keys() <= {"cuGraphLaunch"}
    assert launches_of(with_library_kernels, x).total() > 10


def test_large_products_keep_their_graph_of_kernels_when_their_operands_move():
    """cuBLASLt clears a counter before such a product, and would go wrong if a replay did not."""
    weight = torch.eye(4096, device="cuda")[torch.randperm(4096)].bfloat16()

    def twice(x):
        return x @ weight.T @ weight.T

    fast = ks.jit(twice, strict=True)
    inputs = torch.randint(-9, 9, (12, 8192, 4096), device="cuda", dtype=torch.int8).bfloat16()
    results = [fast(x) for x in inputs]
    assert all(torch.equal(y, twice(x)) for x, y in zip(inputs, results, strict=True))
    with torch.profiler.profile() as profile:
        fast(inputs[0])
        torch.cuda.synchronize()
    assert not [event.name for event in profile.events() if event.name.startswith("Memset")]


def test_changing_sizes_addresses_and_alignments_with_no_wait(network):
    fast, base = ks.jit(network, strict=True), numbers(2000).flatten()
    starts = [(i % 7) * 4096 + (8 if i % 11 == 0 else 0) + (i % 13 == 0) for i in range(600)]
    views = [
        base[start:][: (2 + i // 9 % 50) * WIDTH].view(-1, WIDTH) for i, start in enumerate(starts)
    ]
    fast(views[1])
    torch.cuda._sleep(50_000_000)
    results = [fast(x) for x in views]
    assert all(torch.equal(y, network(x)) for x, y in zip(views, results, strict=True))


def test_threads_that_wait_for_the_whole_device(network):
    fast, start = ks.jit(network, strict=True), threading.Barrier(6)
    fast(numbers(5))

    def work(index):
        inputs = [numbers(2 + turn // 8 % 40) for turn in range(400)]
        expected, results = [*map(network, inputs)], []
        torch.cuda.synchronize()
        start.wait()
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if index > 1 else None):
            for x in inputs:
                results.append(fast(x))
                torch.cuda.synchronize()
        return all(map(torch.equal, results, expected))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


def test_inside_the_callers_graph_and_then_outside(network):
    fast, x, graph = ks.jit(network, strict=True), numbers(32), torch.cuda.CUDAGraph()
    for _ in range(3):
        fast(x)
    with torch.cuda.graph(graph):
        captured = fast(x)
    for rows in (32, 900, 900, 900, 32):  # the larger size moves the workspace of plain calls
        other = numbers(rows)
        x.copy_(numbers(32))
        graph.replay()
        assert torch.equal(fast(other), network(other))
        assert torch.equal(captured, network(x))


@triton.jit
def note_multiprocessor(x, y):
    number = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    tl.store(y + tl.program_id(0), number + 0 * tl.load(x + tl.program_id(0)))


def test_a_green_contexts_stream_keeps_to_its_multiprocessors():
    def twice(x):
        for _ in range(2):
            note_multiprocessor[(len(x),)](x, x := torch.empty_like(x))
        return x

    x = torch.zeros(20_000, dtype=torch.int32, device="cuda")
    fast, device = ks.jit(twice, strict=True), driver.cuDeviceGet(0)[1]
    every = driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    part = driver.cuDevSmResourceSplitByCount(1, every[1], 0, 16)[1][:1]
    green = driver.cuGreenCtxCreate(driver.cuDevResourceGenerateDesc(part, 1)[1], device, 1)[1]
    confined = torch.cuda.ExternalStream(int(driver.cuGreenCtxStreamCreate(green, 1, 0)[1]))
    torch.cuda.synchronize()
    for stream in (confined, torch.cuda.Stream(), confined):
        with torch.cuda.stream(stream):
            results = [fast(x) for _ in range(3)]
        stream.synchronize()
        assert all((len(y.unique()) <= 16) == (stream is confined) for y in results)
