"""A stand-in for a value that a trace must not depend on."""

import operator
import threading
from collections.abc import Callable, Collection
from typing import Any

from ...symbolic.numbers import SYMBOLIC

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_READS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (bool, int, float, len, iter, hash, format, str, abs, pow)},
    **{n: getattr(operator, n) for n in ("index", "call", "neg")},
    **{n: getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_WRITES = {"append", "appendleft", "extend", "add", "update"}


class Unknown:
    """Raises `on_read()` when it is used in any way other than counting on, or being added to.

    That is on the thread that made it. To any other, which may be using the model, it is `real`.
    If that is a dict, its `known` keys may be used.
    """

    def __init__(
        self, on_read: Callable[[], Exception], real: Any, known: Collection[object] = ()
    ) -> None:
        self._on_read, self._real, self._thread = on_read, real, threading.get_ident()
        self._known = known
        self._appended: list[Any] = []

    def _is_traced(self) -> bool:
        return threading.get_ident() == self._thread

    def _read(self) -> Any:
        if self._is_traced():
            raise self._on_read()
        return self._real

    def __getitem__(self, key: Any) -> Any:
        """What the call itself has appended is known, counted from the end."""
        if type(key) is int and -len(self._appended) <= key < 0 and self._is_traced():
            return self._appended[key]
        return self._read_at(key)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._read_at(key)

    def _read_at(self, key: object) -> Any:
        return self._real if key in self._known else self._read()

    def __setitem__(self, key: object, value: object) -> None:
        if key in self._known or not self._is_traced():
            self._real[key] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # libraries look for such names to tell what they were given
            raise AttributeError(name)
        if name in _WRITES and self._is_traced():
            if name == "append":
                return self._appended.append
            return lambda *_, **__: self._appended.clear()
        if name in ("get", "setdefault") and self._known:
            return lambda key, *default: getattr(self._read_at(key), name)(key, *default)
        return getattr(self._read(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def read(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(read, value))
            return value._read() if isinstance(value, Unknown) else value

        return func(*read(args), **{name: read(value) for name, value in (kwargs or {}).items()})


def _reading(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self._read(), *others)


def _combining(function: Callable[[Any, Any], Any]) -> Callable[[Unknown, Any], Any]:
    def combine(self: Unknown, other: Any) -> Any:
        if self._is_traced() and isinstance(other, (int, float, list, Unknown, *SYMBOLIC)):
            return self
        return function(self._read(), other)

    return combine


for _name, _function in _READS.items():
    setattr(Unknown, f"__{_name}__", _reading(_function))
for _name in _ARITHMETIC:
    _function = getattr(operator, _name)
    setattr(Unknown, f"__{_name}__", _combining(_function))
    setattr(Unknown, f"__r{_name}__", _combining(lambda a, b, swap=_function: swap(b, a)))  # type: ignore[misc]
