"""Notices which settings of PyTorch, NumPy and Python the traced code reads or changes."""

import abc
import contextlib
import decimal
import functools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch

from ..._native import Fetch
from ...errors import user_site
from . import internals
from .places import Holder, Read, Write
from .values import is_constant, same

type Getter = Callable[[], Any]

_GETTER = re.compile(r"_?(get|is)_")
_SETTER = re.compile(r"(?:_|_cuda_|_cudnn_)?set_(.*)")


class Setting(Holder):
    """One of PyTorch's settings, with the value that it has now as `before`."""

    def __init__(self, name: str, get: Getter, put: Callable[[Any], object]) -> None:
        super().__init__(
            Read(None, Fetch.Held, None, None, f"PyTorch's setting {name}"), name, get, put
        )


class ProcessSettings:
    """The settings that one run depends on. Each is known by a function that returns its value."""

    def __init__(self) -> None:
        self.getters: dict[object, tuple[str, Getter]] = {}  # each with a name for messages
        self.asks_autocast = False
        self.writes: list[Write] = []  # the settings that the code had left changed, after `undo`
        self._set: dict[Hashable, Setting] = {}  # those that the code sets, by name
        self._subclass_tests: dict[tuple[int, int], tuple[type, type]] = {}  # by the classes' ids

    def depend_on(self, label: str, getter: Getter, key: object = None) -> None:
        self.getters.setdefault(label if key is None else key, (label, getter))

    def depend_on_operators(self) -> None:
        """Add the settings that decide how PyTorch's own operators compute."""
        for getter in (torch.get_default_dtype, *internals.OPERATOR_SETTINGS):
            self.depend_on(getter.__name__, getter)

    def depend_on_modes(self) -> None:
        """Add PyTorch's function and dispatch modes, which see even calls that only make views."""
        for count in internals.MODE_COUNTS:
            self.depend_on("PyTorch's modes", count, count)
        if any(count() for count in internals.MODE_COUNTS):
            self.depend_on("the kind of PyTorch's modes", lambda: internals.foreign_mode() is None)
            self.depend_on("the default device", torch.get_default_device)

    def depend_on_arithmetic(self, used: Iterable[object]) -> None:
        """Add the settings that arithmetic reads, if these values can lead to such arithmetic."""
        for value in used:
            cls: Any = value if issubclass(type(value), type) else type(value)
            if issubclass(cls, decimal.Decimal):
                self.depend_on("the decimal context", _decimal_context)
            elif value is np or issubclass(cls, np.ndarray | np.number | np.ufunc):
                self.depend_on("NumPy's handling of errors", internals.numpy_error_handling)

    def depend_on_subclass(self, cls: type, abstract: type) -> None:
        """Add whether a class counts as an abstract one, which registering it would change."""
        label, tests = "what is registered with abstract classes", self._subclass_tests
        if not isinstance(cls, type) or any("__class__" in vars(base) for base in cls.__mro__[:-1]):
            self.depend_on(label, abc.get_cache_token, abc)  # it may pass for any other class
            return
        tests[id(cls), id(abstract)] = cls, abstract
        # Any import may register something, so the tests are then repeated. Else no Python runs.
        repeat = functools.lru_cache(1)(lambda _: tuple(issubclass(*t) for t in tests.values()))
        self.depend_on(label, map(repeat, iter(abc.get_cache_token, None)).__next__)

    def on_call(self, function: Any) -> None:
        """The code is about to call one of PyTorch's native functions."""
        name = function.__name__
        if name == internals.PRECISION_GETTER.__name__:
            for which in internals.PRECISIONS:
                self.depend_on("fp32_precision", functools.partial(function, *which), which)
        elif name == internals.PRECISION_SETTER.__name__:
            self._on_set_precisions()
        elif name == "get_autocast_dtype":
            for place in ("cuda", "cpu"):
                self.depend_on(name, functools.partial(function, place), (name, place))
        elif _GETTER.match(name):
            self.depend_on(name, function)
        elif (setter := _SETTER.match(name)) and "autocast" not in name:
            for getter in internals.getters_for(name):
                self._on_set(setter[1], getter, functools.partial(_set, function))
            if "tf32" in name or "precision" in name:  # the older names for the same settings
                self._on_set_precisions()

    def _on_set_precisions(self) -> None:
        for which in internals.PRECISIONS:
            getter = functools.partial(internals.PRECISION_GETTER, *which)
            setter = functools.partial(internals.PRECISION_SETTER, *which)
            self._on_set(f"{'.'.join(which)}.fp32_precision", getter, setter)

    def _on_set(self, name: str, getter: Getter, setter: Callable[[Any], object]) -> None:
        # A getter may need arguments, or refuse to answer in some states.
        with contextlib.suppress(TypeError, RuntimeError):
            if name not in self._set and is_constant(getter()):
                self._set[name] = setting = Setting(name, getter, setter)
                setting.touched_at = user_site()

    def expect(self, setting: Setting) -> None:
        """A setting that another run has left changed may be set in this one, unseen."""
        self._on_set(str(setting.identity), setting.get, functools.partial(setting.put, None))

    def undo(self) -> None:
        """Put back the settings that the code has left changed."""
        for name, setting in self._set.items():
            # A call that sets a setting does nothing only while the setting has that value.
            self.depend_on(str(name), setting.get)
            if not same(now := _value(setting), setting.before):
                self.writes.append(Write(setting, None, setting.before, now, setting.touched_at))
        # Setting one may change others, so each is read again.
        for setting in self._set.values() if self.writes else ():
            if not same(_value(setting), setting.before):
                setting.put(None, setting.before)


def _value(setting: Setting) -> Any:
    """None if PyTorch will not say, as when the old and the new settings for TF32 disagree."""
    try:
        return setting.get()
    except RuntimeError:
        return None


def _decimal_context() -> tuple[object, ...]:
    now = decimal.getcontext()
    return now.prec, now.rounding, now.Emin, now.Emax, now.capitals, now.clamp, str(now.traps)


def _set(setter: Callable[..., object], value: Any) -> None:
    setter(*value) if isinstance(value, tuple) else setter(value)
