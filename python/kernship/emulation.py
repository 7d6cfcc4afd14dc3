"""Run ops with no GPU: the production runtime over a driver whose memory is the host's."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import _native
from .errors import Error, summary
from .support import patching
from .support.archs import ARCHS, parse_arch

type Kernel = Callable[[_native.EmulatedLaunch], None]

_kernels: dict[str, Kernel] = {}
_arch: int | None = None


def active_arch() -> int | None:
    """The emulated GPU's architecture, or None outside `emulate`."""
    return _arch


def register(image: bytes, kernel: Kernel) -> None:
    """Say how to run a cubin or PTX on the host."""
    _kernels[_native.digest(image)] = kernel


@dataclass(frozen=True)
class Opaque:
    """A kernel that cannot run on the host. Its code is kept for the tests' PTX simulator."""

    name: str
    cubin: bytes
    ptx: str

    def __call__(self, _: _native.EmulatedLaunch) -> None:
        raise Error(f"{self.name} needs a GPU; only Triton kernels can be emulated")


def register_opaque(image: bytes, kernel: Opaque) -> None:
    """Say that a cubin or PTX cannot run on the host."""
    _kernels.setdefault(_native.digest(image), kernel)


def knows(image: bytes) -> bool:
    return _native.digest(image) in _kernels


def handle_launch(launch: _native.EmulatedLaunch) -> str | None:
    """Called by the emulated driver, from any thread. Returns the text of a failure."""
    if launch.digest not in _kernels:
        return f"{launch.entry} was not captured in this process, so its source is not at hand"
    try:
        with patching.LOCK:
            _kernels[launch.digest](launch)
    except Exception as error:
        return str(error) if isinstance(error, Error) else summary(error)
    return None


@contextlib.contextmanager
def emulate(arch: str | None = None) -> Iterator[None]:
    """Within this block ops, exported models and eager Triton launches run on CPU tensors.

    Kernels run in Triton's interpreter, so only those captured in this process can. The emulated
    GPU is `arch`, by default sm_90. Emulation applies to every thread, and is far too slow to time.
    """
    from .frontends.triton import interpreted_launches

    outer = _arch
    # The host libraries find the emulated driver among the process's global symbols.
    ctypes.CDLL(_native.__file__, mode=os.RTLD_GLOBAL | os.RTLD_NOW)
    _switch(parse_arch(arch) if arch else outer or 90)
    try:
        with interpreted_launches():
            yield
    finally:
        _switch(outer)


def _switch(arch: int | None) -> None:
    global _arch
    _arch = arch
    if arch is None:
        _native.stop_emulation()
    else:
        _native.start_emulation(arch, ARCHS[arch].multiprocessors, ARCHS[arch].shared_bytes)
