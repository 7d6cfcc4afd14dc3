"""What `kernship.jit` returns for an `nn.Module`.

It is an instance of a subclass of the module's class, and it has the very same `__dict__` as the
module. So the two share their parameters, submodules, hooks and modes, and PyTorch needs no help
to find those. Only the calls differ. That subclass passes changes on to the module's class.
"""

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from ...errors import ArgumentTypeError, refusal
from ...runtime import internals
from .jitted import Jitted, jitted_callable, plain


class _ModuleCall(property):
    """The `__call__` that torch.compile sees. Python takes the slot itself, which is faster."""

    def __call__(self, module: Jitted, /, *args: Any, **kwargs: Any) -> Any:
        """torch.compile calls it as it would a method that it has found on the class."""
        return module._jitted_call(*args, **kwargs)


class _ClassMirror(type):
    """Makes `type(jitted)` stand for the plain module's class, which is the one that calls use."""

    def __new__(cls, name: str, bases: tuple[type, ...], *args: Any, **kwargs: Any) -> Any:
        """A subclass is one of the plain class."""
        plain_bases = (_plain_class(b) if isinstance(b, _ClassMirror) else b for b in bases)
        return type(name, tuple(plain_bases), *args, **kwargs)

    def __getattribute__(cls, name: str) -> Any:
        if name not in _SAVED_BY_PATCHES:
            return super().__getattribute__(name)
        if internals.is_dynamo_working():  # it must find the members of the base
            return {} if name == "__dict__" else getattr(cls.__base__, name)
        return getattr(_plain_class(cls), name)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(_plain_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(_plain_class(cls), name)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _plain_class(cls))


# Code that patches a class reads these first, to call them or to put them back.
_SAVED_BY_PATCHES = {"__dict__", "__call__", "__getattr__", "__setattr__", "__repr__"}


class JittedModule(Jitted):
    """Comes before the plain module's class among the bases of a jitted module's."""

    def __init_subclass__(cls) -> None:
        """Keeps the subclass out of any registry that the module's class has."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` in one of the module's methods makes a plain module."""
        return _plain_class(cls)(*args, **kwargs)

    def __del__(self) -> None:
        """The module's own destructor waits for the plain module, which has the same state."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """A parametrization or a lazy module's first call changes the plain module's class."""
        return type(plain(self))

    def _look_up(self, name: str) -> Any:
        """Nothing tells us when the plain module gets another class or `__dict__`."""
        get = object.__getattribute__
        module = get(self, "_jitted_call")._wrapper
        if _plain_class(type(self)) is not type(module):
            vars(object)["__class__"].__set__(self, _class_for(type(module)))
        if get(self, "__dict__") is not vars(module):
            object.__setattr__(self, "__dict__", vars(module))
        return super().__getattribute__(name)

    # torch.compile would step into a plain function here, and could not follow it.
    __getattribute__: Any = functools.partialmethod(_look_up)
    del _look_up

    def __getattr__(self, name: str) -> Any:
        return getattr(plain(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(plain(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(plain(self), name)

    # A hook is given the plain module, and may look for it among those of `named_modules()`.
    def __eq__(self, other: object) -> Any:
        return plain(self) == (plain(other) if isinstance(other, JittedModule) else other)

    def __hash__(self) -> int:
        return hash(plain(self))

    def __repr__(self) -> str:
        return repr(plain(self))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return jitted_module, (plain(self), *self._jitted_call._options)

    def __copy__(self) -> Jitted:
        return jitted_module(copy.copy(plain(self)), *self._jitted_call._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        return jitted_module(copy.deepcopy(plain(self), memo), *self._jitted_call._options)


# By the id of the module's class, which each of these keeps alive.
_classes = weakref.WeakValueDictionary[int, type[JittedModule]]()


def jitted_module(module: Callable[..., Any], max_variants: int, strict: bool) -> Jitted:
    try:
        made = object.__new__(_class_for(type(module)))
    except TypeError:
        raise refusal(
            f"{type(module).__name__} is also of a built-in class, whose contents a jitted module "
            "cannot share. Put kernship.jit on its forward",
            kind=ArgumentTypeError,
        ) from None
    object.__setattr__(made, "__dict__", vars(module))
    object.__setattr__(made, "_jitted_call", jitted_callable(module, max_variants, strict))
    return made


def _class_for(cls: type) -> type[JittedModule]:
    found = _classes.get(id(cls))
    if found is None:
        found = _classes[id(cls)] = _new_class(cls)
    return found


def _new_class(cls: type) -> Any:
    """A mirror hides its own members, so a base holds those that others must find."""
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {
        **names,
        "__slots__": ("_jitted_call",),
        # `DataParallel` makes new replicas for each call, so these are plain modules.
        internals.REPLICATE: lambda self: getattr(plain(self), internals.REPLICATE)(),
    }
    base: Any = types.new_class(
        cls.__name__, (JittedModule, cls), None, lambda n: n.update(members)
    )
    base.__call__ = _ModuleCall(base._jitted_call.__get__)
    own = {**names, "__slots__": (), "__call__": base._jitted_call}
    return type.__new__(_mirror_for(type(cls)), cls.__name__, (base,), own)


@functools.cache
def _mirror_for(metaclass: type) -> type:
    return type(metaclass.__name__, (_ClassMirror, metaclass), {})


def _plain_class(jitted_class: type) -> type:
    return jitted_class.__bases__[0].__bases__[1]
