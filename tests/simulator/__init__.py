"""Runs the PTX of `ks.cuda` kernels on the CPU, as an H100 might at its least convenient.

    with simulate(multiprocessors=4, seed=0):
        y = kernel(x)

    PYTHONPATH=tests .venv/bin/python -m simulator KERNEL [CONFIG_PATTERN] [--seed N]

The seed decides which warps and blocks run ahead, and when copies land, so try several. The C++ is
built into build/simulator on first use, or by `python tests/simulator/native.py`.
"""

import contextlib
import dataclasses
import random
from collections.abc import Iterator

import kernship as ks
from kernship import _native, emulation
from kernship.support.archs import ARCHS
from kernship.support.patching import Patches

from . import launches

__all__ = ["simulate"]


@contextlib.contextmanager
def simulate(multiprocessors: int = 4, seed: int = 0) -> Iterator[None]:
    """As `ks.emulate("sm_90")`. At most `multiprocessors` blocks, or one cluster, run at a time."""
    seeds = random.Random(seed)

    def run(kernel: emulation.Opaque, launch: _native.EmulatedLaunch) -> None:
        launches.run(kernel, launch, multiprocessors, seeds.getrandbits(64))

    with Patches() as patches:
        patches.set(emulation.Opaque, "__call__", run)
        patches.set(ARCHS, 90, dataclasses.replace(ARCHS[90], multiprocessors=multiprocessors))
        with ks.emulate("sm_90"):
            yield
