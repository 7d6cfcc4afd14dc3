"""An op or an export has no backward pass, so a gradient through one is an error, never a zero."""

import pickle
import re

import pytest
import torch
from support import export, refused_at
from torch.autograd import forward_ad

import kernship as ks
from kernship.runtime import gradients
from kernship.testing.conformance.kernels import add_one

NO_BACKWARD = "which has no backward pass"


def ones(device, needs_gradient=False):
    return torch.ones(4, device=device, requires_grad=needs_gradient)


def accumulate(total, x):
    total.add_(x)


def doubled_in_place(x):
    return x.mul_(2)


def test_every_way_to_ask_for_the_gradient_raises_at_the_call(kind, device):
    exported, x = export(kind, add_one, ones(device)), ones(device, True)

    def loss():
        return (x + exported(x)).sum()  # refused

    exported(ones(device))  # so that the fast path is ready to take the next call
    assert loss().item() == 12
    for differentiate in (
        lambda: loss().backward(),
        lambda: loss().backward(inputs=[x]),
        lambda: torch.autograd.grad(loss(), x, allow_unused=True),
        lambda: torch.autograd.grad(loss(), x, create_graph=True),
    ):
        with refused_at(loss, NO_BACKWARD):
            differentiate()


def test_every_way_to_call_an_export(device):
    compiled = ks.compile(add_one, (ones(device),), backends="onnx")
    for call in (
        lambda x: compiled(x=x),
        lambda x: compiled.run((x,), "onnx", cuda_graph=True),
        lambda x: ks.run(compiled.out_dir, x),
        ks.load(compiled.out_dir),
        pickle.loads(pickle.dumps(compiled)),
    ):
        with pytest.raises(ks.Error, match=NO_BACKWARD):
            call(ones(device, True) * 2).sum().backward()


def test_tensorrt(emulated, tensorrt):
    compiled, x = ks.compile(add_one, (ones("cpu"),), backends="tensorrt"), ones("cpu", True)
    with pytest.raises(ks.Error, match=NO_BACKWARD):
        (x + compiled(x)).sum().backward()


def test_calls_that_need_no_gradient_are_untouched(kind, device, monkeypatch):
    exported, x = export(kind, add_one, ones(device)), ones(device, True)
    monkeypatch.delattr(gradients, "Barrier")
    assert not exported(x.detach()).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not exported(x).requires_grad
    if kind == "op":
        assert exported._caller.attempt((x.detach(),)) is not NotImplemented


def test_gradients_that_pass_by_the_call_are_right(kind, device):
    exported, x = export(kind, add_one, ones(device)), ones(device, True)

    class WithBackward(torch.autograd.Function):
        forward = staticmethod(lambda _, x: exported(x))
        backward = staticmethod(lambda _, gradient: 5 * gradient)

    square, weight = x * x, ones(device, True)
    (square + exported(x).detach() + WithBackward.apply(x)).sum().backward()
    assert x.grad.tolist() == [7] * 4
    assert torch.autograd.grad((weight * exported(x)).sum(), weight)[0].tolist() == [2] * 4


def test_each_result_that_could_have_a_gradient(kind, device):
    def several(x, plain):
        return {"new": x * 2, "views": [x.detach(), x[1:]], "index": x.long(), "plain": plain}

    x, plain = ones(device, True), ones(device)
    square = x * x
    result = export(kind, several, ones(device), ones(device))(x, plain)
    for tensor in (result["new"], *result["views"]):
        with pytest.raises(ks.Error, match=NO_BACKWARD):
            tensor.sum().backward()
    assert not result["index"].requires_grad and not plain.requires_grad
    square.sum().backward()  # x was not marked as written
    assert x.is_leaf and x.grad.tolist() == [2] * 4


@pytest.mark.parametrize("part", [lambda t: t[0], lambda t: t.unbind()[0], lambda t: t[:, 0]])
def test_a_written_input_takes_the_barrier(kind, device, part):
    whole, x = torch.zeros(4, 4, device=device), ones(device, True)
    total = part(whole)
    exported = export(kind, accumulate, total, ones(device))
    exported(total, x), exported(total, x)
    assert part(whole).tolist() == [2] * 4
    with pytest.raises(ks.Error, match=NO_BACKWARD):
        (whole + x).sum().backward()


def test_a_written_input_loses_its_own_gradient_loudly(kind, device):
    exported, x = export(kind, doubled_in_place, ones(device)), ones(device, True)
    hidden = x * 3
    assert exported(hidden) is hidden and hidden.tolist() == [6] * 4
    with pytest.raises(ks.Error, match=NO_BACKWARD):
        hidden.sum().backward()
    # A leaf stays a leaf, as after an optimiser's step, but the result has no gradient to it.
    result = exported(x)
    assert x.is_leaf and x.tolist() == [2] * 4
    with pytest.raises(ks.Error, match=NO_BACKWARD):
        result.sum().backward()


def test_a_write_that_autograd_cannot_record_is_refused_before_it_happens(kind, device):
    exported = export(kind, accumulate, ones(device), ones(device))
    with torch.inference_mode():
        inference = ones(device)
    for total, cause in ((ones(device, True), "a leaf"), (inference, "an inference tensor")):
        with pytest.raises(ks.Error, match=f"writes total, which is {cause}"):
            exported(total, ones(device, True))
        assert total.tolist() == [1] * 4


def test_state_carries_the_barrier_to_later_calls(device):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x) * 1

    compiled, x = ks.compile(Total().to(device), (ones(device),)), ones(device, True)
    with torch.inference_mode():
        compiled.reset_state()
    compiled(x)
    later = compiled(ones(device))
    assert later.tolist() == [2] * 4
    with pytest.raises(ks.Error, match=NO_BACKWARD):
        (later + x).sum().backward()
    assert pickle.loads(pickle.dumps(compiled))(ones(device)).tolist() == [3] * 4
    compiled.reset_state()
    assert not compiled(ones(device)).requires_grad


def test_forward_mode_and_function_transforms_are_refused(kind, device):
    x = ones(device)
    exported = export(kind, add_one, x)
    exported(x)
    with forward_ad.dual_level():
        assert exported(x).tolist() == [2] * 4
        with torch.no_grad(), pytest.raises(ks.Error, match="x has a forward-mode gradient"):
            exported(forward_ad.make_dual(x, x))
    for transformed in (
        lambda: torch.func.jvp(exported, (x,), (x,)),
        lambda: torch.func.grad(lambda x: exported(x).sum())(x),
        lambda: torch.func.vmap(exported)(x[None]),
    ):
        with pytest.raises(ks.Error, match=re.escape("torch.func's grad, jvp or vmap")):
            transformed()
