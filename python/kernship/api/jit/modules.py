"""What `kernship.jit` returns for an `nn.Module`.

It is an instance of a subclass of the module's class, and it has the very same `__dict__` as the
module. So the two share their parameters, submodules, hooks and modes, and PyTorch needs no help
to find those. Only the calls differ.
"""

import copy
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

from ...errors import ArgumentTypeError, refusal
from ...runtime import internals
from .jitted import Jitted, jitted_callable, plain


class _ModuleCall(property):
    """Serves as `__call__`, and gives Python the jitted call without running any Python code."""

    def __call__(self, module: Jitted, /, *args: Any, **kwargs: Any) -> Any:
        """torch.compile calls it as it would a method that it has found on the class."""
        return module._jitted_call(*args, **kwargs)


class JittedModule(Jitted):
    """The first base of a jitted module's class. The second is the plain module's class."""

    __call__ = _ModuleCall(operator.attrgetter("_jitted_call"))

    def __init_subclass__(cls) -> None:
        """Keeps the subclass out of any registry that the module's class has."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` in one of the module's methods makes a plain module."""
        return cls.__bases__[1](*args, **kwargs)

    def __del__(self) -> None:
        """The module's own destructor waits for the plain module, which has the same state."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """A parametrization or a lazy module's first call changes the plain module's class."""
        return type(plain(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(plain(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(plain(self), name, value)
        if name == "__class__":
            vars(object)[name].__set__(self, _class_for(value))
        elif name == "__dict__":
            object.__setattr__(self, name, value)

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
    members = {
        "__slots__": ("_jitted_call",),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        # `DataParallel` makes new replicas for each call, so these are plain modules.
        internals.REPLICATE: lambda self: getattr(plain(self), internals.REPLICATE)(),
    }
    found = _classes.get(id(cls))
    if found is None:
        found = types.new_class(
            cls.__name__, (JittedModule, cls), None, lambda n: n.update(members)
        )
        _classes[id(cls)] = found
    return found
