"""Compiles a kernel for one signature, once in a process."""

import inspect
import weakref
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from ...errors import CompileError, UnavailableError, refusal
from ..launches import Kernel
from . import internals
from .signatures import TileSignature

_LEAST_COMPILER = (13, 3)  # that knows every architecture from sm_80 on
# cuTile passes over a tileiras from pip unless the other two have the same minor version.
_ADVICE = (
    "run: pip install 'nvidia-cuda-tileiras==13.5.*' 'nvidia-cuda-nvcc==13.5.*' "
    "'nvidia-nvvm==13.5.*'"
)


class TileCompileFailure(Exception):
    """An eager launch would fail in the same way."""


@dataclass(frozen=True)
class TileBinary:
    signature: Any
    kernel: Kernel
    written: frozenset[int]  # positions among the arrays and scalars


# By function, since `replace_hints` makes a new kernel object each time.
_cache = weakref.WeakKeyDictionary[FunctionType, dict[tuple[str, str, int], TileBinary]]()


def compiled(kernel: Any, signature: TileSignature, arch: int) -> TileBinary:
    function = internals.function_of(kernel)
    try:
        release = internals.compiler_release()
    except FileNotFoundError:
        raise refusal(
            f"cuTile finds no tileiras to compile with; {_ADVICE}", kind=UnavailableError
        ) from None
    try:
        named, known = signature.named(function.__name__), _cache.setdefault(function, {})
        key = (named.symbol, internals.hints_of(kernel), arch)
        if key in known and known[key].signature == named:
            return known[key]
        cubin, body, needs_python = internals.compile_kernel(kernel, named, arch)
    except (internals.TileError, TypeError, ValueError, KeyError, OSError) as error:
        problem = f"{function.__name__} does not compile for sm_{arch}: {_diagnostic(error)}"
        if isinstance(error, internals.TileCompilerError) and release < _LEAST_COMPILER:
            found = ".".join(map(str, release))
            raise refusal(
                f"{problem}. tileiras {found} may be too old; {_ADVICE}", kind=CompileError
            ) from None
        raise TileCompileFailure(problem) from error
    if needs_python:
        raise refusal(f"{function.__name__} calls a library that Python must set up on each load")
    binary = Kernel(
        function.__name__, named.symbol, arch, cubin, source=inspect.getsource(function)
    )
    known[key] = TileBinary(named, binary, internals.written_parameters(body, signature.passed))
    return known[key]


def _diagnostic(error: Exception) -> str:
    """In one line, with the place in the kernel."""
    if not isinstance(error, internals.TileError):
        return f"{type(error).__name__}: {error}"
    place = f"{error.loc.filename}:{error.loc.line}: " if error.loc.filename else ""
    return place + " ".join(error.message.split())[:600]
