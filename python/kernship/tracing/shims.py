"""Replaces len, int, isinstance, math and the like with versions that keep sizes symbolic.

The replacements (shims) go into the globals of the user's modules as their code starts to run, and
behave like the originals on plain values. The rerun with plain integers checks that they changed
nothing.
"""

import builtins
import contextlib
import dis
import functools
import math
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import is_user_file, refusal
from ..ir.events import Event
from ..support.patching import Patches
from ..symbolic.functions import BitLength, Expr
from ..symbolic.numbers import PLAIN_CLASSES
from . import internals, size_keys, undefined
from .arithmetic import Arithmetic
from .cached_calls import CachedCalls
from .comparisons import Comparisons
from .internals import SYMBOLIC
from .memory import Memory
from .objects import Objects, listed_classes
from .path import TracePath
from .state.code import facts_of
from .state.values import is_user_code
from .state.watch import StateWatch
from .tables import is_table, stand_in


class _LikeBuiltin(type):
    """Metaclass that makes a shim act as its built-in type in isinstance, issubclass and ==."""

    def __instancecheck__(cls, value: object) -> bool:
        return _isinstance(value, cls.__base__)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class _Int(int, metaclass=_LikeBuiltin):
    def __new__(cls, value: Any = 0, *rest: Any, **named: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            undefined.before_rounding(value)
            return torch.sym_int(value)
        return int(value, *rest, **named)


class _Float(float, metaclass=_LikeBuiltin):
    def __new__(cls, value: Any = 0.0) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return torch.sym_float(value)
        return float(value)


def _type_shim(objects: Objects) -> type:
    class _Type(type, metaclass=_LikeBuiltin):
        """Replaces `type`, so that `type(n) is int` holds for a symbolic size, and a fake tensor
        has the class of the real one.

        The result is `_Int` or `_Float` if the calling module currently has that shim installed.
        """

        def __new__(cls, value: Any, *rest: Any, **named: Any) -> Any:
            if rest:
                return type(value, *rest, **named)
            objects.note_class_question(value)
            if isinstance(value, internals.FakeTensor):
                return objects.class_of(value)
            kind = PLAIN_CLASSES.get(type(value), type(value))
            seen = sys._getframe(1).f_globals.get(kind.__name__)
            return seen if seen is _Int or seen is _Float else kind

    return _Type


def _isinstance(value: object, classes: Any) -> bool:
    plain = PLAIN_CLASSES.get(type(value))
    return isinstance(value, classes) or (plain is not None and isinstance(plain(), classes))


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _extreme(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    """Build a replacement for min or max that does not branch on symbolic integers."""

    def extreme(*values: Any, **named: Any) -> Any:
        integers = all(type(value) in (int, torch.SymInt) for value in values)
        if len(values) > 1 and integers and not named:
            return functools.reduce(symbolic, values)
        return plain(*values, **named)

    return extreme


def _range(*bounds: Any) -> Any:
    """Replaces range. Fixes only the number of iterations, and leaves the bounds symbolic."""
    if len(bounds) < 2 or not any(isinstance(bound, torch.SymInt) for bound in bounds):
        return range(*bounds)
    start, stop, step = (*bounds, 1)[:3]
    turns = int(torch.sym_max(0, -((start - stop) // step)))
    return [start + turn * step for turn in range(turns)]


def _math(name: str) -> Callable[..., Any]:
    plain = getattr(math, name)

    def function(value: Any, *rest: Any) -> Any:
        value = bool(value) if isinstance(value, torch.SymBool) else value
        if not any(isinstance(item, SYMBOLIC) for item in (value, *rest)):
            return plain(value, *rest)
        if name == "pow":
            try:
                return torch.sym_float(value) ** torch.sym_float(rest[0])
            except ZeroDivisionError:
                raise ValueError("math domain error") from None
        if rest:  # a logarithm's base
            return function(value) / function(rest[0])
        undefined.before(name, value)
        return internals.float_function(name, torch.sym_float(value))

    return function


_BUILTINS: dict[str, object] = {
    "int": _Int,
    "float": _Float,
    "len": _len,
    "min": _extreme(min, torch.sym_min),
    "max": _extreme(max, torch.sym_max),
    "range": _range,
}
_MATH = {getattr(math, name): _math(name) for name in ("sqrt", "log", "log2", "exp", "pow")}
_MATH_MODULE = types.SimpleNamespace(
    **{k: _MATH.get(v, v) if callable(v) else v for k, v in vars(math).items()}
)


@functools.cache
def _called_builtins(code: types.CodeType) -> frozenset[str]:
    """The builtins with shims that `code` calls, as opposed to merely using them as types."""
    loads = (op for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    called = frozenset(op.argval for op in loads if (op.arg or 0) & 1)
    return called & {*_BUILTINS, "type", "isinstance"}


def _is_user_module(value: object) -> bool:
    file = vars(value).get("__file__") if isinstance(value, types.ModuleType) else None
    return file is not None and is_user_file(file)


class _Watching:
    """Sets the profile hook within a block. It is a class, so that the hook sees few calls."""

    def __init__(self, state: StateWatch, hook: Callable[..., None] | None) -> None:
        self._state, self._hook = state, hook

    def __enter__(self) -> None:
        self._outer = sys.getprofile(), self._state.is_on
        self._state.is_on = self._hook is not None
        sys.setprofile(self._hook)

    def __exit__(self, *_: object) -> None:
        hook, self._state.is_on = self._outer
        sys.setprofile(hook)


class Shims:
    """Installs the shims for one trace.

    A `sys.setprofile` hook sees each of the user's functions start, patches the globals that the
    function uses, and passes all events on to `state`.
    """

    def __init__(
        self,
        path: TracePath,
        patches: Patches,
        state: StateWatch,
        objects: Objects,
        plain_comparisons: set[str],
        memory: Memory,
        events: Sequence[Event],
        admits_fakes: Callable[[], bool],
    ) -> None:
        self._admits_fakes = admits_fakes
        self._path, self._patches, self._state, self._objects = path, patches, state, objects
        self._seen: dict[int, types.CodeType] = {}  # by id, since hashing code is slow
        self._globals: list[tuple[dict[str, Any], str, object]] = []  # those that we have replaced
        self._builtins = {
            **_BUILTINS,
            "type": _type_shim(objects),
            "isinstance": self._isinstance,
        }
        self._reports_class = False
        # Front ends' replacements, by the id of the original function. They are needed where the
        # user has imported that function by name.
        self.aliases: dict[int, object] = {}
        self._comparisons = Comparisons(plain_comparisons)
        self.cached_calls = CachedCalls(path, state, memory, events, self.watching)
        self._arithmetic = Arithmetic(path, self._comparisons)
        if path.symbolic:
            internals.keep_float_order(patches)
            internals.remember_arithmetic(patches, path.environment)
            patches.set(torch.SymInt, "bit_length", lambda n: self._apply(BitLength, n))
            self._arithmetic.install(patches)
            size_keys.allow(patches)
            self._pin_in_text(torch.SymBool)

    def pin_where_cheap(self) -> None:
        """Fix a number's value when the user's code formats it, or uses it as an exponent or shift.

        This is for tracing a single path, where a fixed number costs only another variant.
        Formatted text may be the key of a lookup, and a rerun would take minutes to compute 2 ** (2
        ** 31).
        """
        self._arithmetic.pins_exponents = True
        self._pin_in_text(torch.SymInt)
        self._pin_in_text(torch.SymFloat)

    def _pin_in_text(self, cls: type) -> None:
        def pinning(original: Callable[..., str], name: str) -> Callable[..., str]:
            def method(number: Any, *spec: str) -> str:
                if not is_user_file(sys._getframe(1).f_code.co_filename):
                    return original(number, *spec)
                return str(getattr(self._path.plain(number), name)(*spec))

            return method

        for name in ("__repr__", "__str__", "__format__"):
            self._patches.set(cls, name, pinning(getattr(cls, name), name))

    def _apply(self, function: Callable[[Expr], Expr], number: Any) -> Any:
        return self._path.number(function(self._path.expr(number)))

    def watching(self, on: bool = True) -> contextlib.AbstractContextManager[None]:
        """Turn the profile hook on or off. It is off inside operators, which are not user code."""
        return _Watching(self._state, self._on_event if on else None)

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        self._state.on_event(frame, event, argument)
        if event == "call" and id(code := frame.f_code) not in self._seen:
            self._seen[id(code)] = code
            # Skip a module's top-level code: names that it binds to shims would keep them after
            # the trace.
            if code.co_name != "<module>" and is_user_code(code, frame.f_globals):
                self._install(code, frame.f_globals)

    def _install(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self._replace(scope, code)
        self.cached_calls.replace_held(self._patches)
        self._objects.on_code(code)
        if self._path.symbolic:
            self._comparisons.on_code(code, scope)
        for name in _called_builtins(code):
            is_needed = self._path.symbolic or name in ("type", "isinstance")
            if is_needed and scope.get(name, getattr(builtins, name)) is getattr(builtins, name):
                self._set(scope, name, self._builtins[name])
        for name in facts_of(code).address_functions if self._state.repeatable else ():
            if name not in scope:
                self._set(scope, name, self._reporting(getattr(builtins, name)))
        if (facts_of(code).asks_class or facts_of(code).dict_owners) and not self._reports_class:
            self._reports_class = True
            internals.report_class(self._patches, self._objects.asked_class)

    def _reporting(self, function: Callable[[object], int]) -> object:
        return self._patches.confined(self._state.judge.reporting(function), lambda: function)

    def _isinstance(self, value: object, classes: Any) -> bool:
        self._objects.note_class_question(value, classes)
        if isinstance(value, internals.FakeTensor):
            real = self._objects.class_of(value)
            if internals.FakeTensor in listed_classes(classes):
                return issubclass(real, classes) or self._admits_fakes()
            as_fake = not self._state.repeatable and isinstance(value, classes)
            return as_fake or issubclass(real, classes)
        return _isinstance(value, classes)

    def _set(self, scope: dict[str, Any], name: str, value: object) -> None:
        self._patches.set(scope, name, value)
        self._globals.append((scope, name, value))

    def check_untouched(self) -> None:
        """Refuse code that changes something which we have replaced, since that would be lost."""
        self.cached_calls.check_results_kept()
        for scope, name, value in self._globals:
            if scope.get(name) is not value:
                raise refusal(f"the call assigns to the global {name}, which a trace replaces")

    def _replace(self, scope: dict[str, Any], code: types.CodeType, nested: bool = False) -> None:
        """Patch the globals that `code` names, in `scope` and in user modules that it names."""
        for name in code.co_names:
            value = scope.get(name)
            if id(value) in self.aliases:
                self._set(scope, name, self.aliases[id(value)])
            elif isinstance(value, functools._lru_cache_wrapper):
                self._set(scope, name, self.cached_calls.replacement(value))
            elif self._path.symbolic and is_table(value) and name not in facts_of(code).stores:
                self._set(scope, name, stand_in(value, self._path))
            elif value is math or isinstance(value, types.BuiltinFunctionType):
                if self._path.symbolic and (value is math or value in _MATH):
                    self._set(scope, name, _MATH_MODULE if value is math else _MATH[value])
            elif not nested and _is_user_module(value):
                self._replace(vars(value), code, nested=True)
