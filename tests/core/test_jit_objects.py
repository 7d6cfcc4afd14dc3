"""What a wrapper can see of its arguments as Python objects is guarded or refused."""

import numpy as np
import pytest
import torch
from support import agree, refused_at

import kernship as ks
from kernship.testing.conformance.kernels import affine


def reads_grad(x):
    return x if x.grad is None else affine(x, 2.0, 0.0)  # refused


def reads_attribute(x):
    return affine(x, getattr(x, "scale", 1.0), 0.0)  # refused


def reads_offset(x):
    return affine(x, 1.0, x[1:].storage_offset())  # refused


def gives_offset(x):
    return affine(x.as_strided((2,), (1,), 0), 1.0, 0.0)  # refused


def reads_storage(x):
    return affine(x, 1.0, x.untyped_storage().nbytes())  # refused


def changes_shape(x):
    x.unsqueeze_(0)  # refused


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (reads_grad, "cannot read .grad"),
        (reads_attribute, "cannot read .scale"),
        (reads_offset, "lies in its storage"),
        (gives_offset, "lies in its storage"),
        (reads_storage, "lies in its storage"),
        (changes_shape, "changes the shape of an argument"),
    ],
)
def test_refused(device, wrapper, cause):
    x = torch.arange(9.0, device=device)[4:8]
    x.scale = 3.0
    with refused_at(wrapper, cause):
        ks.jit(wrapper, strict=True)(x)


def test_offsets_within_its_own_tensors_are_fine(device):
    def wrapper(x):
        y = affine(x, 2.0, 0.0)[1:]
        return affine(y.as_strided((2,), (1,), y.storage_offset() + 1), 1.0, 0.0)

    agree(ks.jit(wrapper), wrapper, torch.arange(9.0)[3:], device=device)


def test_a_change_to_a_list_or_dict_is_refused(device):
    def wrapper(x, kept):  # refused
        kept[0] = affine(x, 2.0, 0.0)

    x = torch.ones(3, device=device)
    for kept in ([x], {}):
        with refused_at(wrapper, "changes a list or dict"):
            ks.jit(wrapper, strict=True)(x, kept)


def test_whether_two_arguments_are_one_object(device):
    fast = ks.jit(lambda x, y: affine(x, 3.0 if x is y else 1.0, 0.0))
    a, b = torch.ones(2, 2, device=device)
    assert [fast(a, y)[0].item() for y in (b, a, a[:], b, a)] == [1, 3, 1, 1, 3]


@torch.no_grad()
def test_a_view_of_all_of_an_argument_is_another_object(device):
    fast, x = ks.jit(lambda x: (x, x.detach(), x.view(x.shape))), torch.ones(3, device=device)
    for _ in range(2):
        results = fast(x.requires_grad_())
        assert [result is x for result in results] == [True, False, False]
        assert not results[1].requires_grad


def test_a_lookup_by_a_formatted_size(device):
    factors = {"64": 2.0, "n128": 3.0, "(7, 'a')": 4.0}

    def wrapper(x):
        n = len(x)
        keys = (str(n), f"n{n:d}", repr((n, "a")))
        return affine(x, sum(factors.get(key, 0.0) for key in keys), 0.0)

    fast = ks.jit(wrapper)
    assert [fast(torch.ones(n, device=device))[0].item() for n in (32, 64, 128, 7)] == [0, 2, 3, 4]


def test_an_exponent_is_fixed_and_sizes_are_not(device):
    def wrapper(x, bits):
        return affine(x, 1.0 / (2**bits - 1), (1 << bits) + len(x) ** 2 + (len(x) << 1))

    fast = ks.jit(wrapper)
    for length, bits in ((5, 4), (9, 4), (5, 8)):
        agree(fast, wrapper, torch.ones(length), bits, device=device)
    assert len(fast.ops) == 2


@pytest.mark.parametrize("function", [np.exp, lambda v: v % 0.7])
def test_a_float_that_cannot_be_traced_is_fixed_and_sizes_are_not(device, function):
    def wrapper(x, value):
        return affine(x, float(function(value)), 0.0)

    fast = ks.jit(wrapper)
    for length, value in ((5, 1.5), (9, 1.5), (5, -1.5)):
        agree(fast, wrapper, torch.ones(length), value, device=device)
    assert len(fast.ops) == 2


def test_a_traced_number_has_the_plain_type(device):
    def wrapper(x, value):
        plain = [type(n) is float for n in (value, 2.0)] + [type(n) is int for n in (len(x), 2)]
        others = [isinstance(int, type), type(x.dtype) is torch.dtype, type("A", (), {})]
        return affine(x, float(all(plain + others)), int(len(x) / 2) * value)

    fast = ks.jit(wrapper)
    for length, value in ((5, 1.5), (9, 1.5), (5, -1.5)):
        agree(fast, wrapper, torch.ones(length), value, device=device)
    assert len(fast.ops) == 1


@pytest.mark.parametrize("base", [torch.nn.Module, object])
def test_no_fake_tensor_stays_in_the_wrappers_object(device, base):
    class Layer(base):
        def forward(self, x):
            self.last = affine(x, 2.0, 0.0)
            return self.last

    layer = Layer()
    for wrapper in (layer.forward, lambda x: layer.forward(x)):
        with pytest.raises(ks.Error, match=r"this changes (self|layer)\.last"):
            ks.jit(wrapper, strict=True)(torch.ones(3, device=device))
        assert not hasattr(layer, "last")
