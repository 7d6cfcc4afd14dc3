"""Under torch.compile, a jitted function's results keep their types and their shared memory."""

import pytest
import torch
from test_result_sharing import eager, parts_alone, parts_of_a_result, sharing
from test_result_types import Fields, Mode, Pair, Plain, Scaled, outline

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
    y = affine(x, 2.0, 1.0)
    return x, x[1:], x.T, y, y


@pytest.mark.parametrize("wrapper", [parts_of_a_result, parts_alone, dense_views])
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


@pytest.mark.parametrize("wrapper", [builtin_types, own_types])
def test_types(device, backend, wrapper):
    compiled, x = in_graph(wrapper, backend, fullgraph=True), torch.randn(5, device=device)
    for _ in range(2):
        assert outline(compiled(x)) == outline(eager(wrapper)(x))


@pytest.mark.runs_python
def test_a_call_that_cannot_be_in_the_graph_runs_outside_it(device, backend):
    def scaled(x, mode):
        return affine(x, float(len(mode)), 0.0)

    limited, gapped = ks.jit(scaled, max_variants=1), ks.jit(lambda x: x[::2])
    x = torch.arange(4.0, device=device)
    limited(x, "a")
    compiled = torch.compile(lambda x: limited(gapped(x + 1) + 0, "abc") + 1, backend=backend)
    for _ in range(2):
        assert compiled(x).tolist() == [4, 10]


WIDTH = 2


def repeated(x):
    return affine(x, float(WIDTH), 0.0).repeat(WIDTH), WIDTH


def test_a_change_of_python_state_compiles_again(device, backend, monkeypatch):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled, x = in_graph(repeated, counting, fullgraph=True), torch.ones(2, device=device)
    for width, count in ((2, 1), (2, 1), (3, 2), (2, 2)):
        monkeypatch.setitem(globals(), "WIDTH", width)
        assert outline(compiled(x)) == outline((torch.full((2 * width,), float(width)), width))
        assert len(graphs) == count


def test_state_that_the_compiled_code_writes_first(device, backend, monkeypatch):
    monkeypatch.setitem(globals(), "WIDTH", 2)
    options, unread = Plain(1.0), []
    scaled, wide = ks.jit(lambda x: affine(x, options.value, 0.0)), ks.jit(repeated)

    def sets_attribute(x):
        options.value += 1
        return scaled(x)

    def sets_global(x):
        global WIDTH
        WIDTH += 1
        return wide(x)[0]

    def sets_something_else(x):
        unread.append(1)
        return scaled(x)

    x = torch.ones(2, device=device)
    for function, whole, firsts in (
        (sets_attribute, False, [2, 3]),
        (sets_global, False, [3, 4]),
        (sets_something_else, True, [3, 3]),
    ):
        compiled = torch.compile(function, backend=backend, fullgraph=whole)
        assert [compiled(x)[0].item() for _ in range(2)] == firsts


def test_the_function_sees_the_grad_mode_and_classes_of_its_call(device, backend):
    @ks.jit
    def fast(x):
        return affine(x, 1.0 + torch.is_grad_enabled(), 10.0 * isinstance(x, torch.nn.Parameter))

    @torch.compile(backend=backend, fullgraph=True)
    def model(x, weight):
        with torch.no_grad():
            quiet = fast(x), fast(weight)
        return torch.cat([fast(x), *quiet])

    x = torch.ones(1, device=device)
    for _ in range(2):
        assert model(x, torch.nn.Parameter(x.clone())).tolist() == [2, 1, 11]


@pytest.mark.runs_python
def test_a_gradient_passes_through_the_plain_function(device, backend):
    x = torch.ones(3, device=device, requires_grad=True)
    in_graph(lambda x: x * 3, backend)(x).sum().backward()
    assert x.grad.tolist() == [3] * 3


def test_a_jitted_method(device, backend):
    class Layer(torch.nn.Module):
        scale = 2.0

        @ks.jit
        def forward(self, x):
            return affine(x, self.scale, 0.0)

    layer, x = Layer(), torch.ones(1, device=device)
    compiled = torch.compile(lambda x: layer(x) + 1, backend=backend)
    for layer.scale in (2.0, 2.0, 5.0):
        assert compiled(x).item() == layer.scale + 1


@pytest.mark.runs_python
def test_an_attribute_of_an_argument(device, backend):
    def wrapper(x):
        return affine(x, getattr(x, "scale", 1.0), 0.0)

    compiled, x = in_graph(wrapper, backend), torch.ones(1, device=device)
    assert compiled(x).item() == 1
    x.scale = 3.0
    assert compiled(x).item() == 3


def test_an_argument_that_is_aligned_otherwise_than_the_example(device):
    """Inductor is not used, since it would copy the argument to aligned memory first."""

    def wrapper(x):
        return affine(x, 2.0 if x.data_ptr() % 16 else 3.0, 0.0).chunk(2)

    compiled, base = in_graph(wrapper, "aot_eager", fullgraph=True), torch.ones(9, device=device)
    for x in (base[:4], base[1:5]):
        assert sharing(compiled, x) == sharing(eager(wrapper), x)
