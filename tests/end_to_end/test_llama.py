import contextlib
import json
from pathlib import Path

import llama
import onnxruntime
import pytest
import torch
from support import node_types

import kernship as ks

TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.mark.parametrize(
    ("dtype", "backend"), [*((dtype, "onnx") for dtype in TOLERANCES), (torch.bfloat16, "native")]
)
def test_prefill_and_decode(device, dtype, backend):
    on_gpu = device == "cuda"
    model = llama.seeded(dtype) if on_gpu else llama.seeded(dtype, layers=2, vocabulary=256)
    decoder = llama.Decoder(llama.with_liger(model.to(device)), room=128)
    compiled = decoder.export(backends=backend)
    assert backend == "native" or "If" not in node_types(compiled)
    assert len(compiled.manifest.state) == 2 * model.config.num_hidden_layers
    assert not [note for note in compiled.notes if "copies" in note]

    for batch, prompt, graph in ((3, 7, False), (1, 1, True)) if on_gpu else ((1, 3, False),):
        ours, theirs, done = decoder.empty_cache(batch), decoder.empty_cache(batch), 0
        for length in [prompt] + [1] * (64 if on_gpu else 2):
            tokens = torch.randint(256, (batch, length), device=device)
            positions = torch.arange(done, done := done + length, device=device)
            with torch.no_grad(), contextlib.nullcontext() if on_gpu else ks.target("sm_90"):
                expected = decoder(tokens, positions, theirs).float()
            actual = compiled.run((tokens, positions, ours), cuda_graph=graph).float()
            assert (actual - expected).norm() < TOLERANCES[dtype] * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_only_shape_arithmetic_runs_on_the_cpu(tmp_path, dtype):
    model = llama.seeded(dtype, layers=2, vocabulary=256).cuda()
    decoder = llama.Decoder(llama.with_liger(model), room=32)
    compiled = decoder.export(backends="onnx")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.register_custom_ops_library(ks.library_path("onnxruntime"))
    session = onnxruntime.InferenceSession(compiled.onnx_path, options, ["CUDAExecutionProvider"])
    tensors = [torch.zeros(1, 1, dtype=torch.int64), torch.arange(1), *decoder.empty_cache(1)]
    binding = session.io_binding()
    kept = [tensor.cuda() for tensor in tensors]
    for value, tensor in zip(session.get_inputs(), kept, strict=True):
        element = {torch.int64: 7, torch.float16: 10, torch.bfloat16: 16}[tensor.dtype]
        binding.bind_input(value.name, "cuda", 0, element, tensor.shape, tensor.data_ptr())
    for value in session.get_outputs():
        binding.bind_output(value.name, "cuda")
    session.run_with_iobinding(binding)
    with Path(session.end_profiling()).open() as file:
        nodes = [event["args"] for event in json.load(file) if "provider" in event.get("args", {})]
    on_cpu = [node for node in nodes if node["provider"] == "CPUExecutionProvider"]
    assert len(on_cpu) < len(nodes) / 2
    assert {dtype for node in on_cpu for port in node["output_type_shape"] for dtype in port} <= {
        "int64"
    }
    assert not [node for node in nodes if node["op_name"].startswith("Memcpy")]
