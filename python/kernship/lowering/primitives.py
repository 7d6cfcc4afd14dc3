"""How `builtin` adds to what Inductor can lower: with decompositions and primitives.

A *decomposition* rewrites an ATen operator in terms of other operators, which Inductor then fuses.
A *primitive* is an operator of our own, written as an ordinary wrapper around Triton kernels.

Both see sizes as SymInts. A Python branch on a size is allowed: it becomes a guard, and the other
side is lowered as a further variant of the op. Each variant costs compile time, so branch rarely.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..frontends.cases import Slots
from ..ir.products import MatrixProduct

type Implementation = Callable[..., Any]
type Launcher = Callable[[Any, tuple[Any, ...], tuple[Any, ...], dict[str, Any]], None]
type ProductDescriber = Callable[[Slots], MatrixProduct]

NAMESPACE = "kernship_lowering"
DECOMPOSITIONS: dict[Any, Implementation] = {}  # by overload; they take precedence over Inductor's
NAMED_DECOMPOSITIONS: dict[str, Implementation] = {}  # of other libraries' operators
PRIMITIVES: dict[str, Implementation] = {}  # the wrapper behind each of NAMESPACE's operators

ONE_PATH = contextvars.ContextVar("one_path", default=False)  # whether this is for `ks.jit`
LIBRARIES = contextvars.ContextVar("libraries", default=False)  # whether cuBLASLt may be called
# Tells whether a condition on sizes holds for every call.
PROVER = contextvars.ContextVar[Callable[[Any], bool]]("prover", default=statically_known_true)
# While an operator is decomposed: whether PyTorch's settings let it round float32 to TF32.
TF32 = contextvars.ContextVar("tf32", default=False)
# While an operator is decomposed: the strides that its first result must have in memory, or None if
# only later operators of the run read that result. It may decide only what is fast.
STORED_STRIDES = contextvars.ContextVar[list[Any] | None]("stored_strides", default=None)

_library = torch.library.Library(NAMESPACE, "DEF")
_launcher = contextvars.ContextVar[Launcher | None]("launcher", default=None)
_multiplier = contextvars.ContextVar[Callable[[ProductDescriber], None]]("multiplier")


class CannotLowerError(Exception):
    """An operator cannot take these arguments. The message completes "<operator> ..."."""


def decomposes(*operators: Any) -> Callable[[Implementation], Implementation]:
    """Register a function as the decomposition of these overloads.

    It must not write in place. It may return NotImplemented to leave a call to Inductor.
    """

    def register(function: Implementation) -> Implementation:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def decomposes_named(name: str) -> Callable[[Implementation], Implementation]:
    """Like `decomposes`, for an operator of a library that may be imported later or never.

    The function must take every call. `supported` lists the operators that a trace lets through.
    """

    def register(function: Implementation) -> Implementation:
        NAMED_DECOMPOSITIONS[name] = function
        return function

    return register


def primitive(wrapper: Implementation) -> Implementation:
    """Make an operator of an annotated wrapper, for decompositions to call.

    The wrapper may allocate with `torch.empty` and its relatives, take views, and call `launch`. It
    must accept any strides, leave its inputs unchanged, and return new contiguous tensors. Called
    with real tensors, the operator simply runs the wrapper.
    """
    name = wrapper.__name__
    _library.define(name + torch.library.infer_schema(wrapper, mutates_args=()))
    _library.impl(name, wrapper, "CompositeExplicitAutograd")

    @functools.wraps(wrapper)
    def shapes_only(*args: Any, **kwargs: Any) -> Any:
        with launching(lambda *_: None, lambda _: None):
            return wrapper(*args, **kwargs)

    torch.library.register_fake(f"{NAMESPACE}::{name}", shapes_only, lib=_library)
    PRIMITIVES[name] = wrapper
    operator: Implementation = getattr(getattr(torch.ops, NAMESPACE), name).default
    return operator


def launch(kernel: Any, grid: tuple[Any, ...], *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](*args, **kwargs)`, for use in a primitive.

    With `preferred=cuda_kernel[grid, block].case(...)`, an op makes that launch instead wherever
    its assumptions hold.
    """
    if launcher := _launcher.get():
        launcher(kernel, grid, args, kwargs)
    else:
        kwargs.pop("preferred", None)
        kernel[grid](*args, **kwargs)


def call_library(describe: ProductDescriber) -> None:
    """Have cuBLASLt compute a product, for use in a primitive if `LIBRARIES` is set."""
    _multiplier.get()(describe)


@contextlib.contextmanager
def launching(launcher: Launcher, multiplier: Callable[[ProductDescriber], None]) -> Iterator[None]:
    """Within the block, `launch` calls `launcher`, and `call_library` calls `multiplier`."""
    tokens = _launcher.set(launcher), _multiplier.set(multiplier)
    try:
        yield
    finally:
        _launcher.reset(tokens[0])
        _multiplier.reset(tokens[1])


def typical(size: Any) -> int:
    """The value of a size in a typical call, with no guard. It may decide only what is fast."""
    return int(size.node.hint) if isinstance(size, torch.SymInt) else int(size)


def settled(size: Any) -> Any:
    """Under `ks.jit` a size as a plain int, since another value only costs another capture there.

    In any other capture, the size itself.
    """
    return int(size) if ONE_PATH.get() else size
