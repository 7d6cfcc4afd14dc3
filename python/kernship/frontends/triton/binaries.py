"""Compiles one specialisation of a kernel, and describes its parameters."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from ... import _native, emulation
from ...errors import UnsupportedError
from ...support import forks, interrupts
from ...support.patching import Patches
from ..launches import Kernel
from ..packing import width_of
from . import internals
from .call import TritonCall
from .parameters import Treatment, parameters
from .writes import written_params

_GRACE_SECONDS = 1.0  # how long an interrupt waits for the compilations that are running


@dataclass(frozen=True)
class TritonBinary:
    """One compiled specialisation, with Triton's metadata and the IR that it was made from."""

    kernel: Kernel
    metadata: Any
    written: frozenset[int]  # indices of the arguments that the kernel may write through
    operations: list[internals.Operation]
    values: dict[int, int]  # by argument index, the id of its IR value in `operations`


class Compiler:
    """Compiles in the background, each specialisation once."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))), "kernship-compile")
        self._jobs: dict[object, Future[TritonBinary]] = {}
        self._process, self._abandoned = os.getpid(), threading.Event()
        if not internals.is_compiler_hashed():  # the first kernel would have to wait for that
            self._pool.submit(internals.compiler_hash)

    def submit(
        self, call: TritonCall, treatments: tuple[Treatment, ...], arch: int
    ) -> Future[TritonBinary]:
        names = tuple(argument.name for argument in call.arguments)
        key = (call.kernel, call.structure, names, treatments, arch)
        if key not in self._jobs:
            hash(call.kernel.value)  # hashing a kernel from several threads can deadlock
            self._jobs[key] = self._pool.submit(_compile, call, treatments, arch, self._abandoned)
        return self._jobs[key]

    def close(self) -> None:
        """Wait for the running compilations. After an interrupt, leave the long ones behind."""
        if self._process != os.getpid():
            return  # a forked child has none of the pool's threads
        self._pool.shutdown(wait=False, cancel_futures=True)
        running = {job for job in self._jobs.values() if not job.done()}
        while running and not interrupts.is_pending():
            running = wait(running, interrupts.POLL_SECONDS).not_done
        if running := wait(running, _GRACE_SECONDS).not_done:
            self._abandoned.set()
            internals.abandon(running)
        elif internals.is_compiler_hashed():  # a failed trace need not wait for the hash
            self._pool.shutdown()


_compilers: list[Compiler] = []
# By a cubin's digest, the positions of the parameters that must be multiples of 16.
_assumed: dict[str, set[int]] = {}


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A context that provides the `Compiler` which `submit` uses."""
    internals.wait_for_abandoned()
    with Patches() as patches:
        _compilers.append(Compiler())
        patches.on_exit(lambda: _compilers.pop().close())
        yield


def submit(call: TritonCall, treatments: tuple[Treatment, ...], arch: int) -> Future[TritonBinary]:
    return _compilers[-1].submit(call, treatments, arch)


@forks.postponed()
def _compile(
    call: TritonCall, treatments: tuple[Treatment, ...], arch: int, abandoned: threading.Event
) -> TritonBinary:
    """Compile one specialisation, find what it writes, and tell the emulator how to run it."""
    kernel, pairs = call.kernel.value, [*zip(call.arguments, treatments, strict=True)]
    compiled = internals.compile_kernel(
        kernel,
        call.nested(lambda index: treatments[index].type),
        {a.path: t.constant.value for a, t in pairs if t.constant and a.path},
        [a.path for a, t in pairs if t.multiple_of_16],
        {a.name: t.constant.value for a, t in pairs if t.constant and not a.path},
        arch,
    )
    if abandoned.is_set():
        # The capture's settings ended halfway, so the binary may not be the one that its key names.
        internals.drop_from_cache(compiled)
        raise CancelledError
    metadata = compiled.metadata
    if metadata.profile_scratch_size:
        raise UnsupportedError("kernels that are instrumented for profiling cannot be exported")
    asm = compiled.asm
    built = Kernel(call.name, metadata.name, arch, asm["cubin"], asm["ptx"], kernel.src)
    binary, layout = built.binary, parameters(call, treatments, metadata)
    expected = [width_of(passed.value) for passed in layout]
    if expected != built.widths:
        raise UnsupportedError(
            f"this release of Triton passes parameters in a way that kernship does not know: "
            f"expected widths {expected}, and the cubin has {built.widths}"
        )
    operations = internals.operations(compiled)
    params, reached = written_params(operations, binary.entry)
    owners = [*zip((p.origin for p in layout if p.origin is not None), params, strict=True)]
    written = frozenset(index for index, value in owners if value in reached)
    # If several specialisations give the same cubin, it needs only what all of them assumed.
    multiples = {
        position
        for position, p in enumerate(layout)
        if p.origin is not None and treatments[p.origin].multiple_of_16
    }
    assumed = _assumed.setdefault(_native.digest(binary.cubin), multiples)
    assumed &= multiples
    frozen = internals.globals_compiled_in(kernel)
    run = functools.partial(_emulate, call, treatments, layout, assumed, built, metadata, frozen)
    for image in filter(None, (binary.cubin, binary.ptx.encode())):
        emulation.register(image, run)
    return TritonBinary(built, metadata, written, operations, dict(owners))


def _emulate(*arguments: Any) -> None:
    from .interpreter import run_packed  # Triton's interpreter is slow to import

    run_packed(*arguments)
