"""Notices which settings of PyTorch, NumPy and Python the traced code reads or changes."""

import contextlib
import decimal
import functools
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ...errors import Site, user_site
from . import internals
from .values import is_constant, same

type Getter = Callable[[], Any]

_GETTER = re.compile(r"_?(get|is)_")
_SETTER = re.compile(r"(_?)set_(.*)")


class ProcessSettings:
    """The settings that one run depends on. Each is known by a function that returns its value."""

    def __init__(self) -> None:
        self.getters: dict[object, tuple[str, Getter]] = {}  # each with a name for messages
        self.asks_autocast = False
        # For each setting that the code sets: its getter, setter, earlier value and line.
        self._set: dict[str, tuple[Getter, Callable[[Any], object], Any, Site]] = {}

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
            cls = value if issubclass(type(value), type) else type(value)
            if issubclass(cls, decimal.Decimal):
                self.depend_on("the decimal context", _decimal_context)
            elif value is np or issubclass(cls, np.ndarray | np.number | np.ufunc):
                self.depend_on("NumPy's handling of errors", internals.numpy_error_handling)

    def on_call(self, function: Any) -> None:
        """The code is about to call one of PyTorch's native functions."""
        name = function.__name__
        if name == internals.PRECISION_GETTER.__name__:
            for which in internals.PRECISIONS:
                self.depend_on("fp32_precision", functools.partial(function, *which), which)
        elif name == internals.PRECISION_SETTER.__name__:
            for which in internals.PRECISIONS:
                getter = functools.partial(internals.PRECISION_GETTER, *which)
                self._on_set(
                    f"{'.'.join(which)}.fp32_precision", getter, functools.partial(function, *which)
                )
        elif name == "get_autocast_dtype":
            for place in ("cuda", "cpu"):
                self.depend_on(name, functools.partial(function, place), (name, place))
        elif _GETTER.match(name):
            self.depend_on(name, function)
        elif (setter := _SETTER.match(name)) and "autocast" not in name:
            for mark, verb in itertools.product(("_", ""), ("get", "is")):
                if twin := internals.native_function(f"{mark}{verb}_{setter[2]}"):
                    self._on_set(setter[2], twin, functools.partial(_set, function))

    def _on_set(self, name: str, getter: Getter, setter: Callable[[Any], object]) -> None:
        # A getter may need arguments, or refuse to answer in some states.
        with contextlib.suppress(TypeError, RuntimeError):
            if name not in self._set and is_constant(value := getter()):
                self._set[name] = (getter, setter, value, user_site())

    def undo(self) -> tuple[str, Site] | None:
        """Put back the settings that the code has left changed. Returns one, with its line."""
        changed = None
        for name, (getter, setter, value, site) in self._set.items():
            # A call that sets a setting does nothing only while the setting has that value.
            self.depend_on(name, getter)
            with contextlib.suppress(RuntimeError):
                if not same(getter(), value):
                    changed = changed or (name, site)
                    setter(value)
        return changed


def _decimal_context() -> tuple[object, ...]:
    now = decimal.getcontext()
    return now.prec, now.rounding, now.Emin, now.Emax, now.capitals, now.clamp, str(now.traps)


def _set(setter: Callable[..., object], value: Any) -> None:
    setter(*value) if isinstance(value, tuple) else setter(value)
