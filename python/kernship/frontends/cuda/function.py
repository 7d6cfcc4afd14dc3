"""A `__global__` function, with what its author says that it assumes."""

import os
from collections.abc import Hashable, Iterable
from typing import Any

from ... import _native
from . import binaries, toolkit
from .program import CudaProgram

type Multiples = tuple[tuple[int, int], ...]  # positions of arguments, each with a divisor
type _Stamp = tuple[int, int, int] | None


def _stamp(path: str) -> _Stamp:
    """A cheap way to notice that a file has changed. None if the file cannot be found."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path would double the cost of each call
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


class CudaFunction:
    """A kernel's program, and the alignments and divisors that it assumes of its arguments.

    `CudaKernel` adds the syntax for launching it.
    """

    def __init__(self, program: CudaProgram, aligned: Multiples, multiple_of: Multiples) -> None:
        self.program, self.aligned, self.multiple_of = program, aligned, multiple_of
        self.name = program.name
        self.prepared: dict[Hashable, Any] = {}  # see eager.Prepared
        self._stamps: dict[str, _Stamp] = {}
        self._fingerprint: str | None = None

    def fingerprint(self) -> str:
        """A digest of the source, entry, options, assumptions and compiler, but not of headers."""
        if self._fingerprint is None:
            tools = (binaries.compilers(self.program), toolkit.include_dirs())
            parts = (self.program, self.aligned, self.multiple_of, tools)
            self._fingerprint = _native.digest(repr(parts).encode())
        return self._fingerprint

    def watch(self, files: Iterable[str]) -> None:
        """Remember the state of files that this kernel now depends on."""
        self._stamps = {path: _stamp(path) for path in files} | self._stamps

    def is_stale(self) -> bool:
        """Whether a file given to `watch` has changed since."""
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())
