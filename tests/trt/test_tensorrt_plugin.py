"""What the plugin offers TensorRT, through the test host."""

import base64
import contextlib
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformer_block
import triton
import triton.language as tl
from support import ROWS, agree, dim, node_types
from tensorrt_host import native, standin
from test_tensor_cores import halves, matmul

import kernship as ks
from kernship.serving import bundle
from kernship.testing.conformance.kernels import add_one, affine, affine_into, row_sum

needs_10 = pytest.mark.skipif(
    native.release().major < 10, reason="needs the headers of 10 or later"
)


def export(function, *inputs, **options):
    return ks.compile(function, inputs, backends=["tensorrt", "onnx"], **options)


def last_layers():
    """Of the latest engine, without the check."""
    built = [details for kind, details, *_ in standin.events if kind == "build"][-1]
    return [layer for name, layer in built.layers.items() if not name.startswith("check")]


def in_onnx_runtime(compiled):
    loaded = ks.load(compiled.out_dir)
    loaded.manifest.backends = ["onnx"]
    return loaded


@needs_10
def test_one_file_runs_in_both_hosts(device, tensorrt):
    model, inputs, _ = transformer_block.build()
    shapes = ({0: dim("batch", 4), 1: dim("length", 64)},)
    compiled = export(model.to(device), *inputs, dynamic_shapes=shapes)
    for batch, length in ((1, 1), (2, 33)):
        x = torch.randn(batch, length, 128)
        agree(compiled, model, x, device=device, tolerance=1e-4)
        agree(in_onnx_runtime(compiled), model, x, device=device, tolerance=1e-4)


@triton.jit
def _count_kernel(y, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, index, index < count)


def counting(like, count):
    y = like.new_empty(count)
    _count_kernel[(triton.cdiv(count, 1024),)](y, count, BLOCK=1024)
    return y


SIZES = [
    lambda n, k: (n * k + 3) // 2 - n % 3,
    lambda n, k: triton.cdiv(n, k) + (n - 30) // 7 + 5,
    lambda n, k: triton.next_power_of_2(n),
    lambda n, k: n.bit_length() + 2**k,
    lambda n, k: math.ceil(n / 4) + math.floor(n / k),
    lambda n, k: ((n + 7) & -8) + (n & 3),
    lambda n, k: torch.sym_max(n, 2 * k) - torch.sym_min(n, k),
    lambda n, k: n // (k - 1) if k > 1 and n <= 20 else 3 if n == 33 or k == 2 else n,
]


def test_output_sizes_as_expressions(emulated, tensorrt, plugin_api):
    def model(x, k):
        return [counting(x, size(len(x), k)) for size in SIZES]

    compiled = export(model, torch.ones(5), 3, dynamic_shapes=({0: dim("n", 40)}, dim("k", 5)))
    (layer,) = last_layers()
    for n in range(1, 41):
        for k in range(1, 6):
            shapes = native.extents(layer.steps, layer.results, [(n,), (0, k), (1,)])
            assert sorted(shapes[:-1]) == sorted((size(n, k),) for size in SIZES), (n, k)
    agree(compiled, model, torch.ones(17), 2)


def test_a_size_that_tensorrt_cannot_express_is_refused(emulated, tensorrt, plugin_api):
    with pytest.raises(ks.Error, match=r"depends on .*sqrt.* which TensorRT's shapes cannot"):
        export(lambda x: counting(x, int(math.sqrt(len(x)))), torch.ones(5), dynamic_shapes=ROWS)


def test_the_workspace_covers_a_peak_inside_the_profile(device, tensorrt, plugin_api):
    def model(x):
        return row_sum(counting(x, len(x) * (65 - len(x))).view(1, -1))

    compiled = export(model, torch.ones(2), dynamic_shapes=ROWS)
    peak = 32 * 33 * 4
    assert peak <= last_layers()[0].workspace <= peak + 512
    for count in (1, 32, 64):
        agree(compiled, model, torch.ones(count), device=device)


@pytest.mark.parametrize("on_host", [True, False])
def test_tensor_descriptors(device, tensorrt, on_host):
    shapes = ({0: dim("m", 512)}, None, None)
    compiled = export(matmul, halves(256, 64), halves(128, 64), on_host, dynamic_shapes=shapes)
    agree(compiled, matmul, halves(131, 64), halves(128, 64), on_host, device=device, tolerance=0)


@triton.jit
def _widths_kernel(y, a: tl.int8, b: tl.int16, c: tl.int32):
    tl.store(y, a)
    tl.store(y + 1, b)
    tl.store(y + 2, c)


def test_integer_scalars_of_each_width(device, tensorrt, plugin_api):
    def model(x, k):
        y = x.new_empty(3, dtype=torch.int32)
        _widths_kernel[(1,)](y, k, -300 * k, k << 20)
        return y

    shapes = (None, torch.export.Dim.DYNAMIC)
    compiled = export(model, torch.ones(1), -5, dynamic_shapes=shapes, dynamic_max=100)
    for k in (-5, 0, 100):
        assert compiled(torch.ones(1, device=device), k).tolist() == [k, -300 * k, k << 20]


@pytest.mark.parametrize("backend", ["onnx", "tensorrt"])
def test_a_float_reaches_ordinary_operators_intact(device, tensorrt, backend):
    compiled = export(lambda x, scale: add_one(x) * scale, torch.zeros(1), 0.5)
    x = torch.zeros(1, device=device)
    for value in (0.1, -1 / 3, 0.0, -0.0, 1e-40, 3e38, 5e-324, math.inf, -math.inf):
        result = compiled.run((x, value), backend).item()
        assert struct.pack("f", result) == struct.pack("f", value)
    assert compiled.run((x, math.nan), backend).isnan()


@triton.jit
def _mask_kernel(x, keep, table, y, large, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    value = tl.load(x + index, index < count) + tl.load(table + index % 4)
    tl.store(y + index, tl.where(tl.load(keep + index, index < count), value, 0), index < count)
    tl.store(large + index, value > 100, index < count)


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.tensor([0, 1, 128, 255], dtype=torch.uint8))

    def step(self, x, keep):
        y, large = torch.empty_like(x), torch.empty_like(keep)
        _mask_kernel[(1,)](x, keep, self.table, y, large, len(x), BLOCK=64)
        return y, large

    def forward(self, x, keep):
        y, large = self.step(x, keep)
        return self.step(y, ~large)


@needs_10
def test_bool_and_uint8_are_cast_around_nodes_only_for_tensorrt(device, tensorrt, plugin_api):
    model, inputs = Masked().to(device), (torch.arange(40).byte() * 5, torch.rand(40) > 0.3)
    compiled = export(model, *inputs, dynamic_shapes=ROWS * 2)
    for run in (compiled, in_onnx_runtime(compiled)):
        agree(run, model, *(tensor[:33] for tensor in inputs), device=device)
    weights = bundle.read(compiled.onnx_path)[0].graph.initializer
    assert [tensor.raw_data for tensor in weights] == [bytes([0, 1, 128, 255])]
    plain = ks.compile(model, inputs, backends=["onnx"])
    assert "Cast" not in node_types(plain)
    with pytest.raises(ks.Error, match=r"is uint8.*export again with 'tensorrt'"):
        plain.run(tuple(tensor.to(device) for tensor in inputs), "tensorrt")


def test_a_bool_that_only_orders_a_node_is_cast(emulated, tensorrt):
    def model(state):
        positive = state > 0
        affine_into(state, state, -1, 0)
        return positive

    agree(export(model, torch.randn(8)), model, torch.randn(8))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float64], ids=str)
def test_any_dtype_passes_from_node_to_node(device, tensorrt, plugin_api, dtype):
    weight = torch.tensor(torch.iinfo(torch.int16).max - 9, dtype=dtype, device=device)

    def model(x):
        kept = x.to(dtype) + weight
        product = x @ (kept - weight).float()
        return (kept - product.to(dtype)).float()

    compiled = export(model, torch.ones(4), dynamic_shapes=ROWS)
    assert node_types(compiled).count("Op") == 3
    agree(compiled, model, torch.arange(-3.0, 4), device=device)


@pytest.mark.parametrize(
    ("model", "example", "cause"),
    [
        (add_one, torch.ones(2).double(), "x is float64, which TensorRT does not have"),
        (lambda x: add_one(x.short()), torch.ones(2), "output is int16, which"),
        (lambda x: x.double().cumsum(0), torch.ones(2), "output is float64, which"),
        (add_one, torch.ones([1] * 9), "x has 9 dimensions"),
        (lambda x: affine_into(x, x, 1, 1), torch.ones(2).byte(), "the state x is uint8"),
    ],
)
def test_what_tensorrt_lacks_is_refused_at_export(emulated, tensorrt, model, example, cause):
    with pytest.raises(ks.Error, match=cause):
        export(model, example)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        affine_into(self.total, self.total, 1, 1)
        copy = x.clone()
        return affine_into(copy, copy, 2, 0), row_sum(self.total.view(1, 8))


def test_only_state_is_aliased(device, tensorrt, plugin_api):
    compiled = export(Counter(), torch.ones(8))
    aliasing = plugin_api == "v3" and native.release().has_aliasing
    assert [sum(i >= 0 for i in layer.aliased) for layer in last_layers()] == [aliasing]
    x = torch.ones(8, device=device)
    for turn in (1, 2, 3):
        doubled, total = compiled(x)
        assert (x.tolist(), doubled.tolist(), total.item()) == ([1] * 8, [2] * 8, 8 * turn)
    addresses = standin.events[-1][1]
    assert (addresses["total"] == addresses["total.new"]) == aliasing
    assert addresses["total"] == compiled.state["total"].data_ptr()


@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128, 256)], key=[])
@triton.jit
def _block_kernel(x, y, count, BLOCK: tl.constexpr):
    """It says which config ran."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < count) + BLOCK, index < count)


def add_block(x):
    y = torch.empty_like(x)
    _block_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y


@needs_10
def test_tactics_are_timed_once_and_the_winner_runs(device, tensorrt, monkeypatch):
    monkeypatch.setenv("KERNSHIP_CHECK_EXPORT", "0")  # by design, each config has its own result
    x = torch.zeros(300, device=device)
    for timed in (1, 0):
        compiled = export(add_block, x, dynamic_shapes=({0: dim("n", 999)},), tactics=8)
        (layer,) = last_layers()
        assert (layer.tactics, layer.tactic, standin.events[-1][1].timed) == ([1, 2, 3], 3, timed)
        assert layer.metadata == b"kernship _block_kernel(float32[n]) -> (float32[n]); tactics: 3"
    default = compiled.run((x,), "onnx")[0].item()
    last = [block for block in (64, 128, 256) if block != default][-1]
    for count in (1, 300):
        assert ks.load(compiled.out_dir)(x[:count]).tolist() == [last] * count


@needs_10
def test_a_tactic_must_serve_the_whole_profile(emulated, tensorrt, capsys):
    @triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 1, 32)], key=[])
    @triton.jit
    def kernel(y, count, BLOCK: tl.constexpr):
        index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + index, 1.0, index < count)

    def model(x):
        y = torch.empty_like(x)
        kernel[lambda meta: (1, triton.cdiv(len(x), meta["BLOCK"]))](y, len(x))
        return y

    export(model, torch.ones(8), dynamic_shapes=({0: dim("n", 70000)},), tactics=3)
    assert last_layers()[0].tactics == [1, 2]
    assert (
        "config 1 of the autotuners is not kept as a tactic: it cannot run"
        in capsys.readouterr().err
    )


def test_a_config_that_changes_the_graph_is_no_tactic(emulated, tensorrt, capsys):
    blocks = []

    def model(x):
        def grid(meta):
            blocks.append(meta["BLOCK"])
            return (1,)

        _block_kernel[grid](x, y := torch.empty_like(x), len(x))
        return y - blocks[-1]

    export(model, torch.ones(8), tactics=2)
    assert "reads which config an autotuner chose" in capsys.readouterr().err


@needs_10
def test_a_node_that_may_read_indices_is_not_timed(emulated, tensorrt):
    export(add_block, torch.ones(8, dtype=torch.int32), tactics=2)
    assert last_layers()[0].metadata.endswith(b"tactics: 2")
    assert last_layers()[0].tactics == []


def op_text(function, *inputs):
    model, _ = bundle.read(ks.compile(function, inputs, backends=["onnx"]).onnx_path)
    return base64.b64encode(bundle.op_of(model.graph.node[-1]))


def test_bad_fields_are_refused_by_name(emulated, tensorrt, plugin_api):
    export(add_one, torch.ones(4))
    key, good = last_layers()[0].key, op_text(add_one, torch.ones(4))
    heard = []
    native.loggers[:] = [lambda _, message: heard.append(message)]
    for text, aliased, cause in (
        (b"", 0, "no string attribute 'op'"),
        (b"!" + good, 0, "not base64"),
        (good[:-40], 0, "truncated"),
        (good + b"," + op_text(add_one, torch.ones(5)), 0, "a tactic has the signature"),
        (op_text(add_one, torch.ones(4).double()), 0, "is float64, which TensorRT cannot pass"),
        (good, 1, "marked as aliased, and updates no input"),
    ):
        fields = [
            (b"op", native.CHAR_FIELD, text + b"\0"),
            (b"aliased", native.INT32_FIELD, struct.pack("i", aliased)),
        ]
        with pytest.raises(native.RefusedError, match="createPlugin"):
            native.Plugin.create(key, fields)
        assert cause in heard.pop()
    plugin = native.Plugin.create(key, [(b"op", native.CHAR_FIELD, good)])
    for inputs, cause in (([], "must have 1 inputs"), ([(torch.float32, (2, 2))], "have rank 1")):
        with pytest.raises(native.RefusedError, match="getOutput"):
            plugin.outputs(inputs)
        assert cause in heard.pop()
    halves = [[(torch.float16, (4,)), (torch.float32, (4,)), (torch.int32, (1,))]] * 3
    with pytest.raises(native.RefusedError, match="supportsFormatCombination"):
        plugin.configure(halves, 1)


class Context:
    """An execution context, driven as an application with no kernship would."""

    def __init__(self, engine, x, y):
        self._context = engine.create_execution_context()
        self.bind(x, y)

    def bind(self, x, y):
        assert self._context.set_input_shape("x", x.shape)
        assert self._context.set_tensor_address("x", x.data_ptr())
        assert self._context.set_tensor_address("output", y.data_ptr())

    def enqueue(self, stream):
        return self._context.execute_async_v3(stream.cuda_stream if stream else 0)


def two_steps(x):
    if len(x) == 7:
        raise ValueError("seven will not do")
    return affine(add_one(x), 2, 0)


@pytest.fixture
def engine(device, tensorrt, plugin_api):
    trt, heard = tensorrt(f"{native.release()}.0"), []

    class Logger(trt.ILogger):
        def log(self, severity, msg):
            heard.append(msg)

    compiled = export(two_steps, torch.ones(8, 8), dynamic_shapes=({0: dim("rows", 512)},))
    engine = trt.Runtime(Logger()).deserialize_cuda_engine(compiled.engine_path.read_bytes())
    engine.heard = heard
    return engine


def test_the_plugin_checks_a_call_itself(device, engine):
    x, y = torch.ones(2, 8, 8, device=device)
    context = Context(engine, x[:7], y)
    assert not context.enqueue(None)
    assert "seven will not do" in engine.heard[0]
    context.bind(x, y)
    assert context.enqueue(None)
    assert y.eq(4).all()


def test_two_contexts_on_two_streams(device, engine):
    def alternate(first):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            pairs = [torch.zeros(2, rows, 8, device=device) for rows in (8, 400)]
            context, wrong = Context(engine, *pairs[0]), torch.zeros((), device=device)
            for turn in range(first, first + (500 if stream else 6)):
                x, y = pairs[turn % 2]
                context.bind(x.fill_(turn), y)
                assert context.enqueue(stream)
                wrong += (y != 2 * turn + 2).sum()
            return int(wrong)

    with ThreadPoolExecutor(2) as threads:
        assert [*threads.map(alternate, (0, 1001))] == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("warm", [False, True])
def test_enqueue_under_graph_capture(device, engine, warm):
    x, y = torch.zeros(2, 8, 8, device=device)
    large = torch.ones(2, 400, 8, device=device)
    context, other, graph = Context(engine, x, y), Context(engine, *large), torch.cuda.CUDAGraph()
    for _ in range(5 * warm):
        assert context.enqueue(None)
    with torch.cuda.graph(graph):
        assert context.enqueue(torch.cuda.current_stream())
    for value in range(4):
        x.fill_(value)
        graph.replay()
        assert other.enqueue(None)
        assert y.eq(2 * value + 2).all()
        assert large[1].eq(4).all()


@pytest.mark.gpu
def test_a_run_is_zero_copy_on_the_current_stream_and_refuses_capture(tensorrt):
    x, stream = torch.ones(64, device="cuda"), torch.cuda.Stream()
    compiled = export(add_one, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        y = compiled(x)
    bound = {"x": x.data_ptr(), "output": y.data_ptr()}
    assert standin.events[-1] == ("run", bound, stream.cuda_stream)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(0)
        with pytest.raises(ks.Error, match="unsafe in your CUDA graph"):
            compiled(x)
