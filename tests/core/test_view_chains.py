"""A tensor may be a view of a view, any number of times."""

import pytest
import torch
from support import agree, export

from kernship.testing.conformance.kernels import add_one

pytestmark = pytest.mark.usefixtures("emulated")


def test_a_thousand_views_of_views(kind):
    def wrapper(x):
        rest = add_one(x)
        for _ in range(525):
            rest = rest[1:].t()
        return add_one(rest.contiguous())

    x = torch.randn(266, 267)
    agree(export(kind, wrapper, x), wrapper, x)
