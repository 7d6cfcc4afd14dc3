import gc
import importlib
import os
import sys

import pytest
import torch
from recording import driver
from simulator import simulate
from support import ROOT

import kernship as ks
from kernship.support import cache

__all__ = ["driver"]

# ONNX Runtime's wheels report to Microsoft unless this is set before they start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# FLA reads this when it is imported, which Liger may do before the tests of FLA are collected.
os.environ["FLA_USE_TMA"] = "1"

SHARED_CACHE = ROOT / "build" / "test-cache"

# Keeps garbage collections, and the simulator's searches for tensors, from walking all of PyTorch.
for module in ("torch._dynamo", "sympy"):
    importlib.import_module(module)
gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Marks each test with what it needs, as its folder and its fixtures show."""
    for item in items:
        folder = item.path.relative_to(ROOT / "tests").parts[0]
        on_gpu = item.get_closest_marker("gpu")
        if folder == "trt" or {"tensorrt", "plugin_api"} & {*item.fixturenames}:
            item.add_marker(pytest.mark.tensorrt)
        if not on_gpu and (folder == "kernels" or {"simulated", "hopper"} & {*item.fixturenames}):
            item.add_marker(pytest.mark.simulator)
        if on_gpu and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    """Each test has its own exports and tuning results, but all share what has been compiled."""
    own = tmp_path / "cache"
    monkeypatch.setenv("KERNSHIP_CACHE_DIR", str(own))
    monkeypatch.setenv("KERNSHIP_FETCH_HEADERS", "0")
    torch.manual_seed(0)
    if not request.node.get_closest_marker("cold_cache"):
        own.mkdir()
        for kind in (cache.CUBINS, cache.PTX, cache.OPS):
            (shared := SHARED_CACHE / kind.folder).mkdir(parents=True, exist_ok=True)
            (own / kind.folder).symlink_to(shared)


@pytest.fixture(autouse=True)
def _gpu_memory_is_given_back(request):
    """Workers share one GPU, and PyTorch would keep the tens of gigabytes that some tests use."""
    yield
    if request.node.get_closest_marker("gpu") and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _no_unexpected_python(request, monkeypatch):
    """A jitted function that falls back to Python is always right, so it would test nothing."""

    def fail(_, reason):
        if reason:
            pytest.fail(f"a jitted function runs as plain Python: {reason}")

    if not request.node.get_closest_marker("runs_python"):
        monkeypatch.setattr("kernship.api.jit.variants.Variants.say", fail)


@pytest.fixture
def emulated():
    with ks.emulate():
        yield


@pytest.fixture
def backend_settings():
    """Puts back PyTorch's settings for TF32 and cuDNN, which monkeypatch cannot."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, matmul.fp32_precision, cudnn.benchmark
    yield
    matmul.allow_tf32, matmul.fp32_precision, cudnn.benchmark = before


@pytest.fixture
def simulated():
    with simulate():
        yield


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test twice. It yields where to put tensors."""
    if request.param == "emulated":
        with ks.emulate():
            yield "cpu"
    else:
        yield "cuda"


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def hopper(request):
    """As `device`, for CUDA kernels that need sm_90."""
    if request.param == "simulated":
        with simulate():
            yield "cpu"
    elif torch.cuda.get_device_capability() == (9, 0):
        yield "cuda"
    else:
        pytest.skip("needs an sm_90 GPU")


@pytest.fixture(params=["op", "model"])
def kind(request):
    return request.param


@pytest.fixture
def tensorrt(monkeypatch):
    """Puts the stand-in in TensorRT's place, and yields a function that changes its version.

    The plugin is always the one that was built against the headers at hand.
    """
    from tensorrt_host import native, network, standin

    from kernship.tensorrt import plugin

    def install(version):
        monkeypatch.setitem(sys.modules, "tensorrt", standin.module(version))
        return sys.modules["tensorrt"]

    libraries = native.built()[1]
    monkeypatch.setattr(plugin, "existing", lambda _: libraries)
    install(f"{native.release()}.0")
    standin.events.clear()
    network.damage.clear()
    yield install
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    assert not any(network.damage), "a plugin wrote outside its outputs and its workspace"


@pytest.fixture(params=["v3", "v2"])
def plugin_api(request, monkeypatch):
    from tensorrt_host import native

    try:
        native.release().choose_api(request.param)
    except ks.Error as error:
        pytest.skip(str(error))
    monkeypatch.setenv("KERNSHIP_PLUGIN_API", request.param)
    return request.param
