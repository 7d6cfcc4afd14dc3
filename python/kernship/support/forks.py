"""Keeps a forked child from inheriting a lock that no thread of its own will release."""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator

from . import interrupts, patching

# A fork waits no longer than this, in case the work that it waits for is waiting for it.
_LONGEST_WAIT_SECONDS = 120.0

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_busy: set[int] = set()  # the ids of the threads that are within `postponed`
_forking: set[int] = set()


def lock() -> "threading.Lock":
    """A lock that is free in a forked child. Its holder must not fork."""
    made = threading.Lock()
    _locks.add(made)
    return made


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Make other threads' forks wait until the block ends.

    This is for work that takes another library's locks, such as a compiler's.
    """
    thread = threading.get_ident()
    if thread in _busy:
        yield
        return
    _busy.add(thread)
    try:
        while _forking:
            _busy.discard(thread)
            time.sleep(interrupts.POLL_SECONDS)
            _busy.add(thread)
        yield
    finally:
        _busy.discard(thread)


def _capture_is_importing() -> bool:
    """Whether another thread's capture is importing a module, which a child could never finish."""
    owner = patching.LOCK.owner
    if owner is None or owner == threading.get_ident():
        return False
    importing = False
    for frame in interrupts.outwards(sys._current_frames().get(owner)):
        if importing and interrupts.is_ours(frame):
            return True
        importing = importing or interrupts.is_import(frame)
    return False


def _wait_for_others() -> None:
    thread, deadline = threading.get_ident(), time.monotonic() + _LONGEST_WAIT_SECONDS
    _forking.add(thread)
    while (_busy - {thread} or _capture_is_importing()) and time.monotonic() < deadline:
        time.sleep(interrupts.POLL_SECONDS)


def _reset_in_child() -> None:
    _forking.clear()
    _busy.clear()
    for inherited in _locks:
        if inherited.locked():
            inherited.release()


os.register_at_fork(
    before=_wait_for_others,
    after_in_parent=lambda: _forking.discard(threading.get_ident()),
    after_in_child=_reset_in_child,
)
