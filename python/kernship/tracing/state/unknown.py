"""A stand-in for a value that a trace must not depend on."""

from collections.abc import Callable
from typing import Any, NoReturn

from ...symbolic.numbers import SYMBOLIC

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_READS = {"bool", "int", "float", "index", "len", "iter", "getitem", "contains", "call", "hash"}
_READS |= {"eq", "ne", "lt", "le", "gt", "ge", "format", "str", "neg", "abs", "pow", "rpow"}
_WRITES = {"append", "appendleft", "extend", "add", "update"}


class Unknown:
    """Raises `on_read()` when it is used in any way other than counting on, or being added to."""

    def __init__(self, on_read: Callable[[], Exception]) -> None:
        self._on_read = on_read

    def _read(self, *_: object) -> NoReturn:
        raise self._on_read()

    def _combine(self, other: object) -> "Unknown":
        if not isinstance(other, (int, float, list, Unknown, *SYMBOLIC)):
            self._read()
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name in _WRITES:
            return lambda *_, **__: None
        # Libraries look for private names to tell what they were given.
        raise AttributeError(name) if name.startswith("_") else self._on_read()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        given = (*args, *(kwargs or {}).values())
        nested = (item for x in given for item in (x if isinstance(x, list | tuple) else (x,)))
        next(item for item in nested if isinstance(item, Unknown))._read()


for _name in _READS:
    setattr(Unknown, f"__{_name}__", Unknown._read)
for _name in _ARITHMETIC:
    setattr(Unknown, f"__{_name}__", Unknown._combine)
    setattr(Unknown, f"__r{_name}__", Unknown._combine)
