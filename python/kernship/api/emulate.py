"""`kernship.emulate`."""

import contextlib
from collections.abc import Iterator

from ..emulation import emulated_driver
from ..frontends.triton.hooks import interpreted_launches
from ..support.archs import ArchName, parse_arch
from ..support.interrupts import shielded


@contextlib.contextmanager
def emulate(arch: ArchName | None = None) -> Iterator[None]:
    """Within this block ops, exported models and eager Triton launches run on CPU tensors.

    Kernels run in Triton's interpreter, so only kernels that were captured in this process can run.
    The emulated GPU is `arch`, by default sm_90. Emulation applies to every thread, and is far too
    slow for timing.
    """
    name = None if arch is None else f"sm_{parse_arch(arch)}"
    with shielded(emulated_driver(name)), shielded(interpreted_launches()):
        yield
