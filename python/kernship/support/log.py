"""Messages on standard error: notes always, progress on long work, detail when verbose."""

import contextlib
import sys
import time
from collections.abc import Iterator

from . import settings

_QUIET_SECONDS = 2.0
_verbose: bool | None = None


def set_verbose(verbose: bool = True) -> None:
    """Turn detailed messages on or off, overriding KERNSHIP_DEBUG."""
    global _verbose
    _verbose = bool(verbose)


def is_verbose() -> bool:
    return settings.debug() if _verbose is None else _verbose


@contextlib.contextmanager
def verbosely(on: bool) -> Iterator[None]:
    global _verbose
    outer, _verbose = _verbose, on or _verbose
    try:
        yield
    finally:
        _verbose = outer


def note(message: str) -> None:
    print(f"kernship: {message}", file=sys.stderr, flush=True)


def detail(message: str) -> None:
    if is_verbose():
        note(message)


class Progress:
    """Says what is being done, at most every two seconds, so that quick work stays silent."""

    def __init__(self) -> None:
        self._began = self._spoke = time.monotonic()

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if is_verbose() or now - self._spoke >= _QUIET_SECONDS:
            self._spoke = now
            note(f"[{now - self._began:5.1f} s] {message}")
