"""Under torch.compile, a jitted function's results keep their types and their shared memory."""

import pytest
import torch
from test_result_sharing import eager, parts_alone, parts_of_a_result, sharing, twice
from test_result_types import Fields, Mode, Pair, Scaled, outline

import kernship as ks
from kernship.testing.conformance.kernels import affine


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def backend(device):
    return "inductor" if device == "cuda" else "aot_eager"


def in_graph(function, backend, **options):
    fast = ks.jit(function)
    return torch.compile(lambda *inputs: fast(*inputs), backend=backend, **options)


def dense_views(x):
    return x, x[1:], x.T


@pytest.mark.parametrize("wrapper", [twice, parts_of_a_result, parts_alone, dense_views])
def test_shared_memory(device, backend, wrapper):
    compiled = in_graph(wrapper, backend, fullgraph=True, dynamic=True)
    for rows in (5, 7):
        x = torch.randn(rows, 4, device=device)
        assert sharing(compiled, x) == sharing(eager(wrapper), x)


def builtin_types(x):
    y = affine(x, 2.0, 1.0)
    return {"b": [y, None, True], "a": Pair(y, 1.0), 3: (x.max(0), torch.half, Mode.FAST)}


def own_types(x):
    y = affine(x, 2.0, 1.0)
    return Scaled(y), Fields(last=y), x.shape


@pytest.mark.parametrize(("wrapper", "whole"), [(builtin_types, True), (own_types, False)])
def test_types(device, backend, wrapper, whole):
    compiled, x = in_graph(wrapper, backend, fullgraph=whole), torch.randn(5, device=device)
    for _ in range(2):
        assert outline(compiled(x)) == outline(eager(wrapper)(x))


def test_a_call_that_cannot_be_in_the_graph_runs_outside_it(device, backend):
    def scaled(x, mode):
        return affine(x, float(len(mode)), 0.0)

    limited, gapped = ks.jit(scaled, max_variants=1), ks.jit(lambda x: x[::2])
    x = torch.arange(4.0, device=device)
    limited(x, "a")
    compiled = torch.compile(lambda x: limited(gapped(x + 1) + 0, "abc") + 1, backend=backend)
    for _ in range(2):
        assert compiled(x).tolist() == [4, 10]
