"""The formulas for complex functions, at every magnitude and at the values that C99 singles out.

The reference is NumPy in extended precision, which calls the C library.
"""

import itertools
import math

import numpy as np
import pytest
import torch

import kernship as ks
from kernship.tracing.complex_math import Parts
from kernship.tracing.complex_rules import RULES

REFERENCES = {
    **{name: getattr(np, name) for name in ("abs", "angle", "exp", "log", "log10", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
}


def grid(dtype):
    """Every pair of parts from a list of sizes, with both signs."""
    limits = torch.finfo(dtype)
    overflow = math.log(limits.max)
    sizes = [0, limits.tiny / 8, limits.tiny, 1e-20, 1e-4, 0.3, 1 - limits.eps, 1, 1.001, 1.5707, 3]
    sizes += [15, 30, 70, overflow + 0.3, 1e4, 1e9, 1e25, limits.max * 0.9, math.inf, math.nan]
    signed = [sign * size for size in sizes for sign in (1.0, -1.0)]
    return torch.view_as_complex(torch.tensor([*itertools.product(signed, signed)], dtype=dtype))


def assert_accurate(name, z, result):
    """Finite parts are within a few roundings of the result's modulus, and others are equal."""
    limits, given = torch.finfo(z.dtype), z.cpu().numpy()
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](given.astype(np.clongdouble)).astype(given.dtype)
        got = result.cpu().numpy().astype(given.dtype)
        ours, theirs = (np.stack([x.real, x.imag]) for x in (got, exact))
        allowed = 8 * limits.eps * np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(0)
        right = (np.abs(ours - theirs) <= allowed + limits.tiny) | (ours == theirs)
        right |= np.isnan(ours) & np.isnan(theirs)
    # C99 leaves the sign of a part open if a NaN, or the sine of an infinity, would decide it.
    right |= np.isnan(theirs).any(0) & (np.abs(ours) == np.abs(theirs))
    wrong = ~right.all(0)
    assert not wrong.any(), (name, [*zip(given[wrong], got[wrong], exact[wrong], strict=True)][:6])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_a_formula_is_accurate_everywhere(name, dtype):
    z = grid(dtype)
    result = RULES[name](Parts(z.real, z.imag))
    joined = torch.complex(result.re, result.im) if isinstance(result, Parts) else result
    assert_accurate(name, z, joined)


def test_generated_kernels_keep_that_accuracy(device):
    names, z = ("abs", "sqrt", "log", "exp", "tanh", "acos"), grid(torch.float32).to(device)
    op = ks.capture(lambda z: [getattr(torch, name)(z) for name in names], (z,))
    for name, result in zip(names, op(z), strict=True):
        assert_accurate(name, z, result)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_division_does_not_square_its_operands(scale):
    a, b = torch.randn(2, 500, dtype=torch.complex64, generator=torch.manual_seed(0)) * scale
    quotient = Parts(a.real, a.imag) / Parts(b.real, b.imag)
    exact = a.cdouble() / b.cdouble()
    assert ((torch.complex(quotient.re, quotient.im) - exact).abs() < 1e-6 * exact.abs()).all()
