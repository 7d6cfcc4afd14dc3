"""Square roots and whole powers leave sizes and floats free to vary."""

import numpy as np
import pytest
import torch
from support import ROWS, export

import kernship as ks
from kernship.errors import GuardError

pytestmark = pytest.mark.usefixtures("emulated")

X = torch.ones(4)


@pytest.mark.parametrize("kind", ["op", "model"])
def test_numpys_square_root_of_a_size(kind):
    run = export(kind, lambda x: x / np.sqrt(x.shape[-1]), X, dynamic_shapes=ROWS)
    assert [run(torch.ones(n))[0].item() for n in (1, 4, 16)] == [1, 0.5, 0.25]


@pytest.mark.parametrize("exponent", [2, 3.0, -1])
def test_a_whole_power_of_a_float_of_either_sign(exponent):
    def function(x, t):
        return x * (1 - t) ** exponent

    run, fast = export("op", function, X, 0.5), ks.jit(function, strict=True)
    for t in (0.75, 3.0, -1.0):
        assert run(X, t).tolist() == fast(X, t).tolist() == [(1 - t) ** exponent] * 4
    assert len(fast.ops) == 1


def test_the_error_for_a_fixed_float_is_about_floats():
    run = export("op", lambda x, t: x + 1 if t > 0 else x - 1, X, 0.5)
    with pytest.raises(GuardError, match="A float can vary unless the code branches on it"):
        run(X, 0.25)
