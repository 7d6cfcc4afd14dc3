"""Runs `triton.language` on Triton's interpreter, and mends what that lacks or gets wrong.

All use of the interpreter's private names is in this file. The interpreter's patches to
triton.language would break a later compilation, so they last for one launch only.
"""

import ast
import contextlib
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

from ...errors import UnsupportedError
from ...support.patching import Patches
from . import internals

# The interpreter keeps these as raw integers, on which arithmetic is wrong, and rounds them badly.
_SMALL_FLOATS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in [
        "abs",
        "acos",
        "asin",
        "atan",
        "atan2",
        "ceil",
        "cos",
        "cosh",
        "exp",
        "exp2",
        "expm1",
        "floor",
        "fmod",
        "isinf",
        "isnan",
        "log",
        "log10",
        "log1p",
        "log2",
        "pow",
        "rint",
        "sin",
        "sinh",
        "sqrt",
        "tan",
        "tanh",
        "trunc",
    ]
} | {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf), "fast_expf": np.exp}

_OPTIONS = interpreter.InterpreterOptions(
    allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
)
_numpy_dtype = interpreter._get_np_dtype
_semantic = interpreter.interpreter_semantic


def _dtype(triton_type: Any) -> Any:
    name = getattr(triton_type.scalar, "name", "")
    return np.dtype(_SMALL_FLOATS[name]) if name in _SMALL_FLOATS else _numpy_dtype(triton_type)


def _tensor(data: Any, triton_type: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, triton_type.scalar), triton_type)


def from_bytes(type_name: str, data: bytes) -> Any:
    """An interpreter value of the Triton type `type_name`, from its raw bytes."""
    triton_type = tl.str_to_ty(type_name, None)
    return _tensor(np.frombuffer(data, _dtype(triton_type)).copy(), triton_type)


def scalar(type_name: str, value: object) -> Any:
    triton_type = tl.str_to_ty(type_name, None)
    return _tensor(np.array([value], _dtype(triton_type)), triton_type)


def descriptor(
    base: Any, sizes: Sequence[int], strides: Sequence[int], block: Sequence[int], nan: bool
) -> Any:
    return _semantic.make_tensor_descriptor(
        base,
        [scalar("i32", size) for size in sizes],
        [*(scalar("i64", stride) for stride in strides[:-1]), tl.constexpr(1)],
        [tl.constexpr(size) for size in block],
        "nan" if nan else "zero",
    )


def enter_program(grid: Sequence[int], position: Sequence[int]) -> None:
    """Set the grid, and the position in it of the program instance that runs next."""
    interpreter.interpreter_builder.set_grid_dim(*grid)
    interpreter.interpreter_builder.set_grid_idx(*position)


def _cast(_: object, source: Any, to: Any, rounding: object = None) -> Any:
    data, dtype = source.data, _dtype(to)
    if to.scalar.is_fp8():  # the hardware's conversion saturates
        limit = float(ml_dtypes.finfo(dtype).max)
        data = np.clip(data.astype(np.float32), -limit, limit)
    result = data.astype(dtype)
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        away = np.abs(result.astype(np.float64)) > np.abs(data.astype(np.float64))
        result = (result.view(f"u{dtype.itemsize}") - away).view(dtype)
    return interpreter.TensorHandle(result, to.scalar)


def _dot(_: object, a: Any, b: Any, total: Any, *__: object) -> Any:
    dtype = total.data.dtype
    data = np.matmul(a.data.astype(dtype), b.data.astype(dtype)) + total.data
    return interpreter.TensorHandle(data, total.dtype.scalar)


def _splat(_: object, block: Any, value: Any) -> Any:
    """Broadcast a scalar to a block, keeping a comparison's result boolean.

    The interpreter labels such a result with the type of the comparison's operands.
    """
    dtype = bool if value.data.dtype == bool else _dtype(value.dtype)
    return interpreter.TensorHandle(
        np.full(block.shape, value.data.flat[0], dtype), value.dtype.scalar
    )


def _loop(*bounds: Any, step: Any = None, **_: object) -> Iterator[Any]:
    """Replaces `range` and `tl.range`, so the counter is a run-time integer as it is on a GPU."""
    given = [bound for bound in (*bounds, step) if bound is not None]
    if step is not None and len(given) == 2:
        given.insert(0, 0)
    wide = any(isinstance(b, tl.tensor) and b.dtype.primitive_bitwidth == 64 for b in given)
    return (scalar("i64" if wide else "i32", count) for count in range(*given))


def _device_function(name: str) -> Callable[..., Any]:
    """A NumPy replacement for the libdevice function `name`."""

    def call(*operands: Any, **_: object) -> Any:
        if name not in _LIBDEVICE:
            raise UnsupportedError(f"libdevice.{name} is not emulated")
        tensors = [_semantic.to_tensor(operand) for operand in operands]
        data = _LIBDEVICE[name](*(tensor.handle.data for tensor in tensors))
        element = tl.int1 if data.dtype == bool else tensors[0].dtype
        shaped = any(tensor.type.is_block() for tensor in tensors)
        result_type = tl.block_type(element, list(data.shape)) if shaped else element
        return _tensor(data.astype(_dtype(element)), result_type)

    return call


def _as_method(function: Any, owner: object, _: object = None) -> Any:
    """Binds methods such as x.sum(), which are @triton.jit functions stored on the tensor class."""
    return types.MethodType(function, owner) if isinstance(owner, tl.tensor) else function


def _python_function(function: Any, frozen: internals.Globals) -> Any:
    """The kernel's source as a plain function, leaving the user's module untouched."""
    tree = interpreter.ASTTransformer().visit(function.parse())
    ast.increment_lineno(ast.fix_missing_locations(tree), function.starting_line_number)
    scope = internals.scope_of(function, frozen)
    for name, value in scope.items():
        if isinstance(value, types.FunctionType):
            home = {"math": tl.math, "core": tl.core, "libdevice": libdevice}
            package, _, module = (value.__module__ or "").rpartition(".")
            if package.startswith("triton.language") and module in home:
                scope[name] = getattr(home[module], value.__name__, value)
    scope |= {"interpreter_semantic": _semantic, "range": _loop}
    exec(compile(tree, function.fn.__code__.co_filename, "exec"), scope)
    return scope[function.fn.__name__]


@contextlib.contextmanager
def interpreting(frozen: internals.Globals) -> Iterator[None]:
    """A context in which calling a @triton.jit function interprets one program instance of it.

    `frozen` holds the values that globals had at compile time, which override their present ones.
    """
    functions: dict[int, Any] = {}

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if id(function) not in functions:
            functions[id(function)] = _python_function(function, frozen)
        return functions[id(function)](*args, **kwargs)

    builder = interpreter.InterpreterBuilder
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        with Patches() as patches:
            patches.set(internals.JITFunction, "__call__", call)
            patches.set(internals.JITFunction, "__get__", _as_method)
            patches.set(interpreter, "_get_np_dtype", _dtype)
            patches.set(builder, "cast_impl", _cast)
            patches.set(builder, "create_fp_to_fp", _cast)
            patches.set(builder, "create_splat", _splat)
            patches.set(builder, "create_dot", _dot)
            patches.set(interpreter.interpreter_builder, "options", _OPTIONS)
            patches.set(builder, "get_bf16", lambda _, value: scalar("bf16", value).handle)
            patches.set(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
            patches.set(tl, "range", _loop)
            for module in (libdevice, cuda_libdevice):
                for name, value in [*vars(module).items()]:
                    if isinstance(value, types.FunctionType):
                        patches.set(module, name, _device_function(name))
            for name in ("gdc_wait", "gdc_launch_dependents"):
                patches.set(tl.extra.cuda, name, lambda: None)
            yield
    finally:
        scope.restore()
