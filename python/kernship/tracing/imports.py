"""Lets a module that traced code imports for the first time start up on real tensors."""

import contextlib
import sys
from typing import Any

import torch

from ..frontends.recorder import recording
from ..support.patching import Patches
from . import mode_internals
from .device import PretendCuda
from .state import internals
from .state.watch import StateWatch


def run_untraced(patches: Patches, state: StateWatch, pretend: bool) -> None:
    """Otherwise the module would keep fake tensors in its globals for good.

    Call this before entering the trace's modes. With `pretend`, the module still sees a GPU.
    """
    owner, name = internals.IMPORT
    load, outside = getattr(owner, name), mode_internals.mode_counts()

    def untraced(*args: Any) -> Any:
        if not state.is_on or sys.getprofile() is None:
            return load(*args)
        with (
            mode_internals.without_modes_above(outside),
            torch.inference_mode(False),
            recording(None),
            PretendCuda() if pretend else contextlib.nullcontext(),
        ):
            return load(*args)

    patches.set_confined(owner, name, untraced)
