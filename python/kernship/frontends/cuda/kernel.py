"""`kernship.cuda`: a kernel in CUDA C++, PTX or a cubin."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import ArgumentTypeError, Error, refusal
from ...support import spellings
from ...support.archs import ArchNames, arch_names
from ..launches import record
from ..recorder import current_recorder
from . import eager
from .case import TracedLaunch
from .function import CudaFunction
from .launch import CudaLaunch, extents, parse_aligned, parse_multiples
from .program import SourceOrPath, make_program, path_of


class CudaKernel(CudaFunction):
    """A kernel from `kernship.cuda`, compiled when first needed.

    Launch it as `kernel[grid, block](*args)`.
    """

    def __getitem__(self, geometry: tuple[Any, Any]) -> "Configured":
        if not isinstance(geometry, tuple) or len(geometry) != 2:
            raise refusal(
                f"write {self.name}[grid, block](...), each an int or a tuple of up to three; "
                "shared_bytes and cluster are options of the call",
                kind=ArgumentTypeError,
            )
        return Configured(self, (*extents(geometry[0], "grid"), *extents(geometry[1], "block")))

    def __call__(self, *args: object, **options: object) -> None:
        raise refusal(
            f"a launch needs its grid and block: {self.name}[grid, block](...)",
            kind=ArgumentTypeError,
        )

    def __repr__(self) -> str:
        return f"<kernship.cuda {self.program.entry}>"


class Configured:
    """A kernel with its grid and block."""

    __slots__ = ("_geometry", "_kernel")

    def __init__(self, kernel: CudaKernel, geometry: Sequence[Any]) -> None:
        self._kernel, self._geometry = kernel, geometry

    def __call__(self, *args: Any, **options: Any) -> None:
        _run((CudaLaunch(self._kernel, self._geometry, args, **options),))

    def case(self, *args: Any, **options: Any) -> CudaLaunch:
        """Describe a launch without running it, to pass to `kernship.first_of`."""
        return CudaLaunch(self._kernel, self._geometry, args, **options)


def first_of(*cases: CudaLaunch) -> None:
    """Run the first launch that supports this GPU and whose assumptions hold.

    In an op the launches become alternatives of one step, chosen at each call. Unlike an `if` in
    the wrapper, the choice adds no path to trace.
    """
    if not cases or not all(type(case) is CudaLaunch for case in cases):
        raise refusal(
            "first_of takes one or more of kernel[grid, block].case(...)", kind=ArgumentTypeError
        )
    _run(cases)


def _run(cases: Sequence[CudaLaunch]) -> None:
    recorder = current_recorder()
    if recorder is None:
        eager.run(cases)
    else:
        record(recorder, *map(TracedLaunch, cases))


_ONE = (str, int, os.PathLike)
_kernels: dict[object, CudaKernel] = {}


def cuda(
    source: SourceOrPath,
    entry: str,
    *,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    defines: Mapping[str, int | float | str] | None = None,
    options: Iterable[str] = (),
    archs: ArchNames | None = None,
    aligned: int | Mapping[int, int] | None = None,
    multiple_of: Mapping[int, int] | None = None,
    signature: str | None = None,
) -> CudaKernel:
    """Make a kernel from the `__global__` function `entry` of `source`.

    `source` is CUDA C++, PTX, a cubin, or the path of a file with one of those. PTX and cubins need
    a `signature`: their parameter list in C++.

    `archs` limits the kernel to some GPUs; "sm_90a" also unlocks that architecture's own
    instructions. `aligned` (for every pointer, or by position) and `multiple_of` (by position)
    state what the kernel assumes of its arguments, and are checked at each call.
    """
    alignments, multiples = parse_aligned(aligned), parse_multiples(multiple_of)
    targets = None if archs is None else arch_names(archs)
    try:
        folders = tuple(
            str(spellings.path(folder, "an include folder").absolute())
            for folder in _several(include_dirs)
        )
        macros = {name: spellings.plain(value) for name, value in dict(defines or {}).items()}
        flags, path = _several(options), path_of(source)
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
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise refusal(
            f"an argument of kernship.cuda has the wrong type: {error}", kind=ArgumentTypeError
        ) from None
    # Equal calls give one object, so that a wrapper may make its kernel each time that it runs.
    if kernel is None or kernel.is_stale():
        program = make_program(source, entry, signature, folders, macros, flags, targets)
        kernel = _kernels[key] = CudaKernel(program, alignments, multiples)
        kernel.watch([path] if path else [])
    return kernel


def _several(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, _ONE) else tuple(value)
