"""Special functions, over their whole range and at their poles."""

import mpmath
import pytest
import torch
from builtin_support import aten, awkward, check, decomposed

EDGES = torch.tensor([0.0, -0.0, 1, -1, 2, -3, 0.5, torch.inf, -torch.inf, torch.nan]).double()
POSITIVE = torch.logspace(-12, 3, 60, dtype=torch.float64)
POINTS = torch.cat([EDGES, POSITIVE, -POSITIVE[:55], torch.linspace(-12.1, 12, 90).double()])


def close(device, operator, *args, rtol=1e-9, atol=1e-300):
    actual = decomposed(device, operator, *args)
    torch.testing.assert_close(actual, operator(*args), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    [
        "digamma",
        "special_ndtri",
        "i0",
        "special_i1",
        "special_i0e",
        "special_i1e",
        "special_modified_bessel_k0",
        "special_modified_bessel_k1",
        "special_scaled_modified_bessel_k0",
        "special_scaled_modified_bessel_k1",
        "special_spherical_bessel_j0",
    ],
)
def test_functions_of_one_operand(device, name):
    close(device, getattr(aten, name).default, POINTS)
    check(device, getattr(aten, name).default, torch.arange(-2, 4))


@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1"])
def test_oscillating_bessel_functions(device, name):
    close(
        device,
        getattr(aten, f"special_bessel_{name}").default,
        POINTS.float(),
        rtol=1e-5,
        atol=1e-5,
    )


def test_airy(device):
    """PyTorch's own is good to only six places around -2, so mpmath checks the rest."""
    close(device, aten.special_airy_ai.default, POINTS, atol=1e-6)
    x = POINTS[len(EDGES) :]
    expected = x.new_tensor([float(mpmath.airyai(each)) for each in x.tolist()])
    actual = decomposed(device, aten.special_airy_ai.default, x)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize("n", [0, 1, 2, 5])
def test_polygamma(device, n):
    close(device, aten.polygamma.default, n, POINTS, rtol=1e-8)
    check(device, aten.polygamma.default, n, torch.rand(9).half() + 1)


def test_zeta(device):
    s = torch.cat([EDGES, torch.tensor([1.001, 2.5, 3, 20, 90])])
    close(device, aten.special_zeta.default, s[:, None], POINTS[:70:2])
    close(device, aten.special_zeta.self_scalar, 4, POINTS)


@pytest.mark.parametrize("operator", [aten.igamma.default, aten.igammac.default], ids=str)
def test_incomplete_gamma(device, operator):
    values = torch.cat([EDGES, POSITIVE[::4]])
    close(device, operator, values[:, None], values, rtol=1e-8, atol=1e-15)
    a = torch.tensor([[300.0], [2e4], [1e9]]).double()
    close(device, operator, a, a + a.sqrt() * torch.linspace(-4, 4, 9), rtol=1e-8)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
        "hermite_polynomial_h",
        "hermite_polynomial_he",
        "laguerre_polynomial_l",
        "legendre_polynomial_p",
    ],
)
def test_polynomials(device, name):
    x = torch.cat([EDGES[:-1], torch.randn(8).double()])
    degree = torch.tensor([[-1], [0], [1], [2], [5.5], [12], [13]]).double()
    close(device, getattr(aten, f"special_{name}").default, x, degree, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_gcd_and_lcm(device, dtype):
    a, b = (awkward((200,), dtype).clamp_min(torch.iinfo(dtype).min + 1) for _ in range(2))
    check(device, aten.gcd.default, a, b)
    check(device, aten.lcm.default, a // 2, b // 2)
