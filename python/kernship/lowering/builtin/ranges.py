"""`linspace` and `logspace`, rounded step by step as on CUDA.

Their results are often cut to integers, where the last bit decides between 2.9999998 and 3.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import fma

from ..primitives import decomposes
from .common import aten, computed_in, known


def _scalar(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, dtype)
    return torch.full((), value, dtype=dtype, device=device)


def _spaced(start: Any, end: Any, steps: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Evenly spaced values, each counted from the nearer end. Integers are spaced in float32."""
    real = dtype if dtype.is_floating_point else torch.float32

    def rounded(values: Tensor) -> Tensor:
        return values.to(real).to(computed_in(real))

    first, last = (rounded(_scalar(value, dtype, device)) for value in (start, end))
    gaps = _scalar(steps - 1, torch.int64, device)
    step = rounded(rounded(last - first) / rounded(gaps))
    index = torch.arange(steps, device=device)
    early = index < steps // 2
    count = rounded(torch.where(early, index, index - gaps))
    origin = torch.where(early, first, last)
    # The compiler fuses the product with the sum, but not across a rounding to 16 bits.
    return rounded(
        rounded(step * count) + origin if real.itemsize == 2 else fma(step, count, origin)
    )


def _power(base: Tensor, exponents: Tensor) -> Tensor:
    """In float64, and exact where it is a whole number. The GPU's is a last digit off there."""
    values = torch.pow(base.double(), exponents.double())
    return torch.where((values - values.round()).abs() < values * 2.0**-50, values.round(), values)


def _overloads(packet: Any) -> list[Any]:
    return [packet.default, packet.Tensor_Tensor, packet.Tensor_Scalar, packet.Scalar_Tensor]


@decomposes(*_overloads(aten.linspace))
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any, **_: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    values = _spaced(start, end, steps, dtype, device).to(dtype)
    if known(steps != 1):
        return values
    return torch.where(
        _scalar(steps, torch.int64, device) == 1, _scalar(start, dtype, device), values
    )


@decomposes(*_overloads(aten.logspace))
def logspace(
    start: Any,
    end: Any,
    steps: Any,
    base: float = 10.0,
    *,
    dtype: Any = None,
    device: Any,
    **_: Any,
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    exponents = _spaced(start, end, steps, dtype, device)
    real = dtype if dtype.is_floating_point else torch.float32
    values = _power(_scalar(base, real, device), exponents).to(exponents.dtype).to(dtype)
    if known(steps != 1):
        return values
    # A single step is computed on the host, in float64.
    single = _power(*(_scalar(value, torch.float64, device) for value in (base, start)))
    return torch.where(_scalar(steps, torch.int64, device) == 1, single.to(dtype), values)
