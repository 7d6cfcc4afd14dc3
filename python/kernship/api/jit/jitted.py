"""`kernship.jit`."""

import functools
import secrets
import types
from collections.abc import Callable
from typing import Any, cast, overload

import torch

from ... import _native
from ...errors import ArgumentError, ArgumentTypeError, refusal
from ...frontends.plugins import as_function
from ...runtime import internals
from ...runtime.op import Op
from . import foreign
from .arguments import Arguments, is_foreign
from .tokens import by_token
from .variants import Variants

MAX_VARIANTS = 128


class Jitted:
    """A function under `kernship.jit`.

    The native dispatcher runs every call that fits a captured variant. Only other calls reach
    `__call__`.
    """

    def __init__(self, wrapper: Callable[..., Any], max_variants: int) -> None:
        self.__name__ = self.__qualname__ = type(wrapper).__name__
        functools.update_wrapper(self, wrapper, updated=())
        self._wrapper, self._max_variants = wrapper, max_variants
        self._token = f"{self.__name__}-{secrets.token_hex(8)}"
        by_token[self._token] = self
        self.reset()

    def reset(self) -> None:
        """Forget every variant, so that the next call is traced with the current Python state."""
        self.variants = Variants(self.__name__, self._max_variants)
        self._dispatcher = self.variants.dispatcher

    @property
    def ops(self) -> list[Op]:
        """The op of each variant so far. Each takes the call's tensors and numbers, in order."""
        return [variant.op for variant in self.variants.captured]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import call_in_graph

            return call_in_graph(self._token, args, kwargs)
        if _native.is_capturing():
            return self._wrapper(*args, **kwargs)
        call = Arguments(self._wrapper, args, kwargs)
        if any(map(is_foreign, call.leaves)):
            return foreign.call(self.variants, call)
        if any(isinstance(x, torch.Tensor) and internals.is_fake(x) for x in call.leaves):
            from .operator import call_as_operator

            return call_as_operator(self.variants, call)
        return self.variants.run(call)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<kernship.jit {self.__qualname__}, {len(self.ops)} variants>"


# A native subclass whose calls try `_dispatcher` first, and fall back to `Jitted.__call__`.
_WithShortcut = cast(type[Jitted], _native.with_shortcut(Jitted))


@overload
def jit(wrapper: Callable[..., Any], *, max_variants: int = ...) -> Jitted: ...
@overload
def jit(*, max_variants: int = ...) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(wrapper: Callable[..., Any] | None = None, *, max_variants: int = MAX_VARIANTS) -> Any:
    """Decorate a function that launches kernels, so that its calls run from C++ instead of Python.

    The function may launch kernels and use PyTorch's operators, except matrix products and
    convolutions. A call that fits no existing variant is traced into a new one. Once there are
    `max_variants`, such calls run the Python function.
    """
    if type(max_variants) is not int or max_variants < 1:
        raise refusal(
            f"max_variants must be a positive integer, got {max_variants!r}", kind=ArgumentError
        )
    if wrapper is None:
        return functools.partial(jit, max_variants=max_variants)
    wrapper = as_function(wrapper)
    if not callable(wrapper) or hasattr(wrapper, "__getitem__"):
        raise refusal(
            f"kernship.jit takes the function that launches kernels, got {type(wrapper).__name__}",
            kind=ArgumentTypeError,
        )
    return _WithShortcut(wrapper, max_variants)
