"""Decides whether results differ from eager's beyond rounding.

Shapes, dtypes, integers and booleans must be equal. A float is right if it equals eager's, with NaN
equal to NaN, or if it is as near to the float64 result as rounding explains. Rounding explains

- a few units in the last place of the result,
- a few times the error of eager itself, and
- a few times the change that rounding the inputs once makes, which covers cancellation.

A NaN or an infinity is right only where eager or the float64 result has the same one.

On a GPU, eager on the CPU is a second reference. It counts only at elements where PyTorch's two
devices disagree on being NaN or infinite, on a zero's sign, or in the lower half of the digits.
"""

import torch

_FACTOR = 4  # "a few times"


def epsilon_of(dtypes):
    """The relative size of one rounding, in the coarsest of these dtypes."""
    floats = [torch.finfo(d).eps for d in dtypes if d.is_floating_point or d.is_complex]
    # Nothing more precise than float64 is at hand to measure eager's own error, so allow for it.
    return max([*floats, 2.0**-46])


def _real(tensor):
    """As float64, with one more dimension for the parts of a complex number."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.to(torch.complex128))
    return tensor.double()


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _finite(tensor):
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _allowance(expected, exact, nudged, dtype, epsilon, elementwise):
    """How far each element may be from `exact`."""

    def size(values):  # the parts of a complex number are rounded relative to its modulus
        magnitudes = _finite(values).abs()
        return magnitudes.amax(-1, keepdim=True) if dtype.is_complex else magnitudes

    limits, own, magnitude = torch.finfo(dtype), size(expected - exact), size(exact)
    changes = [size(other - exact) for other in nudged]
    change = torch.stack([torch.zeros_like(own), *changes]).amax(0)
    fine = min(epsilon, 2.0**-23)  # narrower floats are computed in float32
    if elementwise:
        # Such a function must stay accurate where it is ill-conditioned, as fmod(1e9, 3) is.
        change = change.minimum(16 * fine * magnitude.clamp(min=1))
    else:
        # The order of a sum is open, so eager's luck at one element says nothing about ours.
        own = own.max() + fine * magnitude.max()
    last_place = max(2 * epsilon_of([dtype]), 16 * fine) * magnitude
    underflow = limits.smallest_normal * (1 if limits.smallest_normal < 1e-30 else limits.eps)
    return last_place + underflow + _FACTOR * (own + change)


def _wrong_floats(got, expected, precise, epsilon, elementwise, signed_zeros):
    """A mask of the elements that rounding does not explain. `precise()` is costly."""
    dtype, got, expected = expected.dtype, _real(got), _real(expected)
    right = _same(got, expected)
    if not right.all():
        outcomes = [x for x in map(_real, precise()) if x.shape == expected.shape]
        exact, *nudged = outcomes or [expected]
        allowance = _allowance(expected, exact, nudged, dtype, epsilon, elementwise)
        right |= ((got - exact).abs() <= allowance) | ((got - expected).abs() <= allowance)
        right |= _same(got, exact.to(dtype.to_real()).double())
    if signed_zeros and not dtype.is_complex:
        right &= (got != 0) | (expected != 0) | (got.signbit() == expected.signbit())
    return ~right


def _open_between(first, second, epsilon):
    """A mask of the elements at which either of eager's two results will do."""
    first, second = _real(first), _real(second)
    near = (first - second).abs() <= epsilon**0.5 * first.abs()
    return near | ~first.isfinite() | ~second.isfinite()


def _first(wrong, got, expected):
    at = tuple(wrong.nonzero()[0].tolist()[: got.dim()])
    return (
        f"{wrong.sum()} of {wrong.numel()} values differ; at {[*at]} "
        f"got {got[at].item()}, expected {expected[at].item()}"
    ), at


def _kind(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{[*value.shape]}"
    return repr(value)


def different_kinds(got, expected):
    """What differs between two outcomes, apart from the values in their tensors, or None."""
    got, expected = [*map(_kind, got)], [*map(_kind, expected)]
    return None if got == expected else f"got {', '.join(got)}; expected {', '.join(expected)}"


def different_values(got, expected, precise, on_cpu, *, epsilon, elementwise, signed_zeros):
    """The first difference beyond rounding between two outcomes of equal kinds, or None.

    `precise()` gives what `eager.precise` does, and `on_cpu()` the second reference or None.
    """
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor) or not theirs.numel():
            continue
        if theirs.is_floating_point() or theirs.is_complex():

            def outcomes(position=position):
                return [outcome[position] for outcome in precise()]

            terms = (epsilon, elementwise, signed_zeros)
            wrong = _wrong_floats(ours, theirs, outcomes, *terms)
            if wrong.any() and on_cpu() and _kind(second := on_cpu()[position]) == _kind(theirs):
                agrees = ~_wrong_floats(ours, second, list, *terms)
                wrong &= ~(agrees & _open_between(theirs, second, epsilon))
        else:
            wrong = ours != theirs
        if wrong.any():
            message, at = _first(wrong, ours, theirs)
            inputs = [x for x in expected[position + 1 :] if elementwise and x.shape == ours.shape]
            if inputs:
                message += f", for {[x[at].item() for x in inputs]}"
            return f"result {position}: {message}"
    return None
