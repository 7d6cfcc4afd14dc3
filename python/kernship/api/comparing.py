"""Compares a tensor from an export with the eager model's."""

import math

import torch

from ..errors import VerificationError

# An element may be off by tolerance * (its magnitude + the root mean square of its tensor).
TOLERANCES = {torch.float64: 1e-7, torch.float32: 5e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FP8_TOLERANCE = 0.25


def as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a dtype that PyTorch can compare: complex as pairs, packed floats as bytes."""
    if tensor.dtype == torch.float4_e2m1fn_x2:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def tolerance_for(tensor: torch.Tensor, tf32: bool, given: float | None = None) -> float | None:
    """The tolerance to pass to `compare`. TF32 has as many digits as float16."""
    coarse = given is None and tf32 and tensor.dtype == torch.float32
    return TOLERANCES[torch.float16] if coarse else given


def check_form(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise VerificationError(
            f"{what} is {actual.dtype} {[*actual.shape]} in the export, "
            f"and {expected.dtype} {[*expected.shape]} in the eager model"
        )


def compare(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float | None, what: str
) -> float:
    """Return the largest error as a fraction of the allowed error; raise if that exceeds 1."""
    check_form(actual, expected, what)
    if actual.numel() == 0:
        return 0.0
    actual, expected = as_numbers(actual), as_numbers(expected.to(actual.device))
    if expected.is_floating_point():
        a, b = widened(actual), widened(expected)
        scale = b.nan_to_num(0.0, 0.0, 0.0).abs()
        typical = scale.double().square().mean().sqrt()
        allowed = (scale + typical) * (
            TOLERANCES.get(expected.dtype, _FP8_TOLERANCE) if tolerance is None else tolerance
        )
        same = (a == b) | (a.isnan() & b.isnan())
        shares = torch.where(same, 0.0, ((a - b).abs() / allowed).nan_to_num(math.inf, math.inf))
    else:
        shares = torch.where(actual == expected, 0.0, math.inf)
    worst = float(shares.max())
    if worst > 1:
        index = tuple(int(i) for i in torch.unravel_index(shares.argmax(), shares.shape))
        raise VerificationError(
            f"{what} differs from the eager model in {int((shares > 1).sum())} of {shares.numel()} "
            f"elements; at {[*index]} it is {actual[index].item()} "
            f"instead of {expected[index].item()}"
        )
    return worst
