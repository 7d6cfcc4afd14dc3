"""Follows the user's code as it runs, to learn which Python state it reads and writes."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import logging
import operator
import os
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...errors import Error, Site, UnsupportedError, refusal, user_site
from ...support.patching import Patches
from . import calls, internals, kinds, values
from .calls import Effect
from .changes import Changes
from .code import MUTATORS, facts_of, nested_codes
from .monitor import CallMonitor
from .places import Write
from .settings import TorchSettings
from .snapshot import Snapshot


class StateError(UnsupportedError):
    """The code uses Python state in a way that an op cannot repeat, whatever the sizes are."""


class SideEffectError(StateError):
    """The code has a side effect, which a later call may no longer have."""


_STDLIB, _TORCH = Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parent
# Library code that reads only its own state, or files that do not change.
_SELF_CONTAINED = {"importlib", "inspect.py", "linecache.py", "traceback.py", "warnings.py", "re"}
_SELF_CONTAINED |= {"logging", "platform.py", "sysconfig.py", "typing.py", "site-packages"}
_TORCH_SETTINGS = ("__init__.py", "backends/", "random.py", "cuda/random.py", "nn/")
_TORCH_HELPERS = ("utils/", "amp/", "autograd/function.py")
# These builtins look at an object's class or at one attribute, not at all of its attributes.
_SHALLOW = {"isinstance", "issubclass", "type", "callable", "len", "super", "setattr", "delattr"}
_SHALLOW |= {"bool", "iter", "enumerate", "zip", "list", "tuple", "__init__", "__setattr__"}


@functools.cache
def _library_role(file: str) -> str | None:
    """How library code takes part: "globals" if its own globals matter, "names" if it may read the
    attributes of the user's objects, and None if it reads nothing of the user's."""
    if file.startswith("<frozen "):
        return None if "importlib" in file or "zipimport" in file else "names"
    path = Path(file)
    if path.is_relative_to(_TORCH):
        inner = path.relative_to(_TORCH).as_posix()
        if inner.startswith(_TORCH_SETTINGS):
            return "globals"
        return "names" if inner.startswith(_TORCH_HELPERS) else None
    inside = path.is_relative_to(_STDLIB) and path.relative_to(_STDLIB).parts[0]
    return "names" if inside and inside not in _SELF_CONTAINED else None


@dataclass
class Footprint:
    """What the runs of one capture have shown, to take a snapshot without running the code."""

    actions: dict[Hashable, Callable[[Snapshot], object]] = field(default_factory=dict)
    # The functions of code that we had not reached, by the code's id. Finding them is slow.
    functions: dict[int, list[Any]] = field(default_factory=dict)
    codes: dict[int, types.CodeType] = field(default_factory=dict)  # the user's


@contextlib.contextmanager
def restoring(footprint: Footprint) -> Iterator[None]:
    """Undo what this thread does in the block to the state that the traces reached."""
    with Patches(threading.get_ident()) as patches:
        changes = Changes(patches, lambda _: None)
        changes.codes += footprint.codes.values()
        patches.on_exit(changes.undo)
        for action in footprint.actions.values():
            action(changes.snapshot)
        changes.snapshot.finish()
        yield


class StateWatch:
    """Watches one run. Its `on_event` must be given the events of `sys.setprofile`.

    With `repeatable`, as under `ks.jit`, the run must stand for every later call that a guard lets
    through, so anything that no guard can cover is refused. An export only refuses random values
    and clocks here, and takes the rest of the state as it is now.
    """

    def __init__(self, patches: Patches, footprint: Footprint, repeatable: bool) -> None:
        self._footprint, self.repeatable = footprint, repeatable
        self.changes = Changes(patches, self._unguardable)
        self.snapshot, self.settings = self.changes.snapshot, TorchSettings()
        self.writes: list[Write] = []  # once the run is over; they are then undone
        self.changed_setting: tuple[str, Site] | None = None
        self.inputs: set[int] = set()  # the ids of the fake arguments
        self.on_enable_grad: Callable[[], None] = lambda: None
        self._started: dict[int, dict[str, Any]] = {}  # globals, by the id of the code
        self._nested: set[int] = set()  # the ids of code that the run can make functions of
        self._imports: list[str] = []  # modules that the code names, and that are not loaded yet
        self._seeded = False  # the code has made a generator of random numbers with a seed
        # The frame within which nothing counts, and the changes from before it.
        self._quiet: tuple[types.FrameType, set[Hashable]] | None = None
        self._monitor = CallMonitor(self._on_call)
        environ: Any = type(os.environ)
        special: dict[Any, Callable[[types.FrameType], None]] = {
            environ.__getitem__: self._read_environment,
            environ.__iter__: self._read_environment,
            environ.__len__: self._read_environment,
            environ.__setitem__: self._write_environment,
            environ.__delitem__: self._write_environment,
            logging.Logger.isEnabledFor: self._ask_logger,
            logging.Logger._log: self._log,
            importlib.import_module: self._import_module,
            **dict.fromkeys(internals.ASIDES, self._hush),
            torch.enable_grad.__enter__: lambda _: self.on_enable_grad(),
            torch.set_grad_enabled.__init__: self._set_grad_enabled,
            # The snapshot knows where a module keeps its attributes.
            torch.nn.Module.__getattr__: lambda _: None,
            torch.nn.Module.__setattr__: lambda _: None,
        }
        self._special = {id(function.__code__): handle for function, handle in special.items()}
        patches.on_exit(self._end)

    def _end(self) -> None:
        self._monitor.close()
        self.writes = self.changes.undo()
        self.changed_setting = self.settings.undo()
        self._quiet = None

    def extend(self, key: Hashable, action: Callable[[Snapshot], object]) -> None:
        """Add to the snapshot, in a way that can be repeated on another."""
        self._footprint.actions.setdefault(key, action)
        action(self.snapshot)
        self.snapshot.finish()
        self.changes.hide_stale()

    def _unguardable(self, what: str) -> None:
        if self.repeatable:
            raise refusal(what, kind=StateError)

    # Python functions

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._quiet:
            if event == "return" and frame is self._quiet[0]:
                self.changes.keep(self.changes.slots() - self._quiet[1])
                self._quiet = None
                self._add_imports()
        elif event == "call":
            code = frame.f_code
            if self._started.get(id(code)) is not frame.f_globals:
                self._special.get(id(code), self._start)(frame)
        elif event == "c_call":
            self._on_native_call(frame, argument)

    def _is_watched(self, frame: types.FrameType | None) -> bool:
        return frame is not None and id(frame.f_code) in self._started

    def _start(self, frame: types.FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if values.is_user_code(code, scope):
            self._start_users(frame)
        elif (role := _library_role(code.co_filename)) and (
            self._is_watched(frame.f_back) or self.snapshot.knows(code)
        ):
            self._started[id(code)] = scope
            # A layer's code may call a function that the user has replaced, such as F.linear.
            is_layer = role == "globals" and code.co_name == "forward"
            named = scope if role == "globals" else None
            self.extend(id(code), lambda snapshot: snapshot.start(code, named, is_layer))

    def _start_users(self, frame: types.FrameType) -> None:
        code, scope, facts = frame.f_code, frame.f_globals, facts_of(frame.f_code)
        self._started[id(code)] = scope
        self._footprint.codes[id(code)] = code
        self.changes.codes.append(code)
        self._nested.update(map(id, nested_codes(code)))
        self._monitor.add(code)
        self.extend((id(code), id(scope)), lambda snapshot: snapshot.start(code, scope, True))
        if code.co_freevars and not self.snapshot.knows(code) and id(code) not in self._nested:
            self._find_functions(code)
        if facts.dict_owners:
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            only_own = code.co_argcount and facts.dict_owners == {code.co_varnames[0]}
            cls = type(first) if only_own else object
            self.extend(cls, lambda snapshot: _use_instances(snapshot, cls))
        for name in facts.imports:
            with contextlib.suppress(ImportError):
                parts = importlib.util.resolve_name(name, scope.get("__package__")).split(".")
                self._imports += (".".join(parts[: i + 1]) for i in range(len(parts)))
        self._add_imports()

    def _find_functions(self, code: types.CodeType) -> None:
        """Add the closure of a function that was called through something opaque."""
        found = self._footprint.functions
        if id(code) not in found:
            found[id(code)] = [f for f in gc.get_referrers(code) if type(f) is types.FunctionType]
        if not found[id(code)] and code.co_freevars != ("__class__",):
            self._unguardable(f"the variables that {code.co_qualname} closes over cannot be found")
        for function in found[id(code)]:
            self.extend(id(function), operator.methodcaller("root", function, code.co_name))

    def _add_imports(self) -> None:
        """Add the modules that the code imports. One that it loads has no earlier state."""
        for name in dict.fromkeys(self._imports):
            self.extend(name, functools.partial(_add_module, name))
        self._imports = [name for name in self._imports if name not in sys.modules]

    def _import_module(self, frame: types.FrameType) -> None:
        if self._is_watched(frame.f_back):
            given = frame.f_locals
            with contextlib.suppress(ImportError, AttributeError):
                self._imports.append(importlib.util.resolve_name(given["name"], given["package"]))
            self._add_imports()

    def _hush(self, frame: types.FrameType) -> None:
        """What happens within this frame, such as an import, is not the traced code's doing."""
        self._quiet = frame, self.changes.slots()

    def _is_for_user(self, frame: types.FrameType | None) -> bool:
        """Whether the user's code has called this function of Python's, through any others."""
        while frame and not self._is_watched(frame) and _is_stdlib(frame.f_code.co_filename):
            frame = frame.f_back
        return self._is_watched(frame)

    def _read_environment(self, frame: types.FrameType) -> None:
        if self._is_for_user(frame):
            if frame.f_code.co_argcount == 1:  # compilers set variables during a capture
                self._unguardable("this goes through the whole environment")
            elif isinstance(key := frame.f_locals["key"], str | bytes):
                keys = [os.fsencode(key)]
                table = self.snapshot.keys_of(internals.ENVIRONMENT, keys, "the environment's ")
                table.read.library = True  # an export leaves its changes to it in place

    def _write_environment(self, frame: types.FrameType) -> None:
        self._read_environment(frame)
        given = frame.f_locals
        differs = given["self"].get(given["key"]) != given.get("value")
        if differs and self.repeatable and self._is_for_user(frame):
            raise refusal("this changes the environment", kind=SideEffectError)

    def _ask_logger(self, frame: types.FrameType) -> None:
        if self._is_for_user(frame):
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            ask = functools.partial(logger.isEnabledFor, level)
            self.settings.depend_on(f"the level of the logger {logger.name}", ask, (logger, level))

    def _set_grad_enabled(self, frame: types.FrameType) -> None:
        if self._is_watched(frame.f_back) and frame.f_locals["mode"]:
            self.on_enable_grad()

    def _log(self, frame: types.FrameType) -> None:
        if self.repeatable and self._is_for_user(frame):
            raise refusal("this logs a message", kind=SideEffectError)
        self._hush(frame)

    # Native functions

    def _on_native_call(self, frame: types.FrameType, function: Any) -> None:
        """Some Python code is about to call a builtin function or method."""
        name = function.__name__
        if "autocast" in name and not frame.f_globals.get("__name__", "").startswith("kernship."):
            self.settings.asks_autocast = True
        if not self._is_watched(frame):
            return
        module, _, owner = calls.describe(function)
        if module in ("torch", "torch._C"):
            self._on_torch_call(function, owner)
        elif function in (threading.get_ident, os.getpid):
            self.settings.depend_on(name, function)
        else:
            self._check_effect(module, name, owner)

    def _on_torch_call(self, function: Any, owner: object) -> None:
        name = function.__name__
        if isinstance(owner, torch.Generator):
            if name == "initial_seed" and id(owner) in self.snapshot.objects:
                self.settings.depend_on(name, function, id(owner))
        elif self.repeatable and not issubclass(type(owner), torch.Tensor):
            self.settings.on_call(function)

    def _check_effect(self, module: str, name: str, owner: object) -> None:
        effect = calls.effect_of(module, name, owner)
        if effect is Effect.RANDOM and self._seeded and self._is_new_generator(owner):
            return
        if effect in (Effect.RANDOM, Effect.CLOCK) or (effect and self.repeatable):
            raise self._effect_error(
                f"{module.lstrip('_')}.{name}".removeprefix("builtins."), effect
            )

    def _effect_error(self, name: str, effect: Any) -> Error:
        advice = (
            "" if self.repeatable else ", and an export would keep this one; pass it as an input"
        )
        kind = SideEffectError if effect is Effect.OUTSIDE else StateError
        return refusal(f"this calls {name}, which {effect.value}{advice}", kind=kind)

    def _is_new_generator(self, owner: object) -> bool:
        shared = (random.random.__self__, sys.modules["numpy"].random.rand.__self__)  # type: ignore[attr-defined]
        is_old = id(owner) in self.snapshot.objects or any(owner is other for other in shared)
        return owner is not None and not is_old

    def _on_call(self, code: types.CodeType, offset: int, function: Any, first: object) -> None:
        """The user's code is about to call anything at all. `first` is the first argument."""
        if self._quiet or sys.getprofile() is None or values.is_user_function(function):
            return
        module, name, owner = calls.describe(function)
        if module.startswith(("random", "numpy.random")) and name in _GENERATORS:
            if first is None or first is sys.monitoring.MISSING:
                raise self._effect_error(f"{name} with no seed", Effect.RANDOM)
            self._seeded = True
            return
        is_method = type(function) is types.MethodDescriptorType or _is_method_of(function, first)
        self._check_effect(module, name, first if is_method else owner)
        if self.repeatable and calls.is_unknown(function, module):
            raise self._effect_error(name, Effect.UNKNOWN)
        for value in (first, owner):
            if variable := self.snapshot.variables.get(id(value)):
                variable.touched_at = user_site() if name in MUTATORS else variable.touched_at
        if function is globals:
            self.snapshot.use_whole(self.snapshot.keys_of(self._started[id(code)], (), ""))
            self.snapshot.finish()
        elif function is id and id(first) in self.inputs:
            self._unguardable("this takes the id of an argument")
        elif read := self.snapshot.objects.get(id(first)):
            self._passed_to_library(read, module, name, offset in facts_of(code).literal_calls)

    def _passed_to_library(self, read: Any, module: str, name: str, literal: bool) -> None:
        """An object of the snapshot is passed to code that may look at it in ways we cannot see."""
        value = read.value
        if module == "builtins" and name == "next" and not read.library:
            raise refusal(f"this uses up the iterator {read.label}", kind=StateError)
        if module == "builtins" and name in ("id", "hash"):
            kinds.require_identity(self.snapshot, read)
        elif module in _COPIERS:
            self.extend((id(value), "deep"), lambda snapshot: _use_deeply(snapshot, value))
        elif literal and name in ("getattr", "hasattr"):
            pass  # the name is among the code's strings
        elif module in ("builtins", "operator", "_operator", "inspect") and name not in _SHALLOW:
            self.extend(id(value), lambda snapshot: snapshot.use_attributes(value))


_GENERATORS = {"Random", "RandomState", "default_rng", "Generator", "SeedSequence", "PCG64"}
_GENERATORS |= {"MT19937", "Philox"}
_COPIERS = {"copy", "dataclasses", "pickle", "_pickle", "json", "pprint"}


def _is_stdlib(file: str) -> bool:
    return file.startswith("<frozen ") or _in_stdlib(file)


@functools.cache
def _in_stdlib(file: str) -> bool:
    return Path(file).is_relative_to(_STDLIB) and "site-packages" not in Path(file).parts


def _is_method_of(function: Any, first: object) -> bool:
    return getattr(type(first), getattr(function, "__name__", ""), None) is function


def _add_module(name: str, snapshot: Snapshot) -> None:
    table = snapshot.keys_of(sys.modules, [name], "")
    table.read.library = True
    if name in sys.modules:
        snapshot.root(sys.modules[name], name)


def _use_instances(snapshot: Snapshot, cls: type) -> None:
    snapshot.all_whole.add(cls)
    for read in [*snapshot.objects.values()]:
        if issubclass(type(read.value), cls) and not issubclass(type(read.value), torch.Tensor):
            snapshot.use_attributes(read.value)


def _use_deeply(snapshot: Snapshot, value: object) -> None:
    for part in values.parts(value):
        snapshot.finish()
        snapshot.use_attributes(part)
