"""Runs ops without a GPU: the real runtime, on an emulated CUDA driver that uses CPU memory.

The emulated driver passes each launch to `handle_launch`, which runs the Python function that was
registered for the kernel's binary.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import _native
from .errors import Error, UnavailableError, summary
from .support import interrupts, patching
from .support.archs import ARCHS, parse_arch

type Runner = Callable[[_native.EmulatedLaunch], None]

# Inline assembly that rounds an operand of a TF32 product. Emulated products keep all of float32's
# bits, so the emulator leaves this rounding out too.
ROUND_FOR_TF32_PRODUCT = "cvt.rna.tf32.f32 $0, $1; // for a product"

_kernels: dict[str, Runner] = {}
_stand_ins: dict[str, Runner] = {}
_arch: int | None = None
# The architecture of each open `emulated_driver` block. Threads may leave theirs in any order.
_blocks: dict[object, int] = {}


def active_arch() -> int | None:
    """The emulated GPU's architecture, or None outside `emulate`."""
    return _arch


def running() -> contextlib.AbstractContextManager[None]:
    """Surrounds a run in another host, which would report an interrupted launch as a failure."""
    return contextlib.nullcontext() if _arch is None else interrupts.deferred()


def register(image: bytes, kernel: Runner) -> None:
    """Register the function that emulates launches of this cubin or PTX on the CPU."""
    _kernels[_native.digest(image)] = kernel


@dataclass(frozen=True)
class Opaque:
    """A kernel that cannot run on the CPU. Its code is kept for the tests' PTX simulator."""

    name: str
    cubin: bytes
    ptx: str

    def __call__(self, launch: _native.EmulatedLaunch) -> None:
        if self.name not in _stand_ins:
            raise UnavailableError(f"{self.name} needs a GPU; only Triton kernels can be emulated")
        _stand_ins[self.name](launch)


def register_stand_in(name: str, kernel: Runner) -> None:
    """Register what runs in place of every opaque kernel that has this name."""
    _stand_ins[name] = kernel


def register_opaque(image: bytes, kernel: Opaque) -> None:
    """Mark a cubin or PTX as unable to run on the CPU, unless it is already registered."""
    _kernels.setdefault(_native.digest(image), kernel)


def handle_launch(launch: _native.EmulatedLaunch) -> str | None:
    """Run one launch for the emulated driver, which may call from any thread.

    Returns an error message, or None on success. Raises only what a signal handler raised.
    """
    if launch.digest not in _kernels:
        return f"{launch.entry} was not captured in this process, so its source is not at hand"
    with patching.LOCK:
        try:
            _kernels[launch.digest](launch)
        except Exception as error:
            return str(error) if isinstance(error, Error) else summary(error)
    return None


@contextlib.contextmanager
def emulated_driver(arch: str | None) -> Iterator[None]:
    """Within this block, all of kernship's native libraries use the emulated driver."""
    # Each host's library (such as the one for ONNX Runtime) has its own copy of the runtime, which
    # looks for the emulated driver among the process's global symbols.
    ctypes.CDLL(_native.__file__, mode=os.RTLD_GLOBAL | os.RTLD_NOW)
    block = object()
    with patching.Patches() as patches:
        _blocks[block] = parse_arch(arch) if arch else _arch or 90
        patches.on_exit(lambda: _leave(block))
        _switch(_blocks[block])
        yield


def _leave(block: object) -> None:
    del _blocks[block]
    _switch(next(reversed(_blocks.values()), None))


def _switch(arch: int | None) -> None:
    global _arch
    _arch = arch
    if arch is None:
        _native.stop_emulation()
    else:
        _native.start_emulation(arch, ARCHS[arch].multiprocessors, ARCHS[arch].shared_bytes)
