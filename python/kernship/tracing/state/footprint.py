"""Lets a run that is not traced, as for tuning, leave the user's Python state as it was."""

import contextlib
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...errors import Site
from ...support.patching import Patches
from .changes import Changes
from .monitor import CallMonitor
from .settings import ProcessSettings
from .snapshot import Snapshot


@dataclass
class Footprint:
    """What the runs of one capture have shown, to take a snapshot without running the code."""

    actions: dict[Hashable, Callable[[Snapshot], object]] = field(default_factory=dict)
    # The functions of code that we had not reached, by the code's id. Finding them is slow.
    functions: dict[int, list[Any]] = field(default_factory=dict)
    codes: dict[int, types.CodeType] = field(default_factory=dict)  # the user's
    aliased: dict[int, Site] = field(default_factory=dict)  # as in `Changes`
    bypassed: set[int] = field(default_factory=set)  # ids of lru_caches that got symbolic sizes
    settings: dict[Hashable, Any] = field(default_factory=dict)  # each `Setting` left changed


@contextlib.contextmanager
def restoring(footprint: Footprint) -> Iterator[None]:
    """Undo what this thread does in the block to the state that the traces reached."""
    with Patches(threading.get_ident()) as patches:
        changes = Changes(patches, lambda _: None)
        changes.codes += footprint.codes.values()
        changes.aliased = footprint.aliased
        settings = ProcessSettings()
        for setting in footprint.settings.values():
            settings.expect(setting)
        patches.on_exit(settings.undo)

        def on_call(_: types.CodeType, __: int, function: Any, first: object) -> None:
            name = getattr(function, "__name__", "")
            bound = type(function) is types.BuiltinMethodType and not function.__module__
            owner = function.__self__ if bound else first
            if held := changes.snapshot.changed_by(name, owner):
                held.touch(name)

        def end() -> None:
            with monitor.closing():
                changes.undo()

        monitor = CallMonitor(changes, on_call)
        patches.on_exit(end)
        for action in footprint.actions.values():
            action(changes.snapshot)
        changes.snapshot.finish()
        for code in changes.codes:
            monitor.add(code)
        yield
