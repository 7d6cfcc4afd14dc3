"""Runs `triton.language` on Triton's interpreter, with the mended parts that are in `emulated`.

All use of the interpreter's private names is here and in that package. The interpreter's patches
to triton.language would break a later compilation, so they last for one launch only.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from ...errors import UnsupportedError
from ...support.patching import Patches
from . import internals
from .emulated import reductions, syntax
from .emulated.builder import GpuBuilder
from .emulated.values import from_bytes, numpy_dtype, scalar

__all__ = ["descriptor", "enter_program", "from_bytes", "interpreting", "scalar"]

_builder = GpuBuilder()
_semantic = TritonSemantic(_builder)
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
)
_PATCHED_MODULES = {module.__name__: module for module in (tl.core, tl.math)}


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
    _builder.set_grid_dim(*grid)
    _builder.set_grid_idx(*position)


def _callee(function: Any) -> Any:
    """What to run for a function that a kernel calls.

    Patches do not reach a builtin that was imported by name or is defined outside Triton's core.
    """
    function = syntax.plain(function)
    module = getattr(function, "__module__", None)
    if module == libdevice.__name__:  # it only declares what each back end defines
        if not hasattr(cuda_libdevice, function.__name__):
            raise UnsupportedError(f"CUDA's libdevice has no {function.__name__}")
        function = getattr(cuda_libdevice, function.__name__)
    if not tl.core.is_builtin(function):
        return function
    patched = getattr(_PATCHED_MODULES.get(module or ""), function.__name__, function)
    return functools.partial(_call_builtin, function) if patched is function else patched


def _call_builtin(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a builtin as the compiler does, with each compile-time value in a constexpr."""

    def wrapped(value: Any) -> Any:
        return tl.constexpr(value) if isinstance(value, int | float | str | None) else value

    named = {name: wrapped(value) for name, value in kwargs.items()}
    return syntax.plain(function(*map(wrapped, args), **named, _semantic=_semantic))


_helpers = syntax.Helpers(_semantic, _callee)


def _as_method(function: Any, owner: object, _: object = None) -> Any:
    """Binds methods such as x.sum(), which are @triton.jit functions stored on the tensor class."""
    return types.MethodType(function, owner) if isinstance(owner, tl.tensor) else function


def _deferring(method: Any) -> Any:
    """Make an operator of constexpr leave a tensor operand to the tensor's reflected operator."""
    return lambda a, b: NotImplemented if isinstance(b, tl.tensor) else method(a, b)


def _python_function(function: Any, frozen: internals.Globals) -> Any:
    """The kernel's source as a plain function, leaving the user's module untouched."""
    scope = syntax.BUILTINS | internals.scope_of(function, frozen) | {syntax.HELPERS: _helpers}
    filename = function.fn.__code__.co_filename
    defined: dict[str, Any] = {}
    exec(syntax.rewritten(function.src, filename, function.starting_line_number), scope, defined)
    return defined.popitem()[1]


@functools.cache
def _replacements() -> list[tuple[Any, str, Any]]:
    """Every attribute that has another value while a kernel runs: its owner, name and value."""
    ours = [
        (interpreter, "interpreter_builder", _builder),
        (interpreter, "interpreter_semantic", _semantic),
        (interpreter, "_get_np_dtype", numpy_dtype),
        (internals.JITFunction, "__get__", _as_method),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (tl, "range", syntax.loop),
        (tl.extra.cuda, "gdc_wait", lambda: None),
        (tl.extra.cuda, "gdc_launch_dependents", lambda: None),
    ]
    operators = {f"__{name}__" for name in _OPERATORS}
    ours += [
        (tl.constexpr, n, _deferring(f)) for n, f in vars(tl.constexpr).items() if n in operators
    ]
    for owner in (tl, tl.core, tl.tensor):
        ours += [(owner, f.__name__, f) for f in (reductions.reduce, reductions.associative_scan)]
    with Patches() as patches:
        patches.set(interpreter, "interpreter_builder", _builder)
        languages = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        scope = interpreter._patch_lang(languages)
        theirs = [(o, name, inspect.getattr_static(o, name)) for o, name, _ in scope._changes]
        scope.restore()
    return [*theirs, *ours]


@contextlib.contextmanager
def interpreting(
    kernel: Any, options: Mapping[str, Any], frozen: internals.Globals
) -> Iterator[None]:
    """A context in which calling a @triton.jit function interprets one program instance of it.

    `options` are the compiler options of the launch of `kernel`. `frozen` holds the values that
    globals had at compile time, which override their present ones.
    """
    functions: dict[int, Any] = {}

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(function) not in functions:
            functions[id(function)] = _python_function(function, frozen)
        return functions[id(function)](*args, **kwargs)

    internals.wait_for_abandoned()
    _builder.configure(kernel.__name__, options)
    with Patches() as patches:
        for replacement in _replacements():
            patches.set(*replacement)
        patches.set(internals.JITFunction, "__call__", call)
        yield
