"""Runs the decompositions in lowering/builtin directly, and compares them with PyTorch."""

import importlib
import pkgutil

import torch

from kernship.lowering import builtin
from kernship.lowering.primitives import DECOMPOSITIONS
from kernship.support import trees

for module in pkgutil.iter_modules(builtin.__path__):
    importlib.import_module(f"{builtin.__name__}.{module.name}")

aten = torch.ops.aten
SPECIAL = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-40]


def awkward(shape, dtype=torch.float32):
    """Values with many ties, and with the extremes of the dtype among them."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        x, extremes = (torch.randn(shape) * 64).round().div(8).to(dtype), SPECIAL
    else:
        info = torch.iinfo(dtype)
        x = torch.randint(max(info.min, -99), 99, shape, dtype=dtype)
        extremes = [info.min, info.min + 1, info.max, info.max - 1]
    chosen = torch.tensor(extremes, dtype=dtype)[torch.randint(len(extremes), shape)]
    return torch.where(torch.rand(shape) < 0.1, chosen, x)


def moved(tree, device):
    return trees.map_leaves(tree, lambda x: x.to(device) if isinstance(x, torch.Tensor) else x)


def decomposed(device, operator, *args, **kwargs):
    result = DECOMPOSITIONS[operator](*moved(args, device), **moved(kwargs, device))
    assert result is not NotImplemented
    return moved(result, "cpu")


def check(device, operator, *args, tolerance=None, **kwargs):
    """The decomposition must give what the operator gives on the CPU."""
    actual, expected = decomposed(device, operator, *args, **kwargs), operator(*args, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
