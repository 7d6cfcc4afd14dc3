"""The operations of Triton's IR that its interpreter lacks, or computes otherwise than a GPU."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ....emulation import ROUND_FOR_TF32_PRODUCT
from ....errors import ExecutionError, UnsupportedError
from . import libdevice
from .values import NumpyArray, numpy_dtype, to_float, to_integer, unsigned

type BinaryFunction = Callable[[NumpyArray, NumpyArray], Any]

_ir, _memory = interpreter._ir, interpreter._interpreter
_ATOMICS: dict[str, BinaryFunction] = {
    **dict.fromkeys(["ADD", "FADD"], np.add),
    **dict.fromkeys(["MAX", "UMAX"], np.maximum),
    **dict.fromkeys(["MIN", "UMIN"], np.minimum),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": lambda _, new: new,
}


def _ordering_zeros(function: BinaryFunction, larger: bool) -> BinaryFunction:
    """Make a minimum or maximum of floats take -0.0 to be less than 0.0."""
    merge = np.bitwise_and if larger else np.bitwise_or
    return lambda a, b: np.where(
        a == b, merge(unsigned(a), unsigned(b)).view(a.dtype), function(a, b)
    )


def _remainder(a: NumpyArray, b: NumpyArray) -> Any:
    """Triton's % of floats. It goes by a rounded quotient, so it is not exact as fmod is."""
    if a.itemsize < 4:
        return _remainder(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)
    return np.where(np.isinf(b), a, libdevice.fma(-np.trunc(a / b), b, a))


def _shift_right(kind: str) -> BinaryFunction:
    def shift(a: NumpyArray, b: NumpyArray) -> Any:
        dtype = f"{kind}{a.itemsize}"
        return (a.view(dtype) >> b.view(dtype)).view(a.dtype)

    return shift


def _binary(function: BinaryFunction) -> Callable[..., Any]:
    return lambda self, a, b: self.binary_op(a, b, function)


def _in_libdevice(name: str) -> Callable[..., Any]:
    return lambda self, x: self.create_extern_elementwise("", "", name, [x], x.dtype, True)


def _integer(element: Any) -> Callable[..., Any]:
    """Makes constants of an integer type. Like the compiler, it keeps a value's low bits."""
    dtype = numpy_dtype(element)
    return lambda _, n: TensorHandle(np.array([int(n) % 2**64], np.uint64).astype(dtype), element)


MAX_NUMBER = _ordering_zeros(np.fmax, larger=True)  # these two ignore a NaN
MIN_NUMBER = _ordering_zeros(np.fmin, larger=False)


class GpuBuilder(interpreter.InterpreterBuilder):
    """Computes each operation at once, where the compiler's builder would add it to the IR."""

    def configure(self, kernel: str, options: Any) -> None:
        """Take on the compiler options, a mapping, of the kernel that runs next."""
        debug = bool(options.get("debug"))
        self._kernel, self._flush = kernel, options.get("enable_reflect_ftz", True)
        self.options = interpreter.InterpreterOptions(
            debug=debug,
            sanitize_overflow=debug and options.get("sanitize_overflow", True),
            allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
        )

    get_int8, get_uint8 = _integer(tl.int8), _integer(tl.uint8)
    get_int16, get_uint16 = _integer(tl.int16), _integer(tl.uint16)
    get_int32, get_uint32 = _integer(tl.int32), _integer(tl.uint32)
    get_int64, get_uint64 = _integer(tl.int64), _integer(tl.uint64)

    def get_bf16(self, value: float) -> Any:
        return self.cast_impl(self.get_fp32(value), tl.bfloat16)

    def get_all_ones_value(self, triton_type: Any) -> Any:
        return TensorHandle(~np.zeros(1, numpy_dtype(triton_type)), triton_type.scalar)

    def cast_impl(self, source: Any, to: Any, rounding: object = None) -> Any:
        data, dtype = source.data, numpy_dtype(to)
        if to.scalar.is_floating():
            data = to_float(data, dtype, towards_zero=rounding == _ir.ROUNDING_MODE.RTZ)
        else:
            data = data.astype(dtype) if data.dtype.kind in "biu" else to_integer(data, dtype)
        return TensorHandle(data, to.scalar)

    create_fp_to_fp = cast_impl

    def binary_op(self, a: Any, b: Any, function: BinaryFunction) -> Any:
        x, y = a.data, b.data
        if x.dtype == bool:  # int1 wraps round like any integer, where NumPy's bool saturates
            return TensorHandle((function(x.view("u1"), y.view("u1")) & 1).astype(bool), tl.int1)
        result = function(x, y)
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        return TensorHandle(result.astype(x.dtype, copy=False), a.dtype.scalar)

    create_maxnumf, create_minnumf = _binary(MAX_NUMBER), _binary(MIN_NUMBER)
    create_maximumf = _binary(_ordering_zeros(np.maximum, larger=True))
    create_minimumf = _binary(_ordering_zeros(np.minimum, larger=False))
    create_frem = _binary(_remainder)
    create_idiv = _binary(lambda a, b: (a - np.fmod(a, b)) // b)
    create_ashr, create_lshr = _binary(_shift_right("i")), _binary(_shift_right("u"))
    create_umulhi = _binary(lambda a, b: libdevice.high_product(unsigned(a), unsigned(b)))

    # The compiler turns these into calls of libdevice.
    create_floor, create_ceil = _in_libdevice("floor"), _in_libdevice("ceil")
    create_sqrt, create_rsqrt = _in_libdevice("sqrt"), _in_libdevice("rsqrt")
    create_log, create_log2 = _in_libdevice("log"), _in_libdevice("log2")
    create_exp2, create_erf = _in_libdevice("exp2"), _in_libdevice("erf")

    def create_clampf(self, x: Any, low: Any, high: Any, propagate_nan: object) -> Any:
        if propagate_nan == _ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(x, low), high)
        return self.create_minimumf(self.create_maximumf(x, low), high)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return TensorHandle(libdevice.fma(x.data, y.data, z.data), z.dtype.scalar)

    def create_dot(self, a: Any, b: Any, total: Any, *_: object) -> Any:
        dtype = total.data.dtype
        data = np.matmul(a.data.astype(dtype), b.data.astype(dtype)) + total.data
        return TensorHandle(data, total.dtype.scalar)

    def create_splat(self, block: Any, value: Any) -> Any:
        data = np.full(block.shape, value.data.flat[0], value.data.dtype)
        return TensorHandle(data, value.dtype.scalar)

    def create_unsplat(self, block: Any) -> Any:
        return TensorHandle(block.data.reshape(1), block.dtype.scalar)

    def create_histogram(self, values: Any, bins: int, mask: Any) -> Any:
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        counts = np.bincount(values.data[counted].astype(np.int64), minlength=bins)
        return TensorHandle(counts.astype(np.int32), tl.int32)

    def create_extern_elementwise(
        self, _name: str, _path: str, symbol: str, operands: Any, result: Any, _pure: bool
    ) -> Any:
        data = libdevice.call(symbol, [x.data for x in operands], numpy_dtype(result), self._flush)
        return TensorHandle(data, result.scalar)

    def create_inline_asm(
        self, text: str, _constraints: str, operands: Any, results: Any, _pure: bool, pack: int
    ) -> Any:
        dtype = numpy_dtype(results[0])
        if text.startswith("griddepcontrol."):  # emulated launches never overlap
            data = np.zeros(1, dtype)
        elif text.startswith("prefetch."):  # and there is no cache
            data = np.zeros(operands[0].data.shape, dtype)
        elif text == ROUND_FOR_TF32_PRODUCT:
            data = operands[0].data
        elif len(results) == pack == 1:
            data = libdevice.assembly(text, [x.data for x in operands], dtype)
        else:
            raise UnsupportedError(f"the inline assembly {text.strip()!r} is not emulated")
        return types.SimpleNamespace(get_result=lambda _: TensorHandle(data, results[0].scalar))

    def create_atomic_rmw(
        self, kind: Any, pointers: Any, values: Any, mask: Any, *_: object
    ) -> Any:
        addresses, new = pointers.data.ravel(), values.data.ravel()
        if kind.name in ("UMAX", "UMIN"):
            new = unsigned(new)
        old = np.zeros_like(new)
        for lanes in _turns(addresses, np.flatnonzero(mask.data)):
            where, all_lanes = addresses[lanes], np.ones(len(lanes), bool)
            old[lanes] = _memory.load(where, all_lanes, old[lanes], old.dtype)
            _memory.store(where, _ATOMICS[kind.name](old[lanes], new[lanes]), all_lanes)
        data = old.view(values.data.dtype).reshape(values.data.shape)
        return TensorHandle(data, values.dtype.scalar)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise ExecutionError(f"a device-side assertion failed in {self._kernel}: {message}")


def _turns(addresses: NumpyArray, lanes: NumpyArray) -> list[NumpyArray]:
    """Split `lanes` into groups, in each of which no address occurs twice."""
    if len(lanes) <= 1:
        return [lanes] if len(lanes) else []
    lanes = lanes[np.argsort(addresses[lanes], kind="stable")]
    ordered = addresses[lanes]
    turn = np.arange(len(lanes)) - np.searchsorted(ordered, ordered)
    ends = np.cumsum(np.bincount(turn))[:-1]
    return np.split(lanes[np.argsort(turn, kind="stable")], ends)
