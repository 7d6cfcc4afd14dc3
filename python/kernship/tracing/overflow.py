"""Checks that a number fits the tensor that it is stored in, as eager PyTorch does."""

import math
from typing import Any

import torch

from ..errors import user_site
from ..frontends import floats
from ..ir.events import FloatLimit
from . import internals
from .internals import Operator
from .path import TracePath

# These operators convert their argument `value` to the dtype of their argument `self`.
_STORING = {"masked_fill", "index_fill", "scatter", "constant_pad_nd", "threshold"}
_UNLIMITED = (torch.bool, torch.float64, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


class StoredNumbers:
    """Raises for a number that overflows its dtype.

    A varying integer adds a branch. A varying float cannot, so it adds to the path's
    `float_limits`, which the op checks at each call.
    """

    def __init__(self, path: TracePath) -> None:
        self._path = path

    def check_call(self, name: str, operator: Operator, args: Any, kwargs: Any) -> None:
        if name in _STORING:
            named = internals.named_arguments(operator, args, kwargs)
            self.check(named.get("value"), named["self"].dtype)

    def check(self, value: Any, dtype: torch.dtype) -> None:
        if isinstance(value, bool) or dtype in _UNLIMITED or dtype.is_complex:
            return
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        low, high, complaint = limits.min, limits.max, f"value cannot be converted to {dtype}"
        fits = True
        if isinstance(value, torch.SymFloat):
            beyond = floats.outside(self._path.expr(value), low, high, _has_infinity(dtype))
            if not dtype.is_floating_point:
                beyond |= floats.is_nan(self._path.expr(value))
            limit = FloatLimit(beyond, user_site(), f"{complaint} without overflow")
            self._path.float_limits.append(limit)
        elif isinstance(value, float) and math.isfinite(value):
            fits = float(low) <= value <= float(high)
        elif isinstance(value, float):
            fits = dtype.is_floating_point if math.isnan(value) else _has_infinity(dtype)
        elif isinstance(value, int | torch.SymInt) and high < 2**62:
            # An unsigned dtype takes -n if it holds n.
            fits = int(low or -high) <= value <= int(high)
        if not fits:
            raise RuntimeError(f"{complaint} without overflow")


def _has_infinity(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and (dtype.itemsize > 1 or dtype == torch.float8_e5m2)
