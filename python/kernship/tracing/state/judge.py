"""Judges the calls that traced code makes to functions whose insides we cannot follow."""

import _thread
import collections
import itertools
import os
import random
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ...errors import Error, refusal
from ...support.interrupts import outwards, running
from . import calls, kinds, values
from .calls import Effect
from .code import facts_of
from .errors import SideEffectError, StateError
from .lru_entries import entries_of
from .settings import ProcessSettings
from .snapshot import Snapshot
from .steps import require_identity

# These builtins look at an object's class or at one attribute, not at all of its attributes.
_SHALLOW = {"isinstance", "issubclass", "type", "callable", "len", "super", "setattr", "delattr"}
_SHALLOW |= {"bool", "iter", "enumerate", "zip", "list", "tuple", "__init__", "__setattr__"}
_GENERATORS = {"Random", "RandomState", "default_rng", "Generator", "SeedSequence", "PCG64"}
_GENERATORS |= {"MT19937", "Philox"}
_CONSUMING = ("read", "recv", "get_nowait")  # methods of streams, sockets and queues
# An export sets these for its own thread, and puts them back.
_AUTOGRAD = re.compile("grad_enabled|multithreading|view_replay")
_INSPECTORS = {"builtins", "operator", "_operator", "inspect", "typing"}
_COPIERS = {"copy", "dataclasses", "pickle", "_pickle", "json", "pprint"}


class CallJudge:
    """Refuses a call, adds what it reads to the snapshot or the settings, or lets it pass.

    `extend` and `repeatable` are as in `StateWatch`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        settings: ProcessSettings,
        extend: Callable[[Hashable, Callable[[Snapshot], object]], None],
        repeatable: bool,
    ) -> None:
        self._snapshot, self._settings, self._extend = snapshot, settings, extend
        self._repeatable = repeatable
        self.inputs: set[int] = set()  # the ids of the fake arguments
        self._locks: set[_thread.LockType] = set()
        self._seeded = False  # the code has made a generator of random numbers with a seed

    def on_native_call(self, frame: types.FrameType, function: Any, watched: bool) -> None:
        """Some Python code is about to call a builtin function or method."""
        name = function.__name__
        if "autocast" in name and not frame.f_globals.get("__name__", "").startswith("kernship."):
            self._settings.asks_autocast = True
        self._snapshot.has_threads |= name in ("start_new_thread", "start_joinable_thread")
        if not watched:
            return
        module, _, owner = calls.describe(function)
        if module in ("torch", "torch._C"):
            self._on_torch_call(function, owner)
        elif function is warnings.warn:
            self._snapshot.keys_of(vars(warnings), ["filters"], "warnings.").read.library = True
            self._snapshot.finish()
        elif function in (threading.get_ident, os.getpid):
            self._settings.depend_on(name, function)
        else:
            self._check_effect(module, name, owner)
            if self._repeatable and calls.is_getter(module, name, owner):
                self._settings.depend_on(f"{module}.{name}()", function)
            self._on_method(name, owner, values.is_user_code(frame.f_code, frame.f_globals))

    def _on_method(self, name: str, owner: object, by_user: bool) -> None:
        """A native method of `owner` is about to run."""
        read = self._snapshot.objects.get(id(owner))
        if read is None:
            return
        if held := self._snapshot.changed_by(name, owner):
            # Undoing the change later would be too late if another thread has seen it.
            is_queue = isinstance(owner, list | collections.deque) and self._snapshot.has_threads
            if self._repeatable and (is_queue or (by_user and read.library)):
                raise refusal(f"this changes {read.label}", kind=SideEffectError)
            held.touch(name)
        elif (name.startswith(_CONSUMING) or name == "get") and calls.may_change(owner, name):
            raise refusal(f"this uses up what is in {read.label}", kind=StateError)
        elif self._is_hidden_use(name, owner, by_user):
            raise self._effect_error(f"{read.label}.{name}", Effect.UNKNOWN)
        elif by_user and isinstance(owner, _thread.LockType):
            if name == "acquire" and not owner.locked():
                self._locks.add(owner)
            elif name == "release":
                self._locks.discard(owner)

    def _is_hidden_use(self, name: str, owner: object, by_user: bool) -> bool:
        """Whether a call of a native method may depend on what no guard can see in its object."""
        is_frameworks = values.is_framework(values.native_base(type(owner)).__module__)
        return self._repeatable and (by_user or is_frameworks) and calls.may_change(owner, name)

    def refuse_counting(self, code: types.CodeType, line: int) -> None:
        """Refuse to count in a variable that other threads may count in too, since that sticks."""
        for name in facts_of(code).counts.get(line, ()):
            for table in self._snapshot.tables.values():
                if type(table.before.get(name)) in (int, float):
                    raise refusal(f"this changes {table.label_of(name)}", kind=SideEffectError)

    def release_locks(self) -> None:
        """Release the locks that the code took, and that a refusal kept it from releasing."""
        for lock in filter(_thread.LockType.locked, self._locks):
            lock.release()

    def _on_torch_call(self, function: Any, owner: object) -> None:
        name = function.__name__
        if isinstance(owner, torch.Generator):
            if name == "initial_seed" and id(owner) in self._snapshot.objects:
                self._settings.depend_on(name, function, id(owner))
            elif self._repeatable and id(owner) in self._snapshot.objects:
                raise refusal("this sets or reads a generator's state", kind=SideEffectError)
        elif not issubclass(type(owner), torch.Tensor) and (
            self._repeatable or not _AUTOGRAD.search(name)
        ):
            self._settings.on_call(function)

    def _check_effect(self, module: str, name: str, owner: object) -> None:
        effect = calls.effect_of(module, name, owner)
        if effect is Effect.RANDOM and self._seeded and self._is_new_generator(owner):
            return
        if effect in (Effect.RANDOM, Effect.CLOCK) or (effect and self._repeatable):
            raise self._effect_error(
                f"{module.lstrip('_')}.{name}".removeprefix("builtins."), effect
            )

    def _effect_error(self, name: str, effect: Any) -> Error:
        advice = (
            "" if self._repeatable else ", and an export would keep this one; pass it as an input"
        )
        kind = SideEffectError if effect is Effect.OUTSIDE else StateError
        return refusal(f"this calls {name}, which {effect.value}{advice}", kind=kind)

    def _is_new_generator(self, owner: object) -> bool:
        cached = (e[1] for cache, _ in self._snapshot.caches for e in entries_of(cache))
        shared = (random.random.__self__, sys.modules["numpy"].random.rand.__self__)  # type: ignore[attr-defined]
        is_old = id(owner) in self._snapshot.objects or any(
            owner is other for other in (*shared, *cached)
        )
        return owner is not None and not is_old

    def on_call(
        self, code: types.CodeType, scope: dict[str, Any], offset: int, function: Any, first: object
    ) -> None:
        """The user's code is about to call anything at all. `first` is the first argument."""
        if values.is_user_function(function):
            return
        module, name, owner = calls.describe(function)
        if self._repeatable and calls.has_destructor(function):  # each trace would leave one more
            raise refusal(f"this makes a {name}, which has a __del__", kind=SideEffectError)
        if module.startswith(("random", "numpy.random")) and name in _GENERATORS:
            if first is None or first is sys.monitoring.MISSING:
                raise self._effect_error(f"{name} with no seed", Effect.RANDOM)
            self._seeded = True
            return
        if name == "datetime64" and type(first) is str and first in ("now", "today"):
            raise self._effect_error(name, Effect.CLOCK)
        is_method = type(function) is types.MethodDescriptorType or _is_method_of(function, first)
        self._check_effect(module, name, first if is_method else owner)
        if self._repeatable and calls.is_unknown(function, module):
            raise self._effect_error(name, Effect.UNKNOWN)
        # Methods that a binding generator has made do not show up in `on_native_call`.
        is_bound = type(function) is types.MethodType and not hasattr(function, "__code__")
        if (
            is_bound
            and id(owner) in self._snapshot.objects
            and self._is_hidden_use(name, owner, True)
        ):
            raise self._effect_error(name, Effect.UNKNOWN)
        if self._repeatable and _may_see_caller(code, f"{module}.{name}", first):
            raise self._effect_error(f"{module}.{name}", Effect.VARYING)
        if not is_method and (held := self._snapshot.changed_by(name, first)):
            held.touch(f"{module}.{name}")  # as in heapq.heappush(items, x)
        scoped = "catch_warnings" in facts_of(code).names
        if self._repeatable and calls.configures(module, name) and not scoped:
            raise self._effect_error(f"{module}.{name}", Effect.OUTSIDE)
        if name in ("from_numpy", "frombuffer") and id(first) in self._snapshot.objects:
            self._snapshot.unguardable("this makes a tensor of memory that outlives the call")
        if function is globals:
            self._snapshot.use_whole(self._snapshot.keys_of(scope, (), ""))
            self._snapshot.finish()
        elif function is id or function is hash:
            self._on_address(name, first)
        elif name == "__hash__":
            self._on_address("hash", first if owner is None else owner)
        elif id(first) in self.inputs and module == "builtins" and name in ("vars", "dir"):
            self._snapshot.unguardable(f"this takes the {name}() of an argument")
        elif read := self._snapshot.objects.get(id(first)):
            self._passed_to_library(read, module, name, offset in facts_of(code).literal_calls)

    def reporting(self, function: Callable[[object], int]) -> Callable[[object], int]:
        """A stand-in for `id` or `hash`, whose calls by native code we would not see."""

        def call(value: object) -> int:
            self._on_address(function.__name__, value)
            return function(value)

        return call

    def _on_address(self, function: str, value: object) -> None:
        """The code calls `id` or `hash`, and so may depend on which object this is."""
        is_mixed = function != "id" and isinstance(value, tuple | frozenset)
        for part in values.hashed_by_address([value]) if is_mixed else [value]:
            if id(part) in self.inputs:
                self._snapshot.unguardable(f"this takes the {function}() of an argument")
            elif read := self._snapshot.objects.get(id(part)):
                require_identity(self._snapshot, read)

    def on_library_call(
        self, code: types.CodeType, offset: int, function: Any, first: object
    ) -> None:
        """Like `on_call`, for a library's code. A layer may compute its parameters' names."""
        is_lookup = function is getattr or function is hasattr
        is_computed = is_lookup and offset not in facts_of(code).literal_calls
        if is_computed and id(first) in self._snapshot.objects:
            self._extend(id(first), lambda snapshot: snapshot.use_attributes(first))

    def _passed_to_library(self, read: Any, module: str, name: str, literal: bool) -> None:
        """An object of the snapshot is passed to code that may look at it in ways we cannot see."""
        value = read.value
        if module == "builtins" and name == "next" and not read.library:
            raise refusal(f"this uses up the iterator {read.label}", kind=StateError)
        if module in _COPIERS:
            self._extend((id(value), "deep"), lambda snapshot: _use_deeply(snapshot, value))
        elif module == "builtins" and name in ("str", "repr", "format"):
            self.on_text(value)
        elif literal and name in ("getattr", "hasattr"):
            pass  # the name is among the code's strings
        elif module in _INSPECTORS and name not in _SHALLOW:
            if type(value) is types.FunctionType:
                kinds.open_function(self._snapshot, read)
                self._snapshot.use_fields({"__annotations__"})
            self._extend(id(value), lambda snapshot: snapshot.use_attributes(value))

    def on_text(self, value: object) -> None:
        """The code turns a value into text, which may show all its parts, or its address."""
        if read := self._snapshot.objects.get(id(value)):
            if type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__:
                require_identity(self._snapshot, read)
            else:
                self._extend((id(value), "deep"), lambda snapshot: _use_deeply(snapshot, value))


def _may_see_caller(code: types.CodeType, function: str, depth: object) -> bool:
    """Whether this call by `code` may give it a frame from outside the traced function."""
    if function != "sys._getframe" or type(depth) is not int or "f_back" in facts_of(code).names:
        return function in ("sys._getframe", "inspect.currentframe", "inspect.stack")
    frames = outwards(running(code))
    modules = (frame.f_globals.get("__name__", "") for frame in itertools.islice(frames, depth + 1))
    return any(module.startswith("kernship.") for module in modules)


def _is_method_of(function: Any, first: object) -> bool:
    return getattr(type(first), getattr(function, "__name__", ""), None) is function


def _use_deeply(snapshot: Snapshot, value: object) -> None:
    for part in values.parts(value):
        snapshot.finish()
        snapshot.use_attributes(part)
