"""In every host, random operators draw anew on each run, and from Python follow the seed."""

import concurrent.futures
import ctypes

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import compile_onnx, dim, export

import kernship as ks
from kernship.frontends import seeds

X = torch.zeros(16)
PRODUCT = torch.eye(16)


def noise(x):
    return x + torch.rand_like(x)


def twice(x):
    """Equal operators on equal inputs, which must not be merged."""
    return noise(x), noise(x)


def assert_all_differ(draws):
    numbers = torch.cat([tensor.flatten().cpu() for tensor in draws])
    assert len(numbers.unique()) == len(numbers)


def assert_follows_the_seed(run):
    """`run` gives a tuple of tensors."""

    def draws(seed):
        torch.manual_seed(seed)
        return [tensor.clone() for _ in range(3) for tensor in run()]

    first, other = draws(1), draws(2)
    assert_all_differ([*first, *other])
    torch.testing.assert_close(draws(1), first, rtol=0, atol=0)


@pytest.mark.parametrize("host", ["jit", "op", "model"])
def test_each_call_draws_anew_and_follows_the_seed(device, host):
    x = X.to(device)
    run = ks.jit(twice) if host == "jit" else export(host, twice, x)
    assert_follows_the_seed(lambda: run(x))


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", PRODUCT.clone())

    def forward(self, x):
        first = noise(x)
        return first, noise((first @ self.weight) * 0), torch.rand(16, device=x.device)


def test_the_nodes_of_a_model_draw_apart_and_constants_are_not_folded(device):
    x = X.to(device)
    compiled = compile_onnx(Layers().to(device), (x,))
    assert_follows_the_seed(lambda: compiled(x))


def test_tensorrt_draws_anew_and_follows_the_seed(device, tensorrt):
    x = X.to(device)
    compiled = ks.compile(twice, (x,), backends=["tensorrt"])
    assert_follows_the_seed(lambda: compiled(x))


def test_frozen_random_numbers(device):
    """Twelve runs under ONNX Runtime's CUDA graphs give twelve draws."""
    x = X.to(device)
    compiled = compile_onnx(noise, (x,))
    assert_all_differ([compiled.run(x, cuda_graph=True).cpu() for _ in range(12)])
    assert_follows_the_seed(lambda: [compiled.run(x, cuda_graph=True).cpu()])


@pytest.mark.gpu
def test_the_callers_cuda_graph_draws_anew_and_follows_the_seed():
    x, fast, graph = X.cuda(), ks.jit(twice), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        results = (*fast(x), *fast(x))
    assert_follows_the_seed(lambda: graph.replay() or results)


def test_a_host_that_python_does_not_seed_draws_anew(emulated):
    """Sessions of the user's own use the runtime's state, as callers in C do."""
    path = compile_onnx(noise, (X,)).onnx_path
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(ks.library_path("onnxruntime")))
    sessions = [
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for _ in range(2)
    ]
    draws = []
    for session in sessions * 3:
        torch.manual_seed(0)
        draws.append(torch.from_numpy(session.run(None, {"x": X.numpy()})[0]))
    assert_all_differ(draws)


class DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("ndim", ctypes.c_int32)),
        *(("dtype", ctypes.c_uint8 * 4), ("shape", ctypes.POINTER(ctypes.c_int64))),
        *(("strides", ctypes.c_void_p), ("offset", ctypes.c_uint64)),
    )


def test_the_c_interface_draws_anew_in_each_context_and_each_replay(device):
    library, on_gpu = ctypes.CDLL(str(ks.library_path("runtime"))), device == "cuda"
    data = bytes(ks.capture(lambda: torch.rand(16), ()))
    op, contexts = ctypes.c_void_p(), [ctypes.c_void_p(), ctypes.c_void_p()]
    assert library.ks_op_load(data, ctypes.c_size_t(len(data)), ctypes.byref(op)) == 0
    assert [library.ks_prepare(op, 0, ctypes.byref(context)) for context in contexts] == [0, 0]
    out, room = torch.zeros(16, device=device), torch.empty(8192, dtype=torch.uint8, device=device)
    described = DLTensor(out.data_ptr(), (1 + on_gpu, 0), 1, (2, 32, 1), (ctypes.c_int64 * 1)(16))

    def run(context):
        stream = torch.cuda.current_stream().cuda_stream if on_gpu else 0
        words = (1, -(-room.data_ptr() // 256) * 256, 4096, stream)
        no_arguments = (ctypes.c_size_t * 4)()
        status = library.ks_run(
            context, no_arguments, ctypes.byref(described), *map(ctypes.c_size_t, words)
        )
        assert status == 0
        return out.clone()

    draws = [*map(run, contexts * 3)]
    if on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run(contexts[0])
    for context in contexts:
        library.ks_context_free(context)
    library.ks_op_free(op)
    draws += [graph.replay() or out.clone() for _ in range(3 * on_gpu)]
    assert_all_differ(draws)


def test_threads_and_streams_never_repeat_each_other(device, kind):
    x = X.to(device)
    run = export(kind, noise, x)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return torch.cat([run(x) for _ in range(3)]).cpu()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_all_differ([*pool.map(work, range(4))])


def test_equal_layers_share_a_kernel_and_not_their_numbers(device, monkeypatch):
    from kernship.testing.conformance.kernels import affine

    def layers(x):
        return [affine(noise(x), 1.0, 0.0) for _ in range(5)]

    monkeypatch.setattr(seeds, "SEEDS_PER_LAUNCH", 2)
    monkeypatch.setattr("kernship.tracing.seeds.SEEDS_PER_LAUNCH", 2)
    op = ks.capture(layers, (X.to(device),))
    assert_all_differ(op(X.to(device)))
    (variant,) = op.summary()["variants"]
    fused = [step["alternatives"] for step in variant["steps"] if "fused" in step["name"]]
    assert len(fused) == 5
    assert len({alternatives[0]["binary"] for alternatives in fused}) <= 2  # by a seed's alignment


def test_only_running_a_random_op_uses_the_generator(device, kind):
    def state():
        return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()

    x, before = X.to(device), state()
    plain = export(kind, lambda x: F.dropout(x + 1, 0.5, training=False), x)
    random = export(kind, noise, x)
    plain(x)
    assert torch.equal(state(), before)
    random(x)
    assert not torch.equal(state(), before)
    assert kind == "model" or (bytes(plain)[4], bytes(random)[4]) == (1, 2)


def test_verify_compares_only_what_is_not_random(device):
    shift = [1]

    def model(x):
        return noise(x), x + shift[0]

    compiled = compile_onnx(model, (X.to(device),), dynamic_shapes=({0: dim("n")},))
    before = torch.get_rng_state()
    assert compiled.verify().skipped == {"the values of output 0": "they are random"}
    assert torch.equal(torch.get_rng_state(), before)
    shift[0] = 2
    with pytest.raises(ks.VerificationError, match="output 1 differs"):
        compiled.verify()


def test_torch_compile_keeps_both_of_two_equal_calls(device):
    fast = ks.jit(noise)
    both = torch.compile(lambda x: (fast(x), fast(x)), backend="aot_eager", fullgraph=True)
    assert_follows_the_seed(lambda: both(X.to(device)))
