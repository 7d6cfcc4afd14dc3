"""What `kernship.jit` returns: it takes the calls, and leaves all else to the plain callable."""

import functools
import inspect
import secrets
import types
from collections.abc import Callable
from typing import Any, cast

import torch

from ... import _native
from ...errors import Error, Site, refusal
from ...runtime import internals
from ...runtime.op import Op
from ...support import trees
from . import foreign
from .arguments import Arguments, is_foreign
from .tokens import by_token
from .variants import Variants


class _UnlessTaken:
    """A member of `Jitted` that gives way to the plain callable's attribute of the same name."""

    def __init__(self, member: Any) -> None:
        self._member = member

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: "Jitted | None", owner: type | None = None) -> Any:
        if instance is not None and hasattr(plain(instance), self._name):
            return getattr(plain(instance), self._name)
        return self._member.__get__(instance, owner)


class Jitted:
    """A function, or another callable, under `kernship.jit`.

    The native dispatcher runs every call that fits a captured variant. Only other calls reach
    `__call__`. Attributes are read from the plain callable and written to it.
    """

    _wrapper: Callable[..., Any]
    _options: tuple[int, bool]  # `max_variants` and `strict`
    _token: str
    _variants: Variants
    _suspends: bool

    def __init__(self, wrapper: Callable[..., Any], max_variants: int, strict: bool) -> None:
        self.__name__ = self.__qualname__ = type(wrapper).__name__
        functools.update_wrapper(self, wrapper, updated=())
        code = _suspending_code(wrapper)
        vars(self).update(
            _wrapper=wrapper,
            _options=(max_variants, strict),
            _token=f"{self.__name__}-{secrets.token_hex(8)}",
            _suspends=code is not None,
        )
        if code:  # with this, `inspect` can tell what kind of function it is
            self.__code__ = code
        by_token[self._token] = self
        Jitted.reset(self)

    @property
    def _jitted_call(self) -> "Jitted":
        """The object that takes the calls. A jitted module has a separate one."""
        return self

    @_UnlessTaken
    def reset(self) -> None:
        """Forget every variant, and every capture that has failed."""
        variants = Variants(self._jitted_call.__name__, *self._jitted_call._options)
        vars(self._jitted_call).update(_variants=variants, _dispatcher=variants.dispatcher)

    @_UnlessTaken  # type: ignore[prop-decorator]
    @property
    def ops(self) -> list[Op]:
        """The op of each variant so far. Each takes the call's tensors and numbers, in order."""
        return [variant.op for variant in self._jitted_call._variants.captured]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import call_in_graph

            if self._suspends:
                return self._wrapper(*args, **kwargs)
            return call_in_graph(self._token, args, kwargs)
        if _native.is_capturing() or torch.jit.is_tracing():
            return self._wrapper(*args, **kwargs)
        try:
            if self._suspends:
                raise refusal(
                    "the body of a generator or an async function runs only after its call. "
                    "Put kernship.jit on the functions that it calls",
                    Site(self.__code__.co_filename, self.__code__.co_firstlineno),
                )
            call = Arguments(self._wrapper, args, kwargs)
        except (Error, RecursionError) as error:
            reason = error if isinstance(error, Error) else refusal("an argument contains itself")
            if self._variants.strict:
                raise reason from None
            self._variants.say(str(reason))
            call = None
        if call is None or _has_proxy(call):
            return self._wrapper(*args, **kwargs)
        if any(map(is_foreign, call.leaves)):
            return foreign.call(self._variants, call)
        if any(isinstance(x, torch.Tensor) and internals.is_fake(x) for x in call.leaves):
            from .operator import call_as_operator

            return call_as_operator(self._variants, call)
        return self._variants.run(call)

    def __getattr__(self, name: str) -> Any:
        return (
            getattr(self._wrapper, name) if _is_passed_on(name) else super().__getattribute__(name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_passed_on(name) and name not in vars(self):
            setattr(self._wrapper, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if _is_passed_on(name) and name not in vars(self):
            delattr(self._wrapper, name)
        else:
            super().__delattr__(name)

    def __prepare_scriptable__(self) -> Any:
        """What `torch.jit.script` compiles in this object's place."""
        wrapper = plain(self)
        return getattr(wrapper, "__prepare_scriptable__", lambda: wrapper)()

    def __dir__(self) -> list[str]:
        return sorted({*dir(plain(self)), *vars(self), "ops", "reset"})

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A function is copied and pickled by name. A method goes with its object."""
        if isinstance(self._wrapper, types.FunctionType):
            return self.__qualname__
        return jitted_callable, (self._wrapper, *self._options)

    def __repr__(self) -> str:
        return f"<kernship.jit {self.__qualname__}, {len(self._variants.captured)} variants>"


def plain(jitted: Jitted) -> Any:
    """What was given to `kernship.jit`."""
    return jitted._jitted_call._wrapper


def jitted_callable(wrapper: Callable[..., Any], max_variants: int, strict: bool) -> Jitted:
    defined = {name for base in type(wrapper).__mro__ for name in vars(base)}
    return _native_class(frozenset(defined & _SPECIAL.keys()))(wrapper, max_variants, strict)


def _has_proxy(call: Arguments) -> bool:
    """Whether torch.fx is recording this call. It would record each run of a capture too."""
    given = trees.leaves(call.values, trees.is_custom) if call.objects else ()
    return any(isinstance(value, torch.fx.Proxy) for value in given)


def _bind(self: Jitted, instance: object, owner: type | None = None) -> Any:
    return self if instance is None else types.MethodType(self, instance)


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._wrapper, name)(*args)


# Python looks for these methods on the class. A jitted object has those that the plain one has.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "__get__": _bind,
    **{name: _passing_on(name) for name in ("__len__", "__bool__", "__contains__")},
    **{name: _passing_on(name) for name in ("__iter__", "__reversed__")},
    **{name: _passing_on(name) for name in ("__getitem__", "__setitem__", "__delitem__")},
}


@functools.cache
def _native_class(special: frozenset[str]) -> type[Jitted]:
    """A subclass whose calls try `_dispatcher` first, and fall back to `Jitted.__call__`."""
    base = type("Jitted", (Jitted,), {name: _SPECIAL[name] for name in special})
    return cast(type[Jitted], _native.with_shortcut(base))


def _is_passed_on(name: str) -> bool:
    """Python's special attributes describe the jitted object itself, as for `copy` or `inspect`."""
    return not (name.startswith("__") and name.endswith("__")) or name.endswith("defaults__")


def _suspending_code(function: Any) -> types.CodeType | None:
    """The code of a generator or an async function, if that is what a call would start."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = function.forward if isinstance(function, torch.nn.Module) else function.__call__
    # A decorator may use up a generator within the call, but it leaves a coroutine to the caller.
    for found, flags in (
        (function, inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR),
        (inspect.unwrap(function), inspect.CO_COROUTINE),
    ):
        code: types.CodeType | None = getattr(found, "__code__", None)
        if code and code.co_flags & flags:
            return code
    return None
