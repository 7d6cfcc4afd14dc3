"""Turns off methods of PyTorch's that only help a profiler or cuDNN, and change no result."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..support.patching import Patches

_HINTS: dict[tuple[type, str], Callable[..., Any]] = {
    (torch.profiler.record_function, "__enter__"): lambda *block: block[0],
    (torch.profiler.record_function, "__exit__"): lambda *_: None,
    (torch.nn.RNNBase, "flatten_parameters"): lambda *_: None,
}


def ignore(patches: Patches) -> None:
    for (owner, name), nothing in _HINTS.items():
        confined = patches.confined(nothing, functools.partial(vars(owner).copy().get, name))
        patches.set(owner, name, functools.partialmethod(confined))
