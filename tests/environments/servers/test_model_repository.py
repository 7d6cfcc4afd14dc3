"""Repositories for NVIDIA Triton Inference Server, read by its own schema."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from google.protobuf import text_format
from support import ROOT, ROWS, dim
from tritonclient.grpc import model_config_pb2 as schema

import kernship as ks
from kernship.cli import main
from kernship.testing.conformance.kernels import add_one, affine


def read(path):
    return text_format.Parse(path.read_text(), schema.ModelConfig())


def ports(listed):
    return [
        (p.name, schema.DataType.Name(p.data_type), [*p.dims], p.HasField("reshape"))
        for p in listed
    ]


@pytest.fixture
def configure(tmp_path):
    def written(model, *inputs, shapes=ROWS, name="m", **options):
        compiled = ks.compile(model, inputs, name, ["onnx"], dynamic_shapes=shapes, archs="sm_90")
        return read(ks.model_repository(compiled, tmp_path / "models", **options))

    return written


def test_the_command_writes_what_the_back_end_needs(tmp_path, capsys):
    out, served = tmp_path / "built", tmp_path / 'served "here" é'
    words = [f"{ROOT}/examples/transformer_block.py:build", "--arch", "sm_90", "--json"]
    more = ["--layout", "model-repository", "-o", str(out), "--served-at", str(served)]
    more += ["--batching", "on"]  # the block launches kernels of its own
    assert main(["export", *words, *more]) == 0
    assert json.loads(capsys.readouterr().out)["path"] == str(out / "Block" / "config.pbtxt")
    shutil.move(out, served)
    config = read(served / "Block" / "config.pbtxt")
    assert (config.name, config.backend, config.max_batch_size) == ("Block", "onnxruntime", 16)
    assert config.HasField("dynamic_batching")
    assert ports(config.input) == [("x", "TYPE_FP32", [-1, 128], False)]
    assert ports(config.output) == [("output", "TYPE_FP32", [-1, 128], False)]
    (provider,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (provider.name, dict(provider.parameters)) == ("cuda", {"use_tf32": "0"})

    # As the back end opens it, but on the emulated driver.
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(*config.model_operations.op_library_filename)
    x = torch.randn(3, 5, 128)
    with ks.emulate():
        file = served / "Block" / "1" / config.default_model_filename
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        (y,) = session.run(["output"], {"x": x.numpy()})
        np.testing.assert_allclose(y, ks.load(file.parent)(x), rtol=1e-5, atol=1e-5)
    assert [i.name for i in session.get_inputs()] == ["x"]


@pytest.mark.parametrize(
    ("model", "shapes", "why"),
    [
        (lambda x: x.softmax(0), ROWS, "softmax may work across the rows"),
        (lambda x: x.cumsum(0), ROWS, "cumsum may work across the rows"),
        (lambda x: x + torch.arange(len(x))[:, None], ROWS, "uses the number of rows"),
        (lambda x: affine(x, 1.0 / len(x), 0.0), ROWS, "not known whether the kernel"),
        (lambda x: add_one(x).sum(0), ROWS, "first dimension of output is not dynamic"),
        (lambda x: add_one(x).repeat(2, 1), ROWS, "not rows"),
        (lambda x: add_one(x) @ x.T, ROWS, "in another dimension too"),
        (add_one, None, "first dimension of x is not dynamic"),
        (add_one, ({0: dim("rows", low=2)},), "rows goes from 2 to 64"),
    ],
)
def test_requests_that_could_affect_each_other_share_no_batch(configure, capfd, model, shapes, why):
    config = configure(model, torch.zeros(2, 4), shapes=shapes)
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert [*config.input[0].dims] == [-1 if shapes else 2, 4]
    assert why in capfd.readouterr().err


def test_a_model_with_a_kernel_is_batched_only_on_request(configure, capfd):
    def model(ids):
        return add_one(ids.float())

    ids = torch.zeros(2, 4, dtype=torch.int64)
    assert configure(model, ids).max_batch_size == 0
    assert "not known whether the kernel" in capfd.readouterr().err
    assert configure(model, ids, batching="on").max_batch_size == 64
    assert configure(torch.neg, ids).max_batch_size == 64
    assert configure(torch.neg, ids, batching="off").max_batch_size == 0
    with pytest.raises(ks.Error, match=r"cannot share a batch: .* not dynamic"):
        configure(model, ids, shapes=None, batching="on")


def test_rows_of_single_numbers_and_written_inputs(configure):
    def model(x, flags):
        x.add_(1)
        return (x + 1).sum(1).bfloat16(), ~flags

    inputs = (torch.randn(2, 4), torch.tensor([True, False]))
    config = configure(model, *inputs, shapes=ROWS * 2, name="a b.c")
    assert (config.name, config.max_batch_size) == ("a b.c", 64)
    assert ports(config.input) == [
        ("x", "TYPE_FP32", [4], False),
        ("flags", "TYPE_BOOL", [1], True),
    ]
    assert ports(config.output) == [
        ("output0", "TYPE_BF16", [1], True),
        ("output1", "TYPE_BOOL", [1], True),
        ("x.new", "TYPE_FP32", [4], False),
    ]


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return add_one(x) + self.calls.add_(1)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "cause"),
    [
        (Counting(), (torch.ones(2),), {}, "keeps no state, and the model updates calls"),
        (lambda x, a: affine(x, a, 0.0), (torch.ones(2), 2.0), {}, "run-time scalar a"),
        (lambda x: x.to(torch.float8_e5m2), (torch.ones(2),), {}, "cannot pass output"),
        (add_one, (torch.ones(2),), {"served_at": "models"}, "absolute path"),
        (add_one, (torch.ones(2),), {"batching": "yes"}, "one of auto, on, off"),
    ],
)
def test_what_the_server_cannot_serve_writes_nothing(
    configure, tmp_path, model, inputs, options, cause
):
    with pytest.raises(ks.Error, match=cause):
        configure(model, *inputs, shapes=None, **options)
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--layout model-repository", "needs the repository's folder"),
        ("--layout model-repository -o x --backend tensorrt", "ONNX Runtime back end only"),
        ("--batching on", "go with --layout"),
    ],
)
def test_options_that_do_not_go_together(capsys, words, cause):
    assert main(["export", "model.py:build", *words.split()]) == 2
    assert cause in capsys.readouterr().err
