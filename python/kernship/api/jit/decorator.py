"""`kernship.jit`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, overload

import torch

from ...errors import ArgumentTypeError, refusal
from ...frontends.cuda.kernel import CudaKernel
from ...frontends.plugins import as_function
from ...support import spellings
from .jitted import Jitted, jitted_callable, plain
from .modules import jitted_module

MAX_VARIANTS = 128


@overload
def jit(wrapper: Callable[..., Any], *, max_variants: int = ..., strict: bool = ...) -> Jitted: ...
@overload
def jit(
    *, max_variants: int = ..., strict: bool = ...
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    wrapper: Callable[..., Any] | None = None,
    *,
    max_variants: int = MAX_VARIANTS,
    strict: bool = False,
) -> Any:
    """Decorate a function that launches kernels, so that its calls run from C++ instead of Python.

    The result gives what the plain function gives. A call with new sizes, or after a change to any
    Python state that the function reads, may capture another variant, up to `max_variants`. A call
    that cannot be captured runs as plain Python, and says why once. With `strict`, it raises.

    Given a module, it returns a module that shares all its state with that one.
    """
    max_variants = spellings.integer(max_variants, "max_variants", 1)
    if wrapper is None:
        return functools.partial(jit, max_variants=max_variants, strict=strict)
    wrapper = plain(wrapper) if isinstance(wrapper, Jitted) else as_function(wrapper)
    if not callable(wrapper) or _is_kernel(wrapper):
        raise refusal(
            f"kernship.jit takes the function that launches kernels, got {type(wrapper).__name__}",
            kind=ArgumentTypeError,
        )
    make = jitted_module if isinstance(wrapper, torch.nn.Module) else jitted_callable
    return make(wrapper, max_variants, bool(strict))


def _is_kernel(value: object) -> bool:
    """Whether this has to be given a grid, as in `kernel[grid](...)`."""
    triton = sys.modules.get("triton")
    is_tritons = triton is not None and isinstance(value, triton.KernelInterface)
    return is_tritons or isinstance(value, CudaKernel)
