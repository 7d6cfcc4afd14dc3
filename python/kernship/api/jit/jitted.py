"""`kernship.jit`."""

import functools
import secrets
import types
from collections.abc import Callable
from typing import Any, cast, overload

import torch

from ... import _native
from ...errors import ArgumentTypeError, Error, refusal
from ...frontends.plugins import as_function
from ...runtime import internals
from ...runtime.op import Op
from ...support import spellings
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

    def __init__(self, wrapper: Callable[..., Any], max_variants: int, strict: bool) -> None:
        self.__name__ = self.__qualname__ = type(wrapper).__name__
        functools.update_wrapper(self, wrapper, updated=())
        self._wrapper, self._max_variants, self._strict = wrapper, max_variants, strict
        self._token = f"{self.__name__}-{secrets.token_hex(8)}"
        by_token[self._token] = self
        self.reset()

    def reset(self) -> None:
        """Forget every variant, and every capture that has failed."""
        self.variants = Variants(self.__name__, self._max_variants, self._strict)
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
        try:
            call = Arguments(self._wrapper, args, kwargs)
        except (Error, RecursionError) as error:
            reason = error if isinstance(error, Error) else refusal("an argument contains itself")
            if self._strict:
                raise reason from None
            self.variants.say(str(reason))
            call = None
        if call is None:
            return self._wrapper(*args, **kwargs)
        if any(map(is_foreign, call.leaves)):
            return foreign.call(self.variants, call)
        if any(isinstance(x, torch.Tensor) and internals.is_fake(x) for x in call.leaves):
            from .operator import call_as_operator

            return call_as_operator(self.variants, call)
        return self.variants.run(call)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A function is copied and pickled by name. A module or a method goes with its object."""
        if isinstance(self._wrapper, types.FunctionType):
            return self.__qualname__
        return _jitted, (self._wrapper, self._max_variants, self._strict)

    def __repr__(self) -> str:
        return f"<kernship.jit {self.__qualname__}, {len(self.ops)} variants>"


# A native subclass whose calls try `_dispatcher` first, and fall back to `Jitted.__call__`.
_WithShortcut = cast(type[Jitted], _native.with_shortcut(Jitted))


def _jitted(wrapper: Callable[..., Any], max_variants: int, strict: bool) -> Jitted:
    return _WithShortcut(wrapper, max_variants, strict)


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
    """
    max_variants = spellings.integer(max_variants, "max_variants", 1)
    if wrapper is None:
        return functools.partial(jit, max_variants=max_variants, strict=strict)
    wrapper = as_function(wrapper)
    is_kernel = hasattr(wrapper, "__getitem__") and not isinstance(wrapper, torch.nn.Module)
    if not callable(wrapper) or is_kernel:
        raise refusal(
            f"kernship.jit takes the function that launches kernels, got {type(wrapper).__name__}",
            kind=ArgumentTypeError,
        )
    return _jitted(wrapper, max_variants, bool(strict))
