"""Complex tensors in ops and in exported models, compared with eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import kernship as ks

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Casting complex values")


def numbers(*shape, dtype=torch.complex64, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.complex128, generator=generator).to(device, dtype)


def rope(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(x)


def views(z, w):
    pairs = torch.view_as_real(z)
    return (
        z.real + w.imag,
        z.t() * 2,
        (z * w)[1:, ::2],
        (z + w).t().reshape(-1),
        (z - w).diagonal(),
        pairs.flip(-1),
        z.view(torch.float32) * 2,
        (z * w).view(torch.int64).view(torch.complex64),
        z.t()[1:],
        z.imag,
    )


def lazy_bits(z, w):
    return (
        z.conj() * w,
        z.conj().imag + 1,
        z.conj().imag,
        z.mH,
        z.conj().conj().resolve_conj() + 1j,
        (z * w).conj()[1:].sum(0),
        z.conj().to(torch.complex128),
        torch.cat([z.conj(), w]),
        torch.vdot(z[0], w[0].conj()),
    )


def writes(z, w):
    made = z * w
    made.real.add_(1)
    kept = made * 2
    made.conj()[0].copy_(w[0])
    z.conj().imag[:, 0].fill_(3)
    z.conj().imag[:, 1].mul_(w.real[:, 0])
    z.conj()[:, 2].fill_(1 + 2j)
    w.conj().mul_(2j)
    part = z.real * 2
    joined = torch.complex(part, part)
    part.zero_()
    return made, kept, joined * 1j


def made_and_cast(z, w):
    wide = z.to(torch.complex128)
    return (
        torch.polar(z.real.abs(), w.real),
        torch.zeros_like(wide),
        torch.full_like(wide, 2 - 3j),
        wide.t().contiguous(),
        z.to(torch.complex32),
        (z.to(torch.complex32) * 2).to(torch.complex64),
        z.real.long().to(torch.complex64),
        z.to(torch.float16),
        torch.where(z.real > 0, z.imag * 1j, 0).bool(),
        z[:, :2] * torch.tensor([1j, 2 - 1j], device=z.device),
    )


def moved_and_reduced(z, w):
    order = w.real[0].argsort()
    return (
        z[:, order].roll(1, 1),
        F.pad(z, (1, 2), value=1.5).masked_fill(F.pad(w.real, (2, 1)) > 0, 2j),
        z.index_add(1, order, w, alpha=2j),
        z.cumsum(1),
        z.mean(1),
        z.prod(1),
        z.var(1),
        torch.linalg.vector_norm(z, dim=1),
        (z / w).abs(),
        (z == w).any(1),
    )


def spectra(z, w):
    window = w.real[0, :4]
    return torch.fft.rfft(z.real, dim=0).abs(), z.imag.stft(4, window=window, return_complex=True)


def arguments(rows, device):
    return [numbers(rows, 6, device=device, seed=seed) for seed in (1, 2)]


def check(run, function, make, *settings):
    ours, eagers = make(*settings), make(*settings)
    expected = function(*eagers)
    torch.testing.assert_close((run(*ours), ours), (expected, eagers), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("function", [views, writes, made_and_cast, moved_and_reduced, spectra])
def test_an_op_equals_eager(device, function):
    check(ks.capture(function, (*arguments(4, device),)), function, arguments, 4, device)


def test_lazy_bits_are_applied_at_any_size(device):
    shape = {0: Dim("rows", min=2, max=64)}
    op = ks.capture(lazy_bits, (*arguments(4, device),), (shape, shape))
    for rows in (4, 7):
        check(op, lazy_bits, arguments, rows, device)


def test_results_have_eagers_layout(device):
    z = numbers(4, 6, device=device).t()
    assert ks.jit(lambda z: z * 1j)(z).stride() == (z * 1j).stride()


def test_a_view_of_an_argument_stays_a_view(device):
    z = numbers(4, 6, device=device)
    imag, same = ks.jit(lambda z: (z.imag, torch.view_as_complex(torch.view_as_real(z))))(z)
    assert (imag.data_ptr(), imag.stride()) == (z.imag.data_ptr(), z.imag.stride())
    assert same.data_ptr() == z.data_ptr()


def test_rope_is_one_kernel_at_any_length(device):
    def make(length=5):
        x = numbers(2, length, 3, 16, device=device).real.bfloat16()
        return x, numbers(length, 8, device=device, seed=1)

    length = Dim("length", min=0, max=4096)
    op = ks.capture(rope, make(), ({1: length}, {0: length}))
    assert max(len(variant.steps) for variant in op._native.data().variants) == 1
    for count in (1, 5, 33):
        torch.testing.assert_close(op(*make(count)), rope(*make(count)))


def test_an_argument_with_a_lazy_bit_is_refused(device):
    z = numbers(4, device=device)
    for plain, lazy in ((z, z.conj()), (z.imag, z.conj().imag)):
        for run in (ks.jit(lambda z: z * 2, strict=True), ks.capture(lambda z: z * 2, (plain,))):
            run(plain)
            with pytest.raises(ks.Error, match="lazily"):
                run(lazy)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: torch.fft.fft(z),
        lambda z: torch.linalg.eigvals(z.real.diag()),
        lambda z: z.logcumsumexp(0),
    ],
)
def test_an_operator_with_no_rule_is_refused_with_its_line(device, function):
    with pytest.raises(ks.errors.UnsupportedError, match="complex numbers") as refused:
        ks.capture(function, (numbers(4),))
    assert f"test_complex_tensors.py:{function.__code__.co_firstlineno}" in str(refused.value)


class Filter(torch.nn.Module):
    """Has a complex weight, a lazily conjugated buffer, and complex state."""

    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(6, 5, dtype=torch.complex64)
        self.register_buffer("turns", numbers(6, 5, seed=3).t().conj())

    def forward(self, z, total):
        total.add_(z.sum(0))
        mixed = self.mix(z) @ self.turns
        return mixed.t(), mixed.abs(), z.conj()


def test_a_model_takes_holds_updates_and_returns_complex_tensors(device, tmp_path):
    torch.manual_seed(0)
    model = Filter().to(device).requires_grad_(False)

    def make(rows=4):
        return numbers(rows, 6, device=device), numbers(6, device=device, seed=1)

    rows = Dim("rows", min=1, max=64)
    compiled = ks.compile(
        model, make(), backends=["onnx"], dynamic_shapes=({0: rows}, None), out_dir=tmp_path / "out"
    )
    for count in (1, 4, 9):
        check(compiled, model, make, count)
