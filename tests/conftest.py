from pathlib import Path

import pytest
import torch

import kernship as ks

ROOT = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNSHIP_CACHE_DIR", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def emulated():
    with ks.emulate():
        yield


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test twice. It yields where to put tensors."""
    if request.param == "emulated":
        with ks.emulate():
            yield "cpu"
    else:
        yield "cuda"


@pytest.fixture(params=["op", "model"])
def kind(request):
    return request.param
