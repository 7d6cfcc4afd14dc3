"""Results share memory as they did in eager: with each other, the arguments and a model's state."""

import ctypes
import itertools
import random

import pytest
import torch
from support import ROWS, dim, export

import kernship as ks
from kernship.runtime.views import view_in_layout
from kernship.testing.conformance.kernels import affine, affine_into


def sharing(function, *inputs):
    """What a caller can see of how two calls' results and the inputs lie in memory."""
    tensors = [*inputs, *function(*inputs), *function(*inputs)]
    objects = [*map(id, tensors)]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        (
            objects.index(id(tensor)),
            storages.index(storage),
            tensor.storage_offset(),
            [stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if n > 1],
            tensor.dtype,
            tensor.tolist(),
        )
        for tensor, storage in zip(tensors, storages, strict=True)
    ]


def eager(function):
    """The function as it runs on a GPU, also for tensors on the CPU."""
    return lambda x: function(x) if x.is_cuda else ks.target("sm_90")(function)(x)


def twice(x):
    y = affine(x, 2.0, 1.0)
    return y, y, y.clone(), y.detach(), torch.ones(2, device=x.device)


def parts_of_a_result(x):
    y = affine(x, 2.0, 1.0)
    return y[1:, ::2], y.T, y[0].expand(3, -1), y.view(torch.int16), y


def parts_alone(x):
    y = affine(x, 2.0, 1.0)
    part = y[1:]
    return *y.chunk(2, 1), part, part, y[0].view(torch.uint8), (x + 1)[0].expand(2, -1)


def parts_of_the_argument(x):
    return x, x.view(x.shape), x.T, x[1:, 1], x.view(torch.int32), affine(x, 1.0, 0.0)


def written_and_viewed(x):
    affine_into(x, x, 1.0, 0.0)
    return x[0], x, x[0]


CASES = [twice, parts_of_a_result, parts_alone, parts_of_the_argument, written_and_viewed]


@pytest.mark.parametrize("kind", ["jit", "op", "model", "native"])
@pytest.mark.parametrize("wrapper", CASES)
def test_as_in_eager(device, kind, wrapper):
    run = ks.jit(wrapper)
    if kind != "jit":
        example = torch.ones(3, 4, device=device)
        run = export(kind, wrapper, example, dynamic_shapes=({0: dim("rows", low=3)},))
    for rows in (3, 6):
        x = torch.randn(rows + 1, 4, device=device)[1:]
        assert sharing(run, x) == sharing(eager(wrapper), x)


def test_jit_keeps_the_gaps_of_a_lone_view_and_copies_nothing(device):
    def wrapper(x):
        return [affine(x, 2.0, 1.0)[1:, :3]]

    fast, x = ks.jit(wrapper), torch.randn(5, 4, device=device)
    assert sharing(fast, x) == sharing(eager(wrapper), x)
    (op,) = fast.ops
    assert sum(len(variant.steps) for variant in op._data.variants) == 1
    assert "a view of base1" in op.describe()
    assert sharing(ks.Op(bytes(op)), x) == sharing(eager(wrapper), x)


def test_the_c_library_refuses_outputs_that_are_views_of_each_other(emulated):
    fast = ks.jit(parts_alone)
    fast(torch.ones(3, 4))
    data, library = bytes(fast.ops[0]), ctypes.CDLL(ks.library_path("runtime"))
    library.ks_last_error.restype = ctypes.c_char_p
    assert data[4] == 2
    assert library.ks_op_load(data, ctypes.c_size_t(len(data)), ctypes.byref(ctypes.c_void_p()))
    assert b"make it with kernship.capture" in library.ks_last_error()


def test_complex_views(emulated):
    def wrapper(x):
        y = affine(x, 2.0, 1.0)
        z = torch.view_as_complex(y)
        return z, z.imag, y[1:]

    x = torch.randn(3, 2)
    for run in (ks.jit(wrapper), export("op", wrapper, x), export("model", wrapper, x)):
        assert sharing(run, x) == sharing(eager(wrapper), x)


def test_other_hosts_still_get_a_buffer_for_each_result(emulated):
    op = export("op", parts_alone, torch.ones(3, 4))
    assert [output.input for output in op._data.outputs] == [-1] * 6
    assert bytes(op)[4] == 1


@pytest.mark.parametrize("kind", ["op", "model", "native"])
def test_sharing_that_differs_between_paths(emulated, kind):
    def wrapper(x):
        y = affine(x, 2.0, 1.0)
        if len(x) > 4:
            return y, y, y[:1]
        return (y, y.clone(), x[:1]) if len(x) > 2 else (x, y, y.clone()[:1].clone())

    run = export(kind, wrapper, torch.ones(3, 4), dynamic_shapes=ROWS)
    for rows in (1, 2, 3, 5, 9):
        x = torch.randn(rows, 4)
        assert sharing(run, x) == sharing(eager(wrapper), x)


def test_empty_results(emulated, kind):
    def wrapper(x):
        y = affine(x, 2.0, 1.0)
        return *y.chunk(2, 1), x[:, 1]

    run = export(kind, wrapper, torch.ones(3, 4), dynamic_shapes=({0: dim("rows", low=0)},))
    assert [[*part.shape] for part in run(torch.ones(0, 4))] == [[0, 2], [0, 2], [0]]


@pytest.mark.parametrize("kind", ["model", "native"])
def test_an_export_views_an_argument_of_another_layout(emulated, kind):
    def views(x):
        return x, x[1:, 2], x.T, affine(x, 2.0, 0.0)[:1].clone()

    def copies(x):
        return x.contiguous(), x.reshape(-1)

    for wrapper in (lambda x: views(x)[:3], copies):
        run = export(kind, wrapper, torch.ones(3, 4))
        for x in (torch.randn(3, 4), torch.randn(4, 3).T, torch.randn(5, 9)[1:4, 1::2]):
            assert sharing(run, x) == sharing(eager(wrapper), x)


def test_a_result_that_views_the_models_state(emulated):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, 2))

        def forward(self, x):
            return self.total.add_(x)[1:]

    model, x = Counter(), torch.ones(3, 2)
    compiled = export("model", model, x)
    ours, theirs = ([run(x) for _ in range(2)] for run in (compiled, model))
    assert [part.tolist() for part in ours] == [part.tolist() for part in theirs]


def test_a_view_in_another_layout_has_the_same_elements():
    rng, found = random.Random(0), 0
    steps = [
        lambda t: t.transpose(0, -1),
        lambda t: t[rng.randrange(len(t)) :: rng.randint(1, 2)],
        lambda t: t.select(-1, t.shape[-1] - 1).unsqueeze(0),
        lambda t: t.unsqueeze(1).expand(-1, 2, *t.shape[1:]),
        lambda t: t.flatten(0, 1).unsqueeze(0),
        lambda t: t.diagonal().unsqueeze(0),
    ]
    for order, real_order in itertools.product(itertools.permutations(range(3)), repeat=2):
        for _ in range(10):
            gap = rng.randint(1, 2)
            real = torch.empty_permuted((2, 3, 4 * gap), real_order).normal_()[..., ::gap]
            view = dense = torch.empty_permuted(real.shape, order).copy_(real)
            for step in rng.choices(steps, k=2):
                view = step(view)
            if view.untyped_storage().data_ptr() == dense.data_ptr():
                layout = view.shape, view.stride(), view.storage_offset() * 4
                moved = view_in_layout(real, order, torch.float32, *layout)
                assert moved is None or torch.equal(moved, view)
                found += moved is not None
    assert found > 250
