"""What is out of scope, and where eager PyTorch is no reference. Each rule gives its reason."""

import contextlib
import re

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_FACTORISATIONS = re.compile(
    r"_?linalg_(cholesky|eig|svd|qr|lu|ldl|inv|solve|det|slogdet|lstsq|pinv|householder).*"
    r"|cholesky.*|geqrf|ormqr|lu_unpack|triangular_solve"
)
_PRODUCTS = re.compile(
    r"(add|badd|_scaled_)?b?mm(_v2)?|(add)?mv|v?dot|_?convolution|_trilinear|_euclidean_dist"
    r"|linalg_matrix_exp"
)
# Where a complex result of these is not finite, eager's CPU and CUDA code disagree on which part is
# NaN and which is infinite. test_complex_formulas.py holds the functions to C99 there.
_COMPLEX_EDGES = re.compile(
    rf"{_PRODUCTS.pattern}|addr|(cum)?prod|mean|sgn|pow|r?sqrt|exp.*|log.*|a?(sin|cos|tan)h?"
    r"|sinc|sigmoid|silu|addcmul|addcdiv|lerp"
)
_SHAPED_BY_DATA = {
    *("argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive"),
}
_ATTENTION = "nn.functional.scaled_dot_product_attention"
_UNINITIALISED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize_(as_)?")
_ANY_OF_EQUALS = {"argsort", "sort", "topk", "kthvalue", "median", "nanmedian", "mode"}
_CHOOSES_A_ZERO = re.compile(r"f?(max|min)(imum|\.binary)?|clamp.*|.*\.(relu6?|hardtanh)")


def _shape_depends_on_data(case):
    args, kwargs = case.arguments
    match case.name:
        case "__getitem__":
            return any(t.dtype in (torch.bool, torch.uint8) for t in case.tensors[1:])
        case "repeat_interleave":
            return len(case.tensors) > 1 and kwargs.get("output_size") is None
        case "tensor_split":
            return len(case.tensors) > 1
        case "nn.functional.one_hot":
            return kwargs.get("num_classes", args[1] if args[1:] else -1) == -1
    return case.name in _SHAPED_BY_DATA


def is_sparse(case):
    return "sparse" in case.name or any(t.layout != torch.strided for t in case.tensors)


def out_of_scope(case, calls):
    """Why kernship need not run this case, or None. `calls` are the ATen calls that it makes."""
    names = {call.name for call in calls} | {case.name.removeprefix("torch.")}
    if _shape_depends_on_data(case):
        return "the result's shape depends on data"
    if case.name in ("item", "equal", "allclose"):
        return "the result is a Python value that depends on data"
    if any(map(_FACTORISATIONS.fullmatch, names)):
        return "a linear-algebra factorisation"
    if any(name.startswith("_fft_") for name in names):
        return "an FFT"
    return None


def _pools_channels_last(image):
    """CUDA's kernel for that layout gives the index 0 for a window of -inf, wherever it lies."""
    return image.dim() == 4 and image.is_contiguous(memory_format=torch.channels_last)


def unseeded(case, kind):
    """The positions of tensors that these special values would put outside the contract."""
    inverse = re.fullmatch(r"a(sin|cos|tan)h?", case.name)
    if inverse and case.dtype.is_complex and kind == "tiny values":
        # CUDA takes the logarithm of a number near 1, and loses the digits of a tiny result.
        # test_complex_formulas.py checks such values against the C library.
        return {0}
    if case.name in ("searchsorted", "bucketize"):  # the boundaries must stay sorted
        return {int(case.name == "bucketize")}
    if "fractional_max_pool" in case.name:  # its random samples must lie in [0, 1)
        return {1}
    if case.name == "isin" and case.arguments[1].get("assume_unique"):
        return {0, 1}
    if kind == "infinities" and re.search("(batch|group|instance)_norm", case.name):
        # Whether an infinite parameter gives NaN depends on how the affine map is bracketed, and
        # PyTorch's CPU, CUDA and cuDNN kernels each have their own way.
        return set(range(1, len(case.tensors)))
    if case.name == "max_pool2d_with_indices_backward" and kind == "infinities":
        return {0} if _pools_channels_last(case.tensors[0]) else set()
    if case.name == "mode" and kind == "NaN":
        return {0}  # eager sorts with a plain <, so its answer depends on where a NaN lies
    if case.name == "igammac" and kind == "tiny values":
        return {0}  # eager computes lgamma(1 + a), and so loses the digits of a tiny a
    if case.name == "igamma" and kind == "tiny values" and case.dtype == torch.float64:
        return {0}  # for a subnormal a, eager underflows to 0 where the result is 1
    if case.name == "special.zeta" and kind == "large integers":
        return {0}  # for an exponent such as 2**53, eager gives NaN where the result is 0
    if case.name == "hash_tensor" and kind == "NaN":
        return {0}  # the bits of a NaN that was widened depend on the instruction
    if case.name == "nn.functional.bilinear" and kind == "infinities":
        return {0, 1, 2}  # where inf - inf arises depends on which product comes first
    if case.name.startswith("nn.functional.conv") and kind in ("NaN", "infinities"):
        return {1}  # some of cuDNN's algorithms multiply the padding by a weight, and some skip it
    if "_polynomial_" in case.name and kind in ("NaN", "infinities", "large integers"):
        return {1}  # the degree, which eager converts to an integer and counts up to
    return set()


def may_resize(case, size):
    """False where other sizes would break a condition that eager relies on and does not check."""
    if case.name.startswith(("_unsafe_", "_segment_reduce")) or case.name.endswith("_backward"):
        return False  # indices would point outside their tensor
    if case.name in ("searchsorted", "bucketize", "isin"):  # repeats are unsorted, and not unique
        return size <= 1
    if case.name == "nn.functional.embedding_bag":  # with no bags, the CPU's code crashes
        return size > 0
    if case.name == "cov":  # eager overwrites a weighted input of one element with 0
        return size != 1 or len(case.tensors) == 1
    if case.name == "addmv":  # with no columns, eager forgets to broadcast, and warns of it
        return size > 0
    return True


def as_on_cuda(case, device):
    """A context in which eager on the CPU picks the algorithm that it would pick on CUDA."""
    if device == "cpu" and case.name == _ATTENTION:
        # CUDA has no fused kernel for these, and the plain formula spreads a hidden key's NaN.
        grouped = case.arguments[1].get("enable_gqa")
        if case.dtype == torch.float64 or (case.dtype == torch.float32 and grouped):
            return sdpa_kernel(SDPBackend.MATH)
    return contextlib.nullcontext()


def _casts_out_of_range(call):
    source, dtype = call.arguments.get("self"), call.arguments.get("dtype")
    if not isinstance(source, torch.Tensor) or not isinstance(dtype, torch.dtype):
        return False
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return False
    if call.name.startswith("new_") or call.name.endswith("_like"):
        return False
    if not (source.is_floating_point() or source.is_complex()):
        return False
    limits = torch.iinfo(torch.int64 if dtype == torch.uint8 else dtype)  # it goes through int64
    values = source.to(torch.complex128).real
    return not ((values > float(limits.min) - 1) & (values < float(limits.max) + 1)).all()


def _cpu_is_not_cuda(call):
    """Whether the CPU's result for this call says nothing about CUDA's."""
    given = call.arguments
    tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]

    def has(test, tensors):
        return any(test(tensor.to(torch.complex128)).any() for tensor in tensors)

    def not_finite(tensor):
        return ~tensor.isfinite()

    if "_polynomial_" in call.name:  # at NaN, the CPU returns a variable that it never set
        return has(torch.isnan, tensors)
    if call.name.startswith("grid_sampler"):  # they clamp and reflect such coordinates differently
        return has(lambda tensor: ~(tensor.abs() < 2**24), tensors[1:])
    if call.name in ("linspace", "logspace"):  # the CPU spaces integers in float64
        return not (given.get("dtype") or torch.float32).is_floating_point
    if call.name.endswith("dist_forward") and given["p"] == torch.inf:  # CUDA's maximum skips NaN
        return has(not_finite, tensors)
    if call.name.endswith("2d_aa"):  # only the CPU skips an axis that keeps its size
        sizes = zip(tensors[0].shape[2:], given["output_size"], strict=True)
        return any(old == new for old, new in sizes) and has(not_finite, tensors)
    if call.name == "_scaled_mm":  # only CUDA saturates a result of 8 bits
        return (given.get("out_dtype") or tensors[0].dtype).itemsize == 1
    if call.name == "histc":  # they round differently to find the bin of a large value
        return has(lambda tensor: tensor.abs() >= 2**24, tensors)
    # C++ leaves the cast of a float that no integer holds undefined.
    return _casts_out_of_range(call)


def least_epsilon(case):
    """Eager's own accuracy, where that is worse than its dtype's."""
    # Each series stops early. Ai(-2.14) is off by 2e-5 of its value in float32, as SciPy shows.
    # In float64 J1(-5.21) is off by 5e-7, and trigamma(7.08) by 2e-11, as mpmath shows.
    if "polygamma" in case.name and 1 in case.arguments[0][1:]:
        return 2.0**-30
    return {"special.airy_ai": 2.0**-18, "special.bessel_j1": 2.0**-20}.get(case.name, 0.0)


def may_nudge(case, tensors):
    """Eager's zeta function counts up from a negative fraction in steps of one."""
    counts = re.search("polygamma|zeta", case.name)
    return not counts or not any((tensor.double() < -1e4).any() for tensor in tensors)


def _divides_an_integer_by_zero(call):
    """The CPU raises for that, and on CUDA it is undefined."""
    operands = [call.arguments.get(name) for name in ("self", "other")]
    if call.name != "remainder" or not all(map(torch.is_tensor, operands)):
        return False
    return not torch.result_type(*operands).is_floating_point and not operands[1].all()


def values_are_unspecified(case, calls, device):
    """Whether only the shapes and dtypes of the results can be compared."""
    if _UNINITIALISED.fullmatch(case.name):
        return True
    if any(map(_divides_an_integer_by_zero, calls)):
        return True
    return device == "cpu" and any(map(_cpu_is_not_cuda, calls))


def sign_of_zero_matters(case):
    """Not for a sum, which has no set order, nor for the larger of 0.0 and -0.0, which tie."""
    if case.name == "nn.functional.softshrink":
        return False  # on the CPU, the sign depends on an element's position
    return case.is_elementwise and not _CHOOSES_A_ZERO.fullmatch(case.name)


def _by_value(results, call):
    """Replace the indices of a sort or selection, which may name any of several equal values."""
    source, dim = call.arguments["self"], call.arguments["dim"]
    *values, indices = results
    source, indices = torch.atleast_1d(source, indices)
    if indices.dim() < source.dim():
        indices = indices.unsqueeze(dim)
    inside = (indices >= 0) & (indices < source.shape[dim])
    distinct = indices.sort(dim).values.diff(dim=dim) != 0 if indices.numel() else inside
    named = source.gather(dim, indices * inside)
    if call.name == "mode":  # of equally frequent values, the CPU and CUDA pick different ones
        chosen = values[0].reshape(named.shape)
        return [(source == chosen).sum(dim), named == chosen, inside]
    if call.arguments.get("sorted") is False:  # then topk may give them in any order
        matches = torch.isclose(named, values[0], rtol=0, atol=0, equal_nan=True)
        return [named.sort(dim).values, matches, inside, distinct]
    return [*values, named, inside, distinct]


def _as_nan_if_infinite(result):
    is_inexact = result.is_floating_point() or result.is_complex()
    return result.masked_fill(~result.isfinite(), torch.nan) if is_inexact else result


def _finite_or_nan(result):
    if not (isinstance(result, torch.Tensor) and result.is_complex()):
        return result
    wide = result.to(torch.complex128)
    return wide.masked_fill(~wide.isfinite(), complex(torch.nan, torch.nan)).to(result.dtype)


def specified_part(case, outcome, tensors, calls):
    """An outcome without the choices that PyTorch leaves open."""
    count = len(outcome) - len(tensors)
    results, inputs = outcome[:count], outcome[count:]
    if case.name in _ANY_OF_EQUALS:
        call = next((c for c in reversed(calls) if c.name in _ANY_OF_EQUALS), None)
        if call and "dim" in call.arguments and not call.arguments.get("stable"):
            results = _by_value(results, call)
    elif case.name.startswith(("var_mean", "std_mean", "native_layer_norm")) and results[1:]:
        # Eager's running mean turns an infinity into NaN unless it happens to come last.
        first, mean, *rest = results
        results = [first, _as_nan_if_infinite(mean), *rest]
    elif re.search("(batch|instance)_norm", case.name):  # the same, in the saved and running means
        results[1:], inputs[1:] = (map(_as_nan_if_infinite, x[1:]) for x in (results, inputs))
    elif case.name.endswith("interpolate.bicubic") and results[0].is_floating_point():
        # A weight that should be 0 rounds to 0 or to either side, and so decides what inf becomes.
        results = [_as_nan_if_infinite(results[0])]
    elif case.name == _ATTENTION and tensors[2].isinf().any():
        # So does a weight below 1e-38, which only some of eager's kernels flush to 0.
        results = [_as_nan_if_infinite(results[0])]
    elif case.name == "nn.functional.tanhshrink" and results[0].is_floating_point():
        # Eager subtracts tanh(x) from x, so a small result has the rounding error of x.
        results = [results[0] + tensors[0].to(results[0].dtype).clamp(-1, 1)]
    elif case.name.endswith("max_pool2d") and results[1:] and _pools_channels_last(tensors[0]):
        results[1] = results[1].masked_fill(results[0] == -torch.inf, 0)
    elif "max_unpool" in case.name:
        # Where indices repeat, any of their values may be the one that is kept.
        ranks = torch.arange(tensors[0].numel(), dtype=torch.float64).view(tensors[0].shape)
        dims = range(-int(re.search(r"(\d)d", case.name)[1]), 0)
        (last,) = case.function("cpu")(ranks, tensors[1])
        (first,) = case.function("cpu")(ranks.flip(*dims), tensors[1].flip(*dims))
        results = [results[0].masked_fill(first != last, 0)]
    if any(_COMPLEX_EDGES.fullmatch(call.name) for call in calls):
        results = [*map(_finite_or_nan, results)]
    return [*results, *inputs]


def comparable(case, outcome, tensors, device):
    """An outcome without the results whose shape or dtype on the CPU is not that on CUDA."""
    if device == "cpu" and re.fullmatch(
        r"_?(native_(layer|batch)_norm|batch_norm_with).*", case.name
    ):
        # The statistics are for the backward pass. CUDA keeps them in float32, also in inference.
        return [outcome[0], *outcome[len(outcome) - len(tensors) :]]
    return outcome
