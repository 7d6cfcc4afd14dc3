import json
import os
import socket
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformer_block

import kernship as ks


@pytest.fixture
def url(monkeypatch, tmp_path):
    """A Ray of this test's own, on the loopback address."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Without this file Ray asks the clouds' metadata services where it is, even with no statistics.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    import ray
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        yield f"http://127.0.0.1:{port}"
    finally:
        serve.shutdown()
        ray.shutdown()


def test_two_replicas_answer_as_the_eager_model_does(url, tmp_path):
    import ray_serve
    from ray import serve

    class Emulated(ray_serve.Replica):
        device = "cpu"

        def __init__(self, bundle):
            self.machine = ks.emulate()
            self.machine.__enter__()
            model, inputs, shapes = transformer_block.build()
            # Only so that the emulator learns the kernels.
            ks.compile(model, inputs, f"scratch{os.getpid()}", ["onnx"], dynamic_shapes=shapes)
            super().__init__(bundle)

    model, inputs, shapes = transformer_block.build()
    gpu, archs = torch.cuda.is_available(), None if torch.cuda.is_available() else "sm_90"
    ks.compile(model, inputs, "m", ["onnx"], dynamic_shapes=shapes, archs=archs, out_dir=tmp_path)
    arguments = {"bundle": str(tmp_path), "replicas": 2, "gpus": 0.5 * gpu}
    serve.run(ray_serve.application(arguments, ray_serve.Replica if gpu else Emulated))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(x):
        with direct.open(url, json.dumps({"x": x.tolist()}).encode()) as answer:
            return json.load(answer)

    given = [torch.randn(1 + i % 2, 1 + i % 5, 128) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        answers = [*pool.map(ask, given)]
    assert len({answer["replica"] for answer in answers}) == 2
    with ks.emulate(), ks.target("sm_90"), torch.no_grad():
        for x, answer in zip(given, answers, strict=True):
            y = torch.tensor(answer["outputs"][0])
            torch.testing.assert_close(y, model(x), rtol=1e-3, atol=1e-3)
    with pytest.raises(urllib.error.HTTPError) as refused:
        ask(torch.ones(17, 1, 128))
    assert (refused.value.code, "batch" in json.load(refused.value)["error"]) == (400, True)
