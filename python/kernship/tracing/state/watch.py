"""Follows the user's code as it runs, to learn which Python state it reads and writes."""

import abc
import collections
import contextlib
import functools
import gc
import importlib
import importlib.util
import logging
import operator
import os
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..._native import Fetch
from ...errors import Site, refusal, stop_if_refusal_caught
from ...support import interrupts
from ...support.patching import Patches
from . import internals, turns, values
from .changes import Changes
from .code import facts_of, nested_codes
from .errors import SideEffectError, StateError
from .footprint import Footprint
from .judge import CallJudge
from .libraries import holds_settings, is_followed, is_stdlib
from .monitor import CallMonitor
from .places import Write
from .settings import ProcessSettings
from .snapshot import Snapshot


class StateWatch:
    """Watches one run. Its `on_event` must be given the events of `sys.setprofile`.

    With `repeatable`, as under `ks.jit`, the run must stand for every later call that a guard lets
    through, so anything that no guard can cover is refused. An export takes the state as it is
    now, and here refuses only random values, clocks, and using up an iterator or a stream.
    """

    def __init__(self, patches: Patches, footprint: Footprint, repeatable: bool) -> None:
        self._footprint, self.repeatable = footprint, repeatable
        self.changes = Changes(patches, self._unguardable)
        self.changes.aliased, self.bypassed = footprint.aliased, footprint.bypassed
        self.snapshot, self.settings = self.changes.snapshot, ProcessSettings()
        self.writes: list[Write] = []  # once the run is over; they are then undone
        self.judge = CallJudge(self.snapshot, self.settings, self.extend, repeatable)
        self._actions: dict[Hashable, Callable[[Snapshot], object]] = {}  # see `extend`
        self.is_on = False  # False while a compiler or an operator runs
        self.on_enable_grad: Callable[[], None] = lambda: None
        self.inference: list[bool] = []  # the modes of the `inference_mode` blocks that it is in
        self._started: dict[int, dict[str, Any]] = {}  # globals, by the id of the code
        self._unfollowed: dict[int, types.CodeType] = {}  # code whose start never matters, by id
        self._looking_up: set[int] = set()  # the ids of libraries' code that uses getattr
        self._nested: set[int] = set()  # the ids of code that the run can make functions of
        self._imports: list[str] = []  # modules that the code names, and that are not loaded yet
        # The frame within which nothing counts, the earlier changes, and the event that ends it.
        self._quiet: tuple[types.FrameType, set[Hashable], str] | None = None
        self._line_reports: dict[int, Callable[[types.CodeType, int], None]] = {}  # by code's id
        environ = internals.ENVIRONMENT_CLASS
        special: dict[Any, Callable[[types.FrameType], None]] = {
            environ.__getitem__: self._read_environment,
            environ.__iter__: self._read_environment,
            environ.__len__: self._read_environment,
            environ.__setitem__: self._write_environment,
            environ.__delitem__: self._write_environment,
            logging.Logger.isEnabledFor: self._ask_logger,
            logging.Logger.getEffectiveLevel: self._ask_logger,
            logging.Logger.hasHandlers: self._ask_logger,
            logging.getLogger: self._get_logger,
            logging.Logger._log: self._log,
            importlib.import_module: self._import_module,
            internals.RUN_HANDLER: self._hush,
            internals.LOAD_MODULE: self._search_module,
            importlib.util.find_spec: self._search_module,
            internals.FIND_OPERATOR: self._find_operator,
            torch.enable_grad.__enter__: lambda _: self.on_enable_grad(),
            torch.set_grad_enabled.__init__: self._set_grad_enabled,
            torch.inference_mode.__enter__: self._enter_inference,
            torch.inference_mode.__exit__: self._leave_inference,
            internals.SHOW_WARNING: self._show_warning,
            RemovableHandle.__init__: self._change_hooks,
            RemovableHandle.remove: self._change_hooks,
            abc.ABCMeta.__instancecheck__: self._ask_abc,
            abc.ABCMeta.__subclasscheck__: self._ask_abc,
            # The snapshot knows where a module keeps its attributes.
            torch.nn.Module.__getattr__: lambda _: None,
            torch.nn.Module.__setattr__: lambda _: None,
        }
        self._special = {id(function.__code__): handle for function, handle in special.items()}
        self._monitor = CallMonitor(self.changes, self._on_call, self._on_line)
        self.turns = self._monitor.turns
        patches.on_exit(self._end)

    def _end(self) -> None:
        with self._monitor.closing():
            self.judge.release_locks()
            if self.repeatable:
                self.changes.lru_caches.check_repeatable()
            self.changes.lru_caches.drop_unused()
            self.writes = self.changes.undo()
            self.settings.undo()
        self._footprint.settings |= {write.slot: write.place for write in self.settings.writes}
        self._quiet = None

    def extend(self, key: Hashable, action: Callable[[Snapshot], object]) -> None:
        """Add to the snapshot, in a way that can be repeated on another."""
        self._footprint.actions.setdefault(key, action)
        self._actions.setdefault(key, action)
        action(self.snapshot)
        self.snapshot.finish()
        self.changes.kernels.hide_stale()

    def include(self, other: "StateWatch") -> None:
        """Add the state that another run has read. Both must be over."""
        for key, action in other._actions.items():
            if key not in self._actions:
                self._actions[key] = action
                action(self.snapshot)
                self.snapshot.finish()
        # Dicts such as the environment are added as they are read, with no action.
        for table in other.snapshot.tables.values():
            if table.read.parent is None and table.read.fetch is Fetch.Held:
                keys = [read.key for read in table.followed.values()]
                own = self.snapshot.keys_of(
                    table.table, keys, None if table.is_data else table.label_of("")
                )
                own.read.library |= table.read.library
                if table.whole:
                    self.snapshot.use_whole(own)
        self.snapshot.finish()
        self.settings.getters |= other.settings.getters
        self.settings.asks_autocast |= other.settings.asks_autocast

    def _unguardable(self, what: str) -> None:
        if self.repeatable:
            raise refusal(what, kind=StateError)

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        # This runs for every call and return, so it tests here whether there is anything to do.
        if self.turns.is_asked:
            turns.step()
        if self.repeatable and self.snapshot.caches:
            self.changes.lru_caches.note_hits()
        if self._quiet:
            if frame is self._quiet[0] and event in ("return", self._quiet[2]):
                self.changes.keep(self.changes.slots() - self._quiet[1])
                self._quiet = None
                self._add_imports()
        elif event == "call":
            code = frame.f_code
            if (
                id(code) not in self._unfollowed
                and self._started.get(id(code)) is not frame.f_globals
            ):
                self._special.get(id(code), self._start)(frame)
        elif event == "return":
            if self.snapshot.caches or self.snapshot.has_threads:
                self._on_return(frame, argument)
        elif event == "c_call" and argument is os.fork:  # it runs libraries' handlers
            self._hush(frame, "c_return")
        elif event == "c_call":
            self.judge.on_native_call(frame, argument, id(frame.f_code) in self._started)
        if self.turns.is_asked:
            turns.step()

    def _on_return(self, frame: types.FrameType, result: object) -> None:
        self.changes.lru_caches.on_return(frame.f_code, result)
        caller: Any = frame.f_back
        if not (self.snapshot.has_threads and self._is_watched(caller)):
            return
        if caller.f_lineno in facts_of(caller.f_code).assigns:
            self.changes.note_aliases([result], Site(caller.f_code.co_filename, caller.f_lineno))

    def _on_call(self, code: types.CodeType, offset: int, function: Any, first: object) -> None:
        if not self.is_on or self._quiet:
            return
        if id(code) in self._looking_up:
            self.judge.on_library_call(code, offset, function, first)
        else:
            stop_if_refusal_caught()
            if self.repeatable:
                self.changes.lru_caches.note_hits()
            self.judge.on_call(code, self._started[id(code)], offset, function, first)

    def watch_lines(
        self, code: types.CodeType, report: Callable[[types.CodeType, int], None]
    ) -> None:
        """Call `report(code, line)` before each line of this function."""
        self._line_reports[id(code)] = report
        self._monitor.add(code, with_lines=True)

    def _on_line(self, code: types.CodeType, line: int) -> None:
        if report := self._line_reports.get(id(code)):
            report(code, line)
        if self.repeatable and self.snapshot.has_threads:
            self.judge.refuse_counting(code, line)
        facts = facts_of(code)
        if self.snapshot.has_threads and (names := facts.assigns.get(line)):
            self.changes.note_aliases(_variables(code, names), Site(code.co_filename, line))
        if self.repeatable and (names := facts.formatted.get(line)):
            for value in _variables(code, names):
                self.judge.on_text(value)
        if names := facts.fields.get(line):
            self.extend((id(code), line), operator.methodcaller("use_fields", names))

    def _is_watched(self, frame: types.FrameType | None) -> bool:
        return frame is not None and id(frame.f_code) in self._started

    def _start(self, frame: types.FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if values.is_user_code(code, scope):
            self._start_users(frame)
        elif self.repeatable and (choices := internals.operator_choices(frame)):
            for table, keys in choices:
                self.snapshot.keys_of(table, keys, "the custom operator's ").read.library = True
            self.snapshot.finish()
        elif not is_followed(code.co_filename):
            # Generated code belongs to whoever runs it.
            if code.co_filename not in ("<string>", internals.CUSTOM_OPERATORS):
                self._unfollowed[id(code)] = code
        elif self._is_watched(frame.f_back) or self.snapshot.knows(code):
            self._started[id(code)] = scope
            # A layer may call a function that the user has replaced, such as F.linear, and a
            # process group's state is in PyTorch's own objects.
            is_group = scope.get("__name__", "").startswith("torch.distributed")
            as_user = code.co_name == "forward" or is_group
            # An export guards nothing, and needs only the globals that it may have to put back.
            named = scope if self.repeatable or holds_settings(code.co_filename) else None
            self.extend(id(code), lambda snapshot: snapshot.start(code, named, as_user))
            if self.repeatable and {"getattr", "hasattr"} & facts_of(code).globals:
                self._looking_up.add(id(code))
                self._monitor.add(code)

    def _start_users(self, frame: types.FrameType) -> None:
        code, scope, facts = frame.f_code, frame.f_globals, facts_of(frame.f_code)
        self._started[id(code)] = scope
        self._footprint.codes[id(code)] = code
        self.changes.codes.append(code)
        self._nested.update(map(id, nested_codes(code)))
        self._monitor.add(
            code,
            bool((facts.assigns and self.snapshot.has_threads) or facts.fields or facts.formatted),
        )
        self.extend((id(code), id(scope)), lambda snapshot: snapshot.start(code, scope, True))
        if code.co_freevars and not self.snapshot.knows(code) and id(code) not in self._nested:
            self._find_functions(code)
        for name in facts.dict_owners:
            self._use_dict_of(name, frame)
        if facts.gets_any_attribute:
            self.extend(object, operator.methodcaller("use_instances", object))
        for name in facts.imports:
            with contextlib.suppress(ImportError):
                parts = importlib.util.resolve_name(name, scope.get("__package__")).split(".")
                self._imports += (".".join(parts[: i + 1]) for i in range(len(parts)))
        self._add_imports()

    def _use_dict_of(self, name: str, frame: types.FrameType) -> None:
        """The code has `name.__dict__`, which may stand for any object like the one it does now."""
        value = frame.f_locals.get(name, frame.f_globals.get(name))
        if isinstance(value, type | types.ModuleType | types.FunctionType):
            self.extend(id(value), operator.methodcaller("use_attributes", value))
        else:
            cls: Any = object if value is None else type(value)
            self.extend(cls, operator.methodcaller("use_instances", cls))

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

    def _search_module(self, frame: types.FrameType) -> None:
        """A module that is not found now may be once the search path has changed."""
        if self.repeatable and (self._imports or self._is_for_user(frame)):
            self.snapshot.keys_of(vars(sys), (), "sys.").read.library = True
            self.snapshot.keys_of(vars(sys), ["path"], "sys.")
            self.snapshot.finish()
        self._hush(frame)

    def _find_operator(self, frame: types.FrameType) -> None:
        """An operator is looked up for the first time, or does not exist yet."""
        if self.repeatable and self._is_watched(frame.f_back):
            namespace, name = (frame.f_locals[n] for n in frame.f_code.co_varnames[:2])
            ask = functools.partial(hasattr, namespace, name)
            self.settings.depend_on(f"whether the operator {name} exists", ask, (namespace, name))

    def _change_hooks(self, _: types.FrameType) -> None:
        """A hook is about to be added or removed, perhaps one for all modules."""
        self.extend(RemovableHandle, _add_global_hooks)

    def _hush(self, frame: types.FrameType, until: str = "return") -> None:
        """What happens within this frame, such as an import, is not the traced code's doing."""
        self._quiet = frame, self.changes.slots(), until

    def _is_for_user(self, frame: types.FrameType | None) -> bool:
        """Whether the user's code has called this function of Python's, through any others."""
        while frame and not self._is_watched(frame) and is_stdlib(frame.f_code.co_filename):
            frame = frame.f_back
        return self._is_watched(frame)

    def _read_environment(self, frame: types.FrameType) -> None:
        if self._is_for_user(frame):
            if frame.f_code.co_argcount == 1:  # compilers set variables during a capture
                self._unguardable("this goes through the whole environment")
            elif isinstance(key := frame.f_locals["key"], str | bytes):
                keys = [os.fsencode(key)]
                table = self.snapshot.keys_of(internals.ENVIRONMENT, keys, "the environment's ")
                table.read.library = True  # compilers set variables too

    def _write_environment(self, frame: types.FrameType) -> None:
        self._read_environment(frame)
        given = frame.f_locals
        differs = given["self"].get(given["key"]) != given.get("value")
        if differs and self._is_for_user(frame):
            if self.repeatable:
                raise refusal("this changes the environment", kind=SideEffectError)
            self.changes.blame((id(internals.ENVIRONMENT), os.fsencode(given["key"])))

    def _get_logger(self, frame: types.FrameType) -> None:
        if self._is_watched(frame.f_back):
            logger = logging.getLogger(frame.f_locals["name"])
            self.extend(id(logger), operator.methodcaller("root", logger, logger.name))

    def _ask_logger(self, frame: types.FrameType) -> None:
        if self._is_for_user(frame):
            code = frame.f_code
            logger, *given = (frame.f_locals[n] for n in code.co_varnames[: code.co_argcount])
            ask = functools.partial(getattr(logger, code.co_name), *given)
            key = id(logger), code.co_name, *given
            self.settings.depend_on(f"the setup of the logger {logger.name}", ask, key)

    def _ask_abc(self, frame: types.FrameType) -> None:
        abstract, asked = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
        if not values.is_library(abstract.__module__):
            is_class = frame.f_code is abc.ABCMeta.__subclasscheck__.__code__
            self.settings.depend_on_subclass(asked if is_class else type(asked), abstract)

    def _set_grad_enabled(self, frame: types.FrameType) -> None:
        if self._is_watched(frame.f_back):
            # If it changes nothing now, it would in the other mode.
            self.settings.depend_on("is_grad_enabled", torch.is_grad_enabled)
            if frame.f_locals["mode"]:
                self.on_enable_grad()

    def _enter_inference(self, frame: types.FrameType) -> None:
        if self._is_watched(frame.f_back):
            self.inference.append(bool(frame.f_locals["self"].mode))
            if not self.inference[-1]:  # this also turns gradients on
                self.on_enable_grad()

    def _leave_inference(self, frame: types.FrameType) -> None:
        if self._is_watched(frame.f_back):
            del self.inference[-1:]

    def _show_warning(self, frame: types.FrameType) -> None:
        """Leave it to a call in Python to show a warning. One that is filtered out does no harm."""
        if not (self.repeatable and self._is_watched(frame.f_back)):
            self._hush(frame)
            return
        shown, outer = frame.f_locals["msg"], frame.f_back
        while outer:  # make Python forget that it has shown the warning
            if outer.f_code.co_filename == shown.filename:
                for line in ((shown.lineno,), (0,), ()):
                    key = (str(shown.message), shown.category, *line)
                    outer.f_globals.get("__warningregistry__", {}).pop(key, None)
            outer = outer.f_back
        raise refusal(f"this shows a warning: {shown.message}", kind=SideEffectError)

    def _log(self, frame: types.FrameType) -> None:
        if self.repeatable and self._is_for_user(frame):
            raise refusal("this logs a message", kind=SideEffectError)
        self._hush(frame)


def _variables(code: types.CodeType, names: set[str]) -> list[Any]:
    """The values of these variables in the running call of `code`."""
    frame = interrupts.running(code)
    scope = collections.ChainMap(frame.f_locals, frame.f_globals)
    return [scope.get(name) for name in names]


def _add_global_hooks(snapshot: Snapshot) -> None:
    """PyTorch keeps these hooks, but they are the user's state."""
    scope, names = internals.GLOBAL_HOOKS
    snapshot.keys_of(scope, names, "")
    snapshot.finish()
    for hooks in (scope[name] for name in names if isinstance(scope[name], dict)):
        read = snapshot.keys_of(hooks, (), None).read
        read.library, read.label = False, "PyTorch's global hooks"


def _add_module(name: str, snapshot: Snapshot) -> None:
    table = snapshot.keys_of(sys.modules, [name], "")
    table.read.library = True
    snapshot.finish()  # a module that was there already then needs no further step
    if name in sys.modules:
        snapshot.root(sys.modules[name], name)
