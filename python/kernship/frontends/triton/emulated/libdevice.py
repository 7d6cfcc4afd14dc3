"""NumPy versions of libdevice's functions, and of the PTX instructions that kernels inline.

Results are correctly rounded, or nearly so. The GPU's may differ from them in the last few bits.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ....errors import UnsupportedError
from .values import NumpyArray, flushed, to_integer, unsigned

type DeviceFunction = Callable[..., Any]

_INT32 = np.iinfo(np.int32)
_libm = ctypes.CDLL("libm.so.6")


def _from_libm(name: str, *types: Any) -> DeviceFunction:
    function = ctypes.CFUNCTYPE(ctypes.c_double, *(types or [ctypes.c_double]))((name, _libm))
    return np.vectorize(function, otypes=[np.float64])


def _from_torch(function: DeviceFunction) -> DeviceFunction:
    def call(x: NumpyArray) -> Any:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return function(torch.from_numpy(np.array(x))).numpy()

    return call


def _infinite_at_infinity(function: DeviceFunction, odd: bool) -> DeviceFunction:
    return lambda x: np.where(np.isinf(x), x if odd else np.inf, function(x))


def fma(x: NumpyArray, y: NumpyArray, z: NumpyArray) -> NumpyArray:
    """x * y + z, with the product held in a wider type."""
    wide = np.longdouble if z.dtype == np.float64 else np.float64
    result: NumpyArray = (x.astype(wide) * y.astype(wide) + z.astype(wide)).astype(z.dtype)
    return result


def high_product(x: NumpyArray, y: NumpyArray) -> NumpyArray:
    """The upper half of the integers' full product."""
    if x.itemsize < 8:
        wide = np.dtype(f"{x.dtype.kind}8")
        result: NumpyArray = (x.astype(wide) * y.astype(wide)) >> (8 * x.itemsize)
    else:
        result = (x.astype(object) * y.astype(object)) >> 64
    return result.astype(x.dtype)


def _round_half_away(x: NumpyArray) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _ilogb(x: NumpyArray) -> Any:
    finite = np.where((x == 0) | np.isnan(x), _INT32.min, np.frexp(x)[1] - 1)
    return np.where(np.isinf(x), _INT32.max, finite)


def _leading_zeros(x: NumpyArray) -> Any:
    bits = unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | (bits >> shift)
    return 8 * x.itemsize - np.bitwise_count(bits)


def _scale_exponent(x: NumpyArray) -> Any:
    """The biased exponent of the least power of two that is not below abs(x), as in ue8m0."""
    bits = unsigned(np.abs(x))
    return np.where(np.isnan(x), 255, np.minimum((bits + 0x7FFFFF) >> 23, 254))


# These get their float operands as float64.
_ROUNDED: dict[str, DeviceFunction] = {
    **{
        name: getattr(np, name)
        for name in [
            *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot", "sqrt", "cbrt"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "exp", "exp2", "expm1", "ldexp"),
            *("log", "log2", "log10", "log1p", "pow", "fmod", "floor", "ceil", "trunc", "rint"),
        ]
    },
    **{name: _from_libm(name) for name in ("j0", "j1", "y0", "y1", "tgamma", "logb")},
    **{name: _from_libm(name, ctypes.c_int, ctypes.c_double) for name in ("jn", "yn")},
    **{name: _from_libm(name, *[ctypes.c_double] * 2) for name in ("remainder", "fdim")},
    **{n: _from_torch(getattr(torch.special, n)) for n in ("erf", "erfc", "erfcx", "erfinv")},
    **{
        f"{kind}{name}_rn": f
        for kind in "fd"
        for name, f in [("add", np.add), ("sub", np.subtract)]
    },
    **{
        f"{kind}{name}_rn": f
        for kind in "fd"
        for name, f in [("mul", np.multiply), ("div", np.divide)]
    },
    **dict.fromkeys(["frcp_rn", "drcp_rn"], np.reciprocal),
    **dict.fromkeys(["fsqrt_rn", "dsqrt_rn"], np.sqrt),
    **dict.fromkeys(["rsqrt", "frsqrt_rn"], lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(["round", "llround"], _round_half_away),
    **dict.fromkeys(["nearbyint", "llrint"], np.rint),
    "cyl_bessel_i0": _infinite_at_infinity(_from_torch(torch.special.i0), odd=False),
    "cyl_bessel_i1": _infinite_at_infinity(_from_torch(torch.special.i1), odd=True),
    "lgamma": _from_torch(torch.lgamma),
    "normcdf": _from_torch(lambda x: torch.erfc(-x * 0.5**0.5) / 2),
    "normcdfinv": _from_torch(torch.special.ndtri),
    "erfcinv": _from_torch(lambda x: -torch.special.ndtri(x / 2) * 0.5**0.5),
    "exp10": lambda x: 10.0**x,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "powi": np.pow,
    "scalbn": np.ldexp,
    "fdivide": np.divide,
    "ilogb": _ilogb,
}
# These get their operands as they are.
_EXACT: dict[str, DeviceFunction] = {
    **dict.fromkeys(["abs", "llabs", "fabs"], np.abs),
    **dict.fromkeys(["isnan", "isnand"], np.isnan),
    **dict.fromkeys(["isinf", "isinfd"], np.isinf),
    **dict.fromkeys(["finite", "isfinited"], np.isfinite),
    **dict.fromkeys(["signbit", "signbitd"], np.signbit),
    **dict.fromkeys(["fma", "fma_rn", "fmaf_rn"], fma),
    **dict.fromkeys(["mulhi", "umulhi", "mul64hi", "umul64hi"], high_product),
    **dict.fromkeys(["popc", "popcll"], lambda x: np.bitwise_count(unsigned(x))),
    **dict.fromkeys(["clz", "clzll"], _leading_zeros),
    **dict.fromkeys(["ffs", "ffsll"], lambda x: 8 * x.itemsize - _leading_zeros(x & -x)),
    **dict.fromkeys(["float_as_int", "float_as_uint", "double_as_longlong"], unsigned),
    **dict.fromkeys(["int_as_float", "uint_as_float"], lambda x: x.view(np.float32)),
    "longlong_as_double": lambda x: x.view(np.float64),
    "copysign": np.copysign,
    "nextafter": np.nextafter,
}
_FLUSHING = {"fma", "fmaf_rn", "nextafter"}  # those of _EXACT that treat subnormals as zero

# By opcode, without ".ftz".
_INSTRUCTIONS: dict[str, DeviceFunction] = {
    "fma.rn.f32": fma,
    "add.rn.f32": np.add,
    "sub.rn.f32": np.subtract,
    "mul.rn.f32": np.multiply,
    "div.rn.f32": np.divide,
    "rcp.approx.f32": np.reciprocal,
    "ex2.approx.f32": np.exp2,
    "lg2.approx.f32": np.log2,
    "tanh.approx.f32": np.tanh,
    "cvt.rp.satfinite.ue8m0x2.f32": lambda x, y: _scale_exponent(x) << 8 | _scale_exponent(y),
}


def call(
    symbol: str, operands: Sequence[NumpyArray], dtype: np.dtype[Any], flush: bool
) -> NumpyArray:
    """The result of the libdevice function `symbol`, such as "__nv_expf".

    With `flush`, float32 subnormals count as zero, as they do under Triton's default options.
    """
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name not in _ROUNDED and name not in _EXACT:
        name = name.removesuffix("f")
    if name not in _ROUNDED and name not in _EXACT:
        raise UnsupportedError(f"the libdevice function {symbol} is not emulated")
    flush = flush and (name in _ROUNDED or name in _FLUSHING)
    if flush:
        operands = [*map(flushed, operands)]
    if name in _EXACT:
        result = _EXACT[name](*operands)
    else:
        wide = (x if x.dtype.kind in "biu" else x.astype(np.float64) for x in operands)
        result = _ROUNDED[name](*wide)
    if result.dtype.kind == "f" and dtype.kind in "iu":
        return to_integer(result, dtype)
    converted: NumpyArray = result.astype(dtype)
    return flushed(converted) if flush else converted


def assembly(text: str, operands: Sequence[NumpyArray], dtype: np.dtype[Any]) -> NumpyArray:
    """The result of inline assembly that is one float32 instruction, which writes to $0."""
    found = re.fullmatch(r"\s*([\w.]+)\s+\$0((?:\s*,\s*(?:\$[1-9]|-?\d+\.\d*))+)\s*;\s*", text)
    function = _INSTRUCTIONS.get(found[1].replace(".ftz", "")) if found else None
    if not found or function is None or any(x.itemsize != 4 for x in operands):
        raise UnsupportedError(f"the inline assembly {text.strip()!r} is not emulated")
    values = [
        operands[int(word[1:]) - 1].view(np.float32) if "$" in word else np.array([word], "f4")
        for word in found[2].replace(",", " ").split()
    ]
    result: NumpyArray = (
        flushed(function(*map(flushed, values))) if ".ftz" in found[1] else function(*values)
    )
    return result.view(dtype) if result.itemsize == dtype.itemsize else result.astype(dtype)
