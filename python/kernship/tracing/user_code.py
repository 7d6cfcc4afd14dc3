"""Calls the user's code during a capture, such that it can be interrupted, and can fork."""

import contextlib
import dis
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _native
from ..errors import is_user_file, refusal
from ..frontends import substitutes
from ..frontends.recorder import recording
from ..support import interrupts
from ..support.patching import LOCK, Patches
from . import internals, mode_internals

_OBJECTS_PER_COLLECTION = 100_000


@dataclass
class _Outside:
    """How this thread was set up before the capture began."""

    modes: tuple[int, int] = field(default_factory=mode_internals.mode_counts)
    grad: bool = field(default_factory=torch.is_grad_enabled)
    inference: bool = field(default_factory=torch.is_inference_mode_enabled)
    profiler: Any = field(default_factory=sys.getprofile)
    # In a forked child, closing this puts the capture's settings back, so that it can unwind.
    left: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class _Capturing(threading.local):
    outside: _Outside | None = None


_capturing = _Capturing()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The span in which kernship runs the user's code for its own ends.

    It holds `LOCK`. `ks.jit` functions run their Python bodies, so that they become part of a
    trace. A child that this thread forks gets back the thread's present settings, such as PyTorch's
    modes. What applies to all threads is undone by `Patches`.
    """
    with LOCK, Patches() as patches:
        patches.on_exit(mode_internals.flag_restorer())
        _collect_seldom(patches)
        outer, was_capturing = _capturing.outside, _native.set_capturing(True)
        # The frame keeps this alive in a child, where collecting it would close `left`.
        _capturing.outside = _kept = outer or _Outside()
        try:
            yield
        finally:
            _capturing.outside = outer
            _native.set_capturing(was_capturing)


def _collect_seldom(patches: Patches) -> None:
    """Space out garbage collections, of which a full one takes half a second with PyTorch loaded.

    A trace makes so many objects that there would otherwise be one for almost every trace.
    """
    young, *older = gc.get_threshold()
    if 0 < young < _OBJECTS_PER_COLLECTION:
        patches.on_exit(lambda: gc.set_threshold(young, *older))
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *older)


def call[T](function: Callable[..., T], /, *args: Any) -> T:
    """Run the function that is being captured."""
    process, outside = os.getpid(), _capturing.outside
    try:
        result = interrupts.call(function, *args)
    finally:
        if outside:
            outside.left.close()
    if os.getpid() != process:
        raise refusal("a process that is forked during a capture cannot go on with that capture")
    return result


def hiding_signal_handlers() -> contextlib.AbstractContextManager[None]:
    """Within this context, a signal handler that runs in the midst of a trace is no part of it."""
    return interrupts.handlers_within(_untraced)


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    profiler = sys.getprofile()
    sys.setprofile(None)
    try:
        with internals.unobserved(), recording(None):
            yield
    finally:
        sys.setprofile(profiler)


def _leave_in_child() -> None:
    outside, _capturing.outside = _capturing.outside, None
    if outside is not None:
        sys.setprofile(outside.profiler)
        _native.set_capturing(False)
        outside.left.enter_context(recording(None))
        outside.left.enter_context(substitutes.using({}))
        outside.left.enter_context(mode_internals.without_modes_above(outside.modes))
        outside.left.enter_context(torch.inference_mode(outside.inference))
        outside.left.enter_context(torch.set_grad_enabled(outside.grad))


os.register_at_fork(after_in_child=_leave_in_child)


def has_raised(error: BaseException) -> bool:
    """Whether the error comes from a `raise` or `assert` statement in the user's code."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or not is_user_file(trace.tb_frame.f_code.co_filename):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
