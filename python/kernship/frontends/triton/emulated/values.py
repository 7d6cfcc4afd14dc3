"""Triton's types as NumPy's, and conversions between them that round and saturate as a GPU's do."""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from ....errors import UnsupportedError

type NumpyArray = np.ndarray[Any, Any]

_DTYPES: dict[str, np.dtype[Any]] = {
    "int1": np.dtype(bool),
    **{f"{kind}{n}": np.dtype(f"{kind}{n}") for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"fp{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    # The interpreter itself keeps these as raw integers, on which arithmetic is wrong.
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5": np.dtype(ml_dtypes.float8_e5m2),
}
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def numpy_dtype(triton_type: Any) -> np.dtype[Any]:
    """The dtype that holds the elements of a Triton type."""
    element = triton_type.scalar
    if element.is_ptr():
        return _DTYPES["uint64"]
    if element.name not in _DTYPES:
        raise UnsupportedError(f"the Triton type {element.name} is not emulated")
    return _DTYPES[element.name]


def tensor(data: NumpyArray, triton_type: Any) -> Any:
    return tl.tensor(TensorHandle(data, triton_type.scalar), triton_type)


def block(data: NumpyArray, element: Any) -> Any:
    """A Triton value with the shape of `data`, which is a scalar if `data` has no dimensions."""
    if data.ndim == 0:
        return tensor(data.reshape(1), element)
    return tensor(data, tl.block_type(element, list(data.shape)))


def scalar(type_name: str, value: object) -> Any:
    triton_type = tl.str_to_ty(type_name, None)
    return tensor(np.array([value], numpy_dtype(triton_type)), triton_type)


def from_bytes(type_name: str, data: bytes) -> Any:
    """An interpreter value of the Triton type `type_name`, from its raw bytes."""
    triton_type = tl.str_to_ty(type_name, None)
    return tensor(np.frombuffer(data, numpy_dtype(triton_type)).copy(), triton_type)


def unsigned(data: NumpyArray) -> NumpyArray:
    """The same bits as unsigned integers."""
    return data.view(f"u{data.itemsize}")


def flushed(data: NumpyArray) -> NumpyArray:
    """`data` with each float32 subnormal replaced by a zero of its sign."""
    if data.dtype != np.float32:
        return data
    return np.where(np.abs(data) < _SMALLEST_NORMAL, np.copysign(np.float32(0), data), data)


def to_float(data: NumpyArray, dtype: np.dtype[Any], towards_zero: bool = False) -> NumpyArray:
    if dtype.itemsize == 1:  # the hardware's conversion to fp8 saturates
        limit = float(ml_dtypes.finfo(dtype).max)
        data = np.clip(data.astype(np.float32), -limit, limit)
    elif data.dtype.itemsize == 1 and data.dtype.kind not in "biu":
        data = data.astype(np.float32)
    result = data.astype(dtype)
    if towards_zero:
        away = np.abs(result.astype(np.float64)) > np.abs(data.astype(np.float64))
        result = (unsigned(result) - away).view(dtype)
    return result


def to_integer(data: NumpyArray, dtype: np.dtype[Any]) -> NumpyArray:
    """Truncate floats as PTX's `cvt.rzi` does, which clamps to the integer's range."""
    if dtype.itemsize == 1:  # the compiler converts to 16 bits, and keeps the low byte
        return to_integer(data, np.dtype(f"{dtype.kind}2")).astype(dtype)
    limits, wide = np.iinfo(dtype), np.trunc(data.astype(np.float64))
    above = wide >= float(limits.max + 1)
    result: NumpyArray = np.where(above | ~(wide >= limits.min), limits.min, wide).astype(dtype)
    result[above] = limits.max
    has_64_bits = 8 in (data.itemsize, dtype.itemsize)
    unsigned(result)[np.isnan(wide)] = 1 << (limits.bits - 1) if has_64_bits else 0
    return result
