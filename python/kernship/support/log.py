"""Messages, which go through the `logging` logger "kernship".

Notes are warnings, progress is INFO and details are DEBUG. Until the application gives that logger
or the root logger a handler, they are printed on standard error.
"""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator

from . import interrupts, settings

_QUIET_SECONDS = 2.0
_logger = logging.getLogger("kernship")
_verbose: bool | None = None
_verbose_blocks: set[object] = set()  # threads may leave `verbosely` in any order
os.register_at_fork(after_in_child=_verbose_blocks.clear)


def set_verbose(verbose: bool = True) -> None:
    """Turn detailed messages on or off, overriding KERNSHIP_DEBUG."""
    global _verbose
    _verbose = bool(verbose)


def is_verbose() -> bool:
    """Whether details are reported: by `set_verbose`, KERNSHIP_DEBUG or the logger's level."""
    if _verbose_blocks:
        return True
    if _verbose is not None:
        return _verbose
    return settings.debug() or _least_level() <= logging.DEBUG


def _least_level() -> int:
    """With logging not set up, progress is shown too, which the root's WARNING would hide."""
    return _logger.getEffectiveLevel() if _logger.hasHandlers() else _logger.level or logging.INFO


def _report(level: int, message: str) -> None:
    wanted = is_verbose() or level >= max(_least_level(), logging.INFO)
    if not wanted or level <= _logger.manager.disable:
        return
    if not _logger.hasHandlers():
        print(f"kernship: {message}", file=sys.stderr, flush=True)
        return
    # `_logger.log` would drop a detail that `set_verbose` asked for below the logger's level.
    file, line, function, _ = _logger.findCaller(stacklevel=3)
    _logger.handle(_logger.makeRecord(_logger.name, level, file, line, message, (), None, function))


@contextlib.contextmanager
def verbosely(on: bool) -> Iterator[None]:
    """Turn detailed messages on within the block if `on`; otherwise keep the current setting."""
    block = object()
    if on:
        _verbose_blocks.add(block)
    try:
        yield
    finally:
        _verbose_blocks.discard(block)


def note(message: str) -> None:
    """Something that the user should know, and may want to act on."""
    _report(logging.WARNING, message)


def status(message: str) -> None:
    """What kernship is doing, when that takes a while."""
    _report(logging.INFO, message)


def detail(message: str) -> None:
    _report(logging.DEBUG, message)


class Progress:
    """Says what is being done, at most every two seconds, so that quick work stays silent.

    Each call is also a point at which Ctrl-C may stop the work.
    """

    def __init__(self) -> None:
        self._began = self._spoke = time.monotonic()

    def __call__(self, message: str) -> None:
        interrupts.check()
        now = time.monotonic()
        if is_verbose() or now - self._spoke >= _QUIET_SECONDS:
            self._spoke = now
            status(f"[{now - self._began:5.1f} s] {message}")
