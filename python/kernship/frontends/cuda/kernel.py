"""`kernship.cuda`: a kernel in CUDA C++, PTX or a cubin."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ... import _native
from ...errors import refusal
from .. import current_recorder
from . import binaries, eager, toolkit
from . import case as request
from .launch import Launch, Multiples, extents, parse_aligned, parse_multiples
from .program import Program, Source, make_program, path_of

type _Stamp = tuple[int, int, int] | None


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path would double the cost of each call
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


class Kernel:
    """Launch it as `kernel[grid, block](*args)`. It is compiled when first needed."""

    def __init__(self, program: Program, aligned: Multiples, multiple_of: Multiples) -> None:
        self.program, self.aligned, self.multiple_of = program, aligned, multiple_of
        self.name = program.name
        self.prepared: dict[Hashable, eager.Prepared] = {}
        self._stamps: dict[str, _Stamp] = {}
        self._fingerprint: str | None = None

    def __getitem__(self, geometry: tuple[Any, Any]) -> "Configured":
        if not isinstance(geometry, tuple) or len(geometry) != 2:
            raise refusal(
                f"write {self.name}[grid, block](...), each an int or a tuple of up to three; "
                "shared_bytes and cluster are options of the call"
            )
        return Configured(self, (*extents(geometry[0], "grid"), *extents(geometry[1], "block")))

    def __call__(self, *args: object, **options: object) -> None:
        raise refusal(f"a launch needs its grid and block: {self.name}[grid, block](...)")

    def __repr__(self) -> str:
        return f"<kernship.cuda {self.program.entry}>"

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
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())


class Configured:
    """A kernel with its grid and block."""

    __slots__ = ("_geometry", "_kernel")

    def __init__(self, kernel: Kernel, geometry: Sequence[Any]) -> None:
        self._kernel, self._geometry = kernel, geometry

    def __call__(self, *args: Any, **options: Any) -> None:
        _run((Launch(self._kernel, self._geometry, args, **options),))

    def case(self, *args: Any, **options: Any) -> Launch:
        """The same launch, not run, for `kernship.first_of`."""
        return Launch(self._kernel, self._geometry, args, **options)


def first_of(*cases: Launch) -> None:
    """Run the first launch that is for this GPU and whose assumptions hold.

    In an op they are alternatives of one step, chosen at each call, and not paths of the wrapper.
    """
    if not cases or not all(type(case) is Launch for case in cases):
        raise refusal("first_of takes one or more of kernel[grid, block].case(...)")
    _run(cases)


def _run(cases: Sequence[Launch]) -> None:
    recorder = current_recorder()
    if recorder is None:
        eager.run(cases)
    else:
        request.record(recorder, cases)


_ONE = (str, int, Path)
_kernels: dict[object, Kernel] = {}


def cuda(
    source: Source,
    entry: str,
    *,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    defines: Mapping[str, int | float | str] | None = None,
    options: Iterable[str] = (),
    archs: Iterable[str] | None = None,
    aligned: int | Mapping[int, int] | None = None,
    multiple_of: Mapping[int, int] | None = None,
    signature: str | None = None,
) -> Kernel:
    """The `__global__` function `entry` of `source`: CUDA C++, PTX, a cubin, or a file of those.

    `archs` limits it to some GPUs; "sm_90a" also unlocks that architecture's own instructions.
    `aligned` (for every pointer, or by position) and `multiple_of` (by position) state what it
    assumes, and are checked at each call. PTX and cubins need a `signature` in C++.
    """
    alignments, multiples = parse_aligned(aligned), parse_multiples(multiple_of)
    try:
        folders = tuple(str(Path(folder).absolute()) for folder in _several(include_dirs))
        macros, flags, path = dict(defines or {}), _several(options), path_of(source)
        targets = None if archs is None else _several(archs)
        key = (
            path or source,
            entry,
            folders,
            repr(macros),
            flags,
            targets,
            signature,
            alignments,
            multiples,
        )
        kernel = _kernels.get(key)
    except (TypeError, ValueError) as error:
        raise refusal(f"an argument of kernship.cuda has the wrong type: {error}") from None
    # Equal calls give one object, so that a wrapper may make its kernel each time that it runs.
    if kernel is None or kernel.is_stale():
        program = make_program(source, entry, signature, folders, macros, flags, targets)
        kernel = _kernels[key] = Kernel(program, alignments, multiples)
        kernel.watch([path] if path else [])
    return kernel


def _several(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, _ONE) else tuple(value)
