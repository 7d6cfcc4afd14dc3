"""A jitted function inside torch.compile(fullgraph=True)."""

import pytest
import torch
from test_jit import one_block_sum
from torch._inductor import config

import kernship as ks
from kernship.testing.conformance.kernels import affine, affine_into


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # Inductor takes half a minute to find out which vector instructions this CPU has.
    with config.patch({"cpp.vec_isa_ok": False}):
        yield


@pytest.fixture
def backend(device):
    """Inductor's CPU code takes long to build, and one test covers it."""
    return "inductor" if device == "cuda" else "aot_eager"


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_between_operators_with_a_write(device, backend):
    def model(scaled, into, x, state):
        old = state + 1
        into(state, state, 1.0, shift=1.0)
        return scaled(x.sin(), 2.0, 3) * state + old

    jitted = ks.jit(affine), ks.jit(affine_into)
    compiled = torch.compile(lambda *t: model(*jitted, *t), fullgraph=True, backend=backend)
    x, ours, theirs = torch.randn(3, 40, device=device).unbind()
    ours.copy_(theirs)
    for _ in range(2):
        torch.testing.assert_close(compiled(x, ours), model(affine, affine_into, x, theirs))
        torch.testing.assert_close(ours, theirs)


def test_a_write_shows_through_another_argument(device, backend):
    def wrapper(whole, part):
        affine_into(whole, whole, 2.0, 0.0)
        return affine(part, 1.0, 1.0)

    def model(function, x):
        y = x.sin()
        old = y + 1
        return function(y, y[8:]), old, y

    fast, x = ks.jit(wrapper), torch.randn(24, device=device)
    compiled = torch.compile(lambda x: model(fast, x), fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(x), model(wrapper, x))


def test_dynamic_sizes_recompile_only_where_a_guard_fails(device, backend):
    def wrapper(x, n):
        y = one_block_sum(x)
        return affine(y[: len(y) // 2] if len(y) > 20 else y, 2.0, n), None

    fast, graphs = ks.jit(wrapper), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(
        lambda x, n: fast(x, n)[0].cumsum(0), fullgraph=True, dynamic=True, backend=counting
    )
    for rows, width, count in ((5, 100, 1), (19, 70, 1), (30, 70, 2), (41, 90, 2), (7, 200, 3)):
        x = torch.randn(rows, width, device=device)
        torch.testing.assert_close(compiled(x, rows), wrapper(x, rows)[0].cumsum(0))
        assert len(graphs) == count


def test_a_size_that_needs_floats_ties_the_graph(device, backend):
    def wrapper(x):
        return affine(x[: int(len(x) ** 0.5)], 2.0, 0.0)

    fast = ks.jit(wrapper)
    compiled = torch.compile(lambda x: fast(x) + 1, fullgraph=True, dynamic=True, backend=backend)
    for length in (10, 30):
        x = torch.randn(length, device=device)
        torch.testing.assert_close(compiled(x), wrapper(x) + 1)


def test_containers_views_and_changing_floats(device, backend):
    def wrapper(xs, options):
        affine_into(xs[0], xs[0], options["scale"], 0.0)
        return xs[0][1:].T, affine(xs[1], 1.0, 1.0).to(options["dtype"])

    def model(function, a, b, scale):
        view, other = function([a.cos(), b], {"scale": scale, "dtype": torch.half})
        return view * 2, other

    fast = ks.jit(wrapper)
    compiled = torch.compile(lambda *t: model(fast, *t), fullgraph=True, backend=backend)
    a, b = torch.randn(2, 4, 5, device=device)
    for scale in (2.0, 3.0, -1.0):
        torch.testing.assert_close(compiled(a, b, scale), model(wrapper, a, b, scale))


def test_a_view_follows_its_inputs_offset(device, backend):
    fast, base = ks.jit(lambda x: x[1:]), torch.arange(9.0, device=device)
    compiled = torch.compile(lambda x: fast(x) * 2, fullgraph=True, backend=backend)
    assert [compiled(base[i : i + 3]).tolist() for i in (0, 4)] == [[2, 4], [10, 12]]
    gapped = ks.jit(lambda x: x[::2])
    with pytest.raises(Exception, match="a view with gaps"):
        torch.compile(lambda x: gapped(x), fullgraph=True, backend=backend)(base)


def test_gradients_are_refused(device, backend):
    fast, x = ks.jit(affine), torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(Exception, match="x needs a gradient"):
        torch.compile(lambda x: fast(x, 2.0, 0.0), fullgraph=True, backend=backend)(x)
